"""What one server did at one batch size, and the measurement of decoding alone, in waves."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field

from specplan.core.progress import listener
from specplan.core.records import Record
from specplan.engines.readers.tally import Tally
from specplan.validation.prompts import Prompt
from specplan.validation.report import Divergence, RequestShape
from specplan.validation.server.client import Server
from specplan.validation.server.lossless import compare_replies, reply_hash
from specplan.validation.server.measure import Wave, pooled, run_wave
from specplan.validation.server.requests import RequestSet
from specplan.validation.server.synthetic import USUAL_CHARACTERS_PER_TOKEN, PromptSizer

_FEWEST_CHARACTERS_PER_TOKEN = 2.5
"""Fewer than English or code has, so that a length estimated from it is on the safe side."""
_TEMPLATE_TOKENS = 64


class Timing(Record):
    batch: int
    draft_length: int | None
    """The length that the server was started with, if we know it."""
    context: int
    samples_s: list[float]
    """One request's time for a token. Every server gets the same requests in the same sample."""
    prefill_s: float
    tally: Tally
    shows_drafts: bool
    warm_up: Tally = Field(default_factory=Tally)
    """What was drafted on prompts that were not timed."""
    running: int | None = None
    """In waves, the most requests that were decoding at once."""
    texts: list[str] = Field([], exclude=True)
    """Never saved."""
    reply_hashes: list[str] = []
    divergences: list[Divergence] = []
    lossless: bool | None = None
    shape: RequestShape | None = None
    """Under load, where a sample is the time of whole requests over their output tokens."""
    time_per_token_s: float | None = None
    """Under load, the mean time between a request's tokens."""

    @property
    def token_s(self) -> float:
        return statistics.fmean(self.samples_s)


@dataclass(frozen=True, slots=True)
class WarmServer:
    """A server that is ready to be timed at one batch size. A fault does not lose its earlier `waves`."""

    server: Server
    warm_up: list[Wave]
    prompts: list[list[Prompt]]
    waves: list[Wave] = field(default_factory=list)

    def timing(self, plain: Timing | None = None, judge: Server | None = None) -> Timing:
        """Where a text differs from that of `plain`, `judge` is asked for its logits."""
        replies = [reply for wave in self.waves for reply in wave.replies]
        texts, sent = [reply.text for reply in replies], [one for wave in self.prompts for one in wave]
        divergences, lossless = (
            compare_replies(sent, texts, plain.reply_hashes, plain.texts, judge) if plain else ([], None)
        )
        return Timing(
            batch=len(self.prompts[0]),
            draft_length=self.server.settings.draft_length,
            context=max(round(statistics.fmean(one.prompt_tokens + one.tokens / 2 for one in replies)), 1),
            samples_s=[wave.step_s for wave in self.waves],
            prefill_s=statistics.fmean(one.marks[0].time_s - one.sent_s for one in replies if one.marks),
            tally=pooled(self.waves),
            shows_drafts=all(wave.shows_drafts for wave in self.waves),
            warm_up=pooled(self.warm_up),
            running=max(wave.running for wave in self.waves),
            texts=texts,
            reply_hashes=list(map(reply_hash, texts)),
            divergences=divergences,
            lossless=lossless,
        )


def take_turns(servers: Sequence[WarmServer]) -> None:
    """The servers take each wave in turn and alternate in going first, so that drift affects all alike."""
    count = len(servers[0].prompts)
    for index in range(count):
        for warm in reversed(servers) if index % 2 else servers:
            warm.waves.append(run_wave(warm.server, warm.prompts[index]))
        listener().reached((index + 1) / count)


@dataclass(frozen=True, slots=True)
class Waves:
    """As many requests at once as the batch size, timed while all of them are decoding."""

    requests: RequestSet
    new_tokens: int
    context: int | None
    """The context that short prompts are padded to reach."""

    @property
    def description(self) -> str:
        padded = f", padded to a context of {self.context:,}" if self.context else ""
        return f"{self.requests.description}{padded}"

    @property
    def longest_tokens(self) -> int:
        """An upper estimate of the longest request, with its reply."""
        prompts = [*self.requests.timed, *self.requests.held_out]
        longest = max(len(prompt.text.encode()) for prompt in prompts) / _FEWEST_CHARACTERS_PER_TOKEN
        return round(max(longest + _TEMPLATE_TOKENS, self.context or 0)) + self.new_tokens

    @property
    def likely_context(self) -> int:
        """For the prediction that is shown first. The server later counts the tokens."""
        characters = statistics.fmean(len(prompt.text) for prompt in self.requests.timed)
        own = characters / USUAL_CHARACTERS_PER_TOKEN + (_TEMPLATE_TOKENS + self.new_tokens) / 2
        return max(round(own), self.context or 0)

    def measure(self, server: Server, batch: int, plain: Timing | None) -> Timing:
        warm = self.warm_up(server, batch)
        take_turns([warm])
        return warm.timing(plain, server)

    def warm_up(self, server: Server, batch: int) -> WarmServer:
        untimed = self.requests.warm_up(batch)
        waves = self._padded(server, [*untimed, *self.requests.waves(batch)])
        return WarmServer(
            server, [run_wave(server, one) for one in waves[: len(untimed)]], waves[len(untimed) :]
        )

    def _padded(self, server: Server, waves: list[list[Prompt]]) -> list[list[Prompt]]:
        if self.context is None:
            return waves
        sizer, tokens = PromptSizer.of(server), self.context - self.new_tokens // 2
        return [
            [sizer.padded(prompt, tokens, f"Request {number}-{place}.") for place, prompt in enumerate(wave)]
            for number, wave in enumerate(waves)
        ]
