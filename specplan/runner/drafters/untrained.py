"""The drafting methods that need no trained head."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch

from specplan.core.errors import SpecplanError
from specplan.core.methods import NGRAM_MATCH
from specplan.runner.batch import Batch, Rows, upload
from specplan.runner.drafters.drafter import Proposal, Proposer
from specplan.runner.kernels.attention import Cache
from specplan.runner.models.model import Model
from specplan.runner.tree import DraftTree


def _draft_serially(
    model: Model, cache: Cache, rows: Rows, draft: Proposal, width: int, exit_layer: int | None = None
) -> None:
    """One pass for each level, the first of them over the last `width` tokens."""
    recent = rows.recent(width)
    tokens, layout = recent.tokens, recent.layout
    for depth in draft.levels():
        if depth > 1:
            layout = rows.layout(draft.tree, draft.tree.level(depth - 1))
        output = model.forward(
            tokens, layout, cache, only=recent.last if depth == 1 else None, exit_layer=exit_layer
        )
        tokens = draft.choose(depth, output.logits)


class DraftModel(Proposer):
    """A small model with the target's tokenizer."""

    tokens_only = True

    def __init__(self, model: Model) -> None:
        self.model = model

    def allocate(self, batch: Batch) -> None:
        self._cache = batch.new_cache(self.model.cache_shapes, self.model.dtype)

    def reads(self, tree: DraftTree) -> int:
        """A chain's accepted tokens are in place in its cache, except the deepest, which it never ran."""
        return 2 if tree.is_chain else tree.depth + 1

    def read(self, rows: Rows, width: int) -> None:
        recent = rows.recent(width)
        self.model.forward(recent.tokens, recent.layout, self._cache, only=recent.last)

    def propose(self, rows: Rows, draft: Proposal) -> None:
        _draft_serially(self.model, self._cache, rows, draft, self.reads(draft.tree))


class SelfDrafter(Proposer):
    """The target with fewer layers or experts. It drafts in the target's cache, which verifying rewrites."""

    shares_cache = True

    def __init__(self, exit_layer: int | None = None, experts: int | None = None) -> None:
        self.exit_layer, self.experts = exit_layer, experts
        self.tokens_only = experts is None

    def propose(self, rows: Rows, draft: Proposal) -> None:
        target = rows.batch.target
        with target.routing_to(self.experts) if self.experts else nullcontext():
            _draft_serially(target, rows.batch.cache, rows, draft, 1, self.exit_layer)


def layer_skip(target: Model, exit_layer: int | None = None) -> Proposer:
    exit_layer = exit_layer or max(target.layer_count // 4, 1)
    if exit_layer >= target.layer_count:
        raise SpecplanError(
            f"{target.name} has {target.layer_count} layers, so exiting after {exit_layer} skips none. "
            "Give a smaller --exit-layer."
        )
    return SelfDrafter(exit_layer=exit_layer)


def expert_skip(target: Model, experts: int | None = None) -> Proposer:
    usual = target.experts_per_token
    if usual < 2:
        raise SpecplanError(
            f"expert-skip needs a target that sends each token to several experts, which {target.name} "
            "does not. Choose another --method."
        )
    experts = experts or max(usual // 4, 1)
    if experts >= usual:
        raise SpecplanError(
            f"{target.name} uses {usual} experts per token, so drafting with {experts} skips none. "
            "Give a smaller --draft-experts."
        )
    return SelfDrafter(experts=experts)


class Ngram(Proposer):
    """Proposes what followed the latest earlier occurrence of the longest suffix that has one."""

    has_logits = False

    def __init__(self, shortest: int = NGRAM_MATCH[0], longest: int = NGRAM_MATCH[-1]) -> None:
        self.shortest, self.longest = shortest, longest

    def allocate(self, batch: Batch) -> None:
        self._found = batch.buffer(batch.capacity, dtype=torch.long)

    def prepare(self, sequences: Sequence[list[int]], depths: list[int]) -> list[int]:
        found = [
            self.continuation(sequence, depth) for sequence, depth in zip(sequences, depths, strict=True)
        ]
        width = max(map(len, found))
        if width:
            upload(self._found[:, :width], [tokens + [0] * (width - len(tokens)) for tokens in found])
        return [len(tokens) for tokens in found]

    def propose(self, rows: Rows, draft: Proposal) -> None:
        draft.tokens[:, 1:] = self._found[rows.index, : draft.tree.depth]

    def continuation(self, sequence: list[int], depth: int) -> list[int]:
        tokens = np.asarray(sequence)
        ends = np.arange(len(tokens) - 1)  # where occurrences of the suffix so far end
        follows = None
        for back in range(min(self.longest, len(tokens))):
            ends = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
            if ends.size and back + 1 >= self.shortest:
                follows = ends[-1] + 1
        # A match near the end has little after it, but then the text is repeating: so repeat that.
        return [] if follows is None else np.resize(tokens[follows:], depth).tolist()
