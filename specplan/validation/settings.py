"""The settings of a validation: a scenario, and how to run it."""

import shlex
from copy import copy
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.secrets import remember_secrets
from specplan.core.setting_types import (
    Count,
    Location,
    ModelLocation,
    Share,
    WeightTypeSetting,
    as_list,
    one_of,
)
from specplan.core.settings import MAX_BATCH, MAX_DRAFT_LENGTH, MAX_TOKENS, Scenario, Settings

_SPLIT = BeforeValidator(lambda value: as_list(value, split=True))
Batches = Annotated[list[Annotated[Count, Field(ge=1, le=MAX_BATCH)]], _SPLIT]
Lengths = Annotated[list[Annotated[Count, Field(ge=1, le=MAX_DRAFT_LENGTH)]], _SPLIT]


def _words(value: Any) -> list[str]:
    """Text is split as a shell would split it, but nothing in it is expanded or run."""
    try:
        words = shlex.split(value) if isinstance(value, str) else [str(word) for word in as_list(value)]
    except ValueError as error:
        # A ValueError would have the text quoted, with any secret in it.
        raise SpecplanError(
            f"--server-command or --server-args cannot be split into arguments ({str(error).lower()}). "
            "Check its quotes."
        ) from None
    remember_secrets(words)
    return words


Words = Annotated[list[str], BeforeValidator(_words)]

CPU_NEW_TOKENS = 40
"""The default for a real model on a CPU, which keeps a run to a few minutes."""

ENGINE_ONLY_KEYS = (
    "attention_backend",
    "attention_dp",
    "backend",
    "cpu_moe_layers",
    "disaggregated",
    "draft_dtype",
    "engine_version",
    "gpu_layers",
    "kv_tokens",
    "layer_split",
)
"""Settings of a serving engine that the runner has no counterpart for."""

LAUNCH_KEYS = (
    "server_command",
    "server_args",
    "max_launches",
    "dry_run",
    "save_profile",
    "launch_dir",
    "startup_timeout_s",
)
"""Settings that mean something only with `launch`."""
_RUNNER_KEYS = ("dynamic", "audio", "device", "timed_prompts")


class DecodingSettings(Settings):
    """What to decode and how: shared by `validate` and `acceptance`."""

    prompts: Location | None = Field(
        None, description="A text file, one prompt a line, or JSONL. Default: a varied built-in set."
    )
    max_new_tokens: Count = Field(
        64,
        ge=2,
        le=MAX_TOKENS,
        description=f"New tokens for each prompt (validate on a CPU: {CPU_NEW_TOKENS}).",
    )
    temperature: float = Field(0, ge=0, description="The sampling temperature; 0 is greedy.")
    top_k: Count | None = Field(None, ge=1, description="Sample among this many of the likeliest tokens.")
    top_p: float | None = Field(
        None, gt=0, le=1, description="Sample among the likeliest tokens, up to this total probability."
    )
    seed: Count = Field(0, ge=0, lt=2**32, description="The seed for sampling and for random prompts.")
    device: str | None = Field(None, description="cpu, cuda or cuda:N. Default: the GPU, if there is one.")


def _as_in_scenario(name: str) -> Any:
    return copy(Scenario.model_fields[name])


class _PairSettings(Settings):
    model: ModelLocation = _as_in_scenario("model")
    draft: ModelLocation | None = _as_in_scenario("draft")
    method: Annotated[Method, one_of(Method)] | None = _as_in_scenario("method")
    weight_dtype: WeightTypeSetting | None = _as_in_scenario("weight_dtype")
    exit_layer: Count | None = _as_in_scenario("exit_layer")
    draft_experts: Count | None = _as_in_scenario("draft_experts")


class AcceptanceSettings(DecodingSettings, _PairSettings):
    max_prompts: Count = Field(
        100, ge=1, description="Use at most this many, spread over the categories. If given, also of replies."
    )
    replies: Location | None = Field(
        None, description="Logged conversations with their replies, to replay in place of running the target."
    )
    engine: Annotated[EngineName, one_of(EngineName)] = Field(
        EngineName.VLLM, description="With replies: the engine whose lookup to follow."
    )
    engine_version: Annotated[str, Field(coerce_numbers_to_str=True)] | None = _as_in_scenario(
        "engine_version"
    )
    served_model: str | None = Field(
        None, description="With replies: the log's name for the target, if it has several models."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.replies and self.prompts:
            raise ValueError("replies holds its own prompts: give only one of replies and prompts")
        given = sorted(self.model_fields_set & {"engine", "engine_version", "served_model"})
        if given and not self.replies:
            raise ValueError(f"{given[0]} is for a log of replies: add --replies, or leave it out")
        return self


class ValidationSettings(DecodingSettings, Scenario):
    takes_arrivals = False

    batch: Batches = Field(  # type: ignore[assignment]
        1, validate_default=True, min_length=1, description="Batch sizes to run, as 1,8."
    )
    draft_lengths: Lengths | None = Field(
        None,
        min_length=1,
        description="Lengths to run, as 3,5,15. Default: the recommended, its neighbours and the tile's.",
    )
    repeats: Count = Field(1, ge=1, le=1000, description="Times to run each prompt.")
    timed_prompts: Count | None = Field(
        None, ge=1, le=MAX_BATCH, description="How many prompts to time. Default: 8, or all of a short file."
    )
    tolerance: Share = Field(0.15, gt=0, lt=1, description="How far a prediction may miss, as 0.15 or 15%.")
    plan: Location | None = Field(None, description="Check a recommendation saved with --format json.")
    random_weights: bool = Field(
        False, description="Build the models from their configs alone, and force the acceptance."
    )
    dynamic: bool = Field(False, description="Also run with each sequence's depth chosen every round.")
    audio: Annotated[list[Location], BeforeValidator(lambda value: as_list(value))] = Field(
        [], description="Transcribe this WAV, FLAC, MP3 or Ogg file with Whisper. May be repeated."
    )
    baseline_url: Location | None = Field(
        None, description="An OpenAI-compatible server without speculation."
    )
    speculative_url: Location | None = Field(None, description="The same model, served with speculation.")
    baseline_from: Location | None = Field(None, description="A report of --baseline-url, measured earlier.")
    served_model: str | None = Field(None, description="The servers' name for the model. Default: ask them.")
    timeout_s: float = Field(120, gt=0, description="Seconds to wait for a silent server.")
    launch: bool = Field(
        False, description="Start --engine here, plain and speculative, and tune the draft length on it."
    )
    server_command: Words = Field([], description="The program to start in place of the engine's usual one.")
    server_args: Words = Field([], description='More flags for every server, as "--enforce-eager --seed 1".')
    max_launches: Count = Field(
        4, ge=2, le=64, description="The most servers to start, the plain one included."
    )
    dry_run: bool = Field(False, description="Show the prediction and the commands, and start nothing.")
    save_profile: Location | None = Field(
        None, description="Save the profile fitted to the launched engine here, for use as --gpu."
    )
    launch_dir: Location | None = Field(
        None, description="A folder for the servers' logs. Default: one in specplan's data folder."
    )
    startup_timeout_s: float = Field(1800, gt=0, description="Seconds to wait for a server to become ready.")

    @model_validator(mode="after")
    def _one_list_of_lengths(self) -> Self:
        if self.draft_length is not None and self.draft_lengths:
            raise ValueError("draft_length and draft_lengths each set the lengths to run: give only one")
        return self

    @model_validator(mode="after")
    def _one_way_to_run(self) -> Self:
        if self.launch and self.uses_server:
            raise ValueError("launch starts its own servers: leave out their addresses and baseline_from")
        changed = (key for key in LAUNCH_KEYS if getattr(self, key) != type(self).model_fields[key].default)
        if not self.launch and (key := next(changed, None)):
            raise ValueError(f"{key} is for servers that specplan starts: add --launch")
        given = next((key for key in _RUNNER_KEYS if getattr(self, key)), None)
        if given and (self.launch or self.uses_server):
            raise ValueError(f"{given} is for specplan's own runner: leave it out with a server")
        return self

    @property
    def uses_server(self) -> bool:
        return bool(self.baseline_url or self.speculative_url or self.baseline_from)

    @property
    def batches(self) -> list[int]:
        return list(dict.fromkeys(self.batch))

    @property
    def lengths(self) -> list[int]:
        """The draft lengths that the user asked to run."""
        return self.draft_lengths or ([self.draft_length] if self.draft_length else [])

    def scenario(self, batch: int | None, **changes: Any) -> Scenario:
        """The settings that the planner reads, at one batch size."""
        given = {key: getattr(self, key) for key in self.model_fields_set if key in Scenario.model_fields}
        return Scenario.parse({**given, "batch": batch, **changes})
