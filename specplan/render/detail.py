"""How much of an answer a page shows: all of it with `--explain`, and otherwise what fits on one screen."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from specplan.render.terminal import Page, counted

MOST_LINES = 30
_COLUMNS = 80
_TABLE_BAR_COLUMNS = 16
_WARNING = "Warning: "


@dataclass(frozen=True)
class Detail:
    full: bool = False
    rows: int = 12
    """Of the chart."""
    assumptions: int = 3
    findings: int = 99
    """Those that are shown whole."""
    spaced: bool = True
    command_notes: bool = True
    next_step: bool = True
    body: bool = True
    """The command, and a table that the answer refers to."""
    warnings: Literal["whole", "first sentence", "one line"] = "whole"


FULL = Detail(full=True)

_CUTS: tuple[dict[str, Any], ...] = (
    {"assumptions": 2},
    {"rows": 3},
    {"rows": 1},
    {"rows": 0},
    {"spaced": False, "rows": 1},
    {"rows": 0},
    {"findings": 3},
    {"command_notes": False},
    {"assumptions": 1},
    {"assumptions": 0},
    {"next_step": False},
    {"findings": 2},
    {"findings": 1},
    {"warnings": "first sentence"},
    {"body": False, "warnings": "whole"},
    {"warnings": "first sentence"},
    {"warnings": "one line"},
    {"findings": 0},
)
"""What gives way, in order, once the chart is down to four rows. No warning is ever left out."""


class _Unspaced(Page):
    def verbatim(self, text: str = "", style: str = "") -> None:
        if text:
            super().verbatim(text, style)


class _Ruler(Page):
    """Counts the lines that a terminal would show, in which a long command wraps."""

    def __init__(self, spaced: bool) -> None:
        self.width, self.lines, self._spaced = _COLUMNS, 0, spaced

    def verbatim(self, text: str = "", style: str = "") -> None:
        if text or self._spaced:
            self.lines += sum(max(-(-len(line.rstrip()) // _COLUMNS), 1) for line in text.split("\n"))


def _shorter_and_shorter(most_rows: int) -> Iterator[Detail]:
    yield from (Detail(rows=rows) for rows in range(most_rows, 3, -1))
    detail = Detail(rows=4)
    for cut in _CUTS:
        yield (detail := replace(detail, **cut))


def print_page(show: Callable[[Page, Detail], None], *, explain: bool, most_rows: int) -> None:
    for detail in [FULL] if explain else _shorter_and_shorter(most_rows):
        show(ruler := _Ruler(detail.spaced), detail)
        if ruler.lines <= MOST_LINES:
            break
    show(Page() if detail.spaced else _Unspaced(), detail)


def show_warnings(page: Page, warnings: Sequence[str], detail: Detail) -> None:
    if warnings:
        page.verbatim()
    for warning in warnings:
        if detail.warnings == "one line":
            warning = textwrap.shorten(warning, _COLUMNS - len(_WARNING), placeholder=" ...")
        elif detail.warnings == "first sentence" and ". " in warning:
            warning = f"{warning.partition('. ')[0]}."
        page.text(warning, "yellow", prefix=_WARNING)


def show_assumptions(page: Page, assumptions: Sequence[str], detail: Detail) -> None:
    """They end a page, and a short one then says what it left out."""
    if detail.full:
        page.bullets("Assumptions", assumptions)
        return
    page.bullets("What could change it most", assumptions[: detail.assumptions])
    rest = ["the sums", "their sources"]
    if (more := len(assumptions) - detail.assumptions) > 0:
        rest.append(counted(more, "more assumption" if detail.assumptions else "assumption"))
    if detail.warnings != "whole":
        rest.append("the warnings in full")
    page.verbatim()
    page.text(f"--explain has the rest: {', '.join(rest[:-1])} and {rest[-1]}.", "dim")


def bar(value: float, most: float, columns: int) -> str:
    return ("█" * max(round(columns * value / most), 1)).ljust(columns)


def show_table(page: Page, columns: dict[str, list[str]], bars: Sequence[float] = ()) -> None:
    """The columns that are not empty, with a bar for each row in what is left of the width."""
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    taken = sum(2 + max(map(len, [name, *cells])) for name, cells in columns.items())
    align = "<".ljust(len(columns), ">")
    if any(bars) and (room := min(page.width - taken - 2, _TABLE_BAR_COLUMNS)) > 3:
        columns[""] = [bar(value, max(bars), room) if value else "" for value in bars]
        align += "<"
    page.table(list(columns), zip(*columns.values(), strict=True), align)


def ending(name: str, columns: int) -> str:
    """The end of a long name, which is what tells two paths apart."""
    return name if len(name) <= columns else f"...{name[3 - columns :]}"
