"""Each of the pretend card's detectors can fail, and lets the sound form of the same code through."""

import pytest
import torch

from specplan.runner.graphs import Graphs
from specplan.runner.kernels.layer_ops import Norm
from tests.pretend_card import CUDA

pytest.importorskip("triton")
pytestmark = pytest.mark.pretend_card

from specplan.runner.kernels.gpu import layer_ops  # noqa: E402


def ones(device):
    return torch.ones(4, device=device)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda device: ones(CUDA) + ones(device), "same device"),
        (lambda device: torch.cat([ones(CUDA)[1:].exp(), ones(device)]), "same device"),
        (lambda device: ones(device)[ones(CUDA).long()], "same device"),
        (lambda device: torch.rand(1, device=CUDA, generator=torch.Generator(device)), "generator"),
        (lambda device: layer_ops.add_and_norm(ones(CUDA), None, Norm(ones(device), 1)), "from Triton"),
    ],
)
def test_what_is_left_on_the_host(card, work, message):
    work(CUDA)
    with pytest.raises((RuntimeError, ValueError), match=message):
        work("cpu")


def test_numpy_cannot_read_the_card(card):
    assert ones(CUDA).cpu().numpy().sum() == 4
    with pytest.raises(TypeError, match="numpy"):
        ones(CUDA).numpy()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x: x[0].item(), "a wait"),
        (lambda x: x.tolist(), "a wait"),
        (lambda x: x.cpu(), "a wait"),
        (lambda x: x.nonzero(), "a wait"),
        (lambda x: x.unique_consecutive(), "a wait"),
        (lambda x: x[x > 0], "a wait"),
        (lambda x: bool(x.any()), "a wait"),
        (lambda x: torch.cuda.synchronize(), "a wait"),
        (lambda x: torch.where(x > 0), "a wait"),
        (lambda x: x[x.argmax()], "a wait"),
        (lambda x: x[: x.argmax()], "a wait"),
        (lambda x: torch.arange(x.argmax(), device=CUDA), "a wait"),
        (lambda x: x.repeat_interleave(x.long()), "a wait"),
        (lambda x: x.__setitem__(0, 1), "an upload"),
        (lambda x: x.__setitem__(x.long(), 1), "an upload"),
        (lambda x: x.new_tensor([1]), "an upload"),
        (lambda x: x[[0, 1]], "an upload"),
        (lambda x: x[torch.arange(2)], "an upload"),
        (lambda x: torch.tensor([1], device=CUDA), "an upload"),
        (lambda x: ones("cpu").to(CUDA), "an upload"),
        (lambda x: x.copy_(ones("cpu"), non_blocking=True), "an upload"),
    ],
)
def test_what_a_capture_forbids(card, work, message):
    x = ones(CUDA)
    work(x)
    with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        work(x)


@pytest.mark.parametrize(("version", "registers"), [("2.13.0", True), ("2.14.1", False)])
def test_a_generator_is_registered_only_before_torch_2_14(card, monkeypatch, version, registers):
    def capture(register):
        graph, generator = torch.cuda.CUDAGraph(), torch.Generator(CUDA)
        if register:
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph):
            torch.rand(1, device=CUDA, generator=generator)

    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    capture(registers)
    with pytest.raises((RuntimeError, DeprecationWarning), match="generator"):
        capture(not registers)


def test_a_replay_follows_the_cards_memory_and_not_pythons(card):
    steps, total, source = Graphs(CUDA, None, capture=True), ones(CUDA), ones(CUDA)
    for factor in (10, 20):
        steps.run("step", lambda: total.add_(source * factor))  # noqa: B023
        source += 1
    assert total[0].item() == 1 + 10 + 2 * 10  # the capture added nothing, and the factor is stale


def test_a_fault_shows_at_the_next_wait_and_stays(card):
    card.faulted = True
    x = ones(CUDA) + 1
    for wait in (x.tolist, torch.cuda.synchronize):
        with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
            wait()
