"""A log in delimited text or JSON, as chunks of named columns. A nested field has a dotted name."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specplan.core.errors import SpecplanError
from specplan.core.syntax import parse_value
from specplan.core.tables import Delimited, line_chunks
from specplan.engines.readers.requests.names import Kind, meaning, named

_MOST_FIELDS, _MOST_DEPTH = 400, 6
"""An object with more keys is a map of ids, and no record."""
_HOLDS_JSON = re.compile(
    r"(?i)usage|meta|timings|response|attributes|details|body|^(log|message|payload|data)$"
)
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
    is_row: Callable[[int], bool] = lambda _: True
    """False for a blank line, a note or a total. It is slow, so ask only about a row that cannot be read."""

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
    read = (index for index, name in enumerate(names) if (meaning(name) or [Kind.OUTCOME])[0] != Kind.OUTCOME)
    after = 1 + max(read, default=0)
    for lines, rows in table.chunks:
        whole = rows
        if max(map(len, rows)) > len(names) + all(row[-1:] == [""] for row in rows if len(row) > 1):
            whole = [[] if _is_shifted(row, len(names), after) else row for row in rows]
        cells = islice(zip_longest(*whole, fillvalue=""), len(names))
        columns: Columns = {}
        for name, column in zip_longest(names, cells, fillvalue=[""] * len(rows)):
            _add(columns, str(name), list(column), 0)
        yield Chunk(columns, lines, table.delimiter, partial(_is_row, table, rows))


def _is_shifted(row: list[str], width: int, after: int) -> bool:
    """Extra cells do no harm if they come from text behind the columns that are read."""
    return len(row) > width and bool(re.fullmatch(r"\d[\d.:TZ +-]*", row[after]))


def _is_row(table: Delimited, rows: list[list[str]], row: int) -> bool:
    filled = [cell for cell in rows[row] if cell.strip()]
    if not table.is_data(rows[row]) or re.match(
        r"(?i)\W*(grand |sub)?(totals?|sum|average|mean)\b", filled[0]
    ):
        return False
    # One cell of words is a note, unless it is a row with another delimiter.
    return (
        len(filled) > 1
        or not re.search(r"[^\W\d]{3}", filled[0])
        or bool(re.search(r"[,;\t|]\d+[,;\t|]", filled[0]))
    )


def parsed_lines(lines: Iterator[str]) -> Iterator[list[Any]]:
    """The values of JSON Lines. A line that was cut off gives None, and one of text is passed over."""

    def one(line: str) -> Any:
        with suppress(ValueError, RecursionError):
            return json.loads(line)
        with suppress(SpecplanError):
            return parse_value(line, "")
        return None

    for chunk in line_chunks(lines):
        try:
            yield json.loads(f"[{','.join(chunk)}]")
        except (ValueError, RecursionError):
            found = (re.search(r"""^\s*\[\s*\{.*|\{\s*["'].*|^\s*\{.*""", line) for line in chunk)
            yield [one(match[0].rstrip(", ")) for match in found if match]


def _has_counts(names: Iterable[str]) -> bool:
    """This tells a request from what wraps it, such as an API's page or a bucket of time."""
    return bool(named(Kind.PROMPT, names))


def object_chunks(chunks: Iterable[list[Any]]) -> Iterator[Chunk]:
    first = 1
    for values in chunks:
        columns = _columns(values)
        if not _has_counts(columns) and (rows := [row for value in values for row in _rows(value)]):
            values, columns = rows, _columns(rows)
        if values:
            yield Chunk(columns, range(first, first + len(values)))
        first += len(values)


def _rows(value: Any, depth: int = 0) -> list[Any]:
    """The records in a value that holds many. Each also has the fields around it that it lacks."""
    if isinstance(value, list):
        return [row for item in value for row in _rows(item, depth + 1)]
    if not isinstance(value, dict) or depth > _MOST_DEPTH:
        return [value]
    if isinstance(names := value.get("columns"), list) and isinstance(value.get("data"), list):
        return [
            dict(zip(map(str, names), row, strict=False)) for row in value["data"] if isinstance(row, list)
        ]
    around = {key: child for key, child in value.items() if not isinstance(child, list | dict)}
    if (
        not around
        and len(set(map(type, value.values()))) == 1
        and _has_counts(value)
        and not _has_counts(_columns([value]))
    ):  # a list or a map for each column
        lists = (child.values() if isinstance(child, dict) else child for child in value.values())
        return [dict(zip(value, row, strict=True)) for row in zip_longest(*lists)]
    if not _has_counts(_columns([value])):
        for child in value.values():
            rows = _rows(child, depth + 1) if isinstance(child, list | dict) else []
            if _has_counts(_columns(rows[:1000])):
                return [around | row if isinstance(row, dict) else row for row in rows]
    return [value]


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
    if _HOLDS_JSON.search(name) and any(isinstance(cell, str) and cell.startswith("{") for cell in cells):
        texts = (
            cell if isinstance(cell, str) and re.match(r"\{.*\}\s*$", cell, re.DOTALL) else "{}"
            for cell in cells
        )
        cells = [
            value for chunk in parsed_lines(text.replace("\n", " ") for text in texts) for value in chunk
        ]
    types = set(map(type, cells))
    if dict in types:
        columns |= _columns(cells, f"{name}.", depth + 1)
    if types - {dict, list, type(None)} or name == MOONCAKE:
        columns[name] = cells
