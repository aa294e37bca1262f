"""Each rule's value, and that the change which a failure proposes really passes."""

import json
from pathlib import Path

import pytest
import yaml

import specplan
from specplan import SpecplanError
from specplan.checks.rules import RULES
from specplan.checks.schema import Checks

DFLASH = {"method": "dflash", "draft_length": 15}


def only(path, **options):
    (finding,) = specplan.check(path, **options).findings
    return finding


def apply(fix):
    for edit in fix.edits:
        path = Path(edit.file)
        data = section = yaml.safe_load(path.read_text())
        *parents, key = edit.key.split(".")
        for parent in parents:
            section = section[int(parent)] if parent.isdigit() else section.setdefault(parent, {})
        section[key] = edit.new
        path.write_text(json.dumps(data) if path.suffix == ".json" else yaml.safe_dump(data))


def test_every_key_has_a_rule():
    assert list(RULES) == list(Checks.model_fields)


def test_tile_utilization_is_the_worked_sum_and_points_at_the_heads(project):
    finding = only(project({"min_tile_utilization": 0.9}, **DFLASH))
    assert (finding.passed, finding.value, finding.limit) == (False, 7 * 16 / 128, 0.9)
    assert '"num_attention_heads"' in Path(finding.file).read_text().splitlines()[finding.line - 1]
    assert {edit.key: edit.new for edit in finding.fixes[0].edits} == {
        "num_attention_heads": 32,
        "head_dim": 128,
    }
    assert only(project({"min_tile_utilization": 0.875}, **DFLASH)).passed


@pytest.mark.parametrize(
    "settings", [{}, {"method": "eagle3"}, {"method": "eagle3", "engine": "vllm", "gpu": "a100"}]
)
def test_values_are_those_of_recommend(project, settings):
    path = project({"min_tile_utilization": 0.01, "max_time_per_token_ms": 1000}, **settings)
    plan = specplan.recommend(
        **{"model": path.with_name("config.json"), "gpu": "h200", **settings}, workload="chat"
    )
    tile, time = specplan.check(path).findings
    assert tile.value == pytest.approx(plan.tile.utilization)
    request = plan.end_to_end
    assert time.value == pytest.approx(1e3 * (request.time_per_token_s or request.baseline_time_per_token_s))


FAILURES = {
    "tile": ({"min_tile_utilization": 0.9}, {}, DFLASH),
    "tile, searched length": ({"min_tile_utilization": 0.99}, {}, {"method": "eagle3"}),
    "tile, measured at the length": ({"min_tile_utilization": 0.9}, {}, {**DFLASH, "accept_length": 5}),
    "speedup, long draft": ({"min_speedup": 1.3}, {}, {"method": "eagle3", "draft_length": 30, "batch": 32}),
    "speedup, out of reach": ({"min_speedup": 50}, {}, {"method": "eagle3"}),
    "time": ({"max_time_per_token_ms": 4}, {}, {"batch": 8}),
    "time, out of reach": ({"max_time_per_token_ms": 0.001}, {}, {"method": "eagle3"}),
    "memory": ({"fits_memory": True}, {}, {"gpu": "l4", "tp": 1, "batch": 64, "context": "16k"}),
    "throughput": ({"min_tokens_per_s_per_gpu": 2500}, {}, {"batch": 8}),
    "cache": ({"min_kv_tokens": "3m"}, {}, {"tp": 1}),
    "GPUs": ({"max_gpus": 1}, {}, {"batch": 400, "context": "8k"}),
    "time, no room": ({"max_time_per_token_ms": 100}, {}, {"tp": 1, "batch": 400, "context": "8k"}),
    "group": ({"group_divides_tile": True}, {}, {}),
    "two ragged sizes": (
        {"dimensions_aligned": True},
        {"hidden_size": 3500, "head_dim": 128, "intermediate_size": 19000},
        {},
    ),
    "ragged on each GPU": ({"dimensions_aligned": 128}, {"intermediate_size": 128 * 149}, {"tp": 2}),
    "tp and heads": ({"divisible_by_tp": True}, {}, {"tp": 8}),
    "tp and width": ({"divisible_by_tp": True}, {"intermediate_size": 18945}, {"tp": 2}),
    "break-even": ({"min_break_even_batch": 128}, {}, {**DFLASH, "context": 128}),
    "scenario": (
        {"fits_memory": True},
        {},
        {"gpu": "l4", "tp": 1, "scenarios": [{"name": "big", "batch": 512}]},
    ),
}


@pytest.mark.parametrize(("checks", "config", "settings"), FAILURES.values(), ids=FAILURES)
def test_each_proposed_change_passes_once_applied(project, checks, config, settings):
    finding = only(project(checks, config, **settings))
    assert not finding.passed
    assert finding.fixes
    for fix in finding.fixes:
        assert fix.description in finding.message
        path = project(checks, config, **settings)
        apply(fix)
        assert specplan.check(path).passed, fix.description


LATENT = {"model_type": None, "kv_lora_rank": 512}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1024,
}


@pytest.mark.parametrize(
    ("rule", "factor", "config", "settings", "key"),
    [
        ("min_kv_tokens", 1.5, {}, {"context": "16k"}, "layer_types"),
        ("min_kv_tokens", 1.2, LATENT, {}, "kv_lora_rank"),
        ("min_tokens_per_s_per_gpu", 1.1, EXPERTS, {"context": 128}, "num_experts_per_tok"),
    ],
)
def test_fixes_reach_for_windows_the_latent_rank_and_experts(project, rule, factor, config, settings, key):
    settings = settings | {"tp": 1, "kv_dtype": "fp8"}
    limit = round(factor * only(project({rule: 1}, config, **settings)).value)
    path = project({rule: limit}, config, **settings)
    fix = next(fix for fix in only(path).fixes if key in [edit.key for edit in fix.edits])
    assert len(fix.description) < 400
    apply(fix)
    assert specplan.check(path).passed


def test_a_fix_keeps_the_rules_that_passed(project):
    checks = {"min_tile_utilization": 0.9, "group_divides_tile": True}
    layout = {"num_attention_heads": 32, "head_dim": 128}
    report = specplan.check(project(checks, layout, method="eagle3", draft_length=4))
    for fix in report.failures[0].fixes:
        path = project(checks, layout, method="eagle3", draft_length=4)
        apply(fix)
        assert specplan.check(path).passed


def test_the_proposed_batch_is_the_largest_that_fits(project):
    settings = {"gpu": "l4", "tp": 1, "kv_dtype": "fp8", "batch": 4096}
    (edit,) = next(
        f for f in only(project({"fits_memory": True}, **settings)).fixes if "batch" in f.description
    ).edits
    assert not only(project({"fits_memory": True}, **settings | {"batch": edit.new + 1})).passed


def test_a_tp_that_does_not_divide_fails_its_rule_and_is_otherwise_an_error(project):
    report = specplan.check(project({"divisible_by_tp": True, "fits_memory": True}, tp=8))
    assert [finding.passed for finding in report.findings] == [False, False]
    assert "Not judged" in next(one.message for one in report.findings if one.rule == "fits_memory")
    with pytest.raises(SpecplanError, match="tp = 8 does not divide"):
        specplan.check(project({"dimensions_aligned": 1}, tp=8))


@pytest.mark.parametrize("rule", ["min_speedup", "min_break_even_batch"])
def test_a_rule_about_speculation_cannot_pass_without_a_method(project, rule):
    with pytest.raises(SpecplanError, match="add method or draft"):
        specplan.check(project({rule: 1}))
    with pytest.raises(SpecplanError, match="add alpha"):
        specplan.check(project({rule: 1}, method="layer-skip"))


def test_a_near_miss_is_not_rounded_onto_its_limit(project):
    assert "0.875," in only(project({"min_tile_utilization": 0.8751}, **DFLASH)).message
    time_ms = only(project({"max_time_per_token_ms": 1000})).value
    message = only(project({"max_time_per_token_ms": time_ms - 1e-5})).message
    assert float(message.split()[3]) > time_ms - 1e-5


def test_regression_against_a_stored_result(project, tmp_path):
    stored, checks = tmp_path / "stored.json", {"max_regression_percent": 10}
    with pytest.raises(SpecplanError, match="--save-baseline"):
        specplan.check(project(checks))
    before = specplan.check(project(checks), save_baseline=stored).scenarios[0].time_per_token_s
    assert only(project({"max_regression_percent": 0}, baseline="stored.json")).passed

    path = project(checks, {"num_hidden_layers": 36})
    report = specplan.check(path, baseline=stored)
    assert report.findings[0].value == pytest.approx(
        100 * (report.scenarios[0].time_per_token_s / before - 1)
    )
    assert not report.passed
    apply(report.findings[0].fixes[0])
    assert specplan.check(path, baseline=stored).passed
    with pytest.raises(SpecplanError, match="no time per token for the scenario new"):
        specplan.check(project(checks, scenarios=[{"name": "new"}]), baseline=stored)


def test_a_baseline_is_never_ignored_and_may_be_a_recommendation(project, tmp_path):
    path, stored = project({"fits_memory": True}, method="eagle3", alpha=0.5), tmp_path / "plan.json"
    plan = specplan.recommend(model=tmp_path / "config.json", gpu="h200", method="eagle3", alpha=0.8)
    stored.write_text(plan.model_dump_json())
    report = specplan.check(path, baseline=stored)
    assert [(finding.rule, finding.limit) for finding in report.failures] == [("max_regression_percent", 5)]
