"""Inputs on which each Triton kernel is compared with the torch path.

A trial takes one implementation of an operation, and gives the work that runs it on fixed random inputs.
That work returns every tensor that the operation wrote.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specplan.runner.kernels.attention import CacheShape, LayerCache, Scoring
from specplan.runner.kernels.experts import Experts, Stack
from specplan.runner.kernels.layer_ops import Norm, Rotation, gate
from specplan.runner.layout import PassLayout

Trial = Callable[[Callable[..., Any]], Callable[[], Sequence[Tensor]]]


@dataclass(frozen=True, slots=True)
class Trials:
    device: torch.device
    dtype: torch.dtype

    def attention(
        self, shape: CacheShape, group: int, width: int, starts: Sequence[int], like: Scoring
    ) -> Trial:
        """A tree of `width` tokens after each of `starts`, with a cap and sinks if `like` has them."""
        heads, layout = shape.kv_heads * group, self._tree_after(starts, width)
        query, sinks = self._noise((len(starts), width, heads, shape.key_dim), (heads,))
        cache = self._cache(shape, layout)
        # Sharp scores make the result depend on single keys, and a low cap is one that takes effect.
        scoring = replace(
            like,
            scale=3 * shape.key_dim**-0.5,
            softcap=None if like.softcap is None else 5.0,
            sinks=None if like.sinks is None else (sinks + 5).to(like.sinks.dtype),
        )
        return lambda attend: lambda: [attend(query, cache, layout, scoring)]

    def norm(self, size: int, adds: bool) -> Trial:
        x, update, weight = self._noise((4, size), (4, size), (size,))
        return lambda add_and_norm: lambda: add_and_norm(x, update if adds else None, Norm(weight, 1e-5))

    def rotation(self, kv_heads: int, group: int, dim: int, normed: bool) -> Trial:
        layout = self._tree_after([5, 0], 2)
        qkv, angles, gains = self._noise((4, kv_heads * (group + 2) * dim), (4, 1, dim // 2), (2, dim))
        angles = torch.cat([-angles, angles], -1)
        rotation = Rotation(angles.cos(), angles.sin())
        norms = [Norm(gain.clone(), 1e-5) for gain in gains] if normed else []

        def prepare(rotate_and_store: Callable[..., Tensor]) -> Callable[[], Sequence[Tensor]]:
            cache = self._cache(CacheShape(kv_heads, dim, dim), layout)
            return lambda: [rotate_and_store(qkv, norms, rotation, layout, cache), cache.keys, cache.values]

        return prepare

    def gate(self, size: int) -> Trial:
        [gate_up] = self._noise((4, 2 * size))
        return lambda gate: lambda: [gate(gate_up)]

    def experts(self, like: Experts[Stack], tokens: int) -> Trial:
        """Two experts for each token: the last for all of them, and one of the others."""
        count, _, hidden = like.up.weights.shape
        x, shares = self._noise((tokens, hidden), (tokens, 2))
        others = torch.arange(tokens, device=self.device) * 3 % max(count - 1, 1)
        routes = torch.stack([torch.full_like(others, count - 1), others], 1)
        return lambda run_experts: lambda: [run_experts(like, x, routes, shares.sigmoid())]

    def random_experts(self, count: int, hidden: int, width: int, biased: bool = False) -> Experts[Stack]:
        shapes = (count, 2 * width, hidden), (count, hidden, width)
        weights, biases = self._noise(*shapes, seed=2), self._noise(*(shape[:2] for shape in shapes), seed=3)
        up, down = (
            Stack(weight.mul_(weight.shape[2] ** -0.5), bias if biased else None)
            for weight, bias in zip(weights, biases, strict=True)
        )
        return Experts(up, gate, down)

    def _tree_after(self, starts: Sequence[int], width: int) -> PassLayout:
        """Two chains that hang from one root: the odd tokens and the even ones."""
        node = torch.arange(width, device=self.device)
        sees = (node[:, None] >= node) & (((node[:, None] - node) % 2 == 0) | (node == 0))
        start = torch.tensor(starts, device=self.device)
        return PassLayout(slice(0, len(starts)), start, max(starts) + width, sees, (node + 1) // 2)

    def _cache(self, shape: CacheShape, layout: PassLayout) -> LayerCache:
        slots = (layout.count, shape.kv_heads, layout.span)
        return LayerCache(*self._noise((*slots, shape.key_dim), (*slots, shape.value_dim), seed=1))

    def _noise(self, *shapes: tuple[int, ...], seed: int = 0) -> list[Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        return [
            torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype) for shape in shapes
        ]
