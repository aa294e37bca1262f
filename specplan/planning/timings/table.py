"""A CSV file of kernel timings, as columns."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.files import read_text
from specplan.cost.device import Array

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_LARGEST = 1e13
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:([, '\xa0\u202f])\d{3})(?:\1\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, NDArray[Any]]
    """Each cell's text, by lower-case column name."""
    lines: NDArray[np.int_]
    """Each row's line in the file."""
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: NDArray[Any]) -> "Table":
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return Table(self.path, columns, self.lines[rows], self.decimal_comma)

    def text(self, name: str, default: str = "") -> list[str]:
        """A column, with `default` where a cell is blank or the column is absent."""
        if name not in self.columns:
            return [default] * len(self)
        return [cell or default for cell in self.columns[name].tolist()]

    def numbers(self, name: str, *, default: float | None = None, least: float = 1) -> Array:
        """A column of sizes, none below `least`. Without a `default`, no cell may be blank."""
        cells = self.text(name)
        values = {cell: self._number(cell) if cell else default for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None or (cell and not least <= value <= _LARGEST):
                raise self.error(cells.index(cell), name, f"it should be a number from {least:g} up")
        return np.array([values[cell] for cell in cells], dtype=float)

    def groups(self, *names: str) -> Iterator[tuple[tuple[str, ...], NDArray[np.int_]]]:
        """The row numbers for each combination of these columns' values."""
        rows: dict[tuple[str, ...], list[int]] = {}
        for row, key in enumerate(zip(*map(self.text, names), strict=True)):
            rows.setdefault(key, []).append(row)
        return ((key, np.array(numbers)) for key, numbers in rows.items())

    def error(self, row: int, name: str, problem: str) -> SpecplanError:
        cell = self.text(name)[row]
        shown = repr(cell[:60]) if cell else "blank"
        return SpecplanError(
            f"{self.path}, line {self.lines[row]}: {name} is {shown}: {problem.rstrip('.')}."
        )

    def unknown(self, row: int, name: str, choices: Collection[str]) -> SpecplanError:
        hint = did_you_mean(self.text(name)[row].lower(), choices)
        return self.error(row, name, f"it should be one of {', '.join(choices)}.{hint}".rstrip("?"))

    def _number(self, cell: str) -> float | None:
        if self.decimal_comma:
            cell = cell.translate(str.maketrans(",.", ".,"))
            cell = re.sub(r"[ \xa0\u202f]", "", cell)
        if match := _THOUSANDS.fullmatch(cell):
            cell = cell.replace(match[1], "")
        try:
            return float(cell)
        except ValueError:
            return None


def read_table(path: Path, known_columns: Collection[str]) -> Table:
    """The table whose header is the early line with the most `known_columns`, in any usual delimiter."""
    text = read_text(path)
    early = text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]
    start, delimiter = max(
        ((number, delimiter) for number in range(len(early)) for delimiter in _DELIMITERS),
        key=lambda at: len({_name(cell) for cell in early[at[0]].split(at[1])} & set(known_columns)),
    )
    reader = csv.reader(io.StringIO(text.split("\n", start)[-1]), delimiter=delimiter, skipinitialspace=True)
    try:
        header = [_name(cell) for cell in next(reader)]
        rows = {start + reader.line_num: cells for row in reader if _is_data(cells := _cells(row), header)}
    except csv.Error as error:
        raise SpecplanError(
            f"{path} is not a CSV table ({error}). Check that it is the right file."
        ) from None

    if twice := sorted({name for name in header if name in known_columns and header.count(name) > 1}):
        raise SpecplanError(f"{path} has two columns named {twice[0]}. Remove one.")
    for line, cells in rows.items():
        if any(cells[len(header) :]):
            raise SpecplanError(
                f"{path}, line {line}: more cells than the header has names. Correct it there."
            )
        cells.extend([""] * (len(header) - len(cells)))
    columns = {
        name: np.array([cells[index] for cells in rows.values()], dtype=object)
        for index, name in enumerate(header)
    }
    decimal_comma = delimiter != "," and any(
        re.search(r"\d,(\d\d?|\d{4,})\b", c) for r in rows.values() for c in r
    )
    return Table(path, columns, np.array(list(rows), dtype=int), decimal_comma)


def _name(cell: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", cell.lower().replace("µ", "u")).strip("_")


def _cells(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row]


def _is_data(cells: list[str], header: list[str]) -> bool:
    """Not a blank line, a comment, or the header again where two files were joined."""
    if not any(cells) or cells[0].startswith("#"):
        return False
    return _name(cells[-1]) != header[-1] or [_name(cell) for cell in cells] != header
