"""The loaded server's closed form, against a simulation of a scheduler that takes one step at a time."""

from dataclasses import replace

import numpy as np
import pytest

from specplan.core.settings import Scenario
from specplan.setup.resolve import resolve
from specplan.speculation.load import Requests
from specplan.speculation.round import prefill_s
from specplan.speculation.steady_state import PREFILL_BUSY_SHARE
from tests.scheduler import simulate

ALPHA = 0.7


@pytest.fixture
def server(examples):
    def build(prompt=2048, output=128, spreads=(0.0, 0.0), **settings):
        usual = {"gpu": "h100-sxm", "engine": "vllm", "method": "eagle3", "alpha": ALPHA, "tp": 1}
        context = prompt + int(output * (1 + spreads[1] ** 2) / 2)
        shape = {"prompt_tokens": prompt, "output_tokens": output, "context": context}
        setup = resolve(Scenario(model=str(examples / "llama-3.1-8b.json"), **usual | shape | settings))
        return setup.with_load(prompt_spread=spreads[0], output_spread=spreads[1])

    return build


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
    setup = server(spreads=(0, 0.3), **settings)
    prediction = setup.predict([length], concurrent)
    served, places = prediction.served, min(int(prediction.room[-1]), concurrent)
    run = simulate(setup, length, places, concurrent=concurrent, requests=800)
    assert served.tokens_per_s[-1] == pytest.approx(run.tokens_per_s, rel=0.05)
    assert served.time_per_token_s[-1] == pytest.approx(run.mean_token_s, rel=0.1)
    assert served.time_to_first_token_s[-1] == pytest.approx(run.first_token_s.mean(), rel=0.3)
    first_token_s, token_s = served.times_at(99)
    assert token_s[-1] == pytest.approx(np.percentile(run.token_s, 99), rel=0.2)
    assert 0.7 < first_token_s[-1] / np.percentile(run.first_token_s, 99) < 1.6


@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize("load", [0.3, 0.7, 0.9])
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"prompt": 256, "output": 64}, id="short prompts"),
        pytest.param({"spreads": (1, 0.7)}, id="varied lengths"),
        pytest.param({"prompt": 20_000, "output": 64}, id="several chunks"),
        pytest.param({"kv_tokens": 50_000, "spreads": (0, 0.5)}, id="full cache"),
        pytest.param({"engine": "sglang", "spreads": (0.5, 0)}, id="prefill in steps of its own"),
        pytest.param({"prompt": 1024, "engine_version": "0.11.0"}, id="no step scheduled ahead"),
    ],
)
def test_random_arrivals_agree_with_a_simulation(server, length, load, settings):
    """Near saturation 1% in a step's time is 10% in a request's, and the simulation is itself noisy."""
    setup = server(**settings)
    arrivals = setup.with_load(requests_per_s=1).predict([length]).arrivals
    rate, near = load * arrivals.most_per_s[-1], load > 0.8
    served = setup.with_load(requests_per_s=rate).predict([length]).served
    run = simulate(
        setup, length, int(arrivals.places[-1]), requests_per_s=rate, requests=12_000 if near else 2000
    )
    first_token_s, token_s = served.times_at(99)
    predicted = served.time_per_token_s[-1], served.time_to_first_token_s[-1], token_s[-1], first_token_s[-1]
    means = run.mean_token_s, run.first_token_s.mean()
    simulated = *means, np.percentile(run.token_s, 99), np.percentile(run.first_token_s, 99)
    factors = (1.05, 1.1, 1.2, 1.35) if load < 0.5 else (1.2, 1.45, 1.5, 2)
    assert np.all(np.abs(np.log(np.divide(predicted, simulated))) < np.log(factors))


def test_the_greatest_rate_is_what_a_flooded_server_ends(server):
    setup = server(kv_tokens=50_000, spreads=(0, 0.3))
    arrivals = setup.with_load(requests_per_s=1).predict([3]).arrivals
    for index, length in enumerate((0, 3)):
        run = simulate(setup, length, int(arrivals.places[index]), requests_per_s=1e4, requests=1000)
        assert arrivals.most_per_s[index] == pytest.approx(run.tokens_per_s / 128, rel=0.05)


def test_one_place_is_pollaczek_and_khinchines_queue(server):
    setup = server(prompt=16, output=1000)
    setup = replace(setup, server=replace(setup.server, max_batch=1))
    alone_s = setup.with_load(requests_per_s=1e-9).predict([]).served.request_s[0]
    served = setup.with_load(requests_per_s=0.6 / alone_s).predict([]).served
    assert served.request_s[0] / alone_s == pytest.approx(1 + 0.6 / (2 * (1 - 0.6)), rel=0.01)


def test_rare_arrivals_are_each_alone(server):
    setup = server()
    rare, alone = setup.with_load(requests_per_s=1e-6).predict([3]).served, setup.predict([3], 1).served
    assert rare.time_per_token_s == pytest.approx(alone.time_per_token_s, rel=1e-3)
    assert rare.time_to_first_token_s == pytest.approx(alone.time_to_first_token_s, rel=1e-3)


def front_end_s(setup):
    request_s, token_s = setup.server.placement.serving.front_end
    return request_s + token_s * setup.load.prompt_tokens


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
    tokenising_s = front_end_s(server(prompt=16_320))  # of the prefix too
    assert 0 < cached.time_to_first_token_s - tokenising_s < whole.time_to_first_token_s / 10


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
        crowded_s, alone_s = served.time_to_first_token_s[::-1, 0] - front_end_s(setup)
        return crowded_s / alone_s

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
        prefill_s, alone_s = (
            setup.with_load(requests_per_s=1)
            .predict([])
            .arrivals.loaded.steps(np.array([running]))
            .prefill_s[0]
            for running in (20.0, 1.0)
        )
        # A step with a whole chunk is nearly all prefill, so it takes as long as one request's alone.
        assert prefill_s / alone_s == pytest.approx(steps, rel=0.06)
