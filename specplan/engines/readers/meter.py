"""Running totals of what a server did, in bounded memory. Each engine's log fills them in its own way."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specplan.core.activity import Activity, Fallback, Flow, Hits, Running, Shape, TimeKind, Timing
from specplan.core.traffic import Lengths

CLEAR_FALL = 0.15
"""A smaller fall in the share of cache hits may well be the traffic's own."""
_MOST_PERIODS = 64
_MOST_WORKERS = 1024
_ENOUGH_INTERVALS = 3
"""One or two may each have had a pause between two bursts of requests."""
_ENOUGH_REQUESTS = 20
"""Over fewer, one conversation's first turn moves the share of hits as much as a fault would."""


@dataclass(slots=True)
class Mean:
    total: float = 0
    squares: float = 0
    weight: float = 0
    count: int = 0

    def add(self, value: float, weight: float = 1) -> None:
        self.total += value * weight
        self.squares += value * value * weight
        self.weight += weight
        self.count += 1

    @property
    def value(self) -> float | None:
        return self.total / self.weight if self.weight else None

    @property
    def lengths(self) -> Lengths:
        mean = self.total / self.weight
        return Lengths(mean=mean, variation=max(self.squares / self.weight / mean**2 - 1, 0) ** 0.5)


class _HitHistory:
    """Cached and whole prompt tokens in successive periods, which are joined in pairs as they multiply."""

    def __init__(self) -> None:
        self._periods: list[list[float]] = []
        self._count, self._each = 0, 1

    def add(self, cached: float, tokens: float) -> None:
        if self._count % self._each == 0:
            if len(self._periods) == _MOST_PERIODS:
                pairs = zip(self._periods[::2], self._periods[1::2], strict=True)
                self._periods, self._each = [[a[0] + b[0], a[1] + b[1]] for a, b in pairs], 2 * self._each
            self._periods.append([0, 0])
        self._periods[-1][0] += cached
        self._periods[-1][1] += tokens
        self._count += 1

    def hits(self, source: str, least: int) -> Hits | None:
        """The whole's share, or the last third's if it fell. A third must have `least` counts."""
        third = len(self._periods) // 3
        whole = _share(self._periods)
        if third and self._count >= 3 * least:
            early, late = _share(self._periods[:third]), _share(self._periods[-third:])
            if early is not None and late is not None and late < early - CLEAR_FALL:
                return Hits(source, late, early)
        return None if whole is None else Hits(source, whole)


def _share(periods: Sequence[Sequence[float]]) -> float | None:
    tokens = sum(period[1] for period in periods)
    return min(sum(period[0] for period in periods) / tokens, 1) if tokens else None


@dataclass(slots=True)
class Meter:
    """One start of one server. Means are weighted by the tokens generated, as users feel them."""

    options: dict[str, Any] = field(default_factory=dict)
    """By the names of the engine's flags, with _ for -."""
    all_options: bool = False
    speculates: bool = False
    version: str | None = None
    gpu: str | None = None
    backend: str | None = None
    kv_tokens: int | None = None
    fallbacks: dict[str, Fallback] = field(default_factory=dict)
    workers: set[str] = field(default_factory=set)
    running: Mean = field(default_factory=Mean)
    waiting: Mean = field(default_factory=Mean)
    kv_usage: Mean = field(default_factory=Mean)
    kv_tokens_each: Mean = field(default_factory=Mean)
    preemptions: float = 0
    prompt_tokens: float = 0
    """With the cached ones."""
    output_tokens: float = 0
    requests: float = 0
    duration_s: float = 0
    prompts: Mean = field(default_factory=Mean)
    outputs: Mean = field(default_factory=Mean)
    """Both for a log that gives each request's lengths."""
    first_token_s: Mean = field(default_factory=Mean)
    hit_history: _HitHistory = field(default_factory=_HitHistory)
    hits_are_smoothed: bool = False
    """Each count of hits is already over many requests."""
    times: defaultdict[TimeKind, tuple[Mean, Mean]] = field(
        default_factory=lambda: defaultdict(lambda: (Mean(), Mean()))
    )

    def add_load(self, worker: str, tokens: float, running: float, waiting: float = 0) -> None:
        if len(self.workers) < _MOST_WORKERS:
            self.workers.add(worker)
        self.running.add(running, tokens)
        self.waiting.add(waiting, tokens)

    def add_time(self, kind: TimeKind, time_s: float, tokens: float, running: float) -> None:
        times, loads = self.times[kind]
        times.add(time_s, tokens)
        loads.add(running, tokens)

    @property
    def has_served(self) -> bool:
        return bool(self.running.weight or self.output_tokens or self.prompt_tokens)

    def activity(self, source: str) -> Activity:
        running = None
        if requests := self.running.value:
            held = self.kv_usage.value, self.kv_tokens_each.value
            running = Running(source, requests, self.waiting.value or 0, len(self.workers), *held)
        flowed = self.prompt_tokens and self.output_tokens
        return Activity(
            source=source,
            version=self.version,
            gpu=self.gpu,
            options=self.options,
            all_options=self.all_options,
            backend=self.backend,
            kv_tokens=self.kv_tokens,
            running=running,
            preemptions=self.preemptions,
            shape=self._shape(source),
            flow=Flow(source, self.prompt_tokens, self.output_tokens, self.duration_s or None)
            if flowed
            else None,
            hits=self.hit_history.hits(source, 1 if self.hits_are_smoothed else _ENOUGH_REQUESTS),
            timing=self._timing(source),
            time_to_first_token_s=self.first_token_s.value,
            fallbacks=list(self.fallbacks.values()),
        )

    def _shape(self, source: str) -> Shape | None:
        """Totals give the lengths only once the requests that were running have been replaced twice."""
        if self.prompts.total and self.outputs.total:
            return Shape(source, round(self.outputs.weight), self.prompts.lengths, self.outputs.lengths)
        count, at_once = self.requests, (self.running.value or 1) * len(self.workers)
        if not max(2 * at_once, 1) <= count <= min(self.prompt_tokens, self.output_tokens):
            return None
        prompt, output = Lengths(mean=self.prompt_tokens / count), Lengths(mean=self.output_tokens / count)
        return Shape(source, round(count), prompt, output)

    def _timing(self, source: str) -> Timing | None:
        if not self.times:
            return None
        kind = max(self.times, key=lambda kind: self.times[kind][0].weight)
        time_s, running = (mean.value for mean in self.times[kind])
        enough = kind != "token with prefill" or self.times[kind][0].count >= _ENOUGH_INTERVALS
        return Timing(source, time_s, kind, running) if time_s and enough else None


class Watcher(ABC):
    """Follows one engine's log, a line at a time. A line may have any prefix, such as a time stamp."""

    keywords: Sequence[str]
    """It is given only the lines that contain one of these."""

    def __init__(self) -> None:
        self.meter = Meter()
        self.lines = 0
        """Those that it knew."""
        self.replies = 0
        """The requests that the log's web server has answered so far."""
        self._before: Meter | None = None
        """The last earlier start that served requests."""

    @abstractmethod
    def read(self, line: str) -> bool:
        """Whether the line is surely this engine's."""

    def start(self) -> None:
        """Call at the first line of a start."""
        if self.meter.has_served:
            self._before = self.meter
        self.meter = Meter()

    def activity(self, source: str) -> Activity:
        now = self.meter.activity(source)
        if self._before is None:
            return now
        then = self._before.activity(source)
        if not self.meter.has_served:
            note = f"The last start in {source} has served nothing, so the load is that of the one before."
            load = then.running and then.running._replace(kv_usage=None, waiting=0)
            return replace(
                now, running=load, shape=then.shape, flow=then.flow, hits=then.hits, warnings=[note]
            )
        if now.hits and then.hits and now.hits.share < then.hits.share - CLEAR_FALL:
            turned_on = self.meter.speculates and not self._before.speculates
            return replace(now, hits=Hits(source, now.hits.share, then.hits.share, turned_on))
        return now
