"""The input and the output of an export: a plan as an engine needs it, and the settings written for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from specplan.core.deployment import ServerLimits
from specplan.core.dtypes import UNQUANTIZED, Dtype, WeightType
from specplan.core.methods import Method
from specplan.core.names import ComputeBackend, EngineName
from specplan.core.records import Record
from specplan.engines.flags import Command
from specplan.hardware.profile import NODE_GPUS
from specplan.models.architecture import Installed

TARGET_PLACEHOLDER = "YOUR_MODEL"
DRAFTER_PLACEHOLDER = "YOUR_DRAFTER"
GGUF_PLACEHOLDER = "YOUR_GGUF_OF_"
"""It goes before the hub id of a drafter that was not published in GGUF."""
PLACEHOLDERS = (TARGET_PLACEHOLDER, DRAFTER_PLACEHOLDER, GGUF_PLACEHOLDER)
_USUAL_BRANCHES = 4  # SGLang's default for a tree


def has_deepep(tp: int, ep: int, attention_dp: int, compute_capability: tuple[int, int] | None) -> bool:
    """Whether tokens go to their experts by DeepEP's all-to-all, which needs Hopper or later."""
    return attention_dp > 1 and ep == tp and (compute_capability or (0,))[0] in (9, 10)


class DraftRange(NamedTuple):
    """A draft length for a range of batch sizes, both ends included. The bonus token is not counted."""

    min_batch: int
    max_batch: int
    draft_length: int

    @property
    def batches(self) -> str:
        if self.min_batch == self.max_batch:
            return f"batch {self.min_batch}"
        return f"batches {self.min_batch}-{self.max_batch}"


@dataclass(frozen=True, slots=True, kw_only=True)
class EnginePlan:
    """A field is None where the user left the engine's default, and no flag is then written for it."""

    target: str
    drafter: str | None = None
    target_revision: str | None = None
    drafter_revision: str | None = None
    hub_ids: tuple[str, ...] = ()
    """Those of `target` and `drafter` that name a hub repository and not a local path."""
    installed: Installed | None = None
    installed_drafter: Installed | None = None
    """Where `target` or `drafter` is the file of a model that an app holds."""
    app_context: int | None = None
    """What the app gives a request today."""
    app_lack: str | None = None
    """What in this plan the desktop app has no setting for. llama.cpp's own server then runs it."""
    layers: int = 1
    """The target's."""
    method: Method
    variant: str | None = None
    """A relative of the method that some engines name apart, such as dflash2."""
    bundled: bool = False
    """The drafter's weights are in the target's checkpoint."""
    from_gguf_file: bool = False
    """The target's own file was read."""
    separate_head: bool = False
    """The target's MTP head is published as a checkpoint of its own, as Gemma 4's is."""
    ranges: tuple[DraftRange, ...]
    """One range for a recommendation. A schedule's ranges start at batch 1 and leave no gaps."""
    is_schedule: bool = False
    keeps_schedule: bool = False
    """The deployment's own schedule gives this length at the plan's load."""
    p_min: float = 0.0
    stacks_lookup: bool = False
    tp: int = 1
    node_gpus: int = NODE_GPUS
    ep: int = 1
    attention_dp: int = 1
    disaggregated: bool = False
    layer_split: int = 1
    gpu_layers: int | None = None
    cpu_moe_layers: int | None = None
    projector: bool | None = None
    """True if a vision projector was costed, and False if one that the engine loads unasked was not."""
    threads: int | None = None
    batch_threads: int | None = None
    compute_backend: ComputeBackend | None = None
    compute_capability: tuple[int, int] | None = None
    on_cpu: bool = False
    tree_tokens: int | None = None
    """The size of a tree of drafts, including its root."""
    exit_layer: int | None = None
    draft_experts: int | None = None
    mtp_modules: int = 1
    """The number of MTP modules in the target's own checkpoint."""
    depth_limit: int | None = None
    """The longest draft that the drafter can make."""
    weight_dtype: WeightType | None = None
    checkpoint_differs: bool = False
    """`target`'s own weights are of another type than `weight_dtype`."""
    checkpoint_quantized: bool = False
    draft_dtype: WeightType | None = None
    kv_dtype: Dtype | None = None
    attention_backend: str | None = None
    memory_fraction: float | None = None
    engine_version: str | None = None
    release: tuple[int, ...] | None = None
    """The numbers in `engine_version`. None is the release that we export to, or a later one."""
    context: int = 2048
    sequence_tokens: int = 2048
    """The length that a request reaches by the end of its reply."""
    longest_request_tokens: int | None = None
    """What the longest requests need, where traffic shows that they differ."""
    target_positions: int | None = None
    drafter_positions: int | None = None
    """Each model's position limit, where its config is known and states one."""
    drafter_scales_rope: bool = False
    context_limit: int | None = None
    """The positions to which the drafter lowers the server's limit."""
    room: int | None = None
    """The requests that the KV cache holds at the plan's context, over all attention groups."""
    default_requests: int = 256
    step_tokens: int = 2048
    """The engine's default limits on this GPU: requests at once, and tokens in a step."""
    recurrent: bool = False
    """The target has layers with a recurrent state."""
    replays_states: bool = False
    """The plan counts on replaying the accepted tokens, in place of a state for each drafted one."""
    compressed_attention: bool = False
    has_own_code: bool = False
    """The target's checkpoint holds Python code."""
    own_cache_tokens: int | None = None
    """Of a cache whose size the user has set: all of it, or as much as fits beside the drafter."""
    holds_longest: bool = True
    """The KV cache has room for one sequence at the model's position limit."""
    source: Literal["text", "speech"] | None = None
    """What the target's encoder reads. None for a decoder-only model."""
    limits: ServerLimits = ServerLimits()  # noqa: RUF009 (a tuple cannot change)
    """Those of the user's deployment."""

    @property
    def draft_length(self) -> int:
        """The longest draft at any batch size."""
        return max(item.draft_length for item in self.ranges)

    @property
    def max_batch(self) -> int:
        return self.ranges[-1].max_batch

    @property
    def running_batch(self) -> int:
        """The largest planned batch that the cache holds."""
        return min(self.max_batch, self.room or self.max_batch)

    def request_limit(self, default: int) -> int:
        """`default` for each group, raised to the plan's batch and cut to what the cache holds."""
        wanted = max(self.max_batch, default * self.attention_dp)
        return min(wanted, self.room or wanted)

    def in_each_group(self, requests: int) -> int:
        return -(-requests // self.attention_dp)

    @property
    def widest_step_tokens(self) -> int:
        """The most tokens that one attention group verifies in a step."""
        return max(
            self.in_each_group(min(one.max_batch, self.running_batch))
            * (self.tree_tokens if self.tree_tokens and one.draft_length else one.draft_length + 1)
            for one in self.ranges
            if one.min_batch <= self.running_batch or one is self.ranges[0]
        )

    @property
    def quantization(self) -> str | None:
        """The type to which the engine must quantise the checkpoint as it loads it."""
        return "fp8" if self.checkpoint_differs and self.weight_dtype is Dtype.FP8 else None

    @property
    def dtype(self) -> str | None:
        """The type to compute in, if one was asked for. By default a 32-bit checkpoint runs in 16 bits."""
        plain = isinstance(self.weight_dtype, Dtype) and self.weight_dtype in UNQUANTIZED
        return Dtype(str(self.weight_dtype)).torch_name if plain else None

    @property
    def uses_deepep(self) -> bool:
        able = has_deepep(self.tp, self.ep, self.attention_dp, self.compute_capability)
        return able and self.limits.deepep is not False

    @property
    def tree_branches(self) -> int:
        """Candidates to keep at each depth, enough to fill the tree. 1 for a chain."""
        if self.tree_tokens is None:
            return 1
        return max(_USUAL_BRANCHES, -(-(self.tree_tokens - 1) // self.draft_length))


class SettingsFile(Record):
    name: str
    content: str


@dataclass(frozen=True, slots=True)
class Written:
    """What an engine's `write` returns. The fields mean what those of `EngineSettings` do."""

    command: Command | str
    """Text only for an engine whose settings are Python."""
    text: str
    file: SettingsFile | None = None
    notes: Sequence[str] = ()
    version: str | None = None
    """Where this plan needs a later release than the engine's other plans."""


class EngineSettings(Record):
    """What to paste into an engine."""

    engine: EngineName
    version: str
    """The engine's release whose conventions these follow, with its name: "vLLM 0.36.0"."""
    command: str
    """A shell command that starts the server. For Transformers, Python."""
    text: str
    """The speculation settings alone, as `--format engine` prints them. Empty for plain decoding."""
    file: SettingsFile | None = None
    """A file that the command names."""
    notes: list[str] = []
    diff: str | None = None
    """For a deployment that starts the server: the patch. It is empty where nothing needs to change."""
    patches: str | None = None
    """The name of that deployment, unless it is a pasted command."""
