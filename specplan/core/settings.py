"""The scenario's settings, which serve as flags, YAML keys and Python keywords."""

import re
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, field_serializer, model_validator

from specplan.core.dtypes import GGUF_CACHE_DTYPES
from specplan.core.methods import Method
from specplan.core.names import ComputeBackend, EngineName, Task, Workload
from specplan.core.records import Record, without_nulls
from specplan.core.secrets import without_secrets
from specplan.core.setting_types import (
    WEIGHT_TYPES,
    Count,
    DtypeSetting,
    GpuLocation,
    LayerCount,
    ModelLocation,
    Rates,
    ReadOnce,
    Share,
    Sources,
    WeightTypeSetting,
    one_of,
)

if TYPE_CHECKING:
    from specplan.core.deployment import Deployment

MAX_BATCH = 65_536
MAX_TOKENS = 2**27
MAX_DRAFT_LENGTH = 1024
MAX_GPUS = 1024

ACCEPTANCE_KEYS = ("alpha", "accept_length", "accept_rates", "accepted_share", "acceptance_from")
"""The settings that each give the acceptance. A scenario may have only one of them."""

ARRIVAL_KEYS = ("requests_per_s",)
"""The settings that a command which works at fixed batch sizes leaves out."""


def _without_query(location: str) -> str:
    """Drop a URL's query, which may hold a token, because reports get shared."""
    return re.sub(r"(?is)^(\s*https?://[^?#]*).*", r"\1", location)


class Settings(Record):
    """Settings from a user. None (`null` in a file) selects the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return without_nulls(cls, data)


class Scenario(Settings):
    """A model on a device under one load. Each description is also the flag's help."""

    model: ModelLocation = Field(description="The target: a config, a GGUF file, a model folder or a hub id.")
    deployment: Sources = Field(
        (),
        description="Your server: its launch command, a file that holds it, its log, its metrics or its "
        "address. May be repeated. Any other setting overrides it.",
    )
    draft: ModelLocation | None = Field(None, description="The drafter, from the same sources as the target.")
    method: Annotated[Method, one_of(Method)] | None = Field(
        None, description=f"{', '.join(Method)}. Default: read from the drafter."
    )
    gpu: GpuLocation | None = Field(
        None,
        description="A name from `specplan gpus`, a cloud instance type, a profile file, or cpu. "
        "Default: the local GPU, else h100-sxm.",
    )
    engine: Annotated[EngineName, one_of(EngineName)] | None = Field(
        None, description=f"{', '.join(EngineName)}. Default: a well-tuned engine."
    )
    engine_version: Annotated[str, Field(coerce_numbers_to_str=True)] | None = Field(
        None, description="The engine's release, such as 0.19.0. Default: the one that specplan exports to."
    )
    attention_backend: str | None = Field(
        None,
        description="The engine's attention backend. Default: its own choice, unless that verifies slowly.",
    )
    batch: Count = Field(1, ge=1, le=MAX_BATCH, description="Requests in flight on one server.")
    requests_per_s: float | None = Field(
        None, gt=0, le=1e9, description="Random arrivals at one server, in place of batch."
    )
    context: Count | None = Field(
        None,
        ge=1,
        le=MAX_TOKENS,
        description="Tokens cached for each sequence (32k works). "
        "Default: the prompt and half of the reply, else 2048.",
    )
    output_tokens: Count | None = Field(
        None, ge=1, le=MAX_TOKENS, description="Tokens per reply. With it, speeds include prefill."
    )
    prompt_tokens: Count | None = Field(
        None, ge=1, le=MAX_TOKENS, description="Tokens in each prompt. Default: the whole context."
    )
    cached_share: Share | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of the prompt that hits the prefix cache without speculation. "
        "Default: from the traffic, else 0.",
    )
    workload: Annotated[Workload, one_of(Workload)] | None = Field(
        None, description=f"{', '.join(Workload)}: presets for the context, the prompt and the reply."
    )
    traffic: ReadOnce | None = Field(
        None, description="A request log, a benchmark result or /metrics: gives the lengths and the load."
    )
    traffic_model: str | None = Field(
        None, description="Whose requests to take from a log of several models, or all. Default: model's."
    )
    measured_time_per_token_ms: float | None = Field(
        None,
        ge=0.01,
        le=1e6,
        description="The time per token on your server now. It corrects the plan, or gives the load. "
        "Default: from its metrics or log.",
    )
    tp: Count | None = Field(
        None, ge=1, le=MAX_GPUS, description="Tensor parallelism. Default: the least of 1, 2, 4, 8 that fits."
    )
    ep: Count = Field(1, ge=1, le=MAX_GPUS, description="Expert parallelism, over the same GPUs as tp.")
    attention_dp: Count = Field(
        1, ge=1, le=MAX_GPUS, description="Groups among the tp GPUs that run attention data-parallel."
    )
    disaggregated: bool = Field(False, description="Prefill runs on other GPUs than decoding.")
    backend: Annotated[ComputeBackend, one_of(ComputeBackend)] | None = Field(
        None, description=f"llama.cpp: {', '.join(ComputeBackend)}. Default: the device's usual one."
    )
    layer_split: Count = Field(
        1, ge=1, le=MAX_GPUS, description="llama.cpp: cards that each hold some of the layers."
    )
    gpu_layers: LayerCount | None = Field(
        None, ge=0, description="llama.cpp's -ngl: layers on the GPU. Default: all of them."
    )
    cpu_moe_layers: Count | None = Field(
        None, ge=0, description="llama.cpp's --n-cpu-moe: layers whose experts stay on the CPU."
    )
    threads: Count | None = Field(
        None, ge=1, le=1024, description="llama.cpp's -t: CPU threads for what is offloaded. Default: 8."
    )
    batch_threads: Count | None = Field(
        None, ge=1, le=1024, description="llama.cpp's -tb: those that verify a draft. Default: threads."
    )
    projector_gib: float | None = Field(
        None,
        ge=0,
        le=100,
        description="llama.cpp: the size of the vision projector (mmproj) on the GPU, or 0 for none. "
        "Default: the model's, where the engine loads it unasked or the workload is image.",
    )
    host_memory_gib: float | None = Field(
        None, gt=0, le=1e6, description="RAM for what is offloaded. Default: this machine's, for its own GPU."
    )
    kv_tokens: Count | None = Field(
        None, ge=1, description="The KV capacity that the engine logged, in place of specplan's estimate."
    )
    memory_fraction: float | None = Field(
        None, gt=0, le=1, description="Share of GPU memory that the engine may take. Default: the engine's."
    )
    weight_dtype: WeightTypeSetting | None = Field(
        None, description=f"{WEIGHT_TYPES}. Default: from the config, or on a desktop the usual GGUF type."
    )
    kv_dtype: DtypeSetting | None = Field(
        None,
        description=f"The KV cache's type, such as fp8. llama.cpp: f16, {', '.join(GGUF_CACHE_DTYPES)}. "
        "Default: from the config.",
    )
    draft_dtype: WeightTypeSetting | None = Field(
        None, description="The type of the drafter's weights, as for weight_dtype. Default: from its config."
    )
    task: Annotated[Task, one_of(Task)] | None = Field(
        None, description=f"{', '.join(Task)}: which published acceptance is typical. Default: chat."
    )
    temperature: float = Field(0, ge=0, description="Of the requests. It lowers typical acceptance.")
    alpha: float | None = Field(
        None, ge=0, le=1, description="Chance that a draft token is accepted, if those before it were."
    )
    accept_length: float | None = Field(
        None,
        ge=1,
        le=MAX_DRAFT_LENGTH + 1,
        description="Measured tokens per round, the bonus token included.",
    )
    accept_rates: Rates | None = Field(
        None,
        min_length=1,
        max_length=MAX_DRAFT_LENGTH,
        description="Measured share of rounds that accept each position, as engines log it: 0.7,0.4,0.2.",
    )
    accepted_share: Share | None = Field(
        None, ge=0, le=1, description="Measured accepted / drafted tokens, at --accept-length-at."
    )
    accept_length_at: Count | None = Field(
        None, ge=1, le=MAX_DRAFT_LENGTH, description="The draft length at which acceptance was measured."
    )
    accept_p_min: Share | None = Field(
        None,
        ge=0,
        lt=1,
        description="The gate under which acceptance was measured, unless its source says. Default: p_min.",
    )
    acceptance_from: ReadOnce | None = Field(
        None, description="A metrics dump or URL, a log, a benchmark result or a specplan report."
    )
    draft_length: Count | None = Field(
        None, ge=0, le=MAX_DRAFT_LENGTH, description="Evaluate this draft length. Default: search."
    )
    p_min: Share | None = Field(
        None,
        ge=0,
        lt=1,
        description="llama.cpp: a draft ends where the drafter's confidence is below this. "
        "Default: searched with the length.",
    )
    lookup_share: Share | None = Field(
        None,
        ge=0,
        le=1,
        description="llama.cpp: the share of the replies that repeats the context in long runs, as in edits. "
        "It stacks a lookup on the drafter.",
    )
    tree_tokens: Count | None = Field(
        None, ge=2, le=MAX_DRAFT_LENGTH, description="Verify a tree of this many tokens, its root included."
    )
    tile: Count | None = Field(
        None, ge=1, le=MAX_DRAFT_LENGTH, description="Rows in an attention tile. Default: the kernel's."
    )
    exit_layer: Count | None = Field(
        None, ge=1, description="layer-skip: draft with this many layers. Default: a quarter of them."
    )
    draft_experts: Count | None = Field(
        None, ge=1, description="expert-skip: experts per token while drafting. Default: a quarter of them."
    )

    takes_arrivals: ClassVar[bool] = True
    """False for a command that works at fixed batch sizes."""

    @model_validator(mode="after")
    def _one_load(self) -> Self:
        if self.requests_per_s and not self.takes_arrivals:
            raise ValueError("only recommend, compare and capacity take requests_per_s: give batch")
        if self.requests_per_s and self.batch != 1:
            raise ValueError("batch and requests_per_s each set the load: give only one")
        return self

    @property
    def has_run(self) -> bool:
        """It is a server that exists: a deployment, its time, or a length with what that accepted."""
        one_run = self.draft_length and self.accept_length and not self.accept_length_at
        return bool(self.deployment or self.measured_time_per_token_ms or one_run)

    @property
    def acceptance_keys(self) -> list[str]:
        """Those of ACCEPTANCE_KEYS that are set."""
        return [key for key in ACCEPTANCE_KEYS if getattr(self, key) is not None]

    @field_serializer("acceptance_from", "traffic", when_used="json-unless-none")
    def _shown(self, location: str) -> str:
        return _without_query(location)

    @field_serializer("deployment", when_used="json")
    def _each_shown(self, sources: tuple[str, ...]) -> list[str]:
        return [without_secrets(_without_query(source)) for source in sources]

    @property
    def deployed(self) -> "Deployment | None":
        """What `deployment` says, once `setup.inputs.with_deployment` has read it."""
        return getattr(self.deployment, "deployment", None)

    @model_validator(mode="after")
    def _one_acceptance(self) -> Self:
        given = self.acceptance_keys
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the acceptance: give only one")
        if self.accept_length is not None:
            depth = self.accept_length_at or self.draft_length
            if not depth:
                raise ValueError(
                    "accept_length depends on the draft length that it was measured at: "
                    "give accept_length_at (--accept-length-at) too"
                )
            if self.accept_length > depth + 1:
                raise ValueError(
                    f"accept_length {self.accept_length:g} cannot come from drafts of {depth}, which give at "
                    f"most {depth + 1} tokens a round: check accept_length_at"
                )
        if self.accepted_share is not None and not (self.accept_length_at or self.draft_length):
            raise ValueError(
                "accepted_share falls as drafts get longer, so it needs the draft length that it was "
                "measured at: give accept_length_at (--accept-length-at) too"
            )
        if any(later > earlier + 0.005 for earlier, later in pairwise(self.accept_rates or ())):
            raise ValueError(
                "accept_rates cannot rise: each is the share of all rounds that accept every position up to "
                "it. If yours are conditional on the position before, give their running product"
            )
        return self
