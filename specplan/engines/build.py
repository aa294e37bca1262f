"""Build the server that an engine would run, from what it is asked to serve and a layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import hypot

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.layout import Layout
from specplan.cost.placement import Placement
from specplan.engines.corrections import corrected
from specplan.engines.costing import choose_running, errors_of, note_link, note_origins, usual_costing
from specplan.engines.limits import length_refusal, require_method
from specplan.engines.memory import budget_for, cache_dtype
from specplan.engines.refusals import first_obstacle
from specplan.engines.spec import Costing, ServerSpec
from specplan.engines.table import get_engine
from specplan.models.architecture import Architecture
from specplan.models.weight_types import as_drafter
from specplan.speculation.drafter import Drafter, DrafterInputs
from specplan.speculation.matching import is_bundled
from specplan.speculation.memory import MemoryUse
from specplan.speculation.methods.table import METHODS
from specplan.speculation.server import Server


def build(spec: ServerSpec, layout: Layout, notes: Notes, costing: Costing | None = None) -> Server:
    """A setting that the engine cannot honour is an error. What it would not start with is an obstacle.

    `costing` stands in for the engine's own.
    """
    engine, drafter, target = get_engine(spec.engine), spec.drafter, spec.target
    costing = costing or costing_of(spec, layout, notes)
    placement, draft_placement, own_errors = corrected(
        spec, *_placements(spec, layout, costing, notes), notes
    )
    note_origins(spec.profile, placement.serving, spec.engine, notes)
    if layout.tp > 1:
        note_link(spec.profile, layout.tp, notes)
    errors = own_errors or costing.errors or errors_of(spec, placement)
    refusal = drafter and partial(
        length_refusal,
        engine,
        drafter.method,
        mtp_modules=target.mtp_layers,
        depth_limit=drafter.max_draft_length,
        bundled=drafter.bundled,
        release=placement.budget.release,
    )
    return Server(
        engine=spec.engine,
        target=target,
        placement=placement,
        drafter=drafter,
        # A method with no weights of its own drafts with the target's, wherever those are.
        draft_placement=draft_placement if drafter and drafter.held else placement,
        tree_tokens=spec.scenario.tree_tokens if drafter else None,
        length_refusal=refusal or (lambda _: None),
        max_batch=spec.limits.max_requests or engine.limits.max_requests,
        max_speculative_batch=engine.limits.max_speculative_batch,
        kernel_edge=costing.kernel_edge,
        cliffs=None if own_errors else costing.cliffs,
        gate=costing.gate,
        lookup=costing.lookup,
        host_memory_bytes=spec.host_memory_bytes,
        errors=errors._replace(step=hypot(errors.step, spec.timed.error)) if spec.timed else errors,
        obstacle=first_obstacle(spec, placement, notes),
    )


def costing_of(spec: ServerSpec, layout: Layout, notes: Notes) -> Costing:
    return (get_engine(spec.engine).costing or usual_costing)(spec, layout, notes)


def memory_use(spec: ServerSpec, costing: Costing) -> Callable[[Layout], MemoryUse]:
    """What the server would hold in each layout that stays off the host, for a search that needs no more."""
    one = _placements(spec, Layout(), costing, Notes())[0]

    def held(layout: Layout) -> MemoryUse:
        plain = layout.attention_dp == 1 and not layout.disaggregated
        budget = one.budget if plain else budget_for(spec, layout, Notes())
        placement = Placement(one.device, one.kernel, one.serving, layout, one.kv_dtype, budget)
        return MemoryUse(spec.target, placement, spec.drafter, placement)

    return held


def _placements(
    spec: ServerSpec, layout: Layout, costing: Costing, notes: Notes
) -> tuple[Placement, Placement]:
    """The target's and the drafter's. A drafter is divided as the target is, but stays off the host."""
    kv_dtype, budget = cache_dtype(spec), budget_for(spec, layout, notes)
    backend, kernel, serving, _ = choose_running(spec, layout, kv_dtype, costing.serving, budget.release)
    placement = Placement(
        costing.device, kernel, serving, layout, kv_dtype, budget, costing.offload, backend=backend
    )
    return placement, replace(placement, layout=layout.without_host()) if layout.uses_host else placement


def build_drafter(
    method: Method,
    scenario: Scenario,
    name: EngineName | None,
    target: Architecture,
    draft: Architecture | None,
) -> Drafter:
    """The passes that the engine runs to draft by `method`, with `draft` or else the method's usual shape."""
    if scenario.tree_tokens and not method.traits.trees:
        raise SpecplanError(f"{method} drafts only chains: leave out tree_tokens (--tree-tokens).")
    require_method(name, method, tree=scenario.tree_tokens is not None)
    if draft and not draft.layers and method.traits.has_layers:
        draft = None  # it has no layers to cost as another method's
    if draft and is_bundled(method, target, draft):
        draft = None
    engine = get_engine(name)
    request = DrafterInputs(
        target,
        draft,
        scenario.exit_layer,
        scenario.draft_experts,
        scenario.draft_length,
        engine.serving.redrafts_verified,
        lambda network: as_drafter(network, scenario.draft_dtype, target, gguf=engine.reads_gguf),
    )
    drafter = METHODS[method](request)
    block, asked = drafter.max_draft_length, scenario.draft_length or 0
    if engine.limits.widens_own_block and drafter.bundled and block and asked > block:
        note = f"The drafter was trained for {block} tokens, and is assumed to stay as good for {asked}."
        drafter = replace(drafter, max_draft_length=asked, assumptions=(*drafter.assumptions, note))
    return engine.own_drafting(drafter, target, scenario) if engine.own_drafting else drafter
