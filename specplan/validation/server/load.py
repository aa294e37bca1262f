"""A load test: a fixed number of clients, each of which sends its next request when its last one ends."""

import math
import random
import statistics
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from specplan.core.errors import SpecplanError
from specplan.core.progress import listener
from specplan.validation.prompts import Prompt
from specplan.validation.report import RequestShape
from specplan.validation.server.client import Server
from specplan.validation.server.measure import drafts_behind, in_threads
from specplan.validation.server.reply import Reply, reply_of
from specplan.validation.server.requests import RequestSet
from specplan.validation.server.synthetic import PromptSizer
from specplan.validation.server.timing import Timing

_SAMPLES = 8
_FEWEST_TURNS = 2
"""Each client sends at least this many timed requests."""


class _Served(NamedTuple):
    reply: Reply
    ended_s: float

    @property
    def request_s(self) -> float:
        return self.ended_s - self.reply.sent_s

    @property
    def first_token_s(self) -> float:
        return self.reply.marks[0].time_s - self.reply.sent_s


@dataclass(frozen=True, slots=True)
class Load:
    """The clients' first replies have different lengths, which staggers them. Those are not timed.

    A client that has sent its timed requests goes on sending until the others have, to keep the load up.
    """

    requests: RequestSet
    lengths: Sequence[tuple[int, int]]
    """The prompt and output tokens to draw from."""
    prefix_tokens: int
    """What each client's requests have in common, as the turns of a conversation do."""

    @property
    def description(self) -> str:
        prompt, output = (round(statistics.fmean(column)) for column in zip(*self.lengths, strict=True))
        prefix = f" after a cached prefix of {self.prefix_tokens:,}" if self.prefix_tokens else ""
        return (
            f"staggered, with about {prompt:,} tokens in{prefix} and {output:,} out; "
            f"{self.requests.description.partition(', ')[2]}"
        )

    @property
    def longest_tokens(self) -> int:
        return self.prefix_tokens + max(map(sum, self.lengths))

    def measure(self, server: Server, batch: int, plain: Timing | None) -> Timing:
        """Texts are not compared: each server mixes the requests differently, and so rounds differently."""
        turns = max(_FEWEST_TURNS, math.ceil(_SAMPLES / batch)) * self.requests.repeats
        lengths = self._drawn(batch * turns)
        sizer, progress = PromptSizer.of(server), listener()
        timed: dict[int, _Served] = {}
        untimed: list[Reply] = []
        finished = threading.Event()

        def client(place: int) -> None:
            try:
                for turn in count(-1):
                    if finished.is_set():
                        return
                    index = turn * batch + place
                    prompt_tokens, output_tokens = lengths[index % len(lengths)]
                    if turn < 0:
                        output_tokens = max(output_tokens * (place + 1) // batch, 2)
                    prompt = self._prompt(sizer, batch, index, prompt_tokens)
                    sent_s, events = server.stream(prompt, output_tokens)
                    reply = reply_of(events, sent_s, server.name)
                    if not 0 <= turn < turns:
                        untimed.append(reply)
                        continue
                    timed[index] = _Served(reply, max(time_s for time_s, _ in events))
                    progress.reached(len(timed) / len(lengths))
                    if len(timed) == len(lengths):
                        return
            finally:
                finished.set()

        before = server.scrape()
        in_threads(client, batch)
        served = [timed[index] for index in range(len(lengths))]
        if not all(one.reply.marks for one in served):
            raise SpecplanError(f"{server.name} sent a reply with no tokens in it, which cannot be timed.")
        tally, shows_drafts = drafts_behind([*(one.reply for one in served), *untimed], server, before)
        return Timing(
            batch=batch,
            draft_length=server.settings.draft_length,
            tally=tally,
            shows_drafts=shows_drafts,
            **_summary(served, self.prefix_tokens),
        )

    def _drawn(self, number: int) -> list[tuple[int, int]]:
        """Evenly spaced quantiles, so that even a few requests span the traffic's lengths."""
        ordered = sorted(self.lengths, key=sum)
        drawn = [ordered[int((index + 0.5) * len(ordered) / number)] for index in range(number)]
        random.Random(0).shuffle(drawn)
        return drawn

    def _prompt(self, sizer: PromptSizer, batch: int, index: int, tokens: int) -> Prompt:
        prompts = [*self.requests.timed, *self.requests.held_out]
        own = sizer.resized(prompts[index % len(prompts)], tokens, f"{index + batch} of {batch}.")
        return sizer.with_prefix(own, self.prefix_tokens, f"Client {index % batch} of {batch}.")


def _summary(served: list[_Served], prefix_tokens: int) -> dict[str, Any]:
    replies = [one.reply for one in served]
    written = [reply.tokens for reply in replies]
    output = statistics.fmean(written)
    prompt = statistics.fmean(reply.prompt_tokens for reply in replies) - prefix_tokens
    # A long reply stays in the batch for longer, so it weighs more in the mean context.
    context = statistics.fmean([reply.prompt_tokens + reply.tokens / 2 for reply in replies], written)
    groups = [served[start::_SAMPLES] for start in range(_SAMPLES)]
    decode_s = sum(one.request_s - one.first_token_s for one in served)
    return {
        "context": max(round(context), 1),
        "samples_s": [sum(one.request_s for one in group) * _SAMPLES / sum(written) for group in groups],
        "prefill_s": statistics.fmean(one.first_token_s for one in served),
        "shape": RequestShape(prompt_tokens=max(round(prompt), 1), output_tokens=round(output)),
        "time_per_token_s": decode_s / max(sum(written) - len(written), 1),
    }
