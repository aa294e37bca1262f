"""What the forward pass asks of a device: the time of each kind of op.

Sizes that are `Numbers` may be arrays, which broadcast, so that one call costs a whole grid of loads.
All sizes are one GPU's share.
"""

from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from specplan.core.dtypes import WeightFormat
from specplan.cost.attention_kernel import AttentionKernel

Array: TypeAlias = NDArray[np.float64]
Numbers: TypeAlias = float | Array


class OpTime(NamedTuple):
    """An op's time, with the memory time and the compute time that bound it from below."""

    total_s: Numbers
    memory_s: Numbers
    compute_s: Numbers


class Heads(NamedTuple):
    """The shape of one attention layer."""

    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    entry_bytes: float
    """Cached for one token in one KV head."""


class Routing(NamedTuple):
    """A whole layer's experts, and how many of them each token uses."""

    experts: int
    top_k: int


class Device(Protocol):
    def linear(self, rows: Numbers, inputs: float, outputs: float, weight: WeightFormat) -> OpTime:
        """`rows` tokens through one weight matrix, read from memory and not from a cache."""

    def attention(
        self, kernel: AttentionKernel, heads: Heads, batch: Numbers, query_tokens: Numbers, context: Numbers
    ) -> OpTime:
        """`batch` sequences, each with `query_tokens` that read `context` cache entries."""

    def experts(
        self,
        rows: Numbers,
        active: Numbers,
        inputs: float,
        width: float,
        gated: bool,
        weight: WeightFormat,
        *,
        routing: Routing,
    ) -> OpTime:
        """Top-k choice, experts and combine, for `rows` token-expert pairs spread over `active` experts."""

    def all_reduce(self, message_bytes: Numbers, gpus: int) -> Numbers:
        """Seconds for one all-reduce, over NVLink or PCIe, and between nodes once one is full."""

    def all_to_all(self, sent_bytes: Numbers, gpus: int) -> Numbers:
        """Seconds in which each of `gpus` sends `sent_bytes`, spread evenly over all of them."""

    def small_ops(self, count: float, moved_bytes: Numbers) -> Numbers:
        """Seconds for `count` element-wise ops (norms, RoPE, activations) that move `moved_bytes` in all."""

    def ridge_rows(self, weight: WeightFormat) -> float:
        """The rows at which a large linear layer's arithmetic takes as long as reading its weights."""
