"""Where one network runs: the device, the engine's kernels and memory, and the layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from typing import TypeAlias

from specplan.core.dtypes import Dtype, bytes_per_value
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.budget import Budget
from specplan.cost.correction import Correction
from specplan.cost.device import Device, Heads
from specplan.cost.layout import Layout
from specplan.cost.passes import PassSize, PassTime
from specplan.cost.serving import Serving
from specplan.models.architecture import Architecture, Attention

Offload: TypeAlias = Callable[["Placement", Architecture, PassSize, PassTime], PassTime]
"""From the time of a pass on one device, its time with the layers on several cards or on the host."""


@dataclass(frozen=True, slots=True)
class Placement:
    device: Device
    kernel: AttentionKernel
    serving: Serving
    layout: Layout = field(default_factory=Layout)
    kv_dtype: Dtype = Dtype.BF16
    budget: Budget = field(default_factory=Budget)
    offload: Offload | None = None
    correction: Correction | None = None
    backend: str | None = None
    """The engine's name for the attention backend that runs `kernel`."""

    def heads(self, block: Attention) -> Heads:
        """One GPU's heads. Once there are more GPUs than KV heads, those are replicated and G falls."""
        return Heads(
            query_heads=ceil(block.query_heads / self.layout.attention_tp),
            kv_heads=ceil(block.kv_heads / self.layout.attention_tp),
            key_dim=block.key_dim,
            value_dim=block.value_dim,
            entry_bytes=block.entry_values * bytes_per_value(self.kv_dtype),
        )

    def group_size(self, block: Attention) -> int:
        """G on one GPU."""
        heads = self.heads(block)
        return ceil(heads.query_heads / heads.kv_heads)
