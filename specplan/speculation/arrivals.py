"""A server under random (Poisson) arrivals.

With n requests running, they end at the rate that `steady_state` gives for a fixed n. So n is a birth-death
chain, whose distribution is a product, and a request's times are means over it. The passes are costed once
for every n, and any rate then takes only sums. docs/dev/cost-model.md works through the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from specplan.cost.device import Array, Numbers
from specplan.speculation.steady_state import LoadedServer, Served, Steps
from specplan.speculation.tails import Delay, Tails

USUAL_HEADROOM = 0.15
"""Of the greatest rate. Nearer to it, times rise so steeply that our error in a step decides them."""
_COUNT_STEP = 1.05
"""Between the numbers of running requests that are costed. The chain is interpolated between them."""
_FULLEST = 0.995
"""A rate that cannot be carried is costed at this share of the greatest, so that the arrays stay finite."""


@dataclass(frozen=True)
class Arrivals:
    """The private arrays are over [number running, length]."""

    loaded: LoadedServer
    places: Array
    """At each length, the most requests that run at once."""
    _prompt_excess_s: dict[float, Numbers] = field(default_factory=dict)

    @cached_property
    def most_per_s(self) -> Array:
        """The greatest rate that it carries."""
        return np.asarray(self._ending_per_s[-1])

    @property
    def alone_s(self) -> Array:
        """For how long a request keeps a server that has no other."""
        return np.asarray(self._held_s[0])

    def serve(self, requests_per_s: Numbers) -> Served:
        """The last axis of `requests_per_s` follows the lengths, or has one entry for all of them."""
        loaded, requests = self.loaded, self.loaded.requests
        utilization = requests_per_s / self.most_per_s
        full = np.minimum(utilization, _FULLEST)
        rate = full * self.most_per_s
        seen, idle, crowded = self._distribution(rate, full)

        def mean(values: Numbers) -> Array:
            return np.asarray((seen * values).sum(axis=-2))

        running, decode_s = mean(self._counts), mean(self._decode_s)
        count_variance = mean(self._decode_s**2) - decode_s**2
        sensitivity = np.maximum((mean(self._counts**2) - running**2) / np.maximum(running - 1, 1e-9), 1)
        # Erlang's wait for a place, scaled by how evenly the places free up (Allen and Cunneen).
        queue_s = crowded / (self.most_per_s - rate) * (1 + requests.output_spread**2) / 2
        queue = Delay(queue_s, queue_s**2 * (2 / np.maximum(crowded, 1e-12) - 1), crowded)
        prompt_s, prefill_gpus = mean(self._prompt_s), 0 * rate
        if (steps := self._steps) is None:
            wait = loaded.wait_elsewhere(prompt_s, running + rate * prompt_s)
            round_s, chunks_s, lead_s = decode_s / loaded.rounds, 0 * rate, 0 * rate
            prefill_gpus = loaded.prefill_gpus(prompt_s, rate)
        else:
            round_s, chunks_s = mean(steps.round_s), mean(steps.chunks_s)
            wait, lead_s = self._before_prefill(
                rate, 1 - idle, round_s, chunks_s, prompt_s, mean(steps.own_group)
            )
            # The prompts that arrive during that wait are read while the request decodes, as far as
            # its steps have room: the backlog takes at most half of it, since the room comes and goes.
            backlog_s = rate * chunks_s * wait.mean_s * sensitivity * (1 - crowded)
            room_s = np.maximum(mean(self._slowest_s) - decode_s, 1e-12) if loaded.mixes_prefill else np.inf
            decode_s = decode_s + backlog_s / (1 + 2 * backlog_s / room_s)
        first_token_s = loaded.front_end_s(requests) + queue_s + lead_s + wait.mean_s + prompt_s
        return Served(
            requests,
            concurrent=rate * (first_token_s + decode_s),
            cached=running,
            running=running,
            time_per_token_s=decode_s / requests.decoded_tokens,
            time_to_first_token_s=first_token_s,
            tokens_per_s=rate * requests.output_tokens,
            prefill_gpus=prefill_gpus,
            decoding_share=np.minimum(loaded.rounds * round_s / (first_token_s - queue_s + decode_s), 1),
            tails=lambda: Tails(
                self._long_prompt(mean),
                (queue, wait, _in_flight(round_s, (1 - idle) * (steps is not None))),
                loaded.token_delays(
                    decode_s,
                    self._decode_s[0] / loaded.rounds,
                    chunks_s,
                    running - 1,
                    count_variance,
                    np.minimum(rate * chunks_s, _FULLEST),
                ),
                np.minimum(
                    self._slowest_s, self._decode_s * (1 + requests.prompt_spread + requests.output_spread)
                ).max(axis=0)
                / requests.decoded_tokens,
            ),
            utilization=utilization,
            sensitivity=sensitivity,
        )

    def _distribution(self, rate: Array, full: Array) -> tuple[Array, Array, Array]:
        """The share of requests that run among each number, that find none, and that find no place."""
        logs = self._counts * np.log(rate)[..., None, :] - self._log_product
        peak = np.maximum(logs.max(axis=-2), 0)
        each = np.exp(logs - peak[..., None, :])
        chances = each * self._widths
        queued = each[..., -1, :] * full / (1 - full)  # past the last place, the chain is geometric
        chances[..., -1, :] += queued
        idle = np.exp(-peak)
        total = idle + chances.sum(axis=-2)
        seen = chances * self._ending_per_s
        return seen / seen.sum(axis=-2, keepdims=True), idle / total, (each[..., -1, :] + queued) / total

    def _before_prefill(
        self, rate: Array, busy: Array, round_s: Array, chunks_s: Array, prompt_s: Array, own_group: Array
    ) -> tuple[Delay, Array]:
        """The wait for other prompts, and what the rounds around a request's own add to its first token."""
        loaded, requests = self.loaded, self.loaded.requests
        full_steps = loaded.full_steps(requests)
        own_steps, mixed_s = np.ceil(full_steps), loaded.mixes_prefill * round_s
        prefilling = np.minimum(rate * chunks_s, _FULLEST)
        # The group's token budget is a queue, in which a prompt is served for its chunks and their rounds.
        service_s = prompt_s - (own_steps - full_steps) * mixed_s
        in_group = rate * full_steps * mixed_s / loaded.server.layout.attention_dp
        own = np.minimum(prefilling * own_group + in_group, _FULLEST)
        # Later prompts join its last step, where the budget has room. Other groups' only delay it.
        joining = np.maximum(1 - full_steps, 0) * own / (1 + own)
        wait_s = (
            own * service_s * (1 + joining) / (1 - own) + prefilling * (1 - own_group) * service_s / own_steps
        )
        wait = loaded.wait_for_prompts(
            wait_s * (1 + requests.prompt_spread**2) / 2, np.maximum(own, prefilling)
        )
        step_s = np.minimum(round_s / (1 - prefilling), round_s + service_s / full_steps)
        return wait, busy * loaded.steps_ahead * step_s + np.maximum(1 - full_steps, 0) * (step_s - round_s)

    def _long_prompt(self, mean: Callable[[Numbers], Array]) -> Callable[[float], Numbers]:
        def excess_s(share: float) -> Numbers:
            if share not in self._prompt_excess_s:
                one, round_s = (self._steps.one, self._steps.round_s) if self._steps else (None, 0.0)
                self._prompt_excess_s[share] = self.loaded.prompt_excess_s(
                    one, round_s, self._prompt_s, share
                )
            return mean(self._prompt_excess_s[share])

        return excess_s

    @cached_property
    def _counts(self) -> Array:
        """Every whole number at first, and then sparser. Each length stops at its own places."""
        steps = np.arange(np.log(self.places.max()) / np.log(_COUNT_STEP) + 1)
        return np.asarray(np.minimum(np.unique(np.ceil(_COUNT_STEP**steps))[:, None], self.places))

    @cached_property
    def _gaps(self) -> Array:
        return np.diff(self._counts, axis=0, prepend=0)

    @cached_property
    def _widths(self) -> Array:
        """The whole numbers that each of `_counts` stands for."""
        return (self._gaps + np.diff(self._counts, axis=0, append=self._counts[-1:] + 1)) / 2

    @cached_property
    def _log_product(self) -> Array:
        """Of the rates at which requests end, over every whole number up to each of `_counts`."""
        logs = np.log(self._ending_per_s)
        rise = np.diff(logs, axis=0, prepend=logs[:1])
        return np.cumsum(self._gaps * logs - (self._gaps - 1) / 2 * rise, axis=0)

    @cached_property
    def _steps(self) -> Steps | None:
        """None where other GPUs prefill."""
        return None if self.loaded.server.layout.disaggregated else self.loaded.steps(self._counts)

    @cached_property
    def _held_s(self) -> Array:
        """For how long a request has its place."""
        if self._steps:
            return self._steps.prefill_s + self._steps.decode_s
        return self.loaded.rounds * self.loaded.round_at(self._counts)[0]

    @cached_property
    def _slowest_s(self) -> Numbers:
        """Decoding, if every step carried all the prompt tokens that it can."""
        loaded = self.loaded
        if not (self._steps and loaded.mixes_prefill):
            return np.inf
        full_steps = loaded.full_steps(loaded.requests)
        chunk_s = (self._prompt_s - np.ceil(full_steps) * self._steps.round_s) / full_steps
        return np.maximum(loaded.rounds * (self._steps.round_s + chunk_s), self._steps.decode_s)

    @cached_property
    def _decode_s(self) -> Array:
        """A request that waits for other prompts still meets all that arrive later, unlike at a fixed n."""
        if self._steps is None:
            return self._held_s
        return np.clip(self._held_s - self._prompt_s, self._steps.decode_s, self._slowest_s)

    @cached_property
    def _prompt_s(self) -> Array:
        loaded, steps = self.loaded, self._steps
        if steps:
            return loaded.prompt_s(steps.one, steps.round_s, loaded.requests)
        return loaded.prompt_elsewhere_s(loaded.requests)

    @cached_property
    def _ending_per_s(self) -> Array:
        return self._counts / self._held_s


def _in_flight(round_s: Array, busy: Numbers) -> Delay:
    """The rest of the round during which a request arrives, which is evenly distributed."""
    return Delay(busy * round_s / 2, round_s**2 * busy * (1 / 3 - busy / 4), busy)
