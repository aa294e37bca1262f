"""How TensorRT-LLM sizes its KV cache: as a share of what is free after a trial step."""

from dataclasses import dataclass

from specplan.cost.budget import Footprint, ProfiledBudget


@dataclass(frozen=True, slots=True, kw_only=True)
class TrtllmBudget(ProfiledBudget):
    @property
    def fraction_meaning(self) -> str:
        return f"The KV cache takes {self.fraction:.0%} of the memory that the weights and buffers leave"

    @property
    def available_bytes(self) -> float:
        return self.total_bytes

    @property
    def usual_step_tokens(self) -> int:
        return 8192

    def cache_bytes(self, use: Footprint) -> float:
        return self.fraction * ProfiledBudget.cache_bytes(self, use)
