"""Acceptance from SGLang: its log, its responses, its benchmarks' results and its Prometheus gauges."""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.settings import MAX_DRAFT_LENGTH
from specplan.engines.readers.averages import Averages, DraftShape
from specplan.engines.readers.documents import Documents, JsonObject
from specplan.engines.readers.formats import Formats
from specplan.engines.readers.logs import number_after, setting_in
from specplan.engines.readers.prometheus import Scrape
from specplan.engines.readers.runs import Runs, one_curve
from specplan.engines.readers.tally import Tally
from specplan.engines.sglang import activity

_SAME_SERVER = 0.1
"""Results whose accept lengths differ by more than this share are unlikely to be from one server."""
_REQUEST_KEYS = ("spec_accept_length", "spec_accept_rate", "spec_verify_ct", "completion_tokens")
_RESULT_KEYS = ("avg_spec_accept_length", "accept_length", "acc_length")  # -1 stands for no speculation
_SWEEP_KEYS = {"speculative_num_steps": "steps", "speculative_num_draft_tokens": "num_draft_tokens"}


class SglangLog:
    """The server's log, or the table that its benchmark prints."""

    keywords: Sequence[str] = ("ccept len", "acc_length", "spec")

    def __init__(self) -> None:
        self._intervals, self._requests = Runs(), Runs()
        self._shape = DraftShape()
        self._arguments: dict[str, str] = {}
        """The settings since the last figure. A pasted command has one on each line."""

    def read(self, line: str) -> None:
        if length := number_after("accept len:", line):
            rounds = activity.STEPS_PER_LINE * max(number_after("#running-req:", line), 1)
            averages = self._intervals.averages(self._shape)
            averages.add(length, number_after("accept rate:", line), rounds)
            averages.rounds += rounds
        elif length := number_after(r"(?:Accept length:|(?<!['\"])acc_length[:=])", line):
            _set_result(self._intervals, self._shape, length)
        elif "spec_verify_ct" in line:  # --log-requests prints each reply's meta_info
            _add_request(self._requests.averages(self._shape), lambda key: number_after(f"{key}['\"]:", line))
        else:
            if "speculative" in line:
                self._read_settings(line)
            return
        self._arguments.clear()

    def _read_settings(self, line: str) -> None:
        def setting(name: str) -> str:
            if value := setting_in(line, f"(?:--)?{name.replace('_', '[_-]')}"):
                self._arguments[name] = value
            return self._arguments.get(name, "")

        if re.search(r"launch_server|sglang serve|server_args=", line):
            self._arguments.clear()
        drafter, shape = _settings(setting)
        if drafter:
            self._intervals.drafter = self._requests.drafter = drafter
        if drafter or shape.draft_length:
            self._shape = shape

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        source = f"SGLang log in {place}"
        return self._intervals.acceptance(source, draft_length) or self._requests.acceptance(
            source, draft_length
        )


def _settings(setting: Callable[[str], str]) -> tuple[str, DraftShape]:
    """The drafter's name and shape, from the text of the server's arguments."""

    def count(name: str) -> int:
        return int(number_after("^", setting(name)))

    algorithm = setting("speculative_algorithm")
    drafter = " ".join(filter(None, (algorithm, setting("speculative_draft_model_path"))))
    steps, tokens = count("speculative_num_steps"), count("speculative_num_draft_tokens")
    return drafter, DraftShape(steps, tokens, lookup=algorithm.upper() == "NGRAM")


def _add_request(averages: Averages, number: Callable[[str], float]) -> None:
    length, rate, rounds, tokens = map(number, _REQUEST_KEYS)
    averages.add(length or (tokens / rounds if rounds else 0), rate, rounds or 1)
    averages.rounds += rounds


def _set_result(runs: Runs, shape: DraftShape, accept_length: float) -> None:
    """A benchmark reports the mean since the server started, so a later result replaces an earlier one."""
    averages = runs.averages(shape)
    unlike = any(abs(earlier / accept_length - 1) > _SAME_SERVER for earlier, _ in averages.means)
    if unlike and not shape.draft_length:
        runs.warnings = ["The results differ and do not give their draft lengths, so only the last is used."]
    averages.means.clear()
    averages.add(accept_length)


def _read_object(item: JsonObject, pool: Documents) -> bool:
    values = item.values
    if values.get("spec_correct_drafts_histogram") or values.get("spec_num_proposed_drafts"):
        _read_response(item, pool)
        return True
    if item.number("spec_accept_length") or item.number("spec_verify_ct"):
        _add_request(pool.runs["SGLang responses"].averages(), item.number)
        return True
    if "steps" in values and isinstance(values.get("metrics"), list):
        _read_specforge(item, pool)
        return True
    length = next((item.number(key) for key in _RESULT_KEYS if values.get(key) not in (None, -1)), 0)
    if length:
        server = item.child("server_info").values or values
        runs = pool.runs["SGLang result"]
        # The script that sweeps over draft lengths saves the settings without their prefix.
        runs.drafter, shape = _settings(
            lambda name: str(server.get(name) or server.get(_SWEEP_KEYS.get(name, name)) or "")
        )
        _set_result(runs, shape, length)
    return bool(length)


def _read_specforge(item: JsonObject, pool: Documents) -> None:
    """One benchmark at one setting. That of 0 steps is its baseline."""
    shape = DraftShape(int(item.number("steps")), int(item.number("num_draft_tokens")))
    runs = pool.runs["SpecForge result"]
    for result in item.values["metrics"] if shape.draft_length else ():
        if isinstance(result, dict) and (length := JsonObject(result, item.place).number("accept_length")):
            averages = runs.averages(shape)
            if any(abs(earlier / length - 1) > _SAME_SERVER for earlier, _ in averages.means):
                runs.warnings = ["Unlike benchmarks are pooled. Keep only those that are like your prompts."]
            averages.add(length)


def _read_response(item: JsonObject, pool: Documents) -> None:
    histogram = item.histogram("spec_correct_drafts_histogram")
    drafted = item.number("spec_num_proposed_drafts")
    if not drafted:
        pool.histogram = [sum(pair) for pair in zip_longest(pool.histogram, histogram, fillvalue=0)]
        return
    tally = Tally(drafted, item.number("spec_num_correct_drafts"), item.number("spec_verify_ct"))
    if histogram:
        tally = Tally.of_histogram(histogram, drafted)
    tally.steps = tally.rounds  # SGLang verifies in every step, with a match or without
    pool.runs["SGLang responses"].add(tally)


def _read_gauges(scrape: Scrape, source: str, draft_length: int | None) -> MeasuredAcceptance | None:
    if not scrape.series["spec_accept_length"]:
        return None
    averages = Averages(
        DraftShape(_setting(scrape, "spec_num_steps"), _setting(scrape, "spec_num_draft_tokens"))
    )
    for labels, length in scrape.series["spec_accept_length"].items():
        averages.add(length, scrape.series["spec_accept_rate"].get(labels, 0))
    found = one_curve(averages.acceptances(source, draft_length))
    recent = "SGLang's gauges show only its latest logging interval. Its log covers a longer time."
    return found.model_copy(update={"warnings": [recent, *found.warnings]})


def _setting(scrape: Scrape, name: str) -> int:
    return int(max((n for n in scrape.series[name].values() if 0 <= n <= MAX_DRAFT_LENGTH), default=0))


FORMATS = Formats(
    keywords=("ccept", "spec", "acc_length", "sglang:", "sglang_", "SIMULATE"),
    logs=(SglangLog,),
    read_object=_read_object,
    read_metrics=_read_gauges,
    watcher=activity.SglangWatcher,
    ask_server=activity.ask_server,
    metrics_switch="--enable-metrics",
    kv_capacity=activity.KV_CAPACITY,
    forced=r"SGLANG_SIMULATE_ACC_LEN\W{1,4}(?<!-)[1-9]",
)
