"""SGLang's launch settings.

Most of its flags count the bonus token, so they take D + 1. Its schedule is a file, keyed by the smallest
batch size of each range.
"""

import json

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.engines.flags import Flags, above, quoted
from specplan.engines.plan import EnginePlan, SettingsFile, Written
from specplan.engines.sglang.flags import TABLE
from specplan.engines.sglang.limits import KV_DTYPES, METHODS
from specplan.engines.sglang.memory import REQUEST_CAP

_DEEPEP_TOKENS = 128  # by default, the most that a GPU may send to the experts in a step
_MOST_DEEPEP_TOKENS = 1024
_LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"


def _length_flags(plan: EnginePlan) -> Flags:
    length = plan.draft_length
    if plan.method is Method.DSPARK:
        return {"block": length}
    if plan.method is Method.DFLASH:
        return {"verified": length + 1}
    if plan.method is Method.NGRAM:
        return {"verified": length + 1, "breadth": 1}
    return {
        "draft_length": length,
        "branches": plan.tree_branches,
        "verified": plan.tree_tokens or length + 1,
    }


def _adaptive_config(plan: EnginePlan) -> SettingsFile:
    """SGLang adapts among a range's candidate lengths, so giving it only one fixes the length."""
    lengths = {item.min_batch: item.draft_length for item in plan.ranges}
    if plan.max_batch < REQUEST_CAP and plan.ranges[-1].draft_length:
        lengths[plan.max_batch + 1] = 0
    entries = (f'  "{batch}": {json.dumps({"candidate_steps": [steps]})}' for batch, steps in lengths.items())
    return SettingsFile(name="specplan-adaptive.json", content="{\n" + ",\n".join(entries) + "\n}\n")


def _speculation_flags(plan: EnginePlan, file: SettingsFile | None) -> Flags:
    # NEXTN is an alias of EAGLE, but DeepSeek-V4's check comes before the alias is resolved.
    unaliased = plan.compressed_attention and plan.method is Method.MTP
    return {
        "method": METHODS[Method.EAGLE if unaliased else plan.method],
        "draft": plan.drafter,
        "draft_revision": plan.drafter and plan.drafter_revision,
        **_length_flags(plan),
        "adaptive": file is not None,
        "schedule": file.name if file else None,
        "head_by_group": plan.attention_dp > 1 and plan.method.traits.block is not None,
    }


def _request_limit(plan: EnginePlan) -> int:
    """Over all attention groups, which each take an equal whole share of it."""
    if plan.limits.max_requests:
        return plan.limits.max_requests
    if plan.attention_dp > 1:  # its CUDA graphs, and the memory reserved for them, grow with this limit
        return plan.attention_dp * plan.in_each_group(plan.request_limit(REQUEST_CAP // plan.attention_dp))
    return plan.request_limit(REQUEST_CAP if plan.draft_length else plan.default_requests)


def _deepep_tokens(plan: EnginePlan) -> int | None:
    """The most tokens that one GPU sends to the experts in a step, or None if DeepEP cannot be used."""
    tokens = -(-_request_limit(plan) * (plan.tree_tokens or plan.draft_length + 1) // plan.tp)
    refused = tokens > _MOST_DEEPEP_TOKENS or (plan.draft_length and plan.method is Method.DSPARK)
    return tokens if plan.uses_deepep and not refused else None


def _has_shorter_drafter(plan: EnginePlan) -> bool:
    ours, targets = plan.drafter_positions, plan.target_positions
    return bool(plan.drafter and ours and targets and ours < targets)


def _environment(plan: EnginePlan) -> dict[str, str]:
    variables = {}
    # SGLang does not count the positions that YaRN adds to a drafter's.
    if _has_shorter_drafter(plan) or (plan.drafter and plan.drafter_scales_rope):
        variables[_LONGER_CONTEXT] = "1"
    if tokens := above(_deepep_tokens(plan) or 0, _DEEPEP_TOKENS):
        variables["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(1 << (tokens - 1).bit_length())
    return variables


def _notes(plan: EnginePlan, file: SettingsFile | None) -> list[str]:
    notes = []
    if _has_shorter_drafter(plan):
        notes.append(
            f"SGLang refuses a drafter with fewer positions ({plan.drafter_positions:,}) than the target "
            f"unless {_LONGER_CONTEXT}=1 is set. Past them the text is unchanged, but acceptance may fall."
        )
    elif plan.drafter and not plan.drafter_positions:
        notes.append(f"If the drafter has fewer positions than the target, also set {_LONGER_CONTEXT}=1.")
    if plan.draft_length and _request_limit(plan) == REQUEST_CAP and not plan.limits.max_requests:
        notes.append(f"With speculation SGLang runs at most {REQUEST_CAP} requests at once by default.")
    if file:
        notes.append(
            "SGLang rounds the batch up to a CUDA graph's size before it looks up the length. It drops the "
            "schedule under multi-layer EAGLE or two-batch overlap."
        )
    if _deepep_tokens(plan):
        notes.append("DeepEP must be installed.")
    elif plan.uses_deepep:
        notes.append(
            f"SGLang's DeepEP takes neither DSpark nor more than {_MOST_DEEPEP_TOKENS:,} tokens from a GPU "
            "in a step. This command gathers the tokens instead, which may be slower than the plan."
        )
    if plan.disaggregated:
        notes.append(
            "This is the decode server. Start the prefill servers alike with --disaggregation-mode prefill, "
            "and put SGLang's router in front of both."
        )
    return notes


def write(plan: EnginePlan) -> Written:
    file = _adaptive_config(plan) if plan.is_schedule and plan.draft_length else None
    # Without this, it would reserve memory for the graphs of a far larger batch than it runs.
    limit: Flags = {"max_requests": _request_limit(plan)}
    speculation = _speculation_flags(plan, file) if plan.draft_length else {}
    # Some models' own backend cannot read such a cache.
    native_nvfp4 = plan.kv_dtype is Dtype.NVFP4 and (plan.compute_capability or (0,))[0] == 10
    flags: Flags = {
        "model": plan.target,
        "revision": plan.target_revision,
        "tp": above(plan.tp, 1),
        "ep": above(plan.ep, 1),
        "attention_dp": above(plan.attention_dp, 1),
        "all_to_all": "deepep" if _deepep_tokens(plan) else None,
        "role": "decode" if plan.disaggregated else None,
        "dtype": plan.dtype,
        "weight_dtype": plan.quantization,
        "kv_dtype": plan.kv_dtype and KV_DTYPES[plan.kv_dtype],
        "attention_backend": plan.attention_backend or ("trtllm_mha" if native_nvfp4 else None),
        "memory_fraction": plan.memory_fraction,
        **speculation,
        **limit,
    }
    command = TABLE.command(plan, flags, environment=_environment(plan))
    return Written(
        command, quoted(TABLE.spelled(speculation | limit)) if speculation else "", file, _notes(plan, file)
    )
