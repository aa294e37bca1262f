"""`capacity`, checked against `recommend`, against Little's law, and by brute force."""

import re
import shlex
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


@pytest.fixture(autouse=True)
def _savings_only_where_read(request, monkeypatch):
    """Searching for them takes over half of a plan's time."""
    if not re.search("saving|stands_alone|impossible|prefill", request.node.name):
        monkeypatch.setattr("specplan.planning.capacity.savings", lambda *_: [])


def served(server, fleet, **changes):
    layout = {
        key: getattr(fleet, key) for key in ("tp", "ep", "attention_dp", "requests_per_s", "draft_length")
    }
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
        for replicas in range(best.gpus // tp - 2, best.gpus // tp + 1):
            request = recommend(**server, tp=tp, requests_per_s=100 / replicas).end_to_end
            if 100 / replicas <= 0.85 * request.max_requests_per_s and request.time_per_token_s <= 0.02:
                counts.append(tp * replicas)
    assert best.gpus == min(counts)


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


def test_a_goal_for_a_percentile_is_held_at_that_percentile(server):
    load = server | {"requests_per_s": 50, "max_time_per_token_ms": 25, "max_time_to_first_token_ms": 600}
    mean, p90, p99 = (capacity(**load, percentile=one).best for one in (None, "p90", 99))
    assert mean.gpus <= p90.gpus < p99.gpus
    assert mean.time_per_token_p99_s > 0.025 >= p99.time_per_token_p99_s == p99.time_per_token_percentile_s
    assert p99.time_to_first_token_p99_s <= 0.6


def test_headroom_is_kept_on_every_replica(server):
    usual, none, half = (
        capacity(**server, requests_per_s=300, headroom=one).best for one in (None, 0, "50%")
    )
    assert [one.utilization for one in (usual, none, half)] == pytest.approx([0.84, 0.98, 0.49], abs=0.0101)
    assert none.gpus < usual.gpus < half.gpus


def test_cached_prompts_need_fewer_gpus(server):
    load = server | {"prompt_tokens": 20_000, "output_tokens": 100, "requests_per_s": 10}
    assert capacity(**load, cached_share=0.95).best.gpus < capacity(**load).best.gpus / 3


def test_cards_within_each_others_range_are_tied(server):
    load = server | {"engine": None, "gpu": ["h200", "mi300x", "l40s"], "requests_per_s": 100}
    result = capacity(**load)
    h200, amd, _ = (card.best for card in result.cards)
    assert [card.tied for card in result.cards] == [True, True, False]
    assert h200.gpus_range[0] < h200.gpus < h200.gpus_range[1]
    assert amd.gpus_range[1] / amd.gpus_range[0] > 1.15 * h200.gpus_range[1] / h200.gpus_range[0]
    assert not any(card.tied for card in capacity(**load, gpu_price=[1, 5, 5]).cards)


def test_each_saving_is_what_capacity_answers_with_its_flags(server):
    load = server | {"tp": 1, "method": "ngram", "requests_per_s": 60, "max_time_per_token_ms": 25}
    result = capacity(**load)
    changes = {one.change: one for one in result.savings}
    assert {"--kv-dtype fp8", "--disaggregated", "--method eagle3"} <= changes.keys()
    assert result.scenario.kv_dtype is None
    for change, one in changes.items():
        given = {key.replace("-", "_"): value or True for key, value in re.findall(r"--(\S+) ?(\w*)", change)}
        assert one.gpus == capacity(**load | given).best.gpus < result.best.gpus
        assert one.changes_output == ("fp8" in change)


def test_another_drafters_saving_names_the_flags_that_it_replaces(server):
    load = server | {"tp": 1, "method": "ngram", "requests_per_s": 60, "max_time_per_token_ms": 25}
    changes = {one.change: one.gpus for one in capacity(**load, alpha=0.2, draft_length=3).savings}
    promised = changes["--method eagle3 in place of --draft-length and --alpha"]
    assert promised == capacity(**load | {"method": "eagle3"}).best.gpus


def test_the_page_stands_alone(cli, examples):
    flags = ["capacity", "--model", examples / "qwen3-32b.json", "--gpu", "h200", "--gpu", "b200"]
    flags += ["--gpu-price", 3, "--gpu-price", 5, "--workload", "agent", "--requests-per-s", 20]
    flags += ["--max-time-per-token-ms", 40, "--percentile", 95, "--tp", 2]
    result = cli(*flags, "--format", "json").json
    prices = {"h200": 3, "b200": 5}
    costs = [one["gpus"] * prices[one["gpu"]] * 730 for one in (result["best"], result["baseline"])]
    assert costs == [result["best"]["cost_per_month"], result["baseline"]["cost_per_month"]]
    for page in (" ".join(cli(*flags).out.split()), cli(*flags, "--format", "html").out):
        for words in ("94% cached", "context 32,768", "p95 of at most 40 ms", "b200 at $5.00/h"):
            assert words in page
        assert all(f"${cost:,}" in page for cost in costs)
    assert f"{result['baseline']['gpu']} GPUs without" in page
    assert cli(*shlex.split(result["command"])[1:], "--format", "json").json == result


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
        ({"percentile": 0.99}, "such as 99"),
        ({"headroom": 15}, "headroom"),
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


@pytest.mark.parametrize(("whose", "prompt"), [(None, 500), ("other", 900), ("all", 700)])
def test_a_log_of_several_models_is_planned_for_the_right_one(examples, tmp_path, whose, prompt):
    rows = [f"{at},{'qwen3-32b,500' if at % 2 else 'other,900'},100" for at in range(40)]
    log = tmp_path / "log.csv"
    log.write_text("\n".join(["arrival_s,model,prompt_tokens,output_tokens", *rows]))
    need = capacity(model=examples / "qwen3-32b.json", gpu="h200", traffic=log, traffic_model=whose)
    assert need.scenario.prompt_tokens == prompt
