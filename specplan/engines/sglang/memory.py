"""How SGLang sizes its KV cache: weights and cache share a static fraction, and the rest is workspace."""

from dataclasses import dataclass

import numpy as np

from specplan.cost.budget import CONTEXT_BYTES, GIB, MIB, Budget, Footprint
from specplan.cost.device import Numbers
from specplan.models.architecture import Recurrent

# Below each size in GiB: the prefill chunk, its number of CUDA graphs, and the largest batch that has one.
_TIERS = ((20, 2048, 42, 8), (60, 4096, 50, 128), (160, 8192, 58, 256), (float("inf"), 16_384, 74, 512))
REQUEST_CAP = 48
"""Its default limit on requests when it speculates."""
_STATES_WITH_PREFIX_CACHE = 5
_LEAST_STEP_TOKENS = 2048
_EAGER_PREFILL = ("deepseek_v4", "kimi_linear")
_EAGER_ON_BLACKWELL = ("deepseek_v3", "kimi_k2")
_TEXT_BY_DEFAULT = ("gemma3_text", "llama4_text")


@dataclass(frozen=True, slots=True, kw_only=True)
class SglangBudget(Budget):
    window_share = 0.8  # --swa-full-tokens-ratio
    state_share = 0.9 / 1.9  # --mamba-full-memory-ratio is 0.9
    slots_per_draft = 2

    @property
    def _tier(self) -> tuple[float, int, int, int]:
        return next(tier for tier in _TIERS if self.total_bytes < tier[0] * GIB)

    @property
    def usual_step_tokens(self) -> int:
        """The attention groups share its chunk."""
        return self._tier[1] // self.attention_dp

    @property
    def usual_requests(self) -> int:
        return self._tier[3]

    @property
    def default_fraction(self) -> float:
        """On one GPU. It is a little lower on several."""
        return float(self._own_fraction(1, latent=False, requests=self.max_requests))

    @property
    def fraction_meaning(self) -> str:
        return f"SGLang gives the weights and the KV cache about {self.fraction:.0%} of the memory"

    def fraction_for(self, use: Footprint) -> Numbers:
        """It captures graphs up to the limit on requests, which our command gives."""
        usual = REQUEST_CAP if use.speculates or self.attention_dp > 1 else self.max_requests
        requests = np.maximum((self.given_requests or 0) * self.attention_dp or usual, use.batch)
        return self.given_fraction or self._own_fraction(use.tp, use.latent_attention, requests)

    def _own_fraction(self, tp: int, latent: bool, requests: Numbers) -> Numbers:
        """SGLang's own heuristic, which reserves room for activations and CUDA graphs."""
        _, chunk, prefill_graphs, _ = self._tier
        graph_batch = requests / self.attention_dp
        reserve_mib: Numbers = 512 + 128 * tp + 2 * graph_batch
        reserve_mib += 1.5 * (_LEAST_STEP_TOKENS if self.decode_only else chunk)
        if self._has_prefill_graphs:
            reserve_mib += 1536 if latent else 8 * prefill_graphs
        if self.attention_dp > 1:
            reserve_mib += requests * np.where(graph_batch > 300, 4.5, 3)
        if self.total_bytes > 60 * GIB:
            reserve_mib = np.maximum(reserve_mib, 10 * 1024)
        if self.uses_deepep:
            reserve_mib += (3 if self._has_prefill_graphs else 2) * 1024  # DeepEP's buffers
        return np.maximum(1 - reserve_mib * MIB / self.total_bytes, 0) * self._beside_vision

    @property
    def _has_prefill_graphs(self) -> bool:
        eager = (self.compute_capability or (0,))[0] == 10 and self.model_type in _EAGER_ON_BLACKWELL
        return not (eager or self.decode_only or self.model_type in _EAGER_PREFILL)

    @property
    def _beside_vision(self) -> float:
        """What it keeps of its fraction for a model that reads images: less, the larger their encoder."""
        if self.vision_size is None or self.decode_only or self.model_type in _TEXT_BY_DEFAULT:
            return 1.0
        layers, width = self.vision_size
        size = (layers or 24) * (width or 1024) ** 2 / (24 * 1024**2)  # against ViT-L
        return 0.95 * min(max(1 - 0.1 * (size - 1), 0.8), 1.05)

    def states(self, block: Recurrent) -> tuple[int, int]:
        """Gated DeltaNet replays the accepted tokens, so it keeps no state for each drafted one."""
        return _STATES_WITH_PREFIX_CACHE, 0 if block.name == "Gated DeltaNet" else 1

    def cache_bytes(self, use: Footprint) -> Numbers:
        fraction, free = self.fraction_for(use), self.total_bytes - CONTEXT_BYTES - self.collective_bytes(use)
        # SGLang would take a fraction that leaves no room for a step, and then run out of memory.
        static: Numbers = np.minimum(fraction * free, free - self.pass_bytes(use) - self.graph_bytes(use))
        return static - use.weight_bytes
