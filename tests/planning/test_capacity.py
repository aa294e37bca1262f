"""`capacity`, checked against `recommend`, against Little's law, and by brute force."""

import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specplan import SpecplanError, capacity, recommend

SHAPE = {"prompt_tokens": 2048, "output_tokens": 512}


@pytest.fixture(scope="module")
def server(examples):
    return {
        "model": examples / "qwen3-32b.json",
        "method": "eagle3",
        "gpu": "h200",
        "engine": "vllm",
        **SHAPE,
    }


def served(server, fleet, **changes):
    layout = {key: getattr(fleet, key) for key in ("tp", "ep", "attention_dp", "batch", "draft_length")}
    return recommend(**server | layout | changes)


@settings(max_examples=6)
@given(rate=st.floats(0.1, 500), goal_ms=st.floats(12, 80))
def test_the_answer_meets_the_goal_and_the_rate_as_recommend_sees_it(server, rate, goal_ms):
    result = capacity(**server, requests_per_s=rate, max_time_per_token_ms=goal_ms, gpu_price=3)
    assert result.best.gpus <= result.baseline.gpus
    assert result.baseline.draft_length == 0
    for fleet in (result.best, result.baseline):
        request = served(server, fleet).end_to_end
        assert fleet.time_per_token_s == pytest.approx(request.time_per_token_s)
        assert fleet.time_per_token_s <= goal_ms / 1e3
        assert fleet.gpus == fleet.replicas * fleet.tp
        assert fleet.replicas * fleet.batch / request.request_s >= rate * (1 - 1e-9)  # Little's law
        assert fleet.cost_per_million_tokens == pytest.approx(3 * fleet.gpus / (3600 * rate * 512) * 1e6)


def test_no_plan_on_a_grid_needs_fewer_gpus(server):
    best = capacity(**server, requests_per_s=100, max_time_per_token_ms=20).best
    counts = []
    for tp in (1, 2, 4):
        for batch in (4, 8, 16, 24, 32, 48, 64, 96):
            plan = recommend(**server, tp=tp, batch=batch)
            if plan.memory.fits and plan.end_to_end.time_per_token_s <= 0.02:
                counts.append(tp * math.ceil(100 * plan.end_to_end.request_s / batch))
    assert 0.75 * min(counts) <= best.gpus <= min(counts)


def test_the_command_is_the_answers_own(server):
    result = capacity(**server, requests_per_s=100, max_time_per_token_ms=15)
    assert result.best.draft_length > 0
    assert result.engine_settings.command == served(server, result.best).engine_settings.command
    assert result.gpus_at_low_acceptance > result.best.gpus


def test_with_no_rate_there_is_only_the_frontier(server):
    result = capacity(**server)
    assert (result.best, result.baseline, result.engine_settings) == (None, None, None)
    for speculates in (True, False):
        curve = [one for one in result.frontier if (one.draft_length > 0) == speculates]
        assert len(curve) > 4
        for faster, slower in pairwise(curve):
            assert faster.time_per_token_s < slower.time_per_token_s
            assert faster.tokens_per_s_per_gpu < slower.tokens_per_s_per_gpu


def test_an_impossible_goal_comes_with_the_nearest_that_can_be_met(server):
    result = capacity(**server, requests_per_s=5, max_time_per_token_ms=0.5)
    assert (result.best, result.baseline, result.engine_settings) == (None, None, None)
    reachable_ms = 1e3 * result.nearest.time_per_token_s
    assert capacity(**server, requests_per_s=5, max_time_per_token_ms=1.001 * reachable_ms).best
    assert not capacity(**server, requests_per_s=5, max_time_per_token_ms=0.98 * reachable_ms).best


def test_a_goal_for_the_first_token_is_held_too(server):
    free = capacity(**server, requests_per_s=50).best
    limit_s = 0.6 * free.time_to_first_token_s
    held = capacity(**server, requests_per_s=50, max_time_to_first_token_ms=1e3 * limit_s).best
    assert held.time_to_first_token_s <= limit_s
    assert held.gpus > free.gpus


def test_cards_are_ranked_by_cost(server):
    def cheapest(prices):
        return capacity(**server | {"gpu": ["h200", "b200"]}, requests_per_s=50, gpu_price=prices).best.gpu

    assert (cheapest([1, 100]), cheapest([100, 1])) == ("h200", "b200")


def test_prefill_gpus_are_counted(server):
    best = capacity(**server, requests_per_s=50, disaggregated=True).best
    assert best.prefill_gpus > 0
    assert best.gpus == best.replicas * best.tp + best.prefill_gpus


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gpu": ["h200", "b200"], "gpu_price": [1, 2, 3]}, "one for each --gpu"),
        ({"gpu": ["h200", "H200"]}, "once"),
        ({"batch": 8}, "searches"),
        ({"output_tokens": None}, "--output-tokens"),
        ({"requests_per_s": 0}, "greater than 0"),
        ({"gpu": "l4", "tp": 1}, "do not fit"),
        ({"tp": 3}, "does not divide"),
    ],
)
def test_refusals(server, changes, words):
    with pytest.raises(SpecplanError, match=words):
        capacity(**server | changes)


def test_the_page_leads_with_both_counts(cli, examples):
    flags = ["capacity", "--model", examples / "qwen3-32b.json", "--gpu", "h200", "--engine", "vllm"]
    flags += ["--requests-per-s", 100, "--max-time-per-token-ms", 12, "--gpu-price", 3]
    result = cli(*flags, "--format", "json").json
    first = f"{result['best']['gpus']} GPUs with speculation, {result['baseline']['gpus']} without"
    first += f". At low acceptance it takes {result['gpus_at_low_acceptance']}"
    assert cli(*flags).out.splitlines()[0] == first
    assert first in cli(*flags, "--format", "html").out
    assert cli(*flags, "--format", "engine").out.strip() == result["engine_settings"]["text"]
