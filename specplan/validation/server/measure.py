"""One wave: as many requests at once as the batch size, timed while all are decoding."""

import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

from specplan.core.errors import SpecplanError
from specplan.core.progress import listener
from specplan.engines.http import StatusError
from specplan.engines.readers.prometheus import Scrape
from specplan.engines.readers.table import metrics_acceptance
from specplan.engines.readers.tally import Tally
from specplan.validation.prompts import Prompt
from specplan.validation.server.client import Server
from specplan.validation.server.reply import Mark, Reply, reply_of

Outcome = TypeVar("Outcome")

_RETRY_WAITS_S = (0.5, 1, 2)
_LONGEST_WAIT_S = 30
_EARLY_SHARE = 8
"""One reply in this many may end early without ending the timed span."""


@dataclass(frozen=True, slots=True)
class Wave:
    replies: list[Reply]
    step_s: float
    """The decode time for every request to gain one token, including the wait of any that were queued."""
    running: int
    """The most requests that were decoding at once."""
    tally: Tally
    shows_drafts: bool
    """Whether the server reports its drafts. If it does, a tally may have steps and no draft."""


def run_wave(server: Server, prompts: Sequence[Prompt]) -> Wave:
    """After an HTTP 429 the whole wave is sent again, because a lone retry would not run in its batch."""
    for wait_s in _RETRY_WAITS_S:
        try:
            return _attempt(server, prompts)
        except StatusError as error:
            if error.status != 429:
                raise
            wait_s = min(error.retry_after_s or wait_s, _LONGEST_WAIT_S)
            listener().note(f"{server.name} answered 429 (too many requests). Trying again in {wait_s:g} s.")
            time.sleep(wait_s)
    return _attempt(server, prompts)


def _attempt(server: Server, prompts: Sequence[Prompt]) -> Wave:
    before = server.scrape()
    streams = in_threads(lambda index: server.stream(prompts[index]), len(prompts))
    replies = [reply_of(events, sent_s, server.name) for sent_s, events in streams]
    spans = [reply.marks for reply in replies if len(reply.marks) > 1]
    if not spans:
        raise SpecplanError(
            f"{server.name} sent each reply in one piece, so decoding cannot be timed apart from prefill. "
            "Use prompts with longer answers, and turn off any proxy's buffering."
        )
    tally, shows_drafts = drafts_behind(replies, server, before)
    running = _most_at_once(spans) + len(replies) - len(spans)
    return Wave(replies, decode_time_s(spans) * len(replies) / running, running, tally, shows_drafts)


def drafts_behind(replies: Sequence[Reply], server: Server, before: Scrape) -> tuple[Tally, bool]:
    """What was drafted for all the replies since the scrape `before`, and whether the server shows that."""
    tally = sum((reply.tally for reply in replies), Tally())
    if tally.drafted or tally.steps:
        return tally, True
    after = server.scrape()
    tally = _from_metrics(before, after, sum(reply.tokens - 1 for reply in replies), server)
    return tally, bool(tally.drafted) or (before.has_counters and after.has_counters)


def in_threads(work: Callable[[int], Outcome], count: int) -> list[Outcome]:
    """`work(0)` to `work(count - 1)`, all at once.

    Daemon threads, unlike an executor's, let Ctrl-C return while the streams are open.
    """
    results: dict[int, Outcome] = {}
    errors: list[Exception] = []

    def run(index: int) -> None:
        try:
            results[index] = work(index)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(count)]


def decode_time_s(spans: Sequence[Sequence[Mark]]) -> float:
    """One sequence's time per token, from the end of the last prefill until the batch thins out.

    Where the replies do not overlap for that long, each is timed from its own first token instead.
    """
    start_s = max(marks[0].time_s for marks in spans)
    end_s = sorted(marks[-1].time_s for marks in spans)[len(spans) // _EARLY_SHARE]
    inside = ([mark for mark in marks if start_s <= mark.time_s <= end_s] for marks in spans)
    timed: Sequence[Sequence[Mark]] = [marks for marks in inside if len(marks) > 1]
    if 2 * len(timed) <= len(spans):
        timed = spans
    tokens = statistics.fmean(marks[-1].tokens - marks[0].tokens for marks in timed)
    return statistics.fmean(marks[-1].time_s - marks[0].time_s for marks in timed) / max(tokens, 1)


def _most_at_once(spans: Sequence[Sequence[Mark]]) -> int:
    changes = sorted(change for marks in spans for change in ((marks[0].time_s, 1), (marks[-1].time_s, -1)))
    return max(accumulate(change for _, change in changes))


def _from_metrics(before: Scrape, after: Scrape, decoded: int, server: Server) -> Tally:
    """What the counters gained. Without counters, the latest accept length applied to `decoded` tokens."""
    if before.has_counters and after.has_counters:
        tally = after.since(before).tally()
        return replace(tally, steps=max(decoded - tally.accepted, 0))
    try:
        mean = (
            None
            if after.has_counters
            else metrics_acceptance(after, server.name, server.settings.draft_length)
        )
    except SpecplanError:
        return Tally()
    if not (mean and mean.accept_length and mean.draft_length):
        return Tally()
    rounds = decoded / mean.accept_length
    return Tally(rounds * mean.draft_length, decoded - rounds, rounds)


def pooled(waves: Iterable[Wave]) -> Tally:
    return sum((wave.tally for wave in waves), Tally())
