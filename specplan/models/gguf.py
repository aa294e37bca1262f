"""A GGUF header as a config: sizes from its metadata, layout and formats from its list of tensors."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from io import BufferedReader
from pathlib import Path
from typing import Any

from specplan.core.dtypes import Dtype, parse_weight_type
from specplan.core.errors import SpecplanError
from specplan.core.files import open_binary
from specplan.core.gguf_types import FILE_TYPES, TENSOR_TYPES, type_in_file_name
from specplan.models.architecture import Role
from specplan.models.families import family_of, shipped
from specplan.models.fields import MAX_LAYERS
from specplan.models.gguf_header import Header, Tensor
from specplan.models.gguf_mixes import tensor_format

_KEYS = {
    "block_count": "num_hidden_layers",
    "decoder_block_count": "decoder_layers",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "block_size": "block_size",
    "target_layers": "aux_hidden_state_layer_ids",
    "target_hidden_size": "target_hidden_size",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "conv_kernel",
    "shortconv.l_cache": "conv_L_cache",
}
# Architectures whose llama.cpp name differs from transformers' by more than separators.
_TYPES = {
    "deepseek2": "deepseek_v3",
    "command-r": "cohere",
    "phi2": "phi",
    "granitehybrid": "granitemoehybrid",
}
DRAFTER_FILE = re.compile(r"(^|/)(mtp|dflash|dspark|eagle3?)[-/]", re.IGNORECASE)
"""A drafter in its target's repository."""
_FIRST_PART = re.compile(r"-00001-of-(\d{5})\.gguf$", re.IGNORECASE)
_TYPE_NAMES = {kind.number: name for name, kind in TENSOR_TYPES.items()}
_ROLES = (
    (r"^token_embd", Role.EMBEDDING),
    (r"^output\.", Role.HEAD),
    (r"ffn_gate_inp", Role.ROUTER),
    (r"_shexp", Role.SHARED_EXPERT),
    (r"_exps", Role.EXPERT),
    (r"ffn_", Role.MLP),
    (r"ssm_|shortconv", Role.RECURRENT),
    (r"attn_", Role.ATTENTION),
)


Opener = Callable[[str], AbstractContextManager[BufferedReader] | None]
"""Opens a file by its name, or gives None if there is no such file."""


def _open_local(name: str) -> AbstractContextManager[BufferedReader] | None:
    return open_binary(Path(name)) if Path(name).is_file() else None


def model_files(names: Collection[str]) -> list[str]:
    """Those of `names` that hold a language model, or the first part of one."""
    other = re.compile(r"mmproj|(^|/)imatrix|imatrix\.gguf$|-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
    return sorted(name for name in names if name.lower().endswith(".gguf") and not other.search(name))


def projector_files(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower())


def gguf_config(source: str, open_file: Opener = _open_local) -> dict[str, Any]:
    """The config of a GGUF file, in transformers' key names. For a split model, name its first part."""
    header, *later = _headers(source, open_file)
    metadata = header.metadata
    tensors = {name: tensor for part in (header, *later) for name, tensor in part.tensors.items()}
    # Ollama's own conversions keep the image and sound encoders, and the MTP layer, in the same file.
    inline = {
        name: tensors.pop(name) for name in list(tensors) if name.startswith(("v.", "a.", "mm.", "mtp."))
    }
    family = metadata.get("general.architecture")
    if family in (None, "clip") or metadata.get("general.type") == "adapter":
        raise SpecplanError(
            f"{source} is a GGUF file with no language model's sizes: a later part of a split model, "
            "a vision projector or an adapter. Pass the model's own file, or its first part."
        )
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    drafts_blocks = own.get("block_size")  # such a drafter is not causal either
    if own.get("attention.causal") is False and not drafts_blocks:
        raise SpecplanError(
            f"{source} is an encoder, which generates no tokens. Pass a model that generates text."
        )
    config = {"model_type": _model_type(str(family)), "vocab_size": metadata.get("tokenizer.ggml.tokens")}
    config |= {name: own[key] for key, name in _KEYS.items() if key in own}
    if isinstance(metadata.get("general.name"), str):
        config["_name_or_path"] = metadata["general.name"]
    config |= _attention(own, config) | _recurrent(own, tensors)
    if str(family).endswith("assistant"):  # all of its layers are MTP layers
        config |= {"num_nextn_predict_layers": 0, "target_hidden_size": own.get("embedding_length_out")}
    elif isinstance(config.get("num_hidden_layers"), int) and isinstance(
        own.get("nextn_predict_layers"), int
    ):
        config["num_hidden_layers"] -= own["nextn_predict_layers"]
    config |= _from_inline(inline, str(family))
    if config.get("num_experts") and "enable_moe_block" in family_of(config, config).defaults:
        config["enable_moe_block"] = True  # GGUF has no such key, so the expert count implies it
    if "shared_expert_intermediate_size" in config:  # already the total
        config["n_shared_experts"] = 1
    total = metadata.get("split.count")
    complete = not isinstance(total, int) or total <= 1 + len(later)
    if not complete:
        config["gguf_parts_found"] = f"{1 + len(later)} of {total}"
    if tensors and complete:
        config |= _from_all_tensors(tensors)
    if not (tensors if complete else any(name.startswith("blk.") for name in tensors)):
        return config | {"dtype": "float16", "weight_dtype": _declared_type(metadata, source, complete)}
    parts = _formats(tensors, source)
    if config.get("tie_word_embeddings") and Role.EMBEDDING in parts:
        parts[Role.HEAD] = parts[Role.EMBEDDING]
    return config | {"dtype": "float16", "quantization_config": {"quant_method": "gguf", "parts": parts}}


def _from_inline(tensors: dict[str, Tensor], family: str) -> dict[str, Any]:
    """What the tensors that are no part of the decoder show."""
    values: dict[str, Any] = {"gguf_repacked": True} if tensors or family == "gptoss" else {}
    if any(name.startswith("mtp.") for name in tensors):
        values["num_nextn_predict_layers"] = 1
    bits = [
        math.prod(shape) * TENSOR_TYPES[_TYPE_NAMES.get(kind, "F16")].bits
        for name, (shape, kind) in tensors.items()
        if not name.startswith("mtp.")
    ]
    return values | {"gguf_projector_bytes": int(sum(bits) / 8)} if bits else values


def _headers(source: str, open_file: Opener) -> list[Header]:
    """The header of each part that is there. A split model's later parts list only their own tensors."""
    split = _FIRST_PART.search(source)
    numbers = range(2, int(split[1]) + 1) if split else ()
    headers = []
    for name in (source, *(_FIRST_PART.sub(rf"-{number:05}-of-\1.gguf", source) for number in numbers)):
        opened = open_file(name)
        if opened is None:
            break
        with opened as stream:
            headers.append(Header(stream, name))
    return headers


def _declared_type(metadata: dict[str, Any], source: str, complete: bool) -> str | None:
    """The type of a file that lists no layers. Only its name can show that it is a publisher's mix."""
    number = metadata.get("general.file_type")
    stated = FILE_TYPES.get(number) if isinstance(number, int) else None
    names = (type_in_file_name(source.rpartition("/")[2]), stated)
    declared = next(filter(None, (parse_weight_type(name) for name in names if name)), None)
    if declared is None and not complete:
        raise SpecplanError(
            f"{source} is the first part of a split model, and gives no type for its weights. "
            "Put the other parts beside it, under their own names."
        )
    return None if declared in (Dtype.FP16, Dtype.BF16) else declared


def _model_type(family: str) -> str:
    def bare(name: str) -> str:
        return re.sub(r"[-_.]|text$", "", name)

    return _TYPES.get(family) or next(
        (name for name in shipped()["decoders"] if bare(name) == bare(family)), family
    )


def _attention(own: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {"num_key_value_heads": config.get("num_key_value_heads")}
    values["sliding_window"] = config.get("sliding_window")
    pattern = own.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        values["layer_types"] = [
            "sliding_attention" if windowed else "full_attention" for windowed in pattern
        ]
    elif pattern:
        values["sliding_window_pattern"] = pattern
    key, rope = own.get("attention.key_length_mla", config.get("head_dim")), own.get("rope.dimension_count")
    if "kv_lora_rank" in config and isinstance(key, int) and isinstance(rope, int):
        values |= {
            "q_lora_rank": config.get("q_lora_rank"),
            "qk_rope_head_dim": rope,
            "qk_nope_head_dim": key - rope,
            "v_head_dim": own.get("attention.value_length_mla", config.get("v_head_dim")),
        }
    kv_heads = config.get("num_key_value_heads")
    if isinstance(kv_heads, list) and 0 in kv_heads:  # a hybrid: layers with no KV heads are recurrent
        values["layer_types"] = ["full_attention" if heads else "linear_attention" for heads in kv_heads]
        values["num_key_value_heads"] = max(kv_heads) or None
        widths = config.get("intermediate_size")
        if isinstance(widths, list) and 0 in widths:  # each layer is one block
            mlp = "moe" if config.get("num_experts") else "mlp"
            pairs = zip(values["layer_types"], widths, strict=False)
            values |= {
                "layer_types": [mlp if width else kind for kind, width in pairs],
                "intermediate_size": max(widths),
            }
    return values


def _recurrent(own: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """llama.cpp keeps the sizes of Mamba, Mamba-2 and Gated DeltaNet under the same four keys."""
    inner, state, rank, groups = (
        own.get(f"ssm.{key}") for key in ("inner_size", "state_size", "time_step_rank", "group_count")
    )
    if not state:
        return {}
    if any(re.search(r"ssm_(ba|beta)\.", name) for name in tensors):
        width = inner // rank if isinstance(inner, int) and isinstance(rank, int) and rank else None
        return {
            "linear_num_key_heads": groups,
            "linear_num_value_heads": rank,
            "linear_key_head_dim": state,
            "linear_value_head_dim": width,
        }
    second = {"mamba_n_groups": groups, "mamba_n_heads": rank} if groups else {"mamba_dt_rank": rank}
    return {"mamba_d_ssm": inner, "mamba_d_state": state, **second}


def _from_all_tensors(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The config values that can be inferred only from a complete list of tensors."""
    values: dict[str, Any] = {"tie_word_embeddings": "output.weight" not in tensors}
    if len(embedding := tensors.get("token_embd.weight", Tensor((), 0)).shape) == 2:
        values["vocab_size"] = embedding[1]
    blocks = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
    if blocks:  # else the file holds no more than a tokenizer or a head
        values["gguf_parameters"] = sum(math.prod(tensor.shape) for tensor in tensors.values())
    with_experts = [
        index
        for index in range(min(len(blocks), MAX_LAYERS))
        if f"blk.{index}.ffn_down_exps.weight" in tensors
    ]
    if with_experts:
        shared = tensors.get(f"blk.{with_experts[0]}.ffn_down_shexp.weight", Tensor((), 0)).shape
        values |= {
            "moe_layers": with_experts,
            "n_shared_experts": 1,
            "shared_expert_intermediate_size": sum(shared[:1]),
        }
    if any(re.search(r"ffn_gate(_exps)?\.weight", name) for name in tensors):
        values["gated_mlp"] = True
    return values


def _formats(tensors: dict[str, Tensor], source: str) -> dict[str, dict[str, Any]]:
    """For each part, its commonest tensor type and its mean bits for each weight."""
    weights: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, (shape, kind) in tensors.items():
        role = next((role for pattern, role in _ROLES if re.search(pattern, name)), None)
        if role and len(shape) > 1 and math.prod(shape):
            if kind not in _TYPE_NAMES:
                raise SpecplanError(
                    f"{source}: {name} has tensor type {kind}, which specplan does not know. "
                    "Pass the model's config.json with the nearest --weight-dtype."
                )
            weights[role.value][_TYPE_NAMES[kind]] += math.prod(shape)
    formats = {role: tensor_format(counts) for role, counts in weights.items()}
    return {role: {"name": form.name, "bits": form.bits} for role, form in formats.items()}
