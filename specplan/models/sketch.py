"""Between transformers' configs and those that name no `model_type`: a sketch, or Meta's params.json."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.models.architecture import Architecture, Attention, Moe, Role
from specplan.models.fields import Fields
from specplan.models.keys import SPELLINGS
from specplan.models.reader import read_config

_NUMBER_FORMATS = ("quantization_config", "weight_dtype", "kv_dtype")
_LATENT_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def transformers_config(sketch: Mapping[str, Any], name: str) -> dict[str, Any]:
    """As `family_config`, for a caller that cannot do without one."""
    if config := family_config(sketch, name):
        return config
    raise SpecplanError(
        f"{name} has no model_type, and none of the families that specplan can write builds its layers. "
        "Add the model_type that transformers should build."
    )


def family_config(sketch: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    """The config of the plainest transformers family that has the same layers as `sketch`, if there is one.

    Each family is given only keys that transformers heeds for it. Its config is then read back, and is used
    only if it describes the model that the planner costs.
    """
    model = read_config(sketch, name)
    fields = Fields(sketch, name)
    for keys in _family_configs(model, fields):
        config = _common_keys(model, fields) | keys
        if _blocks(read_config(config, name)) == _blocks(model):
            return config
    return None


def sketch_of(config: Mapping[str, Any], model: Architecture) -> dict[str, Any]:
    """The text decoder of `config`, which describes `model`, with its family's defaults written out.

    The family is named only if the reader needs it for something that no key states.
    """
    fields = Fields(config, model.name)
    names = (name for name in SPELLINGS if name not in ("model_type", "architectures", "name"))
    sketch = {name: value for name in names if (value := fields.peek(name)) is not None}
    if model.max_positions:
        sketch["max_position_embeddings"] = model.max_positions  # with any RoPE scaling applied
    with suppress(SpecplanError):
        if read_config(sketch, model.name).layers == model.layers:
            return sketch
    return dict(config)


def _common_keys(model: Architecture, fields: Fields) -> dict[str, Any]:
    keys = {
        "num_hidden_layers": len(model.layers),
        "hidden_size": model.hidden_size,
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied_embeddings,
        "dtype": model.precision.dtype.torch_name,
        "num_nextn_predict_layers": model.mtp_layers,
    }
    keys |= {key: value for key in _NUMBER_FORMATS if (value := fields.given(key)) is not None}
    return keys | {"max_position_embeddings": model.max_positions} if model.max_positions else keys


def _family_configs(model: Architecture, fields: Fields) -> Iterator[dict[str, Any]]:
    """The families that may have this model's layers, the plainest first, each with its own keys."""
    attention, moe = model.main_attention, model.main_experts
    if attention is None:
        return
    widths = {m.role: m.inputs for block in model.blocks for m in block.matrices if m.split == "inputs"}
    shared_width = widths.get(Role.SHARED_EXPERT, 0)
    dense = [i for i, layer in enumerate(model.layers) if not any(isinstance(b, Moe) for b in layer)]
    sizes = {
        "num_attention_heads": attention.query_heads,
        "intermediate_size": widths.get(Role.MLP, moe.expert_width if moe else 1),
    }
    # DeepSeek-V3 and GLM-4-MoE take the same keys: dense layers first, then routed and shared experts.
    routing = {"first_k_dense_replace": len(dense)}
    if moe:
        sizes |= {"moe_intermediate_size": moe.expert_width, "num_experts_per_tok": moe.top_k}
        routing |= {"n_routed_experts": moe.experts, "n_shared_experts": shared_width // moe.expert_width}
        routing |= {"n_group": 1, "topk_group": 1}

    if attention.value_in_key:
        # A null q_lora_rank must be stated, or transformers assumes DeepSeek-V3's own.
        latent = {
            key: fields.optional(key) for key in _LATENT_KEYS if fields.has(key) or key == "q_lora_rank"
        }
        heads = {"num_key_value_heads": attention.query_heads}
        yield {"model_type": "deepseek_v3", **sizes, **heads, **latent, **routing}
        return

    sizes |= {"num_key_value_heads": attention.kv_heads, "head_dim": attention.key_dim}
    windows = [next((b.window for b in layer if isinstance(b, Attention)), None) for layer in model.layers]
    window = next(filter(None, windows), None)
    layer_types = ["sliding_attention" if one else "full_attention" for one in windows]
    if moe is None:
        yield {"model_type": "mistral", **sizes, "sliding_window": window}
        yield {"model_type": "ministral", **sizes, "sliding_window": window, "layer_types": layer_types}
        return

    yield {"model_type": "glm4_moe", **sizes, **routing}
    # Qwen's families add what GLM-4-MoE lacks: sliding windows, and a shared expert of any width.
    qwen = {**sizes, "num_experts": moe.experts, "mlp_only_layers": dense}
    qwen |= {"use_sliding_window": window is not None, "sliding_window": window}
    yield {"model_type": "qwen3_moe", **qwen}
    shared = {"shared_expert_intermediate_size": shared_width}
    yield {"model_type": "qwen2_moe", **qwen, **shared, "layer_types": layer_types}


def _blocks(model: Architecture) -> Counter[object]:
    """Everything that the time of a pass depends on. Norms, biases and the order of layers are left out."""
    return Counter(replace(block, other_parameters=0) for layer in model.layers for block in layer)
