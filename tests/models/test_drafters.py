import pytest

from specplan import SpecplanError
from specplan.core.methods import Method
from specplan.models.drafters import feature_layers
from specplan.models.reader import read_config


@pytest.mark.parametrize(
    ("changes", "method", "depth"),
    [
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, Method.EAGLE3, None),
        ({"architectures": ["EagleLlamaForCausalLM"]}, Method.EAGLE, None),
        (
            {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "hidden_size": 4096},
            Method.EAGLE,
            None,
        ),
        ({"dflash_config": {"target_layer_ids": [1, 2]}, "block_size": 16}, Method.DFLASH, 15),
        ({"dflash_config": {"block_size": "16", "sample_from_anchor": True}}, Method.DFLASH, 16),
        ({"architectures": ["DominoDraftModel"], "block_size": 8}, Method.DFLASH, 7),
        ({"architectures": ["Qwen3DSparkModel"], "block_size": 7}, Method.DSPARK, 7),
        ({"dflash_config": {"projector_type": "dspark"}, "block_size": 7}, Method.DSPARK, 7),
        ({"markov_rank": 256, "block_size": 8, "sample_from_anchor": False}, Method.DSPARK, 7),
        ({"medusa_num_heads": 5}, Method.MEDUSA, 5),
        ({"architectures": ["Gemma4AssistantForCausalLM"]}, Method.MTP, None),
        (
            {
                "model_type": "muse_glimmer_assistant",
                "block_size": 16,
                "target_layer_ids": [1],
                "vocab_size": None,
            },
            Method.DFLASH,
            15,
        ),
    ],
)
def test_recognition(read, changes, method, depth):
    model = read(**changes)
    assert (model.kind, model.drafter.method, model.drafter.max_draft_length) == ("drafter", method, depth)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["Eagle2_5_VLForConditionalGeneration"], "vision_config": {"hidden_size": 8}},
        {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1},
        {"num_nextn_predict_layers": 1},
        {"dspark_block_size": 5},
    ],
)
def test_targets_that_resemble_drafters(read, changes):
    assert read(**changes).kind == "decoder"


def test_speculators_layout(small):
    config = {
        "speculators_model_type": "dspark",
        "transformer_layer_config": small,
        "block_size": 7,
        "markov_rank": 256,
        "draft_vocab_size": 500,
        "target_hidden_size": 512,
        "aux_hidden_state_layer_ids": [2, 10, 18, 26],
    }
    model = read_config(config, "drafter")
    spec = model.drafter
    assert (len(model.layers), spec.markov_rank, spec.draft_vocab_size) == (4, 256, 500)
    assert (spec.target_hidden_size, spec.target_layers_read) == (512, 4)
    with pytest.raises(SpecplanError, match="'oracle', which specplan cannot cost"):
        read_config(config | {"speculators_model_type": "oracle"}, "drafter")
    with pytest.raises(SpecplanError, match="block_size is -1"):
        read_config(config | {"block_size": -1}, "drafter")


def test_medusa_heads_with_no_sizes():
    model = read_config(
        {"base_model_name_or_path": "a/b", "medusa_num_heads": 4, "medusa_num_layers": 2}, "m"
    )
    assert (model.layers, model.drafter.max_draft_length, model.drafter.medusa_layers) == ((), 4, 2)


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({}, ()),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, (1, 3)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}}, (2, 16, 29)),
    ],
)
def test_feature_layers_are_counted_as_hidden_states(config, layers):
    assert feature_layers(config, "head") == layers


@pytest.mark.parametrize("ids", [[-1], [1.5], ["x"], 3])
def test_feature_layers_must_be_layer_numbers(ids):
    with pytest.raises(SpecplanError, match="head: target_layer_ids is"):
        feature_layers({"target_layer_ids": ids}, "head")
