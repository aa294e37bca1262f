"""Call the C kernels on tensors. The C code checks nothing, so every size that it needs is checked here."""

import ctypes
import mmap
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from specplan.runner.kernels.attention import LayerCache, Scoring
from specplan.runner.kernels.native.library import CCache, CHeads, CLayout, CMatrix
from specplan.runner.layout import PassLayout

_ARENA_BYTES = 64 * 2**20
_LINE_BYTES = 64
LINE = _LINE_BYTES // 4
"""The number of floats in a CPU cache line, as in linear.h."""
TILE_ROWS = 128
"""The queries that share one read of a KV head's keys, as in attention.h."""


class _Arena:
    """Allocates weights side by side in huge pages, where the system has them, to avoid TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size_bytes: int) -> Tensor:
        if size_bytes > len(self._free):
            memory = mmap.mmap(-1, max(size_bytes, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[:size_bytes], self._free[size_bytes + -size_bytes % _LINE_BYTES :]
        return taken


_arena = _Arena()


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"the C kernels need a contiguous {dtype} tensor on the CPU")
    return tensor.data_ptr()


class PackedLinear:
    """A linear layer whose weight, [outputs, inputs], is repacked into the panels of linear.h."""

    @torch.inference_mode()
    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None) -> None:
        self.library = library
        self.outputs, self.inputs = weight.shape
        width = library.panel_width()
        if self.outputs % width:
            weight = F.pad(weight, (0, 0, 0, -self.outputs % width))
        halves = weight.reshape(-1, 2, width // 2, self.inputs)
        panels = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
        self._panels = _arena.take(weight.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
        self._bias = None if bias is None else bias.float().expand(self.outputs).contiguous()
        self.struct = CMatrix(
            self._panels.data_ptr(),
            None if self._bias is None else address(self._bias),
            self.inputs,
            self.outputs,
        )

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a layer with {self.inputs} inputs was given {x.shape[-1]}")
        x = x.contiguous()
        rows = x.numel() // self.inputs
        y, scratch = x.new_empty((*x.shape[:-1], self.outputs)), x.new_empty(rows * (self.inputs + LINE))
        self.library.linear(
            self.struct, address(x), rows, y.data_ptr(), scratch.data_ptr(), torch.get_num_threads()
        )
        return y


class RoutedLinear:
    """One linear layer for each expert, all run in one call."""

    def __init__(self, library: ctypes.CDLL, weights: Tensor, biases: Tensor | None) -> None:
        self._library, (count, self._outputs, self._inputs) = library, weights.shape
        self._layers = list(
            map(partial(PackedLinear, library), weights, [None] * count if biases is None else biases)
        )
        self._structs = (CMatrix * count)(*(layer.struct for layer in self._layers))

    def __call__(self, x: Tensor, routes: Tensor) -> Tensor:
        """`x` has a row for each token or for each entry of `routes`, and the result one for each entry."""
        x, routes, pairs = x.contiguous(), routes.long().contiguous(), routes.numel()
        if x.shape not in ((len(routes), self._inputs), (pairs, self._inputs)):
            raise ValueError(f"routes of {tuple(routes.shape)} do not match inputs of {tuple(x.shape)}")
        y, places = x.new_empty(pairs, self._outputs), torch.empty_like(routes)
        scratch = x.new_empty(pairs * (self._inputs + LINE + self._outputs))
        if not self._library.routed_linear(
            *(self._structs, len(self._structs), address(routes, torch.long), pairs),
            *(address(x), pairs // len(x), y.data_ptr(), places.data_ptr(), scratch.data_ptr()),
            torch.get_num_threads(),
        ):
            raise ValueError("a token is routed to an expert that the layer lacks")
        return y


_layouts: WeakKeyDictionary[PassLayout, tuple[CLayout, list[Tensor]]] = WeakKeyDictionary()


def describe(layout: PassLayout, cache: LayerCache, heads: CHeads) -> tuple[CLayout, CCache]:
    """The C structs of a pass and of its cache. The layout's is built once, and shared by all layers."""
    if layout not in _layouts:
        _layouts[layout] = _layout_struct(layout)
    struct, shape = _layouts[layout][0], cache.keys.shape
    if (
        cache.values.shape != shape
        or (shape[1], shape[3]) != (heads.kv_heads, heads.dim)
        or struct.first_row + layout.count > shape[0]
        or layout.span > shape[2]
    ):
        raise ValueError(f"a cache of {tuple(shape)} does not hold this pass")
    return struct, CCache(address(cache.keys), address(cache.values), shape[2])


def _layout_struct(layout: PassLayout) -> tuple[CLayout, list[Tensor]]:
    """The layout as a C struct, with the tensors that must stay alive while it points into them."""
    starts = layout.start.tolist()
    if min(starts) < 0 or max(starts) + layout.block > layout.span:
        raise ValueError("a pass reaches beyond its span")
    start, sees, offsets = tensors = [x.contiguous() for x in (layout.start, layout.sees, layout.offsets)]
    packing = layout.packing
    struct = CLayout(
        start=address(start, torch.long),
        sees=address(sees, torch.bool),
        offsets=address(offsets, torch.long),
        real=address(packing.real, torch.long) if packing else None,
        source=address(packing.source, torch.long) if packing else None,
        first_row=layout.rows.start or 0,
        rows=layout.count,
        width=layout.width,
        block=layout.block,
        tokens=len(packing.real) if packing else layout.count * layout.width,
    )
    return struct, tensors


def attend(
    library: ctypes.CDLL, query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring
) -> Tensor:
    """The same as `attention.attend`, for keys and values of one size, with no soft cap and no sinks."""
    rows, width, head_count, dim = query.shape
    heads = CHeads(head_count, cache.keys.shape[1], dim, scoring.window or 0, scoring.scale)
    if (rows, width) != (layout.count, layout.width) or head_count % heads.kv_heads:
        raise ValueError(f"queries of {tuple(query.shape)} do not match this pass")
    packed = layout.pack(query).contiguous()
    mixed = torch.empty_like(packed)
    library.attention(
        heads, *describe(layout, cache, heads), address(packed), address(mixed), torch.get_num_threads()
    )
    return layout.unpack(mixed)
