"""Pieces of a terminal page. Nothing is read as markup, so text from a user's files stays text."""

import codecs
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from specplan.core.records import Record
from specplan.core.secrets import without_secrets

_MIN_WIDTH = 40
_MAX_WIDTH = 100
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = {"−": "-", "×": "x", "█": "#", "·": ".", "─": "-", "→": ">", "←": "<", "µ": "u"}


def _to_ascii(error: UnicodeError) -> tuple[str, int]:
    """Replace our symbols with ASCII on a stream that cannot encode them."""
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_ASCII.get(symbol, "?") for symbol in error.object[error.start : error.end]), error.end


codecs.register_error("specplan.ascii", _to_ascii)


def printable(text: str) -> str:
    """`text` without the control characters that could rewrite a terminal, or a secret to wrap in two."""
    return _CONTROL.sub("?", without_secrets(text))


def counted(count: int, noun: str) -> str:
    """1 token, 2 tokens."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def rounded(value: float) -> str:
    """A whole number, or two digits for a small one: 1,234 and 0.52."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def gpus(count: int, name: str) -> str:
    """h200, 2 × h200."""
    return f"{count} × {name}" if count > 1 else name


def print_json(result: Record) -> None:
    print(result.model_dump_json(indent=2))


class Page:
    """Prints to stdout, wrapped to the terminal or to 80 columns in a pipe, with no trailing spaces."""

    def __init__(self) -> None:
        self._console = None
        self.width = 80
        if sys.stdout.isatty():
            from rich.console import Console

            self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
            self.width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)

    def verbatim(self, text: str = "", style: str = "") -> None:
        """Print without wrapping: for blank lines, charts, and commands to paste."""
        if self._console and style:
            self._console.print(printable(text).rstrip(), style=style)
        else:
            print(printable(text).rstrip())

    def text(self, text: str, style: str = "", *, prefix: str = "") -> None:
        """A wrapped paragraph, hanging under `prefix`. Flags and names are not broken at their hyphens."""
        width = max(self.width - len(prefix), _MIN_WIDTH // 2)
        for number, line in enumerate(textwrap.wrap(printable(text), width, break_on_hyphens=False) or [""]):
            self.verbatim((" " * len(prefix) if number else prefix) + line, style)

    def heading(self, title: str) -> None:
        self.verbatim()
        self.text(title, "bold")

    def bullets(self, title: str, items: Sequence[str], style: str = "") -> None:
        """A titled list, or nothing when it is empty."""
        if items:
            self.heading(title)
        for item in items:
            self.text(item, style, prefix="  - ")

    def fields(self, rows: Sequence[tuple[str, str]]) -> None:
        """Labels with their wrapped values."""
        width = max((len(label) for label, _ in rows), default=0)
        for label, value in rows:
            self.text(value, prefix=f"  {label:<{width}}  ")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], align: str = "") -> None:
        """`align` has < or > for each column. By default the first is left and the rest are right."""
        lines = [list(header), *(list(row) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        align = align or "<".ljust(len(header), ">")
        for number, line in enumerate(lines):
            cells = (f"{cell:{side}{width}}" for cell, side, width in zip(line, align, widths, strict=True))
            self.verbatim("  " + "  ".join(cells), "" if number else "dim")

    def notes(self, warnings: Sequence[str], assumptions: Sequence[str] = ()) -> None:
        self.bullets("Warnings", warnings, "yellow")
        self.bullets("Assumptions", assumptions)
