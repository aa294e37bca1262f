"""The scenario's settings, which serve as flags, YAML keys and Python keywords, and their value types."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WrapValidator, field_serializer, model_validator

from specplan.core.dtypes import (
    GGUF_CACHE_DTYPES,
    PLAIN_DTYPES,
    Dtype,
    WeightType,
    parse_dtype,
    parse_weight_type,
)
from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.gguf_types import MIXES
from specplan.core.inline_config import InlineConfig, inline_config
from specplan.core.methods import Method
from specplan.core.names import ComputeBackend, EngineName, Task, Workload
from specplan.core.records import Record, without_nulls
from specplan.core.secrets import without_secrets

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

_WEIGHT_TYPES = f"{', '.join(PLAIN_DTYPES)}, or a GGUF type such as Q4_K_M, IQ4_XS or UD-Q4_K_XL"


def as_list(value: Any, *, split: bool = False) -> list[Any]:
    """One value, a collection of values or None, as a list.

    With `split`, text is also cut at commas and spaces: use it for numbers and names, never for paths.
    """
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Record)
    items = list(value) if several else [value]
    if not split:
        return items
    return [part for item in items for part in (_split(item) if isinstance(item, str) else [item])]


def _split(text: str) -> list[str]:
    for word in re.findall(r"\d+(?:,\d+)+", text):
        if number := _with_thousands_separator(word):
            raise SpecplanError(
                f"{number} could be one number or two. Write {number.replace(',', '')} for one, "
                f'or "{number.replace(",", ", ")}" for two.'
            )
    return re.findall(r"[^,\s]+", text)


def _with_thousands_separator(word: str) -> str | None:
    """The part of a comma-separated `word` that may be a single number, such as 1,536.

    A pair that ends in a power of two (64,128) is a list, and so is a pair within a rising run (1,8,100).
    """
    parts = word.split(",")
    for index, (left, right) in enumerate(pairwise(parts)):
        if len(left) > 2 or len(right) != 3 or right in ("128", "256", "512"):
            continue
        falls = index > 0 and float(parts[index - 1]) >= float(left)
        if len(parts) == 2 or falls or right.startswith("0"):
            return f"{left},{right}"
    return None


ALL_LAYERS = 999
"""More than any model has."""


def _count(value: Any) -> Any:
    """Whole numbers as people type them: 32k, 1M, "4096.0", 1e3."""
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?(?:e\+?\d{1,2})?)\s*([km]?)", value.strip().lower())
        if match:
            return float(match[1]) * {"": 1, "k": 1024, "m": 1024**2}[match[2]]
    return value


def _layers(value: Any) -> Any:
    return ALL_LAYERS if value in ("all", "-1", -1) else value


def _text(value: Any) -> Any:
    if type(value) is int:  # YAML reads `gpu: 4090` as a number
        return str(value)
    if isinstance(value, Record):
        raise ValueError(
            "it should be a name or a path. Write its model_dump_json() to a file, and give that"
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _model(value: Any, as_location: Callable[[Any], str]) -> str:
    return inline_config(value) or as_location(value)


class InlineProfile(str):
    """A device's name that carries its profile, so that it can go wherever a GPU's location goes."""

    profile: Record

    def __eq__(self, other: object) -> bool:
        """Two profiles of one name, such as a fitted one and its original, stay apart."""
        return isinstance(other, InlineProfile) and self.profile == other.profile

    __hash__ = str.__hash__


def _gpu(value: Any, as_location: Callable[[Any], str]) -> str:
    if isinstance(value, InlineProfile):
        return value
    if isinstance(value, Record) and "sm_count" in type(value).model_fields:  # core cannot import Profile
        named = InlineProfile(dict(value)["name"])
        named.profile = value
        return named
    return as_location(value)


class ReadLocation(str):
    """A location that carries what was read there, so that a pipe or a server is read only once."""

    content: Any


def _once(value: Any, as_location: Callable[[Any], str]) -> str:
    return value if isinstance(value, ReadLocation) else as_location(value)


def _sources(value: Any, as_locations: Callable[[Any], tuple[str, ...]]) -> tuple[str, ...]:
    return value if hasattr(value, "deployment") else as_locations(as_list(value))


def _without_query(location: str) -> str:
    """Drop a URL's query, which may hold a token, because reports get shared."""
    return re.sub(r"(?is)^(\s*https?://[^?#]*).*", r"\1", location)


def _model_as_given(location: str) -> Any:
    return location.config if isinstance(location, InlineConfig) else location


def _share(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a share, such as 0.15 or 15%")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?\s*%", value.strip()):
        return float(value.strip().removesuffix("%")) / 100
    return value


def _rates(value: Any) -> Any:
    """Shares as an engine logs them: "0.7, 0.4, 0.2", with or without brackets."""
    return re.findall(r"[^,\s()\[\]]+", value) if isinstance(value, str) else as_list(value)


def _dtype(value: Any) -> Any:
    return (parse_dtype(value) or value) if isinstance(value, str) else value


def _weight_type(value: Any) -> WeightType:
    if parsed := parse_weight_type(str(value)):
        return parsed
    hint = did_you_mean(str(value), map(str, PLAIN_DTYPES)) or did_you_mean(str(value).upper(), MIXES)
    raise ValueError(f"it should be one of {_WEIGHT_TYPES}.{hint}")


def one_of(names: type[StrEnum]) -> BeforeValidator:
    """Accept a member of `names` in any case and with any separators, and suggest one for a typo."""

    def bare(text: str) -> str:
        return re.sub(r"[-_. ]", "", text.lower())

    def match(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        for name in names:
            if bare(name) == bare(value):
                return name
        with suppress(ValueError):
            return names(value)  # the enum may know other names for its members
        raise ValueError(f"it should be one of {', '.join(names)}.{did_you_mean(value, map(str, names))}")

    return BeforeValidator(match)


Count = Annotated[int, BeforeValidator(_count)]
Location = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
ModelLocation = Annotated[Location, WrapValidator(_model), PlainSerializer(_model_as_given)]
"""Where a model's config is. From Python it may also be a dict or a transformers config."""
GpuLocation = Annotated[Location, WrapValidator(_gpu)]
"""A GPU's name or profile file. From Python it may also be a profile."""
ReadOnce = Annotated[Location, WrapValidator(_once)]
Sources = Annotated[tuple[Location, ...], WrapValidator(_sources)]
"""Those of a deployment. Once read they are `ReadSources`."""
Share = Annotated[float, BeforeValidator(_share)]
"""A share of something, written as 0.15 or as 15%."""
Rates = Annotated[tuple[Annotated[Share, Field(ge=0, le=1)], ...], BeforeValidator(_rates)]
DtypeSetting = Annotated[Dtype, one_of(Dtype), BeforeValidator(_dtype)]  # the last validator runs first
WeightTypeSetting = Annotated[WeightType, BeforeValidator(_weight_type)]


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
    gpu_layers: Annotated[Count, BeforeValidator(_layers)] | None = Field(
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
        None, description=f"{_WEIGHT_TYPES}. Default: from the config, or on a desktop the usual GGUF type."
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
