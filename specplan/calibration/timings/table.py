"""A CSV file of kernel timings, as columns."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.files import read_text
from specplan.core.tables import decimal_mark, numbers, split_table
from specplan.cost.device import Array

_LARGEST = 1e13


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, NDArray[Any]]
    """Each cell's text, by lower-case column name."""
    lines: NDArray[np.int_]
    """Each row's line in the file."""
    decimal_mark: str = "."

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: NDArray[Any]) -> "Table":
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return Table(self.path, columns, self.lines[rows], self.decimal_mark)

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
        values = numbers(list(cells), self.decimal_mark)
        wrong = ~((values >= least) & (values <= _LARGEST)) | (whole & (values != np.floor(values)))
        if default is not None:
            blank = np.array([not cell for cell in cells], bool)
            values[blank], wrong[blank] = default, False
        if wrong.any():
            kind = "a whole number" if whole else "a number"
            raise self.error(int(wrong.argmax()), name, f"it should be {kind} from {least:g} to {_LARGEST:g}")
        return values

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


def read_table(path: Path, known_columns: Collection[str], text: str | None = None) -> Table:
    """`text` is the file's, if it has been read already. A pipe can be read only once."""

    def known(cells: list[str]) -> int:
        return len(set(map(column_name, cells)).intersection(known_columns))

    table = split_table((text or read_text(path)).split("\n"), known)
    header = [column_name(cell) for cell in table.header]
    if twice := [name for name in header if name in known_columns and header.count(name) > 1]:
        raise SpecplanError(f"{path} has two columns named {twice[0]}. Remove one.")

    rows = {line: [cell.strip() for cell in row] for line, row in table.rows() if table.is_data(row)}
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
    texts = {cell for cells in rows.values() for cell in cells}
    # 1,234 is a decimal where commas do not part the cells, but semicolons do.
    usual = "," if table.delimiter == ";" and any(re.fullmatch(r"\d+,\d+", text) for text in texts) else "."
    return Table(path, columns, np.array(list(rows), dtype=int), decimal_mark(texts) or usual)


def column_name(cell: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", cell.lower().replace("µ", "u")).strip("_")
