"""A plan's first lines must not promise what the server will not do."""

import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan import SpecplanError, capacity, compare, recommend, schedule
from specplan.planning.ceiling import limit_arithmetic


@given(st.integers(1, 1024), st.integers(1, 4096))
def test_the_arithmetic_is_true_as_written(rows, per_token):
    left, right = limit_arithmetic(rows, per_token).replace("−", "-").split(" = ")
    assert eval(left, {"floor": math.floor}) == int(right)


def test_a_bare_plan_says_what_g_is_and_then_what_to_do(cli, examples):
    flags = ["recommend", "--model", examples / "llama-3.1-70b.json"]
    text = " ".join(cli(*flags).out.split())
    length = cli(*flags, "--method", "eagle3", "--format", "json").json["draft_length"]
    in_order = [
        "128/8 − 1 = 15",
        "query heads that share a KV head",
        "ceiling",
        f"--method eagle3: {length} tokens",
        "dflash",
    ]
    assert re.search(".*".join(map(re.escape, in_order)), text)


def test_the_tile_does_not_limit_a_model_with_one_head_in_a_group(cli, config):
    assert "tile does not limit this model" in cli("recommend", "--model", config(num_key_value_heads=32)).out


@pytest.mark.parametrize("load", [{}, {"batch": 16}, {"tp": 2, "batch": 24}])
def test_each_row_is_what_its_method_gives(examples, load):
    scenario = {"model": examples / "llama-3.1-70b.json", "gpu": "h100", **load}
    rows = recommend(**scenario).methods
    assert len(rows) == 4
    for row in rows:
        plan = recommend(**scenario, method=row.method)
        assert (row.draft_length, row.speedup, row.tp, row.fits) == (
            plan.draft_length,
            plan.speedup,
            plan.tp,
            plan.memory.fits,
        )


def test_the_context_follows_the_prompt(examples):
    model = examples / "llama-3.1-8b.json"
    assert recommend(model=model, prompt_tokens="8k", output_tokens=1000).scenario.context == 8192 + 500
    assert recommend(model=model, prompt_tokens="8k").scenario.context == 8192
    assert not recommend(
        model=model, gpu="h100", tp=1, batch=100, prompt_tokens="8k", output_tokens=64
    ).memory.fits
    short = recommend(model=model, prompt_tokens="8k", output_tokens=64, context=2048)
    assert any("shorter than the prompt" in text for text in short.warnings)
    assert short.end_to_end == recommend(model=model, prompt_tokens="8k", output_tokens=64).end_to_end


def test_weights_of_an_unknown_size_get_no_speedup_until_their_type_is_given(examples):
    config = json.loads((examples / "llama-3.1-8b.json").read_text())

    def plan(quantization, **settings):
        return recommend(model=config | {"quantization_config": quantization}, method="ngram", **settings)

    unknown = plan({"quant_method": "aqlm"})
    assert (unknown.speedup, "--weight-dtype" in unknown.obstacle) == (None, True)
    given, stated = (
        plan({"quant_method": "aqlm"}, weight_dtype="int4"),
        plan({"quant_method": "x", "bits": 4}),
    )
    assert stated.memory.weight_bytes == pytest.approx(given.memory.weight_bytes, rel=0.03)
    assert min(given.speedup, stated.speedup) > 1


def test_a_length_that_slows_whole_requests_is_not_headlined_as_a_gain(cli, examples):
    flags = [
        "recommend",
        "--model",
        examples / "llama-3.1-8b.json",
        "--gpu",
        "h200",
        "--method",
        "draft-model",
    ]
    flags += ["--alpha", 0.8, "--batch", 4, "--prompt-tokens", "32k", "--output-tokens", 8]
    given_length = [*flags, "--draft-length", 3]
    result = cli(*given_length, "--format", "json").json
    assert result["speedup"] < 1 < result["decode_speedup"]
    assert any("whole requests get slower" in text for text in result["warnings"])
    assert "Do not speculate" in " ".join(cli(*given_length).out.splitlines()[:2])
    assert cli(*flags, "--format", "json").json["draft_length"] == 0


@pytest.mark.parametrize("load", [["--gpu", "l4", "--tp", 1], ["--gpu", "h200", "--tp", 2, "--batch", 4000]])
def test_what_does_not_fit_gets_no_speedup_in_the_headline(cli, examples, load):
    page = cli("recommend", "--model", examples / "llama-3.1-70b.json", "--method", "eagle3", *load).out
    assert "not fit" in page.splitlines()[0]
    assert not re.search(r"\d×", page.splitlines()[0])


def test_a_latency_goal_counts_prefill(examples):
    server = {"model": examples / "qwen3-32b.json", "method": "eagle3", "gpu": "h200"}
    shape = {"prompt_tokens": 4096, "output_tokens": 256}
    result = schedule(**server, **shape, max_time_per_token_ms=30)
    batch = result.latency_goal.max_batch
    length = next(one.draft_length for one in result.ranges if one.max_batch >= batch)
    assert recommend(**server, **shape, batch=batch, draft_length=length).end_to_end.time_per_token_s <= 0.03
    assert recommend(**server, **shape, batch=batch + 2).end_to_end.time_per_token_s > 0.03
    unshaped = schedule(**server, max_time_per_token_ms=30)
    assert unshaped.latency_goal == schedule(**server, workload="chat", max_time_per_token_ms=30).latency_goal
    assert any("Workload chat" in text for text in unshaped.assumptions)
    assert any("tile is assumed" in text for text in unshaped.assumptions)


def test_throughput_stops_growing_once_the_cache_is_full(examples):
    result = schedule(model=examples / "qwen3-32b.json", method="eagle3", gpu="h100", tp=1, context=4096)
    queued = [one for one in result.points if one.batch > result.baseline_kv_batch]
    assert len(queued) > 1
    assert queued[0].baseline_tokens_per_s == pytest.approx(queued[-1].baseline_tokens_per_s)


def test_layers_that_the_model_lacks_are_marked_wherever_they_are_ranked_or_headlined(cli, examples, config):
    flags = ["--model", examples / "llama-3.1-8b.json", "--method", "mtp"]
    for command in ("recommend", "schedule", "capacity", "compare"):
        assert "hypothetical" in cli(command, *flags).out.splitlines()[0].lower()
    entries = compare(model=examples / "llama-3.1-8b.json", method=["mtp", "ngram"]).entries
    assert [(one.method, one.hypothetical) for one in entries] == [("ngram", False), ("mtp", True)]
    assert not recommend(model=config(num_nextn_predict_layers=1), method="mtp").hypothetical


@pytest.mark.parametrize(
    ("draft", "settings"),
    [
        ({"vocab_size": 151_936, "num_hidden_layers": 4}, {"alpha": 0.8, "draft_length": 3}),
        ({"num_hidden_layers": 1, "draft_vocab_size": 32_000}, {"method": "eagle"}),
    ],
)
def test_a_drafter_that_cannot_work_gets_no_speedup_and_no_command(examples, config, draft, settings):
    settings = {
        "model": examples / "llama-3.1-8b.json",
        "draft": config(**draft),
        "engine": "sglang",
        **settings,
    }
    plan = recommend(**settings)
    assert (plan.speedup, plan.speedup_range, plan.engine_settings) == (None, None, None)
    assert plan.obstacle in plan.warnings
    for command in (schedule, capacity):
        with pytest.raises(SpecplanError, match=re.escape(plan.obstacle)):
            command(**settings)
