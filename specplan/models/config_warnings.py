"""Warnings for what a config says and the reader does not model, so that no figure is silently wrong."""

import re
from functools import lru_cache
from typing import Any

from specplan.models.fields import Fields, as_flag, as_number
from specplan.models.keys import MEANINGS, intended

_UNCOUNTED = {
    "attention_hidden_size": "attention at another width, or shared between layers",
    "num_codebooks": "audio codebooks",
    "patch_in_forward": "byte patches",
    "attention_experts": "experts inside attention",
    "cca_time0": "convolutions inside attention",
    "qk_dim_factor": "xLSTM cells in place of attention",
}
UNMODELLED = _UNCOUNTED | {
    "n_recurrent_loops": "layers that run more than once",
    "loop_num_passes": "layers that run more than once",
    "total_ut_steps": "layers that run more than once",
    "H_cycles": "stacks that run more than once",
    "keep_window_size": "a learned attention mask",
    "ngram": "extra streams that predict later tokens",
    "mem_len": "memory of earlier segments, with relative attention",
}
"""Keys that switch on a mechanism that specplan recognises but does not cost. The first few add weights."""

# In a model that is typed by hand, each of the keys on the right does nothing without the one on the left.
_NEEDED_BY = {
    "num_experts": (
        "num_experts_per_tok",
        "moe_intermediate_size",
        "n_shared_experts",
        "shared_expert_intermediate_size",
        "first_k_dense_replace",
    ),
    "kv_lora_rank": ("qk_nope_head_dim", "qk_rope_head_dim"),
}

_STRUCTURAL = re.compile(
    r"expert|moe|mamba|ssm|lora_rank|latent|window|kv|key_value|head|layer|linear|conv(?!er)|loop|recurr|"
    r"index|sparse|hybrid|ffn|mlp|intermediate|attn|attention|block|hidden|_dim\b|shared|vocab"
)
# Settings for training, numerics, positions, tokens, routing and other towers: none changes a size.
_HARMLESS = re.compile(
    r"^_|^engram_|^heads_per_ngram$|"
    r"drop|eps|bias|norm|_ln|init|scal|softcap|clip|clamp|limit|multiplier|rope|rotary|alibi|loss|jitter|"
    r"token|^output_|impl|kernel|flash|fp32|dtype|chunk_size|_act$|activation|softmax|temperature|"
    r"vis(ion|ual)|image|video|audio|speech|^mm_|projector|^vit|encoder|classifier|summary|mtp|"
    r"sink|parallel|pruned|group$|_fn$|scoring|rout(er|ing)|capacity|overlap|strategy|sandwich|hash|"
    r"relative|bidirectional|mask|head_?wise|use_attention_gate|qk_head_dim|qkv|cross_attention_hidden_size|"
    r"unpadded|ori_|use_weighted|attn_config.(attn|prefix)|linear_(a_log|dt|allow)|index_(num_)?local|"
    r"kda_|index_layers|index_pool|indexer_kv|conv_states|attn_res|attention_types|prefix_dense|_beta|_alpha|"
    r"expert_weights|moe_dtype|block_(dim|use)|conv_(dim|use)|layer_index|moe_every_n|mixed_mlp|share_encoder|"
    r"embd_layer|order_of_interleaved|use_sparse_attention|type_vocab|additional_vocab|ffn_config.hidden_size"
)


@lru_cache(maxsize=4096)
def bears_structure(key: str) -> bool:
    """Whether the name of an unknown key suggests that it changes the model's shape."""
    return (
        key not in MEANINGS and bool(_STRUCTURAL.search(key.rpartition(".")[2])) and not _HARMLESS.search(key)
    )


def uncounted_key(fields: Fields) -> str | None:
    return next((key for key in _UNCOUNTED if is_set(fields.flat.get(key, fields.peek(key)))), None)


def warn_about_config(fields: Fields, is_drafter: bool) -> None:
    family = fields.family
    if family.model_type and not family.known:
        fields.warn(
            f"The model_type {family.model_type} is not one that specplan knows. It was read from its keys "
            "alone: check the parameter count against the model's own."
        )
    if not family.model_type:
        _note_idle_keys(fields)
    values = {**family.defaults, **fields.flat}
    for key, mechanism in UNMODELLED.items():
        if is_set(values.get(key)):
            fields.warn(
                f"{key} asks for {mechanism}, which specplan does not model: the figures leave it out."
            )
    unread = [key for key in fields.flat if bears_structure(str(key)[:80]) and key not in UNMODELLED]
    unread = [str(key)[:80] for key in unread if is_set(fields.flat[key])]
    if unread and not is_drafter:
        hint = "".join(f" Is {key} meant to be {meant}?" for key in unread[:8] if (meant := intended(key)))
        fields.warn(
            f"These keys may change the model's shape and were not read: {', '.join(unread[:8])}"
            f"{' and more' if unread[8:] else ''}.{hint}"
        )
    if underived := [key for key in family.derived if not _states(fields, key)]:
        fields.warn(
            f"The config has no {' or '.join(underived)}, which {family.model_type} works out in code, so "
            "the layers may differ from the real ones. Save the config with transformers, which fills it in."
        )
    # A nested config omits values that equal the default. A top-level one that does has likely lost a line.
    missing = [
        name
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
        if name in fields.defaults
    ]
    if missing and not fields.section_path:
        fields.warn(
            f"The config has no {' or '.join(missing)}, so the default of its type was used: check it."
        )


def _note_idle_keys(fields: Fields) -> None:
    for needed, names in _NEEDED_BY.items():
        idle = [fields.path(name) for name in names if is_set(fields.given(name))]
        if idle and not fields.has(needed):
            fields.warn(f"Without {needed}, the figures leave out {' and '.join(idle)}: add {needed}.")


def _states(fields: Fields, key: str) -> bool:
    spelt = any(fields.has(name) for name in MEANINGS.get(key, ()))
    return spelt or any(str(given).partition(".")[0] == key for given in fields.flat)


def is_set(value: Any) -> bool:
    return bool(value) and as_flag(value) is not False and as_number(value) not in (0, -1)
