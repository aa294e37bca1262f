"""How a model is divided among GPUs, and between them and the host."""

from dataclasses import dataclass, replace
from functools import cached_property

from specplan.models.architecture import Architecture, Attention, Matrix


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    ep: int = 1
    attention_dp: int = 1
    """Groups among the `tp` GPUs. Each has its own sequences and its own copy of all but the experts."""
    layer_split: int = 1
    """Cards that each hold some of the layers."""
    cpu_layers: int = 0
    """The first layers, which stay in host memory. One more than the model has means its head too."""
    cpu_moe_layers: int = 0
    """The first layers whose experts stay in host memory."""
    disaggregated: bool = False
    """Prompts are prefilled on other GPUs, which are divided in the same way."""

    @property
    def gpus(self) -> int:
        """Those of one server. The GPUs that only prefill depend on the load, and servers share them."""
        return self.tp * self.layer_split

    @cached_property
    def attention_tp(self) -> int:
        """The GPUs of one data-parallel group, which share its heads and its dense matrices."""
        return self.tp // self.attention_dp

    @property
    def uses_host(self) -> bool:
        return bool(self.cpu_layers or self.cpu_moe_layers)

    def without_host(self) -> "Layout":
        return replace(self, cpu_layers=0, cpu_moe_layers=0)

    def shard(self, matrix: Matrix, kv_heads: int = 1) -> tuple[float, float]:
        """One GPU's inputs and outputs."""
        gpus = self.attention_tp
        if matrix.split == "inputs":
            return matrix.inputs / gpus, matrix.outputs
        if matrix.split == "outputs":
            others = matrix.outputs - matrix.kv_outputs
            return matrix.inputs, others / gpus + matrix.kv_outputs / min(gpus, kv_heads)
        return matrix.inputs, matrix.outputs


def cpu_layers_at(model: Architecture, gpu_layers: int) -> int:
    """llama.cpp's -ngl counts back from the output head, through the MTP layers and then the model's own."""
    layers = len(model.layers)
    return min(max(layers + model.mtp_layers + 1 - gpu_layers, 0), layers) if gpu_layers else layers + 1


def gpu_layers_of(model: Architecture, layout: Layout) -> int | None:
    """The -ngl that gives this layout. None for all."""
    if layout.cpu_layers > len(model.layers):
        return 0
    return len(model.layers) + model.mtp_layers + 1 - layout.cpu_layers if layout.cpu_layers else None


def divides(model: Architecture, tp: int) -> bool:
    """Whether engines can spread every attention layer's heads over `tp` GPUs."""
    return all(
        block.query_heads % tp == 0 and (block.kv_heads % tp == 0 or tp % block.kv_heads == 0)
        for block in model.blocks
        if isinstance(block, Attention)
    )
