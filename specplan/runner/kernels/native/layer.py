"""A whole Llama-like layer in one call into C, which leaves almost no overhead between its matrices."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from specplan.runner.kernels.attention import CacheShape, LayerCache, Scoring
from specplan.runner.kernels.layer_ops import Norm, Rotation
from specplan.runner.kernels.native.library import CHeads, CLayer, CNorm
from specplan.runner.kernels.native.ops import LINE, PackedLinear, address, describe
from specplan.runner.layout import PassLayout


class NativeLayer:
    def __init__(
        self,
        *,
        attention_norm: Norm,
        head_norms: Sequence[Norm],
        mlp_norm: Norm,
        heads: int,
        shape: CacheShape,
        scoring: Scoring,
        matrices: Sequence[PackedLinear],
        experts: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """`matrices` are QKV and the output, then gate/up and down unless `experts` run in Python instead."""
        self._pointed_into = (attention_norm, head_norms, matrices)  # C holds only their addresses
        self._mlp_norm, self._experts, self._library = mlp_norm, experts, matrices[0].library
        self._inputs, self._hidden = matrices[0].inputs, matrices[1].outputs
        self._widest = max(max(matrix.inputs, matrix.outputs) for matrix in matrices) + LINE
        self._heads = CHeads(heads, shape.kv_heads, shape.key_dim, scoring.window or 0, scoring.scale)
        self._struct = CLayer(
            *map(_norm, (attention_norm, *(head_norms or (None, None)), mlp_norm)),
            self._heads,
            *(matrix.struct for matrix in matrices),
        )

    def __call__(
        self, x: Tensor, rotate: Rotation, layout: PassLayout, cache: LayerCache, inputs: Tensor | None = None
    ) -> Tensor:
        where, store = describe(layout, cache, self._heads)
        tokens = where.tokens
        if x.shape != (tokens, self._hidden) or rotate.cos.shape != (tokens, 1, self._heads.dim):
            raise ValueError(f"states of {tuple(x.shape)} do not match this pass")
        if (x if inputs is None else inputs).shape != (tokens, self._inputs):
            raise ValueError(f"this layer's attention takes {self._inputs} inputs")
        x, scratch = x.clone(memory_format=torch.contiguous_format), x.new_empty(3 * tokens * self._widest)
        self._library.decoder_layer(
            self._struct,
            where,
            store,
            address(rotate.cos),
            address(rotate.sin),
            None if inputs is None else address(inputs),
            address(x),
            scratch.data_ptr(),
            self._widest,
            torch.get_num_threads(),
        )
        return x if self._experts is None else x + self._experts(self._mlp_norm(x))


def _norm(norm: Norm | None) -> CNorm:
    return CNorm(address(norm.weight), norm.epsilon) if norm else CNorm()
