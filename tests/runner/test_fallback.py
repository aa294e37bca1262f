"""A Triton kernel that fails, is wrong or is slower gives way to the torch path, and the runner says so."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.runner.faults import OFF_SWITCH, watching_device
from specplan.runner.kernels import choice, layer_ops
from specplan.runner.kernels.attention import LayerCache, Scoring, attend
from specplan.runner.kernels.choice import Kernel, available_kernels
from specplan.runner.kernels.gpu import guard
from specplan.runner.kernels.gpu.guard import Guarded
from specplan.runner.kernels.gpu.tiling import Chip
from specplan.runner.kernels.gpu.trials import Trials
from specplan.runner.layout import PassLayout

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
TRIALS = Trials(CPU, torch.float32)
INPUT = torch.linspace(-2, 2, 12).reshape(2, 6)


def raising(gate_up):
    raise RuntimeError("Failed to find C compiler.\nA second line.")


def counting(function, calls):
    return lambda gate_up: calls.append(gate_up) or function(gate_up)


@pytest.mark.parametrize(
    ("ours", "times_s", "reason"),
    [
        (raising, (1, 1), "which failed (RuntimeError: Failed to find C compiler)."),
        (lambda x: layer_ops.gate(x) * 1.01, (1, 1), "differ from PyTorch's by 1.0%"),
        (lambda x: layer_ops.gate(x) * torch.nan, (1, 1), "differ from PyTorch's"),
        (layer_ops.gate, (3e-6, 2e-6), "was slower on this GPU (3.0 µs against 2.0 µs)"),
        (layer_ops.gate, (1.05, 1), None),
    ],
)
def test_the_trial_at_load(monkeypatch, ours, times_s, reason):
    times_s, calls = iter(times_s), []
    monkeypatch.setattr(guard, "step_time_s", lambda device, work: next(times_s))
    operation = Guarded("SwiGLU", counting(ours, calls), layer_ops.gate, CPU)
    operation.admit(lambda: TRIALS.gate(8))
    assert torch.equal(operation.run("small", lambda: [TRIALS.gate(3)], INPUT), layer_ops.gate(INPUT))
    assert any(call is INPUT for call in calls) == (reason is None)
    assert [reason in sentence for sentence in operation.fallbacks] == ([True] if reason else [])


def test_each_variant_is_tried_once_and_falls_back_alone():
    calls = []
    wrong_at_five = counting(lambda x: layer_ops.gate(x) + (x.shape[1] == 10), calls)
    operation = Guarded("SwiGLU", wrong_at_five, layer_ops.gate, CPU)
    for size in (5, 3, 5, 3):
        x = torch.ones(1, 2 * size)
        result = operation.run(f"size {size}", lambda size=size: [TRIALS.gate(size)], x)
        assert torch.equal(result, layer_ops.gate(x))
    assert [tuple(call.shape) for call in calls] == [(4, 10), (4, 6), (1, 6), (1, 6)]
    [sentence] = operation.fallbacks
    assert sentence.startswith("For size 5, PyTorch's SwiGLU ran")


def test_an_error_after_the_trial_falls_back_too():
    operation = Guarded(
        "SwiGLU", lambda x: (raising if x is INPUT else layer_ops.gate)(x), layer_ops.gate, CPU
    )
    assert torch.equal(operation.run("small", lambda: [TRIALS.gate(3)], INPUT), layer_ops.gate(INPUT))
    assert "Failed to find C compiler" in operation.fallbacks[0]


def test_a_fault_that_leaves_cuda_unusable_names_the_way_out(monkeypatch):
    def faulting(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", faulting)
    monkeypatch.setattr(Guarded, "_on_device", lambda self: torch.no_grad())
    with (
        pytest.raises(SpecplanError, match=r"illegal memory access.*SPECPLAN_NO_TRITON=1"),
        watching_device("here"),
    ):
        Guarded("SwiGLU", raising, layer_ops.gate, GPU).admit(lambda: TRIALS.gate(8))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        MemoryError(),
    ],
    ids=repr,
)
def test_a_lack_of_memory_in_a_trial_is_no_failure_of_the_kernel(error):
    def starved(gate_up):
        raise error

    operation = Guarded("SwiGLU", starved, layer_ops.gate, CPU)
    with (
        pytest.raises(SpecplanError, match=r"out of memory here\. Free some"),
        watching_device("here", "Free some."),
    ):
        operation.admit(lambda: TRIALS.gate(8))
    assert operation.admitted


def test_an_error_of_our_own_is_not_blamed_on_the_device():
    with pytest.raises(RuntimeError, match="C compiler"), watching_device("here"):
        raising(None)


@pytest.mark.parametrize(
    ("dtype", "capability", "switch", "name", "reason"),
    [
        (Dtype.BF16, (9, 0), "1", "torch-bf16", "SPECPLAN_NO_TRITON is set"),
        (Dtype.FP32, (9, 0), "", "torch-fp32", "bf16 and fp16"),
        (Dtype.BF16, (7, 5), "", "torch-fp16", "Ampere"),
        (Dtype.BF16, (9, 0), "0", "torch-bf16", "Triton could not be loaded (ModuleNotFoundError"),
    ],
)
def test_a_gpu_without_our_kernels_says_why(monkeypatch, dtype, capability, switch, name, reason):
    monkeypatch.setenv(OFF_SWITCH, switch)
    monkeypatch.setitem(sys.modules, "specplan.runner.kernels.gpu.operations", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    [kernel] = available_kernels.__wrapped__(GPU, dtype)
    assert (kernel.name, kernel.attention_tile_rows(128)) == (name, 64)
    assert reason in kernel.fallbacks[0]


@pytest.mark.triton
def test_with_triton_installed_but_unable_to_launch_torch_is_chosen(monkeypatch):
    """On a CPU, the real Triton fails as it does on a machine with no driver or no C compiler."""
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    [kernel] = choice._gpu_kernels(Kernel(CPU, Dtype.BF16))
    assert kernel.name == "torch-bf16"
    assert ["which failed" in sentence for sentence in kernel.fallbacks] == [True] * 5


@pytest.fixture
def admitted(monkeypatch):
    """The kernels of an RTX 4090 on which every Triton kernel has passed its trial."""
    passed = SimpleNamespace(admitted=True, fallbacks=[])
    operations = SimpleNamespace(attention=passed, all=[passed], admit=lambda: None)
    monkeypatch.setattr(choice.Triton, "operations", operations)
    monkeypatch.setattr(Chip, "of", lambda device: Chip(128, (8, 9)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    return available_kernels.__wrapped__(GPU, Dtype.BF16)


def test_a_profile_that_names_torchs_kernels_does_not_choose_them_in_silence(admitted):
    ours, torchs = admitted
    assert (ours.name, ours.fallbacks, torchs.name) == ("triton-bf16", [], "torch-bf16")
    assert "profile-gpu" in torchs.fallbacks[0]


def test_the_tile_is_the_one_that_such_heads_get(admitted):
    ours, _ = admitted
    assert [ours.attention_tile_rows(dim) for dim in (64, 128, 256)] == [128, 128, 64]
    assert ours.with_tile(64).attention_tile_rows(128) == 64
    with pytest.raises(SpecplanError, match="16, 32, 64, 128"):
        ours.with_tile(96)


def test_the_torch_path_keeps_cudnn_out_and_aligns_its_mask(monkeypatch):
    seen = []

    def recording(query, keys, values, mask, scale):
        seen.append((torch.backends.cuda.cudnn_sdp_enabled(), mask.shape[3], mask.stride(2)))
        return query

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    with torch.device("meta"):
        layout, keys = PassLayout.causal(slice(0, 1), torch.zeros(1).long(), 17, 2), torch.zeros(1, 1, 32, 8)
        attend(torch.zeros(1, 2, 1, 8), LayerCache(keys, keys), layout, Scoring(1.0))
    assert seen == [(False, 19, 32)]
    assert torch.backends.cuda.cudnn_sdp_enabled()
