"""The time of each op, read from the curves that `profile-gpu` measured with the runner's kernels."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from specplan.core.dtypes import WEIGHT_FORMATS, Dtype, WeightFormat
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Array, Heads, Numbers, OpTime, Routing
from specplan.cost.ops import FittedDevice
from specplan.cost.roofline import ridge_rows
from specplan.cost.serving import Overheads
from specplan.hardware.kernel_fit import OpFit, Section
from specplan.hardware.measurements import AttentionTimes, Measurements, TimeCurve
from specplan.hardware.profile import Profile


class Surface:
    """A kernel's time as a function of rows and of size, from curves against rows at a few sizes.

    Rows were measured on both sides of each tile edge, so interpolating between them keeps the steps. In
    size, time is a fixed cost plus a rate: a straight line between two curves, and beyond the outer ones.
    A dip is treated as noise and levelled, so that more work never takes less time.
    """

    def __init__(self, by_size: Mapping[int, TimeCurve]) -> None:
        sizes = sorted(by_size)
        self._rows = np.unique(np.concatenate([curve.rows for curve in by_size.values()]))
        measured = [_at(self._rows, by_size[size].rows, by_size[size].time_s) for size in sizes]
        times = np.maximum.accumulate([_rising(curve) for curve in measured])
        slopes = np.diff(times, axis=0) / np.diff(sizes)[:, None]
        fixed = np.minimum(_rising(np.maximum(times[0] - slopes[0] * sizes[0], 0)), times[0])
        self._sizes, self._times = [0, *sizes], [fixed, *times]
        self._last_slope = _rising(slopes[-1])
        self.most_rows = float(self._rows[-1])

    def time_s(self, rows: Numbers, size: Numbers) -> Array:
        times = [_at(rows, self._rows, curve) for curve in self._times]
        total = times[0] + _at(rows, self._rows, self._last_slope) * np.maximum(size - self._sizes[-1], 0)
        for (low, high), (low_s, high_s) in zip(pairwise(self._sizes), pairwise(times), strict=True):
            total = total + (high_s - low_s) * np.clip((size - low) / (high - low), 0, 1)
        return np.asarray(total)


def _at(rows: Numbers, measured_rows: Sequence[int] | Array, times: Sequence[float] | Array) -> Array:
    """Interpolate a curve. Past its end a kernel is compute-bound, so time is proportional to rows."""
    return np.asarray(np.interp(rows, measured_rows, times) * np.maximum(rows / measured_rows[-1], 1))


def _rising(curve: Array) -> Array:
    """The nearest curve, by least squares, that never falls."""
    from scipy.optimize import isotonic_regression  # slow to import, and most plans use no measured curves

    return np.asarray(isotonic_regression(curve).x)


class AttentionSurfaces:
    """The runner's attention time for any number of KV heads, from the few loads that were measured."""

    def __init__(self, measured: AttentionTimes, profile: Profile) -> None:
        self._measured, self._workers = measured, profile.sm_count.value
        self._padded_rows = measured.tile_rows if profile.kind == "gpu" else None  # a CPU computes no padding
        self._heads = [load.heads for load in measured.loads]
        self._surfaces = [Surface(load.by_context) for load in measured.loads]

    def time_s(self, heads: Numbers, rows: Numbers, context: Numbers) -> Array:
        """Time is a straight line in heads between two loads, and proportional to heads outside them."""
        times = list(accumulate((self._work_s(one, rows, context) for one in self._surfaces), np.maximum))
        least, most = self._heads[0], self._heads[-1]
        # Heads run side by side, so having fewer heads than workers saves no time.
        total = times[0] * np.clip(heads, min(self._workers, least), least) / least
        for (low, high), (low_s, high_s) in zip(pairwise(self._heads), pairwise(times), strict=True):
            total = total + (high_s - low_s) * np.clip((heads - low) / (high - low), 0, 1)
        return np.asarray(self._measured.call_s + total + times[-1] * np.maximum(heads / most - 1, 0))

    def _work_s(self, surface: Surface, rows: Numbers, context: Numbers) -> Array:
        """The time beyond the call itself. Past the measured rows, a GPU's grows by whole tiles."""
        tile, most = self._padded_rows, surface.most_rows
        padded = np.ceil(rows / tile) / np.ceil(most / tile) if tile else rows / most
        work_s = np.maximum(surface.time_s(np.minimum(rows, most), context) - self._measured.call_s, 0)
        return np.asarray(work_s * np.maximum(padded, 1))


class MeasuredDevice:
    def __init__(self, profile: Profile, fits: Mapping[Section, OpFit]) -> None:
        self._fitted = FittedDevice(profile, fits)  # for communication, which is not measured
        self.profile = profile
        self._measured = _measurements(profile)
        self._bandwidth = profile.bandwidth_bytes_per_s.value
        self._linear = {dtype: Surface(times.by_weights) for dtype, times in self._measured.linear.items()}
        self._experts = Surface(self._measured.experts.by_weights) if self._measured.experts else None
        self._attention = AttentionSurfaces(self._measured.attention, profile)

    def _nearest(self, weight: WeightFormat) -> Dtype:
        """The type of `weight` if it was measured, or else the measured type that is nearest in width."""
        return min(self._linear, key=lambda d: (d != weight.name, abs(WEIGHT_FORMATS[d].bits - weight.bits)))

    def _rate(self, dtype: Dtype) -> float:
        rates = self.profile.flops_per_s
        return rates[dtype if dtype in rates else next(iter(rates))].value

    def linear(self, rows: Numbers, inputs: float, outputs: float, weight: WeightFormat) -> OpTime:
        dtype, weights = self._nearest(weight), inputs * outputs
        surface = self._linear[dtype]
        memory_s = weights * weight.bytes_per_weight / self._bandwidth
        compute_s = 2 * rows * weights / self._rate(dtype)
        total_s = surface.time_s(rows, weights)
        if weight.bits != WEIGHT_FORMATS[dtype].bits:
            # This format was not measured. Assume the same arithmetic, and change the time to read it.
            reading_s = surface.time_s(1.0, weights * weight.bits / WEIGHT_FORMATS[dtype].bits)
            total_s = np.maximum(total_s - surface.time_s(1.0, weights) + reading_s, compute_s)
        total_s = np.maximum(total_s - self._measured.runner.saved_call_s, total_s / 2)
        return OpTime(total_s, memory_s, compute_s)

    def attention(
        self, kernel: AttentionKernel, heads: Heads, batch: Numbers, query_tokens: Numbers, context: Numbers
    ) -> OpTime:
        """The measured kernel's time, whichever `kernel` is named."""
        measured = self._measured.attention
        rows, width = query_tokens * heads.query_heads / heads.kv_heads, heads.key_dim + heads.value_dim
        count = batch * heads.kv_heads
        total_s = self._attention.time_s(count, rows, context * width / (2 * measured.head_dim))
        memory_s = count * context * heads.entry_bytes / self._bandwidth
        return OpTime(total_s, memory_s, 2 * count * context * rows * width / self._rate(Dtype.BF16))

    def experts(
        self,
        rows: Numbers,
        active: Numbers,
        inputs: float,
        width: float,
        gated: bool,
        weight: WeightFormat,
        *,
        routing: Routing,
    ) -> OpTime:
        """Each expert in use is two linear layers over its share of the rows, unless one kernel runs all."""
        each, costs = rows / active, self._measured.runner
        up = self.linear(each, inputs, (2 if gated else 1) * width, weight)
        down = self.linear(each, width, inputs, weight)
        kernels_s = active * (up.total_s + down.total_s + costs.expert_s)
        if self._experts and weight.bits == WEIGHT_FORMATS[Dtype.BF16].bits:
            kernels_s = self._experts.time_s(each, active * inputs * width * (3 if gated else 2))
        return OpTime(
            costs.routing_s + kernels_s,
            active * (up.memory_s + down.memory_s),
            active * (up.compute_s + down.compute_s),
        )

    def all_reduce(self, message_bytes: Numbers, gpus: int) -> Numbers:
        return self._fitted.all_reduce(message_bytes, gpus)

    def all_to_all(self, sent_bytes: Numbers, gpus: int) -> Numbers:
        return self._fitted.all_to_all(sent_bytes, gpus)

    def small_ops(self, count: float, moved_bytes: Numbers) -> Numbers:
        return count * self._measured.launch_s + moved_bytes * self._measured.runner.activation_s_per_byte

    def ridge_rows(self, weight: WeightFormat) -> float:
        return ridge_rows(self._rate(self._nearest(weight)), self._bandwidth, weight.bytes_per_weight)


def runner_overheads(profile: Profile, *, fused: bool = True) -> Overheads:
    """The runner's time outside its kernels. `fused` is true of the Llama family, whose layers it fuses."""
    costs = _measurements(profile).runner
    shared = costs.model_dump(include=set(Overheads.model_fields))
    return Overheads(**shared | {"layer_s": costs.layer_s + (0 if fused else costs.unfused_layer_s)})


def _measurements(profile: Profile) -> Measurements:
    assert profile.measurements, "only a profile from profile-gpu has curves"
    return profile.measurements
