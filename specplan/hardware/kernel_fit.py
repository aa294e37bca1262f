"""How near real kernels come to a device's peak rates: the named parameters of the op formulas.

Each parameter is a share of a peak, a time, or a rate for one SM, whichever stays the same from GPU to GPU.
A default is where a fit starts. docs/dev/kernels.md has the formulas.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field

from specplan.core.names import Origin
from specplan.core.records import Record


@dataclass(frozen=True)
class Spread:
    """A prior, for values that the timings do not determine: the likely log error of the starting value."""

    log: float
    """With 0 the value is not fitted."""
    ceiling: float = math.inf
    """A soft limit: the fit goes above it only when nothing else explains the timings."""


_Time = Annotated[float, Field(ge=1e-18, le=1), Spread(0.7)]
_Launch = Annotated[float, Field(ge=1e-9, le=1), Spread(0.4)]
_Rate = Annotated[float, Field(ge=1e6, le=1e15), Spread(0.5)]
_Amount = Annotated[float, Field(ge=1e-3, le=1e9), Spread(0.7)]
_Share = Annotated[float, Field(ge=1e-3, le=1)]
_PeakShare = Annotated[float, Field(ge=1e-3, le=10)]
"""Above 1 only where the datasheet understates the card."""


class OpFit(Record):
    """The parameters of one op for one type."""

    launch_s: _Launch = 4e-6
    """What the op takes whatever its size."""


class RooflineFit(OpFit):
    bandwidth_share: Annotated[_PeakShare, Spread(0.1, ceiling=1)] = 0.88
    flops_share: Annotated[_PeakShare, Spread(0.3, ceiling=1)] = 0.8
    overlap: Annotated[float, Field(ge=1, le=8), Spread(0.4)] = 3
    """The exponent that joins memory time and compute time: 1 adds them, and 8 nearly takes the larger."""
    l2_share: Annotated[_Share, Spread(0)] = 0.95
    """The part of L2 that a benchmark's operands can fill. A model's weights and cache are never there."""
    l2_sm_bytes_per_s: _Rate = 30e9


class LinearFit(RooflineFit):
    depth_s: _Time = 2e-10
    """For each input column: the serial walk along a row, which more SMs do not shorten."""
    padding_share: Annotated[_Share, Spread(1)] = 0.5
    """How much of a tile's unused rows is paid for. Libraries with many tile sizes pay little."""
    tail_waves: _Amount = 0.1
    """Waves of tiles lost, on average, to SMs that finish early."""
    output_sm_s: _Time = 5e-11
    """One SM's time to scale and store one output."""
    quantise_sm_s: _Time = 3.5e-10
    """One SM's time to quantise one input, where the product runs in 8 or 4 bits."""
    ragged_cost: _Amount = 0.03
    """Extra arithmetic in a benchmark whose row count is large and odd. Engines pad, and do not pay it."""


class AttentionFit(RooflineFit):
    launch_s: _Launch = 10e-6
    flops_share: Annotated[_PeakShare, Spread(0.1, ceiling=1)] = 0.85
    sm_bytes_per_s: _Rate = 100e9
    """How fast one block takes in cache entries."""
    block_s: _Time = 1.5e-6
    """One SM's time to start and finish a block."""
    chunk_tokens: _Amount = 128
    """The shortest piece into which a context is split."""
    merge_s: _Time = 5e-7
    """To merge the pieces, for each doubling of their number."""


class ExpertsFit(RooflineFit):
    launch_s: _Launch = 20e-6
    flops_share: Annotated[_PeakShare, Spread(0.5, ceiling=1)] = 0.6
    overlap: Annotated[float, Field(ge=1, le=8), Spread(0.4)] = 2
    depth_s: _Time = 2e-9
    """For each input column of the two products: the least time, with too few tiles to fill the SMs."""
    padding_rows: _Amount = 16
    """Unused rows that each expert's last tile pays for."""
    row_sm_s: _Time = 1e-10
    """One SM's time to move one value of a row into and out of expert order."""
    activation_sm_s: _Time = 3e-10
    """One SM's time for one value of the activation between the two products."""


class AllReduceFit(OpFit):
    launch_s: Annotated[_Launch, Spread(1)] = 6e-6
    link_share: Annotated[_PeakShare, Spread(1, ceiling=1)] = 0.6
    """Of the link's one-way rate, for large messages."""
    setup_s: Annotated[_Time, Spread(1.5)] = 15e-6
    """The further latency of the protocol for large messages."""
    setup_bytes: Annotated[_Amount, Spread(1.5)] = 2e6
    """The message size that pays half of `setup_s`."""


class SmallOpFit(OpFit):
    launch_s: _Launch = 2.2e-6
    sm_bytes_per_s: _Rate = 20e9


WeightKind = Literal["bf16", "fp8", "nvfp4", "weight_only"]
"""bf16 stands for every unquantised type and fp8 for int8 too. weight_only is multiplied in 16 bits."""
CacheKind = Literal["bf16", "fp8"]
LinkKind = Literal["nvlink_2", "nvlink_4", "nvlink_8", "pcie_2", "pcie_4", "pcie_8"]


class CarriedFactors(Record):
    """How a GPU's kernels compare with those carried over to it, where only whole steps were timed."""

    launch: Annotated[float, Field(ge=0.1, le=10)] = 1
    """On every op's launch time."""
    rate: Annotated[float, Field(ge=0.1, le=10)] = 1
    """On the share that is reached of every peak: bandwidth, arithmetic and the link."""

    def applied(self, fit: OpFit) -> OpFit:
        shares = (name for name in ("bandwidth_share", "flops_share", "link_share") if hasattr(fit, name))
        rates = {name: getattr(fit, name) * self.rate for name in shares}
        return fit.model_copy(update={"launch_s": fit.launch_s * self.launch, **rates})


class KernelFit(Record):
    """The ops that were fitted to timings of this GPU. The others are carried over from other GPUs."""

    origin: Origin = Origin.FITTED
    source: str = ""
    carried: CarriedFactors | None = None
    linear: dict[WeightKind, LinearFit] = {}
    attention: dict[CacheKind, AttentionFit] = {}
    latent_attention: dict[CacheKind, AttentionFit] = {}
    experts: dict[WeightKind, ExpertsFit] = {}
    all_reduce: dict[LinkKind, AllReduceFit] = {}
    small_ops: dict[Literal["bf16"], SmallOpFit] = {}

    def get(self, section: "Section") -> OpFit | None:
        fit: OpFit | None = getattr(self, section.op).get(section.kind)
        return fit

    def with_section(self, section: "Section", fit: OpFit) -> "KernelFit":
        return self.model_copy(update={section.op: {**getattr(self, section.op), section.kind: fit}})


class Section(NamedTuple):
    """Where one set of parameters lies in a KernelFit."""

    op: str
    kind: str


FIT_TYPES: dict[str, type[OpFit]] = {
    "linear": LinearFit,
    "attention": AttentionFit,
    "latent_attention": AttentionFit,
    "experts": ExpertsFit,
    "all_reduce": AllReduceFit,
    "small_ops": SmallOpFit,
}
SECTIONS = tuple(
    Section(op, kind)
    for op in FIT_TYPES
    for kind in get_args(get_args(KernelFit.model_fields[op].annotation)[0])
)
