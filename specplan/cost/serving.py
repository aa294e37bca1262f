"""The figures that describe how an engine serves a model. docs/dev/cost-model.md gives their sources."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import NonNegativeFloat

from specplan.core.names import Origin
from specplan.core.records import Record
from specplan.cost.graphs import Graphs


class Overheads(Record):
    """Time that an engine adds to the model's kernels. None of it shrinks with tensor parallelism."""

    step_s: NonNegativeFloat = 0
    """Scheduling and bookkeeping in every step, plain or speculative."""
    sequence_s: NonNegativeFloat = 0
    """Added to every step for each running sequence."""
    round_s: NonNegativeFloat = 0
    """Added to each speculative round: accepting and rolling back."""
    sync_s: NonNegativeFloat = 0
    """Added to each round by an engine that waits for the accepted tokens before it prepares the next."""
    draft_pass_s: NonNegativeFloat = 0
    """Preparing each pass of the drafter."""
    layer_launch_s: NonNegativeFloat = 0
    """Launching a layer outside a full graph. The GPU works meanwhile, so only a fast pass waits for it."""
    state_launch_s: NonNegativeFloat = 0
    """Added to that for a recurrent layer, whose many kernels are launched one by one."""
    state_token_s: NonNegativeFloat = 0
    """Added in each recurrent layer for each drafted position, since a state advances one token at a time."""
    token_s: NonNegativeFloat = 0
    """Added for each drafted token that is verified."""
    layer_s: NonNegativeFloat = 0
    """Gaps between kernels, in each layer of any pass."""
    tree_pass_s: NonNegativeFloat = 0
    """Added to each draft pass of a tree: choosing children, building masks."""


class FrontEnd(NamedTuple):
    """Time outside the engine's steps, which delays a request's first token and no other request."""

    request_s: float = 0.0
    """HTTP, and the hops between the server's processes."""
    token_s: float = 0.0
    """The template and the tokenizer, for each token of the prompt."""


@dataclass(frozen=True, slots=True)
class Serving:
    overheads: Overheads
    origin: Origin
    """Where the overheads came from."""
    routing_novelty: float = 1.0
    """How independently a drafted token chooses its experts: 1 like an unrelated token, 0 adding none."""
    launch_share: float = 1.0
    """The share of a standalone kernel's launch time that remains inside the engine's CUDA graph."""
    graph_step: int = 1
    """Token counts above this are padded to a multiple of it, to fit a captured CUDA graph."""
    graphs: Graphs = Graphs()  # noqa: RUF009 (a tuple cannot change)
    overlaps: bool = True
    """The host prepares the next round while the GPU runs this one."""
    always_verifies: bool = False
    """Every round verifies the full length, even where a lookup found no draft for any sequence."""
    commits_state: bool = False
    """After verifying, it copies the recurrent state at the last accepted token to the sequence's own."""
    tensor_parallel: bool = True
    redrafts_verified: bool = True
    """A draft model's first pass rereads all the tokens just verified, not only the two it has not seen."""
    pads_drafts: bool = False
    """A sequence with a short draft, or none, is padded to the longest draft in the batch."""
    reshape_layer_s: float = 0.0
    """Building the graph again, for each layer, when a pass has other tokens than the last one had."""
    found_chance: float | None = None
    """Where a lookup finds a draft, the chance that its first token is right. None if that is not known."""
    mixes_prefill: bool = True
    """A step that carries a chunk of a prompt also decodes."""
    front_end: FrontEnd = FrontEnd()  # noqa: RUF009 (a tuple cannot change)
    schedules_ahead: bool = False
    """The next step's requests are chosen before this step ends, in speculation only if it `overlaps`."""
    lost_hits: Literal["last block", "all"] | None = None
    """What it computes again of each prefix-cache hit, with a drafter that reads hidden states."""
