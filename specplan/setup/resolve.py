"""From a scenario's settings to a server, a load and an acceptance, with each default noted."""

from dataclasses import replace
from math import inf
from typing import Literal, overload

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.methods import METHOD_SETTINGS, Method
from specplan.core.notes import Notes
from specplan.core.settings import ACCEPTANCE_KEYS, Scenario
from specplan.cost.budget import GIB
from specplan.cost.layout import Layout
from specplan.engines.build import build, build_drafter
from specplan.engines.default import choose_engine
from specplan.engines.layouts import layouts, smallest_layout
from specplan.engines.memory import unified_bytes
from specplan.engines.spec import ServerSpec
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture
from specplan.setup.acceptance import expect
from specplan.setup.drafter import choose_method
from specplan.setup.gates import as_drafted, with_best_gate
from specplan.setup.inputs import Inputs, read_inputs
from specplan.setup.precision import note_missing_rates, with_native_rates, with_types
from specplan.setup.setup import DraftingSetup, Setup
from specplan.setup.workloads import read_load
from specplan.speculation.acceptance import Expectation
from specplan.speculation.load import Load
from specplan.speculation.matching import note_mismatches

WORTH_A_CHAIN = 1.03
"""What a chain must gain over a server's tree to replace it."""


@overload
def resolve(
    scenario: Scenario,
    *,
    target: Architecture | None = None,
    draft: Architecture | None = None,
    profile: Profile | None = None,
    acceptance: MeasuredAcceptance | None = None,
    needs_method: Literal[True],
) -> DraftingSetup: ...
@overload
def resolve(
    scenario: Scenario,
    *,
    target: Architecture | None = None,
    draft: Architecture | None = None,
    profile: Profile | None = None,
    acceptance: MeasuredAcceptance | None = None,
    needs_method: bool = False,
) -> Setup: ...
def resolve(
    scenario: Scenario,
    *,
    target: Architecture | None = None,
    draft: Architecture | None = None,
    profile: Profile | None = None,
    acceptance: MeasuredAcceptance | None = None,
    needs_method: bool = False,
) -> Setup:
    """Read what the scenario names and fill in its defaults. A keyword stands in for the file behind it.

    With `needs_method`, the usual method is assumed where the scenario names no drafter.
    """
    inputs = read_inputs(scenario, target=target, draft=draft, profile=profile, acceptance=acceptance)
    return deploy(inputs, needs_method=needs_method)


@overload
def deploy(inputs: Inputs, *, needs_method: Literal[True]) -> DraftingSetup: ...
@overload
def deploy(inputs: Inputs, *, needs_method: bool = False) -> Setup: ...
def deploy(inputs: Inputs, *, needs_method: bool = False) -> Setup:
    """The scenario on the fewest GPUs that serve it. This reads none of the user's files.

    A drafter that is not given is the preferred one of the catalogue with which the engine starts.
    """
    if not _lacks_drafter(inputs):
        return _deploy(inputs, needs_method)
    from specplan.setup.published import candidates, note_assumed

    measured = inputs.acceptance is not None or bool(inputs.scenario.acceptance_keys)
    for named in candidates(inputs, needs_method=needs_method or measured):
        if not (setup := _deploy(named, needs_method)).server.obstacle:
            return setup
    setup = _deploy(inputs, needs_method)
    if setup.assumes_drafter or not setup.drafter:
        note_assumed(inputs, setup.drafter.method if setup.drafter else None, setup.notes)
    return setup


def each_drafter(inputs: Inputs) -> list[DraftingSetup]:
    """The scenario's method with the drafter that `deploy` takes, and with each as trusted on as few GPUs.

    It is empty for a listed model for which no such drafter is published.
    """
    from specplan.setup.published import available_methods, identity_of, rivals

    first = deploy(inputs, needs_method=True)
    if not first.drafter.held or identity_of(inputs).target is None:
        return [first]
    if inputs.acceptance and inputs.acceptance.draft:
        inputs = replace(inputs, acceptance=None)  # it is the first one's alone
    elif first.assumes_drafter or first.drafter.method not in available_methods(inputs, first.engine):
        return []
    others = (deploy(one, needs_method=True) for one in rivals(inputs, first.engine, first.scenario.draft))
    return [first, *(one for one in others if not one.obstacle and one.layout.gpus <= first.layout.gpus)]


def _lacks_drafter(inputs: Inputs) -> bool:
    method = inputs.scenario.method
    return inputs.published and inputs.draft is None and not (method and method.traits.weights is None)


def _deploy(inputs: Inputs, needs_method: bool) -> Setup:
    setup = _on_fewest_gpus(inputs, needs_method)
    if not (inputs.may_drop_tree and setup.expectation):
        return setup
    chain = _on_fewest_gpus(inputs.changed(tree_tokens=None), needs_method)
    return chain if _request_s(setup) > WORTH_A_CHAIN * _request_s(chain) else setup


def _request_s(setup: Setup) -> float:
    length, prediction = setup.choose()
    index = prediction.lengths.index(length)
    return float(prediction.served.request_s[index]) if prediction.runs[index] else inf


def _on_fewest_gpus(inputs: Inputs, needs_method: bool) -> Setup:
    notes = inputs.notes.copy()
    spec, load = specify(inputs, notes, needs_method=needs_method)
    if inputs.is_measured:
        from specplan.setup.measured import as_measured

        spec, layout, load = as_measured(inputs, spec, load, notes, deploy)
    else:
        layout = smallest_layout(spec, int(load.batch) * load.streams, spec.context, notes)
    return _setup(inputs, spec, layout, load, notes)


def each_layout(inputs: Inputs, *, with_plain: bool = True) -> tuple[list[DraftingSetup], list[Setup]]:
    """One request on every layout that the engine starts: with the drafter, and for plain decoding.

    A measured time corrects them all. A logged KV capacity holds for one layout, which it then fixes.
    """
    notes = inputs.notes.copy()
    if _lacks_drafter(inputs):
        one = deploy(inputs.changed(requests_per_s=None), needs_method=True)
        inputs, notes = one.inputs, one.inputs.notes.copy()
        notes.extend(note for note in one.notes if note.key == "drafter-choice")
    spec, load = specify(inputs.changed(batch=1), notes, needs_method=True)
    if inputs.is_measured:
        one = deploy(inputs.changed(requests_per_s=None, kv_tokens=None), needs_method=True)
        notes.extend(note for note in one.notes if note.key == "measured")
        spec = one.spec if one.spec.tp else replace(spec, timed=one.spec.timed)

    def started(spec: ServerSpec) -> list[Setup]:
        setups, refusals = [], []
        for layout in layouts(spec, notes):
            try:
                setup = _setup(inputs, spec, layout, load, notes.copy())
            except SpecplanError as error:
                refusals.append(str(error))
                continue
            refusals += [setup.obstacle] if setup.obstacle else []
            setups += [] if setup.obstacle else [setup]
        if not setups:
            raise SpecplanError(refusals[0])
        return setups

    drafting = [setup for setup in started(spec) if isinstance(setup, DraftingSetup)]
    if inputs.may_drop_tree:
        drafting += each_layout(inputs.changed(tree_tokens=None), with_plain=False)[0]
    return drafting, started(replace(spec, draft=None, drafter=None)) if with_plain else []


def specify(inputs: Inputs, notes: Notes, *, needs_method: bool) -> tuple[ServerSpec, Load]:
    """Choose the engine, the load, the types and the drafter."""
    scenario, profile = inputs.scenario, inputs.profile
    engine = choose_engine(scenario, inputs.target, profile, notes)
    load = read_load(inputs, notes)
    target, draft = with_types(scenario, engine, inputs.target, inputs.draft, notes)
    target = with_native_rates(target, profile, notes)
    notes.warn("target-config", *target.warnings)
    has_acceptance = inputs.acceptance is not None or bool(scenario.acceptance_keys)
    method = choose_method(scenario, engine, target, draft, needs_method or has_acceptance, notes)
    spec = ServerSpec(
        scenario=scenario,
        engine=engine,
        profile=profile,
        target=target,
        draft=draft,
        drafter=build_drafter(method, scenario, engine, target, draft) if method else None,
        p_min=scenario.p_min or 0,
        tp=scenario.tp,
        instance_gpus=inputs.instance_gpus,
        context=int(load.context),
        host_memory_bytes=_host_memory_bytes(inputs),
    )
    note_missing_rates(target, profile, notes)
    _note_unused(scenario, method, inputs.acceptance is not None, notes)
    if method and draft:
        note_mismatches(method, target, draft, notes)
    return spec, load


def _setup(inputs: Inputs, spec: ServerSpec, layout: Layout, load: Load, notes: Notes) -> Setup:
    server = build(spec, layout, notes)
    kind = DraftingSetup if spec.drafter else Setup
    setup = kind(inputs=inputs, spec=spec, server=server, load=load, notes=notes, expectation=None)
    _note_limits(setup, notes)
    if setup.obstacle or not (expectation := _expectation(setup, notes)):
        return setup
    return with_best_gate(replace(setup, expectation=as_drafted(setup, expectation, notes)))


def _host_memory_bytes(inputs: Inputs) -> float | None:
    if inputs.profile.unified_memory:
        return unified_bytes(inputs.profile)
    given = inputs.scenario.host_memory_gib
    return given * GIB if given else inputs.host_memory_bytes


def _expectation(setup: Setup, notes: Notes) -> Expectation | None:
    """The acceptance of the setup's drafter, with what is assumed of the drafter itself."""
    drafter, spec = setup.drafter, setup.spec
    if drafter is None:
        return None
    if drafter.hypothetical:
        notes.warn(
            "hypothetical",
            f"{drafter.hypothetical} The figures for {drafter.method} are hypothetical: they show what "
            "training such layers could give.",
        )
    notes.assume("drafter-shape", *drafter.assumptions)
    if setup.inputs.published and spec.scenario.draft and drafter.method.traits.weights == "head":
        from specplan.setup.published import note_other_target

        note_other_target(setup.inputs, spec.scenario.draft, notes)
    return expect(
        spec.scenario,
        drafter.method,
        setup.inputs.acceptance,
        notes,
        target=spec.target,
        draft=spec.draft,
        listed=listed_id(setup),
        context=spec.context,
    )


def guess_at(setup: Setup, context: int) -> Expectation | None:
    """The acceptance that is typical of the setup's drafter at `context`, whatever the user gave."""
    scenario = setup.spec.scenario.model_copy(update=dict.fromkeys(ACCEPTANCE_KEYS))
    spec = replace(setup.spec, scenario=scenario, context=context)
    setup = replace(setup, inputs=replace(setup.inputs, acceptance=None), spec=spec)
    typical = _expectation(setup, Notes())
    return typical and as_drafted(setup, typical, Notes())


def listed_id(setup: Setup) -> str | None:
    """The catalogue's id for the setup's drafter or, for layers in the target's checkpoint, the target's."""
    scenario, drafter = setup.scenario, setup.drafter
    if not (drafter and drafter.method.traits.weights == "head") or setup.assumes_drafter:
        return None
    from specplan.models.catalogue.names import find_drafter, identify

    if drafter.bundled:
        target = identify(setup.inputs.target, scenario.model).target if setup.inputs.published else None
        return target.id if target else None
    found = find_drafter(scenario.draft) if scenario.draft else None
    return found.id if found and found.method is drafter.method else None


def _note_limits(setup: Setup, notes: Notes) -> None:
    spec, layout, scenario, draft = setup.spec, setup.layout, setup.scenario, setup.spec.draft
    if refusal := setup.batch_refusal:
        notes.warn("engine-refuses", refusal)
    if spec.instance_gpus and layout.gpus > spec.instance_gpus:
        notes.warn(
            "instance", f"{spec.instance}, and this plan needs {layout.gpus}. Choose a larger instance type."
        )
    if refusal := setup.request_refusal:
        notes.warn("position-limit", refusal)
    elif (limit := spec.target.max_positions) and spec.context > limit:
        notes.warn(
            "position-limit",
            f"A context of {spec.context:,} passes the target's position limit of {limit:,}.",
        )
    traffic = setup.inputs.traffic
    if limit_share := traffic and _share_past(traffic.sample, spec.target.max_positions):
        notes.warn(
            "position-limit",
            f"About {limit_share:.0%} of the traffic's requests pass the model's "
            f"{spec.target.max_positions:,} positions, and a server would refuse them.",
        )
    if draft and (limit := draft.max_positions) and spec.context > limit:
        notes.warn(
            "drafter-position-limit",
            f"A context of {spec.context:,} passes the drafter's position limit of {limit:,} ({draft.name}). "
            "Past it, acceptance can fall to almost nothing: measure it at this context.",
        )
    if scenario.tree_tokens and (scenario.draft_length or 0) >= scenario.tree_tokens:
        raise SpecplanError(
            f"A tree of {scenario.tree_tokens} tokens, root included, cannot be {scenario.draft_length} "
            "deep: raise tree_tokens (--tree-tokens) or lower draft_length."
        )


def _share_past(requests: list[tuple[int, int]], limit: int | None) -> float:
    return (
        sum(prompt + output > limit for prompt, output in requests) / len(requests)
        if limit and requests
        else 0
    )


def _note_unused(scenario: Scenario, method: Method | None, measured: bool, notes: Notes) -> None:
    needs = {key: (f"--method {owner}", method is owner) for key, owner in METHOD_SETTINGS.items()}
    drafts = method is None or bool(method.traits.weights)  # with none, each method is tried
    needs |= {
        key: ("a drafter that has weights", drafts or not getattr(scenario, key))
        for key in ("p_min", "lookup_share")
    }
    needs["accept_length_at"] = (
        "--accept-length or --acceptance-from",
        measured or any(key != "alpha" for key in scenario.acceptance_keys),
    )
    for key, (remedy, used) in needs.items():
        if getattr(scenario, key) is not None and not used:
            notes.warn("unused-setting", f"{key} does nothing without {remedy}.")
