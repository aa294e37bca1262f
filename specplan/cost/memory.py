"""What one GPU holds: weights, the engine's workspace, and each sequence's cache."""

import numpy as np

from specplan.core.dtypes import bytes_per_value
from specplan.cost.deployment import Deployment
from specplan.cost.device import Numbers
from specplan.models.architecture import Architecture, Attention, Block, Moe, Recurrent, Role

_STATE_BYTES = 4  # recurrent states accumulate, so engines keep them in 32 bits
_SAMPLER_BYTES = 16  # for each logit: the value, its probability, and a sorted copy with indices


def layer_bytes(deployment: Deployment, model: Architecture) -> float:
    """The weights of the layers, an encoder's included."""
    encoder = sum(_block_bytes(deployment, model, b) for layer in model.encoder_layers for b in layer)
    return encoder + sum(count * _block_bytes(deployment, model, b) for b, count in model.blocks.items())


def vocabulary_bytes(deployment: Deployment, model: Architecture, role: Role) -> float:
    """The embedding table or the output head."""
    weights = model.vocab_size * model.hidden_size / deployment.tp
    return weights * model.precision.format_of(role).bytes_per_weight


def weight_bytes(deployment: Deployment, model: Architecture) -> float:
    roles = (Role.HEAD,) if model.tied_embeddings else (Role.HEAD, Role.EMBEDDING)
    other = model.other_parameters * bytes_per_value(model.precision.dtype)
    return layer_bytes(deployment, model) + other + sum(vocabulary_bytes(deployment, model, r) for r in roles)


def _block_bytes(deployment: Deployment, model: Architecture, block: Block) -> float:
    precision = model.precision
    kv_heads = block.kv_heads if isinstance(block, Attention) else 1
    total = block.other_parameters * bytes_per_value(precision.dtype)
    for matrix in block.matrices:
        inputs, outputs = deployment.shard(matrix, kv_heads)
        total += inputs * outputs * precision.format_of(matrix.role).bytes_per_weight
    if isinstance(block, Moe):
        weights = block.experts * block.expert_parameters / deployment.tp
        total += weights * precision.format_of(Role.EXPERT).bytes_per_weight
    return total


def workspace_bytes(deployment: Deployment, model: Architecture) -> float:
    """The runtime itself, the activations of the widest layer in a prefill chunk, and the sampler's."""
    serving = deployment.serving
    widths = [deployment.shard(matrix)[1] for block in model.blocks for matrix in block.matrices]
    activations = (4 * model.hidden_size + 1.5 * max(widths, default=0)) * serving.prefill_tokens
    sampler = serving.sampler_rows * model.vocab_size * _SAMPLER_BYTES
    return serving.runtime_bytes + activations * bytes_per_value(model.precision.dtype) + sampler


def state_bytes(deployment: Deployment, block: Recurrent) -> float:
    return block.state_values * _STATE_BYTES / deployment.tp


def sequence_bytes(
    deployment: Deployment, model: Architecture, context: Numbers, drafted: Numbers = 0
) -> Numbers:
    """One sequence's cache. Each `drafted` position needs an entry, and a recurrent state of its own."""
    total: Numbers = 0.0
    for block, count in model.blocks.items():
        if isinstance(block, Recurrent):
            total = total + count * state_bytes(deployment, block) * (1 + drafted)
        elif isinstance(block, Attention) and not block.borrows_cache:
            total = total + count * _cache_bytes(deployment, block, context + drafted)
    return total


def _cache_bytes(deployment: Deployment, block: Attention, tokens: Numbers) -> Numbers:
    heads = deployment.heads(block)
    far = block.source_tokens or tokens
    near: Numbers = 0.0
    if block.window is not None:
        near, far = np.minimum(tokens, block.window), 0.0
    if block.compression:
        far = tokens / block.compression
    index_bytes = block.indexer.head_dim if block.indexer else 0
    return (near + far) * heads.kv_heads * heads.entry_bytes + far * index_bytes
