"""The drafters that Gemma 4 and Muse Glimmer publish as "assistants", which are of different methods."""

import json

import pytest

import specplan
from specplan.core.settings import Scenario
from specplan.setup.resolve import resolve

GEMMA = {
    "model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 4,
    "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "head_dim": 256,
    "global_head_dim": 512, "sliding_window": 1024, "vocab_size": 1000, "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
}  # fmt: skip
# Queries and outputs of 16 heads, a gated MLP in each layer, the two projections, and the tied head.
ASSISTANT_WEIGHTS = 2 * 512 * 16 * (3 * 256 + 512) + 4 * 3 * 512 * 4096 + 3 * 2816 * 512 + 1000 * 512


def as_config(folder):
    sizes = GEMMA | {"hidden_size": 512, "intermediate_size": 4096, "num_kv_shared_layers": 4}
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 2816, "text_config": sizes}
    (folder / "assistant.json").write_text(json.dumps(config))
    return folder / "assistant.json"


def as_gguf(folder):
    """With the keys that llama.cpp's converter writes: every layer counts as an MTP layer."""
    writer = pytest.importorskip("gguf").GGUFWriter(folder / "assistant.gguf", "gemma4-assistant")
    writer.add_block_count(4)
    writer.add_nextn_predict_layers(4)
    writer.add_shared_kv_layers(4)
    writer.add_embedding_length(512)
    writer.add_embedding_length_out(2816)
    writer.add_feed_forward_length(4096)
    writer.add_head_count(16)
    writer.add_head_count_kv([8, 8, 8, 2])
    writer.add_key_length(512)
    writer.add_key_length_swa(256)
    writer.add_sliding_window(1024)
    writer.add_sliding_window_pattern([True, True, True, False])
    writer.add_token_list([f"token{index}" for index in range(1000)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return folder / "assistant.gguf"


@pytest.mark.parametrize("write", [as_config, as_gguf])
def test_gemmas_assistant_has_its_own_sizes_and_no_cache(tmp_path, write):
    (tmp_path / "target.json").write_text(json.dumps(GEMMA))
    given = {"model": str(tmp_path / "target.json"), "gpu": "4090", "engine": "llama.cpp"}
    setup = resolve(Scenario(**given, draft=str(write(tmp_path))))
    assert (setup.drafter.method, setup.obstacle, setup.drafter.prefills) == ("mtp", None, ())
    assert setup.drafter.parameters == pytest.approx(ASSISTANT_WEIGHTS, rel=0.001)
    attention = [block for block in setup.drafter.held[0].network.blocks if hasattr(block, "kv_heads")]
    assert [(block.kv_heads, block.borrows_cache) for block in attention] == [(8, True), (2, True)]


def test_muse_glimmers_assistant_drafts_a_block(data):
    models = data / "rigs/models"
    plan = specplan.recommend(
        model=str(models / "transformers--Muse-Glimmer-30B.json"),
        draft=str(models / "transformers--Muse-Glimmer-30B-assistant.json"),
        gpu="Intel(R) Arc(TM) Pro B70 Graphics",
        backend="sycl",
        weight_dtype="Q4_K_M",
    )
    assert plan.method == "dflash"
    assert 1 <= plan.draft_length <= 15
