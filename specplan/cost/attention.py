"""The time of one attention layer, for a decode step, a verify step or a prefill."""

import math
from typing import NamedTuple

import numpy as np

from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads, Numbers, OpTime
from specplan.cost.roofline import ACTIVATION_BYTES, Roofline
from specplan.cost.tiles import tiling
from specplan.hardware.kernel_fit import AttentionFit

_MOST_PARTS = 8
"""The most tokens that were timed with blocks of their own. Any more are assumed to find the cache in L2."""


class Rereads(NamedTuple):
    """What verifying adds to the memory time of a plain step, as shares of one read of the cache.

    `tokens` and `parts` are fitted by `python -m benchmarks.fit_verify_kernels`.
    """

    tokens: float = 0.08
    """For having more than one query token: larger tiles and a mask keep fewer loads in flight."""
    tiles: float = 0.25
    """Assumed, once a KV head needs more than one block. Those run side by side, and mostly share L2."""
    parts: float = 0.78
    """For each further token, in a kernel that gives every token blocks of its own."""


def attention_time(
    gpu: Roofline[AttentionFit],
    kernel: AttentionKernel,
    heads: Heads,
    batch: Numbers,
    query_tokens: Numbers,
    context: Numbers,
    rereads: Rereads = Rereads(),  # noqa: B008 (a tuple cannot change)
    portable_bytes_per_s: Numbers = math.inf,
) -> OpTime:
    """Memory is read by the whole GPU, while each block takes in and multiplies its entries on one SM.

    A block of a portable kernel takes them in at `portable_bytes_per_s`, however idle the GPU is.
    """
    fit = gpu.fit
    group_size, width = heads.query_heads / heads.kv_heads, heads.key_dim + heads.value_dim
    blocks, tile_rows = tiling(kernel, group_size, query_tokens)

    cache_bytes = batch * context * (heads.kv_heads * heads.entry_bytes)
    query_bytes = batch * query_tokens * (heads.query_heads * width * ACTIVATION_BYTES)
    parts = query_tokens if kernel.token_per_block else 1
    reads = 1 + rereads.tokens * np.greater(query_tokens, 1) + rereads.tiles * (blocks > parts)
    reads = reads + rereads.parts * (np.minimum(parts, _MOST_PARTS) - 1)
    memory_s = gpu.memory_s(cache_bytes * reads + query_bytes, cache_bytes)

    # Entries that the busiest SM reads. Without split-KV a block takes a whole context, in whole waves.
    waves = batch * blocks * (heads.kv_heads / gpu.sm_count)
    walked = waves * context + np.minimum(context, fit.chunk_tokens)
    pieces = np.maximum(np.minimum(context / fit.chunk_tokens, kernel.most_splits or gpu.sm_count), 1)
    if kernel.split_kv_tokens is not None:
        splits = (query_tokens <= kernel.split_kv_tokens) & (kernel.packs | (group_size > 1))
        walked, pieces = np.where(splits, walked, np.ceil(waves) * context), np.where(splits, pieces, 1)
    merge_s = fit.merge_s * np.log2(pieces)

    multiply_s = tile_rows * (2 * width * gpu.sm_count / gpu.flops_per_s)
    compute_s = walked * (heads.entry_bytes / fit.sm_bytes_per_s + multiply_s)
    if kernel.portable:
        # A block waits for each of its loads, which are half as large once the context is split.
        load_s = np.where(pieces > 1, 2, 1) * heads.entry_bytes / portable_bytes_per_s
        one_block_s = context / pieces * (load_s + multiply_s)
        compute_s = np.maximum(compute_s, one_block_s)
    total_s = fit.launch_s + fit.block_s * waves + merge_s + gpu.overlapped(memory_s, compute_s)
    return OpTime(total_s, memory_s, compute_s)
