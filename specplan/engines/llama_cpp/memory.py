"""How much llama.cpp can give its KV cache, beside a compute buffer for each network and a vision projector.

docs/dev/cost-model.md gives the formulas, and reports/llama-memory.md checks them against servers' logs.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from specplan.core.dtypes import UNQUANTIZED, Dtype
from specplan.cost.budget import CONTEXT_BYTES, GIB, Budget, Buffers, Footprint
from specplan.cost.layout import Layout
from specplan.models.architecture import Architecture, Attention, Block, Moe, Role

_POOL_BYTES = GIB / 2
"""Assumed: the kernels' scratch, which is taken only once requests run, and a bare desktop's screen."""
_STEP_TOKENS = 512  # --ubatch-size
_LIVE_STATES = 5
"""Hidden states for each token beside a block's own tensors, as a CPU server's log counts them."""
_FLOAT_BYTES = 4
_HALF_BYTES = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaCppBudget(Budget):
    window_margin: ClassVar[int] = _STEP_TOKENS
    display_bytes: ClassVar[float] = 1.5 * GIB

    @property
    def holds_embedding(self) -> bool:
        return self.on_cpu

    def buffers(self, layout: Layout, network: Architecture, kv_dtype: Dtype) -> Buffers:
        expands_cache = not self.on_cpu and kv_dtype not in UNQUANTIZED
        return _compute_buffer(layout, network, self.given_step_tokens or _STEP_TOKENS, expands_cache)

    def cache_bytes(self, use: Footprint) -> float:
        """Under a layer split this is an average card's, and the layers are taken to divide evenly."""
        limit = self.total_bytes if self.on_cpu else self.total_bytes - _POOL_BYTES
        context = 0 if self.on_cpu or self.unified else CONTEXT_BYTES
        held = use.weight_bytes + use.buffer_bytes + self.projector_bytes
        return min(self.available_bytes, limit) - context - held


@lru_cache(maxsize=32)
def _compute_buffer(layout: Layout, network: Architecture, step_tokens: int, expands_cache: bool) -> Buffers:
    """Layers reuse one buffer, so the widest block sets its size. Each card has its own.

    It also holds the attention mask of a whole step, and a 16-bit copy of one layer of a quantised cache.
    """
    floats = max((_live_floats(layout, network, block) for block in network.blocks), default=0)
    fixed = step_tokens * _FLOAT_BYTES * (_LIVE_STATES * network.hidden_size + floats)
    if layout.uses_host and (
        moe := network.main_experts
    ):  # a prompt's pass copies them in, a tensor at a time
        weights = moe.experts * moe.expert_inputs * moe.expert_width
        fixed += weights * network.precision.format_of(Role.EXPERT).bytes_per_weight
    widths = [
        max(block.kv_heads / layout.tp, 1) * block.entry_values
        for block in network.blocks
        if isinstance(block, Attention) and block.window is None
    ]
    return Buffers(fixed, _HALF_BYTES * (step_tokens + expands_cache * max(widths)) if widths else 0)


def _live_floats(layout: Layout, network: Architecture, block: Block) -> float:
    """For one token: a gate's output, an up projection's and their product, or what the experts return."""
    floats = 1.5 * max((layout.shard(matrix)[1] for matrix in block.matrices), default=0)
    if not isinstance(block, Moe):
        return floats
    width = block.expert_width / layout.tp
    return max(floats, block.top_k * max(3 * width, 2 * network.hidden_size))
