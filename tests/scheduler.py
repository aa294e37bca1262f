"""A scheduler that takes one step at a time, to check the closed forms. Only the passes are specplan's."""

from collections import defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np

from specplan.cost.forward import forward
from specplan.cost.passes import PassSize, Prefill
from specplan.speculation.lengths import drafts
from specplan.speculation.round import speculative_round


@dataclass(slots=True)
class Request:
    sent_s: float
    ready_s: float
    unread: int
    output: int
    rounds: int
    first_token_s: float = 0.0
    end_s: float = 0.0


@dataclass
class Measured:
    first_token_s: np.ndarray
    token_s: np.ndarray
    mean_token_s: float
    tokens_per_s: float


def _step_table(setup, length, most):
    """Seconds by the requests that decode and the prompt tokens that are read, and those tokens."""
    server, load, placement = setup.server, setup.load, setup.server.placement
    reads = np.unique(np.geomspace(1, placement.budget.step_tokens, 160).round())
    new = load.prompt_tokens * (1 - load.cached_share)
    seen = new * (1 + load.prompt_spread**2)  # a token is likelier to be in a long prompt
    each = np.minimum(reads, seen)
    chunk = Prefill(reads / each, each, load.prompt_tokens - new + (seen - each) / 2)
    drafter_s = 0.0
    for network in setup.drafter.prefills if length else ():
        size = PassSize(chunk.prompts, chunk.tokens, chunk.context, 0.0, reads_prompts=True)
        drafter_s += forward(placement, network, size).total_s
    one = speculative_round(
        server, drafts(server, [length], None)[0], np.arange(1.0, most + 1)[:, None], setup.context
    )
    mixed_s = one.total_s - one.verify.total_s
    mixed_s = mixed_s + forward(placement, setup.target, replace(one.size, prefill=chunk)).total_s
    alone_s = forward(placement, setup.target, PassSize(0, 1, 0, 0, chunk)).total_s
    with_chunk = np.vstack([alone_s + placement.serving.overheads.step_s, mixed_s]) + drafter_s
    return np.hstack([np.vstack([[0], one.total_s]), with_chunk]), np.append(0, reads)


def simulate(setup, length, places, *, concurrent=None, requests_per_s=None, requests=300, seed=0):
    """With `concurrent` clients that each send a request when their last ends, or with Poisson arrivals."""
    load, serving, random = setup.load, setup.server.placement.serving, np.random.default_rng(seed)
    table, reads = _step_table(setup, length, places)
    decode_s, budget = table[:, 0].tolist(), setup.server.placement.budget.step_tokens
    warm = 2 * (concurrent or places)
    total = requests + warm + (concurrent or 0)

    def lengths(mean, spread):
        variance = np.log1p(spread**2)
        return np.maximum(mean * random.lognormal(-variance / 2, variance**0.5, total), 2).round().astype(int)

    prompts = lengths(load.prompt_tokens * (1 - load.cached_share), load.prompt_spread)
    outputs = lengths(load.output_tokens, load.output_spread)
    # The tokens of each round, as one stream that the requests take their turns from.
    gained = np.minimum(random.geometric(1 - setup.scenario.alpha, 4096 + outputs.max()), 1 + length).cumsum()
    starts = random.integers(4096, size=total)
    rounds = np.searchsorted(gained, gained[starts] + outputs - 1) - starts
    shapes = zip(prompts.tolist(), outputs.tolist(), rounds.tolist(), strict=True)
    front_s = serving.front_end.request_s + serving.front_end.token_s * load.prompt_tokens
    sent = np.zeros(concurrent) if concurrent else random.exponential(1 / requests_per_s, total).cumsum()
    waiting = deque(Request(at_s, at_s + front_s, *next(shapes)) for at_s in sent.tolist())

    ahead = serving.schedules_ahead and (serving.overlaps or not length)
    now_s = chosen_s = 0.0
    running = decoding = round_number = 0
    reading, ending, ended = deque(), defaultdict(list), []
    while len(ended) < requests + warm:
        if not running and waiting[0].ready_s > chosen_s:  # idle
            now_s = chosen_s = max(now_s, waiting[0].ready_s)
        while waiting and running < places and waiting[0].ready_s <= chosen_s:
            reading.append(waiting.popleft())
            running += 1
        read, started = 0, []
        while reading and read < budget:
            taken = min(reading[0].unread, budget - read)
            reading[0].unread, read = reading[0].unread - taken, read + taken
            started += [] if reading[0].unread else [reading.popleft()]
        batch = decoding if serving.mixes_prefill or not read else 0
        began_s, now_s = now_s, now_s + (np.interp(read, reads, table[batch]) if read else decode_s[batch])
        chosen_s = began_s if ahead else now_s
        if batch:
            round_number += 1
            for one in ending.pop(round_number, ()):
                one.end_s, running, decoding = now_s, running - 1, decoding - 1
                ended.append(one)
                if concurrent and (shape := next(shapes, None)):
                    waiting.append(Request(now_s, now_s + front_s, *shape))
        for one in started:
            one.first_token_s, decoding = now_s, decoding + 1
            ending[round_number + one.rounds].append(one)

    steady = ended[warm:]
    sent_s, first_s, end_s, tokens = np.array(
        [(one.sent_s, one.first_token_s, one.end_s, one.output) for one in steady]
    ).T
    return Measured(
        first_s - sent_s,
        (end_s - first_s) / (tokens - 1),
        (end_s - first_s).sum() / (tokens - 1).sum(),
        tokens.sum() / (now_s - ended[warm - 1].end_s),
    )
