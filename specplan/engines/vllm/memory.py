"""How vLLM sizes its KV cache, which has changed from release to release."""

from dataclasses import dataclass

from specplan.cost.budget import CONTEXT_BYTES, GIB, Footprint, ProfiledBudget
from specplan.engines.versions import since
from specplan.models.architecture import Recurrent

# The first release in which each holds. From 0.35, it is the first in whose source we have read it.
_SAMPLES_WITHOUT_SORTING = (0, 17)
_COUNTS_GRAPHS = (0, 20)
_MEASURES_AFTER_WARM_UP = (0, 35)
_SMALL_DEEPEP_STEPS = (0, 35)
_REPLAYS_STATES = _SMALLER_ROCM_MARGIN = (0, 36)

DEEPEP_STEP_TOKENS = 256
"""The default with DeepEP's low-latency kernels, whose buffers grow with the tokens of a step."""
_REPLAYED_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text", "nemotron_h")

# For each logit of the largest batch, as public logs show.
_SORTING_SAMPLER_BYTES = 39
_TRIAL_REJECTION_BYTES = 16
# Sparse attention gathers five sequences of the greatest length, at 576 16-bit values for each token.
_SPARSE_BYTES_PER_POSITION = 5 * 576 * 2


@dataclass(frozen=True, slots=True, kw_only=True)
class VllmBudget(ProfiledBudget):
    pads_layer_groups = True

    def _since(self, release: tuple[int, int]) -> bool:
        return since(self.release, release)

    @property
    def _measures_after_warm_up(self) -> bool:
        """A cache that other servers write to cannot grow, so a decode server sizes its own beforehand."""
        return self._since(_MEASURES_AFTER_WARM_UP) and not self.decode_only

    @property
    def default_fraction(self) -> float:
        if self._measures_after_warm_up:
            return 1.0
        return 0.92 if self._since(_COUNTS_GRAPHS) else 0.9

    @property
    def usual_step_tokens(self) -> int:
        """A decode server's prompts are prefilled by servers that do without those kernels."""
        small = self.uses_deepep and not self.decode_only and self._since(_SMALL_DEEPEP_STEPS)
        return DEEPEP_STEP_TOKENS if small else super(VllmBudget, self).usual_step_tokens

    @property
    def replays_states(self) -> bool:
        """--use-replayssm, which cannot send its states to another server."""
        able = self.model_type in _REPLAYED_TYPES and self.compute_capability is not None
        return able and not self.decode_only and self._since(_REPLAYS_STATES)

    def states(self, block: Recurrent) -> tuple[int, int]:
        """Prefix caching keeps one more state, and newer releases turn it on for recurrent models too."""
        return (2 if self._since(_MEASURES_AFTER_WARM_UP) else 1), 0 if self.replays_states else 1

    def sampler_bytes(self, use: Footprint) -> float:
        sorts = not self._since(_SAMPLES_WITHOUT_SORTING)
        each = _SORTING_SAMPLER_BYTES if sorts else self.workspace.logit_bytes
        return self.max_requests * use.vocab_size * each

    def rejection_bytes(self, use: Footprint) -> float:
        if self._since(_MEASURES_AFTER_WARM_UP):
            return ProfiledBudget.rejection_bytes(self, use)
        return self.max_requests * use.vocab_size * _TRIAL_REJECTION_BYTES

    def held_bytes(self, use: Footprint) -> float:
        return ProfiledBudget.held_bytes(self, use) + use.indexed_positions * _SPARSE_BYTES_PER_POSITION

    def cache_bytes(self, use: Footprint) -> float:
        if not self._since(_COUNTS_GRAPHS):
            return ProfiledBudget.cache_bytes(self, use)
        peak, margin = self.peak_bytes(use), 0.0
        if self._measures_after_warm_up:
            on_rocm = 2 * GIB if self._since(_SMALLER_ROCM_MARGIN) else 3 * GIB
            margin = max(GIB if self.compute_capability else on_rocm, 0.75 * peak)
        available = min(self.available_bytes, self.total_bytes - CONTEXT_BYTES - margin)
        return available - self.held_bytes(use) - self.graph_bytes(use) - peak
