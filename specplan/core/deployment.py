"""What a `deployment` says of the user's server: each source's reading, and all of them merged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from specplan.core.activity import Activity
from specplan.core.methods import Method
from specplan.core.notes import Note

if TYPE_CHECKING:
    from pathlib import Path


class Stated(NamedTuple):
    value: Any
    where: str
    """The place and the engine's word for it: "llm.yaml:17 --tensor-parallel-size"."""


class ServerLimits(NamedTuple):
    """What a server's flags fix that no setting names. None is the engine's default."""

    max_requests: int | None = None
    """Running at once, over all attention groups."""
    max_context: int | None = None
    """The tokens of one request."""
    step_tokens: int | None = None
    eager: bool | None = None
    """It runs without CUDA graphs."""
    prefix_caching: bool | None = None
    graph_tokens: int | None = None
    graph_requests: int | None = None
    """The largest step that has a CUDA graph, in one measure or the other."""
    shared_context: bool | None = None
    """The running requests share `max_context` between them."""
    deepep: bool | None = None
    """Its tokens reach their experts by DeepEP. None leaves that to our command."""


class Speculation(NamedTuple):
    """How a server drafts. With no method and no length, it is known not to."""

    where: str
    method: Method | None = None
    draft: str | None = None
    """As the server names it, which may be a path on another machine."""
    draft_length: int | None = None
    """Without the bonus token. The longest, if it follows a schedule."""
    tree_tokens: int | None = None
    schedule: tuple[tuple[int, int, int], ...] = ()
    """The first batch, the last batch and the length of each range."""
    p_min: float | None = None
    stacks_lookup: bool = False

    @property
    def drafts(self) -> bool:
        """Metrics show a length without a method."""
        return bool(self.method or self.draft_length)

    def length_at(self, batch: int) -> int | None:
        scheduled = [length for first, _, length in self.schedule if first <= batch]
        return scheduled[-1] if scheduled else self.draft_length if self.drafts else 0


class Unsettled(NamedTuple):
    """Something that bears on the cost and could not be read. It is an error unless `setting` is given."""

    text: str
    """The cause and the remedy."""
    setting: str | None = None
    """Another source may state it too, unless there is a `warning`."""
    warning: str | None = None
    """What is left to say once the user has settled it."""


class Start(Protocol):
    """The command or file that starts the server. `engines/deployments/` reads and patches it."""

    @property
    def name(self) -> str: ...

    @property
    def paths(self) -> "list[Path]":
        """The files that were read for it."""
        ...

    def local_path(self, name: str) -> str | None:
        """Where a checkpoint that the server names is on this machine."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """What one source said. That of a log, of metrics or of an address has no `start`."""

    source: str
    """For messages, so it holds no secret."""
    settings: Mapping[str, Stated] = field(default_factory=dict)
    """By the names of `Scenario` and of `ServerLimits`, apart from those that `speculation` holds."""
    speculation: Speculation | None = None
    """None where the source does not tell."""
    observed: Activity | None = None
    start: Start | None = None
    unsettled: Sequence[Unsettled] = ()
    notes: Sequence[Note] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    start: Start | None
    settings: Mapping[str, Stated]
    """What the sources say together. Where they differ, what starts the server is taken."""
    given: frozenset[str]
    """The settings that the user gave beside it, which override those."""
    changed: frozenset[str]
    """Those of them that ask for another server than the sources describe."""
    keeps_drafter: bool
    """The plan is for the drafter of `speculation`."""
    limits: ServerLimits
    speculation: Speculation | None
    """What runs now: as a log or the metrics show it, or else as the server is started."""
    notes: Sequence[Note]
    activity: Activity | None = None
    """What its logs, metrics and addresses show together."""
    several_gpus: bool = False
    """The user gave several types of GPU, and no source says which one the server has."""


class ReadSources(tuple[str, ...]):
    """The `deployment` setting once it has been read, so that the reading goes wherever a scenario goes."""

    deployment: Deployment
