"""The time of one forward pass. Prefill, decode, verify and draft differ only in their arguments."""

import operator
from collections.abc import Iterator

import numpy as np

from specplan.core.dtypes import bytes_per_value
from specplan.cost.attention_kernel import PREFILL
from specplan.cost.device import Heads, Numbers, OpTime, Routing
from specplan.cost.memory import state_bytes
from specplan.cost.passes import Part, PassSize, PassTime
from specplan.cost.placement import Placement
from specplan.cost.roofline import ACTIVATION_BYTES
from specplan.cost.routing import active_experts, busiest_share
from specplan.models.architecture import Architecture, Attention, Block, Moe, Recurrent, Role

_LOGIT_BYTES = 4
_EXPANDED_HEAD_DIM = 128
"""Assumed: the width of a head once its latent is expanded, as in DeepSeek's models."""


_Ops = Iterator[tuple[Part, OpTime]]


def forward(placement: Placement, model: Architecture, load: PassSize) -> PassTime:
    """Seconds on each GPU for one pass of `model`, by part."""
    parts: dict[Part, list[Numbers]] = {}

    def add(ops: _Ops, count: int) -> None:
        for part, op in ops:
            times = op if count == 1 else (count * op.total_s, count * op.memory_s, count * op.compute_s)
            parts[part] = list(map(operator.add, parts[part], times) if part in parts else times)

    group = load.busiest_group(placement.layout.attention_dp)
    rows = _graph_rows(group.rows, placement.serving.graph_step)
    for block, count in model.blocks.items():
        add(_block(placement, model, block, group, rows), count)
        if isinstance(block, Moe):
            add(_experts(placement, model, block, load, rows), count)
    if np.count_nonzero(load.logits):
        add(_head(placement, model, group.batch * load.logits), 1)
    add(iter([(Part.SMALL_OPS, _waiting(placement.serving.overheads.layer_s))]), len(model.layers))
    time = PassTime({part: OpTime(*times) for part, times in parts.items()})
    if placement.offload:
        time = placement.offload(placement, model, load, time)
    return placement.correction.apply(load, time) if placement.correction else time


def _graph_rows(rows: Numbers, step: int) -> Numbers:
    """Captured graphs exist for small sizes and then for every multiple of `step`."""
    return rows if step == 1 else np.where(rows > step, np.ceil(rows / step) * step, rows)


def _waiting(time_s: Numbers) -> OpTime:
    """Time spent on launches or communication, which counts as neither memory nor compute time."""
    return OpTime(time_s, 0.0, 0.0)


def _block(placement: Placement, model: Architecture, block: Block, load: PassSize, rows: Numbers) -> _Ops:
    """All of a block but its routed experts, for one data-parallel group's `load`."""
    device = placement.device
    value_bytes = bytes_per_value(model.precision.dtype)
    kv_heads = block.kv_heads if isinstance(block, Attention) else 1
    produced = 0.0
    for matrix in block.matrices:
        inputs, outputs = placement.layout.shard(matrix, kv_heads)
        produced += outputs
        yield Part.LINEAR, device.linear(rows, inputs, outputs, model.precision.format_of(matrix.role))

    # Each product is followed by a norm, RoPE or an activation, which reads it and writes about as much.
    moved_bytes = 2 * (produced + model.hidden_size) * value_bytes * rows
    yield Part.SMALL_OPS, _waiting(device.small_ops(len(block.matrices), moved_bytes))

    if isinstance(block, Attention):
        yield from _attention(placement, block, load.batch, load.tokens, load.context, load.reads_prompts)
        if chunk := load.prefill:
            yield from _attention(placement, block, chunk.prompts, chunk.tokens, chunk.context, prompts=True)
    elif isinstance(block, Recurrent):
        # The state is read once, and written for every position that a rollback may return to.
        copies = load.batch * (1 + np.maximum(load.logits, 1))
        if placement.serving.commits_state:
            copies = copies + load.batch * 2 * np.greater(load.logits, 1)
        time_s = device.small_ops(2, copies * state_bytes(placement, block))
        serial_s = np.maximum(load.logits - 1, 0) * placement.serving.overheads.state_token_s
        yield Part.STATE, OpTime(time_s + serial_s, time_s, 0.0)

    gpus = placement.layout.attention_tp
    if gpus > 1 and not isinstance(block, Moe) and any(m.split == "inputs" for m in block.matrices):
        yield Part.COMMUNICATION, _waiting(device.all_reduce(rows * model.hidden_size * value_bytes, gpus))


def _attention(
    placement: Placement, block: Attention, batch: Numbers, tokens: Numbers, context: Numbers, prompts: bool
) -> _Ops:
    device, kernel, heads = placement.device, placement.kernel, placement.heads(block)
    if prompts:
        kernel = PREFILL
        if block.value_in_key and not block.indexer and not block.compression:
            heads = _expanded(heads)
    entries = block.source_tokens or context + (tokens + 1) / 2  # causal: half of the new tokens

    near: Numbers = 0.0
    far: Numbers = entries
    if block.window is not None:
        near = np.minimum(entries, block.window / 2 if block.chunked else block.window)
        far = 0.0
    if block.compression:
        far = entries / block.compression
    if index := block.indexer:
        if index.heads:  # a layer without any reuses an earlier layer's choice
            scorer = Heads(index.heads, 1, index.head_dim, 0, entry_bytes=index.head_dim)  # 8-bit keys alone
            yield Part.ATTENTION, device.attention(kernel, scorer, batch, tokens, np.maximum(far, 1))
        # Each token picks its own entries, so that tokens no longer share what they read.
        sparse = far > index.top_k
        batch, tokens = np.where(sparse, batch * tokens, batch), np.where(sparse, 1.0, tokens)
        far = np.minimum(far, index.top_k)
    yield Part.ATTENTION, device.attention(kernel, heads, batch, tokens, np.maximum(near + far, 1))


def _expanded(latent: Heads) -> Heads:
    """For a prompt, engines expand MLA's latent into ordinary heads, which need a third of the arithmetic."""
    value_dim = min(latent.value_dim, _EXPANDED_HEAD_DIM)
    key_dim = latent.key_dim - latent.value_dim + value_dim
    heads = latent.query_heads
    return Heads(heads, heads, key_dim, value_dim, (key_dim + value_dim) * ACTIVATION_BYTES)


def _experts(
    placement: Placement, model: Architecture, block: Moe, load: PassSize, group_rows: Numbers
) -> _Ops:
    """The routed experts, which serve the tokens of every data-parallel group."""
    device, rows = placement.device, load.rows * block.top_k
    novelty = placement.serving.routing_novelty
    active = active_experts(block.experts, block.top_k, load.batch, load.tokens, novelty, load.prompt_tokens)
    share = busiest_share(active, placement.layout.ep, block.experts) if placement.layout.ep > 1 else 1.0
    width = block.expert_width * placement.layout.ep / placement.layout.tp
    weight = model.precision.format_of(Role.EXPERT)
    routing = Routing(block.experts, block.top_k)
    time = device.experts(
        rows * share, active * share, block.expert_inputs, width, block.gated, weight, routing=routing
    )
    yield Part.EXPERTS, time
    if placement.layout.tp > 1:
        yield Part.COMMUNICATION, _waiting(_exchange_s(placement, model, block, group_rows))


def _exchange_s(placement: Placement, model: Architecture, block: Moe, group_rows: Numbers) -> Numbers:
    """Seconds to bring each token to its experts, and their sum back."""
    device, gpus, groups = placement.device, placement.layout.tp, placement.layout.attention_dp
    group_bytes = group_rows * model.hidden_size * bytes_per_value(model.precision.dtype)
    if groups == 1:
        return device.all_reduce(group_bytes, gpus)
    if placement.layout.ep < gpus:
        # An all-gather and a reduce-scatter, each of which moves half of what an all-reduce would.
        return 2 * device.all_reduce(groups * group_bytes / 2, gpus)
    sent_bytes = group_bytes / placement.layout.attention_tp * min(block.top_k, gpus)
    quantised = model.precision.format_of(Role.EXPERT).bits <= 8  # its inputs are then sent in 8 bits
    dispatch_s = device.all_to_all(sent_bytes / 2 if quantised else sent_bytes, gpus)
    return dispatch_s + device.all_to_all(sent_bytes, gpus)


def _head(placement: Placement, model: Architecture, rows: Numbers) -> _Ops:
    device, tp = placement.device, placement.layout.attention_tp
    weight = model.precision.format_of(Role.HEAD)
    yield Part.HEAD, device.linear(rows, model.hidden_size, model.vocab_size / tp, weight)
    # The embedding, the last norm, and choosing a token: logits are written in 32 bits and read again.
    yield Part.SMALL_OPS, _waiting(device.small_ops(3, 2 * rows * model.vocab_size * _LOGIT_BYTES))
    if tp > 1:
        # Gathering the logits moves half of what an all-reduce of them would.
        message_bytes = rows * model.vocab_size * bytes_per_value(model.precision.dtype) / 2
        yield Part.COMMUNICATION, _waiting(device.all_reduce(message_bytes, tp))
