"""The published drafters that a user could download for their model and engine, in order of preference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.engines.default import choose_engine
from specplan.engines.limits import has_method
from specplan.engines.table import get_engine, inner_engine
from specplan.models.catalogue.names import Identity, find_drafter, identify
from specplan.models.catalogue.table import ListedDrafter, ListedTarget, drafters, drafters_for
from specplan.setup.drafter import apps_first, own_method, usual_methods
from specplan.setup.inputs import Inputs
from specplan.setup.listed import listed_architecture, shape_note
from specplan.setup.typical import typical_for
from specplan.setup.workloads import read_load
from specplan.speculation.acceptance import SurvivalCurve
from specplan.speculation.typical import STAND_INS

_KNOWN_PUBLISHERS = {
    "RedHatAI", "lmsys", "RadixArk", "Inferact", "lightseekorg",  # the engines' own projects
    "yuhuili", "z-lab", "incoai",  # the methods' authors
    "nvidia", "amd", "amazon", "AngelSlim", "deepseek-ai", "AQ-MedAI", "Snowflake",
}  # fmt: skip
_STANDINGS = ("the model's own publisher", "an engine's project or a known vendor", "a third party")
_Kind = tuple[str, Method, str | None, str]
_RANKED_AT = 3
"""The draft length at which drafters of one method are compared."""


def identity_of(inputs: Inputs) -> Identity:
    """A design is no published model, whatever it is called."""
    return identify(inputs.target, inputs.scenario.model) if inputs.published else Identity()


def standing(listed: ListedDrafter, target: ListedTarget) -> int:
    """An index of `_STANDINGS`."""
    return 0 if listed.publisher == target.publisher else 1 if listed.publisher in _KNOWN_PUBLISHERS else 2


def is_from_third_party(inputs: Inputs) -> bool:
    target, draft = identity_of(inputs).target, inputs.scenario.draft
    listed = find_drafter(draft) if draft else None
    return bool(target and listed and standing(listed, target) == len(_STANDINGS) - 1)


def _kind(listed: ListedDrafter) -> _Kind:
    return listed.publisher, listed.method, listed.variant, listed.format


@cache
def _kinds_shown(engine: str | None) -> set[_Kind]:
    return {_kind(one) for one in drafters() if (engine in one.engines if engine else one.engines)}


def _loads(listed: ListedDrafter, engine: EngineName | None) -> bool:
    """An engine is taken to load a head if a source shows it with that head, or with its publisher's like.

    With no engine, some engine must. Whether a head converts to GGUF depends on its own layers.
    """
    reads_gguf = get_engine(engine).reads_gguf
    if listed.format == "gguf" and not reads_gguf:
        return False
    if listed.method.traits.weights == "model":
        return True
    if reads_gguf and listed.format != "gguf":
        return _is_shown(listed, engine)
    return _kind(listed) in _kinds_shown(inner_engine(engine) if engine else None)


def _is_shown(listed: ListedDrafter, engine: EngineName | None) -> bool:
    return listed.method is Method.DRAFT_MODEL or (
        inner_engine(engine) in listed.engines if engine else bool(listed.engines)
    )


def loadable(inputs: Inputs, engine: EngineName | None) -> list[ListedDrafter]:
    """Those for the user's model that the engine can run with the user's settings."""
    scenario, target = inputs.scenario, identity_of(inputs).target
    tree = scenario.tree_tokens is not None
    return [
        one
        for one in (drafters_for(target) if target else ())
        if not one.niche
        and has_method(engine, one.method, tree=tree)
        and (one.method.traits.trees or not tree)
        and _loads(one, engine)
        and not (one.method.traits.part_of_target and inputs.target.mtp_layers)
    ]


def ranked(inputs: Inputs, engine: EngineName | None, method: Method) -> list[ListedDrafter]:
    """By the publisher, then the evidence that the engine loads it, then Leviathan et al.'s speedup.

    The load plays no part, so that every command plans the same drafter.
    """
    target, scenario = identity_of(inputs).target, inputs.scenario
    found = [
        one
        for one in loadable(inputs, engine)
        if one.method is method and (scenario.draft_length or 0) <= (_longest(one, inputs) or 1024)
    ]
    if target is None or len(found) < 2:
        return found
    context = int(read_load(inputs, Notes()).context)

    def speedup(listed: ListedDrafter) -> float:
        draft = listed_architecture(listed, inputs.target)
        typical = typical_for(scenario, method, inputs.target, draft, listed.id, context)
        tokens = SurvivalCurve(typical.median, typical.fade).accept_lengths(_RANKED_AT)[-1] if typical else 1
        vocabulary = (draft.drafter and draft.drafter.draft_vocab_size) or draft.vocab_size
        unread = (1 if draft.tied_embeddings else 2) * draft.vocab_size - vocabulary
        read = (draft.parameters - unread * draft.hidden_size) * (1 if method.traits.block else _RANKED_AT)
        return float(tokens / (1 + read / inputs.target.active_parameters))

    needs_gguf = get_engine(engine).reads_gguf
    return sorted(
        found,
        key=lambda one: (
            standing(one, target),
            not _is_shown(one, engine),
            needs_gguf and one.format != "gguf",
            one.sizes.get("positions", context + 1) <= context,  # the requests would outgrow it
            -speedup(one),
        ),
    )


def _longest(listed: ListedDrafter, inputs: Inputs) -> int | None:
    spec = listed_architecture(listed, inputs.target).drafter
    return spec.max_draft_length if spec else None


def available_methods(inputs: Inputs, engine: EngineName | None) -> list[Method]:
    """For a listed model, those with a drafter and an acceptance published. For any other, the usual ones."""
    usual = usual_methods(engine, inputs.target)
    if identity_of(inputs).target is None:
        return usual
    own = own_method(inputs.target)
    found = {one.method for one in loadable(inputs, engine) if one.method not in STAND_INS}
    found |= {one for one in usual if one is own or not one.traits.weights}
    order: list[Method] = [own or Method.MTP, Method.MTP, Method.EAGLE3, *Method]
    ready = sorted(found, key=order.index)
    ready.sort(key=lambda one: (one.traits.weights != "head", not one.traits.weights))
    return apps_first(engine, ready)


def with_listed(inputs: Inputs, listed: ListedDrafter, *reasons: str) -> Inputs:
    """The inputs as if the user had named this drafter, but with the catalogue's shape."""
    notes = inputs.notes.copy()
    notes.assume("drafter-choice", *reasons)
    notes.assume("drafter-shape", shape_note(listed))
    named = inputs.changed(draft=listed.id, method=listed.method)
    return replace(named, draft=listed_architecture(listed, inputs.target), notes=notes)


def candidates(inputs: Inputs, *, needs_method: bool) -> Iterator[Inputs]:
    """The inputs with each drafter that could stand for the one that they lack, the preferred one first."""
    scenario, identity = inputs.scenario, identity_of(inputs)
    if identity.target is None:
        return
    engine = choose_engine(scenario, inputs.target, inputs.profile, Notes())
    method, default = scenario.method, []
    if method is None:
        if not needs_method:
            return
        # Where the user gives an acceptance, it is of the usual method and not of whichever is listed.
        given = inputs.acceptance or scenario.acceptance_keys
        methods = usual_methods(engine, inputs.target) if given else available_methods(inputs, engine)
        own = own_method(inputs.target)
        app = get_engine(engine).app
        ready = (own, *(app.methods if app and not given else ()))
        method = next((one for one in methods if one in ready or not one.traits.block), None)
        default = [f"Method: {method}, since none was given (--method or --draft)."]
    found = ranked(inputs, engine, method) if method else []
    # An acceptance that names its drafter was measured on that one.
    if measured := inputs.acceptance and inputs.acceptance.draft:
        logged = find_drafter(measured)
        found = [logged] if logged and logged.method is method else []
    for index, listed in enumerate(found):
        chosen = with_listed(inputs, listed, _why_chosen(listed, found[index + 1 :], identity, engine))
        chosen.notes.assume("method", *default)
        yield chosen


def rivals(inputs: Inputs, engine: EngineName | None, chosen: str | None) -> list[Inputs]:
    """The inputs with each other drafter of the same method whose publisher stands as high."""
    target, first = identity_of(inputs).target, find_drafter(chosen) if chosen else None
    if not (target and first):
        return []
    return [
        with_listed(inputs, one, _why_chosen(one, [], identity_of(inputs), engine))
        for one in ranked(inputs, engine, first.method)
        if one is not first and standing(one, target) == standing(first, target)
    ]


def _why_chosen(
    listed: ListedDrafter, others: list[ListedDrafter], identity: Identity, engine: EngineName | None
) -> str:
    assert identity.target
    text = f"Drafter: {listed.id}, from {_STANDINGS[standing(listed, identity.target)]}"
    if engine and not _is_shown(listed, engine):
        text += f". {get_engine(engine).title} has been seen to load only this publisher's others"
    if identity.inherited:
        text += f". It is for {identity.target.id}, which the config names, and accepts less on a fine-tune"
    if others:
        text += f". Also listed: {', '.join(one.id for one in others[:2])}{' and more' if others[2:] else ''}"
    return f"{text} (--draft)."


def note_assumed(inputs: Inputs, method: Method | None, notes: Notes) -> None:
    """Say why a plan has no published drafter. With no `method`, that is said of every method."""
    identity = identity_of(inputs)
    if method and inputs.acceptance and (measured := inputs.acceptance.draft):
        notes.warn(
            "drafter-choice",
            f"The acceptance is that of {measured}, but the drafter's size is assumed: give it as --draft.",
        )
    elif identity.inherited and identity.target and not method:
        notes.assume(
            "drafter-choice", f"The model is taken to be {identity.target.id}, which its config names."
        )
    elif identity.target and method:
        others = [one.id for one in loadable(inputs, None) if one.method is method]
        remedy = (
            f"It lists {others[0]} for others" if others else "Leave out --method to see those that it has"
        )
        notes.assume(
            "drafter-choice",
            f"The catalogue has no {method} drafter for {identity.target.id} that is known to run with this "
            f"engine and these settings, so one is assumed. {remedy}.",
        )
    elif identity.misnamed:
        notes.assume(
            "drafter-choice",
            f"The model is named like {identity.misnamed.id} but has other sizes, so its drafter is assumed.",
        )
    elif identity.same_shape:
        ids = [one.id for one in identity.same_shape]
        notes.assume(
            "drafter-choice",
            f"The drafter is assumed. {', '.join(ids)} {'have' if ids[1:] else 'has'} this shape, but a head "
            "suits only its own model: if yours is one, give that id as --model or as its _name_or_path.",
        )


def note_other_target(inputs: Inputs, location: str, notes: Notes) -> None:
    """Models of one shape each have their own heads, which no config tells apart."""
    target, head = identity_of(inputs).target, find_drafter(location)
    if target and head and target.name not in head.targets:
        notes.warn(
            "drafter-mismatch",
            f"{head.id} was trained for {head.targets[0]}, not for {target.name}, so it may accept far less "
            "than is typical. Leave out --draft to see this model's own.",
        )
