"""Time plain and speculative decoding in turns, and reduce their rounds to rates with their noise."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from specplan.runner.memory import release_unused
from specplan.runner.records import Options, PlayedRound
from specplan.runner.turns import Turns
from specplan.validation.local.models import LoadedPair

_BLOCKS = 8
"""Each repeat is cut into this many parts, whose spread shows the noise."""


@dataclass
class ArmTiming:
    """The rounds of one way of decoding, all with a full batch."""

    prompt_count: int
    """Rows with an index from this on were filler that kept the batch full. They count only for time."""
    rounds: list[tuple[PlayedRound, int]] = field(default_factory=list)
    """Each with its block. The other ways' rounds in the same block ran at about the same time."""
    outputs: list[list[int]] = field(default_factory=list)
    """The replies of the first repeat."""
    prefill_s: float = 0.0
    """The mean for one prompt."""
    why_no_graphs: str | None = None
    """Set only on a GPU."""

    def drafts(self, first: int = 0, stride: int = 1) -> Iterator[tuple[int, int]]:
        """The tokens drafted and accepted for each timed reply, in every `stride`th round."""
        for one, _ in self.rounds[first::stride]:
            for index, depth, accepted in zip(one.prompts, one.depths, one.accepted, strict=True):
                if index < self.prompt_count:
                    yield depth, accepted

    def accept_length(self, first: int = 0, stride: int = 1) -> float:
        """A reply's last round counts whole, as it would in a longer reply."""
        return 1 + statistics.fmean(accepted for _, accepted in self.drafts(first, stride))

    @property
    def round_s(self) -> float:
        return statistics.fmean(one.time_s for one, _ in self.steady_rounds())

    @property
    def tokens_per_s(self) -> float:
        return len(self.rounds[0][0].prompts) * self.accept_length() / self.round_s

    @property
    def context(self) -> float:
        return statistics.fmean(context for one, _ in self.rounds for context in one.contexts)

    def steady_rounds(self) -> list[tuple[PlayedRound, int]]:
        """The rounds without the first and the cold ones, or the last round if there are no others."""
        return [pair for pair in self.rounds[1:] if not pair[0].cold] or self.rounds[-1:]

    def slowness(self) -> dict[int, float]:
        """Each block's time, divided by what rounds with the same drafts took over the whole run."""
        by_shape: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
        for one, _ in self.steady_rounds():
            by_shape[_shape(one)].append(one.time_s)
        usual_s = {shape: statistics.fmean(times) for shape, times in by_shape.items()}
        took_s, expected_s = defaultdict[int, float](float), defaultdict[int, float](float)
        for one, block in self.steady_rounds():
            took_s[block] += one.time_s
            expected_s[block] += usual_s[_shape(one)]
        return {block: took_s[block] / expected_s[block] for block in took_s}


def _shape(one: PlayedRound) -> tuple[int, int]:
    return max(one.depths), sum(one.depths)


def speedup_samples(plain: ArmTiming, timing: ArmTiming, *, random_acceptance: bool) -> list[float]:
    """The speedup in each block. Under sampling, the luck of acceptance is noise too.

    Each of the n samples then takes the acceptance of every nth round. It does not take its own block's,
    because differences between prompts are not noise.
    """
    speedup, ours, theirs = timing.tokens_per_s / plain.tokens_per_s, timing.slowness(), plain.slowness()
    samples = [speedup * theirs[block] / ours[block] for block in sorted(ours.keys() & theirs.keys())]
    if not random_acceptance:
        return samples
    overall = timing.accept_length()
    return [one * timing.accept_length(first, len(samples)) / overall for first, one in enumerate(samples)]


def time_in_turns(
    pair: LoadedPair,
    prompts: Sequence[Sequence[int]],
    ways: Sequence[Options],
    repeats: int,
    timings: Sequence[ArmTiming],
    reached: Callable[[float], None],
) -> None:
    """Fill in one of `timings` for each way. If this is interrupted, they hold the rounds played so far.

    On a GPU, either every way replays CUDA graphs or none does: if one cannot, all start again without.
    """
    if why := _play(pair, prompts, ways, repeats, timings, reached):
        for timing in timings:
            timing.rounds.clear()
            timing.why_no_graphs = why
        release_unused(pair.target.device)
        _play(pair, prompts, [replace(way, graphs=False) for way in ways], repeats, timings, reached)


def _play(
    pair: LoadedPair,
    prompts: Sequence[Sequence[int]],
    ways: Sequence[Options],
    repeats: int,
    timings: Sequence[ArmTiming],
    reached: Callable[[float], None],
) -> str | None:
    """The way that is furthest behind plays the next round, so that all of them meet the same machine.

    If a way has to give up its graphs, this stops and returns the reason.
    """
    turns = Turns(pair.target, pair.drafter, prompts, ways)
    timing_of, firsts = dict(zip(turns.lanes, timings, strict=True)), range(0, len(prompts), ways[0].batch)
    graphed = turns.lanes[0].uses_graphs
    for repeat in range(repeats):
        for lane in turns.lanes:
            lane.restart(pair.sampling.seed + repeat)
        try:
            for number, first in enumerate(firsts):
                turns.load(first)
                while (lane := min(turns.lanes, key=lambda lane: lane.progress)).progress < 1:
                    done = repeat + (number + lane.progress) / len(firsts)
                    reached(done / repeats)
                    played = turns.step(lane)
                    if graphed and not lane.uses_graphs:
                        return lane.why_no_graphs
                    timing_of[lane].rounds.append((played, int(done * _BLOCKS)))
        finally:
            for lane, timing in timing_of.items():
                if repeat == 0 and timing.rounds:
                    timing.outputs = lane.generation.outputs
                    timing.prefill_s = statistics.fmean(turns.target_prefills_s)
                    if lane.options.draft_length:
                        timing.prefill_s += statistics.fmean(turns.drafter_prefills_s)
    return None
