"""Acceptance from sources that give means and not counts, so that the draft length must be worked out."""

from dataclasses import dataclass, field

import numpy as np

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.settings import MAX_DRAFT_LENGTH
from specplan.engines.readers.tally import few_rounds_warnings

_PRINTED = 0.0051  # the rounding error of a figure printed with two decimals
_LONGEST_IMPLIED = 64
_SMALLEST_USUAL_TREE = 7  # the drafts in SGLang's default tree
_LEAST_SHARE = 0.02
"""A draft length counts as one of a schedule's if this share of the weight fits it and no other."""
_SURELY_ON = 1.3
"""Beside intervals with this accept length, one at exactly 1 had speculation switched off."""

Means = dict[tuple[float, float], float]
"""The weight of each (accept length, accept rate). The rate is 0 where the source lacks it."""


@dataclass(frozen=True, slots=True)
class DraftShape:
    """How a server was set to draft, in SGLang's terms. 0 stands for a setting that the source lacks."""

    num_steps: int = 0
    num_draft_tokens: int = 0
    """The tokens verified, which include the last accepted one."""
    lookup: bool = False
    """An n-gram lookup, for which SGLang reports one step more than its draft length."""

    @property
    def draft_length(self) -> int:
        """A block drafter takes one step, whatever its length. No draft is longer than what is verified."""
        if self.num_draft_tokens < 2:
            return max(self.num_steps - 1, 0) if self.lookup else self.num_steps
        if self.lookup or self.num_steps <= 1:
            return self.num_draft_tokens - 1
        return min(self.num_steps, self.num_draft_tokens - 1)

    @property
    def is_tree(self) -> bool:
        return self.draft_length < self.num_draft_tokens - 1


@dataclass(slots=True)
class Averages:
    """The means that one server reported. They are over all of its steps, unless `of_drafts_only`."""

    shape: DraftShape = field(default_factory=DraftShape)
    means: Means = field(default_factory=dict)
    rounds: float = 0
    of_drafts_only: bool = False

    def add(self, accept_length: float, accept_rate: float = 0, weight: float = 1) -> None:
        """An idle worker reports a length of 0, which is left out."""
        if accept_length > 0:
            key = round(accept_length, 3), round(accept_rate, 4)
            self.means[key] = self.means.get(key, 0) + weight

    def acceptances(self, source: str, draft_length: int | None) -> list[MeasuredAcceptance]:
        """One for each draft length that the means show, as they do under a schedule."""
        if not self.means:
            raise SpecplanError(f"{source}: nothing was drafted. Read it again while requests are running.")
        means, warnings = self.means, []
        drafting = {key: weight for key, weight in means.items() if key[0] != 1}
        if 0 < len(drafting) < len(means) and _mean(drafting)[0] > _SURELY_ON and not self.shape.lookup:
            means = drafting
            warnings.append(
                "Intervals with an accept length of exactly 1 were left out, as speculation was off in them."
            )
        known = self.shape.draft_length or draft_length
        groups = {} if self.shape.is_tree else _by_draft_length(means, known)
        if not known and max(groups, default=0) >= _SMALLEST_USUAL_TREE:
            warnings.append(
                f"The accept rate implies drafts of {max(groups)} tokens, which are read as a chain. If they "
                "were a tree, include the server's arguments, or give its depth as --accept-length-at."
            )
        warnings += few_rounds_warnings(self.rounds)
        if len(groups) > 1:
            return [self._measured(source, group, depth, warnings) for depth, group in groups.items()]
        return [self._measured(source, means, known or next(iter(groups), None), warnings)]

    def _measured(
        self, source: str, means: Means, depth: float | None, warnings: list[str]
    ) -> MeasuredAcceptance:
        length, rate = _mean(means)
        if not depth and _PRINTED < rate <= 1:
            depth = (length - 1) / rate or None
        if not 1 <= length <= min(depth or MAX_DRAFT_LENGTH, MAX_DRAFT_LENGTH) + 1:
            at = f" at a draft length of {depth:g}" if depth else ""
            raise SpecplanError(
                f"{source}: an accept length of {length:g} is impossible{at}. Check the source."
            )
        return MeasuredAcceptance(
            source=source,
            accept_length=length,
            accepted_per_drafted=(length - 1) / depth if depth else None,
            draft_length=depth,
            tree_tokens=self.shape.num_draft_tokens if self.shape.is_tree else None,
            drafting_share_known=not self.of_drafts_only,
            rounds=round(self.rounds * sum(means.values()) / sum(self.means.values())) or None,
            warnings=warnings,
        )


def _mean(means: Means) -> tuple[float, float]:
    length, rate = np.average(list(means), axis=0, weights=list(means.values()))
    return float(length), float(rate)


def _by_draft_length(means: Means, known: int | None) -> dict[int, Means]:
    """The means under the fewest draft lengths D that explain their rates. Means that fit none are left out.

    The rate is (length - 1) / D. Older releases counted the bonus token in it: length / (D + 1).
    """
    keys = [key for key in means if key[1] > _PRINTED]
    if not keys:
        return {}
    lengths, rates = np.array(keys).T[:, :, None]
    weights = np.array([means[key] for key in keys])
    depths = np.arange(1, _LONGEST_IMPLIED + 1)
    readings = []
    for bonus in (0, 1):
        errors = abs((lengths - 1 + bonus) / (depths + bonus) - rates)  # [mean, depth]
        fits = errors <= _PRINTED * (1 + 1 / (depths + bonus))
        depth_of: dict[int, int] = {}
        while (covered := weights @ fits).max() > _LEAST_SHARE * weights.sum():
            tied = np.flatnonzero(covered == covered.max())
            best = tied[(weights @ errors)[tied].argmin()]
            if known and known <= _LONGEST_IMPLIED and covered[known - 1]:
                best = known - 1
            members = np.flatnonzero(fits[:, best])
            depth_of |= dict.fromkeys(members.tolist(), int(depths[best]))
            fits[members] = False
        explained = weights[list(depth_of)].sum() / weights.sum()
        found = set(depth_of.values())
        readings.append(((round(explained, 1), known in found, -len(found), -bonus), depth_of))
    (explained, *_), depth_of = max(readings, key=lambda reading: reading[0])
    groups: dict[int, Means] = {}
    for index, depth in depth_of.items():
        groups.setdefault(depth, {})[keys[index]] = means[keys[index]]
    return groups if explained > 0.5 else {}
