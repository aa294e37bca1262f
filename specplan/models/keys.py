"""The names that configs give to each value. The reader asks only for the names on the left."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# Spellings in order of precedence. The name itself comes first, unless it is listed later.
# A dot goes into a nested object. The plain words (`layers`, `kv_heads`) are for a model typed in YAML.
_SPELLINGS = {
    # The stack
    "model_type": "",
    "architectures": "",
    "name": "",
    "num_hidden_layers": """decoder_layers num_decoder_layers decoder_num_hidden_layers num_hidden_layers
        n_layer n_layers num_layers num_transformer_layers num_blocks layers""",
    "hidden_size": "d_model n_embd n_embed dim model_dim emb_dim embed_dim embedding_dim",
    "vocab_size": "padded_vocab_size vocab_size",
    "embedding_size": "word_embed_proj_dim",
    "tie_word_embeddings": """tie_embedding tie_word_embeddings tied_embeddings tie_embeddings weight_tying
        share_input_output_layers""",
    "max_position_embeddings": """max_target_positions max_position_embeddings n_positions max_seq_len
        max_sequence_length seq_length model_max_length max_context_length context_length n_ctx
        max_positions""",
    "learned_positions": "",
    "hidden_size_per_layer_input": "",
    "vocab_size_per_layer_input": "",
    "ple_layer_ids": "",
    "ple_embed_dim": "",
    "ngram_vocab_size_base": "",
    "engram_layer_ids": "",
    "engram_num_embeddings": "",
    "engram_head_dim": "",
    "hc_count": "",
    "hc_lowrank": "",
    "num_nextn_predict_layers": """mtp_num_hidden_layers num_mtp_modules num_mtp_layers
        mtp_config.num_nextn_predict_layers mtp_layers""",
    "dtype": "torch_dtype",
    "quantization_config": "compression_config quantization",
    "expert_dtype": "",
    "weight_dtype": "",
    "kv_dtype": "",
    # Attention
    "num_attention_heads": """num_attention_heads_per_layer decoder_attention_heads
        num_decoder_attention_heads decoder_num_attention_heads num_attention_heads n_head n_heads num_heads
        attention_heads num_query_heads query_heads heads""",
    "num_key_value_heads": """num_key_value_heads_per_layer decoder_num_key_value_heads num_key_value_heads
        num_kv_heads n_kv_heads n_head_kv multi_query_group_num num_query_groups num_attention_groups
        attn_config.kv_n_heads kv_heads""",
    "multi_query": "",
    "multi_query_attention": "",
    "new_decoder_architecture": "",
    "attn_type": "attn_config.attn_type",
    "head_dim": "attention_head_dim kv_channels d_kv d_head dim_head attention_head_size",
    "v_head_dim": "",
    "attn_output_gate": "attention_output_gate elementwise_attn_output_gate mla_use_output_gate",
    "gating": "",
    "attention_k_eq_v": "",
    "global_head_dim": "",
    "num_global_key_value_heads": "",
    "swa_num_attention_heads": "num_sliding_attention_heads attention_other_setting.num_attention_heads",
    "swa_num_key_value_heads": "attention_other_setting.num_attention_groups",
    "swa_head_dim": "attention_other_setting.head_dim",
    "swa_v_head_dim": "",
    "swa_kv_factor": "",
    "use_mla": "",
    "kv_lora_rank": "",
    "q_lora_rank": "share_q_dim",
    "qk_nope_head_dim": "",
    "qk_rope_head_dim": "",
    "o_lora_rank": "",
    "o_groups": "",
    "sliding_window": """sliding_window_size attention_window_size window_size interleaved_sliding_window
        window""",
    "use_sliding_window": "",
    "attention_chunk_size": "",
    "index_topk": "indexer_budget",
    "index_topk_blocks": "sparse_attention_config.sparse_topk_blocks",
    "index_block_size": "sparse_attention_config.sparse_block_size",
    "index_n_heads": "index_num_heads indexer_n_heads sparse_attention_config.sparse_num_index_heads",
    "index_head_dim": "indexer_head_dim sparse_attention_config.sparse_index_dim",
    "index_compression": "indexer_compress_ratio",
    "indexer_types": "index_topk_pattern",
    "index_topk_freq": "",
    "index_skip_topk_offset": "",
    "compress_rate_csa": "compress_rates.compressed_sparse_attention",
    "compress_rate_hca": "compress_rates.heavily_compressed_attention",
    "num_kv_shared_layers": "",
    "kv_source_layers": "",
    "kv_source_layer_ids": "",
    "index_source_layer_ids": "",
    "cla_share_factor": "",
    "use_cla": "",
    # Which layer is which
    "layer_types": """layers_block_type attention_layers block_types mixer_types hybrid_override_pattern
        layer_pattern""",
    "attn_type_list": "",
    "hybrid_layer_pattern": "sliding_windows",
    "no_rope_layers": "",
    "sparse_attention_freq": "sparse_attention_config.sparse_attention_freq",
    "compress_ratios": "",
    "attn_layer_indices": "full_attn_idxs attn_layer_idx",
    "full_attn_layers": "linear_attn_config.full_attn_layers",
    "local_layer_ids": "",
    "cross_attention_layers": "",
    "full_attention_interval": "layer_group_size",
    "attn_layer_period": "",
    "attn_layer_offset": "",
    "sliding_window_pattern": """_sliding_window_pattern global_attn_every_n_layers
        global_attention_every_n_layers layer_switch full_attention_every""",
    "no_rope_layer_interval": "",
    "max_window_layers": "",
    "per_layer_config": "",
    "block_configs": "",
    # Recurrent mixers
    "mamba_d_state": "ssm_state_size state_size mamba_state_dim",
    "mamba_d_ssm": "",
    "mamba_expand": "expand",
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim mamba_headdim",
    "mamba_n_groups": "n_groups mamba_ngroups mamba_num_groups",
    "mamba_dt_rank": "time_step_rank",
    "conv_kernel": """mamba_d_conv linear_conv_kernel_dim conv_L_cache conv1d_width short_conv_kernel_size
        linear_attn_config.short_conv_kernel_size""",
    "linear_num_key_heads": "",
    "linear_num_value_heads": "",
    "linear_key_head_dim": "",
    "linear_value_head_dim": "",
    "linear_num_heads": "linear_attn_config.num_heads",
    "linear_head_dim": "linear_attn_config.head_dim",
    "low_rank_gates": "",
    "full_rank_output_gate": "linear_attn_config.use_full_rank_gate",
    "lru_width": "",
    # MLPs and experts
    "intermediate_size": """decoder_ffn_dim block_ff_dim intermediate_size ffn_dim ffn_hidden_size
        ffn_config.ffn_hidden_size ff_intermediate_size n_inner d_ff dff dim_ff d_inner hidden_dim
        mlp_width""",
    "dense_intermediate_size": """intermediate_size_mlp mlp_only_intermediate_size
        first_dense_intermediate_size prefix_dense_intermediate_size""",
    "expansion_ratio": "intermediate_multiple_size ffn_multipliers",
    "ffn_dim_multiplier": "block_ffn_dim_multiplier",
    "multiple_of": "block_multiple_of",
    "block_auto_adjust_ff_dim": "",
    "width_counts_gate": "",
    "use_double_wide_mlp": "",
    "gated_mlp": "is_gated_act ffn_with_glu",
    "feed_forward_proj": "",
    "hidden_act": "mlp_hidden_act hidden_activation activation_function activation activation_type",
    "rms_norm_eps": "",
    "num_experts": """n_routed_experts num_local_experts num_experts moe_num_experts num_routed_experts
        n_experts ffn_config.moe_num_experts moe.num_experts experts""",
    "num_experts_per_tok": """num_experts_per_token experts_per_token moe_top_k moe_topk moe_k top_k_experts
        num_selected_experts ffn_config.moe_top_k moe.num_experts_per_tok""",
    "moe_intermediate_size": """expert_intermediate_size expert_ffn_hidden_size moe_ffn_hidden_size
        moe.expert_hidden_dim expert_width""",
    "n_shared_experts": """num_shared_experts num_shared_expert moe_num_shared_experts moe.num_shared_experts
        shared_experts""",
    "shared_expert_intermediate_size": """shared_intermediate_size moe_shared_expert_intermediate_size
        shared_experts_intermediate_size share_expert_dim share_expert_dims""",
    "moe_latent_size": "moe_hidden_size routed_expert_hidden_size",
    "enable_moe_block": "",
    "is_moe": "use_moe",
    "zero_expert_num": "",
    "mlp_layer_types": "",
    "first_k_dense_replace": """num_dense_layers num_dense_blocks n_dense_first_layers dense_mlp_idx
        moe_layer_start_index moe_layer_num_skipped moe.first_k_dense_replace dense_layers""",
    "moe_layer_end_index": "",
    "moe_layer_freq": "",
    "decoder_sparse_step": "interleave_moe_layer_step moe_layer_interval moe.route_every_n",
    "expert_layer_period": "",
    "expert_layer_offset": "",
    "moe_layers": "moe_layers_enum",
    "mlp_only_layers": "",
    # A DSpark drafter in the model's own checkpoint
    "dspark_block_size": "",
    "dspark_target_layer_ids": "",
    "dspark_markov_rank": "",
    "dspark_num_experts": "dspark_n_routed_experts",
    "dspark_num_experts_per_tok": "",
    # Encoders
    "is_decoder": "",
    "is_encoder_decoder": "",
    "add_cross_attention": "",
    "encoder_layers": """num_encoder_layers encoder_num_hidden_layers encoder.num_hidden_layers
        encoder_config.num_hidden_layers num_layers""",
    "max_source_positions": "",
}

SPELLINGS = {
    name: tuple(dict.fromkeys(words.split() if name in words.split() else [name, *words.split()]))
    for name, words in _SPELLINGS.items()
}

MEANINGS: dict[str, list[str]] = {}
"""For each spelling, the names that it stands for. T5's `num_layers` stands for two."""
for _name, _spellings in SPELLINGS.items():
    for _spelling in _spellings:
        MEANINGS.setdefault(_spelling, []).append(_name)

_GROUPS = {spelling.partition(".")[0] for spelling in MEANINGS if "." in spelling}

DECODER_SECTIONS = (
    "text_config",
    "llm_config",
    "language_config",
    "language_model_config",
    "transformer_layer_config",
    "thinker_config",
    "decoder",
    "decoder_config",
)
"""Where a multimodal model, an encoder-decoder or a drafter nests its text decoder."""


def decoder_section(config: Mapping[str, Any]) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    """The keys that lead to the text decoder's part of a config, and that part."""
    for key in DECODER_SECTIONS:
        if isinstance(config.get(key), Mapping) and config[key]:
            path, section = decoder_section(config[key])
            return (key, *path), section
    return (), config


def flatten(section: Mapping[str, Any]) -> dict[str, Any]:
    """`section` with the nested objects that hold sizes spread into dotted keys."""
    flat = dict(section)
    for group in _GROUPS.intersection(section):
        if isinstance(section[group], Mapping):
            flat.update((f"{group}.{key}", value) for key, value in flat.pop(group).items())
    return flat


def spellings_used(flat: Mapping[str, Any]) -> dict[str, str]:
    """For each name that `flat` gives, the key that holds it. A value is preferred to a null."""
    used: dict[str, str] = {}
    for key in flat:
        for name in MEANINGS.get(key, ()):
            rivals = (used.setdefault(name, key), key)
            if rivals[0] != key:
                used[name] = min(rivals, key=lambda k: (flat[k] is None, SPELLINGS[name].index(k)))
    return used


def respell(section: Mapping[str, Any]) -> dict[str, Any]:
    """`section` with each known key under the reader's name, which is transformers' where it has one."""
    flat = flatten(section)
    unknown = {key: value for key, value in flat.items() if key not in MEANINGS}
    known = {name: flat[key] for name, key in spellings_used(flat).items() if MEANINGS[key][0] == name}
    return known | unknown


@lru_cache(maxsize=1024)
def intended(key: str) -> str | None:
    """The spelling that an unknown key is a letter or two away from."""
    from difflib import get_close_matches

    near = get_close_matches(str(key)[:80].lower(), MEANINGS, n=1, cutoff=0.92) if key not in MEANINGS else []
    return near[0] if near else None
