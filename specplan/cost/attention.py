"""The time of one attention layer, for a decode step, a verify step or a prefill."""

import numpy as np

from specplan.cost.device import Heads, Numbers, OpTime
from specplan.cost.roofline import ACTIVATION_BYTES, Roofline
from specplan.cost.tiles import tiling
from specplan.engines.kernels import AttentionKernel
from specplan.hardware.kernel_fit import AttentionFit

_REREAD_SHARE = 0.25
"""Assumed: the part of the cache that a KV head's further blocks fetch again from memory, not from L2."""


def attention_time(
    gpu: Roofline[AttentionFit],
    kernel: AttentionKernel,
    heads: Heads,
    batch: Numbers,
    query_tokens: Numbers,
    context: Numbers,
) -> OpTime:
    """Memory is read by the whole GPU, while each block takes in and multiplies its entries on one SM."""
    fit = gpu.fit
    group_size, width = heads.query_heads / heads.kv_heads, heads.key_dim + heads.value_dim
    blocks, tile_rows = tiling(kernel, group_size, query_tokens)

    cache_bytes = batch * context * (heads.kv_heads * heads.entry_bytes)
    query_bytes = batch * query_tokens * (heads.query_heads * width * ACTIVATION_BYTES)
    reads = 1 + _REREAD_SHARE * (blocks > 1)
    memory_s = gpu.memory_s(cache_bytes * reads + query_bytes, cache_bytes)

    # The entries that the busiest SM walks. Without split-KV a block takes a whole context, in whole waves.
    waves = batch * blocks * (heads.kv_heads / gpu.sm_count)
    walked = waves * context + np.minimum(context, fit.chunk_tokens)
    pieces = np.minimum(context / fit.chunk_tokens, gpu.sm_count)
    merge_s = fit.merge_s * np.log2(np.maximum(pieces, 1))
    if kernel.split_kv_tokens is not None:
        splits = (query_tokens <= kernel.split_kv_tokens) & (kernel.packs | (group_size > 1))
        walked, merge_s = np.where(splits, walked, np.ceil(waves) * context), merge_s * splits

    entry_s = heads.entry_bytes / fit.sm_bytes_per_s + tile_rows * (
        2 * width * gpu.sm_count / gpu.flops_per_s
    )
    compute_s = walked * entry_s
    total_s = fit.launch_s + fit.block_s * waves + merge_s + gpu.overlapped(memory_s, compute_s)
    return OpTime(total_s, memory_s, compute_s)
