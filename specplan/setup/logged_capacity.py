"""The KV capacity that an engine logged, in place of our estimate."""

from dataclasses import replace
from typing import NamedTuple

from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.cost.budget import GIB
from specplan.cost.layout import Layout
from specplan.engines.build import build
from specplan.engines.spec import ServerSpec
from specplan.models.architecture import Architecture, Attention, Recurrent
from specplan.setup.inputs import Inputs

_PLAUSIBLE_CORRECTION = 0.15
"""As a share of the memory. Our estimate is seldom off by more than a third of this."""


class LoggedCapacity(NamedTuple):
    kv_tokens: int
    """Beside the drafter, in each data-parallel attention group."""
    tp: int | None
    given: bool
    """It is the `kv_tokens` setting, and not read from the source of the acceptance."""


def logged_capacity(inputs: Inputs, engine: EngineName | None, notes: Notes) -> LoggedCapacity | None:
    """The given capacity, or else that in the source of the acceptance, unless it is another server's."""
    scenario, logged = inputs.scenario, inputs.acceptance
    if scenario.kv_tokens:
        return LoggedCapacity(scenario.kv_tokens, None, given=True)
    if not (logged and logged.kv_tokens and _caches_every_token(inputs.target)):
        return None
    tp = logged.tp if scenario.attention_dp == 1 else None  # otherwise the engines count it differently
    for name, theirs, ours in (("engine", logged.engine, engine), ("tp", tp, scenario.tp)):
        if theirs and ours and theirs != ours:
            notes.assume(
                "other-capacity",
                f"The KV capacity in {logged.source} is not used: its {name} is {theirs} and not {ours}.",
            )
            return None
    where = f" at tp {tp}" if tp else ""
    notes.assume(
        "source-capacity",
        f"The KV cache holds {logged.kv_tokens:,} tokens{where}, as in {logged.source}. "
        "If this plan is for other GPUs or types than that server's, give the acceptance as --accept-rates.",
    )
    return LoggedCapacity(logged.kv_tokens, tp, given=False)


def with_capacity(
    spec: ServerSpec, layout: Layout, logged: LoggedCapacity, batch: int, notes: Notes
) -> ServerSpec:
    """The difference from our estimate is kept in bytes, so that it holds for other drafters or none."""
    memory, tokens = build(spec, layout, Notes()).memory, logged.kv_tokens
    correction = memory.bytes_for_tokens(spec.context, tokens) - float(memory.free_bytes(batch))
    if logged.given:
        server = "with this drafter loaded" if spec.drafter and spec.drafter.held else "without a drafter"
        notes.assume(
            "kv-tokens",
            f"The KV cache holds {tokens:,} tokens, taken as logged at tp {layout.tp} {server} "
            "(--kv-tokens).",
        )
    # A user who gives a small figure may have a small memory fraction. A log may be of another server.
    surprise = correction if logged.given else abs(correction)
    if surprise > _PLAUSIBLE_CORRECTION * memory.placement.budget.available_bytes:
        side = "more" if correction > 0 else "less"
        notes.warn(
            "kv-tokens",
            f"{tokens:,} tokens take {abs(correction) / GIB:,.1f} GiB {side} on each GPU than this setup "
            "seems to leave. Check that --gpu, --tp, --weight-dtype and --kv-dtype are "
            "those of the logged server.",
        )
    return replace(spec, cache_correction_bytes=correction)


def _caches_every_token(model: Architecture) -> bool:
    """With windows or a recurrent state, an engine's count of tokens follows a convention of its own."""
    return not any(
        isinstance(block, Recurrent) or (isinstance(block, Attention) and block.window)
        for block in model.blocks
    )
