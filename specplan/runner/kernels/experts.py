"""The routed experts of an MoE layer in torch. Faster kernels must match this one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]
"""A linear layer from [..., inputs] to [..., outputs], in the kernel's activation type."""


@dataclass(frozen=True, slots=True)
class Stack:
    """One linear layer for each expert."""

    weights: Tensor  # [experts, outputs, inputs]
    biases: Tensor | None = None  # [experts, outputs]

    def __getitem__(self, expert: int) -> Linear:
        bias = None if self.biases is None else self.biases[expert]
        return partial(F.linear, weight=self.weights[expert], bias=bias)


Layers = TypeVar("Layers", Stack, Sequence[Linear])


@dataclass(frozen=True)
class Experts(Generic[Layers]):
    up: Layers
    activate: Callable[[Tensor], Tensor]
    down: Layers
    norm: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes outputs and the expert of each, in the few families that normalise them before mixing."""

    def mix(self, outputs: Tensor, routes: Tensor, shares: Tensor) -> Tensor:
        """Each token's weighted sum of `outputs`, which has a row for each entry of `routes`."""
        outputs = self.norm(outputs, routes.flatten()) if self.norm else outputs
        return (outputs.view(*routes.shape, -1) * shares[..., None].to(outputs.dtype)).sum(1)


def run_experts(experts: Experts[Layers], x: Tensor, routes: Tensor, shares: Tensor) -> Tensor:
    """Run each expert once on its tokens. The host reads the routes, so this cannot be captured in a graph.

    `x` and the result are [tokens, hidden]. `routes` and `shares` are [tokens, experts per token].
    """
    ranked, order = routes.flatten().sort()
    used, counts = ranked.unique_consecutive(return_counts=True)
    groups = zip(used.tolist(), x[order // routes.shape[1]].split(counts.tolist()), strict=True)
    outputs = torch.cat([experts.down[one](experts.activate(experts.up[one](rows))) for one, rows in groups])
    return experts.mix(torch.empty_like(outputs).index_copy_(0, order, outputs), routes, shares)
