"""Acceptance from llama.cpp: its log, its metrics, the `timings` in its responses, and its benchmarks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.settings import MAX_DRAFT_LENGTH
from specplan.engines.llama_cpp import activity
from specplan.engines.readers.documents import Documents, JsonObject, count_at
from specplan.engines.readers.formats import Formats
from specplan.engines.readers.logs import (
    NUMBER,
    NUMBER_LIST,
    logged_rounds,
    number_after,
    numbers_after,
    setting_in,
)
from specplan.engines.readers.prometheus import Scrape, read_counters
from specplan.engines.readers.runs import Runs
from specplan.engines.readers.tally import Tally

_RUNNING_TOTALS = ("predicted_n", "draft_n", "draft_n_accepted")
_REQUEST_POSITIONS = r"(?:acc per pos|rate per position) = \("
_STARTS = r"llama-server(?:\.exe)?\s+-|--spec-type|main: loading model|loading model '"
_TOTALS = r"statistics\s+([\w-]+): #calls(?:\(b,g,a\) =\s*\d+\s| =)\s*(\d{1,18})"
_DRAFT_LIMIT = r"(?:--(?:spec-draft-n-max|draft-max|draft-n|draft)[ =]|(?:- |spec(?!.*n_match).*\b)n_max ?=)"
_P_MIN = r"(?:--(?:spec-)?draft-p-min[ =]|(?:spec|- n_max).*\bp_min ?=)"


class _ServerRun:
    """The settings and counts of one start of a server.

    It logs a few lines for each request, then each drafter's running totals. Older builds give the rounds
    only in the totals. With several drafters, only the totals tell them apart.
    """

    def __init__(self, port: str) -> None:
        self.model = port and f"port {port}"
        self._limit, self._p_min, self._drafter = 0, 0.0, ""
        self._started_types: list[str] = []
        self._requests: list[Tally] = []
        self._totals: dict[str, Tally] = {}

    @property
    def has_served(self) -> bool:
        return bool(self._requests or self._totals)

    def read(self, line: str) -> None:
        if match := re.search(rf"\(\s*({NUMBER}) accepted /\s*({NUMBER}) generated\)", line):
            self._read_drafts(float(match[2]), float(match[1]), line)
        elif match := re.search(rf"(?<!prompt )eval time =[^/]*/\s*({NUMBER}) (?:tokens|runs)", line):
            self._requests.append(Tally(steps=max(float(match[1]) - 1, 0)))  # prefill gives the first token
        elif match := re.search(_TOTALS, line):
            self._read_totals(match[1], float(match[2]), line)
            return
        else:
            self._read_settings(line)
        if self._requests and (rates := numbers_after(_REQUEST_POSITIONS, line, NUMBER_LIST)):
            self._requests[-1] = _with_positions(self._requests[-1], rates)

    def _read_settings(self, line: str) -> None:
        self._limit = int(number_after(_DRAFT_LIMIT, line)) or self._limit
        self._p_min = next(iter(numbers_after(_P_MIN, line)), self._p_min)
        types = ",".join(re.findall(r"--spec-type[ =]['\"]?([\w,-]+)", line))
        names = types, setting_in(line, "-md|--model-draft|--spec-draft-model")
        self._drafter = " ".join(filter(None, names)) or self._drafter
        self._started_types += re.findall(r"speculative implementation '([\w-]+)'", line)
        if match := re.search(r"loading model '(?:[^']*[/\\])?([^']+)'", line):
            self.model = match[1]

    def _read_drafts(self, drafted: float, accepted: float, line: str) -> None:
        timed = self._requests.pop() if self._requests and not self._requests[-1].drafted else Tally()
        length = number_after("mean (?:acceptance )?len(?:gth)? =", line)
        rounds = logged_rounds(drafted, accepted, length, 0)
        if length and not rounds:  # nothing was accepted: assume drafts as long as the last request's
            last = next(
                (one for one in reversed(self._requests) if one.rounds), Tally(self._limit or 1, 0, 1)
            )
            rounds = drafted * last.rounds / last.drafted
        steps = max(timed.steps - accepted, rounds) if timed.steps else 0
        if drafted:
            self._requests.append(Tally(drafted, accepted, rounds, steps))

    def _read_totals(self, name: str, steps: float, line: str) -> None:
        counts = [numbers_after(f"#{key} =", line) for key in ("gen tokens", "acc tokens", "gen drafts")]
        if all(counts):
            totals = Tally(counts[0][0], counts[1][0], counts[2][0], steps)
            self._totals[name] = _with_positions(totals, numbers_after(r"rate/pos = \(", line, NUMBER_LIST))

    def by_drafter(self) -> Iterator[tuple[str, Tally]]:
        """The counts, each with its drafter's name. A name with a comma stands for several together."""
        totals = {name: tally for name, tally in self._totals.items() if tally.drafted}
        requests, total = sum(self._requests, Tally()), sum(totals.values(), Tally())
        # Totals that are below the requests' sum are from a restart that the log does not show.
        complete = total.drafted >= requests.drafted
        name = self._drafter or next(iter(totals), ",".join(dict.fromkeys(self._started_types)))
        by_drafter = {name: self._requests} if requests.drafted else {}
        if len(totals) > 1 or (totals and complete and not (requests.offered_at and requests.steps)):
            by_drafter = {name: [totals[name]] for name in sorted(totals, key=lambda key: totals[key].rounds)}
            if len(totals) == 1 and requests.offered_at and not total.offered_at:
                by_drafter = {next(iter(totals)): [replace(requests, steps=total.steps)]}
        for name, tallies in by_drafter.items():
            # A lookup has a length of its own, and no probabilities to gate on.
            limit, p_min = (0, 0.0) if name.startswith("ngram") else (self._limit, self._p_min)
            for tally in tallies:
                yield name, replace(tally, limit=limit, may_gate=True, p_min=p_min)


class LlamaCppLog:
    """The server's log. A router mixes the lines of its servers, and puts each one's port before them."""

    keywords: Sequence[str] = (
        *("ccepted", "acc per", "raft", "spec", "n_max"),
        *("statistics", "eval time", "llama-server", "loading model"),
    )

    def __init__(self) -> None:
        self._servers: list[_ServerRun] = []
        self._by_port: dict[str, _ServerRun] = {}

    def read(self, line: str) -> None:
        port = match[1] if (match := re.search(r"(?:^|\s)\[(\d{4,5})\] ", line)) else ""
        server = self._by_port.get(port)
        if server is None or (server.has_served and re.search(_STARTS, line)):
            server = self._by_port[port] = _ServerRun(port)
            self._servers.append(server)
        server.read(line)

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        runs = Runs()
        counts = [(server.model, *one) for server in self._servers for one in server.by_drafter()]
        several_models = len({model for model, _, _ in counts} - {""}) > 1
        for model, name, tally in counts:
            runs.drafter = f"{name or 'the drafter'} for {model}" if several_models and model else name
            runs.add(tally)
            if "," in (types := name.partition(" ")[0]):
                runs.warnings = [
                    f"The log counts the drafts of {types.replace(',', ' and ')} together. Run one alone, or "
                    "include the log's statistics lines, which count each apart."
                ]
        return runs.acceptance(f"llama.cpp log in {place}", draft_length)


def _with_positions(tally: Tally, rates: list[float]) -> Tally:
    counts = Tally.of_rates(rates, tally.rounds, 0, 0)
    return replace(tally, accepted_at=counts.accepted_at, offered_at=counts.offered_at)


class LlamaCppSummary:
    """What `llama-speculative` and `llama-lookup` print when they end, and mtp-bench.py's rows."""

    keywords: Sequence[str] = ("n_draft", "n_predict", "n_accept", "draft=")

    def __init__(self) -> None:
        self._runs = Runs()
        self._rows: dict[str, float] = {}

    def read(self, line: str) -> None:
        if row := re.search(rf"\bpred=\s*({NUMBER}) +draft=\s*({NUMBER}) +acc=\s*({NUMBER})", line):
            tokens, drafted, accepted = map(float, row.groups())
            self._runs.add(Tally(drafted, accepted, steps=max(tokens - accepted - 1, 0), may_gate=True))
        if not (match := re.search(rf"\bn_(draft|predict|drafted|accept)\s*=\s*({NUMBER})\s*$", line)):
            return
        rows = self._rows
        rows[match[1]] = float(match[2])
        if match[1] == "accept" and "drafted" in rows:
            steps, limit = max(rows.get("predict", 0) - rows["accept"], 0), int(rows.get("draft", 0))
            self._runs.add(Tally(rows["drafted"], rows["accept"], steps=steps, limit=limit, may_gate=True))
            rows.clear()

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        return self._runs.acceptance(f"llama.cpp summary in {place}", draft_length)


class SpeedBenchTable:
    """The table that speed_bench.py prints, whose last column is accepted / drafted."""

    keywords: Sequence[str] = ("accept_rate", "overall")

    def __init__(self) -> None:
        self._has_header = False
        self._rates: list[float] = []

    def read(self, line: str) -> None:
        if re.search(r"category\b.*\baccept_rate[\s|]*$", line):
            self._has_header = True
        elif self._has_header and (row := re.search(r"overall\b.*\s([01]\.\d+)[\s|]*$", line)):
            self._rates.append(float(row[1]))

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        if not self._rates:
            return None
        warnings = ["The table does not show steps without a draft. The JSON that --output saves does."]
        if len(set(self._rates)) > 1:
            warnings.append(f"Of the {len(self._rates)} tables, only the last is used.")
        figures = {
            "source": f"speed_bench.py's table in {place}",
            "accepted_per_drafted": self._rates[-1],
            "draft_length": draft_length,
            "drafting_share_known": False,
            "warnings": warnings,
        }
        return MeasuredAcceptance.parse(figures, place)


def _is_unfinished_chunk(values: Mapping[str, Any]) -> bool:
    choices = values.get("choices")
    first = choices[0] if isinstance(choices, list) and choices else None
    streamed = isinstance(first, dict) and "delta" in first and not first.get("finish_reason")
    return streamed or values.get("stop") is False


def _read_object(item: JsonObject, pool: Documents) -> bool:
    """A response's `timings`, or a row of speed_bench.py's results."""
    values = item.values
    if "timings" in values and _is_unfinished_chunk(values):
        return True  # with timings_per_token, every chunk repeats the reply's running totals
    if "draft_n" in values and "draft_n_accepted" not in values:
        # speed_bench.py's summary repeats its results by category and overall, without their steps.
        if values.get("category") == "overall":
            summary = Tally(item.number("draft_n"), item.number("accepted"))
            pool.runs["speed_bench.py summary"].add(summary)
        return True
    if "draft_n" not in values and "predicted_n" not in values:
        return False
    accepted = item.number("draft_n_accepted")
    tokens = item.number("predicted_n") or item.number("completion_tokens")
    steps = max(tokens - accepted - (item.number("turns") or 1), 0)  # prefill gives each reply's first token
    tally = Tally(item.number("draft_n"), accepted, item.number("draft_rounds"), steps, may_gate=True)
    pool.runs["llama.cpp timings"].add(tally)
    return True


def _read_metrics(scrape: Scrape, source: str, draft_length: int | None) -> MeasuredAcceptance | None:
    if scrape.has_counters:
        return replace(scrape.tally(), may_gate=True).acceptance(source, draft_length)
    return read_counters(scrape, source, draft_length)


def _read_stream(chunks: list[dict[str, Any]]) -> list[Tally]:
    """llama.cpp's running totals give each step's draft and how much was accepted, even in older builds.

    A step yields one token more than it accepts, and the totals reflect that only in its last chunk.
    """
    states = [(0, 0, 0)]
    for chunk in chunks:
        tokens, drafted, accepted = (count_at(chunk, "timings", key) for key in _RUNNING_TOTALS)
        if tokens - accepted > states[-1][0]:
            states.append((tokens - accepted, drafted, accepted))
    tallies = []
    for before, after in pairwise(states[1:]):
        steps, drafted, accepted = (new - old for new, old in zip(after, before, strict=True))
        if steps == 1 and 0 <= accepted <= drafted <= MAX_DRAFT_LENGTH:  # half a character sends no chunk
            step = Tally.of_histogram([0] * accepted + [1], drafted) if drafted else Tally()
            tallies.append(replace(step, steps=1))
    return tallies


FORMATS = Formats(
    keywords=("raft", "predict", "llamacpp", "spec-synth"),
    logs=(LlamaCppLog, LlamaCppSummary, SpeedBenchTable),
    read_object=_read_object,
    read_metrics=_read_metrics,
    read_stream=_read_stream,
    watcher=activity.LlamaCppWatcher,
    ask_server=activity.ask_server,
    metrics_switch="--metrics",
    forced=r"--spec-synth-",
    no_metrics_hint=" Older builds have none: give the server's log.",
)
