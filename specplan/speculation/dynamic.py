"""Dynamic depth: choose each sequence's draft length every round. The runner and the simulation share it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from specplan.cost.device import Array

_MEMORY = 0.96  # of a sequence's record, kept each round: it follows about the last 25 rounds
_POOL_MEMORY = 0.995
_PRIOR_TOKENS = 6.0  # how many of its own tokens a sequence needs to outweigh what the others have shown


@dataclass(frozen=True, slots=True)
class CostTable:
    """Seconds of a round at [batch − 1, depth], when all its sequences draft that deep. Depth 0 is plain."""

    draft_s: Array
    """What follows the deepest draft in the batch."""
    verify_s: Array
    """The rest, which follows the number of tokens verified."""
    padded: bool = False
    """Every sequence is verified at the deepest draft, so that a shorter one saves nothing."""

    def round_s(self, batch: int, deepest: Array, mean: Array) -> Array:
        verify_s = self.verify_s[batch - 1]
        depth = deepest if self.padded else mean
        return self.draft_s[batch - 1, deepest.astype(int)] + np.interp(depth, range(len(verify_s)), verify_s)


def choose_depths(alphas: Sequence[float], table: CostTable, fade: float = 1.0) -> list[int]:
    """The depths that give the most tokens per second, for sequences that accept with these chances."""
    batch, limit = len(alphas), table.verify_s.shape[1] - 1
    depths = np.arange(1.0, limit + 1)
    gains = np.asarray(alphas)[:, None] ** depths**fade  # [batch, depth]
    if table.padded:
        deepest = np.arange(limit + 1.0)
        tokens = batch + np.concatenate([[0], gains.sum(axis=0).cumsum()])
        return [int(np.argmax(tokens / table.round_s(batch, deepest, deepest)))] * batch

    # Spend rows on the likeliest positions first, and stop where the rate peaks.
    order = np.argsort(-gains, axis=None, kind="stable")
    tokens = batch + np.concatenate([[0], gains.ravel()[order].cumsum()])
    deepest = np.concatenate([[0], np.maximum.accumulate(depths[order % limit])])
    spent = int(np.argmax(tokens / table.round_s(batch, deepest, np.arange(len(tokens)) / batch)))
    return np.bincount(order[:spent] // limit, minlength=batch).tolist()  # type: ignore[no-any-return]


class DynamicDepth:
    """Keeps each sequence's recent acceptance for `choose_depths`.

    Old evidence fades towards `alpha` even while nothing is drafted, so speculation that has been turned
    off is tried again now and then.
    """

    def __init__(self, table: CostTable, alpha: float, fade: float = 1.0) -> None:
        self._table, self._alpha, self._fade = table, alpha, fade
        self._pool = np.zeros(2)  # accepted, missed
        self._records: dict[Hashable, Array] = {}

    def depths(self, sequences: Sequence[Hashable]) -> list[int]:
        """Call once a round, with the running sequences."""
        self._pool *= _POOL_MEMORY
        self._records = {key: self._records.get(key, np.zeros(2)) * _MEMORY for key in sequences}
        pooled = _estimate(self._pool, self._alpha)
        return choose_depths(
            [_estimate(self._records[key], pooled) for key in sequences], self._table, self._fade
        )

    def observe(self, sequence: Hashable, drafted: int, accepted: int) -> None:
        evidence = np.array([accepted**self._fade, accepted < drafted], dtype=float)
        self._pool += evidence
        self._records[sequence] += evidence


def _estimate(record: Array, prior: float) -> float:
    return float((record[0] + _PRIOR_TOKENS * prior) / (record.sum() + _PRIOR_TOKENS))


def simulate(
    table: CostTable,
    depth: int | DynamicDepth,
    batch: int,
    alphas: Sequence[float],
    tokens: int,
    fade: float = 1.0,
) -> float:
    """Tokens per second for one reply of `tokens` at each of `alphas`, with `batch` of them running.

    A finished sequence gives its place to the next. The random draws are seeded.
    """
    random = np.random.default_rng(0)
    exponents = np.arange(1.0, table.verify_s.shape[1]) ** fade
    survival = np.asarray(alphas)[:, None] ** exponents
    left = np.full(len(alphas), tokens)
    total_s = 0.0
    while (running := np.flatnonzero(left > 0)[:batch]).size:
        drafted = np.array(
            depth.depths(running.tolist()) if isinstance(depth, DynamicDepth) else [depth] * len(running)
        )
        accepted = np.minimum((random.random((len(running), 1)) < survival[running]).sum(axis=1), drafted)
        left[running] -= 1 + accepted
        total_s += float(table.round_s(len(running), drafted.max(), drafted.mean()))
        if isinstance(depth, DynamicDepth):
            for sequence, offered, taken in zip(running.tolist(), drafted, accepted, strict=True):
                depth.observe(sequence, offered, taken)
    return len(alphas) * tokens / total_s
