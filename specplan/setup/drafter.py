"""Choose the drafting method."""

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method, common_methods
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.limits import has_method
from specplan.engines.table import get_engine
from specplan.models.architecture import Architecture
from specplan.speculation.drafter import DrafterInputs
from specplan.speculation.methods.autoregressive import has_assistant
from specplan.speculation.methods.table import METHODS


def suits(method: Method, target: Architecture) -> bool:
    """Whether the method can draft for such a target at all: expert-skip needs experts, for one."""
    try:
        METHODS[method](DrafterInputs(target))
    except SpecplanError:
        return False
    return True


def own_method(target: Architecture) -> Method | None:
    """The method whose weights the target's own checkpoint holds."""
    if target.bundled_drafter and target.bundled_drafter.drafter:
        return target.bundled_drafter.drafter.method
    return Method.MTP if target.mtp_layers else None


def usual_methods(engine: EngineName | None, target: Architecture) -> list[Method]:
    """The target's own method, then the common ones that need no layers in it, if the engine has them."""
    others = [method for method in common_methods() if not method.traits.part_of_target]
    own = Method.MTP if has_assistant(target) else own_method(target)
    return apps_first(engine, [one for one in (own, *others) if one and has_method(engine, one)])


def apps_first(engine: EngineName | None, methods: list[Method]) -> list[Method]:
    """In a desktop app, those that it can be set to come before those that need llama-server."""
    app = get_engine(engine).app
    return sorted(methods, key=lambda one: one not in app.methods) if app else methods


def choose_method(
    scenario: Scenario,
    engine: EngineName | None,
    target: Architecture,
    draft: Architecture | None,
    needed: bool,
    notes: Notes,
) -> Method | None:
    """The method to plan, or None if the scenario gives no drafter and none is `needed`."""
    if scenario.method:
        if draft and not scenario.method.traits.weights:
            notes.warn(
                "unused-setting", f"--method {scenario.method} uses no drafter, so {draft.name} is ignored."
            )
        if scenario.draft_dtype and not scenario.method.traits.weights:
            notes.warn("unused-setting", f"draft_dtype does nothing: {scenario.method} has no weights.")
        if scenario.method is Method.EAGLE and not draft and target.mtp_layers:
            notes.warn(
                "eagle-or-mtp",
                f"This plan is for a separate EAGLE head. For {target.name}'s own MTP layers, which SGLang "
                "also runs under the name EAGLE, give --method mtp.",
            )
        return scenario.method
    own = own_method(target)
    if draft and draft.drafter:
        return draft.drafter.method
    if draft:
        return own if own and draft.layers == target.layers else Method.DRAFT_MODEL
    if not needed:
        return None
    # A block drafter is published for few targets, so it is assumed only where the target holds one.
    method = next(one for one in usual_methods(engine, target) if one is own or not one.traits.block)
    why = ", with the model's own layers" if method is own else ""
    notes.assume("method", f"Method: {method}{why}, since none was given (--method or --draft).")
    return method
