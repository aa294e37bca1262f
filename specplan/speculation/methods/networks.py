"""Pieces that drafters are built from, and their usual shapes for a given target."""

from dataclasses import replace

import numpy as np

from specplan.cost.device import Numbers
from specplan.models.architecture import (
    Architecture,
    Attention,
    Layer,
    Matrix,
    Mlp,
    Moe,
    Precision,
    Role,
)
from specplan.speculation.drafter import Draft, Pass

_HEAD_DIM = 128
_KV_HEADS = 8


def serial_passes(network: Architecture, draft: Draft, first_tokens: Numbers) -> list[Pass]:
    """One pass for each position. The first also takes in the tokens that the network has not yet seen."""
    return [
        Pass(network, first_tokens, logits=1.0),
        Pass(network, draft.width, logits=draft.width, count=np.maximum(draft.depth - 1, 0)),
    ]


def masked_pass(network: Architecture, draft: Draft, first_tokens: Numbers) -> Pass:
    """One pass for all positions: a mask token stands in for each draft token after the first."""
    return Pass(network, first_tokens + np.maximum(draft.depth - 1, 0), logits=draft.depth)


def with_target_head(network: Architecture, target: Architecture) -> Architecture:
    """`network` with the target's output head, in the format in which the target stores it."""
    own = tuple(pair for pair in network.precision.quantized if pair[0] is not Role.HEAD)
    shared = tuple(pair for pair in target.precision.quantized if pair[0] is Role.HEAD)
    precision = replace(network.precision, quantized=own + shared)
    return replace(network, vocab_size=target.vocab_size, precision=precision)


def stack(like: Architecture, layers: tuple[Layer, ...], vocab_size: int | None = None) -> Architecture:
    """Other layers at the width of `like`, unquantised, as drafters are published."""
    return Architecture(
        name=like.name,
        model_type=None,
        hidden_size=like.hidden_size,
        vocab_size=vocab_size or like.vocab_size,
        layers=layers,
        precision=Precision(like.precision.dtype),
    )


def projection(like: Architecture, inputs: int, outputs: int, count: int = 1) -> Architecture:
    """Plain matrices, whole on every GPU. Only a GGUF file quantises them."""
    network = stack(like, ((Mlp((Matrix(Role.MLP, inputs, outputs, "none"),) * count),),))
    return replace(network, precision=like.precision) if like.precision.is_gguf else network


def dense_layer(hidden: int, query_heads: int, kv_heads: int, head_dim: int, intermediate: int) -> Layer:
    """A Llama layer."""
    queries, keys_values = query_heads * head_dim, 2 * kv_heads * head_dim
    projections = (
        Matrix(Role.ATTENTION, hidden, queries + keys_values, "outputs", kv_outputs=keys_values),
        Matrix(Role.ATTENTION, queries, hidden, "inputs"),
    )
    return Attention(projections, query_heads, kv_heads, head_dim, head_dim), dense_mlp(hidden, intermediate)


def dense_mlp(hidden: int, intermediate: int) -> Mlp:
    up = Matrix(Role.MLP, hidden, 2 * intermediate, "outputs")
    return Mlp((up, Matrix(Role.MLP, intermediate, hidden, "inputs")))


def usual_layer(target: Architecture) -> Layer:
    """A dense layer with full attention, as wide as the target's: what published heads are made of."""
    hidden = target.hidden_size
    widths = [
        m.inputs for b in target.blocks if isinstance(b, Mlp) for m in b.matrices if m.split == "inputs"
    ]
    routed = any(isinstance(block, Moe) for block in target.blocks)
    intermediate = max(widths) if widths and not routed else 4 * hidden
    main = target.main_attention
    if main is None or main.value_in_key:
        heads = _KV_HEADS * max(hidden // (_HEAD_DIM * _KV_HEADS), 1)
        return dense_layer(hidden, heads, _KV_HEADS, _HEAD_DIM, intermediate)
    return dense_layer(hidden, main.query_heads, main.kv_heads, main.key_dim, intermediate)


def with_wide_input(layer: Layer, hidden: int) -> Layer:
    """`layer` with an attention input of two hidden states, side by side."""

    def widen(matrix: Matrix) -> Matrix:
        reads_input = matrix.inputs == hidden and matrix.split != "inputs"
        return replace(matrix, inputs=2 * hidden) if reads_input else matrix

    return tuple(
        replace(block, matrices=tuple(map(widen, block.matrices))) if isinstance(block, Attention) else block
        for block in layer
    )


def small_sibling(target: Architecture, share: float) -> Architecture:
    """A dense model whose layers hold about `share` of the target's active weights."""
    depth = max(len(target.layers) // 2, 1)
    layer_weights = share * target.active_parameters / depth
    heads = max(round((layer_weights / 12) ** 0.5 / _HEAD_DIM), 1)  # a layer holds about 12 h² weights
    kv_heads = min(heads, _KV_HEADS)
    heads -= heads % kv_heads
    hidden = heads * _HEAD_DIM
    layers = (dense_layer(hidden, heads, kv_heads, _HEAD_DIM, 3 * hidden),) * depth
    return replace(stack(target, layers), hidden_size=hidden, tied_embeddings=True)
