import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specplan
from specplan import SpecplanError
from specplan.designs.pareto import objectives, undominated

HEADS = ["kv_heads", "query_heads", "intermediate_size"]


@pytest.fixture(scope="module")
def search(examples):
    def run(model=examples / "llama-3.1-8b.json", **settings):
        return specplan.design(model=model, **{"gpu": "h200", "context": "8k", "batch": 16, **settings})

    return run


@pytest.fixture(scope="module")
def wide(search):
    return search(max_variants=200)


def test_variants_are_distinct_near_in_size_and_cover_every_axis(wide):
    original = wide.original
    assert (original.changes, original.gain, original.parameters) == ({}, 1, 8_030_261_248)
    assert len({one.shape for one in wide.variants}) == len({one.name for one in wide.variants}) == 200
    assert all(abs(one.parameters / original.parameters - 1) <= 0.03 for one in wide.variants)
    assert len({key for one in wide.variants for key in one.changes}) == len(wide.axes) == 9
    assert all(len(one.reasons) == len(one.changes) for one in wide.variants)


def test_the_pareto_set_keeps_the_trade_visible(wide):
    front = wide.pareto_set
    assert front[0].gain == max(one.gain for one in wide.variants) > 1.2
    assert {2, 4, 8} <= {one.shape.kv_heads for one in front}
    assert any(min(share for _, share in one.capacity) >= 0.99 for one in front)
    for loser in (one for one in wide.variants if not one.pareto):
        assert any(
            all(a >= b for a, b in zip(objectives(one), objectives(loser), strict=True)) for one in front
        )
    assert "does not predict model quality" in wide.assumptions[0]
    assert any("Method: eagle3" in text for text in wide.assumptions)
    assert any("held equal" in text for text in wide.assumptions)


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=20, unique=True))
def test_undominated_is_the_definition(points):
    beaten = [any(q != p and all(a >= b for a, b in zip(q, p, strict=True)) for q in points) for p in points]
    assert sorted(undominated(points)) == [index for index, lost in enumerate(beaten) if not lost]


def test_each_score_is_what_recommend_says_of_the_emitted_config(search, tmp_path):
    loads = {"gpu": ["h200", "a100", "H200"], "batch": [1, "32"], "context": ["1k", "16k"]}
    result = search(vary=HEADS, max_variants=6, method="eagle3", emit=tmp_path, **loads)
    fastest = result.pareto_set[0]
    assert len(result.loads) == 8
    for load, score in zip(result.loads, fastest.scores, strict=True):
        plan = specplan.recommend(model=fastest.config, method="eagle3", tp=result.tp, **dict(load))
        assert (score.draft_length, score.kv_tokens) == (plan.draft_length, plan.memory.kv_tokens)
        assert score.tile_utilization == pytest.approx(plan.tile.utilization)
        assert score.tokens_per_s == pytest.approx(load.batch * plan.speedup / plan.baseline_step_s)


def test_the_tile_both_ways(search, examples):
    result = search(
        examples / "check/config.json", method="dflash", draft_length=15, vary="num_attention_heads,mlp-width"
    )
    assert (result.original.group_size, result.original.tile_utilization) == (7, 112 / 128)
    eights = next(one for one in result.pareto_set if one.group_size == 8)
    assert "G = 8 fills 128 of 128 rows at D = 15" in eights.reasons[0]
    assert [fill.group_size for fill in result.tile_fills.groups] == [8, 16]
    fills = search(draft_length=6, tile=64, max_variants=1).tile_fills.groups
    assert (fills[0].group_size, fills[0].rows, fills[0].padded_rows) == (8, 56, 64)
    assert not search(
        engine="vllm", gpu="a100", attention_backend="flash_attn", max_variants=1
    ).tile_fills.groups


def test_vary_fix_floor_tolerance_and_tp_all_bind(search):
    assert {key for one in search(vary="kv_heads").variants for key in one.changes} == {"num_key_value_heads"}
    result = search(
        fix=["layers", "head_dim"], min_kv_heads=4, parameter_tolerance="0.5%", tp=8, max_variants=60
    )
    assert len(result.variants) == 60
    for one in result.variants:
        assert (one.shape.layers, one.shape.head_dim, one.shape.query_heads % 8) == (32, 128, 0)
        assert one.shape.kv_heads >= 4
        assert one.parameters == pytest.approx(result.original.parameters, rel=0.005)
    assert not search(vary=HEADS, min_kv_heads=16).original.pareto


def test_depth_trades_against_width(search):
    shapes = [one.shape for one in search(vary="depth,width").variants[1:]]
    assert shapes
    assert all((shape.layers - 32) * (shape.hidden_size - 4096) < 0 for shape in shapes)


def test_acceptance_is_held_when_a_variant_changes_the_drafter(search, tmp_path):
    now, with_mtp = search(vary="mtp", draft_length=3, batch=1, emit=tmp_path).variants
    assert with_mtp.changes == {"num_nextn_predict_layers": 1}
    assert (
        with_mtp.tokens_per_s < now.tokens_per_s
    )  # it pays for the whole vocabulary, and is accepted no more


def test_a_variant_that_does_not_fit_is_not_offered(search):
    result = search(vary=HEADS, gpu="l40s", tp=1, batch=32)
    assert not result.original.fits
    assert all(one.fits for one in result.pareto_set)


def test_an_axis_that_does_not_apply_says_why(search):
    result = search(vary="mtp_layers", method="eagle3")
    assert (len(result.variants), result.skipped_axes) == (1, {"mtp_layers": "the drafter is eagle3"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vary": "kv_haeds"}, "Did you mean kv_heads"),
        ({"vary": "layers", "fix": "depth"}, "both vary and fix"),
        ({"parameter_tolerance": 3}, "write 3% or 0.03"),
        ({"fix": "kv_heads", "min_kv_heads": 16}, "let kv_heads vary"),
        ({"method": "layer-skip"}, "give --alpha"),
        ({"batch": [1, 0]}, "batch is 0"),
        ({"emit": __file__}, "is not a folder"),
    ],
)
def test_bad_settings_name_the_remedy(search, settings, message):
    with pytest.raises(SpecplanError, match=message):
        search(**settings)


def test_the_command(cli, search, examples):
    flags = ["design", "--model", examples / "llama-3.1-8b.json", "--gpu", "h200", "--context", "8k"]
    flags += ["--batch", "16", "--batch", "1", "--max-variants", "40"]
    result = search(batch=[16, 1], max_variants=40)
    assert json.loads(cli(*flags, "--format", "json").out) == result.model_dump(mode="json")
    out = cli(*flags).out
    assert "does not predict model quality" in " ".join(out.split())
    best = result.advice[0]
    assert " ".join(out.split()).startswith(
        f"{best.gain - 1:+.1%} tokens/s per GPU for decoding alone "
        f"(80% range {best.gain_range[0] - 1:+.0%} to {best.gain_range[1] - 1:+.0%}), "
        f"and {best.chat_gain - 1:+.1%} on the chat workload, from one change"
    )
    assert f"{result.pareto_set[0].gain - 1:+.1%}" in out
    assert max(map(len, out.splitlines())) <= 80
    everything = " ".join(cli(*flags, "--all").out.split())
    assert all(reason in everything for one in result.pareto_set for reason in one.reasons)


def test_an_axis_that_cannot_vary_is_not_suggested(search, tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12}'
    )
    result = search(model=tmp_path / "config.json", context=512)
    (advice,) = [text for text in result.warnings if "left out" in text]
    assert ("intermediate_size" in result.skipped_axes, "intermediate_size" in advice) == (True, False)


def test_batches_may_be_joined_by_commas(search):
    assert [load.batch for load in search(batch=["1,32", 64], max_variants=1).loads] == [1, 32, 64]
    with pytest.raises(SpecplanError, match="1,024"):
        search(batch="1,024")
