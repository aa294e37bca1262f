"""Dates as people write them, in seconds since 1970. One with no zone is taken as UTC."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import repeat
from operator import contains, sub
from typing import Any

import numpy as np

from specplan.core.tables import Floats, numbers

DAY_S = 86_400
DATE_ORDERS = {"month first": (2, 0, 1), "day first": (2, 1, 0), "year first": (0, 1, 2)}
"""The places of the year, the month and the day in a date such as 03/04/26."""
_NUMERIC_DATE = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)")
_CLOCK = re.compile(r"(?m)^([^:\n]*+(?:(?<=\d{4}):\d\d?)?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?)?(.*)")
"""A line up to its hour, the minutes, the seconds, and the rest."""
_DAY = re.compile(
    r"\d{8}T\d{6}|\d\d?([-/.]) ?\w+\1 ?\d\d(\d\d)?$|\d{4}[-/.]\d\d?[-/.]\d|.*[A-Za-z]{3}.* 20\d\d$"
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = _EPOCH.replace(tzinfo=None)
_NO_DATE = datetime(1972, 1, 1)
"""The day of a time that has none. It is of a leap year, for a date with no year."""
NO_DATE_S = (_NO_DATE - _NAIVE_EPOCH).total_seconds()

Readings = dict[str, Floats]
"""Each row's time under each way to read it, such as "day first". The key is "" if there is one way."""


def is_date(cell: Any) -> bool:
    return (
        isinstance(cell, str)
        and len(cell) < 80
        and "\n" not in cell
        and (":" in cell or bool(_DAY.match(cell)))
    )


def dates_s(cells: list[Any], read_others: Callable[[list[Any]], Floats]) -> Readings:
    """`read_others` gets the cells that are no dates, with None for those that are."""
    if cells and is_date(cells[0]):
        with suppress(ValueError, TypeError):
            moments = list(map(datetime.fromisoformat, cells))
            epoch = _EPOCH if moments[0].tzinfo else _NAIVE_EPOCH
            return {"": np.fromiter(map(timedelta.total_seconds, map(sub, moments, repeat(epoch))), float)}
    with suppress(ValueError, TypeError):
        np.fromiter(cells, float, len(cells))
        return {"": read_others(cells)}
    with suppress(TypeError):
        if all(map(contains, cells, repeat(":"))) and "\n" not in "".join(cells):
            return _written_s(cells)
    dated = list(map(is_date, cells))
    others = read_others([None if date else cell for cell, date in zip(cells, dated, strict=True)])
    readings = _written_s([cell if date else "" for cell, date in zip(cells, dated, strict=True)])
    return {order: np.fmax(times_s, others) for order, times_s in readings.items()}


def _written_s(cells: list[str]) -> Readings:
    """dateutil is slow, so it gets each hour once, and the minutes and seconds are added to that."""
    starts, minutes, seconds, ends = zip(*_CLOCK.findall("\n".join(cells)), strict=True)
    minutes_s, within_s = (
        numbers(("0" + " 0".join(part)).replace(",", ".").split()) for part in (minutes, seconds)
    )
    within_s += 60 * minutes_s
    hours = list(zip(starts, map(bool, minutes), ends, strict=True))
    index = {hour: at for at, hour in enumerate(dict.fromkeys(hours))}
    rows = np.fromiter(map(index.__getitem__, hours), int, len(hours))
    texts = [(start + ":00" * has_clock + end)[:80].strip(" '[]") for start, has_clock, end in index]
    orders = DATE_ORDERS if any(map(_NUMERIC_DATE.match, texts)) else [""]
    return {order: np.array([_hour_s(text, order) for text in texts])[rows] + within_s for order in orders}


@lru_cache(maxsize=4096)
def _hour_s(text: str, order: str) -> float:
    from dateutil import parser

    if date := _NUMERIC_DATE.match(text):  # dateutil would swap the day and the month of just some dates
        year, month, day = (int(date.group(1, 3, 4)[at]) for at in DATE_ORDERS[order])
        if (date[2] == "." and order != "day first") or day > 31 or month > 12:
            return math.nan
        text = f"{year + 2000 * (year < 100)}-{month:02}-{day:02}{text[date.end() :]}"
    # Apache puts a colon after the year, Kibana an @, and JavaScript and Go add the zone's name.
    text = re.sub(r"(?<=\d{4}):(?=\d\d?:)|@|\(.*\)|(?<=[-+]\d{4}) [A-Z]+$|GMT(?=[-+])", " ", text)
    try:
        moment: datetime = parser.parse(text, default=_NO_DATE, tzinfos=lambda _, offset: offset or 0)
        return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)).total_seconds()
    except (ValueError, OverflowError):
        return math.nan
