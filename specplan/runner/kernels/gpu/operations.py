"""The Triton kernels behind their guards. Importing this module imports Triton."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specplan.runner.kernels import attention, experts, layer_ops
from specplan.runner.kernels.attention import CacheShape, LayerCache, Scoring
from specplan.runner.kernels.experts import Experts, Stack
from specplan.runner.kernels.gpu import attention as triton_attention
from specplan.runner.kernels.gpu import experts as triton_experts
from specplan.runner.kernels.gpu import layer_ops as triton_ops
from specplan.runner.kernels.gpu import tiling
from specplan.runner.kernels.gpu.guard import Guarded
from specplan.runner.kernels.gpu.trials import Trial, Trials
from specplan.runner.kernels.layer_ops import Norm, Rotation
from specplan.runner.layout import PassLayout

# The trial at load is a verify pass of four tokens in a layer of Llama-3.1-8B.
_KV_HEADS, _GROUP, _HEAD_DIM, _HIDDEN, _MLP, _WIDTH = 8, 4, 128, 4096, 14336, 4
_CONTEXTS = (4000, 3333)
_EXPERTS = (6, 2048, 768)  # a few of Qwen3-30B-A3B's


class TritonOperations:
    """Each method is the torch path's function of the same name, run in Triton where that is safe."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tile_rows: int) -> None:
        self.tile_rows, self._trials = tile_rows, Trials(device, dtype)
        attend = partial(triton_attention.attend, tile_rows=tile_rows)
        self.attention = Guarded("attention", attend, attention.attend, device)
        self._norm = Guarded("RMS norm", triton_ops.add_and_norm, layer_ops.add_and_norm, device)
        self._rotation = Guarded("RoPE", triton_ops.rotate_and_store, layer_ops.rotate_and_store, device)
        self._gate = Guarded("SwiGLU", triton_ops.gate, layer_ops.gate, device)
        self.experts = Guarded(
            "experts", triton_experts.run_experts, experts.run_experts, device, torchs_is_graphed=False
        )
        self.all: list[Guarded[Any]] = [self.attention, self._norm, self._rotation, self._gate, self.experts]

    def admit(self) -> None:
        """Check and time every kernel beside the torch path."""
        trials, shape = self._trials, CacheShape(_KV_HEADS, _HEAD_DIM, _HEAD_DIM)
        self.attention.admit(lambda: trials.attention(shape, _GROUP, _WIDTH, _CONTEXTS, Scoring(1.0)))
        self._norm.admit(lambda: trials.norm(_HIDDEN, adds=True))
        self._rotation.admit(lambda: trials.rotation(_KV_HEADS, _GROUP, _HEAD_DIM, normed=False))
        self._gate.admit(lambda: trials.gate(_MLP))
        self.experts.admit(lambda: trials.experts(trials.random_experts(*_EXPERTS), _WIDTH))

    def attend(self, query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring) -> Tensor:
        _, width, heads, key_dim = query.shape
        _, kv_heads, _, value_dim = cache.values.shape
        division = tiling.divide(query, cache, layout, scoring, self.tile_rows)

        def trials() -> Iterator[Trial]:
            # Two KV heads are few enough to be split on any GPU, unless the context is short.
            shape, longest = CacheShape(2, key_dim, value_dim), 1400 if division.splits else 120
            for window in (None, longest // 3):
                like = replace(scoring, window=window)
                yield self._trials.attention(shape, heads // kv_heads, width, (longest, 3), like)

        sizes = f"{key_dim}" if key_dim == value_dim else f"{key_dim} and {value_dim}"
        traits = {"split KV": division.splits, "a soft cap": scoring.softcap, "sinks": scoring.sinks}
        variant = f"heads of {sizes} in blocks of {division.shape.rows} rows" + "".join(
            f", with {name}" for name, value in traits.items() if value is not None
        )
        return self.attention.run(variant, trials, query, cache, layout, scoring)

    def add_and_norm(self, x: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        size, adds = x.shape[-1], update is not None
        variant = f"a hidden size of {size}{' with a residual' if adds else ''}"
        return self._norm.run(variant, lambda: [self._trials.norm(size, adds)], x, update, norm)

    def rotate_and_store(
        self,
        qkv: Tensor,
        head_norms: Sequence[Norm],
        rotation: Rotation,
        layout: PassLayout,
        cache: LayerCache,
    ) -> Tensor:
        _, kv_heads, _, dim = cache.keys.shape
        group, normed = qkv.shape[1] // (kv_heads * dim) - 2, bool(head_norms)
        variant = f"groups of {group} heads of {dim}{' with norms' if normed else ''}"
        trial = partial(self._trials.rotation, kv_heads, group, dim, normed)
        return self._rotation.run(variant, lambda: [trial()], qkv, head_norms, rotation, layout, cache)

    def gate(self, gate_up: Tensor) -> Tensor:
        size = gate_up.shape[-1] // 2
        return self._gate.run(f"an MLP of {size}", lambda: [self._trials.gate(size)], gate_up)

    def run_experts(self, layer: Experts[Stack], x: Tensor, routes: Tensor, shares: Tensor) -> Tensor:
        (count, hidden, width), rows = layer.down.weights.shape, tiling.expert_block(len(x)).rows
        variant = f"{count} experts of {hidden} by {width} in blocks of {rows} rows"
        sizes = [tokens for tokens in (1, rows, rows + 1) if tiling.expert_block(tokens).rows == rows]
        trials = (self._trials.experts(layer, tokens) for tokens in sizes)
        return self.experts.run(variant, lambda: trials, layer, x, routes, shares)
