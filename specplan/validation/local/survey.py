"""Measure acceptance on some prompts at every draft length, without timing anything."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.files import data_folder, write_text
from specplan.core.progress import listener
from specplan.runner.decoder import Decoder
from specplan.runner.faults import watching_device
from specplan.runner.graphs import padded_context
from specplan.runner.memory import free_bytes
from specplan.runner.models.model import Model
from specplan.runner.records import Generation, Options
from specplan.runner.replay import Replay, Start, replay
from specplan.validation.acceptance_report import SURVEY_DEPTH, for_every_length
from specplan.validation.local.models import LoadedPair
from specplan.validation.report import KeptAcceptance

_LOOKAHEAD_DEPTH = 4
_MOST_AT_ONCE = 32
_CACHED_TOKENS = 8192  # in one batch, so that long prompts do not fill the memory
_CACHE_SHARE = 0.5  # of the free memory, which on a small GPU is the tighter limit
_WRITING_SHARE = 0.6  # of the time, roughly; the rest is the drafter's


@dataclass(frozen=True, slots=True)
class Survey:
    """For each prompt: its reply's length, and either the drafter's replay of it or its real rounds."""

    depth: int
    tokens: list[int]
    starts: list[list[Start]]
    rounds: list[list[tuple[int, int]]]

    def acceptance(self, prompts: Sequence[int]) -> MeasuredAcceptance:
        """The acceptance over the prompts at these indices."""
        source = (
            f"{sum(self.tokens[index] for index in prompts):,} tokens of replies to {len(prompts)} prompts"
        )
        if self.starts:
            replayed = Replay([self.starts[index] for index in prompts])
            by_length = [replayed.acceptance(length) for length in range(1, self.depth + 1)]
            middle = by_length[len(by_length) // 4]  # near the lengths that are usually chosen
            lengths = [1 + one.drafting_share * sum(one.per_position) for one in by_length]
            curve = for_every_length(source, lengths, middle.drafting_share, middle.rounds)
            return curve.model_copy(update={"rank_shares": middle.rank_shares})
        counted = from_rounds((one for index in prompts for one in self.rounds[index]), source)
        return counted or MeasuredAcceptance(source=source, per_position=[0.0], drafting_share=0)


@watching_device("while measuring acceptance", "Free some memory, or use shorter prompts.")
def survey(pair: LoadedPair, prompts: Sequence[Sequence[int]], name: str = "prompts") -> Survey:
    """The target writes its replies, many at once, and the drafter is then tried at every token of them.

    `name` is what the progress line calls the prompts.
    """
    listener().stage(f"Measuring acceptance on {len(prompts)} {name}")
    if pair.method.traits.drafts_while_verifying:  # it cannot be replayed, so it must really run
        written = _write(pair, prompts, _LOOKAHEAD_DEPTH, 1.0)
        rounds: list[list[tuple[int, int]]] = [[] for _ in prompts]
        for one in written.rounds:
            for index, drafted, accepted in zip(one.prompts, one.depths, one.accepted, strict=True):
                rounds[index].append((drafted, accepted))
        return Survey(_LOOKAHEAD_DEPTH, list(map(len, written.outputs)), [], rounds)

    depth, outputs = (
        min(SURVEY_DEPTH, pair.drafter.max_depth or SURVEY_DEPTH),
        _write(pair, prompts, 0, _WRITING_SHARE).outputs,
    )
    starts: list[list[Start]] = []
    for prompt, output in zip(prompts, outputs, strict=True):
        sampling = replace(pair.sampling, seed=pair.sampling.seed + 1 + len(starts))
        starts += replay(pair.target, pair.drafter, [prompt], [output], depth, sampling).starts
        listener().reached(_WRITING_SHARE + (1 - _WRITING_SHARE) * len(starts) / len(prompts))
    return Survey(depth, list(map(len, outputs)), starts, [])


@contextmanager
def keeping(acceptance: MeasuredAcceptance) -> Iterator[None]:
    """If the block is interrupted or refused, save `acceptance` so that it need not be measured again."""
    try:
        yield
    except (KeyboardInterrupt, SpecplanError):
        path = data_folder() / "last-acceptance.json"
        with suppress(SpecplanError):  # a read-only folder must not hide why the run stopped
            write_text(path, KeptAcceptance(acceptance=acceptance).model_dump_json(indent=2) + "\n")
            listener().note(f"The acceptance was measured and kept. To reuse it: --acceptance-from {path}")
        raise


def _replies_at_once(target: Model, longest: int) -> int:
    """`longest` is the most tokens that a prompt and its reply may have."""
    token_values = sum(shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in target.cache_shapes)
    row_bytes = padded_context(longest) * token_values * target.dtype.itemsize
    fitting = _CACHE_SHARE * free_bytes(target.device) / row_bytes
    return max(int(min(_MOST_AT_ONCE, _CACHED_TOKENS // longest, fitting)), 1)


def _write(pair: LoadedPair, prompts: Sequence[Sequence[int]], draft_length: int, share: float) -> Generation:
    longest = max(map(len, prompts)) + pair.max_new_tokens
    batch = _replies_at_once(pair.target, longest)
    options = Options(pair.max_new_tokens, draft_length, batch=batch, sampling=pair.sampling)
    decoder, written = Decoder(pair.target, pair.drafter, prompts, options), 0
    # Reading a prompt's token costs about as much as writing one in a large batch.
    total = sum(map(len, prompts)) + len(prompts) * pair.max_new_tokens
    while not decoder.done:
        played = decoder.step()
        written += sum(played.emitted)
        listener().reached(share * (written + sum(map(len, prompts[: max(played.prompts) + 1]))) / total)
    return decoder.generation


def from_rounds(rounds: Iterable[tuple[int, int]], source: str) -> MeasuredAcceptance | None:
    """The acceptance in some rounds, each given as (drafted, accepted).

    None if nothing was ever drafted.
    """
    everything = list(rounds)
    drafting = [(drafted, accepted) for drafted, accepted in everything if drafted]
    if not drafting:
        return None
    depths, counts = zip(*drafting, strict=True)
    return MeasuredAcceptance(
        source=source,
        per_position=[sum(count > place for count in counts) / len(counts) for place in range(max(depths))],
        accept_length=1 + sum(counts) / len(counts),
        accepted_per_drafted=sum(counts) / sum(depths),
        draft_length=sum(depths) / len(depths),
        drafting_share=len(drafting) / len(everything),
        rounds=len(drafting),
    )
