"""Turning a plan into an engine's launch settings. The flags themselves are in each engine's package."""

from dataclasses import replace
from pathlib import PurePath

from specplan.core.dtypes import UNQUANTIZED
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.engine import Engine
from specplan.engines.limits import length_refusal, require_method
from specplan.engines.plan import (
    DRAFTER_PLACEHOLDER,
    GGUF_PLACEHOLDER,
    TARGET_PLACEHOLDER,
    EnginePlan,
    EngineSettings,
    Written,
)
from specplan.engines.table import get_engine
from specplan.engines.versions import is_current, since

_CONFIG_NAMES = ("config.json", "params.json")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")


def export(name: EngineName, plan: EnginePlan) -> EngineSettings:
    """What to paste into the engine. The notes say where the engine cannot follow the plan."""
    if plan.app_lack:
        name = EngineName.LLAMA_CPP
    engine, written = get_engine(name), write_settings(name, plan)
    return EngineSettings(
        engine=name,
        version=f"{engine.title} {written.version or engine.version}",
        command=str(written.command),
        text=written.text,
        file=written.file,
        notes=list(written.notes),
    )


def write_settings(name: EngineName, plan: EnginePlan) -> Written:
    """The settings, with the command still a list of arguments that can be started without a shell."""
    engine = get_engine(name)
    if engine.write is None:
        raise SpecplanError(f"specplan writes no settings for {engine.title}. Choose another --engine.")
    require_method(name, plan.method, tree=plan.tree_tokens is not None)
    for _, _, length in plan.ranges:
        reason = length_refusal(
            engine, plan.method, length, plan.mtp_modules, plan.depth_limit, plan.bundled, plan.release
        )
        if reason:
            raise SpecplanError(
                f"{engine.title} cannot draft {length} tokens with {plan.method}: {reason}. "
                "Choose another draft_length (--draft-length), or leave it out to search."
            )
    notes: list[str] = []
    for adapt in (without_schedule, _with_known_dtypes, _with_checkpoints):
        plan = adapt(plan, engine, notes)
    if not plan.draft_length:
        notes.insert(0, "Plain decoding is the plan, so there is nothing to set for speculation.")
    written = engine.write(plan)
    return replace(written, notes=list(dict.fromkeys([*notes, *_load_notes(plan, engine), *written.notes])))


def _load_notes(plan: EnginePlan, engine: Engine) -> list[str]:
    notes = []
    if plan.running_batch < plan.max_batch:
        notes.append(
            f"The KV cache holds {plan.running_batch:,} requests of {plan.context:,} tokens, so the server "
            f"is limited to that many and not to {plan.max_batch:,}."
        )
    if plan.target_positions and plan.context > plan.target_positions:
        notes.append(
            f"The server refuses requests above the model's {plan.target_positions:,} positions, unless you "
            "extend them with the RoPE scaling that the model's card gives."
        )
    if plan.has_own_code and (flag := engine.limits.own_code_flag):
        notes.append(f"The checkpoint has code of its own. If the engine asks, and you trust it, add {flag}.")
    if plan.tp > plan.node_gpus:
        notes.append(f"If your {plan.tp} GPUs span several machines, add the engine's multi-node flags.")
    if (version := plan.engine_version) and not (
        engine.costing or is_current(version) or engine.version.startswith(version)
    ):
        notes.append(f"Check that your release, {version}, has these flags of {engine.version}.")
    return notes


def without_schedule(plan: EnginePlan, engine: Engine, notes: list[str]) -> EnginePlan:
    """If the engine cannot follow a schedule, keep only the first range in which the plan speculates."""
    if not plan.is_schedule:
        return plan
    if plan.attention_dp > 1:
        obstacle = "data-parallel attention"
    elif plan.tree_tokens:
        obstacle = "a tree of drafts"
    elif plan.method not in engine.limits.schedule_methods:
        obstacle = plan.method
    elif not since(plan.release, engine.limits.first_schedule):
        obstacle = f"release {plan.engine_version}"
    else:
        return plan
    held = [item for item in plan.ranges if item.min_batch <= plan.running_batch]
    chosen = next((item for item in held if item.draft_length), held[0])
    if len(plan.ranges) > 1:
        notes.append(
            f"With {obstacle}, {engine.title} keeps one length at every batch size. These settings are for "
            f"{chosen.batches}: for another load, run recommend with its --batch."
        )
    return replace(plan, ranges=(chosen,), is_schedule=False)


def _with_checkpoints(plan: EnginePlan, engine: Engine, notes: list[str]) -> EnginePlan:
    """Replace config files, which are enough for planning, with the checkpoints that an engine loads."""
    target = _checkpoint(plan.target, notes)
    if target == TARGET_PLACEHOLDER:
        notes.append(f"Put the model's checkpoint in place of {TARGET_PLACEHOLDER}.")
    drafter = None
    needs_drafter = plan.separate_head or (plan.method.traits.needs_checkpoint and not plan.bundled)
    if plan.draft_length and plan.drafter:
        drafter = _checkpoint(plan.drafter, notes)
        is_gguf = "gguf" in drafter.lower() or ":" in drafter
        if engine.reads_gguf and drafter in plan.hub_ids and drafter != target and not is_gguf:
            drafter = GGUF_PLACEHOLDER + drafter
            notes.append(f"Download the drafter as GGUF, or convert it, and put it in place of {drafter}.")
    elif plan.draft_length and needs_drafter:
        drafter = DRAFTER_PLACEHOLDER
        notes.append(f"Put your {plan.method} checkpoint in place of {DRAFTER_PLACEHOLDER}.")
    elif plan.draft_length and plan.method.traits.part_of_target and not plan.mtp_modules:
        notes.append(
            "The target's config names no MTP layers, so these settings need a checkpoint that has them, or "
            "a separate MTP head (--draft)."
        )
    if drafter == target and plan.method.traits.may_be_bundled:
        drafter = None  # bundled with the target
    return replace(plan, target=target, drafter=drafter)


def _checkpoint(location: str, notes: list[str]) -> str:
    path = PurePath(location)
    if path.name in _CONFIG_NAMES:
        location = location.removesuffix(path.name).rstrip("/\\") or str(path.parent)
    elif path.suffix.lower() in _CONFIG_SUFFIXES:
        notes.append(f"{path.name} is only a config: put the model's weights in its place.")
    return f"./{location}" if location.startswith("-") else location


def _holds_types(plan: EnginePlan) -> bool:
    """Whether the target is a hub repository of GGUF files, from which the command picks a type."""
    return plan.target in plan.hub_ids and "gguf" in plan.target.lower() and ":" not in plan.target


def _with_known_dtypes(plan: EnginePlan, engine: Engine, notes: list[str]) -> EnginePlan:
    converts = plan.weight_dtype in engine.limits.converts_weights and not plan.checkpoint_quantized
    if plan.checkpoint_differs and not converts and not (engine.reads_gguf and _holds_types(plan)):
        # The named checkpoint would start, and serve other weights than those that were costed.
        name = f"{TARGET_PLACEHOLDER}_IN_{plan.weight_dtype}".upper() + (".gguf" if engine.reads_gguf else "")
        notes.append(f"Put a checkpoint of the model with {plan.weight_dtype} weights in place of {name}.")
        plan = replace(plan, target=name, installed=None, target_revision=None, checkpoint_differs=False)
    if plan.draft_dtype and plan.drafter:
        notes.append(f"The plan is for a drafter with {plan.draft_dtype} weights.")
    if plan.kv_dtype is None or plan.kv_dtype in engine.limits.kv_dtypes:
        return plan
    if plan.kv_dtype not in UNQUANTIZED:
        notes.append(f"These settings do not turn on the plan's {plan.kv_dtype} KV cache.")
    return replace(plan, kv_dtype=None)
