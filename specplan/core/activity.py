"""What a running server did, as its log, its metrics or its address show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.names import EngineName
from specplan.core.traffic import Lengths

TimeKind = Literal["token", "token with prefill", "round"]
"""A log that counts only throughput gives a time that includes each request's own prefill."""


class Timing(NamedTuple):
    source: str
    time_s: float
    kind: TimeKind = "token"
    running: float | None = None
    """The requests that each worker ran meanwhile."""
    is_instant: bool = False
    """They were counted at one moment, and the time is a mean since the server started."""


class Running(NamedTuple):
    """Requests on each worker, which is an engine process with a scheduler of its own."""

    source: str
    requests: float
    waiting: float = 0
    workers: int = 1
    kv_usage: float | None = None
    """The share of the KV cache that those requests held."""
    kv_tokens_each: float | None = None
    """A prefix that they share counts once."""


class Shape(NamedTuple):
    source: str
    requests: int
    prompt: Lengths
    output: Lengths


class Flow(NamedTuple):
    """The tokens that went through the server, with the cached ones. It need not have counted requests."""

    source: str
    prompt_tokens: float
    output_tokens: float
    duration_s: float | None = None


class Hits(NamedTuple):
    """Shares of the prompts' tokens that the prefix cache held."""

    source: str
    share: float
    earlier: float | None = None
    """A clearly higher share that the source showed before."""
    earlier_plain: bool = False
    """That was before a restart that turned speculation on."""


class Fallback(NamedTuple):
    """A fast path that the engine gave up. Both sentences are ours, and quote nothing from the log."""

    key: Literal["graphs", "kernel", "overlap"]
    evidence: str
    remedy: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Activity:
    """What the source does not show is None. Of a log with several starts, this is the last."""

    source: str
    engine: EngineName | None = None
    has_metrics: bool = False
    version: str | None = None
    gpu: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The settings that it showed, by the names of the engine's flags. They may hold a secret."""
    all_options: bool = False
    """It showed all that it was started with, so it has a drafter only if `options` name one."""
    states_length: bool = True
    """If not, `options` may name a drafter and leave out a length that was set."""
    backend: str | None = None
    """The attention backend that the engine settled on."""
    kv_tokens: int | None = None
    """Of each worker."""
    running: Running | None = None
    preemptions: float = 0
    shape: Shape | None = None
    flow: Flow | None = None
    longest_context: float | None = None
    hits: Hits | None = None
    timing: Timing | None = None
    time_to_first_token_s: float | None = None
    fallbacks: Sequence[Fallback] = ()
    acceptance: MeasuredAcceptance | None = None
    acceptance_fault: str | None = None
    """Why the source's counts of drafts cannot be used."""
    warnings: Sequence[str] = ()


def merged(activities: Sequence[Activity]) -> Activity:
    """Several sources of one server. Each figure comes from the first that has it."""
    first = {
        name: next(filter(None, values), values[0])
        for name in (one.name for one in fields(Activity))
        if (values := [getattr(one, name) for one in activities])
    }
    counted = (one.acceptance for one in activities if one.acceptance)
    return replace(
        Activity(**first),
        options={
            key: value for one in activities[::-1] for key, value in one.options.items() if value is not None
        },
        acceptance=max(counted, key=lambda one: (bool(one.per_position), one.rounds or 0), default=None),
        warnings=[warning for one in activities for warning in one.warnings],
    )
