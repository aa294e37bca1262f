"""Write specplan/models/families.json from the installed transformers: python -m scripts.model_families

For each model type it keeps the class's declared defaults, and a few yes-or-no facts that no config states
(is the MLP gated?), read from the names and shapes of a model built on the meta device. It keeps no counts.
"""

import dataclasses
import json
import re
import warnings
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from specplan.core.errors import SpecplanError
from specplan.models.config_warnings import UNMODELLED
from specplan.models.families import DATA_PATH
from specplan.models.keys import DECODER_SECTIONS, SPELLINGS, flatten, respell
from specplan.models.reader import read_config

Shapes = dict[str, tuple[int, ...]]

CAUSAL_CLASSES = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_GENERATIVE = (
    CAUSAL_CLASSES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
_NOT_DEFAULTS = {
    "model_type",
    "architectures",
    "dtype",
    "rms_norm_eps",
    "hidden_act",
    "num_nextn_predict_layers",
}
# Some default configs do not build until these are filled in. The values change no fact that is kept.
_FILLERS = {
    "head_dim": 128,
    "num_key_value_heads": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
}
_OTHER_TOWERS = re.compile(r"vis(ion|ual)|audio|image|projector|vq|talker|token2wav|mtp")


def quiet() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def shapes_of(model: torch.nn.Module) -> Shapes:
    """The weights of the text decoder."""
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    has_decoder = any(re.search(r"decoder\.(layers|block)", name) for name in shapes)
    return {
        name: shape
        for name, shape in shapes.items()
        if not _OTHER_TOWERS.search(name) and not (has_decoder and "encoder." in name)
    }


def _build(model_type: str, config: PreTrainedConfig, text: PreTrainedConfig) -> Shapes:
    """The decoder's weights, or nothing where the default config does not build."""
    for key, value in _FILLERS.items():
        with suppress(Exception):
            if getattr(text, key, 0) is None and not (key == "head_dim" and text.hidden_size % 128):
                setattr(text, key, value)
    name = next(classes[model_type] for classes in _GENERATIVE if model_type in classes)
    with suppress(Exception), torch.device("meta"):
        return shapes_of(getattr(transformers, name)(config))
    return {}


def declared_defaults(config: PreTrainedConfig) -> dict[str, Any]:
    """Defaults as the class declares them, before it derives some from others."""
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    declared |= {
        key: getattr(config, key).to_dict() for key in config.sub_configs if getattr(config, key, None)
    }
    values = respell({key: value for key, value in flatten(declared).items() if value is not None})
    return {
        name: value
        for name, value in values.items()
        if name in (SPELLINGS.keys() | UNMODELLED.keys()) - _NOT_DEFAULTS
        and isinstance(value, int | float | str)
    }


def _traits(config: PreTrainedConfig, shapes: Shapes) -> dict[str, Any]:
    """Facts that the model's code decides, under the names of the keys that would state them."""
    saved = respell(config.to_dict())

    def find(pattern: str) -> list[tuple[int, ...]]:
        return [shape for name, shape in shapes.items() if len(shape) > 1 and re.search(pattern, name)]

    hidden, width = saved.get("hidden_size"), saved.get("intermediate_size")
    queries, outputs = find(r"self_attn\.q_(gate_)?proj"), find(r"self_attn\.o_proj\.(linear\.)?weight")
    gates = find(r"self_attn\.(gate_proj|g_proj|o_proj\.gate\w*)\.")
    downs = find(r"(mlp|mlp_block)\.(down_proj|fc2|Wo)\.")
    mlp = r"(mlp|feed_forward|ffn|moe|experts|DenseReluDense)\w*\..*"
    halved = bool(downs) and 2 * downs[0][-1] == width and not find("experts")
    fused = bool(downs) and any(shape[0] == 2 * downs[0][-1] for shape in find(r"mlp\.(fc1|Wi)\."))
    traits = {
        "gated_mlp": fused
        or bool(find(mlp + r"(gate_proj|gate_up|up_gate|w3|wi_1|w_1|input_linear|v1|gating)")),
        "width_counts_gate": halved,
        "attn_output_gate": "linear_num_heads" not in saved
        and (
            any(shape[0] == output[1] for shape in gates for output in outputs)
            or bool(queries and outputs and queries[0][0] == 2 * outputs[0][1] and "v_head_dim" not in saved)
        ),
        "learned_positions": any(
            hidden in shape for shape in find(r"wpe|position(s|_embeddings?|s_embed)\.")
        ),
        "add_cross_attention": bool(find(r"\.0\.encoder_attn")),
        "low_rank_gates": bool(find(r"f_a_proj")),
        "attention_experts": bool(find(r"self_attention\.experts")),
        "n_shared_experts": int(
            bool(find("shared_(expert|mlp)")) and "shared_expert_intermediate_size" not in saved
        ),
    }
    return {name: value for name, value in traits.items() if value or name == "gated_mlp"} if shapes else {}


def _layer_defaults(config: PreTrainedConfig, shapes: Shapes) -> dict[str, Any]:
    """Defaults that the class keeps only as lists with an entry for each layer."""
    saved = config.to_dict()
    defaults: dict[str, Any] = {}
    if dense := len(list(takewhile("dense".__eq__, saved.get("mlp_layer_types") or []))):
        defaults["first_k_dense_replace"] = dense
    for index, sizes in (saved.get("per_layer_config") or {}).items():
        if "head_dim" in sizes and saved["layer_types"][int(index)] == "full_attention":
            defaults["global_head_dim"] = sizes["head_dim"]
    keys = sorted({shape[0] for name, shape in shapes.items() if name.endswith("self_attn.k_proj.weight")})
    if len(keys) == 2 and not {"per_layer_config", "swa_head_dim", "linear_num_heads"} & saved.keys():
        defaults["swa_kv_factor"] = keys[1] // keys[0]
    return defaults


def _layer_pattern(config: PreTrainedConfig) -> dict[str, list[str]]:
    """The shortest opening and period that give the default layer types. The last layer may be special."""
    types = list(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or [])
    body = types[:-1] if len(types) > 8 else types
    for length in range(1, len(body) + 1):
        for first in range(length):
            period = length - first
            if all(kind == body[first + index % period] for index, kind in enumerate(body[first:])):
                return {"first_layers": body[:first], "repeated_layers": body[first:length]}
    return {}


def family_entry(text: PreTrainedConfig, shapes: Shapes) -> dict[str, Any]:
    own = text
    with suppress(Exception):
        own = type(text)()  # a wrapper may give its decoder other sizes than the class's
    declared, pattern = declared_defaults(own), _layer_pattern(own)
    defaults = _traits(text, shapes) | _layer_defaults(own, shapes) | declared
    if getattr(own, "is_encoder_decoder", False):
        defaults["is_encoder_decoder"] = True
    entry: dict[str, Any] = {"defaults": dict(sorted(defaults.items()))}
    entry |= {key: value for key, value in pattern.items() if value}
    if shapes and all(re.search(r"mixer\.(?!up)|embed|norm|lm_head", name) for name in shapes):
        entry["has_mlp"] = False
    if (
        own.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or own.model_type.startswith("bert-")
    ) and not getattr(own, "is_encoder_decoder", False):
        entry["encoder"] = True
    return entry


def families() -> dict[str, Any]:
    decoders: dict[str, Any] = {}
    wrappers: dict[str, str] = {}
    generative = list(dict.fromkeys(model_type for classes in _GENERATIVE for model_type in classes))
    configs = {}
    for model_type in generative:
        with suppress(Exception):
            config = CONFIG_MAPPING[model_type]()
            nested = [
                key for key in ("text_config", "thinker_config", "decoder") if key in config.sub_configs
            ]
            configs[model_type] = config, config.get_text_config(decoder=True) if nested else config
    # A type's own model comes before any that wraps it.
    for model_type, (config, text) in sorted(configs.items(), key=lambda item: item[1][0] is not item[1][1]):
        name = model_type if text is config else text.model_type
        if name != model_type:
            wrappers[model_type] = name
        if name not in decoders:
            decoders[name] = family_entry(text, _build(model_type, config, text))
    parts = {sub.model_type for name in generative for sub in _text_classes(CONFIG_MAPPING[name])}
    return {
        "transformers": transformers.__version__,
        "decoders": dict(sorted(decoders.items())),
        "wrappers": dict(sorted(wrappers.items())),
        "classes": {name: kind for kind, name in sorted(CAUSAL_CLASSES.items()) if kind in decoders},
        "others": sorted(set(CONFIG_MAPPING.keys()) - set(generative) - decoders.keys() - parts),
    }


def derived_keys(model_type: str) -> list[str]:
    """The keys without which the reader, with the shipped defaults, gives other layers."""
    try:
        saved = CONFIG_MAPPING[model_type]().to_dict()
        layers = read_config(saved, model_type).layers
    except Exception:
        return []
    keys = []
    for key in (key for key, value in saved.items() if isinstance(value, int | list | dict)):
        with suppress(SpecplanError):
            if read_config({k: v for k, v in saved.items() if k != key}, model_type).layers != layers:
                keys.append(key)
    return keys


def _text_classes(config_class: type[PreTrainedConfig]) -> list[type[PreTrainedConfig]]:
    subs = [sub for key, sub in config_class.sub_configs.items() if key in DECODER_SECTIONS]
    return [sub for sub in subs if hasattr(sub, "model_type")]


def as_text(data: dict[str, Any]) -> str:
    """JSON with a line for each type, so that a new release of transformers gives a readable diff."""
    sections = []
    for section, values in data.items():
        if isinstance(values, dict):
            lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
            sections.append(f'"{section}": {{\n{lines}\n}}')
        else:
            sections.append(f'"{section}": {json.dumps(values, indent=2)}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    quiet()
    data = families()
    DATA_PATH.write_text(as_text(data), encoding="utf-8")  # derived_keys reads with these defaults
    for name, entry in data["decoders"].items():
        if keys := derived_keys(name):
            entry["derived"] = keys
    DATA_PATH.write_text(as_text(data), encoding="utf-8")
