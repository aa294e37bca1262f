"""The device's part of decoding: prefill, and a round of draft, verify, accept and advance."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from specplan.runner.accept import judge
from specplan.runner.batch import Batch, Rows, upload
from specplan.runner.drafters.drafter import Proposal, Proposer
from specplan.runner.graphs import Eager, Graphs, padded_context
from specplan.runner.layout import Packing
from specplan.runner.models.model import Model
from specplan.runner.sampling import Sampler, Sampling
from specplan.runner.tree import DraftTree

PREFILL_TOKENS = 256
FREE = -1
"""The forced count of accepted tokens in a row whose acceptance is not forced."""


class Rounds:
    """Nothing here waits for the device. The host keeps the lengths, and hands them in for each round."""

    def __init__(
        self,
        target: Model,
        drafter: Proposer | None,
        sampling: Sampling,
        *,
        size: int,
        longest: int,
        largest: DraftTree,
        graphs: bool = True,
        shared: "Rounds | None" = None,
    ) -> None:
        """For `size` rows of up to `longest` tokens, and drafts no larger than `largest`.

        With `shared`, it works in that one's batch and drafter state, and allocates no cache of its own.
        """
        self.target, device = target, target.device
        self.drafter: Proposer | None = shared.drafter if shared and drafter else copy.copy(drafter)
        self._feature_layers = drafter.feature_layers if drafter else ()
        self.sampler = Sampler(sampling, device)
        generator = None if sampling.greedy else self.sampler.generator
        self.steps = Graphs(device, generator, graphs) if device.type == "cuda" else Eager()
        # A block drafter may write more than it proposes.
        room = max(largest.size, (drafter and drafter.max_depth) or 0) + 2
        capacity = padded_context(longest) + room
        self.batch: Batch = shared.batch if shared else Batch(target, size, capacity, self._feature_layers)
        if self.drafter and not shared:
            self.drafter.allocate(self.batch)
        self._orders = torch.zeros(size, 3, dtype=torch.long, device=device)  # length, depth, forced count
        self._tokens = torch.zeros(size, largest.size, dtype=torch.long, device=device)
        self._results = torch.zeros(size, 2 + largest.depth + 1, dtype=torch.long, device=device)
        samples = not sampling.greedy and drafter is not None and drafter.has_logits and largest.is_chain
        self._shares = torch.zeros(size, largest.depth, target.vocab_size, device=device) if samples else None

    def row(self, row: int, length: int) -> Rows:
        """One row, as it was when it had `length` tokens."""
        return Rows(
            self.batch, slice(row, row + 1), torch.full((1,), length, device=self.target.device), length
        )

    def prefill(self, row: int, tokens: list[int]) -> None:
        """Start a sequence. Its last token is left for the first round."""
        batch = self.batch
        upload(batch.tokens[row], tokens)
        if self.drafter:
            self.drafter.forget(row)
        for start in range(0, len(tokens) - 1, PREFILL_TOKENS):
            stop = min(start + PREFILL_TOKENS, len(tokens) - 1)
            recent = self.row(row, stop).recent(stop - start)
            output = self.target.forward(
                recent.tokens,
                recent.layout,
                batch.cache,
                only=recent.last,
                feature_layers=self._feature_layers,
            )
            if output.features is not None:
                batch.features[row, start + 1 : stop + 1] = output.features[0]

    def catch_up(self, row: int, start: int, stop: int) -> None:
        """Have the drafter read a row's tokens from `start` to `stop`."""
        if self.drafter:
            for first in range(start, stop, PREFILL_TOKENS):
                last = min(first + PREFILL_TOKENS, stop)
                self.drafter.read(self.row(row, last), last - first)

    def play(
        self, tree: DraftTree, lengths: Sequence[int], depths: Sequence[int], forced: Sequence[int]
    ) -> Tensor:
        """Play one round for the first `len(lengths)` rows.

        Each row of the result holds whether its logits were finite, its accepted count, and its new tokens.
        """
        count, longest = len(lengths), self.steps.bound(max(lengths))
        upload(self._orders, list(zip(lengths, depths, forced, strict=True)))
        rows = Rows(self.batch, slice(0, count), self._orders[:count, 0], longest)
        shares = self._shares[:count, : tree.depth] if self._shares is not None and tree.depth else None
        draft = Proposal(
            tree, self._tokens[:count, : tree.size], self.sampler, self.target.vocab_size, shares
        )
        packing = None if self.steps.fixed_shapes or not tree.is_chain else self._packing(tree, depths)
        tree.on(self.target.device)  # copies from the host, so it must come before a capture
        self.steps.mark(0)
        if tree.depth:
            vary = FREE not in forced and bool(self.target.experts_per_token)
            self.steps.run(("draft", tree, count, longest), lambda: self._draft(rows, draft, vary))
        self.steps.mark(1)
        self.steps.run(("verify", tree, count, longest), lambda: self._verify(rows, draft, packing))
        self.steps.mark(2)
        return self._results[:count]

    def _draft(self, rows: Rows, draft: Proposal, vary: bool) -> None:
        assert self.drafter is not None
        draft.tokens[:, :1] = rows.last_tokens()
        self.drafter.propose(rows, draft)
        if vary:  # a random head repeats one token, which would need far fewer experts than a real draft
            places = torch.arange(draft.tree.size, device=self.target.device)
            draft.tokens.add_(places).remainder_(self.target.vocab_size)

    def _verify(self, rows: Rows, draft: Proposal, packing: Packing | None) -> None:
        tree, tensors = draft.tree, draft.tree.on(self.target.device)
        draft.tokens[:, :1] = rows.last_tokens()
        layout = rows.layout(tree, slice(0, tree.size), packing=packing)
        output = self.target.forward(
            draft.tokens, layout, self.batch.cache, feature_layers=self._feature_layers
        )
        _, depths, forced = self._orders[rows.index].unbind(1)
        verdict = judge(draft, output.logits, depths)
        node = torch.where(forced == FREE, verdict.node, tensors.firsts[forced])
        path, accepted = tensors.paths[node], tensors.depths[node]  # [rows, depth + 1], [rows]
        tokens = (
            draft.tokens.gather(1, path)
            .roll(-1, 1)
            .scatter_(1, accepted[:, None], verdict.next_token[:, None])
        )
        if self.drafter and tree.depth:
            self.drafter.observe(rows, draft, output.logits, accepted)
        self._advance(rows, tree, path, tokens, output.features)
        finite = output.logits.amax(-1).gather(1, path).isfinite().all(1)
        self._results[rows.index, : tree.depth + 3] = torch.cat(
            [finite[:, None], accepted[:, None], tokens], 1
        )

    def _advance(
        self, rows: Rows, tree: DraftTree, path: Tensor, tokens: Tensor, features: Tensor | None
    ) -> None:
        """Append the path to each row. Whatever lies past the accepted part is beyond its new length."""
        batch = self.batch
        places = rows.lengths[:, None] + torch.arange(tree.depth + 1, device=path.device)
        batch.tokens[rows.index].scatter_(1, places, tokens)
        if features is not None:
            on_path = features.gather(1, path[:, :, None].expand(-1, -1, features.shape[2]))
            batch.features[rows.index].scatter_(1, places[:, :, None].expand_as(on_path), on_path)
        if tree.size > tree.depth + 1:
            sources, destinations = rows.lengths[:, None] - 1 + path, places - 1
            for layer, shape in zip(batch.cache, self.target.cache_shapes, strict=True):
                if not shape.source_tokens:
                    layer.move(rows.index, sources, destinations)

    def _packing(self, tree: DraftTree, depths: Sequence[int]) -> Packing | None:
        if min(depths) == tree.depth:
            return None
        real = (torch.arange(tree.size) <= torch.tensor(depths)[:, None]).flatten()
        return Packing(
            real.nonzero()[:, 0].to(self.target.device), (real.cumsum(0) - 1).to(self.target.device)
        )
