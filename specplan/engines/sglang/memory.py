"""How SGLang sizes its KV cache: weights and cache share a static fraction, and the rest is workspace."""

from dataclasses import dataclass

import numpy as np

from specplan.cost.budget import CONTEXT_BYTES, GIB, MIB, Budget, Footprint
from specplan.cost.device import Numbers
from specplan.models.architecture import Recurrent

# Below each size in GiB: the prefill chunk, its number of CUDA graphs, and the largest batch that has a
# graph, on fewer than four GPUs and on more.
_TIERS = (
    (20, 2048, 42, 8, 8),
    (60, 4096, 50, 128, 160),
    (160, 8192, 58, 256, 512),
    (float("inf"), 16_384, 74, 512, 512),
)
_STATES_WITH_PREFIX_CACHE = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class SglangBudget(Budget):
    window_share = 0.8  # --swa-full-tokens-ratio
    state_share = 0.9 / 1.9  # --mamba-full-memory-ratio is 0.9
    slots_per_draft = 2

    @property
    def _tier(self) -> tuple[float, int, int, int, int]:
        return next(tier for tier in _TIERS if self.total_bytes < tier[0] * GIB)

    @property
    def step_tokens(self) -> int:
        return self._tier[1]

    @property
    def max_requests(self) -> int:
        return self._tier[3]

    @property
    def default_fraction(self) -> float:
        """On one GPU. It is a little lower on several."""
        return float(self._fraction_for(tp=1, attention_dp=1, latent=False, all_to_all=False, batch=1))

    @property
    def fraction_meaning(self) -> str:
        return f"SGLang gives the weights and the KV cache about {self.fraction:.0%} of the memory"

    def _fraction_for(
        self, *, tp: int, attention_dp: int, latent: bool, all_to_all: bool, batch: Numbers
    ) -> Numbers:
        """SGLang's own heuristic, which reserves room for activations and CUDA graphs."""
        _, chunk, prefill_graphs, few_gpus_batch, many_gpus_batch = self._tier
        graph_batch = np.maximum(many_gpus_batch if tp >= 4 else few_gpus_batch, batch) / attention_dp
        reserve_mib: Numbers = (
            512 + 1.5 * chunk + 128 * tp + 2 * graph_batch + (1536 if latent else 8 * prefill_graphs)
        )
        if attention_dp > 1:
            reserve_mib += graph_batch * attention_dp * np.where(graph_batch > 300, 4.5, 3)
        if self.total_bytes > 60 * GIB:
            reserve_mib = np.maximum(reserve_mib, 10 * 1024)
        if all_to_all:
            reserve_mib += 3 * 1024  # DeepEP's buffers and graphs
        return np.maximum(1 - reserve_mib * MIB / self.total_bytes, 0)

    def states(self, block: Recurrent) -> tuple[int, int]:
        """Gated DeltaNet replays the accepted tokens, so it keeps no state for each drafted one."""
        return _STATES_WITH_PREFIX_CACHE, 0 if block.name == "Gated DeltaNet" else 1

    def cache_bytes(self, use: Footprint) -> Numbers:
        fraction = self.given_fraction or self._fraction_for(
            tp=use.tp,
            attention_dp=use.attention_dp,
            latent=use.latent_attention,
            all_to_all=use.all_to_all,
            batch=use.batch,
        )
        free = self.total_bytes - CONTEXT_BYTES - self.collective_bytes(use)
        # SGLang would take a fraction that leaves no room for a step, and then run out of memory.
        static: Numbers = np.minimum(fraction * free, free - self.pass_bytes(use) - self.graph_bytes(use))
        return static - use.weight_bytes
