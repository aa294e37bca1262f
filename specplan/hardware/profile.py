"""The profile of a device: a few named numbers, each with its origin."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from specplan.core.names import ComputeBackend, Origin
from specplan.core.records import Record, Result, without_nulls
from specplan.core.rows import Row
from specplan.core.setting_types import DtypeSetting
from specplan.hardware.engine_fit import EngineFit
from specplan.hardware.kernel_fit import KernelFit
from specplan.hardware.measurements import Measurements
from specplan.hardware.pass_curve import PassCurve

APPLE = "apple"
NODE_GPUS = 8


class Quantity(Record):
    value: Annotated[float, Field(gt=0)]
    origin: Origin

    @model_validator(mode="before")
    @classmethod
    def _bare_number(cls, data: Any) -> Any:
        """`sm_count: 132` does not say where it came from."""
        is_number = isinstance(data, int | float | str) and not isinstance(data, bool)
        return {"value": data, "origin": Origin.ASSUMED} if is_number else data


def _within(low: float, high: float, unit: str) -> AfterValidator:
    """Catches a figure that was copied from a datasheet in GB or TFLOP/s."""

    def check(quantity: Quantity) -> Quantity:
        if not low <= quantity.value <= high:
            raise ValueError(f"it should be in {unit}, from {low:g} to {high:g}")
        return quantity

    return AfterValidator(check)


def _capability(value: Any) -> Any:
    """9.0, "9.0" and "sm_90" all mean [9, 0]."""
    match = re.fullmatch(r"(\d{1,2})(?:\.(\d))?|sm_?(\d{1,2})(\d)", str(value).lower())
    return (match[1] or match[3], match[2] or match[4] or 0) if match else value


def _stated(rates: Any) -> Any:
    """A null rate is a type that the device lacks."""
    return (
        {key: rate for key, rate in rates.items() if rate is not None} if isinstance(rates, dict) else rates
    )


_Count = Annotated[Quantity, _within(1, 2**20, "plain units")]
_Bytes = Annotated[Quantity, _within(2**14, 1e16, "bytes (80 GiB is 85899345920)")]
_BytesPerS = Annotated[Quantity, _within(1e6, 1e18, "bytes a second (3,350 GB/s is 3.35e+12)")]
_FlopsPerS = Annotated[Quantity, _within(1e6, 1e21, "FLOPs a second (989 TFLOP/s is 9.89e+14)")]


class Profile(Result):
    """A datasheet rate is a peak, of which kernels reach a part. A measured rate is what was reached."""

    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
    kind: Literal["gpu", "cpu"] = "gpu"
    source: str = ""
    nvml_name: str | None = None
    """A regular expression for the name that NVML reports."""
    compute_capability: Annotated[tuple[int, int], BeforeValidator(_capability)] | None = None
    architecture: Annotated[str, Field(pattern=rf"^({APPLE}|gfx[0-9a-f]{{3,4}}|xe[23]?)$")] | None = None
    """For a GPU that is not NVIDIA's: apple, AMD's target, such as gfx1100, or Intel's xe or xe2."""
    sm_count: _Count
    """Streaming multiprocessors, compute units, Apple's or Intel's GPU cores, or a CPU's threads."""
    clock_hz: Annotated[Quantity, _within(1e8, 1e11, "hertz (2.5 GHz is 2.5e+9)")] | None = None
    memory_bytes: _Bytes
    unified_memory: bool = False
    """The CPU shares this memory."""
    bandwidth_bytes_per_s: _BytesPerS
    inline_ecc: bool = False
    """Check bits share the memory bus, as on data-centre cards with GDDR6."""
    flops_per_s: Annotated[dict[DtypeSetting, _FlopsPerS], Field(min_length=1), BeforeValidator(_stated)]
    """Dense matrix rates."""
    l2_bytes: _Bytes | None = None
    nvlink_bytes_per_s: _BytesPerS | None = None
    nvlink_gpus: Annotated[int, Field(ge=2, le=1024)] = 8
    """The most GPUs that NVLink joins: 2 where it needs a bridge."""
    pcie_bytes_per_s: _BytesPerS | None = None
    peer_to_peer: bool = True
    """One card reaches another's memory. GeForce cards do so only with an NVLink bridge."""
    node_gpus: Annotated[int, Field(ge=1, le=1024)] = NODE_GPUS
    """The most GPUs in one machine. A network joins any more, unless NVLink does."""
    tile_rows: _Count = Field(default_factory=lambda: Quantity(value=128, origin=Origin.ASSUMED))
    kernels: KernelFit | None = None
    measurements: Measurements | None = None
    engine_fits: list[EngineFit] | None = None
    """At most one for each engine."""
    pass_curves: list[PassCurve] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return without_nulls(cls, data)

    def __hash__(self) -> int:
        return hash(self.name)  # its other fields hold dicts

    @property
    def is_amd(self) -> bool:
        return (self.architecture or "").startswith("gfx")

    @property
    def timed_backend(self) -> ComputeBackend | None:
        return next((curve.backend for curve in self.pass_curves or () if curve.backend), None)

    @property
    def is_radeon(self) -> bool:
        """AMD's graphics targets start at gfx1000. Its data-centre GPUs are gfx9."""
        return (self.architecture or "").startswith("gfx1")

    @property
    def is_arc(self) -> bool:
        return (self.architecture or "").startswith("xe")

    def _table(self, data: Row) -> list[Row]:
        curves = ("kernels", "measurements", "engine_fits", "pass_curves", "schema_version")
        return [{key: value for key, value in data.items() if key not in curves}]


def usual_cpu(threads: int, bandwidth_bytes_per_s: float = 50e9, memory_bytes: float = 64 * 2**30) -> Profile:
    """A CPU that was not profiled, at 50 GFLOP/s a thread. Every figure counts as assumed."""
    return Profile.model_validate(
        {
            "name": "cpu",
            "kind": "cpu",
            "sm_count": threads,
            "memory_bytes": memory_bytes,
            "bandwidth_bytes_per_s": bandwidth_bytes_per_s,
            "flops_per_s": {"fp32": 50e9 * threads},
        }
    )
