"""One streamed reply: its text, when its tokens arrived, and what the server said of its drafts."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from specplan.core.errors import SpecplanError
from specplan.engines.http import error_text
from specplan.engines.readers.documents import Documents, count_at
from specplan.engines.readers.table import ENGINE_FORMATS, OBJECT_READERS
from specplan.engines.readers.tally import Tally

_BURST = 0.1
"""Chunks that are closer than this share of the mean gap came from one step."""
_UNFINISHED = ("abort", "error", "cancelled", "timeout")
"""The values of `finish_reason` with which a server gives up on a request."""

Event = tuple[float, dict[str, Any]]


class Mark(NamedTuple):
    time_s: float
    tokens: float
    """The tokens received up to that time."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    prompt_tokens: int
    tokens: int
    sent_s: float
    marks: list[Mark]
    """One for each decode step that sent something. The first marks the end of prefill."""
    tally: Tally
    """Empty where the reply says nothing of drafts."""


def read_events(lines: Iterable[str], place: str) -> list[Event]:
    """Each server-sent event and its arrival time. Parsing waits for the end, so as not to delay reading."""
    received = [(time.perf_counter(), line) for line in lines]
    events, ended = [], False
    for time_s, line in received:
        field, _, data = line.partition(":")
        if field not in ("data", "error") or not data.strip():
            continue
        if data.strip() == "[DONE]":
            ended = True
            continue
        event = _parsed(data, place)
        if field == "error" or event.get("error") or event.get("object") == "error":
            raise SpecplanError(
                f"{place} failed in the middle of a reply ({error_text(event)}). Check its log."
            )
        reason = _choice(event).get("finish_reason")
        if reason in _UNFINISHED:
            raise SpecplanError(
                f"{place} gave up on a reply before its end (finish_reason {reason}). Check its log."
            )
        ended = ended or bool(reason)
        events.append((time_s, event))
    if not events and received and not received[0][1].startswith(("data", ":")):
        raise SpecplanError(
            f"{place} did not stream its reply. Check that it is an OpenAI-compatible server."
        )
    if not ended:
        raise SpecplanError(f"{place} dropped the stream before the reply was complete. Check its log.")
    return events


def reply_of(events: list[Event], sent_s: float, place: str) -> Reply:
    """Tokens are counted from `usage`, because a chunk may hold several tokens or none."""
    usage = next((e["usage"] for _, e in reversed(events) if count_at(e, "usage", "completion_tokens")), None)
    if usage is None:
        raise SpecplanError(
            f"{place} does not report token usage in its stream, so its tokens cannot be counted. "
            "It needs to support stream_options.include_usage."
        )
    tokens = count_at(usage, "completion_tokens")
    return Reply(
        text="".join(_text(event) for _, event in events),
        prompt_tokens=count_at(usage, "prompt_tokens"),
        tokens=tokens,
        sent_s=sent_s,
        marks=_marks(events, tokens),
        tally=_tally([event for _, event in events], place),
    )


def _parsed(data: str, place: str) -> dict[str, Any]:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise SpecplanError(f"{place} dropped or garbled the stream: an event is not JSON. Check its log.")
    return event


def _choice(event: dict[str, Any]) -> dict[str, Any]:
    choices = event.get("choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}


def _text(event: dict[str, Any]) -> str:
    """All that the model generated in a chunk: its reasoning and tool calls cost as much as its answer."""
    choice = _choice(event)
    delta = choice["delta"] if isinstance(choice.get("delta"), dict) else {}
    calls = delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else []
    functions = [call.get("function") for call in calls if isinstance(call, dict)]
    parts = (
        delta.get("reasoning_content") or delta.get("reasoning"),
        delta.get("content"),
        choice.get("text"),
        *(one.get(key) for one in functions if isinstance(one, dict) for key in ("name", "arguments")),
    )
    return "".join(part for part in parts if isinstance(part, str))


def _marks(events: list[Event], tokens: int) -> list[Mark]:
    """Tokens over time: the server's running count if it sends one, else each chunk's share of the text."""
    chunks = [(time_s, event) for time_s, event in events if _text(event) or _counts_silently(event)]
    counts = [
        count_at(e, "usage", "completion_tokens") or count_at(e, "timings", "predicted_n") for _, e in chunks
    ]
    times_s = [time_s for time_s, _ in chunks]
    if len(chunks) < 2:
        return [Mark(time_s, tokens) for time_s in times_s]
    if all(counts):
        marks = _steps(list(map(Mark, times_s, counts)))
        return marks[:-1] if len(marks) > 3 else marks  # the limit on tokens cuts the last round short
    ends = list(accumulate(len(_text(event)) or 1 for _, event in chunks))
    first = max(round(tokens * ends[0] / ends[-1]), 1)
    shares = ((end - ends[0]) / (ends[-1] - ends[0]) for end in ends)
    return _steps(list(map(Mark, times_s, (first + (tokens - first) * share for share in shares))))


def _counts_silently(event: dict[str, Any]) -> bool:
    """A token may have no text, as a special one or a random model's, but a running count still shows it."""
    choice = _choice(event)
    return bool(choice and not choice.get("finish_reason") and count_at(event, "usage", "completion_tokens"))


def _steps(marks: list[Mark]) -> list[Mark]:
    """Some servers send each token of a round as its own chunk. Keep the last of each such burst."""
    least_s = _BURST * (marks[-1].time_s - marks[0].time_s) / (len(marks) - 1)
    return [*(mark for mark, later in pairwise(marks) if later.time_s - mark.time_s > least_s), marks[-1]]


def _tally(events: list[dict[str, Any]], place: str) -> Tally:
    chunks = [event for event in events if _text(event)]
    for formats in ENGINE_FORMATS.values():
        # The last step is left out: the limit on tokens cuts it short, and it is not timed.
        if formats.read_stream and (steps := formats.read_stream(chunks)[:-1]):
            return sum(steps, Tally())
    for event in reversed(events[-3:]):  # a summary comes at the end
        documents = Documents(place, OBJECT_READERS)
        documents.read(event)
        if (tally := documents.tally()).drafted:
            return tally
    return Tally()
