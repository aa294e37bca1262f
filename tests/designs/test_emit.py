"""Variants of each kind of model, against the model that transformers builds from the written config."""

import json
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.designs import pareto
from specplan.designs.settings import Axis
from specplan.designs.template import shape_of
from specplan.models.reader import read_model

SIZES = {"num_hidden_layers": 8, "hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 4096}
DENSE = SIZES | {"num_key_value_heads": 4, "intermediate_size": 4096, "max_position_embeddings": 8192}
EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 1,
}
LATENT = {
    "kv_lora_rank": 128,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
MIXED = {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 4, "head_dim": 64}
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
NO_CACHE_AXES = {"kv_heads", "head_dim"}
OPTIONAL_PARTS = {"experts", "top_k", "shared_experts", "latent_rank"}

# Each config, and the axes that do not apply to it.
CONFIGS = {
    "llama": (DENSE | {"model_type": "llama"}, set()),
    "qwen2": (DENSE | {"model_type": "qwen2", "use_sliding_window": False}, set()),
    "windowed": (DENSE | MIXED | {"model_type": "gemma2"}, set()),
    "mixtral": (DENSE | {"model_type": "mixtral", "num_local_experts": 8, "head_dim": 64}, set()),
    "qwen3_moe": (
        DENSE
        | {
            "model_type": "qwen3_moe",
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 512,
        },
        set(),
    ),
    "hybrid": (
        DENSE
        | {
            "model_type": "qwen3_next",
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 512,
        }
        | {"shared_expert_intermediate_size": 512, "head_dim": 64},
        {"hidden_size"},
    ),
    "latent": (
        DENSE
        | EXPERTS
        | LATENT
        | {"model_type": "deepseek_v3", "num_key_value_heads": 16, "n_group": 1, "topk_group": 1},
        NO_CACHE_AXES,
    ),
    "multimodal": (
        {
            "model_type": "gemma3",
            "text_config": DENSE | MIXED | {"model_type": "gemma3_text"},
            "vision_config": VISION,
        },
        set(),
    ),
    "derived sizes": (
        {
            "model_type": "gpt2",
            "n_embd": 1024,
            "n_head": 16,
            "n_layer": 8,
            "n_inner": None,
            "n_positions": 8192,
        },
        NO_CACHE_AXES,
    ),
    "sketch": (DENSE, set()),
    "sketch with experts": (DENSE | EXPERTS | {"n_shared_experts": 1}, set()),
    "latent sketch": (DENSE | EXPERTS | LATENT, NO_CACHE_AXES),
}


@pytest.mark.parametrize(("config", "skipped"), CONFIGS.values(), ids=CONFIGS)
def test_transformers_builds_each_variant_as_stated(tmp_path, monkeypatch, config, skipped):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    monkeypatch.setattr(pareto, "undominated", lambda points: range(len(points)))  # write them all
    (tmp_path / "config.json").write_text(json.dumps(config))
    # Eight experts come in coarse steps, which need a wide tolerance to make up for a change of heads.
    near = {"max_variants": 45, "parameter_tolerance": "6%"}
    result = specplan.design(model=tmp_path, gpu="h200", context=4096, emit=tmp_path / "out", **near)
    assert set(result.skipped_axes) - OPTIONAL_PARTS == skipped

    assert len({key for one in result.variants for key in one.changes}) >= len(result.axes)
    for one in result.variants:
        written = read_model(one.config)
        assert shape_of(written) == one.shape
        assert written.active_parameters == pytest.approx(one.active_parameters, rel=1e-4)
    singles = {one.axes[0]: one for one in result.variants if len(one.axes) == 1}
    for one in {one.name: one for one in singles.values() if one.config.endswith(".json")}.values():
        text = transformers.AutoConfig.from_pretrained(Path(one.config).parent).get_text_config()
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(text)
        # We leave out biases and some norms.
        assert model.num_parameters() == pytest.approx(one.parameters, rel=1e-3), one.name
        kinds = getattr(text, "layer_types", None) or []
        assert kinds.count("sliding_attention") == one.shape.sliding_layers
        assert kinds.count("linear_attention") == one.shape.linear_layers


def test_a_variant_that_no_family_holds_is_written_as_our_yaml(tmp_path):
    result = specplan.design(model=CONFIGS["qwen3_moe"][0], vary="linear_layers", gpu="h200", emit=tmp_path)
    variant = result.pareto_set[0]
    assert variant.config.endswith("model.yaml")
    assert "model_type" not in Path(variant.config).read_text()
    plan = specplan.recommend(model=variant.config, gpu="h200", method=result.method, draft_length=0)
    assert plan.memory.kv_tokens > result.original.kv_tokens


def test_emitting_never_replaces_the_model(tmp_path):
    path = tmp_path / "original/config.json"
    path.parent.mkdir()
    path.write_text(text := json.dumps(DENSE))
    with pytest.raises(SpecplanError, match="would be replaced"):
        specplan.design(model=path.parent, gpu="h200", max_variants=2, emit=tmp_path)
    assert path.read_text() == text


def test_only_unchanged_files_of_our_own_are_replaced(examples, tmp_path):
    settings = {"model": examples / "llama-3.1-8b.json", "gpu": "h200", "max_variants": 2, "emit": tmp_path}
    for _ in range(2):
        specplan.design(**settings)
    path = tmp_path / "original/config.json"
    with pytest.raises(SpecplanError, match="would replace an input"):
        specplan.design(**settings | {"model": path})
    path.write_text("edited")
    with pytest.raises(SpecplanError, match=r"config.json would be replaced.*--emit another folder"):
        specplan.design(**settings)
    assert path.read_text() == "edited"


def test_a_file_in_a_variants_place_is_refused_before_the_search(examples, tmp_path):
    for name in ("my-model", "kv4"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("mine")
    settings = {"model": examples / "llama-3.1-8b.json", "max_variants": 2, "emit": tmp_path}
    with pytest.raises(SpecplanError, match=r"kv4.config.json would be replaced"):
        specplan.design(**settings, gpu="no such GPU")
    (tmp_path / "kv4/config.json").unlink()
    assert specplan.design(**settings, gpu="h200").variants[0].config


def test_every_real_config_is_searched_or_refused_by_name(data, tmp_path):
    searched = 0
    for path in sorted((data / "configs").glob("*.json")):
        try:
            kind = specplan.inspect_model(path).kind
        except SpecplanError:
            continue
        if kind != "decoder":
            with pytest.raises(SpecplanError, match="decoder-only"):
                specplan.design(model=path)
            continue
        folder = tmp_path / path.stem
        result = specplan.design(model=path, gpu="h200", max_variants=12, emit=folder)
        for one in (one for one in result.variants if one.config):
            assert shape_of(read_model(one.config)) == one.shape, (path.name, one.name)
        assert len(result.axes) + len(result.skipped_axes) == len(Axis), path.name
        assert result.pareto_set, path.name
        searched += len(result.variants) > 1
    assert searched >= 35
