"""One round of speculation: draft passes, a verify pass and the engine's overhead, against a plain step."""

import math
from dataclasses import dataclass, replace

import numpy as np

from specplan.cost.device import Numbers
from specplan.cost.forward import forward
from specplan.cost.graphs import GraphMode, launches_s, wait_s
from specplan.cost.passes import PassSize, PassTime
from specplan.cost.placement import Placement
from specplan.models.architecture import Architecture, Attention
from specplan.speculation.drafter import Draft
from specplan.speculation.server import Server


@dataclass(frozen=True, slots=True)
class Round:
    """The time of one round, by part. At a draft length of 0 it is a plain step."""

    draft_s: Numbers
    verify: PassTime
    overhead_s: Numbers
    size: PassSize
    """What the verify pass was given."""

    @property
    def total_s(self) -> Numbers:
        return self.draft_s + self.verify.total_s + self.overhead_s


def at(values: Numbers, index: int) -> float:
    """One length's figure, from an array over lengths or from a number that holds for all of them."""
    flat = np.asarray(values)
    return float(flat.item(index if flat.size > 1 else 0))


def verify_only(
    placement: Placement, target: Architecture, batch: Numbers, context: Numbers, tokens: Numbers = 1.0
) -> Round:
    """A step over `tokens` that cost nothing to draft. With one token, a plain step."""
    overheads = placement.serving.overheads
    size = PassSize(batch, tokens, context, logits=tokens)
    scheduled = batch / placement.layout.attention_dp  # each data-parallel group has a scheduler of its own
    host_s = overheads.step_s + scheduled * overheads.sequence_s
    verify = forward(placement, target, size)
    return Round(0.0, verify, host_s + launch_wait_s(placement, target, size, verify.total_s), size)


def launch_wait_s(placement: Placement, target: Architecture, size: PassSize, pass_s: Numbers) -> Numbers:
    """How long the GPU waits for the host in a pass of the target, by the graph that such a step has."""
    graphs, overheads = placement.serving.graphs, placement.serving.overheads
    prompts = size.prefill or size.reads_prompts
    plain, verify = (graphs.prefill, graphs.prefill) if prompts else (graphs.plain, graphs.verify)
    most_tokens = math.inf if graphs.raised and not prompts else graphs.most_tokens
    if plain is verify is GraphMode.FULL and most_tokens == graphs.most_requests == math.inf:
        return 0.0
    plain_s, verify_s, eager_s = (
        launches_s(mode, target, overheads.layer_launch_s, overheads.state_launch_s)
        for mode in (plain, verify, GraphMode.NONE)
    )
    captured_s = np.where(np.greater(size.tokens, 1), verify_s, plain_s)
    most_rows = np.minimum(most_tokens, graphs.most_requests * size.tokens)
    return wait_s(
        pass_s, np.where(size.rows / placement.layout.attention_dp > most_rows, eager_s, captured_s)
    )


def speculative_round(server: Server, draft: Draft, batch: Numbers, context: Numbers) -> Round:
    placement, drafter = server.placement, server.drafter
    overheads = placement.serving.overheads
    step = verify_only(placement, server.target, batch, context, draft.verified)
    if drafter is None:
        return step
    per_launch_s = overheads.draft_pass_s + draft.tree * overheads.tree_pass_s

    draft_s: Numbers = 0.0
    host_s: Numbers = overheads.round_s + (0 if placement.serving.overlaps else overheads.sync_s)
    host_s = host_s + batch / placement.layout.attention_dp * (draft.verified - 1) * overheads.token_s
    for one in drafter.passes(draft):
        load = PassSize(batch, one.tokens, context, one.logits)
        pass_s = forward(server.draft_placement, one.network, load).total_s
        draft_s = draft_s + one.count * pass_s
        if one.launched:
            layers_s = launches_s(
                placement.serving.graphs.draft,
                one.network,
                overheads.layer_launch_s,
                overheads.state_launch_s,
            )
            host_s = host_s + one.count * (per_launch_s + wait_s(pass_s, layers_s))

    drafts = np.greater(draft.depth, 0)
    return Round(drafts * draft_s, step.verify, step.overhead_s + drafts * host_s, step.size)


def prefill_s(
    placement: Placement,
    network: Architecture,
    batch: float,
    tokens: float,
    cached: float,
    logits: float = 1,
) -> float:
    """Seconds to read `tokens` new tokens of each of `batch` prompts, any encoder's pass included."""
    time = forward(placement, network, PassSize(batch, tokens, cached, logits, reads_prompts=True))
    return float(time.total_s + encoder_s(placement, network, batch, tokens))


def encoder_s(placement: Placement, network: Architecture, batch: float, tokens: Numbers) -> Numbers:
    """Seconds for the encoder of an encoder-decoder model to read `batch` inputs."""
    if not network.encoder_layers:
        return 0.0
    encoder = replace(network, layers=network.encoder_layers)
    sources = (block.source_tokens for block in network.blocks if isinstance(block, Attention))
    length = next(filter(None, sources), tokens)
    # Every position attends to the whole input, which is a context of half of it beyond the causal half.
    return forward(placement, encoder, PassSize(batch, length, length / 2, 0.0)).total_s
