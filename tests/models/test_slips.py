"""A slip in a typed model, or an unlucky name, never changes the figures in silence."""

import pytest

from specplan import SpecplanError
from specplan.models.architecture import Role
from specplan.models.reader import read_config, read_model

SIZES = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 32000}


@pytest.fixture
def typed(tmp_path):
    def read(lines):
        path = tmp_path / "model.yaml"
        path.write_text(f"layers: 32\nhidden_size: 4096\nquery_heads: 32\nvocab_size: 32000\n{lines}")
        return read_model(str(path))

    return read


@pytest.mark.parametrize(
    ("lines", "needed"),
    [
        ("experts_per_token: 4\nexpert_width: 1024", "num_experts: 8"),
        ("qk_rope_head_dim: 64", "kv_lora_rank: 512"),
        ("sliding_window_pattern: 4", "sliding_window: 512"),
        ("layer_types: [chunked, full]", "attention_chunk_size: 512"),
    ],
)
def test_a_key_that_does_nothing_alone_names_the_one_that_it_needs(typed, lines, needed):
    (warning,) = typed(lines).warnings
    assert needed.partition(":")[0] in warning
    assert typed(f"{lines}\n{needed}").warnings == ()


def test_two_spellings_of_a_size_must_agree(typed):
    assert len(typed("num_hidden_layers: 32").layers) == 32
    with pytest.raises(SpecplanError, match="layers and num_hidden_layers mean the same"):
        typed("num_hidden_layers: 80")


@pytest.mark.parametrize("name", ["BeagleForCausalLM", "EagleLlamaForCausalLM", "MyAssistantForCausalLM"])
def test_a_deep_model_is_no_drafter_for_its_name_alone(name):
    assert read_config(SIZES | {"architectures": [name]}, "model").kind == "decoder"


def test_mxfp4_in_a_dense_model_covers_its_matrices():
    model = read_config(SIZES | {"quantization_config": {"quant_method": "mxfp4"}}, "model")
    assert model.precision.format_of(Role.MLP).bits == 4.25
