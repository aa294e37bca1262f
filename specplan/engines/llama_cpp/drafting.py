"""Where llama.cpp drafts otherwise than the other engines do."""

from dataclasses import replace
from functools import partial

from specplan.core.methods import Method
from specplan.core.settings import Scenario
from specplan.cost.device import Numbers
from specplan.cost.memory import state_bytes
from specplan.cost.placement import Placement
from specplan.engines.llama_cpp.kernels import Build, build_of
from specplan.models.architecture import Architecture, Recurrent
from specplan.speculation.acceptance import SurvivalCurve
from specplan.speculation.drafter import Draft, Drafter, Pass, Rejections, StackedLookup
from specplan.speculation.round import verify_only

_CHECKPOINT_BYTES_PER_S = 8e9
"""Assumed: a recurrent state is copied to pageable host memory, a tensor at a time."""
_KEEP_COPIES = (Method.MTP, Method.EAGLE3, Method.DFLASH, Method.DSPARK)
_ROLL_BACK_BY_INDEX = ("qwen3_5", "qwen35", "qwen3_next", "qwen3next", "nemotron_h", "lfm2")
"""The starts of the model types, in a config or a GGUF file, for which llama.cpp keeps those copies."""
_LOOKUP_LENGTH = 64
_LOOKUP_CURVE = SurvivalCurve(0.975)
"""Assumed: half of such a draft is accepted. Two published runs of long lookups kept 24% and 76%."""


def stacked_lookup(share: float, target: Architecture) -> StackedLookup:
    """ngram-mod as it comes. Its drafts are longer than any copies of a recurrent state reach."""
    replay_s = partial(_replay_s, target) if _replays(target, Method.NGRAM) else None
    return StackedLookup(share, _LOOKUP_LENGTH, _LOOKUP_CURVE, replay_s)


def own_drafting(drafter: Drafter, target: Architecture, scenario: Scenario) -> Drafter:
    if _replays(target, drafter.method):
        drafter = replace(drafter, replay_s=partial(_replay_s, target))
    # An MTP head that comes in a file of its own (Gemma 4's) reads the target's cache, and keeps none.
    own_layers = drafter.method is Method.MTP and (drafter.bundled or drafter.hypothetical)
    # Early builds gave a draft model only the tokens that it had not seen.
    repeats = drafter.method is Method.DRAFT_MODEL and build_of(scenario.engine_version) > Build.BEFORE_9000
    if repeats or own_layers:
        drafter = replace(drafter, passes=partial(_passes_with_verify, drafter))
    return drafter


def _passes_with_verify(drafter: Drafter, draft: Draft) -> list[Pass]:
    """A pass of one token for each position, and then the verify pass too, which updates the drafter's cache.

    Other engines fold that catching up into the first draft pass. A draft model is given the target's own
    batch, so it also computes logits for every token, which nothing reads.
    """
    network = drafter.held[0].network
    logits = draft.verified if drafter.method is Method.DRAFT_MODEL else 0.0
    return [Pass(network, 1.0, logits=1.0, count=draft.depth), Pass(network, draft.verified, logits)]


def _replays(target: Architecture, method: Method) -> bool:
    keeps_copies = method in _KEEP_COPIES and (target.model_type or "").startswith(_ROLL_BACK_BY_INDEX)
    return not keeps_copies and any(isinstance(block, Recurrent) for block in target.blocks)


def _replay_s(
    target: Architecture,
    placement: Placement,
    rejections: Rejections,
    batch: Numbers,
    context: Numbers,
) -> Numbers:
    """The mean time to save a recurrent state before a round, and to replay the accepted tokens after it.

    A cache of keys and values forgets rejected tokens by moving an offset. A recurrent state cannot.
    llama.cpp keeps a copy for each drafted position beside a trained head, and otherwise falls back on this.
    """
    recurrent = ((block, count) for block, count in target.blocks.items() if isinstance(block, Recurrent))
    copy_s = batch * sum(count * state_bytes(placement, block) for block, count in recurrent)
    copy_s = copy_s / _CHECKPOINT_BYTES_PER_S
    second_pass_s = verify_only(placement, target, batch, context, rejections.tokens).total_s
    return rejections.drafted * copy_s + rejections.rejected * (copy_s + second_pass_s)
