"""One server, as its engine would run it. `engines.build.build` makes it, whole, and nothing changes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from specplan.core.names import EngineName
from specplan.cost.graphs import Graphs
from specplan.cost.layout import Layout
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture
from specplan.speculation.drafter import Drafter, StackedLookup
from specplan.speculation.gate import Gate
from specplan.speculation.memory import MemoryUse, hit_block_tokens


class Errors(NamedTuple):
    """How wrong this server's times may be. Each is a log ratio that one run in ten exceeds on its side."""

    slower: float = 0.0
    """In what a round adds to a plain step, where it adds more than predicted."""
    faster: float = 0.0
    step: float = 0.0
    """In the speedup as a whole, whatever a round adds. It grows with the class of the deployment."""
    unfitted: float = 0.0
    """Added to `slower` and `faster` for a GPU or an engine that no fit has seen."""
    attention: float = 0.0
    """In verify attention against plain attention."""
    host: float = 0.0
    """In the host's time for a round, which on a slow or busy CPU is longer."""
    time: float = 0.34
    """In the time of a step itself, which cancels in a speedup but not in a count of GPUs."""
    uneven: float = 0.0
    """Added to `step` where a gate or a stacked lookup sets the drafts' lengths."""


@dataclass(frozen=True, kw_only=True)
class Server:
    engine: EngineName | None = None
    """None for an ideal, well-tuned engine."""
    target: Architecture
    placement: Placement
    """The target's."""
    drafter: Drafter | None = None
    draft_placement: Placement
    tree_tokens: int | None = None
    """The size of a tree of drafts, its root included. None for a chain."""
    gate: Gate | None = None
    """None if the engine or the drafter has none."""
    lookup: StackedLookup | None = None
    length_refusal: Callable[[int], str | None] = lambda _: None
    """Why the drafter or the engine refuses a draft length. Both always take 0."""
    max_batch: int | None = None
    max_speculative_batch: int | None = None
    kernel_edge: int | None = None
    """The most tokens in a pass before the linear layers change kernel, where the cost may fall or jump."""
    cliffs: range | None = None
    """The tokens in a pass at which some such devices are several times slower, and others are not."""
    host_memory_bytes: float | None = None
    """The RAM for what the layout leaves on the host, if it is known."""
    errors: Errors = Errors()  # noqa: RUF009 (a tuple cannot change)
    obstacle: str | None = None
    """Why it would not start, or why its drafter cannot work. It can still be studied, but it never runs."""

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @property
    def usual_batch(self) -> int:
        """The most requests that a plan for arrivals lets run at once, if the cache holds them."""
        usual = self.placement.budget.max_requests * self.layout.attention_dp
        return min(usual, self.max_batch or usual)

    @property
    def lost_hit_tokens(self) -> float:
        """Of each prefix-cache hit, the most that the engine computes again because it speculates."""
        lost = self.placement.serving.lost_hits
        if not (lost and self.drafter and self.drafter.method.traits.weights == "head"):
            return 0
        return math.inf if lost == "all" else hit_block_tokens(self.placement, self.target)

    @property
    def p_min(self) -> float:
        return self.gate.p_min if self.gate else 0.0

    @property
    def drafts_unevenly(self) -> bool:
        return bool(self.p_min or self.lookup)

    @property
    def graphs(self) -> Graphs:
        return self.placement.serving.graphs

    @cached_property
    def memory(self) -> MemoryUse:
        return MemoryUse(
            self.target, self.placement, self.drafter, self.draft_placement, self.host_memory_bytes
        )

    @cached_property
    def plain(self) -> "Server":
        """The same layout with no drafter loaded."""
        return replace(self, drafter=None, tree_tokens=None, gate=None, lookup=None) if self.drafter else self
