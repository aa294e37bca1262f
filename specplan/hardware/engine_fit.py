"""One deployment's own costs on a device, as `calibrate --from-validation` fits and a profile stores them."""

from typing import Annotated

from pydantic import Field

from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.records import Record
from specplan.hardware.kernel_fit import Spread

LEAST_OVERHEAD_S = 1e-7

_Overhead = Annotated[float, Field(ge=LEAST_OVERHEAD_S, le=100), Spread(1)]
_Factor = Annotated[float, Field(ge=1e-3, le=1e3)]


class EngineCosts(Record):
    """The overheads mean what those of `cost.serving.Overheads` do."""

    kernel_factor: Annotated[_Factor, Spread(0.25)] = 1
    """The engine's kernels take this many times what the profile says."""
    arithmetic_factor: Annotated[_Factor, Spread(0.4)] = 1
    """A further factor on the arithmetic of llama.cpp's kernels, which sets the cost of a verified token."""
    step_s: _Overhead
    sequence_s: _Overhead
    round_s: _Overhead
    draft_pass_s: _Overhead
    token_s: _Overhead
    layer_s: _Overhead


class CpuEngineCosts(EngineCosts):
    """A CPU is profiled with our runner's kernels, which say little of another engine's."""

    kernel_factor: Annotated[_Factor, Spread(2)] = 1


class EngineFit(Record):
    engine: EngineName | None = None
    """None for a server that did not name its engine."""
    model: str
    method: Method | None = None
    draft_lengths: list[int] = []
    """Those that were measured."""
    costs: EngineCosts
    own_kernels: bool = False
    """`kernel_factor` scales the engine's own kernels. A fit for llama.cpp is of no use without that."""
