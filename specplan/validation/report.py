"""The report of a validation, from our runner or from a serving engine."""

from enum import StrEnum
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, field_serializer

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.records import Record, Result
from specplan.core.settings import Scenario
from specplan.engines.plan import EngineSettings

AcceptanceOrigin = Literal["measured", "given", "typical", "forced", "in-sample"]
REQUESTS = "Requests"
"""The condition that a report on servers has, and that two must share for their timings to be compared."""


class Verdict(StrEnum):
    CONFIRMED = "confirmed"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"


class Divergence(Record):
    """The first place where a speculative output left the plain one."""

    prompt: int
    position: int
    """Counted from 0 among the new tokens, or among the characters of a server's text.

    Against a stored baseline, it is rounded down to a multiple of 32."""
    logit_gap: float | None = None
    """Between the two tokens, under the target. None where the logits cannot be seen."""
    near_tie: bool | None = None
    """The gap is within what rounding moves, so that either token is the target's own."""


class RequestShape(Record):
    """The mean lengths of the requests in a load test. The prompt leaves out any cached prefix."""

    prompt_tokens: int
    output_tokens: int


class Latency(Record):
    """What a user of a loaded server sees, beside its prediction."""

    time_per_token_s: float
    predicted_time_per_token_s: float
    time_to_first_token_s: float
    predicted_time_to_first_token_s: float


class Baseline(Record):
    """Plain decoding at one batch size. Rates are for the whole batch, and leave prefill out.

    In a load test, which has a `shape`, the times and rates here and in its runs are those of whole
    requests: a step is a request's time over its output tokens.
    """

    batch: int
    context: int
    """Mean tokens cached for each sequence while it was timed."""
    tokens_per_s: float
    step_s: float
    predicted_step_s: float | None = None
    step_samples_s: list[float] = []
    prefill_s: float | None = None
    """Mean time to the first token."""
    outputs: list[list[int]] = []
    texts: list[str] = []
    """In place of `outputs`, from a server."""
    reply_hashes: list[str] = []
    """Of a server's texts, for a later run to compare with."""
    shape: RequestShape | None = None
    latency: Latency | None = None


class Run(Record):
    """Speculative decoding at one batch size and draft length, beside its prediction."""

    batch: int
    draft_length: int
    """The longest allowed, where `dynamic` is true."""
    dynamic: bool = False
    verdict: Verdict
    predicted_speedup: float
    predicted_range: tuple[float, float] | None = None
    """The plan's own 80% range. None at dynamic depth."""
    measured_speedup: float
    measured_range: tuple[float, float] | None
    """A 95% interval for these prompts. None where one sample cannot show the noise."""
    predicted_accept_length: float | None
    """None at dynamic depth, as is `predicted_round_s`."""
    accept_length: float | None
    """Tokens per round and sequence. None where a server does not say."""
    predicted_round_s: float | None
    round_s: float | None
    acceptance_factor: float | None
    cost_factor: float | None
    """Measured speedup = predicted speedup x acceptance_factor x cost_factor."""
    tokens_per_s: float
    speedup_samples: list[float] = []
    prefill_s: float | None = None
    acceptance: MeasuredAcceptance | None = None
    divergences: list[Divergence] = []
    outputs: list[list[int]] = []
    """New token ids for each prompt."""
    texts: list[str] = []
    latency: Latency | None = None
    """In a load test."""

    @property
    def error(self) -> float:
        """How far the prediction lies above the measurement, as a share of it."""
        return self.predicted_speedup / self.measured_speedup - 1


class TileStep(Record):
    """The time to verify the longest draft that fits one attention tile, and a draft one token longer."""

    batch: int
    tile_rows: int
    group_size: int
    draft_length: int
    """The tile's length. The `next_` times are for one token more."""
    verify_s: float
    next_verify_s: float
    predicted_verify_s: float
    predicted_next_verify_s: float
    measured_step: float
    """next_verify_s / verify_s."""
    measured_range: tuple[float, float] | None
    """A 95% interval for `measured_step`."""
    predicted_step: float
    even_step: float
    """What the ratio would be with no tile: one more token at the mean cost of the tokens before it."""
    seen: bool | None
    """Whether the step is clearly larger than `even_step`. None if the noise hides the answer."""


class Bandwidth(Record):
    """A quick read of memory between our runner's turns, which shows whether the machine kept its speed."""

    samples_bytes_per_s: list[float]
    profiled_bytes_per_s: float | None
    """The same read while the profile was measured, if the profile holds it."""


class EnginePrediction(Record):
    """The speedup predicted for a serving engine on the same GPU, beside the one for our runner."""

    engine: EngineName
    batch: int
    draft_length: int
    kernel: str
    """The engine's default attention kernel."""
    speedup: float
    runner_speedup: float


class Transcript(Record):
    """What plain decoding wrote for a file, or for a clip of up to 30 s from one."""

    file: str
    start_s: float
    duration_s: float
    text: str = ""


class WholeClip(Record):
    """The mean time for a clip of audio, from its samples to its last token. Length 0 is plain decoding."""

    batch: int
    draft_length: int
    predicted_encoders_s: float
    encoders_s: float
    """All that comes before decoding: features, encoders, their projection into the cache, the prompt."""
    predicted_total_s: float
    total_s: float


class Speech(Record):
    transcripts: list[Transcript]
    whole_clip: list[WholeClip]
    """At each batch size, plain decoding comes first."""


class Launch(Record):
    """One server that specplan started, or that a dry run would start. Length 0 is plain decoding."""

    command: str
    draft_length: int
    log: str | None = None
    startup_s: float | None = None
    kv_tokens: int | None = None
    """The KV capacity that the server reported."""
    failure: str | None = None
    engine_version: str | None = None
    """As the server gave it."""
    resumed: bool = False
    """An earlier, unfinished run measured it, or some of it."""


class Speedup(Record):
    """The speedup at one batch size and draft length. Length 0 is plain decoding."""

    batch: int
    draft_length: int
    speedup: float


class KeptAcceptance(Result):
    """A file for `--acceptance-from`, saved whether or not the user saves the report."""

    acceptance: MeasuredAcceptance


class Validation(Result):
    """Replies (`outputs`, `texts` and a transcript's `text`) are in memory only. Version 1 saved them."""

    schema_version: int = 2
    verdict: Verdict
    reason: str
    """One sentence on what set the verdict."""
    lossless: bool | None
    """None where outputs cannot be compared: under sampling or forced acceptance, or with no baseline."""
    recommended_draft_length: int | None
    """At the first batch size, as is `baseline_tokens_per_s`."""
    baseline_tokens_per_s: float
    tolerance: float
    method: Method | None
    acceptance_origin: AcceptanceOrigin
    """Where the prediction's acceptance came from. `measured` means on prompts that were not timed."""
    acceptance: MeasuredAcceptance | None = None
    """What the timed runs showed, at their longest fixed draft length."""
    scenario: Scenario
    """The settings that the prediction was made for, at the first batch size."""
    conditions: dict[str, str] = {}
    """What a reader needs to repeat it, as label and text: device, kernel, prompts, versions."""
    baselines: list[Baseline]
    runs: list[Run]
    tile_steps: list[TileStep] = []
    """One for each batch size at which the lengths on both sides of the tile's edge were run."""
    engine_predictions: list[EnginePrediction] = []
    """After a run of our runner on a GPU, at the length that was predicted to be fastest."""
    attention_kernel: str | None = None
    """The kernel that our runner used."""
    experts_kernel: str | None = None
    """The same for an MoE's experts."""
    graphs: bool | None = None
    """Whether every run replayed CUDA graphs. None on a CPU and for a server."""
    bandwidth: Bandwidth | None = None
    speech: Speech | None = None
    launches: list[Launch] = []
    best_draft_length: int | None = None
    """After launches: the best length as measured. Under a schedule, that of the first batch size."""
    best_lengths: list[Speedup] = []
    """The same for each batch size, with its measured speedup."""
    engine_settings: EngineSettings | None = None
    """What to paste to serve with `best_lengths`."""
    estimates: list[Speedup] = []
    """From the fit to the launches. In a dry run, the first prediction."""
    fitted_profile: str | None = None
    """Where the profile with this deployment's fitted costs was saved."""
    saved_acceptance: str | None = None
    """Where `acceptance` was saved, for `--acceptance-from`."""
    drift: float | None = None
    """The share by which the machine's speed may differ between launches. It widens every interval."""
    interrupted: str | None = None
    """Why it stopped early. What had been measured by then is kept."""
    assumptions: list[str] = []
    warnings: list[str] = []

    main_table = ("runs", "baselines")

    @field_serializer("baselines", "runs", "speech", mode="wrap")
    def _without_replies(self, value: Any, serialize: SerializerFunctionWrapHandler) -> Any:
        data = serialize(value)
        if data and self.schema_version > 1:
            for row in data.get("transcripts", ()) if isinstance(data, dict) else data:
                for key in ("outputs", "texts", "text"):
                    row.pop(key, None)
        return data

    def baseline_of(self, run: Run) -> Baseline:
        return next(baseline for baseline in self.baselines if baseline.batch == run.batch)
