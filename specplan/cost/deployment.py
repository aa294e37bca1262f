"""Where a model runs: the device, the engine's ways, and how the model is divided among GPUs."""

from dataclasses import dataclass
from math import ceil

from specplan.core.dtypes import Dtype, bytes_per_value
from specplan.cost.device import Device, Heads
from specplan.engines.kernels import AttentionKernel
from specplan.engines.serving import Serving
from specplan.models.architecture import Architecture, Attention, Matrix


@dataclass(frozen=True, slots=True)
class Deployment:
    device: Device
    kernel: AttentionKernel
    serving: Serving
    memory_bytes: float
    """What the engine may take on each GPU."""
    tp: int = 1
    ep: int = 1
    kv_dtype: Dtype = Dtype.BF16

    def heads(self, block: Attention) -> Heads:
        """One GPU's heads. Once there are more GPUs than KV heads, those are replicated and G falls."""
        return Heads(
            query_heads=ceil(block.query_heads / self.tp),
            kv_heads=ceil(block.kv_heads / self.tp),
            key_dim=block.key_dim,
            value_dim=block.value_dim,
            entry_bytes=block.entry_values * bytes_per_value(self.kv_dtype),
        )

    def group_size(self, block: Attention) -> int:
        """G on one GPU."""
        heads = self.heads(block)
        return ceil(heads.query_heads / heads.kv_heads)

    def shard(self, matrix: Matrix, kv_heads: int = 1) -> tuple[float, float]:
        """One GPU's inputs and outputs."""
        if matrix.split == "inputs":
            return matrix.inputs / self.tp, matrix.outputs
        if matrix.split == "outputs":
            others = matrix.outputs - matrix.kv_outputs
            return matrix.inputs, others / self.tp + matrix.kv_outputs / min(self.tp, kv_heads)
        return matrix.inputs, matrix.outputs


def divides(model: Architecture, tp: int) -> bool:
    """Whether engines can spread every attention layer's heads over `tp` GPUs."""
    return all(
        block.query_heads % tp == 0 and (block.kv_heads % tp == 0 or tp % block.kv_heads == 0)
        for block in model.blocks
        if isinstance(block, Attention)
    )
