"""Which draft length to launch next, and which to serve with. Pure: it sees only speedups.

A few measurements cannot say why a prediction missed. The costs may be smooth, as the fit has them. Or the
engine may have a cliff between two measured lengths, or a faster kernel beyond the longest. The next launch
is the length with the largest expected gain over the best one measured, across these explanations (expected
improvement: Jones, Schonlau and Welch, 1998). The chances below are judgements, and not fitted to data.
"""

import math
from bisect import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from specplan.cost.device import Array
from specplan.engines.plan import DraftRange
from specplan.speculation.prediction import TIE

_CLIFF_CHANCE = 0.6
"""That the error changes between two measured lengths in one step, and not smoothly."""
_DIP_CHANCE = 0.3
"""That the error at the longest measured length is its kernel's, and is gone some way further on."""
_KERNEL_SPAN = 4
"""In tokens, how far on that usually is."""
_DEEPEST_DIP = 1.6
"""The most by which such a change of kernel speeds up a round."""
_LEAST_DOUBT = 0.015
_DOUBT_PER_ERROR = 0.05
"""One token from a measurement, a speedup is uncertain by the former and this share of the worst error."""
POOR_FIT = 0.1
"""A fit that misses a measured speedup by more than this has the wrong form for the deployment."""
_REACH = 4
"""A launch goes no further than twice the longest measured length, plus this."""


@dataclass(frozen=True, slots=True)
class Curve:
    """The speedups at one batch size. The arrays follow `lengths`, which starts at 0."""

    lengths: Sequence[int]
    accept_lengths: Array
    unfitted: Array
    """With the measured acceptance, but the costs from before any launch."""
    fitted: Array
    measured: Mapping[int, float]
    """It includes plain decoding, as 1."""

    @property
    def fit_error(self) -> float:
        """The most by which the fit misses a measured speedup, as a share of it."""
        return float(np.abs(np.expm1(-self._errors(self.fitted)[1])).max())

    def gain(self, length: int) -> float:
        """The expected gain over the best measured speedup from launching `length`, as a share of it."""
        if length in self.measured or length > 2 * max(self.measured) + _REACH:
            return 0.0
        known, errors = self._errors(self.unfitted)
        distance = min(abs(length - one) for one in known)
        doubt = math.hypot(_LEAST_DOUBT, _DOUBT_PER_ERROR * np.abs(errors).max()) * math.sqrt(distance)
        best = max(self.measured.values())
        return sum(
            chance * _mean_excess(math.log(one / best), doubt) for chance, one in self._outcomes(length)
        )

    def _outcomes(self, length: int) -> list[tuple[float, float]]:
        """The chance of each explanation, and the speedup that `length` would have under it."""
        index, (known, errors) = self.lengths.index(length), self._errors(self.unfitted)
        unfitted, smooth = self.unfitted[index], self._if_smooth(length)
        if length > known[-1]:
            chance = _DIP_CHANCE * -math.expm1((known[-1] - length) / _KERNEL_SPAN)
            steps = [(chance, min(unfitted, _DEEPEST_DIP * smooth))]
        else:
            above = int(np.searchsorted(known, length))
            passed = (length - known[above - 1]) / (known[above] - known[above - 1])
            steps = [
                (_CLIFF_CHANCE * (1 - passed), unfitted * math.exp(errors[above - 1])),
                (_CLIFF_CHANCE * passed, unfitted * math.exp(errors[above])),
            ]
        return [(1 - sum(chance for chance, _ in steps), smooth), *steps]

    def _if_smooth(self, length: int) -> float:
        """The fit's speedup. If the fit is poor, a round costs what a line through the measured ones says."""
        index, known = self.lengths.index(length), sorted(self.measured)
        if self.fit_error <= POOR_FIT:
            return float(self.fitted[index])
        in_steps = [self.accept_lengths[self.lengths.index(one)] / self.measured[one] for one in known]
        beyond = max(length / known[-1] - 1, 0) * max(in_steps[-1] - 1, 0)
        return float(self.accept_lengths[index] / (np.interp(length, known, in_steps) + beyond))

    def _errors(self, predicted: Array) -> tuple[list[int], Array]:
        known = sorted(self.measured)
        return known, np.log([self.measured[one] / predicted[self.lengths.index(one)] for one in known])


def _mean_excess(mean: float, deviation: float) -> float:
    """The mean of max(x, 0) for a normally distributed x."""
    normal = NormalDist()
    return mean * normal.cdf(mean / deviation) + deviation * normal.pdf(mean / deviation)


def next_length(curves: Sequence[Curve], candidates: Collection[int], *, is_last: bool) -> int | None:
    """None if no length is likely to change the answer.

    The last launch needs a larger gain, because it could measure the drift instead. An earlier one that would
    fall between two measured lengths splits the gain there in half, so that the next can take either side.
    """
    gains = {length: [curve.gain(length) for curve in curves] for length in sorted(candidates)}
    worthwhile = [length for length, each in gains.items() if max(each) > (2 * TIE if is_last else TIE)]
    best = max(worthwhile, key=lambda length: sum(gains[length]), default=None)
    known = sorted({length for curve in curves for length in curve.measured})
    if best is None or is_last or best > known[-1]:
        return best
    gap = [length for length in worthwhile if bisect(known, length) == bisect(known, best)]
    running = np.cumsum([sum(gains[length]) for length in gap])
    return gap[int(np.searchsorted(running, running[-1] / 2))]


def best_lengths(measured: Mapping[int, Mapping[int, float]], *, can_schedule: bool) -> dict[int, int]:
    """For each batch size's speedups by length, the shortest length that ties with the fastest.

    Without a schedule, one length must serve them all: that with the best geometric mean.
    """
    if can_schedule:
        return {batch: _shortest_best(speedups) for batch, speedups in measured.items()}
    shared = set.intersection(*map(set, measured.values()))
    means = {
        length: math.prod(speedups[length] for speedups in measured.values()) ** (1 / len(measured))
        for length in shared
    }
    return dict.fromkeys(measured, _shortest_best(means))


def _shortest_best(speedups: Mapping[int, float]) -> int:
    return min(length for length, one in speedups.items() if one >= (1 - TIE) * max(speedups.values()))


def as_ranges(best: Mapping[int, int]) -> list[DraftRange]:
    """A schedule that changes length halfway, on a log scale, between two measured batch sizes."""
    batches = sorted(best)
    if len(set(best.values())) == 1:
        return [DraftRange(batches[-1], batches[-1], best[batches[-1]])]
    ranges: list[DraftRange] = []
    for batch, following in zip(batches, [*batches[1:], batches[-1]], strict=True):
        start = ranges[-1].max_batch + 1 if ranges else 1
        if ranges and ranges[-1].draft_length == best[batch]:
            start = ranges.pop().min_batch
        ranges.append(DraftRange(start, math.isqrt(batch * following), best[batch]))
    return ranges
