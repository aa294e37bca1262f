# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The routed experts of an MoE layer in Triton, for plain, draft and verify steps alike.

A pair is one token with one of its experts. One launch groups the pairs by expert. In each product, a thread
block then takes some columns of one expert in use, with that expert's pairs as the rows of its tile. So the
weights are read once, or once more for each 64 further pairs, and an idle expert's are never read.

The routes stay on the device and the grids depend only on shapes, so a captured graph follows new routes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specplan.runner.kernels.experts import Experts, Stack
from specplan.runner.kernels.gpu.attention import product
from specplan.runner.kernels.gpu.tiling import expert_block

_SCANNED_PAIRS = 256


@triton.jit(do_not_specialize=["pairs", "slot_is_pair"])
def _group(routes, order, groups, pairs, slot_is_pair, scanned: tl.constexpr):
    """Fill `order` with the pairs sorted by expert, and `groups` [slots, 3] with (expert, first, count).

    A slot is an expert. Where pairs are fewer it is a pair, which stands for its expert if it is the first.
    """
    slot = tl.program_id(0)
    expert = tl.where(slot_is_pair != 0, tl.load(routes + slot).to(tl.int32), slot)
    first, earlier = 0, 0
    for start in range(0, pairs, scanned):
        pair = start + tl.arange(0, scanned)
        route = tl.load(routes + pair, mask=pair < pairs, other=2**30)
        first += tl.sum((route < expert).to(tl.int32), 0)
        earlier += tl.sum(((route == expert) & (pair < slot)).to(tl.int32), 0)
    count = 0
    for start in range(0, tl.where(slot_is_pair * earlier == 0, pairs, 0), scanned):
        pair = start + tl.arange(0, scanned)
        mine = (tl.load(routes + pair, mask=pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(mine, 0) - 1, pair, mask=mine != 0)
        count += tl.sum(mine, 0)
    tl.store(groups + 3 * slot, expert)
    tl.store(groups + 3 * slot + 1, first)
    tl.store(groups + 3 * slot + 2, count)


@triton.jit(do_not_specialize=["pairs_per_row"])
def _multiply(
    x, weights, biases, out, order, groups, pairs_per_row,
    inputs: tl.constexpr, outputs: tl.constexpr,
    rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    """Row p of `out` is pair p's expert applied to row p // pairs_per_row of `x`."""
    groups += 3 * tl.program_id(1)
    expert, first, count = tl.load(groups).to(tl.int64), tl.load(groups + 1), tl.load(groups + 2)
    column, step = tl.program_id(0) * columns + tl.arange(0, columns), tl.arange(0, depth)[None, :]
    inside = column < outputs
    weights += expert * outputs * inputs
    for done in tl.range(0, count, rows, num_stages=1):
        row = done + tl.arange(0, rows)
        real = row < count
        pair = tl.load(order + first + row, mask=real, other=0)
        sources = x + (pair // pairs_per_row).to(tl.int64)[:, None] * inputs + step
        matrix = weights + column[:, None] * inputs + step
        total = tl.zeros([rows, columns], tl.float32)
        for start in range(0, inputs, depth):
            within = step < inputs - start
            left = tl.load(sources + start, mask=real[:, None] & within, other=0.0)
            right = tl.load(matrix + start, mask=inside[:, None] & within, other=0.0)
            total = product(left, tl.trans(right), total)
        if biases is not None:
            total += tl.load(biases + expert * outputs + column, mask=inside, other=0.0).to(tl.float32)[
                None, :
            ]
        places = out + pair.to(tl.int64)[:, None] * outputs + column[None, :]
        tl.store(places, total, mask=real[:, None] & inside[None, :])


def run_experts(experts: Experts[Stack], x: Tensor, routes: Tensor, shares: Tensor) -> Tensor:
    """The same as the torch path's `run_experts`, with no wait for the device."""
    pairs, count, block = routes.numel(), len(experts.up.weights), expert_block(len(x))
    order = x.new_empty(pairs, dtype=torch.int32)
    groups = x.new_empty(min(pairs, count), 3, dtype=torch.int32)
    _group[(len(groups),)](routes.contiguous(), order, groups, pairs, int(pairs < count), _SCANNED_PAIRS)

    def multiply(stack: Stack, rows: Tensor, pairs_per_row: int) -> Tensor:
        _, outputs, inputs = stack.weights.shape
        if rows.shape != (pairs // pairs_per_row, inputs) or not stack.weights.is_contiguous():
            raise ValueError(f"states of {tuple(rows.shape)} do not match their routes or their experts")
        out = rows.new_empty(pairs, outputs)
        _multiply[(triton.cdiv(outputs, block.columns), len(groups))](
            rows.contiguous(), stack.weights, stack.biases, out, order, groups, pairs_per_row,
            inputs, outputs, block.rows, block.columns, block.depth_bytes // rows.itemsize,
            num_warps=4, num_stages=4, enable_fp_fusion=True,
        )  # fmt: skip
        return out

    activations = experts.activate(multiply(experts.up, x, routes.shape[1]))
    return experts.mix(multiply(experts.down, activations, 1), routes, shares)
