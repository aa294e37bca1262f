"""llama.cpp's drafts of uneven length: its gate and its lookups. Also its threads and its cliffs."""

import json
from dataclasses import replace

import numpy as np
import pytest

import specplan
from specplan import SpecplanError
from specplan.core.settings import Scenario
from specplan.render import compare, schedule
from specplan.render.recommend import print_recommendation
from specplan.setup.resolve import resolve
from specplan.speculation.acceptance import SurvivalCurve
from specplan.speculation.drafter import Draft
from specplan.speculation.gate import Gate, chain
from specplan.speculation.round import speculative_round
from tests.planning.test_llama_cpp import HYBRID, MOE, plan

OLD_MAC = {"gpu": "m3-pro-36gb", "engine_version": "b10964", "method": "draft-model"}


def simulated(curve, gate, depth, steps=40_000):
    """llama.cpp's loop on random tokens: how many each step verifies, and how many of those it accepts."""
    rng, chances = np.random.default_rng(0), curve.conditional(depth)
    right, stopped = rng.random((steps, depth)) < chances, gate.p_min**gate.overconfidence
    unsure = rng.random((steps, depth)) < stopped * np.where(right, gate.right_stopped * (1 - chances), 1)
    kept = np.minimum(np.cumprod(~unsure, axis=1).sum(1) + gate.keeps_unsure, depth)
    return kept, np.minimum(np.cumprod(right, axis=1).sum(1), kept)


@pytest.mark.parametrize("keeps_unsure", [False, True])
def test_a_gated_chain_is_what_the_drafting_loop_gives(keeps_unsure):
    curve, gate = SurvivalCurve(0.8, 1.3), Gate(0.7, keeps_unsure)
    kept, accepted = simulated(curve, gate, 8)
    expected = [kept.mean(), accepted.mean(), (accepted < kept).mean()]
    assert [one.sum() for one in chain(curve, gate, 8)] == pytest.approx(expected, rel=0.02)


def test_a_gated_round_is_the_mean_of_the_rounds_that_occur(examples):
    settings = {"method": "draft-model", "alpha": 0.7, "p_min": 0.7, "weight_dtype": "Q4_K_M", "gpu": "3090"}
    setup = resolve(Scenario(model=examples / "llama-3.1-8b.json", **settings))
    serving = replace(setup.server.placement.serving, reshape_layer_s=0)
    server = replace(setup.server, placement=replace(setup.server.placement, serving=serving))
    kept, _ = simulated(setup.expectation.curve, server.gate, 12)
    rounds = speculative_round(server, Draft(np.minimum(kept + 1.0, 12), kept + 1.0), 1, setup.context)
    predicted_s = replace(setup, server=server).predict([12]).round_s[1]
    assert predicted_s == pytest.approx(rounds.total_s.mean(), rel=0.02)
    assert setup.predict([12]).round_s[1] > predicted_s  # its graph is built again


def test_a_gate_is_chosen_where_tokens_are_dear_and_every_command_has_it():
    settings = OLD_MAC | {"model": HYBRID, "weight_dtype": "Q4_K_M"}
    best = specplan.recommend(**settings)
    assert best.speedup > 1.05 * specplan.recommend(**settings, p_min=0).speedup
    (entry,) = (compared := specplan.compare(**settings)).entries
    assert (entry.draft_length, entry.p_min, entry.speedup) == (best.draft_length, best.p_min, best.speedup)
    for result in (best, compared, specplan.schedule(**settings, max_batch=1)):
        assert f"--spec-draft-p-min {best.p_min:g}" in result.engine_settings.text
    again = specplan.recommend(**settings, draft_length=best.draft_length, p_min=best.p_min)
    assert again.speedup == pytest.approx(best.speedup)


@pytest.mark.parametrize("given", [{"alpha": 0.7}, {"draft_length": 8, "accept_length": 3}])
def test_no_gate_is_searched_for_an_alpha_or_a_measured_run(given):
    assert plan(HYBRID, **OLD_MAC, **given).p_min == 0


@pytest.mark.parametrize(("engine", "is_gated"), [("lmstudio", True), ("ollama", False)])
def test_no_gate_is_searched_for_an_app_without_one(engine, is_gated):
    given = {"gpu": "RX 6700 XT", "weight_dtype": "Q2_K", "method": "mtp", "engine": engine}
    assert bool(plan(HYBRID, **given, accept_length=3.2, accept_length_at=3).p_min) is is_gated


def test_a_gated_search_ends_where_the_measurements_do():
    result = plan(method="draft-model", alpha=0.99, p_min=0.6)
    assert result.draft_length <= 16 < max(result.candidates, key=lambda one: one.speedup).draft_length


def test_a_figure_is_of_the_given_gate_unless_it_says_otherwise():
    run = {"method": "mtp", "accept_length": 2.5, "draft_length": 6}
    assert plan(HYBRID, **run, p_min=0.75).chosen.accept_length == pytest.approx(2.5)
    assert plan(HYBRID, **run, p_min=0.75, accept_p_min=0).chosen.accept_length < 2.4
    assert plan(HYBRID, **run, p_min=0, accept_p_min=0.75).chosen.accept_length > 2.6


def test_a_gated_share_only_shifts_the_typical_acceptance():
    run = {"method": "mtp", "draft_length": 6, "p_min": 0.75}
    low, high = (plan(HYBRID, **run, accepted_share=share).chosen.accept_length for share in (0.6, 0.9))
    assert 1.5 < low < plan(HYBRID, **run).chosen.accept_length < high < 5


def test_a_replay_s_counts_replace_the_published_gate(tmp_path):
    """This drafter is sure exactly where it is right, so the gate costs it no token."""
    rates = [0.6**position for position in range(1, 17)]
    counts = np.round(1e6 * np.cumsum(rates)).astype(int).tolist()
    gate = {
        "p_min": 0.6,
        "steps": [10**6] * 16,
        "rounds": [600_000] * 16,
        "drafted": counts,
        "accepted": counts,
    }
    path = tmp_path / "acceptance.json"
    path.write_text(
        json.dumps(
            {
                "schema_version": 1,
                "acceptance": {"source": "a replay", "per_position": rates, "gates": [gate]},
            }
        )
    )
    result = plan(**OLD_MAC, acceptance_from=path)
    assert result.p_min == 0.6
    assert result.chosen.accept_length == pytest.approx(1 + sum(rates[: result.draft_length]), rel=1e-3)


def test_a_running_server_keeps_its_gate_in_current_and_gets_the_best_one():
    command = "llama-server -m a.gguf --spec-type draft-simple --spec-draft-n-max 6 --spec-draft-p-min 0.2"
    result = plan(HYBRID, **OLD_MAC, deployment=command)
    own = plan(HYBRID, **OLD_MAC, draft_length=6, p_min=0.2, context=result.scenario.context)
    assert result.current.speedup == pytest.approx(own.speedup)
    assert result.p_min > 0.2
    assert f"--spec-draft-p-min {result.p_min:g}" in result.diff


@pytest.mark.parametrize("setting", ["p_min", "lookup_share"])
def test_only_llama_cpp_s_drafters_take_these(setting):
    with pytest.raises(SpecplanError, match=f"{setting} is a setting of llama.cpp"):
        plan(engine="vllm", weight_dtype=None, method="eagle3", **{setting: 0.5})
    assert any(setting in warning for warning in plan(method="ngram", **{setting: 0.5}).warnings)


def test_a_lookup_that_seldom_finds_a_draft_costs_little():
    assert 0.85 < plan(method="ngram", accept_length=1.04, draft_length=48, gpu="m4-pro").speedup < 1.04


def test_a_stacked_lookup_takes_over_the_copied_text():
    run = {"method": "eagle3", "alpha": 0.95, "draft_length": 4}
    alone, stacked = plan(**run), plan(**run, lookup_share=0.5)
    head, lookup = sum(0.95**i for i in range(5)), sum(0.975**i for i in range(65))
    assert stacked.chosen.accept_length == pytest.approx(1 / (0.5 / head + 0.5 / lookup))
    assert alone.speedup < stacked.speedup < 2 * alone.speedup
    assert "--spec-type draft-eagle3,ngram-mod" in stacked.engine_settings.text
    patched = plan(HYBRID, deployment="llama-server -m a.gguf --spec-type draft-mtp", lookup_share=0.5)
    assert "--spec-type draft-mtp,ngram-mod" in patched.diff


def test_fewer_threads_for_a_batch_slow_only_the_verify_pass():
    run = {"method": "mtp", "alpha": 0.8, "draft_length": 3, "cpu_moe_layers": 48, "threads": 6}
    usual, starved = plan(MOE, **run), plan(MOE, **run, batch_threads=2)
    assert starved.baseline_step_s == usual.baseline_step_s
    assert starved.speedup < 0.7 * usual.speedup
    assert "--threads 6" in starved.engine_settings.command
    assert "--threads-batch 2" in starved.engine_settings.command


def test_a_radeon_on_vulkan_keeps_clear_of_the_cliffs_and_leads_with_llama_bench(capsys):
    run = {"method": "mtp", "gpu": "7900 XTX"}
    results = [plan(HYBRID, **run, alpha=alpha) for alpha in (0.7, 0.8, 0.85, 0.9)]
    assert not {result.draft_length for result in results} & {4, 5, 6}
    assert any(max(one.candidates, key=lambda c: c.speedup).draft_length in (4, 5, 6) for one in results)
    clear, on_cliff = (one.speedup_range[0] / one.speedup for one in results[0].candidates[3:5])
    assert on_cliff < 0.7 * clear
    print_recommendation(results[0], explain=False)
    page = capsys.readouterr().out
    assert page.index("llama-bench -m") < page.index("llama-server -m")
    assert not plan(HYBRID, **run, backend="rocm").bench_first


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"method": "mtp"}, "YOUR_MODEL_IN_Q4_K_M.gguf --method"),
        ({"method": "mtp", "weight_dtype": "UD-Q4_K_XL"}, "YOUR_MODEL_IN_UD-Q4_K_XL.gguf --method"),
        ({"method": "eagle3"}, "YOUR_MODEL_IN_Q4_K_M.gguf --draft YOUR_DRAFTER --method"),
    ],
)
def test_the_page_gives_one_command_that_times_the_plan(capsys, settings, files):
    print_recommendation(plan(HYBRID, **settings), explain=False)
    page = " ".join(capsys.readouterr().out.replace("\\\n", "").split())
    assert f"specplan validate --launch --model {files}" in page


def test_a_schedule_and_a_comparison_name_the_gate_that_their_lengths_need(examples, capsys):
    given = OLD_MAC | {"model": examples / "llama-3.1-8b.json"}
    gate = specplan.recommend(**given).p_min
    ranges, ranked = specplan.schedule(**given, max_batch=64), specplan.compare(**given)
    assert ranges.p_min == ranked.entries[0].p_min == gate > 0
    assert f"p-min {gate}" in schedule.headline(ranges)
    compare.print_comparison(ranked)
    assert f"p-min {gate}" in capsys.readouterr().out
    assert "--kv-dtype fp8" not in " ".join(specplan.schedule(**given, context=65536).warnings)


@pytest.mark.parametrize("p_min", [0.3, 0.5, 0.75, 0.9])
def test_a_running_gate_is_never_changed_for_a_slower_one(p_min):
    command = (
        f"llama-server -m a.gguf --spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min {p_min}"
    )
    result = plan(deployment=command, gpu="3090")
    assert result.speedup >= 0.99 * result.current.speedup


def test_a_lookup_is_not_credited_to_a_server_that_has_none():
    server = {"deployment": "llama-server -m a.gguf --spec-type draft-mtp"}
    stacked = plan(HYBRID, **server, lookup_share=0.5)
    assert stacked.current.speedup == plan(HYBRID, **server).current.speedup < stacked.speedup
    assert not stacked.warnings
    slow = plan(HYBRID, method="mtp", gpu="m2-max", lookup_share=0.5)
    assert f"alone gives {plan(HYBRID, method='mtp', gpu='m2-max').speedup:.2f}×" in " ".join(slow.warnings)
