import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specplan import SpecplanError
from specplan.models.architecture import Attention, Moe, Recurrent
from specplan.models.families import shipped
from specplan.models.keys import MEANINGS
from specplan.models.reader import key_path, read_config, with_values
from specplan.planning.inspect_model import summarize

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MAMBA = {"mamba_d_state": 16}


def letters(model):
    """For each layer: Full, Window, Chunk or Recurrent, in capitals where it has experts."""

    def letter(layer):
        mixer = layer[0]
        kind = "r" if isinstance(mixer, Recurrent) else "c" if mixer.chunked else "w" if mixer.window else "f"
        return kind.upper() if isinstance(layer[-1], Moe) else kind

    return "".join(map(letter, model.layers))


def test_parameters_by_hand(read):
    attention = 256 * (256 + 64 + 64) + 256 * 256
    layer = attention + 3 * 256 * 512 + 2 * 256
    assert read().parameters == 4 * layer + 2 * 1000 * 256 + 256
    assert summarize(read()).kv_bytes_per_token == 4 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    ("changes", "layout"),
    [
        ({"sliding_window": 64}, "wwww"),
        ({"sliding_window": 64, "use_sliding_window": False}, "ffff"),
        ({"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 3}, "fffw"),
        ({"sliding_window": 64, "sliding_window_pattern": 2}, "wfwf"),
        ({"sliding_window": 64, "sliding_window_pattern": "LLG"}, "wwfw"),
        ({"sliding_window": 64, "hybrid_layer_pattern": [0, 1, 1, 0]}, "fwwf"),
        ({"sliding_window": [None, 64]}, "fwfw"),
        ({"sliding_window": math.inf}, "ffff"),
        ({"model_type": "mistral"}, "wwww"),
        ({"model_type": "mistral", "sliding_window": None}, "ffff"),
        ({"model_type": "gemma2"}, "wfwf"),
        ({"attention_chunk_size": 64, "no_rope_layers": [1, 0, 1, 1]}, "cfcc"),
        ({"no_rope_layers": [1, 0, 1, 1]}, "ffff"),
        (MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 0}, "frfr"),
        (MAMBA | {"attn_layer_indices": [2]}, "rrfr"),
        ({"linear_attn_config": {"full_attn_layers": [4], "num_heads": 4, "head_dim": 8}}, "rrrf"),
        (EXPERTS, "FFFF"),
        (EXPERTS | {"first_k_dense_replace": 1}, "fFFF"),
        (EXPERTS | {"decoder_sparse_step": 2}, "fFfF"),
        (EXPERTS | {"moe_layer_freq": 2}, "FfFf"),
        (EXPERTS | {"moe_layer_freq": [0, 0, 1, 1]}, "ffFF"),
        (EXPERTS | {"moe_layers_enum": "1,3"}, "fFfF"),
        (EXPERTS | {"mlp_only_layers": [3]}, "FFFf"),
        (EXPERTS | {"moe_layer_start_index": 1, "moe_layer_end_index": 2}, "fFFf"),
    ],
)
def test_layouts(read, changes, layout):
    assert letters(read(**changes)) == layout


def test_heads_that_differ_by_layer(read):
    model = read(num_attention_heads_per_layer=[8, 4, 4, 4], head_dim=32)
    assert [layer[0].group_size for layer in model.layers] == [4, 2, 2, 2]
    assert model.main_attention.group_size == 2


def test_layers_that_borrow_a_cache_add_nothing_to_it(read):
    whole = summarize(read()).kv_bytes_per_token
    assert summarize(read(num_kv_shared_layers=1)).kv_bytes_per_token == whole * 3 / 4
    assert summarize(read(use_cla=True, cla_share_factor=2)).kv_bytes_per_token == whole / 2


def test_recurrent_state(read):
    delta = {"linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_key_head_dim": 16}
    block = read(**delta, linear_value_head_dim=8, full_attention_interval=4).layers[0][0]
    assert block.state_values == 4 * 16 * 8 + 3 * (2 * 2 * 16 + 4 * 8)


def test_encoder_decoder():
    model = read_config({"model_type": "whisper", "encoder_layers": 12, "decoder_layers": 2}, "whisper")
    assert (model.kind, len(model.encoder_layers), len(model.layers)) == ("encoder-decoder", 12, 2)
    assert [b.source_tokens for b in model.layers[0] if isinstance(b, Attention)] == [None, 1500]
    assert model.max_positions == 448


def test_yarn_extends_the_position_limit(read):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read(max_position_embeddings=40960, rope_scaling=yarn).max_positions == 131072
    assert read(max_position_embeddings=math.inf).max_positions is None


@pytest.mark.parametrize("spelt", ["256", 256.0, "256.0", " 256 ", "2.56e2"])
def test_numbers_as_people_save_them(read, spelt):
    assert read(hidden_size=spelt) == read()


def test_null_for_an_optional_key(read):
    optional = "head_dim sliding_window layer_types quantization_config text_config num_experts rope_scaling"
    assert read(**dict.fromkeys(optional.split()), tie_word_embeddings=None, dtype=None) == read()
    assert read(model_type="gemma", head_dim=None) == read(model_type="gemma")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 0}, "hidden_size is 0: .*at least 1"),
        ({"num_key_value_heads": -2}, "num_key_value_heads is -2"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3: it does not divide num_attention_heads"),
        ({"num_attention_heads": 6}, "does not divide hidden_size.*head_dim"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .*limit is 4,096"),
        ({"vocab_size": math.nan}, "vocab_size is nan"),
        ({"vocab_size": 10**400}, "vocab_size .*limit"),
        ({"intermediate_size": 1.5}, "intermediate_size is 1.5"),
        ({"hidden_size": True}, "hidden_size is True"),
        ({"hidden_size": None}, "hidden_size is null"),
        ({"sliding_window": -5}, "sliding_window is -5"),
        ({"tie_word_embeddings": "maybe"}, "true or false"),
        (EXPERTS | {"num_experts_per_tok": 9}, "more than num_experts"),
        ({"num_experts": 8}, "num_experts_per_tok is missing"),
        (MAMBA, "which is which"),
        ({"text_config": {"model_type": "llama", "hidden_size": -1}}, "text_config.hidden_size is -1"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "generates no tokens"),
        ({"model_type": "vit"}, "no text decoder"),
    ],
)
def test_faults_name_the_file_and_the_field(read, changes, message):
    with pytest.raises(SpecplanError, match=f"small.json.*{message}"):
        read(**changes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"do_sample": True, "eos_token_id": 2}, "generation config"),
        ({"metadata": {}, "weight_map": {}}, "index of weight files"),
        ({"bits": 4, "group_size": 128}, "quantisation config"),
        ({}, "not a model's config"),
    ],
)
def test_other_files(config, message):
    with pytest.raises(SpecplanError, match=message):
        read_config(config, "other.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel"}, "model_type novel"),
        ({"model_type": "novel", "architectures": ["LlamaForCausalLM"]}, "model_type novel"),
        ({"kv_compression_rank": 4}, "not read: kv_compression_rank"),
        ({"num_key_value_head": 4}, "meant to be num_key_value_heads"),
        ({"layer_types": ["full_attention", "telepathy"]}, "telepathy"),
        ({"total_ut_steps": 4}, "run more than once"),
    ],
)
def test_what_is_not_understood_is_named(read, changes, message):
    model = read(**changes)
    assert message in " ".join(model.warnings)
    assert model.parameters == read().parameters


def test_a_lost_line_is_not_silently_a_default(small):
    model = read_config({key: value for key, value in small.items() if key != "num_hidden_layers"}, "cut")
    assert "no num_hidden_layers" in model.warnings[0]
    assert "num_hidden_layers = 32" in model.defaults


@pytest.mark.parametrize(
    ("config", "path"),
    [
        ({"model_type": "llama"}, "num_key_value_heads"),
        (
            {"model_type": "falcon", "multi_query": True, "num_attention_heads": 64, "hidden_size": 512},
            "multi_query",
        ),
        ({"model_type": "dbrx", "attn_config": {"kv_n_heads": 8}}, "attn_config.kv_n_heads"),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 512}}, "text_config.num_key_value_heads"),
    ],
)
def test_finding_and_changing_a_value(config, path):
    before = json.dumps(config)
    assert key_path(config, "kv_heads") == path
    assert read_config(with_values(config, {"kv_heads": 2}), "changed").main_attention.kv_heads == 2
    assert json.dumps(config) == before


_SCALARS = st.one_of(
    st.sampled_from(
        [None, True, False, 0, 1, 2, 3, 4, 8, 64, -1, 2**26, 10**30, "", "auto", "LG", "4", "moe"]
    ),
    st.floats(),
)
_KEYS = st.sampled_from(sorted({key.partition(".")[0] for key in MEANINGS} | {"text_config", "block_size"}))
_VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_KEYS, inner, max_size=3)
)


@settings(max_examples=300)
@given(st.sampled_from(sorted(shipped()["decoders"])), st.dictionaries(_KEYS, _VALUES, max_size=3))
def test_any_config_is_read_or_refused(model_type, changes):
    try:
        model = read_config({"model_type": model_type} | changes, "any")
    except SpecplanError as error:
        assert str(error).startswith("any")  # noqa: PT017
        return
    summarize(model)
    assert 0 < model.active_parameters <= model.parameters
    assert all(matrix.inputs > 0 < matrix.outputs for block in model.blocks for matrix in block.matrices)
