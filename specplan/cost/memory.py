"""What one GPU holds: weights, a step's activations, and each sequence's cache."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from specplan.core.dtypes import bytes_per_value
from specplan.cost.device import Numbers
from specplan.cost.layout import Layout
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture, Attention, Block, Moe, Recurrent, Role

_STATE_BYTES = 4  # recurrent states accumulate, so engines keep them in 32 bits
_remembered = lru_cache(maxsize=64)  # a search for a layout asks again for each drafter


class CachedLayers(NamedTuple):
    """Equal layers of a model, and what each of them keeps for one sequence."""

    kind: str
    """One of "full", "window" and "state"."""
    layers: int
    bytes_each: Numbers


@_remembered
def layer_bytes(layout: Layout, model: Architecture) -> float:
    """The weights of the layers, an encoder's included."""
    encoder = sum(_block_bytes(layout, model, b) for layer in model.encoder_layers for b in layer)
    return encoder + sum(count * _block_bytes(layout, model, b) for b, count in model.blocks.items())


def vocabulary_bytes(layout: Layout, model: Architecture, role: Role) -> float:
    """The embedding table or the output head."""
    weights = model.vocab_size * model.hidden_size / layout.attention_tp
    return weights * model.precision.format_of(role).bytes_per_weight


@_remembered
def weight_bytes(layout: Layout, model: Architecture, with_embedding: bool = True) -> float:
    """The target's weights on one GPU, less those that stay in host memory."""
    offloaded_experts = sum(
        _expert_bytes(layout, model, block)
        for layer in model.layers[layout.cpu_layers : layout.cpu_moe_layers]
        for block in layer
        if isinstance(block, Moe)
    )
    total = share_on_gpu(layout, model) * layer_bytes(layout, model) - offloaded_experts
    if layout.cpu_layers <= len(model.layers):
        total += vocabulary_bytes(layout, model, Role.HEAD)
    if with_embedding:  # nearly all of these are further tables that a token is looked up in
        total += model.other_parameters * bytes_per_value(model.precision.dtype)
    if with_embedding and not model.tied_embeddings:
        total += vocabulary_bytes(layout, model, Role.EMBEDDING)
    return max(total, 0) / layout.layer_split


def share_on_gpu(layout: Layout, model: Architecture) -> float:
    """The share of the target's layers that are not in host memory, taking all layers to be of one size."""
    return max(1 - layout.cpu_layers / max(len(model.layers), 1), 0)


def _block_bytes(layout: Layout, model: Architecture, block: Block) -> float:
    precision = model.precision
    kv_heads = block.kv_heads if isinstance(block, Attention) else 1
    total = block.other_parameters * bytes_per_value(precision.dtype)
    for matrix in block.matrices:
        inputs, outputs = layout.shard(matrix, kv_heads)
        total += inputs * outputs * precision.format_of(matrix.role).bytes_per_weight
    return total + _expert_bytes(layout, model, block) if isinstance(block, Moe) else total


def _expert_bytes(layout: Layout, model: Architecture, block: Moe) -> float:
    weights = block.experts * block.expert_parameters / layout.tp
    return weights * model.precision.format_of(Role.EXPERT).bytes_per_weight


@_remembered
def activation_bytes(layout: Layout, model: Architecture) -> float:
    """For each token of a step: the residual stream's copies, and the outputs of the widest layer."""
    widths = [layout.shard(matrix)[1] for block in model.blocks for matrix in block.matrices]
    return (4 * model.hidden_size + 1.5 * max(widths, default=0)) * bytes_per_value(model.precision.dtype)


def state_bytes(placement: Placement, block: Recurrent) -> float:
    return block.state_values * _STATE_BYTES / placement.layout.attention_tp


def cached_layers(
    placement: Placement, model: Architecture, context: Numbers, drafted: Numbers = 0
) -> list[CachedLayers]:
    """What the engine keeps for one sequence, with room for `drafted` more positions."""
    budget = placement.budget
    tokens = context + budget.slots_per_draft * drafted
    layers = []
    for block, count in model.blocks.items():
        if isinstance(block, Recurrent):
            fixed, per_draft = budget.states(block)
            size = state_bytes(placement, block) * (fixed + per_draft * drafted)
            layers.append(CachedLayers("state", count, size))
        elif isinstance(block, Attention) and not block.borrows_cache:
            kind = "window" if block.window and not block.compression else "full"
            layers.append(CachedLayers(kind, count, _cache_bytes(placement, block, tokens)))
    return layers


def sequence_bytes(
    placement: Placement, model: Architecture, context: Numbers, drafted: Numbers = 0
) -> Numbers:
    """One sequence's cache on one GPU."""
    layers = cached_layers(placement, model, context, drafted)
    return sum((one.layers * one.bytes_each for one in layers), 0.0)


def _cache_bytes(placement: Placement, block: Attention, tokens: Numbers) -> Numbers:
    heads = placement.heads(block)
    far = block.source_tokens or tokens
    near: Numbers = 0.0
    if block.window is not None:
        near, far = np.minimum(tokens, block.window + placement.budget.window_margin), 0.0
    if block.compression:
        far = tokens / block.compression
    elif block.window is not None:
        near = np.maximum(near, placement.budget.window_share * tokens)
    index_bytes = block.indexer.head_dim if block.indexer else 0
    return (near + far) * heads.kv_heads * heads.entry_bytes + far * index_bytes
