"""The counts of a replay: by position, category and context, and by the drafter's confidence."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specplan.core.acceptance import ConfidenceBin, Gate
from specplan.validation.acceptance_report import CategoryAcceptance, ContextAcceptance, for_every_length
from specplan.validation.replies.steps import LENGTHS, Drafts, Mask, ahead, chain, leading, walk
from specplan.validation.replies.tokens import Ints

USUAL_LENGTH = 4
"""The draft length at which the margin and the share of steps with a draft are taken."""
_MOST_CATEGORIES, _CATEGORY_CHARACTERS = 20, 40
_FIRST_CONTEXT = 1024
_RANKS, _BINS = 10, 20
_GATES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Replayed(NamedTuple):
    """One reply."""

    conversation: int
    prompt_tokens: int
    drafts: Drafts
    ranks: Ints = np.zeros(0, np.int64)
    confidences: NDArray[np.float32] = np.zeros(0, np.float32)
    """Both are a draft model's."""


def margin(tokens: NDArray[Any], steps: NDArray[Any]) -> float | None:
    """The relative error of tokens / steps at 95% confidence, from each conversation's counts.

    The steps of one conversation are alike, so it is the conversations that count as the sample.
    """
    from scipy.special import stdtrit

    if (count := len(tokens)) < 2:
        return None
    residuals = tokens - tokens.sum() / steps.sum() * steps
    error = np.sqrt((residuals**2).sum() * count / (count - 1)) / tokens.sum()
    return float(stdtrit(count - 1, 0.975) * error)


class Totals:
    def __init__(self, replies: Sequence[Replayed]) -> None:
        self._replies, self._steps = replies, walk([one.drafts for one in replies])
        sizes = [one.drafts.accepted.shape[1] for one in replies]
        # Each has an entry for every token.
        self._reply = np.repeat(np.arange(len(replies)), sizes)
        self._conversation = np.repeat([one.conversation for one in replies], sizes)
        self._context = np.concatenate(
            [one.prompt_tokens + 1 + np.arange(size) for one, size in zip(replies, sizes, strict=True)]
        )
        tokens = np.bincount(self._conversation)
        steps = np.bincount(self._conversation, self._steps.starts[USUAL_LENGTH - 1])
        self.margin = margin(tokens[tokens > 0], steps[tokens > 0])

    def _group(self, tokens: Mask, rule: str = "", *, whole_replies: bool = True) -> dict[str, Any]:
        starts, drafted, accepted = self._steps.where(tokens)
        steps, replies = starts.sum(1), len(np.unique(self._reply[tokens]))
        lengths = (1 + accepted.sum(1) / steps.clip(1)).tolist()
        rounds = np.count_nonzero(drafted, axis=1).tolist()
        share = float(rounds[USUAL_LENGTH - 1] / max(steps[USUAL_LENGTH - 1], 1))
        count = int(tokens.sum()) + replies * whole_replies  # with each one's first token
        source = f"{count:,} tokens of {replies:,} logged replies{rule}"
        return {
            "prompts": replies,
            "tokens": count,
            "accept_lengths": lengths,
            "acceptance": for_every_length(source, lengths, share, rounds[USUAL_LENGTH - 1]),
            "steps": steps.tolist(),
            "rounds": rounds,
            "drafted": drafted.sum(1).tolist(),
            "accepted_by_position": (accepted[-1] >= LENGTHS).sum(1).tolist(),
        }

    def by_category(self, categories: Sequence[str | None], rule: str) -> list[CategoryAcceptance]:
        """All the replies, then the commonest categories. `categories` has each conversation's."""
        tasks = [CategoryAcceptance(category=None, **self._group(self._reply >= 0, rule))]
        used = Counter(filter(None, (categories[one.conversation] for one in self._replies)))
        for name, _ in used.most_common(_MOST_CATEGORIES):
            tokens = np.array([one == name for one in categories])[self._conversation]
            tasks.append(CategoryAcceptance(category=name[:_CATEGORY_CHARACTERS], **self._group(tokens)))
        return tasks

    def by_context(self) -> list[ContextAcceptance]:
        """In groups that double."""
        limits = 2 ** np.ceil(np.log2(self._context.clip(_FIRST_CONTEXT))).astype(int)
        return [
            ContextAcceptance(context_up_to=limit, **self._group(limits == limit, whole_replies=False))
            for limit in np.unique(limits).tolist()
        ]

    def of_drafter(self) -> dict[str, Any]:
        """What only a draft model has: ranks for a tree, and confidences for a gate."""
        ranks = np.concatenate([one.ranks for one in self._replies])
        bins = (np.concatenate([one.confidences for one in self._replies]) * _BINS).astype(int)
        drafted, accepted = (
            np.bincount(some.clip(max=_BINS - 1), minlength=_BINS).tolist()
            for some in (bins, bins[ranks == 0])
        )
        return {
            "rank_shares": (np.bincount(ranks, minlength=_RANKS)[:_RANKS] / len(ranks)).tolist(),
            "confidences": [
                ConfidenceBin(at_least=place / _BINS, drafted=drafted[place], accepted=accepted[place])
                for place in range(_BINS)
            ],
            "gates": list(map(self._gate, _GATES)),
        }

    def _gate(self, p_min: float) -> Gate:
        """After a wrong token a draft leaves the logged text, whose confidences stand in for its own."""
        tables = []
        for one in self._replies:
            sure = leading(ahead(one.confidences, 0)[:-1] >= p_min)
            tables.append(chain(sure, np.minimum(sure, one.drafts.accepted[-1])))
        starts, drafted, accepted = walk(tables)
        return Gate(
            p_min=p_min,
            steps=starts.sum(1).tolist(),
            rounds=np.count_nonzero(drafted, axis=1).tolist(),
            drafted=drafted.sum(1).tolist(),
            accepted=accepted.sum(1).tolist(),
        )
