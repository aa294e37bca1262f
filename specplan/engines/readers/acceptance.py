"""Reading acceptance from a file or URL, whose format is recognised by its content."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.core.syntax import parse_value, without_colour
from specplan.engines.readers.documents import OWN_REPORT, Documents
from specplan.engines.readers.prometheus import Scrape, query_samples
from specplan.engines.readers.sources import (
    first_line,
    json_values,
    open_source,
    starts_json_document,
    whole_text,
)
from specplan.engines.readers.table import ALL_FORMATS, ENGINE_FORMATS, OBJECT_READERS, metrics_acceptance
from specplan.engines.table import get_engine

_KV_CAPACITY = {name: re.compile(one.kv_capacity) for name, one in ENGINE_FORMATS.items() if one.kv_capacity}
_TP_NAMES = ("tensor_parallel_size", "tp_size")
_TP = re.compile(rf"""\b(?:{"|".join(_TP_NAMES)})['"]?[=:] ?([1-9]\d{{0,2}})\b""")
_FORCED = re.compile("|".join(one.forced for one in ALL_FORMATS if one.forced))
_LEAST_ROUNDS = 10
_LONGEST_PRINTED_OBJECT = 10_000  # lines


def read_acceptance(location: str, draft_length: int | None = None) -> MeasuredAcceptance:
    """The acceptance in a file or at a URL. `draft_length` is used only where the source does not say it."""
    measured = _recognise(*open_source(location), draft_length)
    if measured.rounds and measured.rounds < _LEAST_ROUNDS and not measured.source.startswith(OWN_REPORT):
        raise SpecplanError(
            f"{measured.source}: {measured.rounds} rounds are too few to plan on. Measure over more "
            "requests: a thousand rounds give the accept length to about 3%."
        )
    return measured


def _recognise(lines: Iterator[str], place: str, draft_length: int | None) -> MeasuredAcceptance:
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
    candidates: list[Callable[[str, int | None], MeasuredAcceptance | None]] = [
        partial(metrics_acceptance, readers.scrape),
        *(log.acceptance for log in readers.logs),
        readers.printed.acceptance,
    ]
    # In broken JSON only the objects that sit on one line were parsed, so their total would mislead.
    for find in candidates if not_json else [readers.documents.acceptance, *candidates]:
        if acceptance := find(place, draft_length):
            return readers.with_capacity(readers.with_warnings(acceptance))
    raise not_json or _nothing_found(place, readers.scrape)


class _Readers:
    """A reader for every format. All see the source, since it is read only once."""

    def __init__(self, place: str) -> None:
        self.documents, self.scrape = Documents(place, OBJECT_READERS), Scrape()
        self.logs = [reader() for formats in ALL_FORMATS for reader in formats.logs]
        self.printed = Documents(place, OBJECT_READERS)
        """Of the JSON objects that a log or a terminal's transcript prints over several lines."""
        self._kv_tokens: int | None = None
        self._engine: EngineName | None = None
        self._tp: int | None = None
        self._forced = False

    def with_capacity(self, found: MeasuredAcceptance) -> MeasuredAcceptance:
        kv_tokens = found.kv_tokens or self.scrape.kv_tokens or self._kv_tokens
        engine = min(self.scrape.engines, default=self._engine)
        return found.model_copy(update={"kv_tokens": kv_tokens, "engine": engine, "tp": self._tp})

    def with_warnings(self, found: MeasuredAcceptance) -> MeasuredAcceptance:
        if not self._forced:
            return found
        forced = "The server was set to simulate an acceptance, so its figures say nothing about the drafter."
        others = [self.with_warnings(one) for one in found.others]
        return found.model_copy(update={"warnings": [forced, *found.warnings], "others": others})

    def read_json(self, value: Any) -> None:
        self.documents.read(value)
        for sample in query_samples(value):
            self.scrape.read(sample)

    def read_lines(self, lines: Iterable[str]) -> None:
        """One test for keywords skips nearly all the lines of a large log."""
        words = {*_TP_NAMES, "schema_v"}  # the last is in specplan's own reports
        words.update(*(one.keywords for one in ALL_FORMATS), *(log.keywords for log in self.logs))
        keywords = [word for word in words if not _has_any(word, words - {word})]
        printed: list[str] = []
        for raw in lines:
            if printed or raw.endswith("{"):
                printed = self._read_printed(printed, raw)
            if _has_any(line := raw.replace("\xa0", " ").replace("\ufffd", " "), keywords):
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
        for engine, pattern in _KV_CAPACITY.items():
            if match := pattern.search(line):
                self._engine, self._kv_tokens = engine, int(match[1].replace(",", "")) or None
        if match := _TP.search(line):
            self._tp = int(match[1])
        self._forced = self._forced or bool(_FORCED.search(line))
        value = _line_value(line)
        self.read_json(value)
        logged = [one for one in _logged_lines(value) if _has_any(one, keywords)]
        for one in logged if len(logged) > 1 else [line]:
            for log in self.logs:
                if _has_any(one, log.keywords):
                    log.read(one)


def _has_any(line: str, words: Iterable[str]) -> bool:
    for word in words:  # noqa: SIM110 (`any` is slower, and this runs for every line of a log)
        if word in line:
            return True
    return False


def _logged_lines(value: Any) -> Iterator[str]:
    """The lines of every string in a JSON value. Cloud consoles export logs in that form."""
    if isinstance(value, str):
        yield from value.split("\n")
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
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


def _nothing_found(place: str, scrape: Scrape) -> SpecplanError:
    for name, formats in ENGINE_FORMATS.items():
        if name in scrape.engines:
            return SpecplanError(
                f"{place} has {get_engine(name).title} metrics, but none about speculation. Check that the "
                f"server was started with a drafter.{formats.no_metrics_hint}"
            )
    return SpecplanError(
        f"{place} holds no acceptance figures. Give the /metrics or the log of a server with speculation on, "
        "a benchmark's result, saved responses, or a specplan report. For a figure that you know, give "
        "--accept-length, --accept-rates or --accepted-share."
    )
