"""Acceptance in a table with a column for each position, as the speculators library's evaluation writes."""

import csv
import re
from itertools import accumulate
from operator import mul

import numpy as np

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError

_TOTALS = ("total", "average", "mean", "overall", "all")
_POSITION = re.compile(r"(?:acceptance_at_)?pos_(\d{1,3})")
_DELIMITERS = "|│\t;,"
_LONGEST_ROW = 20_000
_AGREEMENT = 0.05  # in tokens a round
_UNLIKE = 1.15


class RateTable:
    """In Markdown or CSV, with a row for each set of prompts. Of several tables, the last is taken."""

    def __init__(self) -> None:
        self.is_open = False
        self._delimiter = ""
        self._header: list[str] = []
        self._rows: list[list[str]] = []

    def read(self, line: str) -> None:
        """It is given each line that holds `_0`, as a header does, and every line while it is open."""
        if "pos_0" in line.lower():
            delimiter = next((one for one in _DELIMITERS if one in line), "|")
            if sum(map(bool, map(_POSITION.fullmatch, header := _cells(line.lower(), delimiter)))):
                self.is_open, self._delimiter, self._header, self._rows = True, delimiter, header, []
        elif self.is_open and self._delimiter in line and re.search(r"\d", line):
            self._rows.append(_cells(line, self._delimiter))
        elif self._rows and re.search(r"\w", line):  # a blank line or a rule does not end it
            self.is_open = False

    def acceptance(self, place: str, _draft_length: int | None) -> MeasuredAcceptance | None:
        if not self._rows:
            return None
        source = f"the table in {place}"
        parts = [cells for cells in self._rows if cells[0].lower() not in _TOTALS]
        rows = [self._survival(cells, source) for cells in parts or self._rows]
        weights = [weight or 1 for _, weight in rows]
        rates = np.minimum.accumulate(np.average([one for one, _ in rows], axis=0, weights=weights))
        low, high = (1 + pick(sum(one) for one, _ in rows) for pick in (min, max))
        unlike = (
            f"The table's rows have accept lengths from {low:.2f} to {high:.2f}, and are pooled. Keep only "
            "those that are like your prompts."
        )
        return MeasuredAcceptance(
            source=source,
            per_position=rates.tolist(),
            accept_length=1 + rates.sum(),
            accepted_per_drafted=rates.mean(),
            draft_length=len(rates),
            rounds=round(sum(weight for _, weight in rows)) or None,
            drafting_share_known=False,
            warnings=[unlike] if high > _UNLIKE * low else [],
        )

    def _survival(self, cells: list[str], source: str) -> tuple[list[float], float]:
        """The share of a row's rounds that accept each position, and those rounds or else 0."""
        row = dict(zip(self._header, cells, strict=False))
        columns = sorted(
            (int(match[1]), match[0]) for match in map(_POSITION.fullmatch, self._header) if match
        )
        fault = f"{source}: the row of {cells[0][:40]}"
        try:
            if len(cells) != len(self._header):
                raise ValueError
            rates = [_number(row[name]) for _, name in columns]
            stated = _number(row.get("acceptance_length") or "0")
            rounds = _number(re.sub(r"[,. ](?=\d{3}\b)", "", row.get("num_drafts") or "0"))
        except ValueError:
            raise SpecplanError(
                f"{fault} lacks a number for one of the columns. Complete or remove it."
            ) from None
        rates = [rate / 100 for rate in rates] if max(rates) > 1 else rates
        # Some give each position's chance if the one before it was accepted.
        for survival in (rates, list(accumulate(rates, mul))):
            if max(survival) <= 1 and (not stated or abs(1 + sum(survival) - stated) <= _AGREEMENT):
                return survival, rounds
        raise SpecplanError(
            f"{fault} has rates that do not add up to an accept length. Check that it is whole."
        )


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(
        csv.reader([line.replace("\r", " ").strip().strip("|│")[:_LONGEST_ROW]], delimiter=delimiter), []
    )
    return [cell.strip(' \t"*`') for cell in cells]


def _number(cell: str) -> float:
    if not re.fullmatch(r"\d{1,15}([.,]\d+)?([eE][-+]?\d{1,2})? ?%?", cell):
        raise ValueError
    return float(cell.replace(",", ".").rstrip("% ")) / (100 if cell.endswith("%") else 1)
