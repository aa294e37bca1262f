"""A loaded server in steady state: rounds of decoding that also carry chunks of other requests' prompts.

A fixed number of requests is in flight, and a new one arrives when one ends. Time is first counted in steps:
how many a request spends in prefill and in decoding, and how many of them carry a chunk. A step with a chunk
and a step without one are then each costed once. docs/dev/cost-model.md works through the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from specplan.cost.device import Array, Numbers
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize, Prefill
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture
from specplan.speculation.load import Requests
from specplan.speculation.round import Round, encoder_s, launch_wait_s
from specplan.speculation.server import Server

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
    """The requests that have such a place. The rest queue."""
    time_per_token_s: Array
    """Between the tokens of a request that runs."""
    time_to_first_token_s: Array
    """Queueing included. It is 0 for decoding alone."""
    tokens_per_s: Array
    """Output tokens of all the requests."""
    prefill_gpus: Numbers = 0.0
    """The further GPUs that a disaggregated server needs to keep up. Not rounded: replicas share them."""
    decoding_share: Numbers = 1.0
    """Of the time for which a request does not queue, the share that decoding alone would take."""

    @property
    def request_s(self) -> Array:
        """From sending a request to its last token. For decoding alone, the time for one token."""
        tokens = self.requests.decoded_tokens if self.requests else 1
        return self.time_to_first_token_s + tokens * self.time_per_token_s


@dataclass(frozen=True, slots=True)
class LoadedServer:
    server: Server
    streams: int
    accept_length: Array
    round_at: Callable[[Array], tuple[Array, Round]]
    """For a number of decoding requests: the mean seconds of a round, and a round that has a draft."""

    def serve(self, requests: Requests, decoded: Served, places: Array) -> Served:
        """Add the prompts to `decoded`. The cache has `places` for so many requests."""
        if self.server.layout.disaggregated:
            return self._serve_disaggregated(requests, decoded, places)
        first_token_s, decode_s = self._prefill_between_rounds(requests, decoded.running)
        held_s = first_token_s + decode_s
        # Little's law: `running` places each free up every `held_s`, and the other requests queue for them.
        queue_s = held_s * (decoded.concurrent / decoded.running - 1)
        return replace(
            decoded,
            requests=requests,
            time_per_token_s=decode_s / requests.decoded_tokens,
            time_to_first_token_s=first_token_s + queue_s,
            tokens_per_s=decoded.running * requests.output_tokens / held_s,
            decoding_share=np.minimum(requests.decoded_tokens * decoded.time_per_token_s / held_s, 1),
        )

    def _serve_disaggregated(self, requests: Requests, decoded: Served, places: Array) -> Served:
        """Requests in prefill are not in the decoding batch, and a smaller batch decodes faster."""
        concurrent = decoded.concurrent
        first_token_s, gpu_s = self._prefill_elsewhere(requests, concurrent)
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
            prefill_gpus=gpu_s * requests_per_s / PREFILL_BUSY_SHARE,
            decoding_share=decode_s / (first_token_s + decode_s),
        )

    def _prefill_between_rounds(self, requests: Requests, running: Array) -> tuple[Array, Array]:
        """Seconds that a request spends in prefill and in decoding, when the same GPUs do both."""
        placement = self.server.placement
        groups = np.minimum(placement.layout.attention_dp, running)
        each = running / groups
        # The last round's tokens past the end of the reply are thrown away.
        rounds = (requests.decoded_tokens + (self.accept_length - 1) / 2) / self.accept_length
        budget = placement.budget.step_tokens
        full_steps = requests.prompt_tokens * self.streams / budget
        own_steps = np.ceil(full_steps)
        prefill_steps = _steps_in_prefill(full_steps, rounds, each, requests.prompt_spread)
        steps = rounds + prefill_steps

        # The share of steps in which one group has a chunk, and in which any group has.
        in_group = np.maximum(1 - (1 - own_steps / steps) ** each, each * full_steps / steps)
        in_any = 1 - np.maximum(1 - in_group, 0) ** groups
        chunk = requests.chunk(each * full_steps * budget / (in_group * steps), groups * in_group / in_any)

        round_s, one = self.round_at(1 + (running - 1) * rounds / steps)
        chunk_s = self._chunk_s(one, chunk) + self._drafter_prefill_s(chunk)
        encode_s = encoder_s(placement, self.server.target, self.streams, requests.prompt_tokens)
        first_token_s = prefill_steps * (round_s + chunk_s) + encode_s
        others = np.maximum(in_any * steps - prefill_steps, 0)
        return first_token_s, rounds * round_s + others * chunk_s + (each - 1) * encode_s

    def _chunk_s(self, one: Round, chunk: Prefill) -> Numbers:
        """What a chunk adds to a round. In the same pass it shares the weight reads, in its own it cannot."""
        placement, target = self.server.placement, self.server.target
        if placement.serving.mixes_prefill:
            size = replace(one.size, prefill=chunk)
            paid_s = one.verify.total_s + launch_wait_s(placement, target, one.size, one.verify.total_s)
        else:
            size, paid_s = PassSize(0.0, 1.0, 0.0, 0.0, prefill=chunk), -placement.serving.overheads.step_s
        pass_s = forward(placement, target, size).total_s
        return pass_s + launch_wait_s(placement, target, size, pass_s) - paid_s

    def _prefill_elsewhere(self, requests: Requests, concurrent: Array) -> tuple[Array, Array]:
        """Seconds to the first token, and GPU-seconds for each prompt, on GPUs that only prefill."""
        placement = self.server.placement
        tokens, budget = requests.prompt_tokens * self.streams, placement.budget.step_tokens
        steps = np.ceil(tokens / budget)
        chunk = requests.chunk(tokens / steps, placement.layout.attention_dp)
        step_s = _prefill_only_s(placement, self.server.target, chunk) + placement.serving.overheads.step_s
        prompt_s = steps * (step_s + self._drafter_prefill_s(chunk))
        prompt_s = prompt_s + encoder_s(placement, self.server.target, self.streams, requests.prompt_tokens)
        # Pollaczek and Khinchine's mean wait, for the share of the load that other requests bring.
        busy = PREFILL_BUSY_SHARE * (1 - 1 / concurrent)
        wait = busy / (1 - busy) * (1 + requests.prompt_spread**2) / 2
        return prompt_s * (1 + wait), np.asarray(prompt_s * placement.layout.attention_tp)

    def _drafter_prefill_s(self, chunk: Prefill) -> Numbers:
        networks = self.server.drafter.prefills if self.server.drafter else ()
        drafts = np.arange(len(self.accept_length)) > 0
        return np.where(
            drafts, sum(_prefill_only_s(self.server.draft_placement, one, chunk) for one in networks), 0.0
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
