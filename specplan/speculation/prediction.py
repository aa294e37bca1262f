"""What a server does under a load, at each draft length. Every command selects its answer from this."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from specplan.cost.device import Array
from specplan.cost.passes import Part
from specplan.speculation.acceptance import Expectation
from specplan.speculation.arrivals import Arrivals
from specplan.speculation.drafter import Draft
from specplan.speculation.lengths import drafts, longest_useful
from specplan.speculation.load import Load, Requests
from specplan.speculation.round import Round, speculative_round
from specplan.speculation.server import Server
from specplan.speculation.steady_state import LoadedServer, Served
from specplan.speculation.uncertainty import Doubt, acceptance_doubt, round_doubt
from specplan.speculation.uneven import mean_round, mix, replays

TIE = 0.01
"""Speedups this close are equal: the shorter draft wins, since it loses less if acceptance falls."""
_REQUEST_SPREAD = 0.2
"""Assumed: the standard deviation between requests of the drafted tokens that they accept, over the mean."""
_CLIFF_ERROR = 0.7
"""Assumed: on one device in ten that may have a cliff, a round there takes twice as long or more."""

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Prediction:
    """Arrays over [load, length]. `lengths` starts at 0, which is plain decoding with no drafter loaded."""

    server: Server
    acceptance: Expectation | None
    lengths: list[int]
    verified: Array
    accept_length: Array
    room: Array
    """The requests that the cache holds. Where it is 0, the figures are as if all fitted."""
    room_with_drafter: Array
    """The same, but with the drafter loaded at length 0 too."""
    round: Round
    """Of the requests that run, with no prefill."""
    queue_s: Array
    """A round's share of waiting, for the requests whose cache the drafter has displaced."""
    round_s: Array
    served: Served
    """What users and the operator see: only the requests that fit run, and their prompts take time too."""
    arrivals: Arrivals | None = None
    """Where the load is a rate. Plain decoding and each length then run at a concurrency of their own."""

    @property
    def step_s(self) -> Array:
        return self.round_s[..., :1]

    @cached_property
    def fits(self) -> Mask:
        return self._holds(self.room)

    @cached_property
    def fits_with_drafter(self) -> Mask:
        """What a plan reports: a drafter that does not fit may be why the answer is 0."""
        return self._holds(self.room_with_drafter)

    def _holds(self, room: Array) -> Mask:
        """Arrivals wait for a place, so they need room for only one."""
        needed = np.minimum(self.served.cached, 1) if self.arrivals else self.served.cached
        return (needed <= room) & (self.server.target.uncounted_key is None)

    @cached_property
    def taken(self) -> Mask:
        """Where the server starts, and its engine takes the batch at the length."""
        server, batch = self.server, self.served.concurrent
        if self.arrivals:  # they queue for the engine's limit too
            batch = np.minimum(batch, 1)
        most = np.where(self.lengths, server.max_speculative_batch or np.inf, np.inf)
        return np.asarray((batch <= np.minimum(most, server.max_batch or np.inf)) & (server.obstacle is None))

    @property
    def carried(self) -> Mask:
        """Where the server keeps up with its arrivals. Elsewhere no time holds."""
        return np.less(self.served.utilization + 0 * self.round_s, 1)

    @property
    def runs(self) -> Mask:
        return self.fits & self.taken & self.carried

    @cached_property
    def decode_speedup(self) -> Array:
        """A round gives `accept_length` tokens, for which plain decoding would need as many steps."""
        return self.accept_length * self.step_s / self.round_s

    @cached_property
    def speedup(self) -> Array:
        """How much sooner the load's requests end than with plain decoding, their waits included."""
        if self.served.requests is None:
            return self.decode_speedup
        request_s = self.served.request_s
        return request_s[..., :1] / request_s

    @cached_property
    def speedup_range(self) -> tuple[Array, Array]:
        """80% of runs fall inside it. Prefill takes as long with speculation, so it narrows the range."""
        if self.arrivals is None:
            return self.doubt.around(self.speedup, self.served.decoding_share)
        # Slower rounds keep more requests in flight. A shorter queue can gain more than a round's tokens.
        speedup, more = self.speedup, self.served.sensitivity
        low, high = self.doubt._replace(most_tokens=np.inf * speedup).around(
            speedup, self.served.decoding_share
        )
        return speedup * (low / speedup) ** more, speedup + (high - speedup) * more

    @cached_property
    def decode_speedup_range(self) -> tuple[Array, Array]:
        return self.doubt.around(self.decode_speedup, 1.0)

    @property
    def tokens_per_s_per_gpu(self) -> Array:
        return self.served.tokens_per_s / (self.server.layout.gpus + self.served.prefill_gpus)

    @cached_property
    def on_cliff(self) -> Mask:
        """Where a verify pass may have as many tokens as some such devices are very slow at."""
        cliffs = self.server.cliffs or range(0)
        most = np.ceil(self.round.size.batch) * self.verified
        least = np.ceil(self.round.size.batch) if self.server.p_min else most
        return np.asarray((most >= cliffs.start) & (least < cliffs.stop) & np.greater(self.lengths, 0))

    @cached_property
    def merit(self) -> Array:
        """It ranks the lengths as `speedup` does, but 1% of it is 1% of the time spent decoding.

        A long prompt makes every length's `speedup` nearly equal, though users still see the difference.
        A length on a cliff comes after every other that gains.
        """
        served, merit = self.served, self.decode_speedup
        if served.requests is not None:
            prefill_s = served.time_to_first_token_s * served.running / served.cached
            rest_s = served.request_s - prefill_s.min(axis=-1, keepdims=True)
            merit = rest_s[..., :1] / rest_s
        return np.where(self.on_cliff, np.minimum(merit, 1 + 2 * TIE), merit) if self.server.cliffs else merit

    def best(self, allowed: Mask | bool = True) -> NDArray[np.intp]:
        """For each load, the index of the shortest length that ties with the fastest of those that run.

        Where the drafter does not run even at length 0, it is the best length with requests queueing. Where
        no length carries the arrivals, it is the one that carries most.
        """
        loads = (self.fits_with_drafter & self.taken)[..., :1] & self.taken[..., -1:]
        # Past the last useful length only the next one counts, so that predicting more changes no answer.
        useful = np.array([0, *self.lengths[:-1]]) < longest_useful(self.server, self.acceptance)
        merit = self.merit * useful * allowed * (self.runs | ~loads)
        if self.arrivals:
            merit = np.where(
                self.carried.any(axis=-1, keepdims=True), merit * self.carried, self.arrivals.most_per_s
            )
        return np.asarray((merit >= (1 - TIE) * merit.max(axis=-1, keepdims=True)).argmax(axis=-1))

    @property
    def best_length(self) -> int:
        """At a single load."""
        return self.lengths[int(self.best())]

    @property
    def round_shares(self) -> tuple[Array, Array, Array]:
        """Of a round: what speculation adds to a plain step, attention, and the host's time."""
        one, round_s = self.round, self.round_s
        added = np.maximum(1 - self.step_s / round_s, 0)
        return added, one.verify.part_s(Part.ATTENTION) / round_s, one.overhead_s / round_s

    @cached_property
    def doubt(self) -> Doubt:
        errors, lengths = self.server.errors, self.lengths
        slower, faster = round_doubt(errors, *self.round_shares)
        return Doubt(
            np.hypot(slower, _CLIFF_ERROR * self.on_cliff) if self.server.cliffs else slower,
            faster,
            *acceptance_doubt(self.server, self.acceptance, lengths, self.accept_length),
            np.hypot(errors.step, errors.uneven) if self.server.drafts_unevenly else errors.step,
            np.greater(lengths, 0),
        )


def predict(server: Server, load: Load, lengths: Iterable[int], acceptance: Expectation | None) -> Prediction:
    """With no `acceptance` nothing is accepted, and only the costs mean anything."""
    lengths = sorted({0, *lengths})
    draft, accept_length = drafts(server, lengths, acceptance.curve if acceptance else None)
    concurrent, context = (np.asarray(value, float)[..., None] for value in (load.batch, load.context))
    if load.requests_per_s is not None:
        concurrent = np.array([server.usual_batch], float)

    drafted = draft.verified - 1 if server.drafter else np.zeros(len(lengths))
    room = beside = server.memory.sequences(context, drafted, concurrent) // load.streams + 0 * accept_length
    if server.drafter:
        room = np.where(
            draft.depth, beside, server.plain.memory.sequences(context, 0, concurrent) // load.streams
        )
    # A model that does not fit at all is planned as if it did, and a drafter as if it took no memory.
    places = np.where(room < 1, room[..., :1], room)
    places = np.where((places < 1) | load.all_run, np.inf, places)
    running = np.minimum(concurrent, places)

    round_at = _rounds(server, lengths, draft, acceptance, load.streams, context)
    loaded = arrivals = None
    if requests := load.requests(context):
        requests, variance = (
            _with_lost_hits(server, requests, draft),
            partial(_accept_variance, lengths, acceptance),
        )
        loaded = LoadedServer(server, load.streams, accept_length, variance, round_at, requests)
    if loaded and load.requests_per_s is not None:
        arrivals = Arrivals(
            loaded, np.minimum(running, np.where(lengths, server.max_speculative_batch or np.inf, np.inf))
        )
        served = arrivals.serve(np.asarray(load.requests_per_s, float)[..., None])
        # Costs alone are compared at one concurrency, since a draft that gains nothing would fill any server.
        busy_s, one = round_at(served.running if acceptance else served.running[..., :1])
        queue_s = 0 * busy_s
    else:
        busy_s, one = round_at(running)
        token_s = busy_s / accept_length
        concurrent = concurrent + np.zeros_like(token_s)
        served = Served(None, concurrent, concurrent, running, token_s, 0 * token_s, running / token_s)
        # Plain decoding may have to wait for the cache too: only the excess is the drafter's cost.
        queue_s = busy_s * (running[..., :1] / running - 1)
        if loaded:
            served = loaded.serve(served, places)
            if server.layout.disaggregated:  # the decoding GPUs never see the requests in prefill
                (busy_s, one), queue_s = round_at(served.running), 0 * queue_s
    verified = np.asarray(draft.verified)
    return Prediction(
        server,
        acceptance,
        lengths,
        verified,
        accept_length,
        room,
        beside,
        one,
        queue_s,
        busy_s + queue_s,
        served,
        arrivals,
    )


def _with_lost_hits(server: Server, requests: Requests, draft: Draft) -> Requests:
    """What an engine computes again, of a prefix that is cached, because it speculates."""
    if not server.lost_hit_tokens:
        return requests
    lost = np.minimum(server.lost_hit_tokens, requests.prefix_tokens)
    return requests.prefilling(requests.prompt_tokens + lost * np.greater(draft.depth, 0))


def _accept_variance(lengths: list[int], acceptance: Expectation | None, tokens: float) -> Array:
    """By the chance of each round, and because some requests are easier to draft. An alpha holds for all."""
    if acceptance is None:
        return np.zeros(len(lengths))
    means = acceptance.curve.accept_lengths(lengths[-1])
    squares = np.cumsum(np.diff(means, prepend=0) * (2 * np.arange(len(means)) + 1))
    by_request = 0 if acceptance.depth is None and acceptance.spread is None else _REQUEST_SPREAD
    variance = (squares / means - means) / tokens + (by_request * (1 - 1 / means)) ** 2
    return np.asarray(variance[lengths])


def _rounds(
    server: Server,
    lengths: list[int],
    draft: Draft,
    acceptance: Expectation | None,
    streams: int,
    context: Array,
) -> Callable[[Array], tuple[Array, Round]]:
    """From the requests that decode: the mean seconds of a round, and a round in which some has a draft."""
    skips = acceptance and not server.placement.serving.always_verifies
    share = max(acceptance.curve.drafting_share, 1e-6) if acceptance and skips else 1.0
    curve = acceptance.curve if acceptance else None
    replayed = list(replays(server, lengths, curve)) if curve else []
    uneven = mix(server, lengths, curve) if curve and server.drafts_unevenly else None
    last: list[tuple[Array, tuple[Array, Round]]] = []

    def round_at(requests: Array) -> tuple[Array, Round]:
        if last and np.array_equal(last[0][0], requests):
            return last[0][1]
        same_batch = requests == requests[..., :1]
        sequences = streams * (requests[..., :1] if same_batch.all() else requests)
        any_drafts, drafted = 1 - (1 - share) ** sequences, draft
        if share < 1 and not server.placement.serving.pads_drafts:
            drafted = replace(draft, verified=1 + (draft.verified - 1) * share / any_drafts)
        if uneven:
            one = mean_round(server, uneven, sequences, context)
        else:
            one = speculative_round(server, drafted, sequences, context)
        overhead_s = one.overhead_s
        for part, replay_s, undone in replayed:
            overhead_s = overhead_s + part * replay_s(server.placement, undone, sequences, context)
        # A fitted or measured curve can dip, but verifying does all the work of a plain step and more.
        one = Round(one.draft_s, one.verify.at_least_first(same_batch), overhead_s, one.size)
        total_s = np.asarray(one.total_s)
        last[:] = [(requests, (any_drafts * total_s + (1 - any_drafts) * total_s[..., :1], one))]
        return last[0][1]

    return round_at
