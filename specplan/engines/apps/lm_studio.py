"""LM Studio's llama.cpp runtime. The flags are those of `lms load` in its source of August 2026."""

from collections.abc import Iterator

from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.engines.apps.app import app_engine, common_lacks
from specplan.engines.engine import App
from specplan.engines.flags import Command, Flags, quoted
from specplan.engines.llama_cpp.export import context_note, context_of, mtp_notes
from specplan.engines.llama_cpp.limits import KV_DTYPES
from specplan.engines.plan import PLACEHOLDERS, EnginePlan, Written
from specplan.engines.spec import ServerSpec
from specplan.models.architecture import Installed


def _lacks(spec: ServerSpec, _requests: int) -> Iterator[str]:
    yield from common_lacks(spec)
    if spec.drafter and spec.drafter.is_separate_head:
        yield "an MTP head in a file of its own"


def _key(location: str, installed: Installed | None, notes: list[str]) -> str:
    """It loads only what is in its own folder, by key."""
    if installed and installed.app is EngineName.LM_STUDIO:
        return installed.name
    if location.startswith(PLACEHOLDERS):
        return location.removesuffix(".gguf")
    notes.append(f"Get {location} into LM Studio as GGUF, and put its key from `lms ls` in its place.")
    return location


def _speculation(plan: EnginePlan, notes: list[str]) -> Flags:
    if not plan.draft_length:
        return {"--no-speculative-draft-mtp": plan.mtp_modules > 0}
    drafter = plan.drafter and _key(plan.drafter, plan.installed_drafter, notes)
    return {
        "--speculative-draft-mtp" if plan.method is Method.MTP else "--speculative-draft-simple": True,
        "--speculative-draft-model": drafter,
        "--speculative-draft-max-tokens": plan.draft_length,
        "--speculative-draft-min-continue-probability": plan.p_min or 0,
    }


def _write(plan: EnginePlan) -> Written:
    notes = mtp_notes(plan)
    key = _key(plan.target, plan.installed, notes)
    speculation, slots = _speculation(plan, notes), plan.running_batch
    tokens, shared = context_of(plan, slots)
    notes.append(context_note("--context-length", slots, tokens, shared))
    layers = 0 if plan.on_cpu else plan.gpu_layers
    flags: Flags = {
        "--gpu": "max" if layers is None else round(min(layers / plan.layers, 1), 3) or "off",
        "--context-length": tokens if shared else slots * tokens,  # its slots share one cache
        "--parallel": slots,
        **speculation,
    }
    by_hand = [
        "flash attention on",
        plan.kv_dtype and f"the K and V cache types to {KV_DTYPES[plan.kv_dtype]}",
        plan.cpu_moe_layers and f"the experts of {plan.cpu_moe_layers} layers on the CPU",
        plan.threads and f"{plan.threads} CPU threads",
    ]
    notes.append(f"In the model's load settings, set {', and '.join(one for one in by_hand if one)}.")
    return Written(Command(["lms", "load"], flags, [key]), quoted(speculation), notes=notes)


ENGINE = app_engine("LM Studio", "of August 2026", App((Method.MTP, Method.DRAFT_MODEL), _lacks), _write)
