"""vLLM's launch settings.

Its length is D, without the bonus token. Its schedule is a list of inclusive batch ranges, and the last
range's length also applies to every larger batch. Its limits on requests and tokens are for each
data-parallel rank.
"""

import json
from math import lcm
from typing import Any

from specplan.core.dtypes import Dtype
from specplan.engines.flags import Command, Flags, above, rounded_up
from specplan.engines.plan import DraftRange, EnginePlan, Written
from specplan.engines.vllm.limits import KV_DTYPES, METHODS

_GRAPH_TOKENS = 512  # by default, a step of more tokens has no CUDA graph
_GRAPH_STRIDE = 16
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
    if plan.is_schedule:
        ranges = list(plan.ranges)
        if ranges[-1].draft_length:  # turn speculation off above the batch sizes that were planned
            ranges.append(DraftRange(plan.max_batch + 1, 2 * plan.max_batch, 0))
        config["num_speculative_tokens_per_batch_size"] = ranges
    return config


def _size_flags(plan: EnginePlan) -> Flags:
    """Limits under which every planned batch is verified in one step, inside a CUDA graph."""
    requests = plan.in_each_group(plan.request_limit(plan.default_requests))
    graph_tokens = above(plan.widest_step_tokens, _GRAPH_TOKENS)
    if graph_tokens:  # a graph serves only whole requests
        graph_tokens = rounded_up(graph_tokens, lcm(_GRAPH_STRIDE, plan.draft_length + 1))
    # A drafter's pass has the longest draft's rows at any batch size, and a draft model's has one more.
    running = plan.in_each_group(plan.running_batch)
    drafter_tokens = running * (plan.draft_length + 2) if plan.draft_length else 0
    return {
        "--max-model-len": None if plan.holds_longest else "auto",
        "--max-num-seqs": requests if plan.recurrent or requests != plan.default_requests else None,
        "--max-num-batched-tokens": above(max(graph_tokens or 0, drafter_tokens, requests), plan.step_tokens),
        "--max-cudagraph-capture-size": graph_tokens,
    }


def _notes(plan: EnginePlan) -> list[str]:
    notes = []
    if not plan.holds_longest:
        notes.append(
            "vLLM starts only if the cache holds one sequence at the model's position limit. It may "
            "not here, so --max-model-len auto lowers the limit to what fits."
        )
    if plan.widest_step_tokens > _GRAPH_TOKENS:
        notes.append(
            f"A step verifies up to {plan.widest_step_tokens:,} tokens, and by default vLLM has no CUDA "
            f"graph above {_GRAPH_TOKENS}. The larger graphs lengthen the start and take a little of the "
            "cache."
        )
    if plan.draft_length and plan.is_schedule:
        notes.append(
            "vLLM's batch counts the requests in prefill too. At a scheduled length of 0 it still runs the "
            "drafter, so a server that stays at such loads is faster with no speculation at all."
        )
    if plan.uses_deepep:
        notes.append(
            "DeepEP must be installed. If the model supports it, --enable-eplb balances the experts."
        )
    if plan.disaggregated:
        notes.append(
            'This is the decode server. Start the prefill servers alike with "kv_role":"kv_producer", and '
            "put a proxy in front of both."
        )
    return notes


def write(plan: EnginePlan) -> Written:
    config = _compact(_speculative_config(plan)) if plan.draft_length else None
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    flags: Flags = {
        "--revision": plan.target_revision,
        "--tensor-parallel-size": above(plan.tp // plan.attention_dp, 1),
        "--data-parallel-size": above(plan.attention_dp, 1),
        "--enable-expert-parallel": plan.ep > 1,
        "--all2all-backend": "deepep_low_latency" if plan.uses_deepep else None,
        "--kv-transfer-config": _compact(transfer) if plan.disaggregated else None,
        # By default it serves a 32-bit checkpoint in 16 bits.
        "--dtype": "float32" if plan.weight_dtype is Dtype.FP32 else None,
        "--quantization": plan.quantization,
        "--kv-cache-dtype": plan.kv_dtype and KV_DTYPES[plan.kv_dtype],
        "--attention-backend": plan.attention_backend and plan.attention_backend.upper(),
        "--gpu-memory-utilization": plan.memory_fraction,
        **_size_flags(plan),
        "--speculative-config": config,
    }
    return Written(Command(["vllm", "serve"], flags, [plan.target]), config or "", notes=_notes(plan))
