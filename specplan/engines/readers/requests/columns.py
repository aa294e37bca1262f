"""A log in delimited text or JSON, as chunks of named columns. A nested field has a dotted name."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from specplan.core.errors import SpecplanError
from specplan.core.syntax import parse_value
from specplan.core.tables import Delimited, line_chunks
from specplan.engines.readers.requests.names import FIGURES, TEXTS, Kind, bare, count_kinds, meaning, named

_MOST_FIELDS, _MOST_DEPTH = 400, 6
"""An object with more keys is a map of ids, and no record."""
_HOLDS_JSON = re.compile(
    r"(?i)^other$|usage|meta|timings|response|attributes|details|body|^(log|message|payload|data)$"
)
_SUMMARY = re.compile(
    r"(?i)\W*(grand |sub)?(totals?|sum|summe|somme|gesamt|average|avg|mean|mittelwert|median|min|max|count)\b"
)
_LOGGED = re.compile(
    r"""(?:\[?(\d{4}-\d\d-\d\d[T ][\d:]+(?:[.,]\d+)?))?.*?(\[\s*\{.*\]\W*$|\{\s*["'].*|^\s*\{.*)"""
)
"""The time in any prefix that a logger has written, and the JSON."""
OTHER_HEADER = "is a second header, with other columns than the first"
MOONCAKE, BURSTGPT = "hash_ids", "Request tokens"
"""Columns by which public traces are known."""

Columns = dict[str, list[Any]]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Chunk:
    columns: Columns
    places: Sequence[int]
    """Each row's line in a table, or its number among JSON's records."""
    delimiter: str = ""
    fault: Callable[[int], str | None] = lambda _: ""
    """For a row that cannot be read: any fault in its form, or None if it is just a note."""

    def first_of(self, names: Iterable[str]) -> list[Any]:
        """For each row, its cell in the first of these columns that it has."""
        cells, *others = [self.columns[name] for name in names if name in self.columns] or [
            [None] * len(self.places)
        ]
        for other in others if None in cells else ():
            cells = [theirs if cell is None else cell for cell, theirs in zip(cells, other, strict=True)]
        return cells

    def place(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'record'} {self.places[row]:,}"


def table_chunks(table: Delimited) -> Iterator[Chunk]:
    names = [
        name if name not in table.header[:index] else f"{name} ({index + 1})"
        for index, name in enumerate(table.header)
    ]
    figures = [name for name in names if (meaning(name) or [None])[0] in FIGURES and bare(name) not in TEXTS]
    after, width = 1 + max(map(names.index, figures), default=-1), len(names)
    for lines, rows in table.chunks:
        cells = rows
        if set(map(len, rows)) != {width}:
            most = width + all(row[-1:] == [""] for row in rows if len(row) > 1)  # a delimiter ends each row
            cells = [([] if len(row) > most and _is_shifted(row[after]) else row) for row in rows]
            cells = [(row + [""] * width)[:width] for row in cells]
        flat = list(chain.from_iterable(cells))
        columns = {name: flat[index::width] for index, name in enumerate(names)}
        for name in filter(_HOLDS_JSON.search, names):
            _add(columns, name, columns.pop(name), 0)
        yield Chunk(columns, lines, table.delimiter, partial(_fault, table, rows))


def _is_shifted(cell: str) -> bool:
    """Extra cells do no harm if text follows the columns that are read. A figure there came from them."""
    return bool(re.fullmatch(r"\d[\d.:TZ +-]*", cell))


def _fault(table: Delimited, rows: list[list[str]], row: int) -> str | None:
    filled = [cell for cell in rows[row] if cell.strip()]
    if not table.is_data(rows[row]) or _SUMMARY.match(filled[0]):
        return None
    if len(filled) == 1 and re.search(r"[,;\t|]\d+[,;\t|]", filled[0]):
        return "has another delimiter than the header"
    if len(filled) == 1 and re.search(r"[^\W\d]{3}", filled[0]):
        return None
    if count_kinds(filled) > 1:
        return OTHER_HEADER
    return (
        "has more cells than the header, as if one lacked quotes"
        if len(rows[row]) > len(table.header)
        else ""
    )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        with suppress(SpecplanError):
            return parse_value(text, "")
    return None


def parsed_lines(lines: Iterator[str]) -> Iterator[list[Any]]:
    """The values of JSON Lines. A line that was cut off gives None, and one of text is passed over."""
    for chunk in line_chunks(lines):
        try:
            yield from_json(f"[{','.join(chunk)}]")
        except (ValueError, TypeError):
            found = (match.groups() for match in map(_LOGGED.match, chunk) if match)
            values = ((at, _parsed(text.rstrip(", "))) for at, text in found)
            yield [
                {"logged_at": at} | value if at and isinstance(value, dict) else value for at, value in values
            ]


def _has_counts(names: Iterable[str]) -> bool:
    """This tells a request from what wraps it, such as an API's page or a bucket of time."""
    return bool(named(Kind.PROMPT, names))


def object_chunks(chunks: Iterable[list[Any]]) -> Iterator[Chunk]:
    first = 1
    for values in chunks:
        columns = _columns(values)
        if (len(values) == 1 or not _has_counts(columns)) and (
            rows := _rows(values[0] if len(values) == 1 else values)
        ):
            values, columns = rows, _columns(rows)
        if values:
            yield Chunk(columns, range(first, first + len(values)), fault=partial(_json_fault, values))
        first += len(values)


def _json_fault(values: list[Any], row: int) -> str:
    return "" if isinstance(values[row], dict) else "is not one whole JSON object"


def _rows(value: Any, depth: int = 0) -> list[Any]:
    """The records in a value that may hold many: an API's page, a bucket of time, or what pandas writes."""
    if depth > _MOST_DEPTH or not isinstance(value, list | dict):
        return [value]
    if isinstance(value, list):
        is_flat = _has_counts(_columns(value[:1000]))
        return value if is_flat else [row for item in value for row in _rows(item, depth + 1)]
    children = [child for child in value.values() if isinstance(child, list | dict)]
    if isinstance(names := value.get("columns"), list) and isinstance(value.get("data"), list):
        return [
            dict(zip(map(str, names), row, strict=False)) for row in value["data"] if isinstance(row, list)
        ]
    if (
        len(children) == len(value) > 1 and _has_counts(value) and not _has_counts(_columns([value]))
    ):  # by column
        lists = (child.values() if isinstance(child, dict) else child for child in children)
        return [dict(zip(value, row, strict=True)) for row in zip_longest(*lists)]
    if len(children) == len(value) > 3 and all(
        _has_counts(_columns([child])) for child in children[:4]
    ):  # by id
        return children
    found = (_rows(child, depth + 1) for child in children)
    rows = max((rows for rows in found if _has_counts(_columns(rows[:1000]))), key=len, default=[])
    if len(rows) <= _has_counts(_columns([value])):
        return [value]
    own = _columns(rows[:1000])  # a record takes its time and its model from around it, if it has none
    kinds = [kind for kind in (Kind.TIME, Kind.END, Kind.MODEL) if not named(kind, own)]
    around = {name: value[name] for kind in kinds for name in named(kind, value)}
    return [around | row if isinstance(row, dict) else row for row in rows]


def _columns(values: list[Any], prefix: str = "", depth: int = 0) -> Columns:
    if set(map(type, values)) != {dict}:
        values = [value if isinstance(value, dict) else {} for value in values]
    columns: Columns = {}
    if len(keys := set().union(*values)) <= _MOST_FIELDS and depth <= _MOST_DEPTH:
        for key in [*(values[0] if values else ()), *sorted(keys.difference(*values[:1]))]:
            _add(columns, prefix + key, list(map(dict.get, values, repeat(key))), depth)
    return columns


def _add(columns: Columns, name: str, cells: list[Any], depth: int) -> None:
    """An object gives a column for each of its fields, even where a database has written it as text."""
    types = set(map(type, cells))
    if str in types and _HOLDS_JSON.search(name) and any(str(cell).startswith("{") for cell in cells):
        cells = [_parsed(cell) if isinstance(cell, str) and cell.startswith("{") else cell for cell in cells]
        types = set(map(type, cells))
    if dict in types:
        columns |= _columns(cells, f"{name}.", depth + 1)
    if types - {dict, list, type(None)} or name == MOONCAKE:
        columns[name] = cells
