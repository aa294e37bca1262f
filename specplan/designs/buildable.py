"""Which sizes someone would build: those that released models have, and that shard and tile well.

A size that the original has is always taken as buildable.
"""

import math

import numpy as np

from specplan.cost.device import Array, Numbers
from specplan.designs.settings import Axis
from specplan.designs.template import Sizes, Template, power_of_two

GROUP_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)
"""Released models have 1 to 8, 12 (GLM-4.5) and 16 (Qwen3-235B). Halving the KV heads doubles G."""
LATENT_HEADS = (16, 32, 64, 128)
"""Latent attention has one KV head, so its G is the number of query heads."""
TOP_KS = (1, 2, 4, 6, 8, 10, 12, 16)
GEMM_TILE = 128
_FEW_HEADS = 20
"""A model with so few needs at most two GPUs. More heads must divide among four."""


def size_step(now: int) -> int:
    """The step between hidden sizes or MLP widths: a GEMM tile, or less in a toy model."""
    return GEMM_TILE if now >= 4 * GEMM_TILE else power_of_two(now // 12)


def width_step(now: int, tp: int) -> int:
    """The preferred step between MLP widths: whole GEMM tiles on each GPU, or less for a narrow MLP."""
    return max(min(power_of_two(now // 12), GEMM_TILE * max(tp, 2)), size_step(now))


def round_experts(count: Numbers) -> Array:
    """The nearest even count of at most three significant bits, such as 96, 128, 160 or 384."""
    step = 2.0 ** np.maximum(np.floor(np.log2(np.maximum(count, 1))) - 2, 1)
    return np.asarray(np.round(count / step) * step)


def unusual_sizes(template: Template, sizes: Sizes) -> list[str]:
    """In words, those of the new `sizes` that nobody would build."""
    now = template.shape

    def new(axis: Axis) -> int:
        size: int = sizes.get(axis, getattr(now, axis))
        return size

    heads, kv_heads, top_k = new(Axis.QUERY_HEADS), new(Axis.KV_HEADS), new(Axis.TOP_K)
    found = []
    if now.kv_heads == now.query_heads and Axis.KV_HEADS in template.rigid:
        kv_heads = heads  # a family such as GPT-2 has one for each query head
    if heads != now.query_heads and heads % math.gcd(now.query_heads, 4 if heads > _FEW_HEADS else 2):
        found.append(f"{heads} query heads")
    if kv_heads not in (now.kv_heads, heads) and kv_heads.bit_count() > 1:
        found.append(f"{kv_heads} KV heads")
    usual_groups = (*GROUP_SIZES, *LATENT_HEADS) if template.latent else GROUP_SIZES
    if heads * now.kv_heads != now.query_heads * kv_heads and heads / kv_heads not in usual_groups:
        found.append(f"G = {heads / kv_heads:g}")
    # A shared expert may take the place of a routed choice.
    if top_k != now.top_k and top_k not in TOP_KS and top_k + new(Axis.SHARED_EXPERTS) not in TOP_KS:
        found.append(f"a top-k of {top_k}")
    if (count := new(Axis.EXPERTS)) != now.experts and count != round_experts(count):
        found.append(f"{count} experts")
    if (rank := new(Axis.LATENT_RANK)) != now.latent_rank and rank.bit_count() > 1:
        found.append(f"a latent rank of {rank}")
    for axis, noun in ((Axis.HIDDEN_SIZE, "hidden size"), (Axis.INTERMEDIATE_SIZE, "width")):
        if new(axis) != getattr(now, axis) and new(axis) % size_step(getattr(now, axis)):
            found.append(f"a {noun} of {new(axis):,}")
    return found
