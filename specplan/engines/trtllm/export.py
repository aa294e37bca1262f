"""TensorRT-LLM's launch settings, most of which go in a YAML file.

Its length is D, without the bonus token. Its schedule is keyed by the largest batch size of each range, and
speculation is off above the last key.
"""

from typing import Any

import yaml

from specplan.core.methods import Method
from specplan.engines.flags import Flags, above
from specplan.engines.plan import EnginePlan, SettingsFile, Written
from specplan.engines.trtllm.flags import DEFAULT_REQUESTS, DEFAULT_STEP_TOKENS, TABLE
from specplan.engines.trtllm.limits import KV_DTYPES, METHODS

_GRAPH_FOR_EVERY_BATCH = 32  # above this it has graphs for only 64 and 128, and does not pad a batch to them


def _schedule(plan: EnginePlan) -> dict[int, int]:
    """The first key must have the longest draft. If the plan's longest comes later, batch 1 gets it too."""
    schedule = {item.max_batch: item.draft_length for item in plan.ranges}
    if not plan.ranges[-1].draft_length:
        del schedule[plan.max_batch]
    if plan.ranges[0].draft_length < plan.draft_length:
        schedule[1] = plan.draft_length
    return dict(sorted(schedule.items()))


def _unpaged_positions(plan: EnginePlan) -> int | None:
    """The longest request, where DFlash's cache is not paged, as on all but data-centre Blackwell.

    It sets aside that length for each request and one more, which must fit in what was costed for it.
    """
    if (
        not plan.draft_length
        or plan.method is not Method.DFLASH
        or (plan.compute_capability or (0,))[0] == 10
    ):
        return None
    share = (plan.room or plan.max_batch) * plan.context // (plan.running_batch + plan.attention_dp)
    return max(min(share, plan.target_positions or share), plan.sequence_tokens)


def _speculative_config(plan: EnginePlan) -> dict[str, Any]:
    config: dict[str, Any] = {"decoding_type": METHODS[plan.method]}
    if plan.drafter:
        config["speculative_model"] = plan.drafter
    config["max_draft_len"] = plan.draft_length
    if plan.method is Method.DSPARK:  # or else it takes only the checkpoint's own length
        config["block_size"] = plan.draft_length
    if plan.method is Method.DFLASH and not _unpaged_positions(plan):
        config["attention_backend"] = "TRTLLM"
    if plan.is_schedule:
        config["draft_len_schedule"] = _schedule(plan)
    if plan.tree_tokens:
        config["use_dynamic_tree"] = True
        config["dynamic_tree_max_topK"] = plan.tree_branches
        config["max_total_draft_tokens"] = plan.tree_tokens - 1
    return config


def _notes(plan: EnginePlan) -> list[str]:
    notes = []
    if plan.draft_length and plan.is_schedule:
        notes.append("TensorRT-LLM marks draft_len_schedule as experimental.")
    if plan.ranges[0].draft_length < plan.draft_length:
        notes.append(
            f"A schedule must start with its longest draft, so batch 1 drafts {plan.draft_length} "
            f"instead of the plan's {plan.ranges[0].draft_length}."
        )
    if plan.draft_length and plan.method is Method.NGRAM:
        notes.append("SA, the suffix automaton, is TensorRT-LLM's replacement for its deprecated NGram.")
    if positions := _unpaged_positions(plan):
        notes.append(
            f"DFlash's cache is not paged on this GPU, so the server runs a batch of at most "
            f"{plan.running_batch:,}, and refuses a request of over {positions:,} tokens. For other limits, "
            "plan again with another --batch or --context."
        )
    if plan.drafter and plan.drafter_revision:
        notes.append(
            f"TensorRT-LLM takes no revision for a drafter: download {plan.drafter} at "
            f"{plan.drafter_revision}, and give that folder."
        )
    if plan.disaggregated:
        notes.append(
            "This is the generation server. Start the context servers alike with disable_overlap_scheduler: "
            "true, and put `trtllm-serve disaggregated` in front of both."
        )
    return notes


def _options(plan: EnginePlan) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if plan.target_revision:
        options["revision"] = plan.target_revision
    if plan.attention_backend:
        options["attn_backend"] = plan.attention_backend.upper()
    if plan.kv_dtype:
        options["kv_cache_config"] = {"dtype": KV_DTYPES[plan.kv_dtype]}
    if plan.memory_fraction:  # it must be below 1
        options.setdefault("kv_cache_config", {})["free_gpu_memory_fraction"] = min(
            plan.memory_fraction, 0.99
        )
    if (batch := plan.in_each_group(plan.running_batch)) > _GRAPH_FOR_EVERY_BATCH:
        most = plan.limits.graph_requests or batch  # a server's own limit is costed as it is
        options["cuda_graph_config"] = {"enable_padding": True, "max_batch_size": most}
    if plan.disaggregated:
        options["cache_transceiver_config"] = {"backend": "NIXL"}
    if plan.draft_length:
        options["speculative_config"] = _speculative_config(plan)
    return options


def write(plan: EnginePlan) -> Written:
    options = _options(plan)
    content = yaml.safe_dump(options, sort_keys=False, width=1 << 16) if options else ""
    file = SettingsFile(name=TABLE.config_name, content=content) if content else None
    # Its limits are for each data-parallel rank. Every running request must have its drafts in one step.
    width = plan.tree_tokens or plan.draft_length + 1
    if plan.method is Method.PARD:
        width = max(2 * plan.draft_length, 1)
    positions = _unpaged_positions(plan)
    usual = 0 if positions else min(DEFAULT_REQUESTS, DEFAULT_STEP_TOKENS // width)
    requests = plan.in_each_group(plan.request_limit(usual))
    flags: Flags = {
        "tp": above(plan.tp, 1),
        "ep": above(plan.ep, 1),
        "dp_attention": plan.attention_dp > 1,
        "max_requests": requests,
        "max_context": positions,
        "step_tokens": above(requests * width, DEFAULT_STEP_TOKENS),
        "chunks": True,
        "config": file.name if file else None,
    }
    text = content.rstrip() if plan.draft_length else ""
    return Written(TABLE.command(plan, flags), text, file, _notes(plan))
