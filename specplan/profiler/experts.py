"""The microbenchmark of the runner's kernel for experts."""

from functools import partial

import torch
from torch import Tensor

from specplan.hardware.measurements import ExpertTimes
from specplan.profiler.sizes import Sizes
from specplan.profiler.timing import Series, Timer, summarize
from specplan.runner.kernels.choice import Kernel, Mixture
from specplan.runner.kernels.experts import Experts, Stack

_EXPERTS = 32
_IN_USE = (4, 8, 32)
_TOKENS_PER_ROW = 4  # each token goes to a quarter of the experts in use
_ROWS = (1, 2, 4, 5, 16, 64, 65, 128, 129, 256)  # a block grows after 16 tokens, and is full at 64 rows
_CPU_ROWS = (1, 2, 4, 8, 12, 32)


def _shape(sizes: Sizes) -> tuple[int, int]:
    """An expert's inputs and width. On a GPU they are those of Qwen3-30B-A3B, so 32 overfill any L2."""
    hidden = sizes.matrices[1][0]
    return hidden, 3 * hidden // 8


def expert_bytes(sizes: Sizes) -> int:
    """The weights, and the activations of the largest trial."""
    hidden, width = _shape(sizes)
    return 2 * 3 * _EXPERTS * (hidden * width + max(_ROWS) * (hidden + width))


class ExpertSweep:
    """A layer's time against the rows of each expert, with few experts in use and with many.

    Each trial goes through all the experts, a few in each call, so that their weights come from memory.
    """

    def __init__(self, kernel: Kernel, sizes: Sizes, timer: Timer, weight: float) -> None:
        hidden, width = _shape(sizes)
        self._rows = _CPU_ROWS if kernel.device.type == "cpu" else _ROWS
        self._kernel, self._expert_weights = kernel, 3 * hidden * width
        noise = partial(torch.randn, device=kernel.device, dtype=kernel.activation_dtype)
        up, down = noise(_EXPERTS, 2 * width, hidden).mul_(0.02), noise(_EXPERTS, hidden, width).mul_(0.02)
        mixture = kernel.experts(Experts(Stack(up), kernel.gate, Stack(down)))
        x, works = noise(_TOKENS_PER_ROW * max(self._rows), hidden), []
        for rows in self._rows:
            tokens = _TOKENS_PER_ROW * rows
            for used in _IN_USE:
                routes = torch.arange(rows * used, device=kernel.device).view(tokens, -1) % used
                calls = [routes + first for first in range(0, _EXPERTS, used)]
                works.append(partial(_run, mixture, x[:tokens], calls, noise(routes.shape)))
        for work in works:  # each block size has its trial now, outside any capture
            work()
        self.series = Series([timer.prepare(work) for work in works if kernel.groups_experts], weight)

    def result(self) -> ExpertTimes:
        samples_s = self.series.samples_s.reshape(-1, len(self._rows), len(_IN_USE))
        curves = {
            used * self._expert_weights: summarize(self._rows, samples_s[:, :, index] * used / _EXPERTS)
            for index, used in enumerate(_IN_USE)
        }
        return ExpertTimes(kernel=self._kernel.experts_name, by_weights=curves)


def sweep_experts(kernel: Kernel, sizes: Sizes, timer: Timer, weight: float) -> ExpertSweep | None:
    """None where the kernel does not run, since the linear layers that stand in are timed anyway."""
    sweep = ExpertSweep(kernel, sizes, timer, weight) if kernel.groups_experts else None
    return sweep if kernel.groups_experts else None  # it may have failed a trial just now


def _run(mixture: Mixture, x: Tensor, calls: list[Tensor], shares: Tensor) -> None:
    for routes in calls:
        mixture(x, routes, shares)
