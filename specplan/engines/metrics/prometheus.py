"""Prometheus text. vLLM and llama.cpp count the same things by the same names; SGLang has gauges."""

import re
from collections import defaultdict

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.settings import MAX_DRAFT_LENGTH
from specplan.engines.metrics.averages import Averages
from specplan.engines.metrics.tally import Tally

_TITLES = {"vllm": "vLLM", "llamacpp": "llama.cpp", "sglang": "SGLang"}
_STRING = r'"(?:[^"\\]|\\.)*+"'
# Collectors turn the colon into an underscore, and Ray adds a prefix.
_SAMPLE = re.compile(
    rf'\b(?:ray_)?(vllm|llamacpp|sglang)[:_](\w++)\s*+(?:\{{((?:{_STRING}|[^"{{}}])*+)\}})?\s*+'
    r"([-+]?(?:\d[\d.]*+(?:[eE][-+]?\d+)?|Inf|NaN))(?:\s+\d+)?\s*$"
)
_LABEL = re.compile(rf"(\w++)\s*=\s*({_STRING})")
_TOKENS = ("generation_tokens", "tokens_predicted")
_REQUESTS = "request_success"

Labels = frozenset[tuple[str, str]]


class Scrape:
    """The samples that bear on acceptance. Where a file holds several scrapes, the last stands."""

    def __init__(self) -> None:
        self.engine = ""
        self._series: defaultdict[str, dict[Labels, float]] = defaultdict(dict)

    def read(self, line: str) -> bool:
        """Take the line if it is a sample."""
        match = None if line.lstrip().startswith("#") else _SAMPLE.search(line)
        if not match:
            return False
        self.engine = _TITLES[match[1]]
        name = match[2].removesuffix("_total")
        if name.startswith("spec_") or name in (*_TOKENS, _REQUESTS):
            labels = frozenset((key, value[1:-1]) for key, value in _LABEL.findall(match[3] or ""))
            self._series[name.removeprefix("spec_decode_")][labels] = _number(match[4])
        return True

    def since(self, earlier: "Scrape") -> "Scrape":
        """What the counters gained after an earlier scrape."""
        window = Scrape()
        window.engine = self.engine
        for name, series in self._series.items():
            before = earlier._series.get(name, {})
            window._series[name] = {labels: value - before.get(labels, 0) for labels, value in series.items()}
        return window

    @property
    def has_counters(self) -> bool:
        return bool(self._series["num_draft_tokens"] and self._series["num_accepted_tokens"])

    def tally(self) -> Tally:
        """Summed over engines. Under a schedule, a position is held against the rounds that verified it."""
        rounds, accepted = self._sum("num_drafts"), self._sum("num_accepted_tokens")
        accepted_at = self._by_position("num_accepted_tokens_per_pos") if rounds else []
        verified_at = self._by_position("num_verified_tokens_per_pos")
        tokens = sum(self._sum(name) for name in _TOKENS)
        return Tally(
            drafted=self._sum("num_draft_tokens"),
            accepted=accepted,
            rounds=rounds,
            steps=max(tokens - accepted - self._sum(_REQUESTS), 0),  # a request's first token is prefill's
            accepted_at=accepted_at,
            offered_at=verified_at if accepted_at and any(verified_at) else [rounds] * len(accepted_at),
        )

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        source = f"{self.engine} metrics in {place}"
        if self.has_counters:
            return self.tally().acceptance(source, draft_length, self._pooled("num_draft_tokens"))
        if self._series["spec_accept_length"]:
            recent = "SGLang's gauges show only its latest logging interval. Its log covers a longer time."
            warnings = [recent, *self._pooled("spec_accept_length")]
            return self._averages().acceptance(source, draft_length, warnings)
        if (
            self._series["num_draft_tokens"]
            or self._series["num_drafts"]
            or self._series["num_accepted_tokens"]
        ):
            raise SpecplanError(
                f"{source} lack some of the spec_decode counters. Save the whole of /metrics."
            )
        return None

    def _averages(self) -> Averages:
        averages = Averages(
            num_steps=self._setting("spec_num_steps"), num_draft_tokens=self._setting("spec_num_draft_tokens")
        )
        for labels, length in self._series["spec_accept_length"].items():
            averages.add(length, self._series["spec_accept_rate"].get(labels, 0))
        return averages

    def _setting(self, name: str) -> int:
        return int(max((n for n in self._series[name].values() if 0 <= n <= MAX_DRAFT_LENGTH), default=0))

    def _sum(self, name: str) -> float:
        return sum(self._series[name].values())

    def _by_position(self, name: str) -> list[float]:
        """From position 0 up to the first that is missing."""
        counts: defaultdict[str, float] = defaultdict(float)
        for labels, value in self._series[name].items():
            counts[dict(labels).get("position", "")] += value
        ordered: list[float] = []
        while str(len(ordered)) in counts:
            ordered.append(counts[str(len(ordered))])
        return ordered

    def _pooled(self, name: str) -> list[str]:
        models = sorted({dict(labels).get("model_name", "") for labels, n in self._series[name].items() if n})
        if len(models) < 2:
            return []
        return [f"The metrics of {', '.join(models)} were pooled. Keep one model's lines to tell them apart."]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")
