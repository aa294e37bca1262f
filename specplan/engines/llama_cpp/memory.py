"""How much llama.cpp can give its KV cache, while it keeps a margin free on each card."""

from dataclasses import dataclass

from specplan.cost.budget import CONTEXT_BYTES, GIB, Budget, Footprint

_MARGIN_BYTES = GIB  # --fit-target
_FLOAT_BYTES = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaCppBudget(Budget):
    @property
    def holds_embedding(self) -> bool:
        return self.on_cpu

    def cache_bytes(self, use: Footprint) -> float:
        """Under a layer split this is an average card's, and the layers are taken to divide evenly."""
        # Its compute buffer holds a step's activations or its logits, both in 32 bits.
        compute = max(2 * self.pass_bytes(use), self.step_tokens * use.vocab_size * _FLOAT_BYTES)
        limit = self.total_bytes if self.on_cpu else self.total_bytes - _MARGIN_BYTES
        context = 0 if self.on_cpu or self.unified else CONTEXT_BYTES
        return min(self.available_bytes, limit) - context - compute - use.weight_bytes
