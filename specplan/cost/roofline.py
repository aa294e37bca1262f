"""The roofline: the rates that a kernel reaches, how memory and arithmetic overlap, and the ridge."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from specplan.cost.device import Numbers
from specplan.hardware.kernel_fit import RooflineFit

ACTIVATION_BYTES = 2

Fit = TypeVar("Fit", bound=RooflineFit, covariant=True)


@dataclass(frozen=True, slots=True)
class Roofline(Generic[Fit]):
    """One kernel on one device."""

    fit: Fit
    sm_count: float
    bytes_per_s: float
    flops_per_s: float
    """Both rates are those reached, not the peaks."""
    warm_l2_bytes: float = 0
    """The L2 in which a benchmark finds its operands again. In a model there is none."""

    def memory_s(self, moved_bytes: Numbers, reused_bytes: Numbers) -> Numbers:
        """`reused_bytes` is all that a benchmark reads before it comes back to the same operands."""
        from_memory_s = moved_bytes / self.bytes_per_s
        if not self.warm_l2_bytes:
            return from_memory_s
        hits = cached_share(reused_bytes, self.fit.l2_share * self.warm_l2_bytes)
        return (1 - hits) * from_memory_s + hits * moved_bytes / (self.sm_count * self.fit.l2_sm_bytes_per_s)

    def overlapped(self, first_s: Numbers, second_s: Numbers) -> Numbers:
        """A smooth maximum, which lies between the larger time and the sum."""
        power = self.fit.overlap
        joined: Numbers = (first_s**power + second_s**power) ** (1 / power)
        return joined


def ridge_rows(flops_per_s: float, bytes_per_s: float, bytes_per_weight: float) -> float:
    """The ridge: the rows at which a linear layer's arithmetic takes as long as reading its weights.

    Each row costs two FLOPs for each weight, while the weights are read once for all the rows.
    """
    return flops_per_s * bytes_per_weight / (2 * bytes_per_s)


def cached_share(reused_bytes: Numbers, cache_bytes: float) -> Numbers:
    """Nearly 1 while a working set fits in a cache, and nearly 0 once it is half as large again."""
    return 1 / (1 + (reused_bytes / cache_bytes) ** 8)
