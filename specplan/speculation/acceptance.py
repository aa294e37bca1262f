"""Acceptance as a survival curve: the share of rounds in which each drafted position is accepted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from specplan.core.names import Origin
from specplan.cost.device import Array


class Counted(NamedTuple):
    """A replay under one gate: the tokens that a step drafted and accepted, at lengths 1, 2, ..."""

    p_min: float
    drafted: tuple[float, ...]
    accepted: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class SurvivalCurve:
    """Position i survives with chance `first ** (i ** fade)`, after any positions that were measured.

    A fade of 1 is a constant alpha. Above 1 a drafter gets worse with depth, as EAGLE and MTP heads do;
    below 1, a draft that has come far is likely to go on, as a copied n-gram is.
    """

    first: float
    fade: float = 1.0
    measured: tuple[float, ...] = ()
    drafting_share: float = 1.0
    """The share of steps that have a draft. The rest of the curve describes those rounds."""
    rank_shares: tuple[float, ...] = ()
    """How often the drafter's first, second, ... choice is right, where that was measured."""
    gates: tuple[Counted, ...] = ()
    """By rising `p_min`. The rest of the curve is that of drafts with no gate."""

    def survival(self, depth: int) -> Array:
        """Positions 1 to `depth`, in rounds that have a draft."""
        exponents = np.arange(1, depth + 1, dtype=float) ** self.fade
        known = min(len(self.measured), depth)
        if not known:
            return self.first**exponents
        tail = self.measured[known - 1] * self.first ** (exponents[known:] - exponents[known - 1])
        return np.concatenate([self.measured[:known], tail])

    def accept_lengths(self, depth: int) -> Array:
        """Tokens per round, bonus included, for chains of 0 to `depth` (Leviathan et al. 2023, eq. 1)."""
        return np.concatenate([[1.0], self.drafting_share * self.survival(depth)]).cumsum()

    def conditional(self, depth: int) -> Array:
        """The chance of each position, given that those before it were accepted."""
        survival = self.survival(depth)
        before = np.concatenate([[1.0], survival[:-1]])
        return np.asarray(survival / np.where(before > 0, before, 1))

    def choices(self, depth: int, width: int) -> Array:
        """[depth, width]: the chance that each of the drafter's best choices is right, given its parent.

        The chance that the first k choices are all wrong falls as a power of k (Chen et al. 2024, Sequoia).
        We take the first choice's own chance as that power, since a weak drafter also ranks tokens badly.
        """
        firsts = self.conditional(depth)[:, None]
        missed = np.arange(1.0, width + 1) ** -firsts  # as a share of the first choice's misses
        if len(self.rank_shares) > 1 and self.rank_shares[0] < 1:
            known = np.maximum(1 - np.cumsum(self.rank_shares[:width]), 0) / (1 - self.rank_shares[0])
            missed *= known[-1] / missed[:, len(known) - 1 : len(known)]
            missed[:, : len(known)] = known
        return np.hstack([firsts, (1 - firsts) * -np.diff(missed)])


Spread = tuple[SurvivalCurve, SurvivalCurve]


@dataclass(frozen=True, slots=True)
class Expectation:
    curve: SurvivalCurve
    origin: Origin
    source: str
    depth: float | None = None
    """The draft length at which it was measured."""
    spread: Spread | None = None
    """The 10th and 90th percentile, for a typical acceptance or a measurement that leaves doubt."""
    drafting_share_known: bool = True
    guessed: bool = False
    """It is typical of published results, and nothing that the user measured or gave."""
    looks_broken: bool = False
    p_min: float = 0.0
    """The gate under which it was measured."""


def solve_first(
    shape: SurvivalCurve, accept_length: Callable[[SurvivalCurve], float], wanted: float
) -> SurvivalCurve:
    """`shape` with the first position's chance at which `accept_length` gives `wanted`."""
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        if accept_length(replace(shape, first=middle)) < wanted:
            low = middle
        else:
            high = middle
    return replace(shape, first=(low + high) / 2)


@lru_cache(maxsize=64)
def through_accept_length(accept_length: float, depth: float, fade: float = 1.0) -> SurvivalCurve:
    """The curve of that fade on which chains of `depth`, which may be a mean, give `accept_length`."""
    whole = int(np.ceil(depth))
    lengths = np.arange(whole + 1)
    return solve_first(
        SurvivalCurve(0, fade),
        lambda curve: float(np.interp(depth, lengths, curve.accept_lengths(whole))),
        accept_length,
    )


def through_positions(survival: list[float], fade: float = 1.0) -> SurvivalCurve:
    """Measured positions as they are, continued by the curve that gives the same accept length."""
    measured = tuple(np.minimum.accumulate(survival).tolist())
    return replace(through_accept_length(1 + sum(measured), len(measured), fade), measured=measured)


def through_points(points: list[tuple[float, float]], fade: float = 1.0) -> SurvivalCurve:
    """The curve through the (draft length, accept length) of several runs.

    What a run gains over the next shorter one is shared among the positions between them as the longest
    run's curve shares it. Noise can make a deeper position look better, and is then averaged out.
    """
    by_depth = {0: 1.0} | {max(round(depth), 1): length for depth, length in sorted(points)}
    depth = max(by_depth)
    survival = through_accept_length(by_depth[depth], depth, fade).survival(depth) + 1e-12
    for shorter, longer in pairwise(by_depth):
        survival[shorter:longer] *= (by_depth[longer] - by_depth[shorter]) / survival[shorter:longer].sum()
    if (np.diff(survival) > 0).any():
        from scipy.optimize import isotonic_regression

        survival = isotonic_regression(survival, increasing=False).x
    return through_positions(survival.clip(0, 1).tolist(), fade)


def shifted(curve: SurvivalCurve, depth: float, tokens: float) -> SurvivalCurve:
    """A curve of the same shape that accepts about `tokens` more in each round of `depth`."""
    smooth = replace(curve, measured=(), drafting_share=1.0)
    lengths = smooth.accept_lengths(int(np.ceil(depth)))
    accept_length = float(np.interp(depth, np.arange(len(lengths)), lengths))
    moved = through_accept_length(accept_length + tokens, depth, curve.fade)
    known = len(curve.measured)
    measured = (curve.measured + moved.survival(known) - smooth.survival(known)).clip(0, 1)
    return replace(curve, first=moved.first, measured=tuple(np.minimum.accumulate(measured).tolist()))
