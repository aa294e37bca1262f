"""Prometheus text, as an engine serves it at /metrics, and the acceptance in it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.readers.tally import Tally
from specplan.engines.table import all_engines

_ENGINES = {prefix: name for name, engine in all_engines().items() if (prefix := engine.api.metrics_prefix)}
_PREFIXES = "|".join(_ENGINES)
_STRING = r'"(?:[^"\\]|\\.)*+"'
# Some collectors turn the colon after the prefix into an underscore, and Ray adds a prefix.
# A query's result, pasted as a table, has a separator before the value.
_SAMPLE = re.compile(
    rf'\b(?:ray_)?({_PREFIXES})[:_](\w++)\s*+(?:\{{((?:{_STRING}|[^"{{}}])*+)\}})?[\s|,`]*+(?:=>\s*)?'
    r"([-+]?(?:\d[\d.]*+(?:[eE][-+]?\d+)?|Inf|NaN))(?:\s+(?:\d+|@\[?[\d.]+\]?))?[\s|`]*$"
)
_LABEL = re.compile(rf"(\w++)\s*=\s*({_STRING})")
_TOKENS = ("generation_tokens", "tokens_predicted")
_REQUESTS = "request_success"

Labels = frozenset[tuple[str, str]]


class Scrape:
    """An engine's samples, by name without the prefix. If a file holds several scrapes, the last is used."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.engines: set[EngineName] = set()
        self.series: defaultdict[str, dict[Labels, float]] = defaultdict(dict)
        for line in lines:
            self.read(line)

    def read(self, line: str) -> bool:
        """Read the line if it is an engine's sample, and return whether it was."""
        candidate = any(prefix in line for prefix in _ENGINES) and not line.lstrip().startswith("#")
        match = _SAMPLE.search(line) if candidate else None
        if not match:
            return False
        self.engines.add(_ENGINES[match[1]])
        name = match[2].removesuffix("_total")
        labels = frozenset((key, value[1:-1]) for key, value in _LABEL.findall(match[3] or ""))
        self.series[name.removeprefix("spec_decode_")][labels] = _number(match[4])
        return True

    def since(self, earlier: "Scrape") -> "Scrape":
        """What the counters gained after an earlier scrape."""
        window = Scrape()
        window.engines = self.engines
        for name, series in self.series.items():
            before = earlier.series.get(name, {})
            window.series[name] = {labels: value - before.get(labels, 0) for labels, value in series.items()}
        return window

    @property
    def has_counters(self) -> bool:
        """Whether `tally` applies. It does not to vLLM's V0 engine, the one that counts emitted tokens."""
        totals = self.series["num_draft_tokens"] and self.series["num_accepted_tokens"]
        positions = self.series["drafted_tokens"]
        return bool(totals or positions) and not self.series["num_emitted_tokens"]

    @property
    def kv_tokens(self) -> int | None:
        """The tokens that one engine process can cache: vLLM has labels, and the others gauges."""
        sizes = list(self.series["max_total_num_tokens"].values())
        if per_block := max(self.series["kv_cache_tokens_per_block"].values(), default=0):
            sizes += [blocks * per_block for blocks in self.series["kv_cache_max_blocks"].values()]
        for labels in map(dict, self.series["cache_config_info"]):
            blocks = _number(labels.get("num_gpu_blocks", "")) * _number(labels.get("block_size", ""))
            tokens = _number(labels.get("kv_cache_size_tokens", ""))
            sizes.append(tokens if tokens > 0 else blocks)
        return min((int(size) for size in sizes if 1 <= size < math.inf), default=None)

    def tally(self) -> Tally:
        """The `spec_decode` counters, summed over the server's engine processes.

        Under a schedule not every round drafts every position, so a position's acceptances are compared
        with the rounds that verified it.
        """
        if verified_at := self._by_position("drafted_tokens"):  # TensorRT-LLM counts everything by position
            accepted_at = self._by_position("accepted_tokens")
            accepted_at += [0] * (len(verified_at) - len(accepted_at))
            rounds, drafted, accepted = verified_at[0], sum(verified_at), sum(accepted_at)
        else:
            rounds, accepted = self.total("num_drafts"), self.total("num_accepted_tokens")
            drafted = self.total("num_draft_tokens")
            accepted_at = self._by_position("num_accepted_tokens_per_pos") if rounds else []
            verified_at = self._by_position("num_verified_tokens_per_pos")
        tokens = sum(self.total(name) for name in _TOKENS)
        return Tally(
            drafted=drafted,
            accepted=accepted,
            rounds=rounds,
            steps=max(tokens - accepted - self.total(_REQUESTS), 0),  # prefill gives each first token
            accepted_at=accepted_at,
            offered_at=verified_at if accepted_at and any(verified_at) else [rounds] * len(accepted_at),
        )

    def of_busiest_model(self) -> tuple["Scrape", list[str]]:
        """The samples of one model, and a warning if there were other models."""
        for name in ("num_draft_tokens", "drafted_tokens", "spec_accept_length", *_TOKENS):
            work: defaultdict[str, float] = defaultdict(float)
            for labels, value in self.series[name].items():
                work[_model(labels)] += value
            if work:
                break
        if len(work) < 2:
            return self, []
        busiest = max(work, key=work.__getitem__)
        one = Scrape()
        one.engines = self.engines
        for name, series in self.series.items():
            one.series[name] = {key: value for key, value in series.items() if _model(key) in (busiest, "")}
        return one, [
            f"The metrics of {', '.join(sorted(work))} cannot be pooled, so only those of {busiest} are "
            "used. For another model, keep only its lines."
        ]

    @property
    def model(self) -> str | None:
        """The name under which the model is served, which may be an alias."""
        return next(
            (name for series in self.series.values() for key in series if (name := _model(key))), None
        )

    def labels(self, name: str) -> dict[str, str]:
        """Those of a gauge that only carries settings."""
        return dict(next(iter(self.series[name]), ()))

    def total(self, name: str) -> float:
        return sum(self.series[name].values())

    def _by_position(self, name: str) -> list[float]:
        """The counts from position 0 up to the first position that is missing."""
        counts: defaultdict[str, float] = defaultdict(float)
        for labels, value in self.series[name].items():
            named = dict(labels)
            counts[named.get("position") or named.get("token_position", "")] += value
        ordered: list[float] = []
        while str(len(ordered)) in counts:
            ordered.append(counts[str(len(ordered))])
        return ordered


def query_samples(value: Any) -> Iterator[str]:
    """The samples in a JSON reply of Prometheus's query API, as lines of its text format."""
    if isinstance(value, dict) and isinstance(metric := value.get("metric"), dict):
        labels = ",".join(f"{key}={json.dumps(text)}" for key, text in metric.items() if key != "__name__")
        if isinstance(sample := value.get("value"), list) and sample:
            yield f"{metric.get('__name__')}{{{labels}}} {sample[-1]}"
    elif isinstance(value, dict):
        yield from query_samples(value.get("data") or value.get("result"))
    elif isinstance(value, list):
        for child in value:
            yield from query_samples(child)


def read_counters(scrape: Scrape, source: str, draft_length: int | None) -> MeasuredAcceptance | None:
    """Acceptance from the `spec_decode` counters, which vLLM, llama.cpp and TensorRT-LLM have."""
    if scrape.has_counters:
        return scrape.tally().acceptance(source, draft_length)
    if any(scrape.series[name] for name in ("num_draft_tokens", "num_drafts", "num_accepted_tokens")):
        raise SpecplanError(f"{source} lack some of the spec_decode counters. Save the whole of /metrics.")
    return None


def _model(labels: Labels) -> str:
    return dict(labels).get("model_name", "")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")
