"""How vLLM sizes its KV cache, which has changed from release to release."""

from dataclasses import dataclass

from specplan.cost.budget import CONTEXT_BYTES, GIB, Footprint, ProfiledBudget
from specplan.models.architecture import Recurrent

# The first release in which each holds. The last is the first in which we have read it in the source.
_SAMPLES_WITHOUT_SORTING = (0, 17)
_COUNTS_GRAPHS = (0, 20)
_MEASURES_AFTER_WARM_UP = (0, 35)

# For each logit of the largest batch, as public logs show.
_SORTING_SAMPLER_BYTES = 39
_TRIAL_REJECTION_BYTES = 16
# Sparse attention gathers five sequences of the greatest length, at 576 16-bit values for each token.
_SPARSE_BYTES_PER_POSITION = 5 * 576 * 2


@dataclass(frozen=True, slots=True, kw_only=True)
class VllmBudget(ProfiledBudget):
    pads_layer_groups = True

    def _since(self, release: tuple[int, int]) -> bool:
        return self.release is None or self.release >= release

    @property
    def default_fraction(self) -> float:
        if self._since(_MEASURES_AFTER_WARM_UP):
            return 1.0
        return 0.92 if self._since(_COUNTS_GRAPHS) else 0.9

    def states(self, block: Recurrent) -> tuple[int, int]:
        """Prefix caching keeps one more state, and newer releases turn it on for recurrent models too."""
        return (2 if self._since(_MEASURES_AFTER_WARM_UP) else 1), 1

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
        if self._since(_MEASURES_AFTER_WARM_UP):
            margin = max(GIB if self.compute_capability else 3 * GIB, 0.75 * peak)  # 3 GiB is ROCm's floor
        available = min(self.available_bytes, self.total_bytes - CONTEXT_BYTES - margin)
        return available - self.held_bytes(use) - self.graph_bytes(use) - peak
