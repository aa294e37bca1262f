"""The record that describes an engine. Code outside `engines/` asks it for traits, not for a name."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.core.methods import Method
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.budget import Budget
from specplan.cost.layout import Layout
from specplan.cost.placement import Placement
from specplan.cost.serving import Serving
from specplan.engines.flag_table import FlagTable
from specplan.engines.plan import EnginePlan, Written
from specplan.engines.spec import Costing, Remedy, Running, ServerSpec
from specplan.models.architecture import Architecture
from specplan.speculation.drafter import Drafter
from specplan.speculation.server import Server

KernelTable = Mapping[str, Mapping[str, AttentionKernel]]
"""GPU generation -> the backend's name, as the engine's flag takes it -> kernel.

The generations are those of `backends.GENERATIONS`, and "other", which every table has, for the rest.
The first backend of a generation is the engine's default.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Backends:
    """The attention backends that an engine offers."""

    grouped: KernelTable
    """For multi-head and grouped-query attention."""
    latent: KernelTable | None = None
    """For latent attention (MLA). None if the engine uses the same kernels for both."""
    preferred: Callable[[ServerSpec, Layout, Dtype], str | None] | None = None
    """For a model and a KV type: the backend that replaces the generation's default, if one does."""
    faster: Callable[[ServerSpec, str], str | None] | None = None
    """For the engine's own choice: another that verifies this model much faster, which we then export."""
    for_trees: str | None = None
    """The backend that replaces the default for a tree of drafts, on the generations that have it."""
    chains_only: Collection[AttentionKernel | str] = ()
    """The backends, by name or by kernel, that cannot verify a tree."""
    cache_readers: Mapping[Dtype, Mapping[str, range]] = field(default_factory=dict)
    """For each quantised KV type, the backends that read it, with the GPUs on which they do."""


def gpus(first: int, beyond: int = 1000) -> range:
    """Compute capabilities, written as in sm_90."""
    return range(first, beyond)


class DrafterLengths(NamedTuple):
    """What about a drafter bears on the lengths that an engine takes."""

    mtp_modules: int
    depth_limit: int | None
    bundled: bool
    release: tuple[int, ...] | None


LengthRule = Callable[[Method, int, DrafterLengths], str | None]
"""Says why the engine refuses a draft length, or gives None if it accepts it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster:
    """The limits of an engine that has data-parallel attention, and can prefill on other GPUs."""

    not_with_attention_dp: Collection[Method] = ()
    one_gpu_groups: bool = False
    """Under data-parallel attention, each GPU is a group of its own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What an engine can run."""

    methods: Collection[Method]
    schedule_methods: Collection[Method] = ()
    """The methods whose draft length can change with the batch size."""
    first_schedule: tuple[int, int] = (0, 0)
    """The first release in which it can."""
    tree_methods: Collection[Method] = ()
    """The methods whose drafts can be verified as a tree."""
    kv_dtypes: Collection[Dtype] = ()
    """The KV cache types that it can be asked for."""
    cache_follows_model: bool = False
    """A 16-bit cache has the model's own 16-bit type, whichever of the two was asked for."""
    lacks_weights: Callable[[WeightFormat], bool] = lambda _: False
    """Whether the release that we export to cannot load such a checkpoint on NVIDIA's GPUs."""
    length_rule: LengthRule | None = None
    widens_own_block: bool = False
    """It runs a drafter in the target's checkpoint past its trained block. That is planned only if asked."""
    max_speculative_batch: int | None = None
    """The largest batch at which it speculates. None if there is no limit."""
    obstacles: Callable[[ServerSpec, Placement], Iterable[str]] = lambda _spec, _placement: ()
    """Why it would not start, by rules that no other engine has."""
    context_limit: Callable[[ServerSpec], int | None] = lambda _: None
    """The positions to which the drafter lowers the whole server's limit, if it does."""
    own_cache: Callable[[ServerSpec], Dtype | None] = lambda _: None
    """The KV type that it gives a model by itself, where that is not the model's own type."""
    no_trees_with: Collection[Literal["latent", "sparse", "sliding-window"]] = ()
    """The kinds of attention with which it verifies only chains."""
    compressed_attention_methods: Collection[Method] | None = None
    """Its only methods for a target with compressed attention, as DeepSeek-V4 has. None if it has all."""
    vocabulary_slack: int | None = None
    """By how many tokens a draft model's vocabulary may differ from the target's. None if it has no check."""
    cluster: Cluster | None = None
    spreads_all_experts: bool = False
    """Expert parallelism is over all of the GPUs or none."""
    whole_scale_blocks: bool = False
    """On NVIDIA's GPUs, each GPU's part of an fp8 expert must be whole blocks of its quantisation."""
    own_code_flag: str | None = None
    """The flag without which it does not run the Python code in a checkpoint."""
    one_device: bool = False
    max_requests: int | None = None
    """The most requests that it can run at once."""
    converts_weights: Collection[Dtype] = ()
    """The types to which it converts an unquantised checkpoint as it loads it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerApi:
    """How an engine's OpenAI-compatible server differs from the others."""

    owner: str | None = None
    """The `owned_by` of its models in /v1/models, by which we recognise the engine."""
    metrics_prefix: str | None = None
    """The start of its Prometheus metrics' names."""
    stream_keys: Mapping[str, Any] = field(default_factory=dict)
    """Request keys that make it stream token and draft counts. Another engine may refuse them."""
    neutral_sampling: Mapping[str, Any] = field(default_factory=dict)
    """Request keys that turn off the samplers and penalties that the server or the model turns on."""


class App(NamedTuple):
    """What a desktop app can be told to do, of all that llama.cpp can."""

    methods: Collection[Method]
    lacks: Callable[[ServerSpec, int], Iterable[str]]
    """For a server and its requests at once: what else it has no setting for."""
    usual_context: Callable[[ServerSpec], int | None] = lambda _: None
    """What it gives a request of a model that sets no context."""
    build: Callable[[str | None], str | None] = lambda version: version
    """The llama.cpp inside the release that an `engine_version` names."""

    def first_lack(self, spec: ServerSpec, requests: int) -> str | None:
        """With one, llama.cpp's own server runs the plan."""
        if spec.drafter and spec.drafter.method not in self.methods:
            return f"{spec.drafter.method} drafting"
        return next(iter(self.lacks(spec, requests)), None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Lookup:
    """How a lookup drafts: it finds the end of the text earlier on, and copies what followed it there."""

    match: range
    """The lengths that it tries, longest first."""
    latest: bool
    """Of the occurrences of one length it takes the latest, or else the first."""
    past_the_end: Literal["nothing", "last token", "repeat"] = "nothing"
    """What follows a copy that reaches the end of the text."""
    hides_last_token: bool = False
    """The text that it searches and copies from lacks the last token."""
    shortest_draft: int = 1
    shared: Literal["replies", "trie"] | None = None
    """What it keeps of other requests: their replies, which vote on a draft, or one trie of all text."""
    prompt_tokens: int | None = None
    """How much of the end of a prompt it sees. None for all."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Engine:
    title: str
    version: str
    """The release whose flags and conventions we follow."""
    attention: Backends | AttentionKernel
    """A single kernel means that the engine has no backends, and that its tile is the GPU profile's."""
    serving: Serving
    limits: Limits
    budget: type[Budget] = Budget
    """Its rule for dividing a device's memory."""
    layout: Callable[[ServerSpec, Notes], Layout] | None = None
    """For an engine that divides a model in a way of its own: the layout that the settings ask for."""
    costing: Callable[[ServerSpec, Layout, Notes], Costing] | None = None
    """For an engine whose kernels do not follow the profile's. It reads `engine_version` itself."""
    as_run: Callable[[ServerSpec, Running], Running] | None = None
    """For an engine whose kernels, graphs or scheduling depend on the backend, the GPU or the release."""
    own_drafting: Callable[[Drafter, Architecture, Scenario], Drafter] | None = None
    """A drafter for a target, as this engine runs it where that is not as the others do."""
    lookup: Callable[[Method, int, tuple[int, ...] | None], Lookup] | None = None
    """For a method that copies text, a draft length and a release: its rule under the exported flags."""
    remedies: Callable[[ServerSpec, Layout], list[Remedy]] | None = None
    """The changes that its users would try when a model does not fit."""
    bench_command: Callable[[Scenario, Server, int, int], str] | None = None
    """For a number of sequences and a context: a command that times its passes, for `calibrate`."""
    write: Callable[[EnginePlan], Written] | None = None
    """Writes the launch settings. `export` first adapts the plan to `limits`, and fills in checkpoints."""
    readers_module: str | None = None
    """The module whose `FORMATS` read its logs and metrics. It is only named, as most plans never load it."""
    launch_module: str | None = None
    """The module whose `LAUNCHER` says how to start its server. It too is only named."""
    flags: FlagTable | None = None
    api: ServerApi = ServerApi()
    runs_profiled_kernels: bool = False
    """`profile-gpu` times this engine's own kernels, so a profile's measured curves apply as they are."""
    nvidia_only: bool = False
    has_portable_kernel: bool = False
    """On a GPU of no known generation, it falls back from its tuned attention kernels to a portable one."""
    reads_gguf: bool = False
    app: App | None = None
    """For a desktop app that runs llama.cpp inside it."""
    drafts_at_zero_length: bool = False
    """Where a schedule's length is 0 it still runs the drafter, to keep the drafter's cache current."""

    @property
    def uses_profile_tile(self) -> bool:
        return isinstance(self.attention, AttentionKernel)
