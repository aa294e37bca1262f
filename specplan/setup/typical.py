"""The acceptance to guess where none was measured: the method's, for this drafter, task and context."""

from specplan.core.methods import Method
from specplan.core.names import Origin, Task, Workload
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.models.architecture import Architecture, Attention, generation_of
from specplan.speculation.acceptance import Expectation, SurvivalCurve
from specplan.speculation.typical import STAND_INS, TYPICAL, USUAL_TRAINED_CONTEXT, Reach, Typical

_HOTTEST = 2.0
_ASSUMED_FULL_SHARE = 0.5
"""An assumed head may be one with windows or one without."""


def _family(target: Architecture | None) -> str:
    return generation_of((target.variant_of or target.model_type) if target else None)


def typical_for(
    scenario: Scenario,
    method: Method,
    target: Architecture | None,
    draft: Architecture | None,
    listed: str | None,
    context: int,
) -> Typical | None:
    """`listed` is the drafter's id in the catalogue or, for layers in a target's checkpoint, the target's."""
    typical = TYPICAL.lookup(
        STAND_INS.get(method, method),
        scenario.task or Task.CHAT,
        _family(target),
        listed,
        min(scenario.temperature, _HOTTEST),
    )
    reach = reach_of(method, target, draft, listed)
    return TYPICAL.at_context(typical, method, reach, context) if typical and reach else typical


def reach_of(
    method: Method, target: Architecture | None, draft: Architecture | None, listed: str | None
) -> Reach | None:
    """None for a drafter that knows the whole context, as one does that was trained with its target."""
    traits, limit = method.traits, draft.max_positions if draft else None
    bundled = traits.may_be_bundled and target and target.bundled_drafter and not draft
    if not (traits.weights and traits.has_layers) or bundled:
        return None
    if traits.weights == "model" or traits.part_of_target:
        return Reach(limit) if limit else None
    if draft is None:
        return Reach(full_share=_ASSUMED_FULL_SHARE)
    trained = limit if limit and limit <= USUAL_TRAINED_CONTEXT else None
    if listed:
        from specplan.models.catalogue.names import find_drafter

        trained = (found.trained_context if (found := find_drafter(listed)) else None) or trained
    windows = [block.window for layer in draft.layers for block in layer if isinstance(block, Attention)]
    far = [window is None or window > (trained or USUAL_TRAINED_CONTEXT) for window in windows]
    return Reach(trained, sum(far) / len(far) if far else 1)


def guess(
    scenario: Scenario,
    method: Method,
    typical: Typical,
    target: Architecture | None,
    listed: str | None,
    notes: Notes,
) -> Expectation:
    low, curve, high = (
        SurvivalCurve(first, typical.fade) for first in (typical.low, typical.median, typical.high)
    )
    kind, fitted = "typical", STAND_INS.get(method, method)
    if scenario.workload is Workload.AGENT and method.traits.copies_text:
        curve, kind = high, "the top tenth"  # agents repeat their context: file names, edits, tool calls
    if scenario.workload is Workload.IMAGE:
        notes.warn(
            "image-acceptance",
            "Published acceptance is for text. Image tokens are far less predictable: give --alpha.",
        )
    source = f"{kind} of published {fitted} results"
    if target and (fitted, _family(target)) in TYPICAL.by_family:
        source += f" for {target.variant_of or target.model_type} models"
    if fitted is not method:
        source += f", as none are published for {method}"
    elif listed in TYPICAL.drafter_powers:
        source += " and of this drafter's own"
    task, heat = scenario.task or Task.CHAT, scenario.temperature
    notes.assume(
        "typical-acceptance",
        f"Acceptance is {source}, on {task} (--task) at temperature {heat:g} (--temperature). "
        "Yours may differ widely: give --acceptance-from.",
    )
    source += f" on {task}" + (f" at temperature {heat:g}" if heat else "")
    return Expectation(curve, Origin.ASSUMED, source, spread=(low, high), guessed=True)


def context_text(reach: Reach | None, context: int) -> str | None:
    """What a context past the drafter's training does to it."""
    if reach is None or context <= (reach.trained or USUAL_TRAINED_CONTEXT):
        return None
    trained = (
        f"The drafter was trained on at most {reach.trained:,} tokens"
        if reach.trained
        else f"Most heads are trained on about {USUAL_TRAINED_CONTEXT:,} tokens, whatever limit they declare"
    )
    if not reach.full_share:
        return f"{trained}, but this one sees only a window, and is taken to hold up at {context:,}."
    return f"{trained}, so fewer of its drafts are accepted at a context of {context:,}."
