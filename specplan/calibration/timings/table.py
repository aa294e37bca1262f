"""A CSV file of kernel timings, as columns."""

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
from specplan.core.tables import table_rows
from specplan.cost.device import Array

_LARGEST = 1e13
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:([, '\xa0\u202f])\d{3})(?:\1\d{3})*(?:\.\d+)?")
_SEPARATED = re.compile(r"[\d '\xa0\u202f]*[.,][\d.,]+")
_DECIMAL_MARK = re.compile(r"([.,])(?:\d\d?|\d{4,})$")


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

    def numbers(
        self, name: str, *, default: float | None = None, least: float = 1, whole: bool = True
    ) -> Array:
        """A column of numbers, none below `least`. Without a `default`, no cell may be blank."""
        cells = self.text(name)
        values = {cell: self._number(cell) if cell else default for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None or (cell and (not least <= value <= _LARGEST or (whole and value % 1))):
                kind = "a whole number" if whole else "a number"
                raise self.error(
                    cells.index(cell), name, f"it should be {kind} from {least:g} to {_LARGEST:g}"
                )
        return np.array([values[cell] for cell in cells], dtype=float)

    def groups(self, *names: str) -> Iterator[tuple[tuple[str, ...], NDArray[np.int_]]]:
        """The row numbers for each combination of these columns' values."""
        rows: dict[tuple[str, ...], list[int]] = {}
        for row, key in enumerate(zip(*map(self.text, names), strict=True)):
            rows.setdefault(key, []).append(row)
        return ((key, np.array(numbers)) for key, numbers in rows.items())

    def error(self, row: int, name: str, problem: str, hint: str = "") -> SpecplanError:
        cell = self.text(name)[row]
        shown = repr(cell[:60]) if cell else "blank"
        return SpecplanError(f"{self.path}, line {self.lines[row]}: {name} is {shown}: {problem}.{hint}")

    def unknown(self, row: int, name: str, choices: Collection[str]) -> SpecplanError:
        hint = did_you_mean(self.text(name)[row].lower(), choices)
        return self.error(row, name, f"it should be one of {', '.join(choices)}", hint)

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


def read_table(path: Path, known_columns: Collection[str], text: str | None = None) -> Table:
    """`text` is the file's, if it has been read already. A pipe can be read only once."""

    def known(cells: list[str]) -> int:
        return len(set(map(column_name, cells)).intersection(known_columns))

    with table_rows(io.StringIO(text or read_text(path)), path, known) as (names, reader):
        header = [column_name(cell) for cell in names]
        numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    if twice := [name for name in header if name in known_columns and header.count(name) > 1]:
        raise SpecplanError(f"{path} has two columns named {twice[0]}. Remove one.")

    rows = {line: cells for line, cells in numbered if _is_data(cells, header)}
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
    decimal_comma = _has_decimal_commas(
        {cell for cells in rows.values() for cell in cells}, reader.dialect.delimiter
    )
    return Table(path, columns, np.array(list(rows), dtype=int), decimal_comma)


def _has_decimal_commas(cells: set[str], delimiter: str) -> bool:
    """Whether commas are decimal marks. An ambiguous 1,234 is a decimal if the delimiter is a semicolon."""
    numbers = [cell for cell in cells if _SEPARATED.fullmatch(cell)]
    if marks := {match[1] for cell in numbers if (match := _DECIMAL_MARK.search(cell))}:
        return marks == {","}
    return delimiter == ";" and any("," in cell for cell in numbers)


def column_name(cell: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", cell.lower().replace("µ", "u")).strip("_")


def _is_data(cells: list[str], header: list[str]) -> bool:
    """False for a blank line, a comment, or a header repeated where two files were joined."""
    if not header or not any(cells) or cells[0].startswith("#"):
        return False
    return column_name(cells[-1]) != header[-1] or [column_name(cell) for cell in cells] != header
