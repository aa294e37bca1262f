"""A log's times in seconds: which column holds them, and each way in which its cells could be meant."""

import math
import re
from typing import Any

import numpy as np

from specplan.core.tables import EITHER_MARK, Floats, decimal_mark, numbers, other_mark
from specplan.engines.readers.requests.columns import BURSTGPT, MOONCAKE, Chunk, Mask
from specplan.engines.readers.requests.dates import DAY_S, NO_DATE_S, Readings, dates_s, is_date
from specplan.engines.readers.requests.names import TIME_UNIT, Kind, bare, meaning, named

_SAMPLE_ROWS = 500
_FINE_UNITS_S = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_UNITS_S = _FINE_UNITS_S | {"minutes": 60.0, "hours": 3600.0, "spreadsheet days": float(DAY_S)}
_UNIT_STARTS = ("s", "ms|mil", "us|mic", "n", "min", "h")
_SPREADSHEET_DAYS = (42_000, 55_000)
"""A spreadsheet counts days from 1900. These are the years 2015 to 2050."""
_CENTURY_S, _RECENT_S = (1e9, 4e9), (1.67e9, 1.9e9)
"""Since 1970: the years 2001 to 2096, and 2023 to 2030."""
_PACKED_DATE = re.compile(r"20[12]\d[01]\d[0-3]\d(\d\d){0,3}")
_VAGUE, _BUCKET, _END, _UNNAMED = 3, 4, 5, 6
"""The ranks of names such as `time` and `minute`, of a request's end, and of any other column of dates."""


class NoRateError(Exception):
    """The times give no rate that a fleet could be sized from. The message has the cause and the remedy."""


class Clock:
    """Reads one column of times, a chunk after another. Its first cells show what kind of time it holds."""

    def __init__(self, name: str, rank: int, chunk: Chunk, rows: Mask) -> None:
        self.name, self.problem = name, ""
        self.units: dict[str, float] = {}
        """Those that it could be in. Empty for dates, and for numbers that count from 1970."""
        self.bucket_s = 0.0
        """From a row's start to its end, if that is the same whole number of minutes in all."""
        self._mark: str | None = None
        self._has_plain = False
        self._date = ""
        self._last_s: Floats | None = None
        """The latest time of day, where there are no dates."""
        cells = [chunk.columns[name][row] for row in np.flatnonzero(rows)[:_SAMPLE_ROWS]]
        cells = [cell for cell in cells if cell not in (None, "")]
        values = self._sample(cells, chunk)
        steps = np.diff(values)
        rising = max((steps >= 0).sum(), (steps <= 0).sum()) / len(steps) if len(steps) else 1
        is_ordered = rising >= 0.85 or abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.9
        self.span = float(np.ptp(values)) if len(values) else 0
        self.is_whole = not (values % 1).any()
        self._is_recent = not self.units and len(values) > 0 and np.median(values) > _CENTURY_S[0]
        if len(values) <= len(cells) / 2 or all(_PACKED_DATE.fullmatch(str(cell)) for cell in cells):
            self.problem = f"{name} holds no times that can be read. Write them as 2026-03-04 23:59:58."
        elif self._last_s is not None and not (
            is_ordered and any(str(cell).count(":") > 1 for cell in cells)
        ):
            self.problem = f"{name} has no dates, and lacks seconds or an order. Write 2026-03-04 23:59:58."
        elif (
            self.units
            and "spreadsheet days" not in self.units
            and not _could_arrive(name, rank, is_ordered, rising)
        ):
            self.problem = f"{name} may be no time of arrival. If it is, name it arrival_s or arrival_ms."
        step_s = np.diff(np.unique(values)).min(initial=math.inf) * min(self.units.values(), default=1)
        self.doubts = (
            step_s >= DAY_S or bool(self.problem),
            rank == _UNNAMED,
            step_s >= 60 and len(np.unique(values)) < len(values) / 2,
            not is_ordered and rank > 1,
            len(self.units) > 1,
            rank,
            name.count("."),
        )
        """The gravest first."""

    @property
    def title(self) -> str:
        return f"{self._date} + {self.name}" if self._date else self.name

    def read(self, chunk: Chunk) -> Readings:
        if self.units:
            values = self._numbers(chunk.first_of([self.name]), chunk.delimiter)
            return {unit: values * unit_s for unit, unit_s in self.units.items()}
        # In JSON, the rows of another API have their time in another field.
        others = [name for name, rank in named(Kind.TIME, chunk.columns).items() if rank < _BUCKET]
        cells = chunk.first_of([self.name, *(others if self._is_recent else ())])
        if self._date:
            days = (re.sub(r"[T ]0?0:00.*", "", str(day)) for day in chunk.first_of([self._date]))
            cells = [f"{day} {cell}" for day, cell in zip(days, cells, strict=True)]
        readings = self._absolute(cells, chunk.delimiter)
        for times_s in readings.values():
            if self._is_recent:  # 1970 and 9999 stand for no time
                times_s[(times_s < _CENTURY_S[0]) | (times_s > _CENTURY_S[1])] = np.nan
            elif self._last_s is not None:  # a step back of over half a day is midnight
                known = np.isfinite(times_s)
                unwrapped = np.unwrap(np.append(self._last_s, times_s[known]), period=DAY_S)
                times_s[known], self._last_s = unwrapped[len(self._last_s) :], unwrapped[-1:]
        return readings

    def _sample(self, cells: list[Any], chunk: Chunk) -> Floats:
        """The times in `cells`, which settle the column's units, or where its dates are."""
        values = self._numbers(cells, chunk.delimiter)
        values = values[np.isfinite(values)]
        if len(values) > len(cells) / 2 and (units := _units(self.name, values, chunk)):
            self.units = {unit: _UNITS_S[unit] for unit in units}
            return values
        values = min(self._absolute(cells, chunk.delimiter).values(), key=lambda times: np.isnan(times).sum())
        values = values[np.isfinite(values)]
        if len(values) and (values // DAY_S == NO_DATE_S // DAY_S).all():
            dates = (name for name, cells in chunk.columns.items() if is_date(cells[0]) and name != self.name)
            self._date = next((name for name in dates if re.search("date|day|datum", bare(name))), "")
            self._last_s = None if self._date else np.empty(0)
        return values

    def _numbers(self, cells: list[Any], delimiter: str) -> Floats:
        """Beside 800, the mark in 1,000 is between thousands. So is a comma, where commas part the cells."""
        if self._mark is None and (texts := [cell.strip() for cell in cells if isinstance(cell, str)]):
            marked = [text for text in texts if "." in text or "," in text]
            self._has_plain = self._has_plain or any(text.isdigit() and text != "0" for text in texts)
            self._mark = decimal_mark(marked[:_SAMPLE_ROWS])
            if not self._mark and (either := list(filter(None, map(EITHER_MARK.fullmatch, marked)))):
                first, mark = either[0].group(0, 1)
                ends_in_0 = any(match[0].endswith("0") for match in either)
                is_group = mark == delimiter or (self._has_plain and ends_in_0)
                self._mark = other_mark(mark) if is_group else mark
                if not is_group and _named_unit(self.name) != "seconds" and (mark, delimiter) != (".", ","):
                    self.problem = f"{self.name} has {first}, which may be ones or thousands. Drop the mark."
        return numbers(cells, self._mark or ".")

    def _absolute(self, cells: list[Any], delimiter: str) -> Readings:
        return dates_s(cells, lambda others: _since_1970_s(self._numbers(others, delimiter)))


def _could_arrive(name: str, rank: int, is_ordered: bool, rising: float) -> bool:
    """A `time` that goes up and down is a duration, and an `hour` that does is that of the day."""
    return rank < _VAGUE or (is_ordered if rank == _VAGUE else rising == 1 and bool(_named_unit(name)))


def _scale(values: Floats) -> Floats:
    """The place in `_FINE_UNITS_S` of the unit in which each value is nearest to a time since 1970."""
    with np.errstate(all="ignore"):
        return np.asarray(np.clip(np.floor(np.log10(values / 1e8) / 3), 0, 3))


def _since_1970_s(values: Floats) -> Floats:
    seconds = values / 1000.0 ** _scale(values)
    return np.where((seconds > _CENTURY_S[0]) & (seconds < _CENTURY_S[1]), seconds, np.nan)


def _named_unit(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("µ", "u").replace("μ", "u")
    match = re.search(rf"(?<![a-z])({TIME_UNIT})\W*$", words)
    starts = zip(_UNIT_STARTS, _UNITS_S, strict=False)
    return next((unit for start, unit in starts if match and re.match(start, match[1])), None)


def _units(name: str, values: Floats, chunk: Chunk) -> list[str]:
    """The units that numbers could be in, by their size, their column's name or a public trace's layout."""
    unit, columns = _named_unit(name), chunk.columns.keys()
    seconds = _since_1970_s(values)
    if np.isfinite(seconds).mean() > 0.8 and np.nanmax(seconds) < 1.2 * np.nanmin(seconds):
        by_size = list(_FINE_UNITS_S)[int(np.nanmedian(_scale(values)))]
        if unit not in _FINE_UNITS_S or unit == by_size:
            return []
        # It may count from a machine's start, or have the wrong name.
        return [str(unit), by_size] if _RECENT_S[0] < np.nanmin(seconds) < _RECENT_S[1] else [str(unit)]
    if unit:
        return [unit]
    if name == "timestamp" and not chunk.delimiter and {"input_length", "output_length"} <= columns:
        # Mooncake's layout. Bailian's traces have the same, with fractions of seconds.
        if MOONCAKE in columns or (np.ptp(values) > 20 * len(values) and not (values % 1).any()):
            return ["seconds" if (values % 1).any() or "chat_id" in columns else "milliseconds"]
    elif {BURSTGPT, "prompt_size", "num_prefill_tokens"} & columns:  # and Splitwise's, and Vidur's
        return ["seconds"]
    if not _SPREADSHEET_DAYS[0] < values.min() <= values.max() < _SPREADSHEET_DAYS[1]:
        return list(_FINE_UNITS_S)
    return ["spreadsheet days", *(() if re.search("date|day", bare(name)) else _FINE_UNITS_S)]


def find_clock(chunk: Chunk, rows: Mask) -> Clock | None:
    """The column of arrivals, as `rows` show it. Values outrank names: whole days lose to seconds."""
    ranks = named(Kind.TIME, chunk.columns) | dict.fromkeys(named(Kind.END, chunk.columns), _END)
    for name, cells in chunk.columns.items():
        if not meaning(name) and re.fullmatch(
            r".{0,24}\d{4}.{0,12}\d:\d\d.{0,30}", str(cells[rows.argmax()])
        ):
            ranks[name] = _UNNAMED
    clocks = [Clock(name, rank, chunk, rows) for name, rank in ranks.items()] if rows.any() else []
    if not clocks:
        return None
    best, *others = sorted(clocks, key=lambda clock: clock.doubts)
    for other in others:
        if (
            other.doubts == best.doubts
            and other.units == best.units
            and abs(other.span - best.span) > max(other.span, best.span, 120) / 2
        ):
            best.problem = f"{best.name} and {other.name} could both be its times, and disagree. Remove one."
        if ranks[other.name] == _END and not (best.problem or other.problem or best.units or other.units):
            spans_s = other.read(chunk).get("", np.nan) - best.read(chunk).get("", np.full(len(rows), np.nan))
            spans_s = np.unique(np.round(spans_s[rows]))  # a bucket may end a second before the next
            if len(spans_s) == 1 and spans_s[0] > 0 and spans_s[0] % 60 in (0, 59):
                best.bucket_s = 60.0 * round(spans_s[0] / 60)
    return best
