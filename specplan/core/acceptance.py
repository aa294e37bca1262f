"""Measured acceptance: what the metric readers and the runner produce, and the planner consumes."""

import math
from typing import Annotated, Any

from pydantic import Field

from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.records import Record

_Fraction = Annotated[float, Field(ge=0, le=1)]


class ConfidenceBin(Record):
    """Drafts by the drafter's confidence: its first choice's share among its best ten, as in llama.cpp."""

    at_least: _Fraction
    drafted: int
    accepted: int


class Gate(Record):
    """Counts where a draft ends at a confidence below `p_min`. Each list is for lengths 1, 2, ..."""

    p_min: _Fraction
    steps: list[int]
    rounds: list[int]
    """The steps that had a draft."""
    drafted: list[int]
    accepted: list[int]


class MeasuredAcceptance(Record):
    """Acceptance as one source reports it. The planner extends it to other draft lengths.

    It must hold `per_position`, or a `draft_length` with `accept_length` or `accepted_per_drafted`.
    Where the source does not say the draft length, the planner takes it from the settings.
    """

    source: str
    """What was read, in words: "vLLM metrics in metrics.txt"."""
    per_position: list[_Fraction] = []
    """Share of drafting rounds in which positions 0..i were all accepted."""
    accept_length: Annotated[float, Field(ge=1)] | None = None
    """Tokens per drafting round, the bonus token included."""
    accepted_per_drafted: _Fraction | None = None
    draft_length: Annotated[float, Field(gt=0)] | None = None
    """Mean tokens drafted in a drafting round."""
    tree_tokens: int | None = Field(default=None, exclude=True, repr=False)
    """Where the drafts were a tree, which accepts more than a chain of its depth."""
    drafting_share: _Fraction = 1.0
    """Share of decode steps that had a draft. It is below 1 for n-gram lookups and gated drafters."""
    drafting_share_known: bool = True
    """False where the source counts only the steps that had a draft, so that the share may be far below 1."""
    gated_length: Annotated[int, Field(ge=1)] | None = None
    """The longest draft allowed, where the drafter stopped early when unsure (llama.cpp's p-min)."""
    p_min: _Fraction | None = None
    """That gate, where the source states it."""
    by_draft_length: list[tuple[float, float]] = []
    """(draft length, accept length) of each run, where the source has runs at several lengths."""
    rank_shares: list[_Fraction] = []
    """How often the drafter's first, second, ... choice is the target's token, at the first position."""
    confidences: list[ConfidenceBin] = []
    """A draft model's choice at every token of some replies."""
    gates: list[Gate] = []
    """Unlike `confidences`, these keep the order of the tokens, in which sure ones come in runs."""
    lookup_of: EngineName | None = None
    """The engine whose matching rule a replayed lookup followed."""
    rounds: int | None = None
    on_random_tokens: bool = Field(default=False, exclude=True, repr=False)
    """The source is a benchmark whose prompts were random tokens."""
    rounds_assumed: bool = Field(default=False, exclude=True, repr=False)
    """The source counts only steps, each of which was taken for a round. `draft_length` follows from that."""
    kv_tokens: Annotated[int, Field(ge=1)] | None = None
    """The KV capacity that the same log or metrics give: that of the server with its drafter loaded."""
    activity: Any = Field(default=None, exclude=True, repr=False)
    """All that the source showed, as an `Activity`."""
    drafter: str | None = None
    """The engine's name for the method, then the drafter's, where the source gives them."""
    model: str | None = Field(default=None, exclude=True, repr=False)
    """The target, where the source is one of specplan's reports."""
    others: list["MeasuredAcceptance"] = Field(default=[], exclude=True, repr=False)
    """The figures of the source's other drafters. The planner takes those of the method that it plans."""
    warnings: list[str] = []

    @property
    def method(self) -> Method | None:
        try:
            return Method((self.drafter or "").partition(" ")[0].lower().replace("_", "-"))
        except ValueError:
            return None

    @property
    def draft(self) -> str:
        """The drafter's own name, or nothing."""
        return (self.drafter or "").partition(" ")[2]

    @property
    def longest_draft(self) -> int | None:
        """A mean that is worked out from rounded figures may lie a little above it."""
        mean = math.ceil((self.draft_length or 0) - 0.05)
        return self.gated_length or max(len(self.per_position), mean) or None
