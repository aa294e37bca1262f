"""The parts of profiling that only a GPU reaches, with stand-ins for the GPU."""

import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.hardware.measurements import NvmlGpu
from specplan.profiler import cuda_build, synthetic, timing
from specplan.profiler.profile_gpu import choose_device
from specplan.profiler.sizes import gpu_sizes
from specplan.profiler.sweeps import AttentionSweep, FlashSweep, LinearSweep, Rates
from specplan.runner.kernels.choice import Kernel
from tests.profiler.devices import H100

GIB = 2**30
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    def set_up(built_for, driver_cuda, capability):
        gpu = NvmlGpu(name="Test GPU", driver="570.1", compute_capability=capability)
        starts = built_for is not None and driver_cuda[0] >= int(built_for[:2])
        monkeypatch.setattr(cuda_build, "first_visible_gpu", lambda: gpu)
        monkeypatch.setattr("specplan.profiler.profile_gpu.first_visible_gpu", lambda: gpu)
        monkeypatch.setattr(cuda_build, "driver_cuda_version", lambda: driver_cuda)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CU130 if built_for == "13.0" else CU126)

    return set_up


@pytest.mark.parametrize("asked", [None, "cuda:0"])
@pytest.mark.parametrize(
    ("built_for", "driver_cuda", "capability", "said"),
    [
        ("13.0", (12, 8), (9, 0), r"CUDA 13\.0, but NVIDIA driver 570\.1 supports only CUDA 12\.8.*cu126"),
        ("13.0", (12, 8), (12, 0), r"cu128 wheel of torch 2\.11"),
        ("13.0", (11, 8), (8, 0), r"CUDA 11\.8.*Upgrade it"),
        ("13.0", (13, 0), (7, 0), r"no kernels.*7\.0.*cu126"),
        ("12.6", (13, 0), (12, 0), r"no kernels.*12\.0.*cu130"),
    ],
)
def test_a_torch_that_cannot_use_the_gpu_stops_and_names_the_wheel(
    machine, asked, built_for, driver_cuda, capability, said
):
    machine(built_for, driver_cuda, capability)
    with pytest.raises(SpecplanError, match=said):
        choose_device(asked)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    "versions", [("13.0", (13, 2), (8, 9)), ("12.6", (12, 2), (9, 0)), ("13.0", (14, 0), (13, 0))]
)
def test_a_torch_that_can_use_the_gpu_is_let_through(machine, monkeypatch, versions):
    machine(*versions)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device(None).type == "cuda"


def test_a_cpu_build_of_torch_uses_the_cpu_and_names_the_wheel(machine, monkeypatch):
    machine(None, (12, 4), (8, 9))
    notes = []
    monkeypatch.setattr("specplan.core.progress.Listener.note", lambda _, text: notes.append(text))
    assert choose_device(None).type == "cpu"
    assert ["cu126" in note for note in notes] == [True]


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made by any op held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.held, self.peak = set(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in self.live:
                self.live.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self.release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def release(self, key, size):
        self.live.remove(key)
        self.held -= size


@pytest.mark.parametrize(
    ("sms", "cache_mib", "free_gib"),
    [(30, 3, 4.5), (20, 24, 5.2), (132, 50, 78)],
    ids=["2060", "4050", "H100"],
)
def test_the_sweeps_fit_the_free_memory(monkeypatch, sms, cache_mib, free_gib):
    """Every tensor is made at its real size on the meta device, and its bytes are counted."""
    sizes = gpu_sizes(replace(H100, workers=sms, cache_bytes=cache_mib * 2**20), free_gib * GIB)
    kernels = {dtype: Kernel(torch.device("meta"), dtype) for dtype in (Dtype.BF16, Dtype.FP16, Dtype.FP32)}
    main, timer = kernels[Dtype.BF16], SimpleNamespace(prepare=lambda work: work)
    monkeypatch.setattr(synthetic, "Decoder", lambda *held: SimpleNamespace(held=held, step=lambda: None))
    with PeakMemory() as memory:
        held = [synthetic.SyntheticRounds(main, sizes, 1), Rates(kernels, sizes, timer, 1)]
        held += [LinearSweep(kernel, sizes, timer, 1) for kernel in kernels.values()]
        held += [AttentionSweep(main, sizes, timer, 1), FlashSweep(main, sizes, timer, 1)]
    needed = sizes.needed_bytes(on_gpu=True)
    assert needed / 3 < memory.peak < needed - GIB / 2
    assert needed <= free_gib * GIB


class FakeCuda:
    """A GPU on which each op takes 2 µs and each launch of a graph 7 µs more."""

    def __init__(self):
        self.now_s, self.capturing, self.streams = 0.0, None, set()
        self._sleep = self.graph_pool_handle = lambda *cycles: None
        self.stream = self.device = lambda which: nullcontext()
        self.current_stream = lambda: self.Stream(None)

    def op(self):
        if self.capturing:
            self.capturing.ops += 1

    def Stream(self, device):  # noqa: N802
        return SimpleNamespace(device=device, wait_stream=lambda other: None)

    def CUDAGraph(self):  # noqa: N802
        def replay():
            self.now_s += 7e-6 + 2e-6 * graph.ops

        graph = SimpleNamespace(ops=0, replay=replay)
        return graph

    @contextmanager
    def graph(self, graph, pool, stream):
        self.capturing = graph
        self.streams.add(stream.device)
        yield
        self.capturing = None

    def Event(self, enable_timing):  # noqa: N802
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: 1e3 * (end.at - event.at))
        event.record = lambda: setattr(event, "at", self.now_s)
        return event


def test_a_kernels_time_leaves_out_the_graphs_launch(monkeypatch):
    cuda = FakeCuda()
    fake = SimpleNamespace(cuda=cuda, zeros=lambda size, device: SimpleNamespace(neg_=cuda.op))
    monkeypatch.setattr(timing, "torch", fake)
    trial = timing.GraphTimer("cuda:1").prepare(lambda: [cuda.op() for _ in range(3)])
    assert trial() == pytest.approx(6e-6)
    assert cuda.streams == {"cuda:1"}
