"""A loaded server in steady state: rounds of decoding that also carry chunks of other requests' prompts.

A fixed number of requests is in flight, and a new one arrives when one ends. Time is first counted in steps:
how many a request spends in prefill and in decoding, and how many of them carry a chunk. A step with a chunk
and a step without one are then each costed once. docs/dev/cost-model.md works through the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specplan.cost.device import Array, Numbers
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize, Prefill
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture
from specplan.speculation.load import Requests
from specplan.speculation.round import Round, encoder_s, launch_wait_s
from specplan.speculation.server import Server
from specplan.speculation.tails import Delay, Tails

PREFILL_BUSY_SHARE = 0.7
"""Assumed: how busy separate prefill GPUs are kept. Near 1, the queue for them grows without bound."""
_DECODING_BATCH_STEPS = 3


@dataclass(frozen=True, slots=True)
class Served:
    """Means in steady state. The last axis follows the draft lengths, and starts at plain decoding."""

    requests: Requests | None
    """None for decoding alone."""
    concurrent: Array
    cached: Array
    """The requests that need a place in the decoding GPUs' cache: all but those in prefill elsewhere."""
    running: Array
    """The requests that have such a place. The rest queue. Under arrivals, both are what a request sees."""
    time_per_token_s: Array
    """Between the tokens of a request that runs."""
    time_to_first_token_s: Array
    """As the client sees it. It is 0 for decoding alone."""
    tokens_per_s: Array
    """Output tokens of all the requests."""
    prefill_gpus: Numbers = 0.0
    """The further GPUs that a disaggregated server needs to keep up. Not rounded: replicas share them."""
    decoding_share: Numbers = 1.0
    """Of the time for which a request does not queue, the share that decoding alone would take."""
    tails: Callable[[], Tails] | None = None
    utilization: Numbers = 0.0
    """Under arrivals, their rate over the greatest. From 1 the queue only grows, and no time holds."""
    sensitivity: Numbers = 1.0
    """The requests get 1% × this slower if every step gets 1% slower, since more of them then overlap."""

    @property
    def request_s(self) -> Array:
        """From sending a request to its last token. For decoding alone, the time for one token."""
        tokens = self.requests.decoded_tokens if self.requests else 1
        return self.time_to_first_token_s + tokens * self.time_per_token_s

    def times_at(self, percentile: float | None) -> tuple[Array, Array]:
        """To the first token and per token, at a percentile of the requests. None gives the means."""
        first_s, token_s = self.time_to_first_token_s, self.time_per_token_s
        if percentile is None or self.tails is None:
            return first_s, token_s
        first_excess_s, token_excess_s = self.tails().excess_s(percentile / 100)
        return first_s + first_excess_s, token_s + token_excess_s


class Steps(NamedTuple):
    """The steps of GPUs that both prefill and decode, with some number of requests running."""

    one: Round
    round_s: Array
    """A step with no chunk."""
    prefill_s: Array
    """From a request's first step to its first token."""
    decode_s: Array
    chunks_s: Array
    """What the chunks add to the steps, for each request that is served."""
    own_group: Array
    """The share of the steps with a chunk in which a given data-parallel group has one."""


@dataclass(frozen=True, slots=True)
class LoadedServer:
    server: Server
    streams: int
    accept_length: Array
    accept_variance: Callable[[float], Array]
    """Of one request's accept length over the mean, for a reply of so many tokens."""
    round_at: Callable[[Array], tuple[Array, Round]]
    """For a number of decoding requests: the mean seconds of a round, and a round that has a draft."""
    requests: Requests

    @property
    def drafts(self) -> NDArray[np.bool_]:
        return np.arange(len(self.accept_length)) > 0

    @property
    def mixes_prefill(self) -> bool:
        return self.server.placement.serving.mixes_prefill

    @property
    def rounds(self) -> Array:
        """For each reply. The last round's tokens past its end are thrown away."""
        return (self.requests.decoded_tokens + (self.accept_length - 1) / 2) / self.accept_length

    @property
    def steps_ahead(self) -> Array:
        """A new request misses the rest of the step in flight, and any step that is already scheduled."""
        serving = self.server.placement.serving
        return np.where(serving.schedules_ahead & (serving.overlaps | ~self.drafts), 1.5, 0.5)

    def full_steps(self, requests: Requests) -> Numbers:
        """A prompt's tokens over the most that a step takes."""
        return requests.prompt_tokens * self.streams / self.server.placement.budget.step_tokens

    def front_end_s(self, requests: Requests) -> Numbers:
        """HTTP, the template and tokenising. A prefix is tokenised before the cache can be asked for it."""
        front_end = self.server.placement.serving.front_end
        return front_end.request_s + front_end.token_s * (requests.prompt_tokens + requests.prefix_tokens)

    def serve(self, decoded: Served, places: Array) -> Served:
        """Add the prompts to `decoded`. The cache has `places` for so many requests."""
        if self.server.layout.disaggregated:
            return self._serve_disaggregated(decoded, places)
        requests, running, waiting = self.requests, decoded.running, decoded.concurrent / decoded.running - 1
        # Where requests queue for the cache, the next one is there when a place frees up.
        missed = np.maximum(np.minimum(running - 1, 1) * self.steps_ahead - waiting * self.rounds, 0)
        steps = self.steps(running, missed)
        held_s = steps.prefill_s + steps.decode_s
        # Little's law: `running` places each free up every `held_s`, and the other requests queue for them.
        step_s = steps.decode_s / self.rounds
        queue_s = np.maximum(missed * step_s + (held_s + missed * step_s) * waiting, 0)
        queue_s = queue_s + np.maximum(self.front_end_s(requests) - held_s * waiting, 0)

        def tails() -> Tails:
            busy = np.clip(1 - steps.round_s / step_s, 0, 1)
            prompt_s = self.prompt_s(steps.one, steps.round_s, requests)
            wait = self.wait_for_prompts(
                np.maximum(steps.prefill_s - prompt_s, 0) + busy * prompt_s / 2, busy
            )
            # With a fixed number in flight there are no bursts: the prompts ahead vary as a Poisson count.
            most_variance = wait.mean_s * prompt_s * (1 + requests.prompt_spread**2)
            return Tails(
                lambda share: self.prompt_excess_s(steps.one, steps.round_s, prompt_s, share),
                (wait._replace(variance=np.minimum(wait.variance, most_variance)),),
                self.token_delays(steps.decode_s, steps.round_s, steps.chunks_s, running - 1, 0.0),
            )

        return replace(
            decoded,
            requests=requests,
            time_per_token_s=steps.decode_s / requests.decoded_tokens,
            time_to_first_token_s=steps.prefill_s + queue_s,
            tokens_per_s=decoded.concurrent * requests.output_tokens / (held_s + queue_s),
            decoding_share=np.minimum(requests.decoded_tokens * decoded.time_per_token_s / held_s, 1),
            tails=tails,
        )

    def _serve_disaggregated(self, decoded: Served, places: Array) -> Served:
        """Requests in prefill are not in the decoding batch, and a smaller batch decodes faster."""
        requests, concurrent = self.requests, decoded.concurrent
        prompt_s = self.prompt_elsewhere_s(requests)
        wait = self.wait_elsewhere(prompt_s, concurrent)
        first_token_s = self.front_end_s(requests) + wait.mean_s + prompt_s
        decode_s = requests.decoded_tokens * decoded.time_per_token_s
        for _ in range(_DECODING_BATCH_STEPS):
            # A request that decodes finds the others decoding for their share of the time.
            cached = 1 + (concurrent - 1) * decode_s / (first_token_s + decode_s)
            running = np.minimum(cached, places)
            decode_s = requests.decoded_tokens * self.round_at(running)[0] / self.accept_length
        # Little's law, for the whole system and for the cache: the slower of the two sets the rate.
        requests_per_s = np.minimum(concurrent / (first_token_s + decode_s), places / decode_s)
        return replace(
            decoded,
            requests=requests,
            cached=cached,
            running=running,
            time_per_token_s=decode_s / requests.decoded_tokens,
            time_to_first_token_s=concurrent / requests_per_s - decode_s,
            tokens_per_s=requests_per_s * requests.output_tokens,
            prefill_gpus=self.prefill_gpus(prompt_s, requests_per_s),
            decoding_share=decode_s / (first_token_s + decode_s),
            tails=lambda: Tails(
                lambda share: self.prompt_excess_s(None, 0.0, prompt_s, share),
                (wait,),
                (Delay(0.0), self.acceptance_delay(decode_s / requests.decoded_tokens)),
            ),
        )

    def steps(self, running: Array, missed_steps: Numbers = 0.0) -> Steps:
        """A request is out of the batch for `missed_steps`, between another's end and its own first step."""
        placement, requests, rounds = self.server.placement, self.requests, self.rounds
        groups = np.minimum(placement.layout.attention_dp, running)
        each = running / groups
        full_steps = self.full_steps(requests)
        own_steps = np.ceil(full_steps)
        prefill_steps = _steps_in_prefill(full_steps, rounds + missed_steps, each, requests.prompt_spread)
        steps = rounds + prefill_steps + missed_steps

        # The share of steps in which one group has a chunk, and in which any group has.
        in_group = np.maximum(1 - (1 - own_steps / steps) ** each, each * full_steps / steps)
        in_any = 1 - np.maximum(1 - in_group, 0) ** groups
        tokens = each * requests.prompt_tokens * self.streams / (in_group * steps)

        round_s, one = self.round_at(1 + (running - 1) * rounds / steps)
        chunk_s = self._chunk_s(one, requests.chunk(tokens, groups * in_group / in_any))
        encode_s = encoder_s(placement, self.server.target, self.streams, requests.prompt_tokens)
        others = np.maximum(in_any * steps - prefill_steps, 0) * rounds / (rounds + missed_steps)
        return Steps(
            one,
            round_s,
            prefill_s=prefill_steps * (round_s + chunk_s) + encode_s,
            decode_s=rounds * round_s + others * chunk_s + (each - 1) * encode_s,
            chunks_s=in_any * steps * chunk_s / running + encode_s / groups,
            own_group=in_group / in_any,
        )

    def prompt_s(self, one: Round, round_s: Numbers, requests: Requests) -> Array:
        """The steps of a prompt that has the token budget to itself."""
        placement, steps = self.server.placement, np.ceil(self.full_steps(requests))
        chunk_s = self._chunk_s(one, requests.chunk(requests.prompt_tokens * self.streams / steps))
        encode_s = encoder_s(placement, self.server.target, self.streams, requests.prompt_tokens)
        return np.asarray(steps * (placement.serving.mixes_prefill * round_s + chunk_s) + encode_s)

    def prompt_elsewhere_s(self, requests: Requests) -> Array:
        """The same on GPUs that only prefill."""
        placement, steps = self.server.placement, np.ceil(self.full_steps(requests))
        chunk = requests.chunk(requests.prompt_tokens * self.streams / steps, placement.layout.attention_dp)
        step_s = _prefill_only_s(placement, self.server.target, chunk) + placement.serving.overheads.step_s
        encode_s = encoder_s(placement, self.server.target, self.streams, requests.prompt_tokens)
        return np.asarray(steps * (step_s + self._drafter_prefill_s(chunk)) + encode_s)

    def prompt_excess_s(self, one: Round | None, round_s: Numbers, mean_s: Array, share: float) -> Numbers:
        """How much longer than `mean_s` the prompt at a quantile takes: beside `one`, or else elsewhere."""
        long = self.requests.at_quantile(share)
        long_s = self.prompt_s(one, round_s, long) if one else self.prompt_elsewhere_s(long)
        return long_s - mean_s + self.front_end_s(long) - self.front_end_s(self.requests)

    def prefill_gpus(self, prompt_s: Array, requests_per_s: Numbers) -> Array:
        return prompt_s * requests_per_s * self.server.layout.attention_tp / PREFILL_BUSY_SHARE

    def wait_elsewhere(self, prompt_s: Array, concurrent: Array) -> Delay:
        """Pollaczek and Khinchine's wait, for the share of the load that other requests bring."""
        busy = PREFILL_BUSY_SHARE * (1 - 1 / concurrent)
        return self.wait_for_prompts(
            prompt_s * busy / (1 - busy) * (1 + self.requests.prompt_spread**2) / 2, busy
        )

    def wait_for_prompts(self, mean_s: Array, busy: Numbers) -> Delay:
        """A wait in a queue that is `busy`, with Takács's second moment for prompts of lognormal lengths."""
        skew = 1 + self.requests.prompt_spread**2
        return Delay(mean_s, mean_s**2 * (1 + 4 / 3 * skew * (1 - busy) / np.maximum(busy, 1e-9)), busy)

    def acceptance_delay(self, token_s: Array) -> Delay:
        return Delay(token_s, token_s**2 * self.accept_variance(self.requests.decoded_tokens))

    def token_delays(
        self,
        decode_s: Array,
        round_s: Array,
        chunks_s: Array,
        others: Array,
        count_variance: Numbers,
        prefilling: Numbers = 0.0,
    ) -> tuple[Delay, Delay]:
        """A reply is slowed by `others`, whose number and whose prompts both vary."""
        requests, tokens = self.requests, self.requests.decoded_tokens
        # A short reply averages over fewer prompts.
        short = 1 + requests.output_spread**2
        lengths = (
            others
            * chunks_s**2
            * (short * (1 + requests.prompt_spread**2) / (1 - prefilling) - 1)
            / (1 - prefilling)
        )
        load_s = np.maximum(decode_s - self.rounds * round_s, 0)
        load = Delay(load_s / tokens, (count_variance + lengths) / tokens**2, -np.expm1(-2 * others))
        return load, self.acceptance_delay(decode_s / tokens)

    def _chunk_s(self, one: Round, chunk: Prefill) -> Numbers:
        """What a chunk adds to a round. In the same pass it shares the weight reads, in its own it cannot."""
        placement, target = self.server.placement, self.server.target
        if placement.serving.mixes_prefill:
            size = replace(one.size, prefill=chunk)
            paid_s = one.verify.total_s + launch_wait_s(placement, target, one.size, one.verify.total_s)
        else:
            size, paid_s = PassSize(0.0, 1.0, 0.0, 0.0, prefill=chunk), -placement.serving.overheads.step_s
        pass_s = forward(placement, target, size).total_s
        return (
            pass_s + launch_wait_s(placement, target, size, pass_s) - paid_s + self._drafter_prefill_s(chunk)
        )

    def _drafter_prefill_s(self, chunk: Prefill) -> Numbers:
        networks = self.server.drafter.prefills if self.server.drafter else ()
        return np.where(
            self.drafts,
            sum(_prefill_only_s(self.server.draft_placement, one, chunk) for one in networks),
            0.0,
        )


def _prefill_only_s(placement: Placement, network: Architecture, chunk: Prefill) -> Numbers:
    prompts = chunk.prompts * placement.layout.attention_dp
    size = PassSize(prompts, chunk.tokens, chunk.context, logits=0.0, reads_prompts=True)
    return forward(placement, network, size).total_s


def _steps_in_prefill(full_steps: Numbers, rounds: Array, requests: Array, spread: float) -> Array:
    """Steps from a request's admission to its first token, among `requests` that share one token budget.

    A prompt needs `full_steps` of the whole budget, after the prompts that are ahead of it. Mean value
    analysis of this closed queue, with Schweitzer's approximation, gives a quadratic in that time.
    """
    slack = rounds - requests * full_steps
    constant = full_steps * (rounds - (requests - 1) * full_steps * (1 - spread**2) / 2)
    queued = (np.sqrt(slack**2 + 4 * constant) - slack) / 2
    return np.asarray(np.maximum(queued + np.ceil(full_steps) - full_steps, -slack))
