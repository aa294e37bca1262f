"""A result's main table as CSV."""

import csv
import io
import sys
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.records import Result
from specplan.render.terminal import printable

# A spreadsheet reads a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001 (the full-width forms count too)


def csv_text(result: Result) -> str:
    """A table has no place to say that its figures do not hold, so such a result is refused."""
    if result.failure:
        raise SpecplanError(f"There is no table to write. {result.failure}")
    rows, text = result.rows(), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_as_text, line) for line in [*rows[:1], *(row.values() for row in rows)])
    return text.getvalue()


def print_csv(result: Result) -> None:
    """The table goes to stdout. The warnings, which it has no place for, go to stderr."""
    for warning in getattr(result, "warnings", ()):
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    print(csv_text(result), end="")


def _as_text(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(_FORMULA_STARTS) else printable(value)
