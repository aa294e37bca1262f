"""The one reader of tables: delimited text in chunks of rows, and the numbers that people write in cells."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specplan.core.files import MAX_LINE_CHARACTERS

TITLE_LINES = 50
_CHUNK_LINES, _CHUNK_CHARACTERS = 2**12, 2**20
# U+FFFD stands for the no-break space of a file in a Windows code page.
_SPACES = " '_\xa0\u2009\u2019\u202f\ufffd"
EITHER_MARK = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
"""1.234 and 1,234, which are a thousand or one according to the country."""

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Delimited:
    header: list[str]
    delimiter: str
    chunks: Iterator[tuple[Sequence[int], list[list[str]]]]
    """The rows below the header, with the line on which each starts."""

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        return chain.from_iterable(zip(*chunk, strict=True) for chunk in self.chunks)

    def is_data(self, cells: list[str]) -> bool:
        """False for a blank line, a rule, a comment, or the header again where two files were joined."""
        text = _words("".join(cells))
        return bool(text) and not cells[0].startswith("#") and text != _words("".join(self.header))


def _words(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower())


def split_table(
    lines: Iterable[str], known: Callable[[list[str]], int], delimiters: str = ",;\t|"
) -> Delimited:
    """A title may come first: the header is the line, under whichever delimiter, with most `known` columns.

    A sniffer does not know the names, and takes a padded title or a footer for the table's shape.
    """
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    rest = iter(lines)
    start = list(islice(rest, TITLE_LINES)) or [""]

    def rank(choice: tuple[int, str]) -> tuple[int, ...]:
        at, delimiter = choice
        cells = _cells(start[at][:20_000], delimiter)
        if delimiter == " " and re.search(r"[,;\t|]", start[at]):
            return (-1,)
        return known(cells), any(cells), delimiter != " ", not start[at].startswith("#"), -at, len(cells)

    at, delimiter = max(product(range(len(start)), delimiters), key=rank)
    header = [name.strip() for name in _cells(start[at].removeprefix("# "), delimiter)]
    return Delimited(header, delimiter, _chunks(chain(start[at + 1 :], rest), at + 2, delimiter))


def line_chunks(lines: Iterator[str]) -> Iterator[list[str]]:
    """Rows that hold their prompts are long, so a chunk has fewer of them."""
    while True:
        chunk: list[str] = []
        size = 0
        while len(chunk) < _CHUNK_LINES and size < _CHUNK_CHARACTERS and (few := list(islice(lines, 16))):
            chunk += few
            size += sum(map(len, few))
        if not chunk:
            return
        yield chunk


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.replace("\r", "")], delimiter=delimiter, skipinitialspace=True), [])


def _chunks(
    lines: Iterator[str], first: int, delimiter: str
) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
    """A quote that is never closed, or that would swallow the next row, ends with its line."""

    def from_line(chunk: list[str], at: int) -> Iterator[str]:
        """A quoted cell may go on past the chunk's end, and the chunk then grows."""
        while at < len(chunk):
            yield chunk[at] + "\n"
            at += 1
        for line in lines:
            chunk.append(line)
            yield line + "\n"

    for chunk in line_chunks(lines):
        with suppress(csv.Error):
            rows = list(csv.reader(chunk, delimiter=delimiter, skipinitialspace=True, strict=True))
            if len(rows) == len(chunk):
                yield range(first, first := first + len(rows)), rows
                continue
        starts, rows, at = [], [], 0
        while at < len(chunk):
            reader = csv.reader(from_line(chunk, at), delimiter=delimiter, skipinitialspace=True, strict=True)
            row = None
            with suppress(csv.Error):
                row = next(reader)
            stray = row is None or (reader.line_num > 1 and _alike(chunk[at], chunk[at + 1], delimiter))
            rows.append(_cells(chunk[at], delimiter) if stray or row is None else row)
            starts.append(first + at)
            at += 1 if stray else reader.line_num
        yield starts, rows
        first += len(chunk)


def _alike(line: str, other: str, delimiter: str) -> bool:
    """Whether two lines are each a whole row: they have numbers, and in the same places."""
    shape, other_shape = (
        [cell.isdigit() for cell in _cells(text.replace('"', ""), delimiter)] for text in (line, other)
    )
    return shape == other_shape and sum(shape) > 1


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if the cells show one: 0,5 and 1.234.567 show a comma, and 1,234 shows neither."""
    marks = set()
    for cell in cells:
        if re.fullmatch(
            rf"[-+]?[\d{_SPACES}]*[.,][\d.,]+([eE][-+]?\d+)?", cell
        ) and not EITHER_MARK.fullmatch(cell):
            last = re.findall("[.,]", cell)[-1]
            marks.add(last if cell.count(last) == 1 else other_mark(last))
    return marks.pop() if len(marks) == 1 else None


def other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def numbers(cells: list[Any], mark: str = ".") -> Floats:
    """The cells' numbers, with `mark` as the decimal mark, and NaN for any other cell."""
    if mark == ".":
        with suppress(ValueError, TypeError, OverflowError):
            return np.fromiter(cells, float, len(cells))
    group = f"[{other_mark(mark)}{_SPACES}]"
    texts = [cell if isinstance(cell, str) else "" for cell in cells]
    joined = re.sub(rf"{group}(?<=\d.)(?=(?:\d\d{group})*\d{{3}}(?!\d))", "", "\0".join(texts))
    if len(plain := joined.replace(mark, ".").split("\0")) == len(cells):
        cells = [text or (None if cell == "" else cell) for text, cell in zip(plain, cells, strict=True)]
    with suppress(ValueError, TypeError, OverflowError):
        return np.fromiter(cells, float, len(cells))
    return np.fromiter(map(_number, cells), float, len(cells))


def _number(cell: Any) -> float:
    """A spreadsheet marks a number that is to stay text as '12 or ="12"."""
    try:
        return float(cell.strip("='\" ") if isinstance(cell, str) else cell)
    except (ValueError, TypeError, OverflowError):
        return math.nan
