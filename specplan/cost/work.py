"""Count what a forward pass must read and multiply, whatever the device."""

from dataclasses import dataclass, replace

from specplan.core.dtypes import WeightFormat
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads, Numbers, OpTime, Routing
from specplan.cost.forward import forward
from specplan.cost.passes import Part, PassSize
from specplan.cost.placement import Placement
from specplan.cost.roofline import ACTIVATION_BYTES
from specplan.models.architecture import Architecture

_MULTIPLYING = (Part.LINEAR, Part.EXPERTS, Part.ATTENTION, Part.HEAD)


@dataclass(frozen=True, slots=True)
class Work:
    """One GPU's share. Padding and second reads are waste, and are left out."""

    flops: Numbers
    moved_bytes: Numbers


def count_work(placement: Placement, model: Architecture, load: PassSize) -> dict[Part, Work]:
    """The work of each part that multiplies matrices."""
    counting = replace(
        placement,
        device=_UnitDevice(),
        serving=replace(placement.serving, graph_step=1),
        offload=None,
        correction=None,
    )
    return {
        part: Work(op.compute_s, op.memory_s)
        for part, op in forward(counting, model, load).parts.items()
        if part in _MULTIPLYING
    }


class _UnitDevice:
    """An ideal device that moves one byte and does one FLOP a second, so that its times are counts."""

    def linear(self, rows: Numbers, inputs: float, outputs: float, weight: WeightFormat) -> OpTime:
        activation_bytes = rows * (inputs + outputs) * ACTIVATION_BYTES
        weights = inputs * outputs
        return _op(weights * weight.bytes_per_weight + activation_bytes, 2 * rows * weights)

    def attention(
        self, kernel: AttentionKernel, heads: Heads, batch: Numbers, query_tokens: Numbers, context: Numbers
    ) -> OpTime:
        queries = batch * query_tokens * heads.query_heads * (heads.key_dim + heads.value_dim)
        cache_bytes = batch * context * heads.kv_heads * heads.entry_bytes
        return _op(cache_bytes + queries * ACTIVATION_BYTES, 2 * queries * context)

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
        weights = (3 if gated else 2) * inputs * width
        return _op(active * weights * weight.bytes_per_weight, 2 * rows * weights)

    def all_reduce(self, message_bytes: Numbers, gpus: int) -> Numbers:
        return 0.0

    def all_to_all(self, sent_bytes: Numbers, gpus: int) -> Numbers:
        return 0.0

    def small_ops(self, count: float, moved_bytes: Numbers) -> Numbers:
        return 0.0

    def ridge_rows(self, weight: WeightFormat) -> float:
        return weight.bytes_per_weight / 2


def _op(moved_bytes: Numbers, flops: Numbers) -> OpTime:
    return OpTime(moved_bytes + flops, moved_bytes, flops)
