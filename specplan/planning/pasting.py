"""A plan as the named engine's settings."""

from collections.abc import Sequence

from specplan.core.names import EngineName
from specplan.engines.export import DraftRange, EnginePlan, EngineSettings, export
from specplan.engines.kernels import backend_name
from specplan.planning.evaluate import drafts
from specplan.planning.setup import Setup
from specplan.speculation.methods import WEIGHTLESS
from specplan.speculation.round import at


def engine_settings(
    setup: Setup, ranges: Sequence[DraftRange], *, is_schedule: bool
) -> EngineSettings | None:
    """None with no engine, and for a length that rests on no speedup."""
    scenario, drafter = setup.scenario, setup.drafter
    if scenario.engine is None or drafter is None:
        return None
    if setup.expectation is None and scenario.draft_length is None:
        return None
    plan = EnginePlan(
        target=scenario.model,
        drafter=None if drafter.method in WEIGHTLESS else scenario.draft,
        method=drafter.method,
        ranges=tuple(ranges),
        is_schedule=is_schedule,
        tp=setup.deployment.tp,
        ep=setup.deployment.ep,
        tree_tokens=scenario.tree_tokens and _tree_tokens(setup, ranges),
        exit_layer=drafter.exit_layer,
        mtp_modules=max(setup.target.mtp_layers, 1),
        depth_limit=drafter.max_draft_length,
        weight_dtype=scenario.weight_dtype,
        kv_dtype=scenario.kv_dtype,
        attention_backend=_backend(setup, scenario.engine),
        memory_fraction=scenario.memory_fraction,
    )
    return export(scenario.engine, plan)


def _backend(setup: Setup, engine: EngineName) -> str | None:
    """The given attention backend, as the engine's flag spells it."""
    given, main = setup.scenario.attention_backend, setup.target.main_attention
    latent = main is not None and main.value_in_key
    return given and backend_name(engine, given, setup.profile.compute_capability, latent=latent)


def _tree_tokens(setup: Setup, ranges: Sequence[DraftRange]) -> int | None:
    """A shallow tree may not use its whole budget."""
    depth = max(one.draft_length for one in ranges)
    return round(at(drafts(setup, [depth])[0].verified, 0)) if depth else setup.scenario.tree_tokens
