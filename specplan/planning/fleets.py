"""The search behind `capacity`: the fewest replicas of each layout and draft length on one card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specplan.core.records import Record
from specplan.cost.device import Array
from specplan.setup.setup import Setup
from specplan.speculation.arrivals import Arrivals
from specplan.speculation.prediction import Mask, Prediction
from specplan.speculation.round import at
from specplan.speculation.steady_state import PREFILL_BUSY_SHARE, Served

HOURS_A_MONTH = 730
_EMPTIEST = 0.05
"""No goal is met by replicas that have a request for less than this share of the time."""
_FULLEST = 0.99
_OF_A_LAYOUT = ("tp", "ep", "attention_dp", "layer_split")
_COUNTS_AT_ONCE = 6
_FRONTIER_LOADS = 24
_FRONTIER_STEP = 1.12
"""Neighbouring points of the frontier differ by about this factor, in one speed or the other."""


class Fleet(Record):
    """Equal replicas of one server, among which requests are spread at random, and what they achieve."""

    gpu: str
    gpus: int
    """All of them, with those that only prefill."""
    gpus_range: tuple[int, int | None] | None = None
    """80%, from our error on this card and the acceptance's. It ends in None if a goal may be missed."""
    prefill_gpus: int
    replicas: int
    tp: int
    layer_split: int = 1
    """A replica has `tp` times `layer_split` GPUs."""
    ep: int
    attention_dp: int
    batch: int
    """The mean number of requests in flight on one replica, rounded up, and at most those that may run."""
    draft_length: int
    time_per_token_s: float
    time_to_first_token_s: float
    tokens_per_s_per_gpu: float
    """Output tokens. The headroom, and GPUs that rounding up leaves partly idle, count in full."""
    cost_per_million_tokens: float | None
    """Dollars for a million output tokens, their prompts included. None with no price."""
    # A result that an earlier release stored lacks these.
    cost_per_month: float | None = None
    tree_tokens: int | None = None
    """None for a chain of drafts."""
    requests_per_s: float | None = None
    """For one replica."""
    utilization: float | None = None
    """That rate over the greatest that the replica carries."""
    time_per_token_p99_s: float | None = None
    time_to_first_token_p99_s: float | None = None
    time_per_token_percentile_s: float | None = None
    """At the `percentile` that was given."""
    time_to_first_token_percentile_s: float | None = None


class Goals(NamedTuple):
    token_s: float
    first_token_s: float
    """Each is infinite where there is no such goal."""
    percentile: float | None
    headroom: float

    @property
    def fullest(self) -> float:
        return min(1 - self.headroom, _FULLEST)

    def overshoot(self, served: Served) -> Array:
        """The time over the goal that it is furthest from meeting. At most 1 where all are met."""
        first_token_s, token_s = served.times_at(self.percentile)
        return np.maximum(token_s / self.token_s, first_token_s / self.first_token_s)

    def eased(self, factor: float) -> "Goals":
        return self._replace(token_s=factor * self.token_s, first_token_s=factor * self.first_token_s)


@dataclass(frozen=True)
class Replica:
    """One layout, with its drafter or without. Its arrays follow the draft lengths."""

    setup: Setup

    @cached_property
    def _alone(self) -> Prediction:
        return self.predict(1e-9)

    @property
    def arrivals(self) -> Arrivals:
        assert self._alone.arrivals
        return self._alone.arrivals

    @property
    def runs(self) -> Mask:
        return self._alone.runs

    def predict(self, requests_per_s: float) -> Prediction:
        setup = self.setup.with_load(requests_per_s=requests_per_s)
        return setup.predict(setup.lengths() if setup.drafter else [])

    def prefill_gpus(self, rate: float, goals: Goals) -> Array:
        """Whole servers of the same layout, which keep the headroom too."""
        each, gpus = self._alone.served.prefill_gpus / 1e-9, self.setup.layout.gpus
        return np.asarray(np.ceil(rate * each * max(PREFILL_BUSY_SHARE / goals.fullest, 1) / gpus) * gpus)

    def most_replicas(self, rate: float) -> Array:
        return np.ceil(rate * self.arrivals.alone_s / _EMPTIEST)

    def fewest_gpus(self, rate: float, goals: Goals, most_gpus: float) -> Array:
        """Infinite at a length that misses the goals on `most_gpus`."""
        gpus, prefill = self.setup.layout.gpus, self.prefill_gpus(rate, goals)
        low = np.ceil(rate / (goals.fullest * self.arrivals.most_per_s))
        high = np.minimum(np.maximum(self.most_replicas(rate), low), np.floor((most_gpus - prefill) / gpus))
        found = np.full(low.shape, np.inf)
        # Times fall as replicas are added, so a few counts at a time narrow down the first that is enough.
        while (open_ := self.runs & (low <= high)).any():
            counts = np.geomspace(low, np.maximum(high, low), _COUNTS_AT_ONCE).round()
            met = goals.overshoot(self.arrivals.serve(rate / counts)) <= 1
            found = np.minimum(found, np.where(met & open_, counts, np.inf).min(axis=0))
            high = np.minimum(high, found.min() + (prefill[found.argmin()] - prefill) // gpus)
            low, high = np.where(met, low - 1, counts).max(axis=0) + 1, np.minimum(high, found - 1)
        return np.asarray(found * gpus + prefill)

    def fleet(self, served: Served, index: int, rate: float, goals: Goals) -> Fleet:
        """One replica at `rate`, with its share of the prefill GPUs."""
        layout, prefill = self.setup.layout, at(served.prefill_gpus, index)
        first_token_p99_s, token_p99_s = served.times_at(99)
        first_token_s, token_s = served.times_at(goals.percentile)
        return Fleet(
            gpu=self.setup.profile.name,
            gpus=layout.gpus + int(np.ceil(prefill)),
            prefill_gpus=int(np.ceil(prefill)),
            replicas=1,
            tp=layout.tp,
            layer_split=layout.layer_split,
            ep=layout.ep,
            attention_dp=layout.attention_dp,
            batch=int(np.ceil(at(np.minimum(served.concurrent, self.arrivals.places), index))),
            draft_length=self._alone.lengths[index % len(self._alone.lengths)],
            time_per_token_s=at(served.time_per_token_s, index),
            time_to_first_token_s=at(served.time_to_first_token_s, index),
            tokens_per_s_per_gpu=at(served.tokens_per_s, index) / (layout.gpus + prefill),
            cost_per_million_tokens=None,
            tree_tokens=self.setup.server.tree_tokens,
            requests_per_s=rate,
            utilization=at(served.utilization, index),
            time_per_token_p99_s=at(token_p99_s, index),
            time_to_first_token_p99_s=at(first_token_p99_s, index),
            time_per_token_percentile_s=goals.percentile and at(token_s, index),
            time_to_first_token_percentile_s=goals.percentile and at(first_token_s, index),
        )


def _priced(fleet: Fleet, price: float | None) -> Fleet:
    if price is None:
        return fleet
    per_million = 1e6 * price / (3600 * fleet.tokens_per_s_per_gpu)
    costs = {"cost_per_million_tokens": per_million, "cost_per_month": fleet.gpus * price * HOURS_A_MONTH}
    return fleet.model_copy(update=costs)


@dataclass(frozen=True)
class Search:
    """The layouts of one card that hold a request. Each is costed only when it could be the answer."""

    replicas: Sequence[Replica]
    price: float | None = None

    @staticmethod
    def of(setups: Sequence[Setup], price: float | None = None) -> "Search":
        held = [one for one in setups if one.server.memory.sequences(one.context) >= one.load.streams]
        return Search([Replica(one) for one in sorted(held, key=lambda one: one.layout.gpus)], price)

    def count(self, rate: float, goals: Goals, *, slower: float = 1, most: float = np.inf) -> int | None:
        """The fewest GPUs, if they are at most `most`. Every time may be taken as `slower` times as long."""
        found = None
        for one in self.replicas:
            if one.setup.layout.gpus <= most:
                gpus = one.fewest_gpus(slower * rate, goals.eased(1 / slower), most).min()
                if np.isfinite(gpus):
                    found, most = int(gpus), gpus - 1
        return found

    def accepting_less(self) -> "Search":
        """At the low end of the acceptance's range."""

        def lowered(one: Replica) -> Replica:
            known = one.setup.expectation
            if not (known and known.spread):
                return one
            return Replica(replace(one.setup, expectation=replace(known, curve=known.spread[0])))

        return replace(self, replicas=[*map(lowered, self.replicas)])

    def cheapest(self, rate: float, goals: Goals) -> Fleet | None:
        """The fewest GPUs, and of those the fastest whole request at the length that `recommend` prefers."""
        if (gpus := self.count(rate, goals)) is None:
            return None
        fleets = [self._on(one, gpus, rate, goals) for one in self.replicas if one.setup.layout.gpus <= gpus]
        tokens = max((self.replicas[0].setup.load.output_tokens or 1) - 1, 1)
        return min(
            filter(None, fleets), key=lambda one: one.time_to_first_token_s + tokens * one.time_per_token_s
        )

    def _on(self, one: Replica, gpus: int, rate: float, goals: Goals) -> Fleet | None:
        enough, prefill = one.fewest_gpus(rate, goals, gpus) == gpus, one.prefill_gpus(rate, goals)
        if not enough.any():
            return None
        prefill_gpus = int(prefill[enough].min())
        replicas = (gpus - prefill_gpus) // one.setup.layout.gpus
        prediction = one.predict(rate / replicas)
        index = int(prediction.best(enough & (prefill == prefill_gpus)))
        fleet = one.fleet(prediction.served, index, rate / replicas, goals)
        per_gpu = replicas * at(prediction.served.tokens_per_s, index) / gpus
        whole = {
            "gpus": gpus,
            "prefill_gpus": prefill_gpus,
            "replicas": replicas,
            "tokens_per_s_per_gpu": per_gpu,
        }
        return _priced(fleet.model_copy(update=whole), self.price)

    def least_overshoot(self, rate: float | None, goals: Goals) -> tuple[float, Fleet | None]:
        """On the emptiest replicas that are planned, and the one that comes that near."""
        least, fleet = np.inf, None
        for one in self.replicas:
            rates = rate / one.most_replicas(rate) if rate else _EMPTIEST / one.arrivals.alone_s
            served = one.arrivals.serve(rates)
            misses = np.where(one.runs, goals.overshoot(served), np.inf)
            if misses[index := int(misses.argmin())] < least:
                least, fleet = (
                    misses[index],
                    _priced(one.fleet(served, index, rates[index], goals), self.price),
                )
        return float(least), fleet

    def frontier(self, goals: Goals) -> list[Fleet]:
        """Single replicas, from the fastest for each user to the most tokens for each GPU."""
        loaded, columns = [], []
        for place, one in enumerate(self.replicas):
            fullest = goals.fullest * one.arrivals.most_per_s
            # They crowd towards both ends, where one speed or the other changes fastest.
            shares = np.linspace(0, 1, _FRONTIER_LOADS // 2 + 1)[1:, None]
            emptiest = np.minimum(0.5 / one.arrivals.alone_s, fullest * shares[0])
            rates = np.vstack([np.geomspace(emptiest, fullest / 2, len(shares)), fullest * (1 + shares) / 2])
            served = one.arrivals.serve(rates)
            per_gpu = served.tokens_per_s / (one.setup.layout.gpus + served.prefill_gpus)
            indices = np.arange(rates.size).reshape(rates.shape)
            wanted = one.runs & (np.greater(indices[0], 0) == bool(one.setup.drafter))
            values = np.stack([place + 0 * rates, indices, rates, served.time_per_token_s, per_gpu])
            loaded.append(served)
            columns.append(values[..., wanted].reshape(len(values), -1))
        if not any(column.size for column in columns):
            return []
        points = np.hstack(columns)
        points = points[:, np.argsort(points[3], kind="stable")]
        record = np.maximum.accumulate(points[4])
        front = points[:, np.append(True, record[1:] > record[:-1])]
        # Both speeds change monotonically along the front, so their product measures the distance on it.
        steps = np.floor(np.log(front[3] * front[4]) / np.log(_FRONTIER_STEP**2))
        shown = np.append(steps[1:] > steps[:-1], True) | (np.arange(len(steps)) == 0)
        return [
            _priced(self.replicas[int(place)].fleet(loaded[int(place)], int(index), rate, goals), self.price)
            for place, index, rate in front[:3, shown].T
        ]

    def setup_of(self, fleet: Fleet) -> Setup:
        """One of its replicas, at its share of the rate."""
        setup = next(
            one.setup
            for one in self.replicas
            if one.setup.server.tree_tokens == fleet.tree_tokens
            and all(getattr(one.setup.layout, key) == getattr(fleet, key) for key in _OF_A_LAYOUT)
        )
        return setup.with_load(requests_per_s=fleet.requests_per_s)
