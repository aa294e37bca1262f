"""The microbenchmarks of single kernels: peak rates, linear layers and attention.

Each holds a `series` of trials to be sampled, and then turns the samples into its result. All data is
random, because zeros draw less power and so run at higher clocks.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from specplan.core.dtypes import Dtype, bytes_per_value
from specplan.hardware.measurements import AttentionCurves, AttentionTimes, LinearTimes, TileTimes, TimeCurve
from specplan.profiler.sizes import FLASH_HEADS, HEAD_DIM, AttentionLoad, Sizes
from specplan.profiler.steps import find_tile
from specplan.profiler.timing import Series, Timer, Trial, Work, rounded, summarize
from specplan.runner.kernels.attention import LayerCache, Scoring
from specplan.runner.kernels.choice import Kernel, Linear
from specplan.runner.layout import PassLayout

_LAUNCHES = 200
_LAYERS = 4
_MOST_TOKENS = 17
_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: "PyTorch's flash attention",
    SDPBackend.EFFICIENT_ATTENTION: "PyTorch's memory-efficient attention",
}

_Pool = list[tuple[Linear, int]]
"""Linear layers, each with its number of inputs."""


def _random(kernel: Kernel, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernel.device, dtype=kernel.activation_dtype)


class Rates:
    """The peak rates: bandwidth past the caches, FLOPs in each number format, and kernel launches."""

    def __init__(self, kernels: Mapping[Dtype, Kernel], sizes: Sizes, timer: Timer, weight: float) -> None:
        device = next(iter(kernels.values())).device
        self._sizes = sizes
        source = torch.rand(sizes.buffer_bytes // 4, device=device)
        halves, cell = source.chunk(2), torch.zeros(1, device=device)
        products = {dtype: _product(kernel, *sizes.square) for dtype, kernel in kernels.items()}
        if fp8 := _fp8_product(device, *sizes.square):
            products[Dtype.FP8] = fp8
        self._dtypes = list(products)
        works: list[Work] = [
            source.sum,
            lambda: halves[0].copy_(halves[1]),
            lambda: [cell.neg_() for _ in range(_LAUNCHES)],
            *products.values(),
        ]
        self.series = Series([timer.prepare(work) for work in works], weight)

    @property
    def read_bytes_per_s(self) -> float:
        return rounded(self._sizes.buffer_bytes / self.series.medians_s[0])

    @property
    def read_spread(self) -> float:
        curve = summarize((1, 2), self.series.samples_s[:, :2])
        return rounded(curve.spread_s[0] / curve.time_s[0])

    @property
    def copy_bytes_per_s(self) -> float:
        """Half of the buffer is read, and half written."""
        return rounded(self._sizes.buffer_bytes / self.series.medians_s[1])

    @property
    def launch_s(self) -> float:
        return rounded(self.series.medians_s[2] / _LAUNCHES)

    @property
    def flops_per_s(self) -> dict[Dtype, float]:
        rows, side = self._sizes.square
        times = zip(self._dtypes, self.series.medians_s[3:], strict=True)
        return {dtype: rounded(2 * rows * side**2 / time_s) for dtype, time_s in times}


def _product(kernel: Kernel, rows: int, side: int) -> Work:
    x = _random(kernel, rows, side)
    return partial(kernel.linear(torch.randn(side, side, device=kernel.device).div_(side**0.5)), x)


def _fp8_product(device: torch.device, rows: int, side: int) -> Work | None:
    """None where the device or this torch has no fp8 matrix product. A CPU would only emulate one."""
    if device.type != "cuda":
        return None
    try:
        x, weight = (torch.randn(n, side, device=device).to(torch.float8_e4m3fn) for n in (rows, side))
        one = torch.ones((), device=device)
        work = partial(torch._scaled_mm, x, weight.T, one, one, out_dtype=torch.bfloat16)
        work()
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return work


class LinearSweep:
    """A linear kernel's time against rows, for small and large matrices.

    Each trial goes through a pool of matrices of one size, which together are twice as large as the cache.
    The sizes take turns too, so every matrix comes from memory, as a model's weights do.
    """

    def __init__(self, kernel: Kernel, sizes: Sizes, timer: Timer, weight: float) -> None:
        self._kernel, self._sizes = kernel, sizes
        self._pools = [_pool(kernel, shape, sizes) for shape in sizes.matrices]
        most_rows = max(sizes.linear_rows)
        inputs = {side: _random(kernel, most_rows, side) for shape in sizes.matrices for side in shape}
        trials = [
            timer.prepare(partial(_multiply, [(layer, inputs[side][:rows]) for layer, side in pool]))
            for rows in sizes.linear_rows
            for pool in self._pools
        ]
        self.series = Series(trials, weight)

    def result(self) -> LinearTimes:
        rows = self._sizes.linear_rows
        samples_s = self.series.samples_s.reshape(-1, len(rows), len(self._pools))
        per_call_s = samples_s / np.array([len(pool) for pool in self._pools])
        curves = {
            math.prod(shape): summarize(rows, per_call_s[:, :, index])
            for index, shape in enumerate(self._sizes.matrices)
        }
        # A CPU's kernels spread their rows evenly over their tiles, so a step is as small as the noise.
        tile_rows = None if self._kernel.device.type == "cpu" else find_tile(curves[max(curves)])
        return LinearTimes(kernel=self._kernel.name, tile_rows=tile_rows, by_weights=curves)


def _pool(kernel: Kernel, shape: tuple[int, int], sizes: Sizes) -> _Pool:
    """Half of the layers have more outputs than inputs and half have fewer, as in a model."""
    pairs = sizes.matrix_pairs(shape, bytes_per_value(kernel.weight_dtype))
    noise = torch.randn(math.prod(shape), device=kernel.device).mul_(0.02)
    return [
        (kernel.linear(noise.view(outputs, inputs).clone()), inputs)
        for inputs, outputs in (shape, shape[::-1]) * pairs
    ]


def _multiply(calls: Sequence[tuple[Linear, Tensor]]) -> None:
    for layer, x in calls:
        layer(x)


class AttentionSweep:
    """The runner's attention against rows, at each load and context.

    In a real pass the weights have pushed a layer's keys out of the caches. So each call here takes its keys
    from the next part of a pool that overfills them.
    """

    def __init__(self, kernel: Kernel, sizes: Sizes, timer: Timer, weight: float) -> None:
        self._kernel, self._sizes = kernel, sizes
        self._pool, self._taken = _random(kernel, sizes.kv_pool_values(kernel.activation_dtype.itemsize)), 0
        self._noise = _random(kernel, sizes.attention_loads[-1].heads * max(sizes.attention_rows) * HEAD_DIM)
        self._cases = [(load, context) for load in sizes.attention_loads for context in load.contexts]
        trials = [self._trial(timer, *case, rows) for rows in sizes.attention_rows for case in self._cases]
        call = self._trial(timer, AttentionLoad(1, 1, ()), 8, 1)
        self.series = Series([call, *trials, call], weight)  # the first only brings the code into the caches

    def _trial(self, timer: Timer, load: AttentionLoad, context: int, rows: int) -> Trial:
        """The time of one layer in a verify pass, whose drafted tokens are the last of the context."""
        shape, tokens = (2, load.sequences, load.kv_heads, context, HEAD_DIM), _tokens(rows)
        layers = min(max(len(self._pool) // (_LAYERS * math.prod(shape)), 1), _LAYERS)
        caches = [LayerCache(*self._take(math.prod(shape)).view(shape)) for _ in range(layers)]
        query = self._noise[: load.heads * rows * HEAD_DIM].view(load.sequences, tokens, -1, HEAD_DIM)
        start = torch.full((load.sequences,), context - tokens, device=query.device)
        layout = PassLayout.causal(slice(0, load.sequences), start, context - tokens, tokens)
        attend, scoring = self._kernel.attend, Scoring(HEAD_DIM**-0.5)

        def work() -> None:
            for cache in caches:
                attend(query, cache, layout, scoring)

        trial = timer.prepare(work)
        return lambda: trial() / layers

    def _take(self, values: int) -> Tensor:
        self._taken = values + (self._taken if self._taken + values <= len(self._pool) else 0)
        return self._pool[self._taken - values : self._taken]

    def result(self) -> AttentionTimes:
        rows = self._sizes.attention_rows
        samples_s = self.series.samples_s[:, 1:-1].reshape(-1, len(rows), len(self._cases))
        curves: dict[int, dict[int, TimeCurve]] = {}
        for index, (load, context) in enumerate(self._cases):
            curves.setdefault(load.heads, {})[context] = summarize(rows, samples_s[:, :, index])
        *lighter, full = (AttentionCurves(heads=heads, by_context=one) for heads, one in curves.items())
        return AttentionTimes(
            heads=full.heads,
            by_context=full.by_context,
            head_dim=HEAD_DIM,
            call_s=self.series.medians_s[-1],
            kernel=self._kernel.attention_name,
            tile_rows=self._kernel.attention_tile_rows(HEAD_DIM),
            most_tokens=max(map(_tokens, rows)),
            lighter_loads=lighter,
        )


def _tokens(rows: int) -> int:
    """The most tokens of a usual draft that make exactly `rows` with a whole group of query heads."""
    return max(tokens for tokens in range(1, _MOST_TOKENS + 1) if rows % tokens == 0)


class FlashSweep:
    """PyTorch's fused attention against rows, to find its tile.

    It keeps every SM busy, because idle SMs would take a second tile at no cost and hide the step.
    """

    def __init__(self, kernel: Kernel, sizes: Sizes, timer: Timer, weight: float) -> None:
        self._rows = sizes.flash_rows
        keys, values, noise = (
            _random(kernel, sizes.flash_sequences, FLASH_HEADS, length, HEAD_DIM)
            for length in (sizes.flash_context, sizes.flash_context, max(self._rows))
        )
        queries = [noise[:, :, :rows] for rows in self._rows]
        backends = _BACKENDS if sizes.flash_sequences else ()
        self._backend = next((one for one in backends if _runs(one, queries[0], keys, values)), None)
        works = [partial(_fused, self._backend, query, keys, values) for query in queries if self._backend]
        self.series = Series([timer.prepare(work) for work in works], weight)

    def result(self) -> TileTimes | None:
        if self._backend is None:
            return None
        curve = summarize(self._rows, self.series.samples_s)
        return TileTimes(kernel=_BACKENDS[self._backend], tile_rows=find_tile(curve), curve=curve)


def _fused(backend: SDPBackend, query: Tensor, keys: Tensor, values: Tensor) -> None:
    with sdpa_kernel(backend):
        F.scaled_dot_product_attention(query, keys, values)


def _runs(backend: SDPBackend, query: Tensor, keys: Tensor, values: Tensor) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch lists why each other backend is off
            _fused(backend, query, keys, values)
    except RuntimeError:
        return False
    return True
