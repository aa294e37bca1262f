"""The CUDA path: on a card (`pytest -m gpu`), and as far as it can be checked without one."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specplan.core.dtypes import Dtype
from specplan.runner import graphs
from specplan.runner.decoder import Decoder, generate
from specplan.runner.drafters.untrained import DraftModel, Ngram, layer_skip
from specplan.runner.kernels.choice import choose_kernel
from specplan.runner.lossless import find_divergence
from specplan.runner.records import Options
from specplan.runner.sampling import Sampling
from specplan.runner.tree import DraftTree
from tests.pretend_card import CUDA
from tests.runner import tiny
from tests.runner.tiny import PROMPTS

TREE = DraftTree.of([-1, 0, 0, 1, 2, 3], [0, 0, 1, 0, 0, 0])
SHAPES = [{"draft_length": 0}, {"draft_length": 3}, {"tree": TREE}]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_gpu(family, noise=0.0, dtype=Dtype.FP32):
    return tiny.ours(tiny.source(family, noise), choose_kernel(CUDA, dtype))


@pytest.mark.pretend_card
@pytest.mark.parametrize(
    ("family", "make", "shape"),
    [
        ("gpt2", lambda target: DraftModel(on_gpu("gpt2", 0.02)), {"draft_length": 3}),
        ("gemma2", lambda target: DraftModel(on_gpu("gemma2", 0.02)), {"tree": TREE}),
        ("qwen2", layer_skip, {"draft_length": 2, "policy": lambda rows: [len(row) % 3 for row in rows]}),
        ("qwen3", lambda target: Ngram(shortest=1), {"draft_length": 2}),
    ],
)
def test_replayed_steps_hold_nothing_stale(card, family, make, shape):
    target = on_gpu(family)
    decoder = Decoder(target, make(target), PROMPTS[:3], Options(20, batch=2, **shape))
    first = decoder.run()
    decoder.restart()
    second = decoder.run()
    assert first.outputs == second.outputs == tiny.expected(family)[:3]
    assert decoder.uses_graphs
    assert first.rounds[0].cold
    assert not all(entry.cold for entry in second.rounds)


@pytest.mark.pretend_card
def test_a_graphs_first_launch_is_cold_like_its_capture(card):
    decoder = Decoder(on_gpu("qwen2"), None, PROMPTS[1:2], Options(20))
    cold = [number for number, entry in enumerate(decoder.run().rounds) if entry.cold]
    assert cold == [0, 1, 16, 17]  # a graph serves 16 lengths here


@pytest.mark.pretend_card
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(torch.Tensor.tolist, "waits for the GPU"), (lambda x: torch.cuda.synchronize(), "not permitted")],
)
def test_a_step_that_cannot_be_captured_runs_once_and_ends_all_graphs_with_a_reason(card, fault, reason):
    steps, count = graphs.Graphs(CUDA, None, capture=True), torch.zeros(1, device=CUDA)
    steps.run("sound", lambda: count.add_(1))
    assert steps.why_no_graphs is None
    for _ in range(2):
        steps.run("faulty", lambda: (fault(count), count.add_(10)))
    steps.run("sound", lambda: count.add_(100))  # a replay would add 1
    assert count.item() == 121
    assert reason in steps.why_no_graphs


@given(st.integers(1, 2**20))
def test_a_graphs_context_is_at_most_an_eighth_too_long(length):
    assert length <= graphs.padded_context(length) <= max(length + 127, length * 9 / 8)
    assert graphs.padded_context(length) <= graphs.padded_context(length + 1)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_output_on_a_gpu_is_transformers(family):
    target, drafter = on_gpu(family), DraftModel(on_gpu(family, 0.02))
    reference = copy.deepcopy(tiny.source(family)).cuda()
    expected = [tiny.greedy(reference, prompt, 20) for prompt in PROMPTS]
    for shape, use_graphs in itertools.product(SHAPES, [False, True]):
        options = Options(20, batch=3, graphs=use_graphs, **shape)
        assert generate(target, drafter, PROMPTS, options).outputs == expected, options


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [Dtype.FP32, Dtype.BF16])
def test_a_replayed_round_waits_for_the_gpu_once(shape, dtype):
    options = Options(60, batch=4, sampling=Sampling(0.8, top_p=0.9), **shape)
    decoder = Decoder(on_gpu("llama", 0.0, dtype), DraftModel(on_gpu("llama", 0.02, dtype)), PROMPTS, options)
    decoder.step()
    decoder.step()
    with graphs._host_syncs() as syncs:
        entry = decoder.step()
    assert decoder.uses_graphs
    assert not entry.cold
    assert len(syncs) == 1


@pytest.mark.gpu
@needs_cuda
def test_replays_draw_fresh_random_numbers():
    options = Options(60, 2, sampling=Sampling(100.0))
    [output] = generate(on_gpu("llama"), DraftModel(on_gpu("llama")), PROMPTS[:1], options).outputs
    assert len(set(output)) > 20


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("dtype", [Dtype.BF16, Dtype.FP16])
def test_16_bit_outputs_differ_only_at_near_ties(dtype):
    target = on_gpu("llama", dtype=dtype)
    plain = generate(target, None, PROMPTS, Options(20)).outputs
    drafted = generate(
        target, DraftModel(on_gpu("llama", 0.02, dtype)), PROMPTS, Options(20, 3, batch=4)
    ).outputs
    found = [find_divergence(target, *row) for row in zip(PROMPTS, plain, drafted, strict=True)]
    assert all(divergence is None or divergence.near_tie for divergence in found)
    assert target.kernel.fallbacks == []
