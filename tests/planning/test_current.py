"""A server that already runs: how it is doing, what holds it back, and how its times correct the plan."""

import json
import re
from pathlib import Path

import pytest

import specplan

FIELD = Path(__file__).parents[1] / "fixtures" / "field"
LLAMA = str(Path(__file__).parents[2] / "examples" / "llama-3.1-8b.json")
SLOWER = {"model": FIELD / "target-32b.json", "gpu": "h100"}
LOG, METRICS = FIELD / "vllm-got-slower.log", FIELD / "vllm-got-slower-metrics.txt"
GOOD = [0.8, 0.6, 0.45]
SHAPE = {"model": LLAMA, "gpu": "h100", "engine": "vllm", "prompt_tokens": 1000, "output_tokens": 500}


@pytest.fixture
def plan(tmp_path):
    """For a vLLM server whose log shows these figures, and no time."""

    def plan(rates=GOOD, running=4, waiting=0, usage=5, lines=(), arguments=None, drafter=None, **settings):
        drafting = {"method": "eagle3", "num_speculative_tokens": len(rates)} | (drafter or {})
        started = {"model": LLAMA, "speculative_config": drafting if rates else None} | (arguments or {})
        log = [
            f"INFO 01-01 09:00:00 non-default args: {started}",
            *lines,
            f"INFO Avg generation throughput: 900.0 tokens/s, Running: {running} reqs, Waiting: {waiting} "
            f"reqs, GPU KV cache usage: {usage}%, Prefix cache hit rate: 10.0%",
        ]
        if rates:
            log.append(
                f"INFO SpecDecoding metrics: Mean acceptance length: {1 + sum(rates):.2f}, Accepted: "
                f"{round(5000 * sum(rates))} tokens, Drafted: {5000 * len(rates)} tokens, "
                f"Per-position acceptance rate: {', '.join(map(str, rates))}"
            )
        (tmp_path / "server.log").write_text("\n".join(log))
        return specplan.recommend(deployment=tmp_path / "server.log", gpu="h100", **settings)

    return plan


def keys(result):
    return [one.key for one in result.findings]


def speedups(result):
    return {one.draft_length: one.speedup for one in result.candidates}


@pytest.mark.parametrize(
    "sources",
    [{"deployment": [METRICS, LOG]}, {"acceptance_from": LOG}, {"acceptance_from": LOG, "traffic": METRICS}],
)
def test_a_server_that_got_slower(sources):
    result = specplan.recommend(**SLOWER, **sources)
    now, scenario = result.current, result.scenario
    assert (now.method, now.draft, now.draft_length) == ("eagle3", "/models/house-head", 5)
    assert (scenario.batch, scenario.tp, scenario.kv_dtype) == (99, 2, "fp8")
    assert result.memory.kv_tokens == pytest.approx(790_528, rel=0.01)
    assert now.speedup == speedups(result)[5] < 0.95
    assert result.draft_length <= 1
    assert keys(result)[:2] == ["past-break-even", "drafts-too-long"]


def test_the_page_leads_with_it_and_fits_a_screen(cli):
    sources = ["--deployment", str(LOG), "--deployment", str(METRICS)]
    page = cli("recommend", "--model", str(SLOWER["model"]), "--gpu", "h100", *sources).out
    assert page.startswith("Your 5 tokens give 0.")
    assert "or turn it off above" in page
    assert "You measure 43.5 ms a token" in page
    assert len(page.splitlines()) <= 30


@pytest.mark.parametrize(
    ("rate", "start"), [(2, "Your 5 tokens give 1."), (5.5, "Your server is overloaded at 5.5")]
)
def test_under_arrivals_it_is_judged_at_that_rate(cli, rate, start):
    server = ["--model", str(SLOWER["model"]), "--gpu", "h100", "--deployment", str(LOG)]
    assert cli("recommend", *server, "--requests-per-s", str(rate)).out.startswith(start)


def test_metrics_alone_do_not_name_the_drafter():
    result = specplan.recommend(**SLOWER, deployment=METRICS)
    assert (result.current.method, result.current.draft_length) == (None, 5)
    assert any("the drafter is a guess" in text for text in result.warnings)
    assert specplan.recommend(**SLOWER, deployment=METRICS, method="eagle3").current.method == "eagle3"


def test_a_healthy_server_has_no_findings_and_a_plain_one_no_current(plan):
    healthy = plan(rates=[0.75, 0.5, 0.3])
    assert (healthy.current.speedup > 1.3, healthy.findings) == (True, [])
    plain = plan(rates=[], method="eagle3")
    assert (plain.current, plain.findings, plain.scenario.batch) == (None, [], 4)


def test_another_drafter_does_not_inherit_the_acceptance(plan):
    own, other = plan(), plan(method="ngram")
    assert (other.method, other.acceptance.origin) == ("ngram", "assumed")
    assert (other.current.method, other.current.speedup) == ("eagle3", pytest.approx(own.current.speedup))


GRAPHS = (
    "WARNING CUDAGraphMode.FULL_AND_PIECEWISE is not supported with spec-decode for attention backend "
    "FlashInferBackend (support: UNIFORM_SINGLE_TOKEN_DECODE); setting cudagraph_mode=PIECEWISE"
)


@pytest.mark.parametrize(
    ("key", "evidence", "server"),
    [
        ("low-acceptance", "1.40 tokens a round", {"rates": [0.3, 0.08, 0.02]}),
        ("setup-fault", "", {"rates": [0.02, 0.0, 0.0]}),
        ("setup-fault", "none after them", {"rates": [0.25, *[0.0] * 6]}),
        ("drafts-too-short", "would give", {"rates": [0.9]}),
        ("lost-graphs", "FlashInfer cannot", {"lines": [GRAPHS]}),
        ("lost-graphs", "--enforce-eager", {"arguments": {"enforce_eager": True}}),
        (
            "cache-hits-fell",
            "10% from the 90%",
            {"cached_share": 0.9, "prompt_tokens": 8000, "output_tokens": 99},
        ),
        (
            "drafter-memory",
            "99% full and 6 wait",
            {"running": 12, "waiting": 6, "usage": 99, "context": 32_000},
        ),
    ],
)
def test_each_cause_comes_first_where_it_is_the_cause(plan, key, evidence, server):
    first = plan(**server).findings[0]
    assert (first.key, evidence in first.text) == (key, True)


def test_a_server_whose_cache_is_full_still_gets_a_plan(tmp_path):
    text = re.sub(r"usage: [\d.]+%", "usage: 100.0%", LOG.read_text())
    (tmp_path / "full.log").write_text(text)
    result = specplan.recommend(**SLOWER, deployment=tmp_path / "full.log")
    assert (result.memory.fits, "drafter-memory" in keys(result)) == (True, True)


def test_a_drafter_that_never_pays_is_said_to(plan):
    result = plan(rates=[0.7], running=1, drafter={"method": "draft_model", "model": LLAMA})
    assert "break even at no load" in result.findings[0].text


def test_requests_that_wait_with_room_to_spare_are_not_the_drafters_doing(plan):
    assert "drafter-memory" not in keys(plan(waiting=50, usage=20))


def test_a_context_past_the_drafters_explains_its_acceptance(plan, tmp_path):
    head = json.loads(Path(LLAMA).read_text()) | {"architectures": ["LlamaForCausalLMEagle3"]}
    head |= {"num_hidden_layers": 1, "max_position_embeddings": 2048, "rope_scaling": None}
    (tmp_path / "head.json").write_text(json.dumps(head))
    server = {"rates": [0.25, 0.05, 0.01], "drafter": {"model": str(tmp_path / "head.json")}}
    past, within = keys(plan(context=16_000, **server)), keys(plan(context=1500, **server))
    assert (past[0], "low-acceptance" in past) == ("past-trained-context", False)
    assert (within[0], "past-trained-context" in within) == ("low-acceptance", False)


def test_requests_that_share_a_prefix_fit_as_they_were_seen_to(plan):
    """200 requests of 30,000 tokens would need ten times the logged cache."""
    counts = {"prompt_tokens": 3e7, "generation_tokens": 2e5, "request_success": 1000}
    lines = [
        "INFO GPU KV cache size: 400,000 tokens",
        *(f"vllm:{key}_total {n}" for key, n in counts.items()),
    ]
    assert plan(running=200, usage=50, lines=lines).memory.fits
    assert not plan(running=200, usage=50, lines=lines, batch=1000).memory.fits


def test_a_changed_layout_keeps_none_of_the_logged_capacity(plan):
    lines = ["INFO GPU KV cache size: 300,000 tokens"]
    assert plan(lines=lines).memory.kv_tokens == pytest.approx(300_000, rel=0.02)
    assert plan(lines=lines, tp=2).memory.kv_tokens > 800_000


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_metrics_give_the_gpus_by_their_capacity(tmp_path, tp):
    settings = {"model": LLAMA, "gpu": "h100", "method": "ngram"}
    tokens = specplan.recommend(**settings, engine="vllm", tp=tp).memory.kv_tokens * 0.9
    (tmp_path / "metrics.txt").write_text(f'vllm:cache_config_info{{kv_cache_size_tokens="{tokens:.0f}"}} 1')
    assert specplan.recommend(**settings, deployment=tmp_path / "metrics.txt").tp == tp


def test_the_capacity_of_a_plain_server_shrinks_by_the_planned_drafter(plan):
    memory = plan(rates=[], lines=["INFO GPU KV cache size: 400,000 tokens"], method="eagle3").memory
    assert memory.kv_tokens < memory.baseline_kv_tokens == pytest.approx(400_000, rel=0.01)


def timed(ratio, **settings):
    """A plan for a server that drafts 3, before and after it is told of a time `ratio` times its own."""
    settings = (
        SHAPE | {"method": "eagle3", "accept_rates": GOOD, "accept_length_at": 3, "batch": 32} | settings
    )
    before = specplan.recommend(**settings, draft_length=3)
    time_ms = 1000 * ratio * before.end_to_end.time_per_token_s
    return before, specplan.recommend(**settings, draft_length=3, measured_time_per_token_ms=time_ms)


@pytest.mark.parametrize("ratio", [0.5, 0.9, 1, 1.15, 3])
def test_a_measured_time_is_met_and_only_a_large_gap_is_doubted(ratio):
    before, after = timed(ratio)
    assert after.end_to_end.time_per_token_s == pytest.approx(
        ratio * before.end_to_end.time_per_token_s, rel=1e-3
    )
    assert after.measured.predicted_s == pytest.approx(before.end_to_end.time_per_token_s)
    assert (
        after.speedup == pytest.approx(before.speedup)
        if ratio == 1
        else (after.speedup < before.speedup) == (ratio > 1)
    )
    widths = [one.speedup_range[1] / one.speedup_range[0] for one in (before, after)]
    doubted = any("cannot explain" in text for text in after.warnings)
    assert doubted == (widths[1] > 1.15 * widths[0]) == (ratio in (0.5, 3))


def test_a_slow_plain_server_has_slower_times_and_the_same_speedup():
    settings = SHAPE | {"method": "eagle3", "batch": 32}
    before = specplan.recommend(**settings)
    time_s = 1.2 * before.end_to_end.baseline_time_per_token_s
    after = specplan.recommend(**settings, measured_time_per_token_ms=1000 * time_s)
    assert (after.end_to_end.baseline_time_per_token_s, after.decode_speedup) == pytest.approx(
        (time_s, before.decode_speedup)
    )


@pytest.mark.parametrize("batch", [1, 60, 200])
def test_a_time_gives_the_load_where_nothing_else_does(batch):
    time_s = specplan.recommend(**SHAPE, method="eagle3", batch=batch).end_to_end.baseline_time_per_token_s
    found = specplan.recommend(**SHAPE, method="eagle3", measured_time_per_token_ms=1000 * time_s)
    assert (found.scenario.batch, found.measured.gave_load) == (pytest.approx(batch, rel=0.05), True)


def test_a_time_stays_with_the_load_at_which_it_was_measured():
    own, other = (
        specplan.recommend(**SLOWER, deployment=[LOG, METRICS], **more) for more in ({}, {"batch": 4})
    )
    assert other.measured == own.measured
    assert other.current.speedup > 1


def test_the_other_commands_follow_the_same_corrected_server():
    settings = SLOWER | {"deployment": [LOG, METRICS]}
    plan, (entry,) = specplan.recommend(**settings), specplan.compare(**settings, method="eagle3").entries
    assert (entry.draft_length, entry.speedup) == (plan.draft_length, pytest.approx(plan.speedup))
    fleet = specplan.capacity(**settings, requests_per_s=20, max_time_per_token_ms=60).best
    again = specplan.recommend(
        **settings, requests_per_s=20 / fleet.replicas, draft_length=fleet.draft_length
    )
    assert fleet.time_per_token_s == pytest.approx(again.end_to_end.time_per_token_s, rel=1e-3)


def test_a_schedule_that_does_not_run_yet_is_not_laid_over_the_logged_length():
    config = {"method": "eagle3", "model": "/models/house-head", "num_speculative_tokens": 2}
    config["num_speculative_tokens_per_batch_size"] = [[1, 43, 2], [44, 128, 1]]
    command = f"vllm serve /models/m -tp 2 --speculative-config '{json.dumps(config)}'"
    result = specplan.recommend(deployment=[command, str(FIELD / "vllm-got-slower.log")], **SLOWER)
    assert (result.current.draft_length, result.measured.draft_length) == (5, 5)


def test_a_tree_accepts_what_its_log_says(tmp_path):
    settings = (
        "server_args=ServerArgs(model_path='/m', speculative_algorithm='EAGLE3', speculative_num_steps=5, "
        "speculative_eagle_topk=4, speculative_num_draft_tokens=16)\n"
    )
    step = "Decode batch, #running-req: 4, #token: 7200, accept len: 2.60, gen throughput (token/s): 900.00\n"
    (log := tmp_path / "sglang.log").write_text(settings + 50 * step)
    result = specplan.recommend(deployment=str(log), model=LLAMA, gpu="h100", draft_length=5)
    (own,) = result.candidates
    assert (own.verified_tokens, own.accept_length) == (16, pytest.approx(2.6, abs=0.01))
    assert "tree-too-wide" not in {one.key for one in result.findings}
    busy = specplan.recommend(deployment=str(log), model=LLAMA, gpu="h100", batch=48)
    assert (keys(busy)[0], busy.scenario.tree_tokens) == ("tree-too-wide", None)
    chain = {"deployment": f"sglang serve --model-path {LLAMA}", "method": "eagle3", "gpu": "h100"}
    assert 1.5 < specplan.recommend(**chain, acceptance_from=log, draft_length=5).chosen.accept_length < 2.3


def test_metrics_of_a_quiet_moment_give_the_load_at_which_their_time_was_taken(tmp_path):
    def planned(running):
        text = re.sub(r"(num_requests_running\S+) \S+", rf"\1 {running}", METRICS.read_text())
        (tmp_path / "metrics.txt").write_text(text)
        server = {"tp": 2, "method": "eagle3", "weight_dtype": "fp8"}
        return specplan.recommend(**SLOWER, **server, deployment=tmp_path / "metrics.txt")

    assert planned(96).scenario.batch == 96
    assert planned(2).scenario.batch == planned(0).scenario.batch > 60


def test_compare_takes_only_one_entry_for_a_drafter_that_metrics_do_not_name():
    ranking = specplan.compare(**SLOWER, deployment=METRICS)
    plan = specplan.recommend(**SLOWER, deployment=METRICS)
    (own,) = (one for one in ranking.entries if one.accept_length and not one.acceptance_guessed)
    assert (own.method, own.speedup) == (plan.method, pytest.approx(plan.speedup))
    speedups = [one.speedup for one in ranking.entries if one.speedup and one.runs and not one.hypothetical]
    assert speedups[0] == max(speedups)


def test_a_request_log_keeps_the_hits_that_the_metrics_show(tmp_path):
    (log := tmp_path / "log.csv").write_text("prompt_tokens,output_tokens\n" + "900,100\n" * 9)
    scenario = specplan.recommend(**SLOWER, deployment=METRICS, traffic=log).scenario
    assert (scenario.prompt_tokens, scenario.cached_share) == (900, 0.5)
