"""What an engine is asked to serve, before a layout is chosen, and how it costs the passes of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specplan.core.activity import TimeKind
from specplan.core.deployment import ServerLimits
from specplan.core.names import EngineName
from specplan.core.settings import Scenario
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Device
from specplan.cost.placement import Offload
from specplan.cost.serving import Serving
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture
from specplan.speculation.drafter import Drafter, StackedLookup
from specplan.speculation.gate import Gate
from specplan.speculation.server import Errors

_NO_LIMITS = ServerLimits()


class Timed(NamedTuple):
    """A time that the user's server showed, beside ours, and the correction that closes the gap."""

    source: str
    measured_s: float
    predicted_s: float
    predicted_first_token_s: float
    kind: TimeKind
    batch: int
    draft_length: int
    gave_load: bool = False
    speed: float = 1
    """Every pass and overhead takes this many times as long."""
    drafting: float = 1
    """The overheads of speculation take this many times as long again."""
    error: float = 0
    """What the gap adds to the error of a speedup, as a log ratio."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSpec:
    scenario: Scenario
    """As the user gave it. The fields below hold what was settled from it."""
    engine: EngineName | None
    profile: Profile
    target: Architecture
    draft: Architecture | None = None
    """Both models are in the types that they are served in."""
    drafter: Drafter | None = None
    p_min: float = 0.0
    tp: int | None = None
    """Given or logged. None leaves it open."""
    instance_gpus: int | None = None
    """Those of the cloud instance type that `gpu` names."""
    context: int
    """It stands in where a timing in the profile states no context."""
    host_memory_bytes: float | None = None
    cache_correction_bytes: float = 0
    """How much larger the cache that the engine logged is than our estimate."""
    timed: Timed | None = None

    @property
    def limits(self) -> ServerLimits:
        deployed = self.scenario.deployed
        return deployed.limits if deployed else _NO_LIMITS

    @property
    def instance(self) -> str:
        """In words, where `gpu` names an instance type."""
        return f"{self.scenario.gpu} has {self.instance_gpus} × {self.profile.name}"


class Costing(NamedTuple):
    """An engine's kernels and overheads on one device."""

    device: Device
    serving: Serving
    errors: Errors | None = None
    """None for the errors of the data-centre engines' fit."""
    offload: Offload | None = None
    kernel_edge: int | None = None
    cliffs: range | None = None
    gate: Gate | None = None
    lookup: StackedLookup | None = None


class Running(NamedTuple):
    """How an engine runs a step."""

    backend: str | None
    """None for an engine that has no backends."""
    kernel: AttentionKernel
    serving: Serving
    release: tuple[int, ...] | None
    """None is the one that specplan exports to."""

    def since(self, release: tuple[int, ...]) -> bool:
        return self.release is None or self.release >= release


class Remedy(NamedTuple):
    """Values of one setting that free ever more memory. `text` takes the first of them that is enough."""

    setting: str
    values: Sequence[object]
    text: str
