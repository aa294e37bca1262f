"""Acceptance from vLLM: its log, metrics and responses, its benchmarks, and aiperf's records of it."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.engines.readers.documents import Documents, JsonObject
from specplan.engines.readers.formats import Formats
from specplan.engines.readers.logs import (
    LONGEST_INTERVAL_S,
    NUMBER,
    NUMBER_LIST,
    USUAL_INTERVAL_S,
    clock_s,
    logged_rounds,
    number_after,
    numbers_after,
    setting_in,
)
from specplan.engines.readers.prometheus import Scrape, read_counters
from specplan.engines.readers.runs import Runs
from specplan.engines.readers.tally import Tally
from specplan.engines.vllm import activity

_POSITIONS = "Per-position acceptance rate:"
_ROUNDING = 0.02  # of an accept length that is summed from printed rates
_AIPERF_HISTOGRAM = "pooled_spec_decode_acceptance_histogram"
_SUMMARY_COUNTS = {
    "Successful requests": "requests",
    "Total generated tokens": "tokens",
    "total_num_output_tokens": "tokens",
    "Drafts": "rounds",
    "num_drafts": "rounds",
    "Draft tokens": "drafted",
    "num_draft_tokens": "drafted",
    "Accepted tokens": "accepted",
    "num_accepted_tokens": "accepted",
}
_SUMMARY_ROW = "|".join(_SUMMARY_COUNTS)


class _Throughput:
    """The decode steps behind the log's lines of throughput, which count steps without a draft too."""

    def __init__(self) -> None:
        self._rate_sum = self._accepted = self._rounds = 0.0
        self._unmatched_lines = 0
        self._last_s: dict[float, int] = {}
        self._gap_s = self._drafts_interval_s = math.inf

    def read(self, line: str, tokens_per_s: float) -> None:
        self._rate_sum += tokens_per_s
        self._unmatched_lines += 1
        if (now_s := clock_s(line)) is not None:
            engine = number_after("Engine", line)
            if (gap_s := now_s - self._last_s.get(engine, now_s)) > 0:
                self._gap_s = min(self._gap_s, gap_s)
            self._last_s[engine] = now_s

    def add_drafts(self, tally: Tally, accepted_per_s: float) -> None:
        """An interval counts only if the log has its line of throughput too."""
        if self._unmatched_lines:
            self._unmatched_lines -= 1
            self._rounds += tally.rounds
            self._accepted += tally.accepted
            if accepted_per_s >= 1:  # a lower rate is printed with too few digits
                self._drafts_interval_s = min(self._drafts_interval_s, tally.accepted / accepted_per_s)

    @property
    def drafting_share(self) -> float | None:
        """A step gives one token more than it accepts.

        Nothing is logged while the server is idle or has no drafts, so the shortest interval is the true one.
        """
        intervals = (self._drafts_interval_s, self._gap_s, USUAL_INTERVAL_S)
        interval_s = next(one for one in intervals if one <= LONGEST_INTERVAL_S)
        steps = self._rate_sum * interval_s - self._accepted
        return min(self._rounds / steps, 1) if self._rounds and steps > 0 else None


class VllmLog:
    """The server's log. Each line covers one interval of one engine process, so the lines add up."""

    keywords: Sequence[str] = ("Avg gen", "Mean accept", "Drafted:", "speculative")

    def __init__(self) -> None:
        self._runs = Runs()
        self._throughputs = {"": _Throughput()}

    def read(self, line: str) -> None:
        throughput = self._throughputs[self._runs.drafter]
        if rate := numbers_after("Avg generation throughput:", line):
            throughput.read(line, rate[0])
        elif length := numbers_after("Mean acceptance length:", line):
            self._read_interval(line, length[0], throughput)
        elif drafted := number_after("Drafted:", line):  # the V1 engine's first releases log only counts
            self._runs.add(Tally(drafted, number_after("Accepted:", line)))
        elif match := re.search(r"speculative[_-]config(.*?)(?:[})]|\w+_config|$)", line):
            names = [setting_in(match[1], key) for key in ("method", "model")]
            if match[1].startswith("=None"):
                self._runs.drafter = ""
            elif any(names):
                self._runs.drafter = " ".join(filter(None, names))
            self._throughputs.setdefault(self._runs.drafter, _Throughput())

    def _read_interval(self, line: str, length: float, throughput: _Throughput) -> None:
        accepted, drafted = numbers_after("Accepted:", line), number_after("Drafted:", line)
        rates = numbers_after(_POSITIONS, line, NUMBER_LIST)
        if 0 < length < 1 or (rates and abs(sum(rates) - length) < _ROUNDING):
            length += 1  # until May 2025 the mean left out the bonus token
        whole = not rates or sum(rates) >= length - 1 - _ROUNDING  # else the line was cut off
        if accepted and drafted and whole:
            rounds = logged_rounds(drafted, accepted[0], length, len(rates))
            tally = Tally.of_rates(rates, rounds, drafted, accepted[0])
            self._runs.add(tally)
            throughput.add_drafts(tally, number_after("Accepted throughput:", line))
        elif not (rates and whole):  # a line with rates and no counts is left to `VllmRates`
            averages = self._runs.averages()
            averages.of_drafts_only = True
            averages.add(length)

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        if not (found := self._runs.acceptance(f"vLLM log in {place}", draft_length)):
            return None
        return self._with_share(found).model_copy(
            update={"others": list(map(self._with_share, found.others))}
        )

    def _with_share(self, found: MeasuredAcceptance) -> MeasuredAcceptance:
        share = self._throughputs[found.drafter or ""].drafting_share
        return found.model_copy(
            update={"drafting_share": share, "drafting_share_known": True} if share else {}
        )


def _position_row(line: str) -> tuple[int, float] | None:
    """A position and its rate, from a row of the benchmark's table or of the offline example's output."""
    if match := re.search(rf"\b(Position|acceptance at token) (\d{{1,4}}):\s*({NUMBER})\s*$", line):
        return int(match[2]), float(match[3]) / (100 if match[1] == "Position" else 1)
    return None


class VllmRates:
    """Rates without their counts, as people paste them from a log or a summary. Each set weighs the same."""

    keywords: Sequence[str] = ("acceptance rate", "Position", "acceptance at")

    def __init__(self) -> None:
        self._lines: list[list[float]] = []
        self._percents: list[float] = []

    def read(self, line: str) -> None:
        if "Drafted:" in line:
            return
        if rates := numbers_after(_POSITIONS, line, NUMBER_LIST):
            self._lines.append(rates)
        elif row := _position_row(line):
            if row[0] == 0:
                self._lines.append([])
            # The first offline example counted the bonus token as a position that is always accepted.
            if self._lines and (row != (0, 1) or "Position" in line):
                self._lines[-1].append(row[1])
        self._percents += numbers_after("Avg Draft acceptance rate:", line)

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        depth = max(map(len, self._lines), default=0)
        rates = [fmean(line[index] for line in self._lines if index < len(line)) for index in range(depth)]
        if not rates and not self._percents:
            return None
        figures = {
            "source": f"vLLM log in {place}",
            "per_position": [min(rates[: index + 1]) for index in range(depth)],
            "accept_length": 1 + sum(rates) if rates else None,
            "accepted_per_drafted": fmean(rates) if rates else fmean(self._percents) / 100,
            "draft_length": depth or draft_length,
            "drafting_share_known": False,
        }
        return MeasuredAcceptance.parse(figures, place)


class VllmV0Log:
    """The log of the V0 engine, whose lines are running totals."""

    keywords: Sequence[str] = ("emitted",)

    def __init__(self) -> None:
        self._runs = Runs()
        self._last = Tally()

    def read(self, line: str) -> None:
        length, drafted, emitted = (
            number_after(f"Number of {name} tokens(?: tokens)?:", line)
            for name in ("speculative", "draft", "emitted")
        )
        if length and drafted and emitted:
            if self._last.drafted and (drafted < self._last.drafted or length != self._last.limit):
                self._runs.add(self._last)  # the server was restarted
            self._last = _v0_tally(drafted, emitted, int(length) or 1)

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        if self._last.drafted:
            self._runs.add(self._last)
        return self._runs.acceptance(f"vLLM V0 log in {place}", draft_length)


def _v0_tally(drafted: float, emitted: float, draft_length: int) -> Tally:
    """V0 counts as accepted even the matches after a rejection, so only the emitted tokens can be used."""
    rounds = drafted / draft_length
    return Tally(drafted, max(emitted - rounds, 0), rounds, limit=draft_length)


def _read_metrics(scrape: Scrape, source: str, draft_length: int | None) -> MeasuredAcceptance | None:
    if not scrape.series["num_emitted_tokens"]:
        return read_counters(scrape, source, draft_length)
    drafted, emitted = scrape.total("num_draft_tokens"), scrape.total("num_emitted_tokens")
    # The efficiency is emitted / (rounds x (D + 1)), and drafted is rounds x D.
    efficiency = max(scrape.series["efficiency"].values(), default=0)
    if efficiency > 0 and 0 < (rounds := emitted / efficiency - drafted) <= 2 * drafted:
        draft_length = round(drafted / rounds) or draft_length
    if not draft_length:
        raise SpecplanError(
            f"{source} are from the V0 engine and do not give the draft length: add --accept-length-at."
        )
    return _v0_tally(drafted, emitted, draft_length).acceptance(source)


class VllmSummary:
    """The table that `vllm bench serve` prints, or the lines that the offline example does."""

    keywords: Sequence[str] = (
        "raft",
        "ccepted",
        "Position",
        "acceptance at",
        "generated tokens:",
        "output_tokens:",
        "ful requests:",
    )

    def __init__(self) -> None:
        self._runs = Runs()
        self._rows: dict[str, float] = {}
        self._rates: list[float] = []

    def read(self, line: str) -> None:
        if row := _position_row(line):
            self._rates.append(row[1])
        elif match := re.search(rf"\b({_SUMMARY_ROW}):\s*({NUMBER})\s*$", line):
            if (count := _SUMMARY_COUNTS[match[1]]) in self._rows or self._rates:
                self._finish()
            self._rows[count] = float(match[2])

    def _finish(self) -> None:
        rows = self._rows
        if all(key in rows for key in ("rounds", "drafted", "accepted")):
            tally = Tally.of_rates(self._rates, rows["rounds"], rows["drafted"], rows["accepted"])
            steps = max(rows.get("tokens", 0) - tally.accepted - rows.get("requests", 0), 0)
            self._runs.add_result(replace(tally, steps=steps))
        self._rows, self._rates = {}, []

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        self._finish()
        return self._runs.acceptance(f"vLLM benchmark summary in {place}", draft_length)


def _read_object(item: JsonObject, pool: Documents) -> bool:
    values = item.values
    if values.get("spec_decode_num_drafts") is not None:
        runs = pool.runs["vllm bench serve result"]
        runs.drafter = str(values.get("model_id") or "")
        runs.add_result(_bench_tally(item))
    elif values.get("acceptance_histogram"):
        drafted = item.number("num_draft_tokens") or item.number("total_draft_tokens")
        pool.runs["responses"].add(
            Tally.of_histogram(item.histogram("acceptance_histogram"), drafted or None)
        )
    elif values.get("total_spec_decode_steps") or values.get(_AIPERF_HISTOGRAM):
        pool.runs["aiperf summary"].add(_aiperf_tally(item))
    else:
        return False
    return True


def _bench_tally(item: JsonObject) -> Tally:
    """The result's acceptance rate follows from its counts, so only the counts are read."""
    accepted = item.number("spec_decode_accepted_tokens")
    tally = Tally.of_rates(
        item.numbers("spec_decode_per_position_acceptance_rates"),
        item.number("spec_decode_num_drafts"),
        item.number("spec_decode_draft_tokens"),
        accepted,
    )
    tally.steps = max(item.number("total_output_tokens") - accepted - item.number("completed"), 0)
    return tally


def _aiperf_tally(item: JsonObject) -> Tally:
    drafted = item.number("total_draft_tokens")
    if histogram := item.histogram(_AIPERF_HISTOGRAM):
        tally = Tally.of_histogram(histogram, drafted or None)
    else:
        tally = Tally(
            drafted, item.number("total_accepted_draft_tokens"), item.number("total_spec_decode_steps")
        )
    later_tokens = item.number("request_count") * (item.number("output_sequence_length") - 1)
    tally.steps = max(later_tokens - tally.accepted, 0)
    return tally


FORMATS = Formats(
    keywords=("ccept", "spec", "vllm:", "vllm_"),
    logs=(VllmSummary, VllmLog, VllmV0Log, VllmRates),
    read_object=_read_object,
    read_metrics=_read_metrics,
    watcher=activity.VllmWatcher,
    read_labels=activity.read_labels,
    ask_server=activity.ask_server,
    metrics_switch="no --disable-log-stats",
    kv_capacity=activity.KV_CAPACITY,
    forced=r"rejection_sample_method\W{1,8}synthetic",
)
