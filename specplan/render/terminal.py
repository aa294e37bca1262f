"""Pieces of a terminal page. Nothing is read as markup, so text from a user's files stays text."""

import codecs
import re
import shutil
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from specplan.core.records import Record

_MAX_WIDTH = 100
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = {"−": "-", "×": "x", "█": "#", "·": ".", "─": "-", "→": ">", "←": "<", "µ": "u"}


def _to_ascii(error: UnicodeError) -> tuple[str, int]:
    """Stand-ins for our symbols on a stream that cannot encode them."""
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_ASCII.get(symbol, "?") for symbol in error.object[error.start : error.end]), error.end


codecs.register_error("specplan.ascii", _to_ascii)


def printable(text: str) -> str:
    """`text` without the control characters that could rewrite a terminal."""
    return _CONTROL.sub("?", text)


def print_json(result: Record) -> None:
    print(result.model_dump_json(indent=2))


class Page:
    """Prints to stdout, wrapped to the terminal or to 80 columns in a pipe, with no trailing spaces."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self.width = min(shutil.get_terminal_size().columns, _MAX_WIDTH) if self._console.is_terminal else 80

    def verbatim(self, text: str = "", style: str = "") -> None:
        """Print without wrapping: for blank lines, charts, and commands to paste."""
        self._console.print(Text(printable(text).rstrip(), style), soft_wrap=True)

    def text(self, text: str, style: str = "", *, prefix: str = "") -> None:
        """A wrapped paragraph, hanging under `prefix`."""
        for number, line in enumerate(Text(printable(text)).wrap(self._console, self.width - len(prefix))):
            self.verbatim((" " * len(prefix) if number else prefix) + line.plain, style)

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
