"""A drafter as the cost model sees it: the passes that it runs in a round, and the weights that it holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from specplan.core.methods import Method
from specplan.cost.device import Numbers
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture, Role
from specplan.speculation.acceptance import SurvivalCurve


@dataclass(frozen=True, slots=True)
class Draft:
    """What one round drafts for each sequence. Sizes may be arrays, one element for each candidate."""

    depth: Numbers
    verified: Numbers
    """Tokens that the target is given: 1 + depth for a chain."""
    width: Numbers = 1.0
    """Nodes in a level of the tree."""
    tree: bool = False


@dataclass(frozen=True, slots=True)
class Pass:
    """`count` passes of a network over `tokens` in each sequence, `logits` of them through its head."""

    network: Architecture
    tokens: Numbers
    logits: Numbers
    count: Numbers = 1.0
    launched: bool = True
    """The engine prepares it separately. If not, it is a part of another pass."""


@dataclass(frozen=True, slots=True)
class Held:
    """A network whose layers, and their cache, are in memory beside the target."""

    network: Architecture
    vocabulary: tuple[Role, ...] = ()
    """The vocabulary matrices that are its own and not the target's."""


class Rejections(NamedTuple):
    """The shares of rounds with a draft and with a rejection, and the tokens that stand after one."""

    drafted: Numbers
    rejected: Numbers
    tokens: Numbers


Replay = Callable[[Placement, Rejections, Numbers, Numbers], Numbers]
"""For a batch and a context: what a round takes longer where a rejection is undone by a second pass."""


class StackedLookup(NamedTuple):
    """A lookup that is asked before the drafter, and that answers only in text that repeats the context."""

    share: float
    """Of the reply's tokens."""
    length: int
    curve: SurvivalCurve
    replay_s: Replay | None


@dataclass(frozen=True, slots=True)
class Drafter:
    method: Method
    description: str
    passes: Callable[[Draft], list[Pass]]
    held: tuple[Held, ...] = ()
    prefills: tuple[Architecture, ...] = ()
    """The networks that must also read the prompt."""
    max_draft_length: int | None = None
    rows_per_position: int = 1
    """Verified rows for each position of depth: more than 1 where the target carries its own guesses."""
    root_rows: int = 1
    """Verified rows beside those: the last accepted token's."""
    exit_layer: int | None = None
    draft_experts: int | None = None
    assumptions: tuple[str, ...] = ()
    bundled: bool = False
    """Its weights are in the target's checkpoint, so an engine needs no path to them."""
    hypothetical: str | None = None
    """What the target lacks, as a sentence, if the method could run only after the target was changed."""
    replay_s: Replay | None = None
    """None where undoing a rejection is free."""

    @property
    def is_separate_head(self) -> bool:
        """An MTP head that is published as a checkpoint of its own, as Gemma 4's is."""
        return self.method.traits.part_of_target and not (self.bundled or self.hypothetical)

    @property
    def parameters(self) -> int:
        """The weights that were trained for it."""
        total = 0
        for held in self.held:
            network = held.network
            unused = (1 if network.tied_embeddings else 2) - len(held.vocabulary)
            total += network.parameters - unused * network.vocab_size * network.hidden_size
        return total


@dataclass(frozen=True, slots=True)
class DrafterInputs:
    """What a method is built from."""

    target: Architecture
    draft: Architecture | None = None
    exit_layer: int | None = None
    draft_experts: int | None = None
    draft_length: int | None = None
    """A length that an assumed shape must be able to reach."""
    redrafts_verified: bool = True
    """The engine runs a draft model again over all the tokens just verified, and not only the last two."""
    in_draft_dtype: Callable[[Architecture], Architecture] = lambda network: network
    """Gives the user's `draft_dtype` to a network that no config describes."""
