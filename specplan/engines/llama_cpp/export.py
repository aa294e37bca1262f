"""llama.cpp's launch settings. Its length is D, without the bonus token, at every batch size.

Left to itself, llama.cpp shrinks the context and moves layers to the CPU until the model fits, so both are
always given.
"""

from dataclasses import replace

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.engines.engine import Lookup
from specplan.engines.flags import Flags, above, quoted, rounded_up
from specplan.engines.llama_cpp.flags import TABLE
from specplan.engines.llama_cpp.kernels import build_number
from specplan.engines.llama_cpp.limits import KV_DTYPES, METHODS, MOST_SLOTS, OLDEST_BUILD, first_build
from specplan.engines.plan import PLACEHOLDERS, TARGET_PLACEHOLDER, EnginePlan, Written

_CONTEXT_STEP = 256  # it pads each slot's context to a multiple of this
_NGRAM_MATCH = 3
_PROJECTOR = f"{TARGET_PLACEHOLDER}_MMPROJ.gguf"
_REPACKED = f"{TARGET_PLACEHOLDER}.gguf"
_VARIANTS = ("dflash2", "lilicorr")


def lookup(_method: Method, length: int, _release: object = None) -> Lookup:
    """ngram-simple drops any draft that is shorter than its match, which is 12 tokens by default."""
    match = min(_NGRAM_MATCH, length)
    return Lookup(match=range(match, match + 1), latest=True, hides_last_token=True, shortest_draft=match)


def is_file(plan: EnginePlan, name: str) -> bool:
    """Ollama's files have no suffix."""
    known = (
        path for one in (plan.installed, plan.installed_drafter) if one for path in (one.path, one.draft)
    )
    return name.lower().endswith(".gguf") or name in known


def is_hub_gguf(plan: EnginePlan, name: str | None) -> bool:
    """Whether `name` is a hub repository of GGUF files, which llama-server downloads itself."""
    return name is not None and name in plan.hub_ids and ("gguf" in name.lower() or ":" in name)


def _target_flags(plan: EnginePlan) -> Flags:
    if not is_hub_gguf(plan, plan.target):
        projector = (plan.installed and plan.installed.projector) or _PROJECTOR
        return {"model": plan.target, "projector": projector if plan.projector else None}
    repository, _, tag = plan.target.partition(":")
    if is_file(plan, tag):
        return {"repository": repository, "file": tag}
    names_mix = plan.weight_dtype and not isinstance(plan.weight_dtype, Dtype) and not tag
    return {"repository": f"{plan.target}:{plan.weight_dtype}" if names_mix else plan.target}


def _speculation_flags(plan: EnginePlan, cache_type: str | None) -> Flags:
    kind = f"draft-{plan.variant}" if plan.variant in _VARIANTS else METHODS[plan.method]
    flags: Flags = {
        "draft_repository" if is_hub_gguf(plan, plan.drafter) else "draft": plan.drafter,
        "method": kind,
    }
    if plan.method is Method.NGRAM:
        match = lookup(plan.method, plan.draft_length).match[0]
        return flags | {"lookup_match": match, "lookup_length": plan.draft_length}
    return flags | {
        "method": f"{kind},ngram-mod" if plan.stacks_lookup else kind,
        "draft_length": plan.draft_length,
        "p_min": plan.p_min or 0,  # older builds default to 0.75
        "draft_layers": plan.drafter and (0 if plan.on_cpu else "all"),
        # The drafter's cache does not take the target's type.
        "draft_key_dtype": cache_type,
        "draft_value_dtype": cache_type,
    }


def mtp_notes(plan: EnginePlan) -> list[str]:
    """Where the plan counts on MTP layers in a file that it has not seen."""
    if not (plan.draft_length and plan.method is Method.MTP and plan.bundled) or plan.from_gguf_file:
        return []
    return ["The GGUF must be one that kept its MTP layer: many drop it. Look for MTP in its name."]


def context_note(setting: str, slots: int, tokens: int, shared: bool) -> str:
    whom = (
        "a request" if slots == 1 else f"{slots} requests together" if shared else f"each of {slots} requests"
    )
    return f"{setting} gives {whom} {tokens:,} tokens. For more, plan again with a larger --context."


def _notes(plan: EnginePlan, slots: int, slot_tokens: int, shared: bool) -> list[str]:
    notes = mtp_notes(plan)
    if plan.target == _REPACKED:
        notes.append(f"Put a GGUF from the hub in place of {_REPACKED}.")
        notes.append("llama-server cannot read Ollama's own layout of this model: download the same type.")
    if _target_flags(plan).get("projector") == _PROJECTOR:
        notes.append(f"Put the model's vision projector in place of {_PROJECTOR}.")
    models = [name for name in (plan.target, plan.drafter) if name and not name.startswith(PLACEHOLDERS)]
    others = [name for name in models if not is_file(plan, name) and not is_hub_gguf(plan, name)]
    if others:
        names = " and ".join(dict.fromkeys(others))
        notes.append(f"llama-server reads GGUF files: put yours in place of {names}.")
    if plan.drafter and is_hub_gguf(plan, plan.drafter) and is_file(plan, plan.drafter):
        notes.append("-hfd takes a type and not a file's name: download the drafter, and give it with -md.")
    if {plan.target_revision, plan.drafter_revision} - {None, "main"}:
        notes.append("llama-server cannot download a revision: download it yourself, and give the file.")
    notes.append(context_note("-c", slots, slot_tokens, shared))
    if plan.tp > 1:
        notes.append("llama.cpp marks --split-mode tensor as experimental.")
    if (build_number(plan.engine_version) or OLDEST_BUILD) < OLDEST_BUILD:
        notes.append(
            f"Check that your release, {plan.engine_version}, has these flags of build {OLDEST_BUILD}."
        )
    if plan.compute_backend:
        notes.append(f"The plan is for a build of llama.cpp with the {plan.compute_backend} backend.")
    return notes


def _version(plan: EnginePlan) -> str | None:
    """The builds that can load the drafter."""
    if not plan.draft_length:
        return None
    if plan.variant in _VARIANTS:
        return "v0.5.0 and later"
    return f"build {first_build(plan.method, separate_head=plan.separate_head)} and later"


def context_of(plan: EnginePlan, slots: int) -> tuple[int, bool]:
    """The tokens that a request may reach, and whether the slots share them: if not each can have so many."""
    longest, capacity = plan.longest_request_tokens, (plan.room or slots) * plan.context
    tokens = rounded_up((longest or plan.sequence_tokens) + plan.draft_length + 1, _CONTEXT_STEP)
    if longest is None or slots * tokens <= capacity:
        return tokens, False
    return max(capacity // _CONTEXT_STEP, 1) * _CONTEXT_STEP, slots > 1


def write(plan: EnginePlan) -> Written:
    if plan.installed and plan.installed.repacked:
        plan = replace(plan, target=_REPACKED, from_gguf_file=False)
    cache_type = plan.kv_dtype and KV_DTYPES[plan.kv_dtype]
    speculation = _speculation_flags(plan, cache_type) if plan.draft_length else {}
    slots = min(plan.running_batch, MOST_SLOTS)
    slot_tokens, shared = context_of(plan, slots)
    cards = max(plan.tp, plan.layer_split)
    offloaded = 0 if plan.on_cpu else plan.gpu_layers
    flags: Flags = {
        **_target_flags(plan),
        "no_projector": plan.projector is False and is_hub_gguf(plan, plan.target),
        "cache_tokens": slot_tokens if shared else slots * slot_tokens,
        "max_requests": slots,
        "unified": shared,
        "gpu_layers": "all" if offloaded is None else offloaded,
        "cpu_moe_layers": above(plan.cpu_moe_layers or 0, 0),
        "threads": plan.threads,
        "batch_threads": plan.batch_threads,
        "split": ("tensor" if plan.tp > 1 else "layer") if cards > 1 else None,
        "shares": ",".join(["1"] * cards) if cards > 1 else None,
        "flash": None if plan.on_cpu else "on",
        "kv_dtype": cache_type,
        "value_dtype": cache_type,
        **speculation,
    }
    notes = _notes(plan, slots, slot_tokens, shared)
    return Written(
        TABLE.command(plan, flags), quoted(TABLE.spelled(speculation)), None, notes, _version(plan)
    )
