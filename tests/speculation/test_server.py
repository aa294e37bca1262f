"""The loaded server's closed form, against a simulation of a scheduler that takes one step at a time."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from specplan.core.settings import Scenario
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize, Prefill
from specplan.setup.resolve import resolve
from specplan.speculation.lengths import drafts
from specplan.speculation.load import Requests
from specplan.speculation.round import prefill_s, speculative_round
from specplan.speculation.steady_state import PREFILL_BUSY_SHARE

ALPHA = 0.7


@pytest.fixture
def server(examples):
    def build(prompt=2048, output=128, **settings):
        usual = {"gpu": "h100-sxm", "engine": "vllm", "method": "eagle3", "alpha": ALPHA, "tp": 1}
        shape = {"prompt_tokens": prompt, "output_tokens": output, "context": prompt + output // 2}
        return resolve(Scenario(model=str(examples / "llama-3.1-8b.json"), **usual | shape | settings))

    return build


@dataclass
class Request:
    sent_s: float
    unread: int
    output: int
    first_token_s: float = 0.0
    written: int = 0


def simulate(setup, length, concurrent, room, requests=300):
    """Mean time per token, time to first token, and tokens a second. Only the passes are specplan's."""
    placement, scenario, random = setup.server.placement, setup.scenario, np.random.default_rng(0)
    draft, _ = drafts(setup.server, [length], None)

    @cache
    def step_s(decoding, read):
        total_s = placement.serving.overheads.step_s
        size = PassSize(0, 1, 0, 0)
        if decoding:
            one = speculative_round(setup.server, draft, decoding, setup.context)
            total_s, size = one.total_s - one.verify.total_s, one.size
        if read:
            each = min(read, scenario.prompt_tokens)
            size = replace(size, prefill=Prefill(read / each, each, (scenario.prompt_tokens - each) / 2))
            total_s += sum(
                prefill_s(placement, net, 1, read, 0, 0) for net in setup.drafter.prefills if length
            )
        return float(np.squeeze(total_s + forward(placement, setup.target, size).total_s))

    def new(now_s):
        return Request(
            now_s, scenario.prompt_tokens, round(scenario.output_tokens * random.uniform(0.5, 1.5))
        )

    now_s, flying, ended = 0.0, [new(0.0) for _ in range(concurrent)], []
    while len(ended) < 2 * concurrent + requests:
        decoding = [one for one in flying[:room] if not one.unread]
        budget, started = placement.budget.step_tokens, []
        for one in flying[:room]:
            if taken := min(one.unread, budget):
                one.unread, budget = one.unread - taken, budget - taken
                started += [] if one.unread else [one]
        read = placement.budget.step_tokens - budget
        if read and not placement.serving.mixes_prefill:
            decoding = []
        now_s += step_s(len(decoding), read)
        for one in started:
            one.first_token_s, one.written = now_s, 1
        for one in decoding:
            one.written += min(random.geometric(1 - ALPHA), 1 + length)
            if one.written >= one.output:
                ended.append((now_s, one))
                flying = [*(other for other in flying if other is not one), new(now_s)]

    (start_s, _), *steady = ended[2 * concurrent :]
    tokens = sum(one.output for _, one in steady)
    token_s = sum(end_s - one.first_token_s for end_s, one in steady) / (tokens - len(steady))
    return token_s, np.mean([one.first_token_s - one.sent_s for _, one in steady]), tokens / (now_s - start_s)


@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize(
    ("concurrent", "settings"),
    [
        pytest.param(1, {}, id="alone"),
        pytest.param(16, {"prompt": 128}, id="short prompts"),
        pytest.param(32, {}, id="mixed"),
        pytest.param(8, {"prompt": 20_000}, id="several chunks"),
        pytest.param(48, {"prompt": 6000, "output": 32}, id="bound by prefill"),
        pytest.param(64, {"kv_tokens": 50_000}, id="full cache"),
        pytest.param(32, {"engine": "sglang"}, id="prefill in steps of its own"),
    ],
)
def test_the_closed_form_agrees_with_a_simulation(server, length, concurrent, settings):
    setup = server(**settings)
    prediction = setup.predict([length], concurrent)
    served = prediction.served
    token_s, first_token_s, tokens_per_s = simulate(setup, length, concurrent, int(prediction.room[-1]))
    assert served.tokens_per_s[-1] == pytest.approx(tokens_per_s, rel=0.05)
    assert served.time_per_token_s[-1] == pytest.approx(token_s, rel=0.1)
    assert served.time_to_first_token_s[-1] == pytest.approx(first_token_s, rel=0.3)


def test_past_a_full_cache_more_requests_only_wait_longer(server):
    served = server(kv_tokens=50_000).predict([3], np.array([64.0, 128])).served
    assert served.running[:, -1] == pytest.approx(50_000 / 2112, abs=1)
    assert served.tokens_per_s[1] == pytest.approx(served.tokens_per_s[0])
    assert served.request_s[1] == pytest.approx(2 * served.request_s[0])


def test_a_grid_of_loads_equals_each_load_alone(server):
    setup, batches, contexts = server(), np.array([1.0, 40, 900]), np.array([2112.0, 30_000])
    grid = setup.predict([2, 5], batches[:, None], contexts).served
    for row, column in np.ndindex(3, 2):
        alone = setup.predict([2, 5], batches[row], contexts[column]).served
        assert grid.request_s[row, column] == pytest.approx(alone.request_s)


def test_a_cached_prefix_is_not_prefilled_again(server):
    cached = server(prompt=512, context=16_384).predict([0]).served
    whole = server(prompt=16_320).predict([0]).served
    assert cached.time_per_token_s == pytest.approx(whole.time_per_token_s)
    assert cached.time_to_first_token_s < whole.time_to_first_token_s / 10


def test_disaggregation_moves_prefill_to_gpus_that_are_counted(server):
    setup = server(disaggregated=True, batch=64)
    prediction = setup.predict([3])
    served = prediction.served
    decoding = setup.with_load(output_tokens=None).predict([], served.running[0]).served
    assert served.time_per_token_s[0] == pytest.approx(decoding.time_per_token_s[0])
    requests_per_s = served.tokens_per_s[0] / 128
    busy_gpus = requests_per_s * prefill_s(setup.server.placement, setup.target, 1, 2048, 0)
    assert served.prefill_gpus[0] == pytest.approx(busy_gpus / PREFILL_BUSY_SHARE, rel=0.03)
    assert prediction.tokens_per_s_per_gpu == pytest.approx(served.tokens_per_s / (1 + served.prefill_gpus))


def test_prefill_shortens_the_best_draft(server):
    loaded = server(prompt=4096, output=32, batch=24)
    decoding = loaded.with_load(output_tokens=None)
    assert loaded.predict(range(9)).best() < decoding.predict(range(9)).best()


def test_a_drafter_that_leaves_no_room_gains_nothing_from_the_plain_servers_queue(server):
    prediction = server(kv_tokens=2000).predict([3], 64)
    served = prediction.served
    assert prediction.room[-1] == 0 < prediction.room[0]
    assert served.running[-1] == served.running[0] < 64


def test_prompts_queue_for_the_prefill_gpus_as_pollaczek_and_khinchine_say(server):
    setup = server(disaggregated=True)

    def first_token_s(batch, spread=0.0):
        # The chunk's size follows the spread too, so one request alone gives the time without a wait.
        served = setup.with_load(prompt_spread=spread).predict([], np.array([1.0, batch])).served
        return served.time_to_first_token_s[1, 0] / served.time_to_first_token_s[0, 0]

    # Of ten requests, nine bring 0.7 × 0.9 = 0.63 of the load: a wait of 0.63 / 0.37 × (1 + spread²) / 2.
    assert first_token_s(10) == pytest.approx(1 + 0.8514, abs=1e-4)
    assert first_token_s(10, spread=1.0) == pytest.approx(1 + 1.7027, abs=1e-4)


def test_a_token_of_a_prompt_is_likelier_to_be_in_a_long_one():
    """Prompts of 1,000 and 7,000 tokens have a mean of 4,000 and a spread of 0.75."""
    as_a_token_sees_it = (1000**2 + 7000**2) / (1000 + 7000)
    chunk = Requests(4000, 10, prompt_spread=0.75).chunk(500)
    assert chunk.context + chunk.tokens / 2 == pytest.approx(as_a_token_sees_it / 2)


def test_prompts_of_unlike_lengths_wait_longer_for_each_other(server):
    """The steps to a first token solve R = S (1 + Q − U (1 − spread²) / 2), with what an arrival finds."""
    even, spread = (
        server(prompt=8192, output=41).with_load(batch=20, prompt_spread=one) for one in (0.0, 1.0)
    )
    for setup, variation in ((even, 0.0), (spread, 1.0)):
        steps = 1.0
        for _ in range(500):
            rate = 19 / (40 + steps)  # of the other requests, in each step
            steps = 1 + rate * steps - rate * (1 - variation**2) / 2
        served, alone = setup.predict([]).served, setup.predict([], 1).served
        # A step with a whole chunk is nearly all prefill, so it takes as long as one request's alone.
        assert served.time_to_first_token_s[0] / alone.time_to_first_token_s[0] == pytest.approx(
            steps, rel=0.06
        )
