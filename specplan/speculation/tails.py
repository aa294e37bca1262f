"""Percentiles of a request's times, from the means and variances of their parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specplan.cost.device import Array, Numbers

_TINY = 1e-30


def _normal_quantile(share: Numbers) -> Numbers:
    """Tukey's lambda distribution, which is within 1% of the normal up to the 99.9th percentile."""
    return np.asarray(4.91 * (np.power(share, 0.14) - np.power(1 - share, 0.14)))


def lognormal_quantile(spread: Numbers, share: float) -> Numbers:
    """Over the mean. `spread` is the standard deviation over the mean."""
    variance = np.log1p(np.square(spread))
    return np.asarray(np.exp(_normal_quantile(share) * np.sqrt(variance) - variance / 2))


class Delay(NamedTuple):
    """A time that only `chance` of the requests meet. Its mean and variance are over all of them."""

    mean_s: Numbers
    variance: Numbers = 0.0
    chance: Numbers = 1.0

    def excess_s(self, share: float) -> Array:
        """Its quantile less its mean. Where it is met it is taken to have a gamma distribution."""
        mean_s, chance = np.maximum(self.mean_s, 0), np.clip(self.chance, _TINY, 1)
        ninth = np.maximum((self.variance / (mean_s**2 + _TINY) + 1) * chance - 1, 0) / 9
        ninth = np.minimum(ninth, 0.5)  # Wilson and Hilferty's cube fails for a more skewed one
        among_met = np.maximum(1 - (1 - share) / chance, 0)
        root = np.maximum(1 - ninth + _normal_quantile(among_met) * np.sqrt(ninth), 0)
        return np.asarray(np.where(among_met > 0, mean_s / chance * root**3, 0) - mean_s)


@dataclass(frozen=True, slots=True)
class Tails:
    """What makes one request's times differ from the means."""

    prompt_excess_s: Callable[[float], Numbers]
    """How much longer than the mean a prompt at some quantile takes."""
    first_token: tuple[Delay, ...]
    """The waits, which are long together: a burst of arrivals lengthens them all."""
    per_token: tuple[Delay, Delay]
    """From the other requests, and from the drafts that are accepted."""
    slowest_token_s: Numbers = np.inf

    def excess_s(self, share: float) -> tuple[Array, Array]:
        """Of the time to the first token, and of the time per token."""
        first = [self.prompt_excess_s(share), sum(delay.excess_s(share) for delay in self.first_token)]
        load, drafts = (delay.excess_s(share) for delay in self.per_token)
        load = np.minimum(load, np.maximum(self.slowest_token_s - self.per_token[1].mean_s, 0))
        return _together(first), _together([load, drafts])


def _together(excesses: list[Numbers]) -> Array:
    """Those of independent parts add as squares. A skewed part's median is below its mean."""
    total = sum(excess * np.abs(excess) for excess in excesses)
    return np.asarray(np.sign(total) * np.sqrt(np.abs(total)))
