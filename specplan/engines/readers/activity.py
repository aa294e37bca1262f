"""The one reader of what a server is doing: a log, metrics, responses or an address, told by content."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.activity import Activity, merged
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.core.syntax import parse_value, without_colour
from specplan.engines.readers.documents import OWN_REPORT, RANDOM_DATASETS, Documents
from specplan.engines.readers.meter import Meter
from specplan.engines.readers.metered import with_metrics
from specplan.engines.readers.pods import Pods
from specplan.engines.readers.prometheus import Scrape, query_samples
from specplan.engines.readers.rate_tables import RateTable
from specplan.engines.readers.sources import (
    ask_json,
    first_line,
    is_server,
    json_values,
    open_source,
    starts_json_document,
    whole_text,
)
from specplan.engines.readers.table import ALL_FORMATS, ENGINE_FORMATS, OBJECT_READERS, metrics_acceptance
from specplan.engines.table import get_engine

_FORCED = [re.compile(one.forced) for one in ALL_FORMATS if one.forced]  # joined, they search far slower
_RANDOM_PROMPTS = re.compile(rf"dataset[-_]name\W{{1,4}}(?:{RANDOM_DATASETS})|\bdataset=random")
_CONVERSATION = re.compile(
    r"Received request|Generated response|Request \S+ details|(?:Receive|Finish).{0,8}: obj="
    r"|request: +[{\[]|response: +[{\[]"
)
"""A line that quotes a request or a reply. What users wrote is never taken for the server's own words."""
_CONVERSATION_KEYS = ("messages", "choices", "prompt")
_REPLY = re.compile(r"POST /[\w/]*(?:completions|responses|messages) HTTP/[\d.]+\W{1,3}200")
_LEAST_ROUNDS = 10
_LONGEST_PRINTED_OBJECT = 10_000  # lines
_LONGEST_ACCESS_LINE = 300
_NO_METRICS = (404, 501)


def read_activity(location: str, draft_length: int | None = None) -> Activity:
    """What a file or an address shows. `draft_length` is used only where the source does not say it."""
    if not is_server(location):
        return read_lines(*open_source(location), draft_length)
    from specplan.engines import http

    try:
        measured = read_lines(*open_source(location), draft_length)
    except http.StatusError as error:
        if error.status not in _NO_METRICS or not (told := _ask_server(location, None)):
            raise
        hint = ENGINE_FORMATS[told.engine].metrics_switch if told.engine else ""
        fault = (
            f"{told.source} serves no metrics, so its load is unknown. Start it with {hint}, or give its log."
        )
        return replace(told, acceptance_fault=fault, warnings=[fault])
    if told := _ask_server(location, measured.engine):
        return merged([told, measured])
    return measured


def _ask_server(location: str, engine: EngineName | None) -> Activity | None:
    """The settings that a server tells beside its metrics. None if it is no engine that we know."""
    from specplan.engines import http

    ask = partial(ask_json, location)
    models = ask("/v1/models").get("data")
    model = models[0] if isinstance(models, list) and models and isinstance(models[0], dict) else {}
    owners = {get_engine(name).api.owner: name for name in ENGINE_FORMATS}
    if (engine := engine or owners.get(str(model.get("owned_by")))) is None:
        return None
    meter = Meter()
    ENGINE_FORMATS[engine].ask_server(ask, model, meter)
    return replace(meter.activity(http.shown(location)), engine=engine)


def read_lines(lines: Iterator[str], place: str, draft_length: int | None = None) -> Activity:
    readers = _Readers(place)
    first, lines = first_line(lines)
    not_json = None
    if starts_json_document(first):
        text = whole_text(lines, place)
        try:
            values = json_values(text, place)
        except SpecplanError as error:  # broken JSON, or a log that starts by printing its settings
            values, not_json = [], error
        readers.read_json(values)
        lines = iter(text.split("\n")) if not_json else _logged_lines(values)
    readers.read_lines(lines)
    found = readers.activity()
    try:
        acceptance = readers.acceptance(draft_length, not_json)
    except SpecplanError as error:
        return replace(found, acceptance_fault=str(error))
    if acceptance is None:
        return found
    named = (name for name in ENGINE_FORMATS if acceptance.source.startswith(f"{get_engine(name).title} log"))
    engine, kv_tokens = found.engine or next(named, None), found.kv_tokens or acceptance.kv_tokens
    return replace(found, acceptance=acceptance, engine=engine, kv_tokens=kv_tokens)


class _Readers:
    """A reader for every format. All see the source, since it is read only once."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.documents, self.scrape = Documents(place, OBJECT_READERS), Scrape()
        self.logs = [reader() for formats in ALL_FORMATS for reader in formats.logs]
        self.pods = Pods({name: one.watcher for name, one in ENGINE_FORMATS.items() if one.watcher})
        self.printed = Documents(place, OBJECT_READERS)
        """Of the JSON objects that a log or a terminal's transcript prints over several lines."""
        self.table = RateTable()
        self._forced = self._random = False

    def activity(self) -> Activity:
        """Of the engine that the most lines are from. A file may hold both its log and its metrics."""
        found = list(filter(None, [self.pods.activity(self.place)]))
        if self.scrape.engines:
            found.append(self._from_metrics())
        return merged(found) if found else Activity(source=self.place)

    def _from_metrics(self) -> Activity:
        (scrape, warnings), engine = self.scrape.of_busiest_model(), min(self.scrape.engines)
        meter = Meter()
        meter.options["model"] = scrape.model
        ENGINE_FORMATS[engine].read_labels(scrape, meter)
        return with_metrics(replace(meter.activity(self.place), engine=engine, warnings=warnings), scrape)

    def acceptance(
        self, draft_length: int | None, not_json: SpecplanError | None
    ) -> MeasuredAcceptance | None:
        candidates: list[Callable[[str, int | None], MeasuredAcceptance | None]] = [
            partial(metrics_acceptance, self.scrape),
            *(log.acceptance for log in self.logs),
            self.printed.acceptance,
            self.table.acceptance,
        ]
        # In broken JSON only the objects that sit on one line were parsed, so their total would mislead.
        for find in candidates if not_json else [self.documents.acceptance, *candidates]:
            if found := find(self.place, draft_length):
                if found.rounds and found.rounds < _LEAST_ROUNDS and not found.source.startswith(OWN_REPORT):
                    raise SpecplanError(
                        f"{found.source}: {found.rounds} rounds are too few to plan on. Measure over more "
                        "requests: a thousand rounds give the accept length to about 3%."
                    )
                return self._with_warnings(found)
        if not_json:
            raise not_json
        return None

    def _with_warnings(self, found: MeasuredAcceptance) -> MeasuredAcceptance:
        forced = "The server was set to simulate an acceptance, so its figures say nothing about the drafter."
        changes = {
            "warnings": [forced] * self._forced + found.warnings,
            "on_random_tokens": self._random or self.documents.saw_random or self.printed.saw_random,
            "others": [self._with_warnings(one) for one in found.others],
        }
        return found.model_copy(update=changes)

    def read_json(self, value: Any) -> None:
        self.documents.read(value)
        for sample in query_samples(value):
            self.scrape.read(sample)

    def read_lines(self, lines: Iterable[str]) -> None:
        """One test for keywords skips nearly all the lines of a large log."""
        words = {"dataset", "schema_v"}  # the last is in specplan's own reports
        words.update(*(one.keywords for one in ALL_FORMATS), *(log.keywords for log in self.logs))
        words.update(self.pods.keywords)
        keywords = [word for word in words if not _has_any(word, words - {word})]
        printed: list[str] = []
        for raw in lines:
            if printed or raw.endswith("{"):
                printed = self._read_printed(printed, raw)
            if self.table.is_open or "_0" in raw:
                self.table.read(without_colour(raw))
            if " HTTP/1." in raw and len(raw) < _LONGEST_ACCESS_LINE:  # most of a busy server's lines
                if "POST /" in raw and _REPLY.search(raw):
                    self.pods.of(raw).replies += 1
            elif _has_any(line := raw.replace("\xa0", " ").replace("\ufffd", " "), keywords):
                self._read_line(without_colour(line), keywords)

    def _read_printed(self, earlier: list[str], line: str) -> list[str]:
        """The lines so far of an indented object, which is read at its closing brace."""
        if line.rstrip() == "}":
            self.printed.read(_line_value("\n".join([*earlier, line])))
        elif earlier and line[:1].isspace() and len(earlier) < _LONGEST_PRINTED_OBJECT:
            earlier.append(line)
            return earlier
        return ["{"] if line.endswith("{") else []

    def _read_line(self, line: str, keywords: list[str]) -> None:
        if self.scrape.read(line):
            return
        value = _line_value(line)
        self.read_json(value)
        logged = [without_colour(one) for one in _logged_lines(value) if _has_any(one, keywords)]
        for one in logged if value else [line]:
            if _has_any(one, ("equest", "esponse", "obj=")) and (quotes := _CONVERSATION.search(one)):
                one = (
                    one[max(one.rfind("'meta_info'"), 0) :] if "'meta_info'" in one else one[: quotes.start()]
                )
            self._forced = self._forced or any(pattern.search(one) for pattern in _FORCED)
            self._random = self._random or ("dataset" in one and bool(_RANDOM_PROMPTS.search(one)))
            for log in self.logs:
                if _has_any(one, log.keywords):
                    log.read(one)
            pod = self.pods.of(line)
            for watcher in pod.watchers.values():
                if _has_any(one, watcher.keywords):
                    watcher.replies = pod.replies
                    watcher.lines += watcher.read(one)


def _has_any(line: str, words: Iterable[str]) -> bool:
    for word in words:  # noqa: SIM110 (`any` is slower, and this runs for every line of a log)
        if word in line:
            return True
    return False


def _logged_lines(value: Any) -> Iterator[str]:
    """The lines of every string in a JSON value. Cloud consoles export logs in that form."""
    if isinstance(value, str):
        yield from value.split("\n")
    elif isinstance(value, dict):
        yield from _logged_lines([child for key, child in value.items() if key not in _CONVERSATION_KEYS])
    elif isinstance(value, list):
        for child in value:
            yield from _logged_lines(child)


def _line_value(line: str) -> Any:
    """The JSON that a line consists of, as in JSON Lines or a saved event stream, or None."""
    text = line.strip().removeprefix("data:").lstrip()
    if not text.startswith(("{", "[{")):
        return None
    try:
        return parse_value(text, "")
    except SpecplanError:
        return None  # a log's line may start with a brace
