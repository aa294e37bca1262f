"""The decoding loop, for plain decoding and for every drafting method."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from specplan.core.errors import SpecplanError
from specplan.runner.drafters.drafter import Proposer
from specplan.runner.models.model import Model
from specplan.runner.records import Generation, Options, PlayedRound
from specplan.runner.rounds import FREE, Rounds
from specplan.runner.tree import DraftTree

_GOLDEN, _SILVER, _OFFSET = (5**0.5 - 1) / 2, 2**0.5 - 1, 3**0.5 - 1


@dataclass
class DecodedReply:
    """One sequence that is being decoded."""

    index: int
    tokens: list[int]
    """The prompt, then the output."""
    output: list[int] = field(default_factory=list)
    unread: int = 1
    """How many of its last tokens the drafter has yet to take in."""
    history: list[tuple[int, int]] = field(default_factory=list)
    drafts: int = 0
    ended: bool = False


def _spread(turn: int, sequence: int, stride: float) -> float:
    """A low-discrepancy replacement for a uniform draw.

    Irrational strides cover [0, 1) evenly, so forced acceptance comes close to its mean within a few
    rounds, where random draws would take hundreds.
    """
    return ((turn + 0.5) * stride + sequence * _OFFSET) % 1


class Decoder:
    """Decodes some prompts a round at a time, with a waiting prompt taking each row that comes free."""

    @torch.inference_mode()
    def __init__(
        self,
        target: Model,
        drafter: Proposer | None,
        prompts: Sequence[Sequence[int]],
        options: Options,
        shared: Rounds | None = None,
    ) -> None:
        """With `shared`, it decodes in that cache, as `runner.turns` arranges."""
        self.target, self.prompts, self.options = target, prompts, options
        if shared is None:
            check_prompts(target, prompts, options.max_new_tokens)
        largest = largest_draft(drafter, options)
        self._rounds = Rounds(
            target,
            drafter if largest.depth else None,
            options.sampling,
            size=shared.batch.size if shared else min(options.batch, len(prompts)),
            longest=max(map(len, prompts)) + options.max_new_tokens,
            largest=largest,
            graphs=options.graphs,
            shared=shared,
        )
        own_stops = frozenset() if options.forced else target.stop_tokens
        self._stop_tokens = own_stops if options.stop_tokens is None else options.stop_tokens
        self.restart()

    def restart(self, seed: int | None = None) -> None:
        """Begin again with the same prompts, keeping the buffers and the captured graphs."""
        self._rounds.sampler.reseed(self.options.sampling.seed if seed is None else seed)
        self._outputs: list[list[int]] = [[] for _ in self.prompts]
        self._waiting = deque(range(len(self.prompts)))
        self._running: list[DecodedReply] = []
        self._played: list[PlayedRound] = []
        self._prefill_s = 0.0

    @property
    def done(self) -> bool:
        return not self._waiting and all(sequence.ended for sequence in self._running)

    @property
    def uses_graphs(self) -> bool:
        """False on a CPU, and once a model's own code has turned out to wait for the device."""
        return self.why_no_graphs is None

    @property
    def why_no_graphs(self) -> str | None:
        """A sentence, or None while CUDA graphs are in use. It can change until the first rounds have run."""
        return self._rounds.steps.why_no_graphs

    @property
    def generation(self) -> Generation:
        """What has been decoded so far."""
        return Generation([list(output) for output in self._outputs], list(self._played), self._prefill_s)

    def run(self) -> Generation:
        while not self.done:
            self.step()
        return self.generation

    @torch.inference_mode()
    def step(self) -> PlayedRound:
        """Prefill any prompt that has a place, then play one round."""
        self._seat()
        start, running, steps = time.perf_counter(), self._running, self._rounds.steps
        cold_runs, lengths = steps.cold_runs, [len(sequence.tokens) for sequence in running]
        tree, depths = self._plan()
        self._catch_up(tree)
        host_draft_s = time.perf_counter() - start
        results = self._rounds.play(tree, lengths, depths, self._forced(depths)).tolist()  # the one host sync
        emitted = [self._extend(*row, tree) for row in zip(running, depths, results, strict=True)]
        self._played.append(
            PlayedRound(
                prompts=tuple(sequence.index for sequence in running),
                contexts=tuple(length - 1 for length in lengths),
                depths=tuple(depths),
                accepted=tuple(result[1] for result in results),
                emitted=tuple(emitted),
                draft_s=host_draft_s + steps.between(0, 1),
                verify_s=steps.between(1, 2),
                time_s=time.perf_counter() - start,
                cold=steps.cold_runs > cold_runs,
            )
        )
        return self._played[-1]

    def _seat(self) -> None:
        """Give free rows to waiting prompts, and close any gaps, so that the running rows come first."""
        running, rounds = self._running, self._rounds
        free = [row for row, sequence in enumerate(running) if sequence.ended]
        free = free if running else list(range(rounds.batch.size))
        if not free:
            return
        start = time.perf_counter()
        while free and self._waiting:
            row, index = free.pop(0), self._waiting.popleft()
            sequence = DecodedReply(index, list(self.prompts[index]), self._outputs[index])
            rounds.prefill(row, sequence.tokens)
            rounds.catch_up(row, 0, len(sequence.tokens) - 1)
            running[row : row + 1] = [sequence]
        for row in reversed(free):
            last = running.pop()
            if row < len(running):
                running[row] = last
                rounds.batch.copy_row(len(running), [row])
        rounds.steps.wait()
        self._prefill_s += time.perf_counter() - start

    def _plan(self) -> tuple[DraftTree, list[int]]:
        """This round's draft, and how deep into it each row goes."""
        options, drafter, running = self.options, self._rounds.drafter, self._running
        if drafter is None:
            return DraftTree.chain(0), [0] * len(running)
        if options.tree:
            return options.tree, [options.tree.depth] * len(running)
        wanted = [options.draft_length] * len(running)
        if options.policy:
            chosen = options.policy([sequence.history for sequence in running])
            wanted = [min(max(int(depth), 0), options.draft_length) for depth in chosen]
        depths = drafter.prepare([sequence.tokens for sequence in running], wanted)
        if options.forced:
            share = options.forced.drafting_share
            lucks = [_spread(len(sequence.history), sequence.index, _SILVER) for sequence in running]
            depths = [depth if luck < share else 0 for luck, depth in zip(lucks, wanted, strict=True)]
        tree = drafter.shape(max(depths)) if any(depths) else DraftTree.chain(0)
        return tree, [min(depth, tree.depth) for depth in depths]

    def _catch_up(self, tree: DraftTree) -> None:
        """Rounds without a draft cost the drafter nothing; it reads their tokens when it is next needed."""
        drafter = self._rounds.drafter
        if drafter and tree.depth:
            for row, sequence in enumerate(self._running):
                length = len(sequence.tokens)
                self._rounds.catch_up(row, length - sequence.unread, length - drafter.reads(tree))

    def _forced(self, depths: list[int]) -> list[int]:
        if self.options.forced is None:
            return [FREE] * len(depths)
        survival = self.options.forced.survival
        lucks = [_spread(sequence.drafts, sequence.index, _GOLDEN) for sequence in self._running]
        return [
            sum(share > luck for share in survival[:depth]) for luck, depth in zip(lucks, depths, strict=True)
        ]

    def _extend(self, sequence: DecodedReply, depth: int, result: list[int], tree: DraftTree) -> int:
        """Add a round's tokens, as far as a stop token or the cap. Returns how many that was."""
        finite, accepted, *tokens = result
        output, drafter = sequence.output, self._rounds.drafter
        if not finite:
            raise SpecplanError(
                f"{self.target.name} gave logits that are not finite after {len(output)} tokens for prompt "
                f"{sequence.index % len(self.prompts) + 1}. Check its weights, or use a wider --weight-dtype."
            )
        tokens = tokens[: min(accepted + 1, self.options.max_new_tokens - len(output))]
        stop = next((place for place, token in enumerate(tokens) if token in self._stop_tokens), None)
        tokens = tokens if stop is None else tokens[: stop + 1]
        output += tokens
        sequence.tokens += tokens
        sequence.history.append((depth, accepted))
        sequence.drafts += depth > 0
        sequence.ended = stop is not None or len(output) == self.options.max_new_tokens
        sequence.unread = (
            min(accepted + 1, drafter.reads(tree)) if drafter and tree.depth else sequence.unread + 1
        )
        return len(tokens)


def generate(
    target: Model, drafter: Proposer | None, prompts: Sequence[Sequence[int]], options: Options
) -> Generation:
    return Decoder(target, drafter, prompts, options).run()


def largest_draft(drafter: Proposer | None, options: Options) -> DraftTree:
    depth = options.tree.depth if options.tree else options.draft_length
    if not depth:
        return DraftTree.chain(0)
    if drafter is None:
        raise SpecplanError(f"A draft length of {depth} needs a drafter. Give --draft or --method.")
    if drafter.max_depth is not None and depth > drafter.max_depth:
        raise SpecplanError(
            f"This drafter can draft at most {drafter.max_depth} tokens, not {depth}. Use a shorter draft."
        )
    if options.tree and not drafter.has_logits:
        raise SpecplanError("This method has no ranked choices to make a tree from. Leave out --tree-tokens.")
    return options.tree or drafter.shape(depth)


def check_prompts(target: Model, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> None:
    if not prompts or max_new_tokens < 1:
        raise SpecplanError("There is nothing to decode. Give at least one prompt and one new token.")
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise SpecplanError(f"Prompt {number} has no tokens. Remove it, or give it some text.")
        if not 0 <= min(prompt) <= max(prompt) < target.vocab_size:
            raise SpecplanError(
                f"Prompt {number} has token ids outside the {target.vocab_size:,} of {target.name}. "
                "Use that model's own tokenizer."
            )
        if len(prompt) + max_new_tokens > target.max_positions:
            raise SpecplanError(
                f"Prompt {number} has {len(prompt):,} tokens, and with {max_new_tokens:,} new ones passes "
                f"the {target.max_positions:,} positions of {target.name}. Shorten it, or lower "
                "--max-new-tokens."
            )
