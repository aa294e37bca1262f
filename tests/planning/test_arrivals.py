"""`requests_per_s` and `cached_share` as a user gives them."""

import pytest

import specplan
from benchmarks import arrivals
from specplan import SpecplanError
from specplan.engines.serving import FRONT_END


@pytest.fixture(scope="module")
def server(examples):
    settings = {"model": examples / "qwen3-32b.json", "gpu": "h200", "engine": "vllm", "method": "eagle3"}
    return settings | {"alpha": 0.8, "prompt_tokens": 2048, "output_tokens": 512}


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]


def test_each_server_settles_at_its_own_concurrency(server):
    plan = specplan.recommend(**server, requests_per_s=2)
    request = plan.end_to_end
    assert request.concurrency < request.baseline_concurrency / 1.5
    assert plan.speedup > specplan.recommend(**server, batch=round(request.baseline_concurrency)).speedup


def test_longer_rounds_delay_the_first_token(server):
    request = specplan.recommend(
        **server | {"prompt_tokens": 64}, requests_per_s=3, draft_length=8
    ).end_to_end
    assert request.time_to_first_token_s > 1.15 * request.baseline_time_to_first_token_s


@pytest.mark.parametrize("command", ["recommend", "compare"])
def test_a_rate_that_cannot_be_carried_is_said_with_the_most_that_can(server, cli, command):
    plan = specplan.recommend(**server, requests_per_s=50)
    most = plan.end_to_end.max_requests_per_s
    assert plan.failure
    assert (plan.speedup, plan.end_to_end.time_per_token_s, plan.engine_settings) == (None, None, None)
    assert f"{most:.3g} requests/s" in " ".join(
        cli(command, *flags(server), "--requests-per-s", 50).out.split()
    )
    assert not specplan.recommend(**server, requests_per_s=0.99 * most).failure


def test_a_rate_that_only_speculation_carries_gets_a_command_and_no_speedup(server, cli):
    rate = 1.01 * specplan.recommend(**server, requests_per_s=1).end_to_end.baseline_max_requests_per_s
    plan = specplan.recommend(**server, requests_per_s=rate)
    assert (plan.speedup, plan.failure, plan.end_to_end.baseline_time_per_token_s) == (None, None, None)
    assert "--speculative-config" in plan.engine_settings.command
    for extra in ([], ["--explain"], ["--format", "html"]):
        assert (
            "plain decoding cannot carry"
            in cli("recommend", *flags(server), "--requests-per-s", rate, *extra).out
        )


def test_the_command_lets_in_the_requests_that_the_greatest_rate_needs(server):
    plan = specplan.recommend(**server | {"engine": "sglang"}, requests_per_s=0.1)
    words = plan.engine_settings.command.split()
    limit = int(words[words.index("--max-running-requests") + 1])
    full = specplan.recommend(**server | {"engine": "sglang"}, batch=limit, draft_length=plan.draft_length)
    assert full.memory.fits
    assert full.end_to_end.tokens_per_s_per_gpu / 512 == pytest.approx(
        plan.end_to_end.max_requests_per_s, rel=0.02
    )


@pytest.mark.parametrize(
    ("function", "changes", "words"),
    [
        (specplan.recommend, {"batch": 8}, "only one"),
        (specplan.recommend, {"output_tokens": None}, "--output-tokens"),
        (specplan.recommend, {"cached_share": 90}, "cached_share"),
        (specplan.schedule, {}, "give batch"),
        (specplan.design, {}, "give batch"),
    ],
)
def test_refusals(server, function, changes, words):
    with pytest.raises(SpecplanError, match=words):
        function(**server | {"requests_per_s": 1} | changes)


def test_a_hit_saves_prefill_and_not_attention(server):
    long = server | {"prompt_tokens": 20_000, "draft_length": 3}
    cold, hot = (specplan.recommend(**long, cached_share=one) for one in (0, "90%"))
    new_only = specplan.recommend(**long | {"prompt_tokens": 2000, "context": cold.scenario.context})
    assert hot.end_to_end.prompt_tokens == 20_000
    assert hot.baseline_step_s == cold.baseline_step_s
    assert hot.end_to_end.time_to_first_token_s < cold.end_to_end.time_to_first_token_s / 5
    assert hot.end_to_end.request_s == pytest.approx(new_only.end_to_end.request_s)


def test_the_agent_workload_is_a_long_prompt_that_is_mostly_cached(server):
    agent = server | {"prompt_tokens": None, "output_tokens": None, "workload": "agent"}
    plan = specplan.recommend(**agent)
    assert plan.scenario.prompt_tokens * (1 - plan.scenario.cached_share) == pytest.approx(2048)
    cold = specplan.recommend(**agent, cached_share=0)
    assert cold.end_to_end.time_to_first_token_s > 8 * plan.end_to_end.time_to_first_token_s
    assert specplan.recommend(**plan.scenario.model_dump()).speedup == plan.speedup


def test_a_logs_hits_and_its_long_prompts_reach_the_plan(server, tmp_path):
    """One request in twenty hits nothing, so the p99 is that of a whole prompt."""
    rows = [f"8000,100,{0 if index % 20 == 0 else 7900}" for index in range(400)]
    (tmp_path / "log.csv").write_text("\n".join(["prompt_tokens,output_tokens,cached_tokens", *rows]))
    logged = server | {"prompt_tokens": None, "output_tokens": None, "traffic": tmp_path / "log.csv"}
    plan = specplan.recommend(**logged, requests_per_s=0.01)
    whole = specplan.recommend(**logged, requests_per_s=0.01, cached_share=0).end_to_end
    assert plan.scenario.cached_share == pytest.approx(0.95 * 7900 / 8000)
    assert plan.end_to_end.time_to_first_token_s < whole.time_to_first_token_s / 5
    assert plan.end_to_end.time_to_first_token_p99_s == pytest.approx(whole.time_to_first_token_s, rel=0.1)


def test_hits_that_a_release_loses_to_speculation_are_prefilled_again(data):
    settings = {"model": data / "field" / "target-27b-hybrid.json", "gpu": "h200", "engine": "vllm"}
    settings |= {"method": "mtp", "workload": "agent", "draft_length": 3}

    def first_token_s(version, **changes):
        plan = specplan.recommend(**settings | changes, engine_version=version)
        warned = any("prefix-cache hit" in text for text in plan.warnings)
        return plan.end_to_end.time_to_first_token_s, plan.end_to_end.baseline_time_to_first_token_s, warned

    kept_s, plain_s, warned = first_token_s("0.36.0")
    assert not warned
    assert first_token_s("0.28.1") == pytest.approx(
        (first_token_s("0.28.1", cached_share=0)[0], plain_s, True)
    )
    # A layer's state of 48 × 128 × 128 numbers in 32 bits is the KV entries of about 800 tokens.
    assert first_token_s("0.32.0")[0] / kept_s == pytest.approx(1 + 800 / 2048, abs=0.15)


def test_public_runs_with_each_model_left_out(data):
    runs = arrivals.read_runs(data)
    assert FRONT_END.request_s == pytest.approx(arrivals.fit_request_s(runs), abs=3e-4)
    runs = [run for run in runs if run.row["engine_version"]]  # the others are of an engine of 2024
    fixed_s = arrivals.held_out(runs, lambda run: run.row["model"])
    limits = {"tpot_mean_ms": (0.06, 0.15), "ttft_mean_ms": (0.1, 0.2), "tpot_p99_ms": (0.12, 0.35)}
    for key, (median, worst) in (limits | {"ttft_p99_ms": (0.2, 0.6)}).items():
        found = arrivals.errors(runs, key, fixed_s)
        assert found[0] < median
        assert found[1] < worst


def test_a_deployments_limit_on_requests_sets_its_greatest_rate_and_its_file_is_patched(server, tmp_path):
    script = tmp_path / "serve.sh"
    script.write_text(f"vllm serve {server['model']} --max-num-seqs 8\n")
    own = specplan.recommend(**server, deployment=script, requests_per_s=0.3)
    eight = specplan.recommend(**server, batch=8).end_to_end
    assert own.end_to_end.baseline_max_requests_per_s == pytest.approx(8 / eight.baseline_request_s, rel=0.02)
    assert any("at most 8 requests" in text for text in own.warnings)
    assert "--speculative-config" in own.diff
