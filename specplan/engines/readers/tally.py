"""Counts of drafted and accepted tokens, pooled over engines, log lines or responses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.settings import MAX_DRAFT_LENGTH

FEW_ROUNDS = 100
_ROUNDING = 1.02  # logs print two or three decimals
_AGREEMENT = 0.05  # in tokens a round, since rates are rounded, and counters are not read at one instant
_ROUNDED_LENGTH = 0.05  # rounds that are worked out from a rounded mean are not exact
_FIXED_LENGTH = 0.96
_FULL_LENGTH = 0.9  # a request's last drafts are cut short, so even a fixed length falls a little below 1


def few_rounds_warnings(rounds: float) -> list[str]:
    if not 0 < rounds < FEW_ROUNDS:
        return []
    return [f"The acceptance rests on only {rounds:.0f} rounds: measure over more requests."]


@dataclass(slots=True)
class Tally:
    """A round is one request's step that had a draft. No count includes the bonus token."""

    drafted: float = 0
    accepted: float = 0
    rounds: float = 0
    """0 where the source does not count them."""
    steps: float = 0
    """Every decode step of every request, with a draft or without. 0 where unknown."""
    accepted_at: list[float] = field(default_factory=list)
    """Rounds in which positions 0..i were all accepted."""
    offered_at: list[float] = field(default_factory=list)
    """Rounds in which position i was verified, or may have been."""
    limit: int = 0
    """The longest draft that the server allowed. 0 where unknown."""
    may_gate: bool = False
    """The engine can end a draft early when the drafter is unsure, so short drafts are a sign of that."""
    p_min: float = 0
    """The gate, where the source states one."""

    @classmethod
    def of_rates(cls, rates: Sequence[float], rounds: float, drafted: float, accepted: float) -> "Tally":
        """From the share of all rounds in which each position was accepted."""
        return cls(drafted, accepted, rounds, 0, [rate * rounds for rate in rates], [rounds] * len(rates))

    @classmethod
    def of_histogram(cls, histogram: Sequence[float], drafted: float | None = None) -> "Tally":
        """From the rounds that accepted exactly 0, 1, 2, ... tokens. Trailing zeros may be missing."""
        rounds = sum(histogram)
        tails = list(accumulate(reversed(histogram)))[::-1][1:]
        drafted = rounds * len(tails) if drafted is None else drafted
        depth = min(round(drafted / rounds), MAX_DRAFT_LENGTH) if rounds else 0
        tails += [0] * (depth - len(tails))
        return cls(drafted, sum(tails), rounds, 0, tails, [rounds] * len(tails))

    def __add__(self, other: "Tally") -> "Tally":
        def counted(mine: float, theirs: float) -> float:
            """A count that one side lacks is unknown for the two together."""
            return 0 if (self.drafted and not mine) or (other.drafted and not theirs) else mine + theirs

        return Tally(
            self.drafted + other.drafted,
            self.accepted + other.accepted,
            counted(self.rounds, other.rounds),
            counted(self.steps, other.steps),
            [sum(pair) for pair in zip_longest(self.accepted_at, other.accepted_at, fillvalue=0)],
            [sum(pair) for pair in zip_longest(self.offered_at, other.offered_at, fillvalue=0)],
            max(self.limit, other.limit),
            self.may_gate or other.may_gate,
            max(self.p_min, other.p_min),
        )

    @property
    def fixed_length(self) -> int | None:
        """The draft length, if nearly every draft had it. A reply's last drafts are cut a little short."""
        mean = self.drafted / self.rounds if self.rounds else 0
        length = math.ceil(mean - _ROUNDED_LENGTH)
        full = length > 0 and mean >= _FIXED_LENGTH * length
        return length if full and not any(self.accepted_at[length:]) else None

    def acceptance(
        self, source: str, draft_length: int | None = None, warnings: Sequence[str] = ()
    ) -> MeasuredAcceptance:
        """`draft_length` is used to work out the rounds if the source does not count them."""
        self._check(source)
        notes = list(warnings)
        rounds, limit = self.rounds, self.limit or len(self.offered_at) or draft_length
        rounds_assumed = bool(self.steps and not rounds and not limit)
        if not rounds and limit:
            rounds = min(self.drafted / limit, self.steps or math.inf)
        elif rounds_assumed:
            rounds = self.steps
            notes.append(
                "The source does not say how many steps had a draft, so we assume that all did. If some had "
                "none, as with n-gram lookups or p-min, give the server's draft length as --accept-length-at."
            )
        notes += few_rounds_warnings(rounds)
        survival, gated_length = self._survival(), self._gated_length(rounds, limit)
        if survival and not self._positions_add_up():
            survival = []
            notes.append(
                "The counts by position do not add up to the accepted tokens, so only the totals are used. "
                "Check that the source was saved whole."
            )
        elif self.drafted < _FULL_LENGTH * sum(self.offered_at) and not gated_length:
            notes.append(
                f"Drafts averaged {self.drafted / rounds:.1f} of {len(self.offered_at)} tokens. The source "
                "does not say how often each position was drafted, so the deep positions look too poor."
            )
        return MeasuredAcceptance(
            source=source,
            per_position=survival,
            accept_length=1 + self.accepted / rounds if rounds else None,
            accepted_per_drafted=self.accepted / self.drafted,
            draft_length=(round(self.drafted / rounds, 9) or None) if rounds else None,
            drafting_share=min(rounds / self.steps, 1) if self.steps else 1,
            drafting_share_known=bool(self.steps),
            gated_length=gated_length,
            p_min=min(self.p_min, 1) or None,
            rounds=round(rounds) or None,
            rounds_assumed=rounds_assumed,
            warnings=notes,
        )

    def _gated_length(self, rounds: float, limit: int | None) -> int | None:
        """The longest draft allowed, if drafts were gated. Without a known limit, the mean is rounded up."""
        if not rounds:
            return None
        mean = self.drafted / rounds
        longest = max(limit or 1, math.ceil(mean - _ROUNDED_LENGTH))
        cut_short = mean < _FULL_LENGTH * longest or rounds < _FULL_LENGTH * self.steps
        return longest if self.p_min or (self.may_gate and cut_short) else None

    def _positions_add_up(self) -> bool:
        """Also true if only some pooled rounds came with positions, since they cannot be checked then."""
        complete = math.isclose(self.offered_at[0], self.rounds)
        return not complete or abs(sum(self.accepted_at) - self.accepted) <= _AGREEMENT * self.rounds

    def _survival(self) -> list[float]:
        """The acceptance at each position, kept from rising, as it can by chance under a schedule."""
        pairs = zip(self.accepted_at, self.offered_at, strict=False)
        return list(accumulate((min(count / offered, 1) for count, offered in pairs if offered), min))

    def _check(self, source: str) -> None:
        counts = [self.drafted, self.accepted, self.rounds, self.steps, *self.accepted_at, *self.offered_at]
        if not all(math.isfinite(count) and count >= 0 for count in counts):
            fault = "a count is negative or not a number"
        elif not self.drafted and not self.accepted:
            raise SpecplanError(
                f"{source}: nothing was drafted. Send the server some requests with speculation on, "
                "then read it again."
            )
        elif self.accepted > self.drafted:
            fault = f"{self.accepted:g} tokens were accepted but only {self.drafted:g} drafted"
        elif self.limit > MAX_DRAFT_LENGTH or 0 < self.rounds * MAX_DRAFT_LENGTH < self.drafted:
            fault = f"its drafts are longer than {MAX_DRAFT_LENGTH} tokens"
        elif any(a > n * _ROUNDING for a, n in zip(self.accepted_at, self.offered_at, strict=False)):
            fault = "a position was accepted more often than it was drafted"
        else:
            return
        raise SpecplanError(f"{source}: {fault}. Check that it was saved whole, and from one server.")
