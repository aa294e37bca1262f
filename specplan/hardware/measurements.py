"""What `profile-gpu` measured: the timing curves and their spread."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from specplan.core.dtypes import Dtype
from specplan.core.records import Record


class NvmlGpu(Record):
    """What NVML reports of one GPU or MIG slice. None means that the driver would not say."""

    name: str | None = None
    uuid: str | None = None
    driver: str | None = None
    compute_capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    peak_bandwidth_bytes_per_s: float | None = None
    """From the top memory clock and the bus width. A MIG slice has only a share of it, so none is given."""
    max_sm_clock_hz: float | None = None
    sm_clock_hz: float | None = None
    power_limit_w: float | None = None
    mig: bool = False
    processes: int | None = None
    throttling: list[str] | None = None


class TimeCurve(Record):
    """One call's median time against rows, with the interquartile range of its samples."""

    rows: Annotated[list[PositiveInt], Field(min_length=2)]
    time_s: list[PositiveFloat]
    spread_s: list[NonNegativeFloat]
    samples: PositiveInt

    @model_validator(mode="after")
    def _one_time_for_each_row(self) -> Self:
        if not len(self.rows) == len(self.time_s) == len(self.spread_s):
            raise ValueError("rows, time_s and spread_s should be lists of one length")
        if any(later <= earlier for earlier, later in pairwise(self.rows)):
            raise ValueError("rows should rise")
        return self

    def up_to(self, rows: int) -> Self:
        count = sum(one <= rows for one in self.rows)
        return self.model_copy(
            update={key: getattr(self, key)[:count] for key in ("rows", "time_s", "spread_s")}
        )


class LinearTimes(Record):
    """The runner's linear kernel for one weight type, on weights that come from memory and not a cache."""

    kernel: str
    tile_rows: PositiveInt | None = None
    """The rows after which its time steps up. None: no clear step."""
    by_weights: Annotated[dict[PositiveInt, TimeCurve], Field(min_length=2)]
    """A curve for each size of matrix, keyed by its number of weights."""


class AttentionCurves(Record):
    """The runner's attention at one load. A row is one query head of one token, so there are G(1 + D)."""

    heads: PositiveInt
    """KV heads, counted over all sequences."""
    by_context: Annotated[dict[PositiveInt, TimeCurve], Field(min_length=2)]

    def step_after(self, rows: int) -> float | None:
        """The time of `rows` + 1 over that of `rows` at the longest context, if both were measured."""
        curve = self.by_context[max(self.by_context)]
        times_s = dict(zip(curve.rows, curve.time_s, strict=True))
        return times_s[rows + 1] / times_s[rows] if {rows, rows + 1} <= times_s.keys() else None


class AttentionTimes(AttentionCurves):
    """The runner's attention with enough sequences to keep every SM busy, and with fewer."""

    head_dim: PositiveInt
    call_s: PositiveFloat
    """The time of a call with one head and almost no context."""
    kernel: str = "the runner's attention"
    tile_rows: PositiveInt | None = None
    """The tile that the kernel is built with. None where that is not known, as for PyTorch's on a CPU."""
    most_tokens: PositiveInt = 1
    """In any pass that was timed."""
    lighter_loads: list[AttentionCurves] = []
    """With few sequences, idle SMs can take a second tile at no cost, so the steps differ."""

    @property
    def loads(self) -> list[AttentionCurves]:
        """Every load that was measured, lightest first."""
        return [*self.lighter_loads, self]

    def with_smaller_tile(self, rows: int) -> "AttentionTimes":
        """The same kernel when a block holds at most `rows`. Only the times within such a tile hold."""

        def within(load: AttentionCurves) -> dict[str, object]:
            return {"by_context": {context: curve.up_to(rows) for context, curve in load.by_context.items()}}

        lighter = [load.model_copy(update=within(load)) for load in self.lighter_loads]
        return self.model_copy(update=within(self) | {"lighter_loads": lighter, "tile_rows": rows})

    @model_validator(mode="after")
    def _loads_rise(self) -> Self:
        if any(later.heads <= earlier.heads for earlier, later in pairwise(self.loads)):
            raise ValueError("the heads of lighter_loads should rise, and stay below heads")
        return self


class ExpertTimes(Record):
    """The runner's kernel for all the experts of a layer, against the rows that each expert in use gets."""

    kernel: str
    by_weights: Annotated[dict[PositiveInt, TimeCurve], Field(min_length=2)]
    """Keyed by the 16-bit weights of all the experts in use."""


class TileTimes(Record):
    """One of PyTorch's fused attention kernels, with enough heads to keep every SM busy."""

    kernel: str
    tile_rows: PositiveInt | None = None
    """The rows after which its time steps up. None: no clear step."""
    curve: TimeCurve


class RunnerCosts(Record):
    """What the runner takes beyond its linear and attention kernels, fitted on small synthetic models."""

    step_s: NonNegativeFloat = 0
    sequence_s: NonNegativeFloat = 0
    round_s: NonNegativeFloat = 0
    draft_pass_s: NonNegativeFloat = 0
    token_s: NonNegativeFloat = 0
    layer_s: NonNegativeFloat = 0
    """This field and the five above mean what they do in `engines.overheads.Overheads`."""
    activation_s_per_byte: NonNegativeFloat = 0
    """For norms, RoPE, activations and choosing a token, whose operands a CPU mostly has in cache."""
    saved_call_s: NonNegativeFloat = 0
    """The part of a linear kernel's measured call that it does not pay inside a fused layer."""
    unfused_layer_s: NonNegativeFloat = 0
    """The extra time of a layer outside the Llama family, which runs in transformers' own modules."""
    routing_s: NonNegativeFloat = 0
    """The time to choose experts, in each MoE layer."""
    expert_s: NonNegativeFloat = 0
    """The extra time for each expert in use."""
    fit_error: NonNegativeFloat = 0
    """The fit's root mean square error, as a share of each synthetic round's time."""


class Measurements(Record):
    """The evidence behind a measured profile."""

    date: str
    torch_version: str
    nvml: NvmlGpu | None = None
    """Read while the device was under load."""
    launch_s: PositiveFloat
    copy_bytes_per_s: PositiveFloat
    """Reads and writes both counted. The profile's own bandwidth is that of reading alone."""
    bandwidth_spread: NonNegativeFloat
    """The interquartile range of the read bandwidth, as a share of it."""
    probed_bytes_per_s: PositiveFloat | None = None
    """The median of the quick read that `validate` repeats, to see whether the machine is still as fast."""
    linear: Annotated[dict[Dtype, LinearTimes], Field(min_length=1)]
    attention: AttentionTimes
    tile: TileTimes | None = None
    """None on a CPU, and where PyTorch has no fused attention for the device."""
    experts: ExpertTimes | None = None
    """None where each expert runs as linear layers."""
    runner: RunnerCosts = Field(default_factory=RunnerCosts)
    eager_models: list[str] = []
    """The kinds of synthetic model that ran on a GPU without CUDA graphs."""
    warnings: list[str] = []

    @property
    def is_outdated(self) -> bool:
        """Profiles that timed no draft also timed kernels that the runner has since replaced."""
        return self.attention.most_tokens == 1
