"""The profile of a device: a few named numbers, each with its origin."""

from typing import Annotated, Literal

from pydantic import Field

from specplan.core.dtypes import Dtype
from specplan.core.names import Origin
from specplan.core.records import Record, Result
from specplan.hardware.kernel_fit import KernelFit
from specplan.hardware.measurements import Measurements


class Quantity(Record):
    value: Annotated[float, Field(gt=0)]
    origin: Origin


class Profile(Result):
    """A datasheet rate is a peak, of which kernels reach a part. A measured rate is what was reached."""

    name: str
    kind: Literal["gpu", "cpu"] = "gpu"
    source: str = ""
    nvml_name: str | None = None
    """A regular expression for the name that NVML reports."""
    compute_capability: tuple[int, int] | None = None
    sm_count: Quantity
    """Streaming multiprocessors, compute units, or a CPU's threads."""
    memory_bytes: Quantity
    bandwidth_bytes_per_s: Quantity
    inline_ecc: bool = False
    """Check bits share the memory bus, as on data-centre cards with GDDR6."""
    flops_per_s: Annotated[dict[Dtype, Quantity], Field(min_length=1)]
    """Dense matrix rates."""
    l2_bytes: Quantity | None = None
    nvlink_bytes_per_s: Quantity | None = None
    nvlink_gpus: Annotated[int, Field(ge=2, le=1024)] = 8
    """The most GPUs that NVLink joins: 2 where it needs a bridge."""
    pcie_bytes_per_s: Quantity | None = None
    tile_rows: Quantity = Field(default_factory=lambda: Quantity(value=128, origin=Origin.ASSUMED))
    kernels: KernelFit | None = None
    measurements: Measurements | None = None
