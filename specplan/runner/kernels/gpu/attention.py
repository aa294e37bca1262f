# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention in Triton, for plain, draft and verify steps alike.

A thread block takes one KV head of one sequence. The G query heads that share it, times the tokens of the
pass, are packed as the rows of one tile, so they share one read of the cache. Rows beyond the tile go to
another block, which reads the cache again: this is the step in time that specplan predicts.

When there are too few blocks to fill the GPU, each head's keys are split among several, and a second kernel
merges their results (flash-decoding, Dao et al. 2023). Lengths are read on the device, so a captured graph
reads only the keys that each sequence has when it is replayed.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specplan.runner.kernels.attention import LayerCache, Scoring
from specplan.runner.kernels.gpu import tiling
from specplan.runner.kernels.gpu.tiling import padded
from specplan.runner.layout import MASK_WORD_BITS, PassLayout

_NO_WINDOW = 2**30
_MERGE_COLUMNS = 64
_MOST_REGISTERS = 255  # the hardware's limit; without it, ptxas may choose a lower one and spill
_WORD = tl.constexpr(MASK_WORD_BITS)
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, for which the GPU has an instruction
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def product(left, right, total):
    if _INTERPRETED:  # the interpreter multiplies bfloat16 wrongly, and gives no error
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _load_rows(starts, present, size: tl.constexpr, columns: tl.constexpr):
    """A row of `size` values from each of `starts`, with zeros in the padding and in absent rows."""
    column = tl.arange(0, columns)[None, :]
    mask = present[:, None]
    if size < columns:
        mask = mask & (column < size)
    return tl.load(starts[:, None] + column, mask=mask, other=0.0)


@triton.jit
def _scores(query, keys, scale, softcap):
    scores = product(query, tl.trans(keys), None)
    if softcap is None:
        scores *= scale * _LOG2_E
    else:
        tanh = 1 - 2 / (tl.exp2(scores * (2 * _LOG2_E * scale / softcap)) + 1)
        scores = tanh * (softcap * _LOG2_E)
    return scores


@triton.jit
def _fold(scores, values, largest, total, mixed):
    """Add some keys to each row's running softmax. A hidden key has a score of minus infinity."""
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    weights = tl.exp2(scores - new_largest[:, None])
    fade = tl.exp2(largest - new_largest)
    mixed = product(weights.to(values.dtype), values, mixed * fade[:, None])
    return new_largest, total * fade + tl.sum(weights, 1), mixed


# Triton would compile the kernel again whenever one of these became 1 or a multiple of 16.
_VARYING = ["starts", "offsets", "kv_heads", "group", "capacity", "width", "block", "window", "splits"]


@triton.jit(do_not_specialize=_VARYING)
def _attention(
    queries, keys, values, out, log_totals, starts, sees, offsets, sinks,
    sequence_stride, token_stride, head_stride,
    kv_heads, group, capacity, width, block, window, splits, scale, softcap,
    key_dim: tl.constexpr, key_columns: tl.constexpr, value_dim: tl.constexpr, value_columns: tl.constexpr,
    tile_rows: tl.constexpr, turn_keys: tl.constexpr,
):  # fmt: skip
    """`out` is [sequences, width, heads, splits, value_dim]. `log_totals` is None if nothing is split."""
    tiles, program = tl.cdiv(width * group, tile_rows), tl.program_id(0)
    split = program // tiles % splits
    cache_head = (program // tiles // splits).to(tl.int64)
    sequence, kv_head = cache_head // kv_heads, (cache_head % kv_heads).to(tl.int32)
    keys += cache_head * capacity * key_dim
    values += cache_head * capacity * value_dim

    row = program % tiles * tile_rows + tl.arange(0, tile_rows)
    real, token, head = row < width * group, row // group, kv_head * group + row % group
    queries += sequence * sequence_stride
    query = _load_rows(queries + token * token_stride + head * head_stride, real, key_dim, key_columns)

    largest = tl.full([tile_rows], -1e30, tl.float32)  # finite, so that a row that sees nothing gives no NaN
    total = tl.zeros([tile_rows], tl.float32)
    mixed = tl.zeros([tile_rows, value_columns], tl.float32)

    # Every row sees the settled keys from `shared` to `start`. The splits divide these among themselves.
    start = tl.minimum(tl.load(starts + sequence).to(tl.int32), capacity - block)
    shared = tl.minimum(tl.maximum(start + block - window, 0), start)
    share = tl.cdiv(tl.cdiv(start - shared, turn_keys), splits) * turn_keys
    first = shared + split * share
    stop = tl.minimum(first + share, start)
    for turn in range(first, stop, turn_keys):
        slot = turn + tl.arange(0, turn_keys)
        present = slot < stop
        key = _load_rows(keys + slot * key_dim, present, key_dim, key_columns)
        value = _load_rows(values + slot * value_dim, present, value_dim, value_columns)
        scores = _scores(query, key, scale, softcap) + tl.where(present, 0.0, float("-inf"))[None, :]
        largest, total, mixed = _fold(scores, value, largest, total, mixed)

    # This adds zero, but the compiler cannot tell. It therefore computes these indices again, in place of
    # holding them in registers through the loop above, which makes the largest blocks spill.
    row += tl.minimum(tl.load(starts + sequence, volatile=True), 0).to(tl.int32)
    real, token, head = row < width * group, row // group, kv_head * group + row % group

    # The last split also takes the keys that only some rows see, a word of the bit mask at a time. Negative
    # words are the far edge of the window, and the others are the block of unsettled tokens.
    is_last = split == splits - 1
    oldest = tl.minimum(tl.maximum(start + 1 - window, 0), shared)
    words = tl.cdiv(block, _WORD)
    first_word = tl.where(is_last, -tl.cdiv(shared - oldest, _WORD), words)
    own_offset = tl.load(offsets + block - width + token, mask=real, other=0).to(tl.int32)
    bit = tl.arange(0, _WORD)
    for word in tl.range(first_word, words, num_stages=1):
        slot = tl.where(word < 0, shared, start) + word * _WORD + bit
        present = (slot >= oldest) & (slot < start + block)
        key = _load_rows(keys + slot * key_dim, present, key_dim, key_columns)
        value = _load_rows(values + slot * value_dim, present, value_dim, value_columns)
        offset = tl.load(offsets + slot - start, mask=present & (slot >= start), other=0).to(tl.int32)
        offset = tl.where(slot >= start, offset, slot - start)
        seen = tl.load(sees + token * words + word, mask=real & (word >= 0), other=-1)
        visible = ((seen[:, None] >> bit[None, :]) & 1) != 0
        visible &= present[None, :] & (own_offset[:, None] - offset[None, :] < window)
        scores = tl.where(visible, _scores(query, key, scale, softcap), float("-inf"))
        largest, total, mixed = _fold(scores, value, largest, total, mixed)

    kept = 1.0
    if sinks is not None:  # a sink is one more key, whose value is zero
        sink = tl.where(is_last, tl.load(sinks + head).to(tl.float32) * _LOG2_E, float("-inf"))
        new_largest = tl.maximum(largest, sink)
        kept = tl.exp2(largest - new_largest)
        largest, total = new_largest, total * kept + tl.exp2(sink - new_largest)
    total = tl.where(total == 0, 1.0, total)  # a split with no keys, whose `largest` gives it no weight
    mixed *= (kept / total)[:, None]

    before = sequence * width * kv_heads * group * splits + split
    place = (token * kv_heads * group + head) * splits
    column = tl.arange(0, value_columns)[None, :]
    out += before * value_dim
    tl.store(out + place[:, None] * value_dim + column, mixed, mask=real[:, None] & (column < value_dim))
    if log_totals is not None:
        tl.store(log_totals + before + place, largest + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    parts, log_totals, out, count, splits,
    dim: tl.constexpr, rows: tl.constexpr, most_splits: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    """Average `parts` [count, splits, dim], each weighted by its share of the softmax's total."""
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None, None]
    split = tl.arange(0, most_splits)[None, :, None]
    column = tl.program_id(1) * columns + tl.arange(0, columns)[None, None, :]
    place, present = row * splits + split, (row < count) & (split < splits)
    logs = tl.load(log_totals + place, mask=present, other=-1e30)
    part = tl.load(parts + place * dim + column, mask=present & (column < dim), other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    mixed = tl.sum(part * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + row * dim + column, mixed, mask=(row < count) & (column < dim))


def attend(query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring, tile_rows: int) -> Tensor:
    """The same as the torch path's `attend`, with at most `tile_rows` rows to each read of the cache."""
    sequences, width, heads, key_dim = query.shape
    keys, values = cache.of_pass(layout)
    _, kv_heads, capacity, value_dim = values.shape
    if (sequences, width, key_dim) != (layout.count, layout.width, keys.shape[3]) or heads % kv_heads:
        raise ValueError(f"queries of {tuple(query.shape)} do not match this pass")
    if query.stride(3) != 1:
        query = query.contiguous()
    division = tiling.divide(query, cache, layout, scoring, tile_rows)
    shape, splits = division.shape, division.splits

    out = query.new_empty(sequences, width, heads, value_dim)
    parts, log_totals, count = out, None, sequences * width * heads
    if splits:
        parts = query.new_empty(count, splits, value_dim, dtype=torch.float32)
        log_totals = query.new_empty(count, splits, dtype=torch.float32)
    _attention[(sequences * kv_heads * (splits or 1) * division.tiles,)](
        query, keys, values, parts, log_totals,
        layout.start.contiguous(), layout.sees_bits, layout.offsets.contiguous(), scoring.sinks,
        *query.stride()[:3],
        kv_heads, heads // kv_heads, capacity, width, layout.block, scoring.window or _NO_WINDOW, splits or 1,
        float(scoring.scale), None if scoring.softcap is None else float(scoring.softcap),
        key_dim, padded(key_dim), value_dim, padded(value_dim), shape.rows, shape.keys,
        num_warps=shape.warps, num_stages=shape.stages, maxnreg=_MOST_REGISTERS, enable_fp_fusion=True,
    )  # fmt: skip
    if splits:
        most_splits = 8 if splits <= 8 else tiling.MOST_SPLITS
        rows = tiling.MOST_SPLITS // most_splits
        _merge[(triton.cdiv(count, rows), triton.cdiv(value_dim, _MERGE_COLUMNS))](
            parts, log_totals, out, count, splits, value_dim, rows, most_splits, _MERGE_COLUMNS,
            enable_fp_fusion=True,
        )  # fmt: skip
    return out
