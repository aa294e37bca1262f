"""Request rates from a log's times, of which only a count for each second is kept."""

import math
from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np

from specplan.core.tables import Floats
from specplan.engines.readers.requests.clocks import Clock, NoRateError
from specplan.engines.readers.requests.dates import DATE_ORDERS, DAY_S, Readings

_MOST_TICKS = 2**17
_TICKS_S = (1, 10, 60, 3600, DAY_S)
"""Arrivals are counted by the first of these that gives few enough counts."""
_PEAK_WINDOWS_S = (60, 10)
"""The peak is taken over the first of these that fits into the log twice."""
_LIKELY_PER_S = (1 / 3600, 500)
"""Times with no unit are read in the one that gives a mean rate between these, if no other could be meant."""
_POSSIBLE_PER_S = 20_000
"""Up to this a rate could be meant, if the log then lasts 1 s, or 10 s where its times have fractions."""


class Histogram:
    """How often each value occurs."""

    def __init__(self) -> None:
        self._parts: list[tuple[Floats, Floats]] = [(np.empty(0), np.empty(0))]

    def add(self, values: Floats, counts: Floats) -> None:
        self._parts.append((values, counts))
        if len(self._parts) > 32:
            self.merged()

    def merged(self, step: float = 0) -> tuple[Floats, Floats]:
        """The values in order, each rounded down to a multiple of any `step`, and their counts."""
        values, counts = map(np.concatenate, zip(*self._parts, strict=True))
        values, index = np.unique(values // step * step if step else values, return_inverse=True)
        self._parts = [(values, np.bincount(index, counts, len(values)).astype(float))]
        return self._parts[0]

    def __len__(self) -> int:
        """The distinct values, when they were last merged."""
        return len(self._parts[0][0])


class Series:
    """The arrivals under one reading of the times."""

    def __init__(self) -> None:
        self.ticks, self.tick_s = Histogram(), 1
        self.first_s, self.last_s, self.requests = math.inf, -math.inf, 0.0

    def add(self, times_s: Floats, requests: Floats) -> None:
        known = np.isfinite(times_s)
        times_s, requests = times_s[known], requests[known]
        self.ticks.add((times_s + 1e-3) // self.tick_s * self.tick_s, requests)  # days in floats fall short
        if len(self.ticks) > _MOST_TICKS:
            self.tick_s = next((tick for tick in _TICKS_S if tick > self.tick_s), 10 * self.tick_s)
            self.ticks.merged(self.tick_s)
        self.first_s, self.last_s = times_s.min(initial=self.first_s), times_s.max(initial=self.last_s)
        self.requests += requests.sum()

    @property
    def span_s(self) -> float:
        return self.last_s - self.first_s

    @property
    def step_s(self) -> float:
        """The longest step of which every gap between two times is a multiple. 0 for a single time."""
        return float(np.gcd.reduce(np.diff(self.ticks.merged()[0]).astype(np.int64), initial=0))

    def rates(self) -> dict[str, Any]:
        """The fields of `Traffic` that follow from a time for each request."""
        seconds, counts = self.ticks.merged()
        step_s = float(min(np.diff(seconds), default=0))
        is_coarse = step_s >= 60 and self.requests >= 2 * len(seconds)  # whole minutes, or hours
        if not self.span_s > 0 or (is_coarse and (step_s > 3600 or len(seconds) < 3)):
            raise NoRateError("its times are too coarse to show the peak. Give them to the second.")
        if is_coarse:  # the log may start and end within a step
            rate, window_s = counts[1:-1].sum() / (self.span_s - step_s), step_s
        else:
            rate = (self.requests - 1) / self.span_s
            window_s = next((window for window in _PEAK_WINDOWS_S if 2 * window <= self.span_s), 0)
        rates = {"duration_s": self.span_s, "requests_per_s": rate}
        if window_s:
            before = np.append(0, counts.cumsum())
            busiest = (before[np.searchsorted(seconds, seconds + window_s)] - before[:-1]).max()
            rates |= {"peak_requests_per_s": max(busiest / window_s, rate), "peak_window_s": window_s}
        return rates

    def rates_of_totals(self, bucket_s: float, place: str) -> dict[str, Any]:
        """Likewise, for rows that each total the requests of `bucket_s` seconds."""
        duration_s = self.span_s + bucket_s
        rates = {"duration_s": duration_s, "requests_per_s": self.requests / duration_s}
        if bucket_s > 3600:
            problem = f"{place} has totals of {bucket_s / 3600:,.0f} hours, which hide the peak."
            return rates | {"rate_problem": f"{problem} Export them by the minute."}
        return rates | {
            "peak_requests_per_s": self.ticks.merged()[1].max() / bucket_s,
            "peak_window_s": bucket_s,
        }


class Arrivals:
    """Counts them under each reading of the times, and lets the whole log decide between those."""

    def __init__(self) -> None:
        self._series: defaultdict[str, Series] = defaultdict(Series)
        self._requests = 0.0

    def add(self, readings: Readings, requests: Floats) -> None:
        self._requests += requests.sum()
        if "" in readings and self._series.keys() & DATE_ORDERS.keys():
            readings = dict.fromkeys(DATE_ORDERS, readings[""])
        elif "" not in readings and "" in self._series:
            sure = self._series.pop("")
            self._series |= {order: deepcopy(sure) for order in readings}
        for reading, times_s in readings.items():
            self._series[reading].add(times_s, requests)

    def settled(self, clock: Clock) -> tuple[str, Series]:
        """The one way to read the times that makes sense, and the arrivals under it."""
        if clock.problem:
            raise NoRateError(clock.problem)
        most = max(series.requests for series in self._series.values())
        if most < self._requests:
            raise NoRateError(f"some dates in {clock.title} have the day first, and some the month. Use one.")
        spans = {name: series.span_s for name, series in self._series.items() if series.requests == most}
        likely = [min(spans, key=spans.__getitem__)]
        if len(set(spans.values())) > 1 and clock.units:
            low, high = _LIKELY_PER_S
            rates = {unit: (most - 1) / span_s for unit, span_s in spans.items()}
            least_s = 1 if clock.is_whole else 10
            likely = [
                unit
                for unit, rate in rates.items()
                if low <= rate <= (_POSSIBLE_PER_S if spans[unit] >= least_s else high)
            ]
            if len(likely) != 1 or rates[likely[0]] > high:
                raise NoRateError(
                    f"{clock.name} could be in {' or '.join(likely if likely[1:] else spans)}. End its name "
                    "with the unit, as in timestamp_s or timestamp_ms."
                )
        # Days that follow each other would be a month apart in another order.
        elif (
            len(set(spans.values())) > 1
            and np.diff(self._series[likely[0]].ticks.merged()[0]).max(initial=0) > 4 * DAY_S
        ):
            raise NoRateError(f"the dates in {clock.title} could be {' or '.join(spans)}. Write 2026-03-04.")
        return likely[0], self._series[likely[0]]
