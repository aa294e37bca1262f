"""Find the header and the delimiter of a CSV table."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, product
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.files import MAX_FILE_BYTES

_TITLE_LINES = 20


@contextmanager
def table_rows(
    lines: Iterable[str], place: object, known: Callable[[list[str]], int], delimiters: str = ",;\t|"
) -> Iterator[tuple[list[str], Any]]:
    """The header, and a `csv.reader` of the rows below it, whose `line_num` counts from the file's start.

    A title may come first. The header is the line, under whichever delimiter, with the most `known` columns.
    """
    rest = iter(lines)
    start = list(islice(rest, _TITLE_LINES))

    def rank(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells = [cell.strip().strip('"') for cell in start[choice[0]].split(choice[1])]
        return known(cells), -choice[0], len(cells)

    at, delimiter = max(product(range(len(start)), delimiters), key=rank, default=(0, ","))
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(chain([""] * at, start[at:], rest), delimiter=delimiter, skipinitialspace=True)
    try:
        yield next(islice(reader, at, None), []), reader
    except csv.Error as error:
        raise SpecplanError(f"{place} is not valid CSV ({error}). Check its quotes.") from None
