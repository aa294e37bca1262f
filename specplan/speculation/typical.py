"""Each method's acceptance as people have published it.

`python -m benchmarks.fit_acceptance` fits the table; reports/accuracy.md credits the sources.
"""

from dataclasses import dataclass

from specplan.core.names import Method


@dataclass(frozen=True, slots=True)
class Typical:
    """The first position's chance at the 10th, 50th and 90th percentile, and how it fades (see Curve)."""

    low: float
    median: float
    high: float
    fade: float
    series: int
    """Published drafter and workload pairs behind it."""


TYPICAL = {
    Method.DRAFT_MODEL: Typical(low=0.64, median=0.74, high=0.87, fade=1.0, series=15),
    Method.EAGLE: Typical(low=0.58, median=0.7, high=0.82, fade=1.35, series=1),
    Method.EAGLE3: Typical(low=0.63, median=0.75, high=0.87, fade=1.2, series=48),
    Method.MTP: Typical(low=0.78, median=0.89, high=0.93, fade=1.55, series=11),
    Method.DFLASH: Typical(low=0.73, median=0.87, high=0.91, fade=1.05, series=12),
    Method.NGRAM: Typical(low=0.23, median=0.32, high=0.51, fade=0.7, series=6),
    Method.MEDUSA: Typical(low=0.32, median=0.44, high=0.56, fade=1.35, series=1),
}
