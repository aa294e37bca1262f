"""The report of `specplan acceptance`."""

from collections.abc import Sequence

import numpy as np

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.methods import Method
from specplan.core.records import Record, Result
from specplan.core.rows import Row

SURVEY_DEPTH = 16


class GroupAcceptance(Record):
    prompts: int
    tokens: int
    accept_lengths: list[float]
    """Tokens per round, the bonus included, at draft lengths 1, 2, ..."""
    acceptance: MeasuredAcceptance
    steps: list[int] = []
    rounds: list[int] = []
    drafted: list[int] = []
    """In a replay, at each length: the decode steps, those of them that had a draft, and its tokens."""
    accepted_by_position: list[int] = []
    """In a replay: the steps that accept each position, at the longest length."""


class CategoryAcceptance(GroupAcceptance):
    category: str | None
    """None for all the prompts together."""


class ContextAcceptance(GroupAcceptance):
    context_up_to: int
    """The tokens before each of these are at most so many, and more than the group before allows."""


class AcceptanceReport(Result):
    model: str
    draft: str | None
    method: Method
    sampling: str
    acceptance: MeasuredAcceptance
    """The acceptance over all the prompts. `--acceptance-from` reads this."""
    tasks: list[CategoryAcceptance]
    """All the prompts, then each category."""
    contexts: list[ContextAcceptance] = []
    margin: float | None = None
    """In a replay: the relative error at 95% confidence, at length 4, for more traffic like the log's."""
    warnings: list[str]

    def _table(self, data: Row) -> list[Row]:
        return [
            {"category": task["category"], "draft_length": length, "accept_length": tokens}
            for task in data["tasks"]
            for length, tokens in enumerate(task["accept_lengths"], 1)
        ]


def for_every_length(
    source: str, accept_lengths: Sequence[float], drafting_share: float, rounds: int | None
) -> MeasuredAcceptance:
    """One curve whose first D positions give the tokens a step counted at D, for D = 1, 2, ...

    Cutting a long draft's curve short would not give that, because its rounds more often start just after
    a hard token.
    """
    from scipy.optimize import isotonic_regression

    gains = isotonic_regression(np.diff([1, *accept_lengths]), increasing=False).x.clip(0, 1)
    share = max(drafting_share, float(gains[0]))  # a lookup may draft more often at a shorter length
    return MeasuredAcceptance(
        source=source,
        per_position=(gains / (share or 1)).tolist(),
        draft_length=len(gains),
        drafting_share=share,
        rounds=rounds,
    )
