"""Settings out: a plan in one engine's own flags and conventions. Each engine is one module here."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from pathlib import PurePath

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName, Method
from specplan.engines.export.exporter import Exporter
from specplan.engines.export.plan import DRAFTER_PLACEHOLDER, DraftRange, EnginePlan, EngineSettings
from specplan.hardware.rates import NODE_GPUS

__all__ = [
    "DraftRange",
    "EnginePlan",
    "EngineSettings",
    "allowed_lengths",
    "export",
    "has_method",
    "require_method",
]

_MODULES = {
    EngineName.VLLM: "vllm",
    EngineName.SGLANG: "sglang",
    EngineName.TRTLLM: "trtllm",
    EngineName.LLAMA_CPP: "llama_cpp",
    EngineName.TRANSFORMERS: "hf_transformers",
    EngineName.SPECPLAN: "runner",
}
_NEED_A_CHECKPOINT = (
    Method.DRAFT_MODEL,
    Method.EAGLE,
    Method.EAGLE3,
    Method.MEDUSA,
    Method.DFLASH,
    Method.DSPARK,
)
_CONFIG_NAMES = ("config.json", "params.json")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")


def _exporter(engine: EngineName) -> Exporter:
    exporter: Exporter = import_module(f"{__name__}.{_MODULES[engine]}").EXPORTER
    return exporter


def has_method(engine: EngineName | None, method: Method, *, tree: bool = False) -> bool:
    return engine is None or method in (_exporter(engine).tree_methods if tree else _exporter(engine).methods)


def require_method(engine: EngineName | None, method: Method, *, tree: bool = False) -> None:
    """Refuse a method, or a tree of its drafts, that `engine` lacks. With no engine, all are allowed."""
    if engine is None:
        return
    exporter = _exporter(engine)
    if method not in exporter.methods:
        raise SpecplanError(
            f"{exporter.title} has no {method} speculation. It has {', '.join(exporter.methods)}: "
            "choose one of those, or another engine."
        )
    if tree and method not in exporter.tree_methods:
        others = f" It has trees for {', '.join(exporter.tree_methods)}." if exporter.tree_methods else ""
        raise SpecplanError(
            f"{exporter.title} verifies {method} drafts only as a chain.{others} "
            "Leave out tree_tokens (--tree-tokens), or choose another engine."
        )


def allowed_lengths(
    engine: EngineName | None,
    method: Method,
    lengths: Iterable[int],
    *,
    mtp_modules: int = 1,
    depth_limit: int | None = None,
) -> list[int]:
    """Those of `lengths` that both the engine and the drafter take. 0 always is."""
    return [length for length in lengths if not _refusal(engine, method, length, mtp_modules, depth_limit)]


def _refusal(
    engine: EngineName | None, method: Method, length: int, mtp_modules: int, depth_limit: int | None
) -> str | None:
    if depth_limit is not None and length > depth_limit:
        return f"the drafter makes at most {depth_limit}"
    if engine is None or length == 0:
        return None
    return _exporter(engine).broken_rule(method, length, max(mtp_modules, 1), depth_limit)


def export(engine: EngineName, plan: EnginePlan) -> EngineSettings:
    """What to paste into `engine`. The notes say wherever it cannot follow the plan."""
    exporter = _exporter(engine)
    require_method(engine, plan.method, tree=plan.tree_tokens is not None)
    for _, _, length in plan.ranges:
        if reason := _refusal(engine, plan.method, length, plan.mtp_modules, plan.depth_limit):
            raise SpecplanError(
                f"{exporter.title} cannot draft {length} tokens with {plan.method}: {reason}. "
                "Choose another draft_length (--draft-length), or leave it out to search."
            )
    notes: list[str] = []
    for adapt in (_without_schedule, _with_checkpoints, _with_known_dtypes):
        plan = adapt(plan, exporter, notes)
    if not plan.draft_length:
        notes.insert(0, "Plain decoding is the plan, so there is nothing to set for speculation.")
    if plan.tp > NODE_GPUS:
        notes.append(f"If your {plan.tp} GPUs span several machines, add the engine's multi-node flags.")
    written = exporter.write(plan)
    return EngineSettings(
        engine=engine,
        version=f"{exporter.title} {exporter.version}",
        command=written.command,
        text=written.text,
        file=written.file,
        notes=list(dict.fromkeys([*notes, *written.notes])),
    )


def _without_schedule(plan: EnginePlan, exporter: Exporter, notes: list[str]) -> EnginePlan:
    """Where the engine keeps one length, take the lightest load at which the plan speculates."""
    if not plan.is_schedule or (plan.method in exporter.schedule_methods and plan.tree_tokens is None):
        return plan
    chosen = next((item for item in plan.ranges if item.draft_length), plan.ranges[0])
    if len(plan.ranges) > 1:
        what = "a tree of drafts" if plan.tree_tokens else plan.method
        notes.append(
            f"With {what}, {exporter.title} keeps one length at every batch size. These settings are for "
            f"{chosen.batches}: for another load, run recommend with its --batch."
        )
    return replace(plan, ranges=(chosen,), is_schedule=False)


def _with_checkpoints(plan: EnginePlan, exporter: Exporter, notes: list[str]) -> EnginePlan:
    """Planning needs only configs, but an engine needs weights."""
    target = _checkpoint(plan.target, notes)
    drafter = None
    if plan.draft_length and plan.drafter:
        drafter = _checkpoint(plan.drafter, notes)
    elif plan.draft_length and plan.method in _NEED_A_CHECKPOINT:
        drafter = DRAFTER_PLACEHOLDER
        notes.append(f"Put your {plan.method} checkpoint in place of {DRAFTER_PLACEHOLDER}.")
    elif plan.draft_length and plan.method is Method.MTP and not plan.mtp_modules:
        notes.append(
            "The target's config names no MTP layers, so these settings need a checkpoint that has them, or "
            "a separate MTP head (--draft)."
        )
    if drafter == target and plan.method in (Method.MTP, Method.DSPARK):
        drafter = None  # bundled with the target
    return replace(plan, target=target, drafter=drafter)


def _checkpoint(location: str, notes: list[str]) -> str:
    path = PurePath(location)
    if path.name in _CONFIG_NAMES:
        location = location.removesuffix(path.name).rstrip("/\\") or str(path.parent)
    elif path.suffix.lower() in _CONFIG_SUFFIXES:
        notes.append(f"{path.name} is only a config: put the model's weights in its place.")
    return f"./{location}" if location.startswith("-") else location


def _with_known_dtypes(plan: EnginePlan, exporter: Exporter, notes: list[str]) -> EnginePlan:
    if plan.weight_dtype:
        notes.append(f"The plan is for {plan.weight_dtype} weights: serve a checkpoint in that format.")
    if plan.kv_dtype is None or plan.kv_dtype in exporter.kv_dtypes:
        return plan
    if plan.kv_dtype not in (Dtype.BF16, Dtype.FP16):
        notes.append(f"These settings do not turn on the plan's {plan.kv_dtype} KV cache.")
    return replace(plan, kv_dtype=None)
