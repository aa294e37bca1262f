"""What specplan understood of a model's config."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.core.records import Record, Result
from specplan.core.settings import Scenario
from specplan.models.architecture import (
    Architecture,
    Attention,
    Block,
    Moe,
    Recurrent,
    Role,
    block_parameters,
)
from specplan.models.reader import read_model


class BlockSummary(Record):
    """One kind of block, and how many the model has."""

    kind: Literal["attention", "cross-attention", "recurrent", "mlp", "moe"]
    count: int
    parameters: int
    """In each."""
    description: str
    group_size: int | None = None


class WeightSummary(Record):
    part: Role
    format: str
    bits: float
    """Bits per weight, including scales."""


class DrafterSummary(Record):
    method: Method
    max_draft_length: int | None
    draft_vocab_size: int | None


class Inspection(Result):
    """Sizes are those of the text decoder, and heads those of its commonest full-attention layer."""

    name: str
    model_type: str | None
    kind: Literal["decoder", "encoder-decoder", "drafter"]
    layers: int
    hidden_size: int | None
    vocab_size: int | None
    query_heads: int | None
    kv_heads: int | None
    group_size: int | None
    parameters: int | None
    """Only for decoder-only models. Others have parts that a config does not describe."""
    active_parameters: int | None
    """Mixtures of experts only."""
    kv_bytes_per_token: int | None
    """At 16 bits, ignoring windows. None for a compressed cache, which has no fixed size per token."""
    max_positions: int | None
    mtp_layers: int
    encoder_layers: int
    blocks: list[BlockSummary]
    dtype: Dtype
    kv_dtype: Dtype
    quantized: list[WeightSummary]
    drafter: DrafterSummary | None
    bundled_drafter: DrafterSummary | None = None
    """A drafter other than MTP whose weights are in this model's own checkpoint."""
    defaults: list[str]
    warnings: list[str]

    main_table = ("blocks",)


def inspect_model(model: str | os.PathLike[str] | Mapping[str, Any] | Any) -> Inspection:
    """Say what a config file, a GGUF file, a folder, a hub id, a dict or a transformers config describes.

    Example:
        print(specplan.inspect_model("examples/llama-3.1-70b.json").group_size)
    """
    return summarize(read_model(Scenario.parse({"model": model}).model))


def summarize(model: Architecture) -> Inspection:
    attention, precision, drafter = model.main_attention, model.precision, model.drafter
    own = model.bundled_drafter.drafter if model.bundled_drafter else None
    counted = model.kind == "decoder"
    return Inspection(
        name=model.name,
        model_type=model.model_type,
        kind=model.kind,
        layers=len(model.layers),
        hidden_size=model.hidden_size or None,
        vocab_size=model.vocab_size or None,
        query_heads=attention.query_heads if attention else None,
        kv_heads=attention.kv_heads if attention else None,
        group_size=attention.group_size if attention else None,
        parameters=model.parameters if counted else None,
        active_parameters=model.active_parameters if counted and model.main_experts else None,
        kv_bytes_per_token=_kv_bytes_per_token(model),
        max_positions=model.max_positions,
        mtp_layers=model.mtp_layers,
        encoder_layers=len(model.encoder_layers),
        blocks=sorted(
            (_block_summary(block, count) for block, count in model.blocks.items()),
            key=lambda summary: (summary.kind in ("mlp", "moe"), -summary.count),
        ),
        dtype=precision.dtype,
        kv_dtype=precision.kv_dtype or precision.dtype,
        quantized=[
            WeightSummary(part=role, format=form.name, bits=form.bits) for role, form in precision.quantized
        ],
        drafter=DrafterSummary.model_validate(drafter, from_attributes=True) if drafter else None,
        bundled_drafter=DrafterSummary.model_validate(own, from_attributes=True) if own else None,
        defaults=list(model.defaults),
        warnings=list(model.warnings),
    )


def _kv_bytes_per_token(model: Architecture) -> int | None:
    cached = [
        (block, count)
        for block, count in model.blocks.items()
        if isinstance(block, Attention) and block.source_tokens is None and not block.borrows_cache
    ]
    if any(block.compression for block, _ in cached):
        return None
    return sum(2 * count * block.kv_heads * block.entry_values for block, count in cached)


def _block_summary(block: Block, count: int) -> BlockSummary:
    facts: dict[str, object] = {"count": count, "parameters": block_parameters(block)}
    if isinstance(block, Attention):
        kind = "cross-attention" if block.source_tokens else "attention"
        description = f"{_heads(block)}, {_reach(block)}"
        facts["group_size"] = block.group_size
    elif isinstance(block, Recurrent):
        kind, description = "recurrent", f"{block.name}, {block.state_values:,} values of state"
    elif isinstance(block, Moe):
        kind, description = "moe", f"{block.top_k} of {block.experts} experts of width {block.expert_width:,}"
        if shared := [matrix for matrix in block.matrices if matrix.role is Role.SHARED_EXPERT]:
            description += f", and a shared width of {shared[-1].inputs:,}"
    else:
        first, last = block.matrices[0], block.matrices[-1]
        gated = ", gated" if first.outputs == 2 * last.inputs else ""
        kind, description = "mlp", "projections" if first.split == "none" else f"width {last.inputs:,}{gated}"
    return BlockSummary.model_validate({"kind": kind, "description": description, **facts})


def _heads(block: Attention) -> str:
    if block.value_in_key:
        name = "MLA" if block.key_dim > block.value_dim else "MQA"
        return f"{name}, {block.query_heads} query heads on one shared vector of {block.key_dim}"
    name = "MHA" if block.group_size == 1 else "MQA" if block.kv_heads == 1 else "GQA"
    return f"{name}, {block.query_heads} query and {block.kv_heads} KV heads of {block.key_dim}"


def _reach(block: Attention) -> str:
    span = "token" if block.compression == 1 else f"{block.compression} tokens"
    parts = [
        f"{block.source_tokens:,} encoder positions" if block.source_tokens else "",
        f"{'chunks' if block.chunked else 'window'} of {block.window:,}" if block.window else "",
        f"one entry for each {span}" if block.compression else "",
        f"reads the best {block.indexer.top_k:,}" if block.indexer else "",
        "as chosen by an earlier layer" if block.indexer and not block.indexer.heads else "",
    ]
    reach = ", ".join(filter(None, parts)) or "full context"
    return f"{reach}, on another layer's cache" if block.borrows_cache else reach
