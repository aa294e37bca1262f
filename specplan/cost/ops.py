"""The time of each op on a profiled device: a launch, plus a smooth maximum of memory and arithmetic."""

import numpy as np

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.core.names import Origin
from specplan.cost.device import Heads, Numbers, OpTime
from specplan.cost.tiles import tiling
from specplan.engines.kernels import AttentionKernel
from specplan.hardware.profile import Profile, Quantity


def _reached(rate: Quantity, share: float) -> float:
    return rate.value * (1 if rate.origin is Origin.MEASURED else share)


def _op(launch_s: float, memory_s: Numbers, compute_s: Numbers) -> OpTime:
    return OpTime(launch_s + (memory_s**3 + compute_s**3) ** (1 / 3), memory_s, compute_s)


class FittedDevice:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._bandwidth = _reached(profile.bandwidth_bytes_per_s, 0.88)

    def _rate(self, dtype: Dtype) -> float:
        rates = self.profile.flops_per_s
        return _reached(next(rates[d] for d in (dtype, Dtype.BF16, *rates) if d in rates), 0.72)

    def linear(self, rows: Numbers, inputs: float, outputs: float, weight: WeightFormat) -> OpTime:
        moved_bytes = inputs * outputs * weight.bytes_per_weight + 2 * rows * (inputs + outputs)
        return _op(
            4e-6, moved_bytes / self._bandwidth, 2 * rows * inputs * outputs / self._rate(weight.compute)
        )

    def attention(
        self, kernel: AttentionKernel, heads: Heads, batch: Numbers, query_tokens: Numbers, context: Numbers
    ) -> OpTime:
        blocks, tile = tiling(kernel, heads.query_heads / heads.kv_heads, query_tokens)
        entries = batch * heads.kv_heads * context
        flops = 2 * entries * blocks * tile * (heads.key_dim + heads.value_dim)
        busy = np.minimum(1, batch * heads.kv_heads * blocks / self.profile.sm_count.value)
        busy = np.where(np.less_equal(query_tokens, kernel.split_kv_tokens or np.inf), 1, busy)
        return _op(
            11e-6, entries * heads.entry_bytes / self._bandwidth, flops / self._rate(Dtype.BF16) / busy
        )

    def experts(
        self, rows: Numbers, active: Numbers, inputs: float, width: float, gated: bool, weight: WeightFormat
    ) -> OpTime:
        weights = (3 if gated else 2) * inputs * width
        memory_s = active * weights * weight.bytes_per_weight / self._bandwidth
        return _op(25e-6, memory_s, 2 * rows * weights / self._rate(weight.compute) / 0.7)

    def all_reduce(self, message_bytes: Numbers, gpus: int) -> Numbers:
        link = self.profile.nvlink_bytes_per_s or self.profile.pcie_bytes_per_s
        return (gpus > 1) * 6e-6 + 2 * (gpus - 1) / gpus * message_bytes / (
            0.6 * link.value if link else 1e10
        )

    def small_ops(self, count: float, moved_bytes: Numbers) -> Numbers:
        return count * 2.5e-6 + moved_bytes / self._bandwidth

    def ridge_rows(self, weight: WeightFormat) -> float:
        return self._rate(weight.compute) * weight.bytes_per_weight / (2 * self._bandwidth)
