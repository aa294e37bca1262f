"""What `recommend` returns. Times are in seconds, sizes in bytes, and both are for one GPU."""

from typing import Any, Literal

from pydantic import TypeAdapter, model_validator

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.core.names import Origin
from specplan.core.records import Record, Result
from specplan.core.rows import Row
from specplan.core.settings import Scenario
from specplan.core.traffic import Traffic
from specplan.engines.plan import EngineSettings

Interval = tuple[float, float]
"""80% of runs fall inside it."""


class Tile(Record):
    rows: int
    group_size: int | None
    """G as the kernel sees it on one GPU: 1 where it does not pack. None for a model with no attention."""
    draft_length: int | None
    """floor(rows / group_size) − 1, at least 0."""
    utilization: float | None
    """Verified rows over padded rows, at the plan's draft length."""
    origin: Origin | Literal["given", "engine"]
    kernel: str
    packs: bool
    of: Literal["attention", "linear layers"] = "attention"
    """llama.cpp's tile is that of its linear layers. Its rows are tokens, and `group_size` is the batch."""


class Ridge(Record):
    """Where the linear layers' arithmetic takes as long as reading their weights."""

    rows: int
    draft_length: int
    """floor(rows / batch) − 1, at least 0."""


class RooflinePoint(Record):
    """Useful FLOPs, over the least bytes that must move and over the predicted time."""

    flops_per_byte: float
    flops_per_s: float


class RooflineStep(Record):
    """One pass of the target over `tokens` in each sequence."""

    tokens: int
    whole: RooflinePoint
    parts: dict[str, RooflinePoint]


class RooflineChart(Record):
    bandwidth_bytes_per_s: float
    flops_per_s: dict[Dtype, float]
    """For the types that the target multiplies in, slowest first."""
    origin: Origin
    plain: RooflineStep
    verify: RooflineStep
    """At `draft_length`, or at the shortest draft where that is 0."""


class Candidate(Record):
    draft_length: int
    verified_tokens: int
    accept_length: float | None = None
    draft_s: float
    verify_s: float
    round_s: float
    """Drafting, verifying, the engine's overhead, and any wait for room in the cache."""
    speedup: float | None = None
    speedup_range: Interval | None = None
    decode_speedup: float | None = None
    decode_speedup_range: Interval | None = None
    break_even_accept_length: float
    """The round over a plain step."""


class TimeShare(Record):
    part: str
    time_s: float
    bound: Literal["memory", "compute", "latency"] | None = None


class Memory(Record):
    fits: bool
    """The weights, and the cache of the whole batch at its context."""
    kv_tokens: int
    """Cache capacity beside the drafter, in tokens of sequences of the scenario's context."""
    baseline_kv_tokens: int
    weight_bytes: int
    drafter_bytes: int
    available_bytes: int
    host_bytes: int = 0
    """The RAM for the weights that are offloaded, and for their layers' cache."""


class Acceptance(Record):
    """One curve in the four spellings that engines use."""

    source: str
    origin: Origin
    draft_length: int
    """The depth that the figures are for: where it was measured, else the plan's."""
    alpha: float
    """The constant chance that gives the same accept length."""
    accepted_per_drafted: float
    accept_length: float
    per_position: list[float]
    drafting_share: float = 1.0
    """The share of steps that have a draft. The other figures describe only those steps."""
    drafting_share_known: bool = True
    guessed: bool = False
    """It is typical of published results: the user gave none."""
    looks_broken: bool = False
    """It shows a fault in the drafter's setup, which a warning names."""


class MethodGain(Record):
    """What `recommend` gives with only this method added."""

    method: Method
    draft: str | None = None
    """The hub id of a published drafter."""
    draft_length: int
    p_min: float = 0.0
    # A stored plan of version 1 lacks some of these.
    assumed: bool | None = None
    """The method needs a drafter, and its usual shape stands in for one."""
    third_party: bool | None = None
    """`draft` is not from the model's publisher, an engine's project or a known vendor."""
    accept_length: float | None = None
    speedup: float | None = None
    speedup_range: Interval | None = None
    decode_speedup: float | None = None
    decode_speedup_range: Interval | None = None
    chat_speedup: float | None = None
    tp: int | None = None
    gpus: int | None = None
    """Those that this method is planned on, which may be more than the model needs alone."""
    fits: bool | None = None
    max_requests_per_s: float | None = None


class EndToEnd(Record):
    """One request among others, whose prompts are prefilled between its tokens.

    A server that cannot carry the arrivals has no times.
    """

    prompt_tokens: int
    """With those that hit the prefix cache."""
    output_tokens: int
    prefill_s: float | None
    """What prefill adds to a request without speculation: its own prompt's, and the others'."""
    baseline_request_s: float | None
    request_s: float | None
    speedup: float | None
    """Of the whole request, its waits included."""
    # A plan that an earlier release stored lacks these. Those with speculation need an acceptance too.
    speedup_range: Interval | None = None
    time_per_token_s: float | None = None
    baseline_time_per_token_s: float | None = None
    time_to_first_token_s: float | None = None
    """As the client sees it: the front end, the steps that it misses, any queue, and the prefill."""
    baseline_time_to_first_token_s: float | None = None
    time_per_token_p99_s: float | None = None
    """Of the requests, each taken at its own mean."""
    baseline_time_per_token_p99_s: float | None = None
    time_to_first_token_p99_s: float | None = None
    baseline_time_to_first_token_p99_s: float | None = None
    tokens_per_s_per_gpu: float | None = None
    """Output tokens. GPUs that only prefill are counted."""
    baseline_tokens_per_s_per_gpu: float | None = None
    prefill_gpus: float | None = None
    """The further GPUs that a disaggregated deployment needs."""
    # These are for a load that is given as `requests_per_s`.
    concurrency: float | None = None
    """The mean number of requests in flight."""
    baseline_concurrency: float | None = None
    max_requests_per_s: float | None = None
    """The greatest rate that the server carries."""
    baseline_max_requests_per_s: float | None = None


class Current(Record):
    """The speculation that the user's server has now, under the plan's load."""

    method: Method | None
    """None where only metrics were given, which do not name it."""
    draft: str | None
    """As the server names it."""
    draft_length: int
    p_min: float = 0.0
    speedup: float | None
    """Over plain decoding. None where the server's drafter cannot be costed."""
    speedup_range: Interval | None = None
    best_draft_length: int | None = None
    """For this drafter, which need not be the plan's."""
    break_even_batch: int | None = None
    is_replaced: bool = False
    """The plan is for another drafter."""


class Finding(Record):
    key: str
    text: str
    """The evidence, then the remedy."""


class Measured(Record):
    """A time on the user's server, beside what was predicted before it corrected the plan."""

    source: str
    per: Literal["token", "token with prefill", "round"]
    time_s: float
    predicted_s: float
    batch: int
    draft_length: int
    gave_load: bool
    """Nothing else gave the batch, so it was chosen to explain this time."""
    explained: bool
    """The gap is within our usual error. If not, the ranges are wider."""
    time_to_first_token_s: float | None = None
    predicted_time_to_first_token_s: float | None = None


class Working(Record):
    """The figures from which one server's answer follows. Each means what it does in a `Recommendation`."""

    chosen: Candidate
    baseline_step_s: float
    breakdown: list[TimeShare]
    baseline_breakdown: list[TimeShare]
    end_to_end: EndToEnd | None
    memory: Memory
    sources: dict[str, str]


_SPEEDUP_KEYS = ("speedup", "speedup_range")


def without_speeds(row: Row) -> Row:
    """The row of a setup that does not run."""
    return {key: None if "speedup" in key or "tokens_per_s" in key else value for key, value in row.items()}


def is_version_1(data: Any) -> bool:
    return isinstance(data, dict) and data.get("schema_version") == 1


def as_decode_speedup(stored: Any, *, keep: bool) -> Any:
    """A record of version 1 with its speedup under today's name. With `keep`, it is the requests' too."""
    if not isinstance(stored, dict):
        return stored
    moved = {f"decode_{key}": stored.get(key) for key in _SPEEDUP_KEYS}
    return stored | moved | ({} if keep else dict.fromkeys(_SPEEDUP_KEYS))


class Recommendation(Result):
    schema_version: int = 2
    draft_length: int
    p_min: float = 0.0
    """The gate: a draft ends before `draft_length` where the drafter's confidence is below it."""
    basis: Literal["hardware", "speedup"]
    reason: str
    """What set the answer."""
    speedup: float | None
    """Of whole requests where the load has a shape. None on the hardware basis, and with no acceptance."""
    speedup_range: Interval | None
    decode_speedup: float | None
    """Of decoding alone."""
    decode_speedup_range: Interval | None
    chat_speedup: float | None = None
    """Above batch 1 with no shape: what the same server and length gain on the `chat` workload."""
    baseline_step_s: float
    tile: Tile
    ridge: Ridge
    roofline: RooflineChart
    candidates: list[Candidate]
    breakdown: list[TimeShare]
    """A round at `draft_length`. At 0, a plain step."""
    baseline_breakdown: list[TimeShare] = []
    break_even_batch: int | None
    """The batch from which this length (1, if the answer is 0) loses. None if no searched batch does."""
    memory: Memory
    method: Method | None
    draft: str | None = None
    """A hub id or a path. None for an assumed drafter, and for one that needs no checkpoint."""
    drafter: str | None
    """In words."""
    hypothetical: bool = False
    """The method needs layers that the model does not have."""
    obstacle: str | None = None
    """Why the drafter cannot work with this target or engine. There is then no speedup and no command."""
    acceptance: Acceptance | None
    methods: list[MethodGain]
    """On the hardware basis."""
    end_to_end: EndToEnd | None
    engine_settings: EngineSettings | None
    diff: str | None = None
    """For a deployment that starts the server: the patch, which is empty where nothing needs to change."""
    bench_command: str | None = None
    """For llama.cpp: the command whose output `calibrate` takes, so that plans follow this machine."""
    bench_first: bool = False
    """The device may have cliffs that only that command finds."""
    traffic: Traffic | None = None
    current: Current | None = None
    """None unless the deployment already speculates."""
    findings: list[Finding] = []
    """What holds that speculation back, the likeliest cause first."""
    measured: Measured | None = None
    model: str
    gpu: str
    gpus: int
    """Those of one server."""
    tp: int
    scenario: Scenario
    sources: dict[str, str] = {}
    """Where each input came from."""
    assumptions: list[str]
    """First come those that could move the answer most."""
    warnings: list[str]

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        """There `speedup` was that of decoding alone, and only `end_to_end` had that of whole requests."""
        if not is_version_1(data):
            return data
        whole = data.get("end_to_end")
        planned = {key: whole.get(key) for key in _SPEEDUP_KEYS} if isinstance(whole, dict) else None

        def rows(key: str) -> Any:
            listed = data.get(key)
            return (
                [as_decode_speedup(row, keep=not whole) for row in listed]
                if isinstance(listed, list)
                else listed
            )

        scenario = Scenario.model_validate(data.get("scenario"))
        migrated = as_decode_speedup(data, keep=True) | (planned or {})
        migrated |= {"candidates": rows("candidates"), "methods": rows("methods"), "schema_version": 2}
        return migrated | {"gpus": TypeAdapter(int).validate_python(data.get("tp")) * scenario.layer_split}

    @property
    def failure(self) -> str | None:
        if self.obstacle or not self.memory.fits:
            return self.obstacle or "This setup does not fit in memory."
        return "This server cannot carry the request rate." if self.overloaded else None

    @property
    def overloaded(self) -> bool:
        request, rate = self.end_to_end, self.scenario.requests_per_s
        most = request and (request.max_requests_per_s or request.baseline_max_requests_per_s)
        return bool(rate and most and rate >= most)

    @property
    def at_fixed_batch(self) -> Scenario:
        """The scenario with its arrivals replaced by the requests that they keep in flight."""
        request = self.end_to_end
        if not (request and self.scenario.requests_per_s):
            return self.scenario
        batch = max(round(request.concurrency or request.baseline_concurrency or 1), 1)
        return self.scenario.model_copy(update={"requests_per_s": None, "batch": batch})

    def _table(self, data: Row) -> list[Row]:
        return [one if one["fits"] else without_speeds(one) for one in data["methods"]] or data["candidates"]

    @property
    def working(self) -> Working:
        return Working(**{key: getattr(self, key) for key in Working.model_fields})

    @property
    def chosen(self) -> Candidate:
        return next(one for one in self.candidates if one.draft_length == self.draft_length)
