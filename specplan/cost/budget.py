"""How an engine divides a GPU's memory between weights, workspace and the KV cache.

`Budget` is the simplest rule. The package of an engine that has its own rule holds a subclass.
docs/dev/cost-model.md gives the formulas, and reports/kv-capacity.md checks them against engines' logs.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from specplan.core.dtypes import Dtype
from specplan.cost.device import Numbers
from specplan.cost.layout import Layout
from specplan.models.architecture import Architecture, Recurrent

MIB = 2**20
GIB = 2**30
CONTEXT_BYTES = GIB / 2
"""What the CUDA context takes before an engine loads anything."""
_PCIE_COLLECTIVE_BYTES = 0.2 * GIB  # all that a vLLM log of 24 GB cards shows outside PyTorch


class Workspace(NamedTuple):
    """What a PyTorch engine needs beside its weights. `benchmarks/kv_capacity.py` fits these to vLLM logs."""

    library_bytes: float = 0.6 * GIB
    """Workspaces of cuBLAS and the attention kernels, and the engine's own fixed buffers."""
    collective_bytes: float = 2.05 * GIB
    """NCCL's and the all-reduce kernels' buffers, on each of several GPUs that NVLink joins."""
    logit_bytes: float = 12.6
    """The sampler's copies of each logit."""
    graph_bytes_per_layer: float = 26 * MIB


class Footprint(NamedTuple):
    """What a server asks of one GPU, apart from the KV cache."""

    weight_bytes: float
    """The target's and the drafter's."""
    activation_bytes: float
    """For each token of a step, in the widest layer."""
    vocab_size: int
    layers: int
    tp: int
    latent_attention: bool
    indexed_positions: int
    """The position limit of a model whose attention is sparse, or else 0."""
    speculates: bool
    batch: Numbers = 1.0
    buffer_bytes: float = 0


class Buffers(NamedTuple):
    """What an engine sets aside on each GPU for the passes of one network."""

    fixed_bytes: float = 0
    token_bytes: float = 0
    """For each token that the cache has room for."""


_FITTED_WORKSPACE = Workspace()


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """The rule of an engine that serves a few users: the cache may take whatever is left."""

    total_bytes: float = 0
    """One device's memory, as its driver reports it."""
    compute_capability: tuple[int, int] | None = None
    has_nvlink: bool = False
    on_cpu: bool = False
    unified: bool = False
    """The GPU shares this memory with the CPU."""
    release: tuple[int, ...] | None = None
    """The engine's version. None is the one that specplan exports to."""
    model_type: str | None = None
    vision_size: tuple[int, int] | None = None
    """Both are the target's."""
    attention_dp: int = 1
    decode_only: bool = False
    uses_deepep: bool = False
    """Tokens go to their experts by DeepEP's all-to-all."""
    given_fraction: float | None = None
    given_step_tokens: int | None = None
    given_requests: int | None = None
    """Both are the limits of the user's own server, for each attention group."""
    workspace: Workspace = _FITTED_WORKSPACE
    correction_bytes: float = 0
    """How much larger the cache that the engine logged is than our estimate."""
    projector_bytes: float = 0
    """A GGUF model's vision projector, with its own compute buffer, on an average card."""

    window_margin: ClassVar[int] = 0
    """The tokens beyond its window for which a sliding-window layer keeps room."""
    display_bytes: ClassVar[float] = 0
    """What a desktop's windows may take of the card, for an engine that usually shares one with them."""
    window_share: ClassVar[float] = 0
    """The least share of the context for which a sliding-window layer keeps room."""
    state_share: ClassVar[float | None] = None
    """The share of the cache that is set aside for recurrent states. None if they share one pool."""
    pads_layer_groups: ClassVar[bool] = False
    """In a model with several kinds of layer, each kind is padded to a whole number of equal groups."""
    slots_per_draft: ClassVar[int] = 1
    """Cache entries that a sequence holds for each drafted token."""

    @property
    def holds_embedding(self) -> bool:
        """Whether the input embedding is in this memory."""
        return True

    @property
    def screen_bytes(self) -> float:
        """`display_bytes`, unless the screen has other memory or the user has said what is free."""
        is_settled = self.on_cpu or self.unified or self.given_fraction or self.correction_bytes
        return 0 if is_settled else self.display_bytes

    @property
    def default_fraction(self) -> float:
        return 1.0

    @property
    def fraction(self) -> float:
        """The value of the engine's memory setting."""
        return self.given_fraction or self.default_fraction

    def fraction_for(self, use: Footprint) -> Numbers:
        """`fraction`, of an engine whose default depends on what it serves."""
        return self.fraction

    @property
    def fraction_meaning(self) -> str:
        return f"The engine may take {self.fraction:.0%} of the memory"

    @property
    def available_bytes(self) -> float:
        return self.fraction * self.total_bytes

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step. A longer prompt is prefilled in chunks of this size."""
        return self.given_step_tokens or self.usual_step_tokens

    @property
    def max_requests(self) -> int:
        """The most requests that the engine makes room for."""
        return self.given_requests or self.usual_requests

    @property
    def usual_step_tokens(self) -> int:
        return 512

    @property
    def usual_requests(self) -> int:
        return 16

    @property
    def replays_states(self) -> bool:
        """Whether a flag makes it replay the accepted tokens, in place of keeping a state for each draft."""
        return False

    def states(self, block: Recurrent) -> tuple[int, int]:
        """The recurrent states that a sequence holds, and how many more it holds for each drafted token."""
        return 1, 1

    def buffers(self, layout: Layout, network: Architecture, kv_dtype: Dtype) -> Buffers:
        """Nothing, for an engine whose networks share one workspace."""
        return Buffers()

    def cache_bytes(self, use: Footprint) -> Numbers:
        """What is left for the KV cache on one GPU. It is negative if the weights do not fit."""
        context = 0 if self.on_cpu else CONTEXT_BYTES
        return (
            self.available_bytes - context - use.weight_bytes - self.pass_bytes(use) - self.sampler_bytes(use)
        )

    def pass_bytes(self, use: Footprint) -> float:
        return self.step_tokens * use.activation_bytes

    def sampler_bytes(self, use: Footprint) -> float:
        return self.max_requests * use.vocab_size * self.workspace.logit_bytes

    def collective_bytes(self, use: Footprint) -> float:
        if use.tp == 1:
            return 0
        return self.workspace.collective_bytes if self.has_nvlink else _PCIE_COLLECTIVE_BYTES

    def graph_bytes(self, use: Footprint) -> float:
        return use.layers * self.workspace.graph_bytes_per_layer


@dataclass(frozen=True, slots=True, kw_only=True)
class ProfiledBudget(Budget):
    """The engine tries its largest step, and gives the cache the rest of its share of the memory.

    The defaults are those that vLLM long had. They also stand for an engine that is not named.
    """

    @property
    def default_fraction(self) -> float:
        return 0.9

    @property
    def _is_large(self) -> bool:
        """The A100 and the GB10 have the memory for large steps, but not the speed."""
        return self.total_bytes >= 70 * GIB and self.compute_capability not in ((8, 0), (12, 1))

    @property
    def usual_step_tokens(self) -> int:
        if not self._is_large:
            return 2048
        return 16_384 if self.total_bytes >= 160 * GIB else 8192

    @property
    def usual_requests(self) -> int:
        return 1024 if self._is_large else 256

    def rejection_bytes(self, use: Footprint) -> float:
        """The logits of drafted tokens, which are verified in chunks of this size."""
        return GIB

    def peak_bytes(self, use: Footprint) -> float:
        """The forward pass frees its activations before the sampler runs, so only the larger counts."""
        rejection = self.rejection_bytes(use) if use.speculates else 0
        return max(self.pass_bytes(use), self.sampler_bytes(use) + rejection)

    def held_bytes(self, use: Footprint) -> float:
        return use.weight_bytes + self.workspace.library_bytes + self.collective_bytes(use)

    def cache_bytes(self, use: Footprint) -> float:
        """CUDA graphs are captured afterwards, in the memory that the engine's share leaves over."""
        available = min(self.available_bytes, self.total_bytes - CONTEXT_BYTES - self.graph_bytes(use))
        return available - self.held_bytes(use) - self.peak_bytes(use)
