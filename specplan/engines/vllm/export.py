"""vLLM's launch settings.

Its length is D, without the bonus token. Its schedule is a list of inclusive batch ranges, and the last
range's length also applies to every larger batch. Its limits on requests and tokens are for each
data-parallel rank.
"""

import json
from math import lcm
from typing import Any

from specplan.core.methods import NGRAM_MATCH, Method
from specplan.engines.flags import Flags, above, rounded_up
from specplan.engines.plan import DraftRange, EnginePlan, Written
from specplan.engines.versions import since
from specplan.engines.vllm.flags import TABLE
from specplan.engines.vllm.limits import KV_DTYPES, METHODS
from specplan.engines.vllm.memory import DEEPEP_STEP_TOKENS

_GRAPHS_BY_REQUESTS = (0, 35)  # the first release in whose source we have read this
_BACKEND_FLAG, _FITS_CONTEXT = (0, 13), (0, 14)
_GRAPH_STRIDE = 16
_MOST_DEEPEP_TOKENS = 1024  # its buffers grow with a step's tokens, and this is SGLang's limit on them
_REPLAYED_TOKENS = 16
_VARIANTS = ("dfly",)


def _compact(value: dict[str, Any]) -> str:
    return json.dumps(value, separators=(",", ":"))


def _speculative_config(plan: EnginePlan) -> dict[str, Any]:
    config: dict[str, Any] = {"method": plan.variant if plan.variant in _VARIANTS else METHODS[plan.method]}
    if plan.drafter:
        config["model"] = plan.drafter
    if plan.drafter and plan.drafter_revision:
        config["revision"] = plan.drafter_revision
    config["num_speculative_tokens"] = plan.draft_length
    if plan.method is Method.NGRAM:  # by default it matches exactly 5 tokens
        config |= {"prompt_lookup_min": NGRAM_MATCH[0], "prompt_lookup_max": NGRAM_MATCH[-1]}
    if plan.is_schedule:
        ranges = list(plan.ranges)
        if ranges[-1].draft_length:  # turn speculation off above the batch sizes that were planned
            ranges.append(DraftRange(plan.max_batch + 1, 2 * plan.max_batch, 0))
        config["num_speculative_tokens_per_batch_size"] = ranges
    return config


def _decode_tokens(plan: EnginePlan) -> int:
    """A drafter's pass has the longest draft's rows at any batch size, and a draft model's has one more."""
    rows = plan.draft_length + 2 if plan.draft_length else 1
    return plan.in_each_group(plan.running_batch) * rows


def _uses_deepep(plan: EnginePlan) -> bool:
    return plan.uses_deepep and _decode_tokens(plan) <= _MOST_DEEPEP_TOKENS


def _graph_tokens(plan: EnginePlan) -> int:
    """By default, a decode step of more tokens has no CUDA graph."""
    blackwell = plan.compute_capability is not None and plan.compute_capability[0] == 10
    return 8192 if blackwell and since(plan.release, _GRAPHS_BY_REQUESTS) else 512


def _graph_flags(plan: EnginePlan, tokens: int) -> Flags:
    if not since(plan.release, _GRAPHS_BY_REQUESTS):
        return {"graph_tokens": tokens}
    limits = {"max_decode_cudagraph_capture_requests": plan.in_each_group(plan.running_batch)}
    if tokens > 8192:
        limits["max_decode_cudagraph_capture_tokens"] = tokens
    return {"--compilation-config": _compact(limits)}


def _fitting_context(plan: EnginePlan) -> int | str:
    """An older release must be told a length. This one leaves room for an error in our count."""
    if since(plan.release, _FITS_CONTEXT):
        return "auto"
    held = int(0.8 * (plan.room or 1) * plan.context / plan.attention_dp)
    return max(min(held, plan.context_limit or plan.target_positions or held), plan.sequence_tokens)


def _size_flags(plan: EnginePlan) -> Flags:
    """Limits under which every planned batch is verified in one step, inside a CUDA graph."""
    graph_tokens = above(plan.widest_step_tokens, _graph_tokens(plan)) or 0
    if graph_tokens:  # a graph serves only whole requests
        graph_tokens = rounded_up(graph_tokens, lcm(_GRAPH_STRIDE, plan.draft_length + 1))
    step_tokens: int | None
    if _uses_deepep(plan):  # always given, as its default has changed. It leaves room for a prompt's chunk.
        step_tokens = max(graph_tokens, _decode_tokens(plan) + DEEPEP_STEP_TOKENS)
        requests = plan.in_each_group(plan.request_limit(step_tokens // (plan.draft_length + 2)))
    else:
        requests = plan.in_each_group(plan.request_limit(plan.default_requests))
        step_tokens = above(max(graph_tokens, _decode_tokens(plan), requests), plan.step_tokens)
    return {
        "max_context": plan.context_limit if plan.holds_longest else _fitting_context(plan),
        "max_requests": requests if plan.recurrent or requests != plan.default_requests else None,
        "step_tokens": step_tokens,
        **(_graph_flags(plan, graph_tokens) if graph_tokens else {}),
    }


def _notes(plan: EnginePlan) -> list[str]:
    notes = []
    if not plan.holds_longest:
        notes.append(
            "vLLM starts only if the cache holds one sequence at the model's position limit. It may "
            f"not here, so --max-model-len {_fitting_context(plan)} lowers the limit to what fits."
        )
    if plan.widest_step_tokens > _graph_tokens(plan):
        notes.append(
            f"A step verifies up to {plan.widest_step_tokens:,} tokens, and by default vLLM has no CUDA "
            f"graph above {_graph_tokens(plan):,}. The larger graphs lengthen the start and take a little of "
            "the cache."
        )
    if plan.draft_length and plan.is_schedule:
        notes.append(
            "vLLM's batch counts the requests in prefill too. At a scheduled length of 0 it still runs the "
            "drafter, so a server that stays at such loads is faster with no speculation at all."
        )
    if _uses_deepep(plan):
        notes.append(
            "DeepEP must be installed. If the model supports it, --enable-eplb balances the experts."
        )
    elif plan.uses_deepep:
        notes.append(
            f"DeepEP's buffers would be too large for more than {_MOST_DEEPEP_TOKENS:,} tokens from a GPU in "
            "a step. This command gathers the tokens instead, which may be slower than the plan."
        )
    if plan.disaggregated:
        notes.append(
            'This is the decode server. Start the prefill servers alike, with "kv_role":"kv_producer" and '
            "without --all2all-backend or --max-num-batched-tokens, and put a proxy in front of both."
        )
    return notes


def write(plan: EnginePlan) -> Written:
    config = _compact(_speculative_config(plan)) if plan.draft_length else None
    backend, has_flag = (
        plan.attention_backend and plan.attention_backend.upper(),
        since(plan.release, _BACKEND_FLAG),
    )
    variables = {"VLLM_ATTENTION_BACKEND": backend} if backend and not has_flag else {}
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    flags: Flags = {
        "revision": plan.target_revision,
        "tp": above(plan.tp // plan.attention_dp, 1),
        "attention_dp": above(plan.attention_dp, 1),
        "spreads_experts": plan.ep > 1,
        "--all2all-backend": "deepep_low_latency" if _uses_deepep(plan) else None,
        "--kv-transfer-config": _compact(transfer) if plan.disaggregated else None,
        "dtype": plan.dtype,
        "weight_dtype": plan.quantization,
        "kv_dtype": plan.kv_dtype and KV_DTYPES[plan.kv_dtype],
        "attention_backend": backend if has_flag else None,
        "memory_fraction": plan.memory_fraction,
        **_size_flags(plan),
        "replays": plan.replays_states,
        "replayed": above(plan.replays_states * (plan.draft_length + 1), _REPLAYED_TOKENS),
        "--speculative-config": config,
    }
    return Written(TABLE.command(plan, flags, environment=variables), config or "", notes=_notes(plan))
