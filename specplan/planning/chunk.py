"""Action chunking: how many actions a robot policy must produce at once to keep up with its controller."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from specplan.core.errors import SpecplanError
from specplan.core.keywords import takes
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.records import Record, Result
from specplan.core.rows import Row
from specplan.core.setting_types import (
    Count,
    DtypeSetting,
    GpuLocation,
    ModelLocation,
    WeightTypeSetting,
    one_of,
)
from specplan.core.settings import MAX_TOKENS, Scenario, Settings
from specplan.cost.device import Array
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize
from specplan.planning import caveats, explain
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup
from specplan.speculation.round import verify_only

CHANGES_OUTPUT = (
    "Chunking, unlike speculation, changes the output: nothing verifies the later actions, and they are "
    "chosen without a new observation. The policy must be trained for its chunk size and way of decoding."
)
_USUAL_OBSERVATION = 16 * 16 + 32  # one image's patches, and an instruction
_PLACEMENT = {"model", "gpu", "engine", "tp", "weight_dtype", "kv_dtype", "memory_fraction"}


def _as_in_scenario(name: str) -> Any:
    """A field with the default and help of Scenario's. Scenario validates the value later."""
    field = Scenario.model_fields[name]
    return Field(field.default, description=field.description)


class ChunkSettings(Settings):
    model: ModelLocation = Field(
        description="The policy's language model: a config file, a folder or a hub id."
    )
    control_hz: float = Field(ge=1e-3, le=1e6, description="Actions that the controller takes each second.")
    tokens_per_action: Count = Field(ge=1, le=256, description="Tokens in one action, such as 7 for an arm.")
    observation_tokens: Count | None = Field(
        None,
        ge=1,
        le=MAX_TOKENS // 4,
        description=f"Tokens of images and text read for each chunk. Default: {_USUAL_OBSERVATION}.",
    )
    context: Count = Field(0, ge=0, le=MAX_TOKENS // 2, description="Tokens that stay cached between chunks.")
    extra_latency_ms: float = Field(
        0, ge=0, le=1e6, description="Time to add to each chunk for the vision tower, cameras and network."
    )
    max_chunk: Count = Field(128, ge=1, le=1024, description="The most actions in a chunk.")
    batch: Count = Field(1, description="Robots served at once.")
    gpu: GpuLocation | None = _as_in_scenario("gpu")
    engine: Annotated[EngineName, one_of(EngineName)] | None = _as_in_scenario("engine")
    tp: Count | None = _as_in_scenario("tp")
    memory_fraction: float | None = _as_in_scenario("memory_fraction")
    weight_dtype: WeightTypeSetting | None = _as_in_scenario("weight_dtype")
    kv_dtype: DtypeSetting | None = _as_in_scenario("kv_dtype")


class Chunk(Record):
    actions: int
    latency_s: float
    """The time from the observation to the chunk's last token."""
    actions_per_s: float
    sustains: bool
    """Whether the next chunk is ready before the robot has finished this one."""


class Decoding(Record):
    """One way to produce a chunk."""

    smallest_chunk: int | None
    """The fewest actions that sustain the control rate. None if no size in `chunks` does."""
    chunks: list[Chunk]
    """Every size from 1 up."""


class Chunking(Result):
    serial: Decoding
    one_pass: Decoding
    observation_s: float
    """The time to read the observation, which also gives the first token of a serial chunk."""
    step_s: float
    """The time of the second token of a serial chunk. Later ones take a little longer, as the cache grows."""
    model: str
    gpu: str
    tp: int
    settings: ChunkSettings
    """As given, but with `observation_tokens` set."""
    assumptions: list[str]
    warnings: list[str]

    def _table(self, data: Row) -> list[Row]:
        return [{"decoding": way, **chunk} for way in ("serial", "one_pass") for chunk in data[way]["chunks"]]


@takes(ChunkSettings)
def chunk(**settings: Any) -> Chunking:
    """The latency of each size of action chunk, for a robot policy that must keep up with its control rate.

    Example:
        plan = specplan.chunk(
            model="examples/llama-3.1-8b.json", gpu="h100", control_hz=50, tokens_per_action=7
        )
        print(plan.one_pass.smallest_chunk)
    """
    given = ChunkSettings.parse(settings)
    observed = given.observation_tokens or _USUAL_OBSERVATION
    read = given.context + observed
    placement = {key: getattr(given, key) for key in (*_PLACEMENT, "batch")}
    setup = resolve(Scenario.parse({**placement, "context": read + given.tokens_per_action}))
    if setup.target.encoder_layers:
        raise SpecplanError(
            f"{setup.target.name} has an encoder, and `chunk` costs a decoder that reads the observation "
            "itself. Give the config of the policy's decoder-only language model."
        )
    notes = setup.notes.copy()
    tokens = given.tokens_per_action * np.arange(1, _longest(given, setup, read, notes) + 1)

    observation_s = float(_first_pass_s(setup, given.context, observed, np.zeros(1))[0])
    # Step i reads the chunk's token i, and gives token i + 1.
    cached = read + np.arange(tokens[-1], dtype=float)
    steps_s = (
        np.zeros_like(cached) + verify_only(setup.server.placement, setup.target, given.batch, cached).total_s
    )
    serial = _decoding(observation_s + np.cumsum([0, *steps_s])[tokens - 1], given)
    one_pass = _decoding(_first_pass_s(setup, given.context, observed, tokens.astype(float)), given)

    caveats.note_memory(setup, explain.memory(setup, setup.predict([]), 0), notes)
    return Chunking(
        serial=serial,
        one_pass=one_pass,
        observation_s=observation_s,
        step_s=float(steps_s[0]),
        model=setup.target.name,
        gpu=setup.profile.name,
        tp=setup.layout.tp,
        settings=given.model_copy(update={"observation_tokens": observed}),
        assumptions=[*_assumptions(given), *notes.assumptions],
        warnings=[CHANGES_OUTPUT, *notes.warnings],
    )


def _longest(given: ChunkSettings, setup: Setup, read: int, notes: Notes) -> int:
    limit = setup.target.max_positions
    room = max((limit - read) // given.tokens_per_action, 1) if limit else given.max_chunk
    if room < given.max_chunk:
        notes.assume(
            "chunk-limit", f"Chunk sizes stop at {room}, where the model's {limit:,} positions run out."
        )
    return min(room, given.max_chunk)


def _first_pass_s(setup: Setup, cached: int, observed: int, slots: Array) -> Array:
    """A pass over the observation and `slots` empty action tokens, each of which gives one token."""
    tokens, batch = observed + slots, setup.batch
    # The cost model assumes causal attention, but these slots also attend to the later ones.
    seen_later = slots * (slots - 1) / 2 / tokens
    size = PassSize(batch, tokens, cached + seen_later, logits=np.maximum(slots, 1))
    overheads = setup.server.placement.serving.overheads
    total_s = forward(setup.server.placement, setup.target, size).total_s
    return np.asarray(total_s + overheads.step_s + batch * overheads.sequence_s)


def _decoding(model_s: Array, given: ChunkSettings) -> Decoding:
    chunks = [
        Chunk(
            actions=actions,
            latency_s=latency_s,
            actions_per_s=actions / latency_s,
            sustains=actions / latency_s >= given.control_hz,
        )
        for actions, latency_s in enumerate((model_s + given.extra_latency_ms / 1e3).tolist(), start=1)
    ]
    return Decoding(smallest_chunk=next((one.actions for one in chunks if one.sustains), None), chunks=chunks)


def _assumptions(given: ChunkSettings) -> list[str]:
    assumed = ["The next chunk is computed while the robot executes this one, and every action is used."]
    if given.observation_tokens is None:
        assumed.append(
            f"An observation is {_USUAL_OBSERVATION} tokens: one image of 16 × 16 patches and a short "
            "instruction (--observation-tokens)."
        )
    if not given.extra_latency_ms:
        assumed.append(
            "Only the language model is costed. A vision tower, a diffusion or flow action head, cameras and "
            "the network are not: add their time with --extra-latency-ms."
        )
    return assumed
