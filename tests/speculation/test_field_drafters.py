"""Drafters and models from users' reports, each with the right reading."""

import json
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.core.methods import Method
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.models.architecture import Attention, Moe, Role
from specplan.models.reader import read_config, read_model
from specplan.setup.precision import with_types
from specplan.setup.resolve import resolve
from specplan.speculation.drafter import Draft
from specplan.speculation.matching import why_unusable
from specplan.speculation.round import speculative_round

FIELD = Path(__file__).parents[1] / "fixtures" / "field"


def config(name, **changes):
    return json.loads((FIELD / f"{name}.json").read_text()) | changes


def model(name, **changes):
    return read_config(config(name, **changes), name)


def setup(target="target-8b", **settings):
    target = config(target) if isinstance(target, str) else target
    return resolve(Scenario.parse({"model": target, "gpu": "b200", **settings}), needs_method=True)


def draft_s(one, depth, batch=1):
    draft = Draft(depth, depth + 1)
    return float(speculative_round(one.server, draft, batch, 2048).draft_s)


@pytest.mark.parametrize(
    ("target", "draft", "method"),
    [("target-70b", "draft-pard", "pard"), ("target-8b", "head-peagle", "peagle")],
)
def test_a_parallel_drafter_runs_one_pass(target, draft, method):
    one = setup(target, draft=config(draft))
    assert one.drafter.method == method
    assert sum(step.count for step in one.drafter.passes(Draft(11, 12)) if step.launched) == 1
    assert draft_s(one, 11) < 1.3 * draft_s(one, 1)
    assert not one.notes.has("drafter-config")


def test_a_pard_checkpoint_can_also_draft_serially():
    one = setup("target-70b", draft=config("draft-pard"), method="draft-model")
    assert draft_s(one, 11) > 10 * draft_s(one, 1)
    assert not one.notes.has("drafter-mismatch")


@pytest.mark.parametrize("sign", [{"ptd_token_id": 7}, {"parallel_drafting": True}, {"pard_token": 7}])
def test_other_signs_of_a_parallel_eagle_head(sign):
    assert model("head-eagle3-8b", **sign).drafter.method is Method.PEAGLE


def test_a_block_size_inside_spec_config():
    assert setup(draft=config("head-dflash-spec-config")).drafter.max_draft_length == 7


@pytest.mark.parametrize("name", ["head-eagle3-8b", "draft-pard", "target-8b"])
def test_an_unread_drafting_key_is_a_warning(name):
    warnings = setup(
        draft=config(name, draft_refinement_steps=3, spec_config={"tree_width": 2})
    ).notes.warnings
    assert any("not read: draft_refinement_steps, tree_width" in warning for warning in warnings)


def test_deepseek_v41():
    target = model("target-v41")
    experts = sum(n * b.experts * b.expert_parameters for b, n in target.blocks.items() if isinstance(b, Moe))
    assert experts * target.precision.format_of(Role.EXPERT).bytes_per_weight == pytest.approx(
        289e9, rel=0.005
    )
    attention = [block for layer in target.layers for block in layer if isinstance(block, Attention)]
    assert [block.compression for block in attention] == [None] * 2 + [2] * 18 + [1] * 20
    owners = [index for index, block in enumerate(attention) if block.compression and not block.borrows_cache]
    assert owners == [2, 8, 14, 20]
    assert all(block.indexer.top_k == 512 for block in attention[2:])
    assert target.table_parameters == (384_006_168 + 384_016_682) * 256


def test_an_ngram_table_is_counted_where_the_engines_keep_it():
    target = model("target-ngram-table")
    assert target.table_parameters == 20_000_000 * 16 * 160
    assert not any("not read" in warning for warning in target.warnings)
    assert [b.indexer.top_k for b in target.blocks if isinstance(b, Attention)] == [2048]

    def memory(**settings):
        path = str(FIELD / "target-ngram-table.json")
        return specplan.recommend(model=path, weight_dtype="nvfp4", method="mtp", **settings).memory

    assert not memory(gpu="gb10", tp=1, engine="sglang").fits
    assert memory(gpu="b200", host_memory_gib=48).host_bytes == 51.2e9
    assert [memory(gpu="b200", host_memory_gib=gib).fits for gib in (47, 48)] == [False, True]


@pytest.mark.parametrize("engine", [None, "vllm"])
def test_a_model_with_weights_that_we_cannot_count_is_never_said_to_fit(engine):
    target = config("target-8b", attention_experts=8)
    plan = specplan.recommend(model=target, method="eagle3", gpu="h100", engine=engine)
    assert not plan.memory.fits
    assert plan.engine_settings is None
    assert "attention_experts" in plan.obstacle
    assert not any("does not fit" in warning for warning in plan.warnings)


def test_kimi_k3_has_its_real_size(data):
    path = str(data / "serving" / "models" / "moonshotai--Kimi-K3.json")
    assert read_model(path).warnings == ()
    one = resolve(Scenario.parse({"model": path, "gpu": "b300", "tp": 8}))
    assert one.target.parameters == pytest.approx(2.8e12, rel=0.01)
    # Its recipe for eight GPUs reports about 182 GiB of weights on each.
    assert one.server.memory.weight_bytes / 2**30 == pytest.approx(182, rel=0.05)


@pytest.mark.parametrize(("name", "experts"), [("target-v4-bundled-dspark", 256), ("target-v41", 128)])
def test_a_bundled_dspark_is_the_default_and_needs_no_draft(name, experts):
    for one in (setup(name, tp=4), setup(name, tp=4, draft=config(name))):
        drafter = one.drafter
        assert (drafter.method, drafter.bundled, drafter.max_draft_length) == (Method.DSPARK, True, 5)
        assert [layer[-1].experts for layer in drafter.held[0].network.layers] == [experts] * 3
        assert not any("dspark" in warning for warning in one.notes.warnings)
    assert "DSpark" in setup(name, tp=4, method="mtp").drafter.hypothetical
    assert specplan.inspect_model(config(name)).bundled_drafter.method == "dspark"


def test_mtp_is_hypothetical_only_without_its_layers():
    assert "has no MTP layers" in setup(method="mtp").drafter.hypothetical
    own = setup(config("target-8b", num_nextn_predict_layers=1)).drafter
    assert (own.method, own.hypothetical, own.bundled) == (Method.MTP, None, True)


def test_more_mtp_modules_cost_memory_and_arithmetic_but_read_no_more_weights():
    one, three = (setup(config("target-8b", num_nextn_predict_layers=count)) for count in (1, 3))
    assert three.server.memory.drafter_bytes == pytest.approx(3 * one.server.memory.drafter_bytes)
    assert draft_s(three, 1, batch=256) == pytest.approx(draft_s(one, 1, batch=256))
    assert draft_s(three, 3) == pytest.approx(draft_s(one, 3), rel=0.03)
    assert draft_s(three, 3, batch=256) > 1.05 * draft_s(one, 3, batch=256)


def test_the_targets_type_does_not_widen_a_quantised_drafter():
    def bits(**settings):
        scenario = Scenario.parse({"model": "a", "engine": "llama.cpp", **settings})
        _, draft = with_types(scenario, scenario.engine, model("target-34b"), model("draft-7b-int4"), Notes())
        return draft.precision.format_of(Role.MLP).bits

    assert bits(weight_dtype="fp16") == bits() < 4.5
    assert (bits(draft_dtype="Q8_0"), bits(draft_dtype="f16")) == (8.5, 16)


@pytest.mark.parametrize("method", [method for method in Method if method.traits.weights])
def test_draft_dtype_reaches_an_assumed_drafter(method):
    plain, narrow = setup(method=method), setup(method=method, draft_dtype="int4")
    assert narrow.server.memory.drafter_bytes < plain.server.memory.drafter_bytes


def test_mtp_layers_are_quantised_in_a_gguf_file():
    network = (
        setup("target-27b-hybrid", method="mtp", engine="llama.cpp", weight_dtype="Q4_K_M")
        .drafter.held[0]
        .network
    )
    assert [network.precision.format_of(role).tensor_type for role in (Role.MLP, Role.HEAD)] == [
        "Q4_K",
        "Q6_K",
    ]


@pytest.mark.parametrize(
    ("method", "draft", "changes", "reason"),
    [
        ("eagle3", "head-eagle3-8b", {}, None),
        ("dflash", "head-dflash-spec-config", {}, None),
        ("draft-model", "target-8b", {"vocab_size": 152064}, None),
        ("ngram", "draft-7b-int4", {}, None),
        ("eagle", "head-eagle3-8b", {}, "Use --method eagle3"),
        ("dflash", "head-peagle", {}, "Use --method peagle"),
        ("draft-model", "head-eagle3-8b", {}, "Use --method eagle3"),
        ("pard", "target-8b", {}, "ordinary language model"),
        ("eagle3", "target-8b", {}, "ordinary language model"),
        ("draft-model", "draft-7b-int4", {}, "different tokenizers"),
        ("eagle3", "head-eagle3-8b", {"hidden_size": 5120}, "hidden size of 5,120"),
        ("dflash", "head-dflash-spec-config", {"num_target_layers": 32}, "target of 32 layers"),
        ("eagle3", "head-eagle3-8b", {"eagle_aux_hidden_state_layer_ids": [1, 29, 57]}, "reads layer 57"),
    ],
)
def test_why_a_drafter_cannot_work(method, draft, changes, reason):
    found = why_unusable(Method(method), model("target-8b"), model(draft, **changes))
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("method", "names"),
    [
        ("mtp", "NEXTN draft-mtp deepseek_mtp qwen3_next_mtp MTP"),
        ("draft-model", "STANDALONE Draft_Target draft-simple draft_model"),
        ("eagle3", "EAGLE3 draft-eagle3 EAGLE-3"),
        ("dflash", "DFLASH draft-dflash draft-dflash2"),
        ("dspark", "DSpark draft-dspark"),
        ("ngram", "NGram ngram_gpu ngram-mod ngram-map-k4v prompt_lookup"),
        ("suffix", "suffix SA"),
        ("peagle", "P-EAGLE"),
    ],
)
def test_the_engines_own_names(method, names):
    assert {Scenario.parse({"model": "a", "method": name}).method for name in names.split()} == {method}
    with pytest.raises(SpecplanError, match="should be one of"):
        Scenario.parse({"model": "a", "method": f"{method}-x"})


def warnings_of(config, target, **settings):
    return " ".join(specplan.recommend(model=config(**target), gpu="h100", **settings).warnings)


@pytest.mark.parametrize(("model_type", "warns"), [("glm4", True), ("qwen2", False)])
def test_a_like_vocabulary_does_not_prove_a_shared_tokenizer(config, model_type, warns):
    draft = config("draft", model_type=model_type, num_hidden_layers=4)
    assert ("tokenizer" in warnings_of(config, {"model_type": "qwen3"}, draft=draft)) == warns


def test_sglangs_name_for_mtp_is_pointed_out(config):
    assert "--method mtp" in warnings_of(config, {"num_nextn_predict_layers": 1}, method="EAGLE")


@pytest.mark.parametrize("step", [1, 4])
def test_modelopts_parallel_step_matters_only_above_one(config, step):
    head = config(
        "head", num_hidden_layers=1, draft_vocab_size=32000, eagle_config={"parallel_draft_step": step}
    )
    assert ("parallel_draft_step" in warnings_of(config, {}, draft=head)) == (step > 1)
