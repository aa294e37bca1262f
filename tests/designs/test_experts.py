"""A 30B mixture of experts with MTP: its experts, its MTP depth, and its score on a loaded server."""

import json
from pathlib import Path

import pytest
import yaml

import specplan
from specplan.models.keys import respell

MODEL = respell(yaml.safe_load((Path(__file__).parents[2] / "examples/new-moe.yaml").read_text()))
LOADED = {"gpu": "h200", "batch": 32, "prompt_tokens": "8k", "output_tokens": "1k"}


def test_experts_keep_both_parameter_counts():
    result = specplan.design(model=MODEL, gpu="h200", vary="experts,top_k,shared_experts,expert_width")
    shapes = {
        (s.experts, s.top_k, s.intermediate_size, s.shared_experts)
        for s in (v.shape for v in result.variants)
    }
    assert {(64, 4, 1536, 0), (256, 16, 384, 0), (128, 7, 768, 1)} <= shapes
    now = result.original
    for one in result.variants:
        idle = 48 * (one.shape.experts - one.shape.top_k) * 3 * 2048 * one.shape.intermediate_size
        assert one.active_parameters == one.parameters - idle
        assert one.parameters == pytest.approx(now.parameters, rel=0.03)
        assert one.active_parameters == pytest.approx(now.active_parameters, rel=0.03)
        assert one is now or any("A verify pass at D" in reason for reason in one.reasons)


def test_the_experts_that_a_pass_reads_are_the_worked_sum():
    result = specplan.design(model=MODEL, gpu="h200", batch=4, draft_length=0, max_variants=1)
    assert result.original.experts_read == pytest.approx(128 * (1 - (120 / 128) ** 4))


def test_other_sizes_follow_the_count_unless_they_are_fixed():
    result = specplan.design(model=MODEL, gpu="h200", vary="experts")
    assert {one.shape.experts for one in result.variants} == {32, 64, 128, 256}  # 512 would be 192 wide
    assert any("also move" in text for text in result.assumptions)
    held = specplan.design(model=MODEL, gpu="h200", vary="experts", fix="intermediate_size")
    assert (len(held.variants), "left out" in held.warnings[0]) == (1, True)


def test_every_emitted_config_has_the_mtp_layer_that_it_was_scored_with(tmp_path):
    bare = MODEL | {"num_nextn_predict_layers": 0}
    result = specplan.design(model=bare, gpu="h200", method="mtp", vary="kv_heads,mtp", emit=tmp_path)
    written = [json.loads(Path(one.config).read_text()) for one in result.variants if one.config]
    assert {one["num_nextn_predict_layers"] for one in written} == {1, 2, 3}


def test_another_mtp_layer_is_as_fast_as_the_original_at_its_break_even():
    result = specplan.design(model=MODEL, vary="mtp_layers", **LOADED)
    two, three = result.mtp_depths
    assert three.added_bytes == pytest.approx(2 * two.added_bytes, rel=1e-6)
    assert two.added_bytes == pytest.approx(2 * result.original.parameters / 48, rel=0.05)
    assert three.gain < two.gain < 1
    assert two.gain < two.gain_without_fade
    plan = specplan.recommend(
        model=MODEL | {"num_nextn_predict_layers": 2},
        method="mtp",
        draft_length=two.draft_length,
        accept_length=two.break_even_accept_length,
        **LOADED,
    )
    assert plan.end_to_end.tokens_per_s_per_gpu == pytest.approx(
        result.original.tokens_per_s_per_gpu, rel=1e-3
    )


def test_a_variant_that_needs_more_gpus_is_not_called_faster():
    load = LOADED | {"batch": 64}
    result = specplan.design(model=MODEL, vary="kv_heads", parameter_tolerance="5%", **load)
    wide = next(one for one in result.variants if one.shape.kv_heads == 8)
    plan = specplan.recommend(model=MODEL | wide.changes, method="mtp", **load)
    assert (result.tp, wide.tp, plan.tp) == (1, 2, 2)
    assert wide.tokens_per_s_per_gpu == pytest.approx(plan.end_to_end.tokens_per_s_per_gpu)
    assert (wide.tokens_per_s > result.original.tokens_per_s, wide.gain < 1) == (True, True)


def test_a_logged_capacity_does_not_give_every_variant_the_same_cache():
    result = specplan.design(model=MODEL, gpu="h200", tp=1, vary="kv_heads", kv_tokens=500_000)
    room = {one.shape.kv_heads: one.kv_tokens for one in result.variants}
    assert (room[4], room[2]) == pytest.approx((500_000, 1_000_000), rel=0.01)


def test_advice_is_the_best_single_change_of_each_kind():
    result = specplan.design(model=MODEL, max_variants=45, **LOADED)
    singles = {one.name: one for one in result.variants if len(one.axes) == 1}
    assert result.advice[0].gain == max(one.gain for one in singles.values())
    assert len({singles[one.variant].axes[0] for one in result.advice}) == 3
    assert all(one.gives_up for one in result.advice)


def test_advice_credits_the_lower_top_k_and_not_the_heads_that_it_pays_for():
    result = specplan.design(model=MODEL, gpu="h200", batch=4, context=128, vary="query_heads,top_k")
    assert len(result.advice) == 1
    assert result.advice[0].change.startswith("Top-k 8 → ")
