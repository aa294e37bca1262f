"""TensorRT-LLM's flags, and the keys of its config file."""

import json

from specplan.core.methods import Method
from specplan.engines import flag_table as table
from specplan.engines.flag_table import Flag, FlagTable, Role, Values, count, limit, several, switch
from specplan.engines.flags import Flags
from specplan.engines.plan import EnginePlan

_SPEC, _CACHE, _GRAPHS = "--speculative_config.", "--kv_cache_config.", "--cuda_graph_config."
DEFAULT_REQUESTS = 2048
DEFAULT_STEP_TOKENS = 8192


def _schedule(text: str) -> tuple[tuple[int, int, int], ...]:
    """Its keys are upper bounds, and speculation is off above the last."""
    lengths = {int(last): int(length) for last, length in json.loads(text).items()}
    lasts = sorted(lengths)
    ranges = [(before + 1, last, lengths[last]) for before, last in zip([0, *lasts], lasts, strict=False)]
    return (*ranges, (lasts[-1] + 1, 2 * lasts[-1], 0))


def _interpret(values: Values) -> None:
    if values.get("dp_attention"):
        values.derive("attention_dp", groups := values.get("tp", 1), "dp_attention")
        if values.get("max_requests"):
            values["max_requests"] *= groups
    if values.get("graphs") == "":
        values.derive("eager", True, "graphs")
    if values.get("graph_sizes") and not values.get("graph_requests"):
        values.derive("graph_requests", values["graph_sizes"], "graph_sizes")
    if values.get("method") is Method.EAGLE:  # its older name for EAGLE-3
        values["method"] = Method.EAGLE3
    if values.get("cut_off") and values.get("draft_length") and not values.get("schedule"):
        values["schedule"] = _schedule(json.dumps({values["cut_off"]: values["draft_length"]}))
    if values.get("tree") and values.get("tree_drafts"):
        values.derive("tree_tokens", values["tree_drafts"] + 1, "tree_drafts")


def _keep(plan: EnginePlan, flags: Flags) -> Flags:
    limits = plan.limits
    requests = plan.in_each_group(limits.max_requests or 0)
    if requests or limits.step_tokens:  # only the planned batch must have its drafts in one step
        tokens = max(limits.step_tokens or DEFAULT_STEP_TOKENS, plan.widest_step_tokens)
        flags = flags | {
            "step_tokens": tokens if limits.step_tokens or tokens > DEFAULT_STEP_TOKENS else None
        }
    kept = {"max_context": flags.get("max_context") or limits.max_context, "max_requests": requests}
    return flags | {key: value for key, value in kept.items() if value}


def _needs(key: str, plan: EnginePlan, values: Values) -> bool:
    if key == "max_requests":  # DFlash's cache, where it is not paged, is set aside for each request
        return plan.max_batch > DEFAULT_REQUESTS or bool(plan.draft_length and plan.method is Method.DFLASH)
    if key in ("pads_graphs", "graph_requests"):
        return values.get(key) is False or not (values.get("eager") or values.get("graph_requests"))
    if key == "chunks":
        longest = plan.longest_request_tokens or plan.context
        return longest > (values.get("step_tokens") or DEFAULT_STEP_TOKENS)
    return plan.draft_length > 0


TABLE = FlagTable(
    flags={
        "model": Flag("--model"),
        "revision": Flag("--revision"),
        "config": Flag("--config --extra_llm_api_options"),
        "tp": Flag("--tp_size --tensor_parallel_size", count, Role.SETTING),
        "ep": Flag("--ep_size --moe_expert_parallel_size", limit, Role.SETTING),
        "dp_attention": Flag("--enable_attention_dp", switch, Role.SETTING, "attention_dp"),
        "kv_dtype": Flag(f"{_CACHE}dtype --kv_cache_dtype", table.cache_type, Role.SETTING),
        "attention_backend": Flag("--attn_backend", role=Role.SETTING),
        "memory_fraction": Flag(
            f"{_CACHE}free_gpu_memory_fraction --free_gpu_memory_fraction "
            "--kv_cache_free_gpu_memory_fraction",
            float,
            Role.SETTING,
        ),
        "max_context": Flag("--max_seq_len", limit, Role.LIMIT, reason=table.HOLDS_CONTEXT),
        "max_requests": Flag(
            "--max_batch_size", limit, Role.LIMIT, reason="so that the planned batch runs and fits"
        ),
        "step_tokens": Flag("--max_num_tokens", limit, Role.LIMIT, reason=table.HOLDS_STEP),
        "chunks": Flag(
            "--enable_chunked_prefill",
            switch,
            Role.LIMIT,
            reason="or a prompt above --max_num_tokens is refused",
        ),
        "graphs": Flag(_GRAPHS[:-1]),
        "graph_requests": Flag(f"{_GRAPHS}max_batch_size", limit, Role.LIMIT, reason=table.HOLDS_GRAPH),
        "graph_sizes": Flag(f"{_GRAPHS}batch_sizes", lambda text: max(map(int, json.loads(text)))),
        "pads_graphs": Flag(f"{_GRAPHS}enable_padding", switch, Role.LIMIT, reason=table.HOLDS_GRAPH),
        "prefix_caching": Flag(f"{_CACHE}enable_block_reuse", switch, setting="cached_share"),
        "method": Flag(f"{_SPEC}decoding_type", table.method, Role.DRAFTER),
        "draft": Flag(f"{_SPEC}speculative_model {_SPEC}speculative_model_dir", role=Role.DRAFTER),
        "draft_backend": Flag(f"{_SPEC}attention_backend", role=Role.DRAFTER),
        "draft_length": Flag(f"{_SPEC}max_draft_len {_SPEC}num_nextn_predict_layers", count, Role.LENGTH),
        "block": Flag(f"{_SPEC}block_size", count, Role.LENGTH),
        "schedule": Flag(f"{_SPEC}draft_len_schedule", _schedule, Role.LENGTH),
        "cut_off": Flag(f"{_SPEC}max_concurrency", count, Role.LENGTH),
        "tree": Flag(f"{_SPEC}use_dynamic_tree", switch, Role.LENGTH),
        "branches": Flag(f"{_SPEC}dynamic_tree_max_topK", count, Role.LENGTH),
        "tree_drafts": Flag(f"{_SPEC}max_total_draft_tokens", count, Role.LENGTH),
        "fixed_tree": Flag(
            f"{_SPEC}eagle_choices",
            switch,
            Role.SETTING,
            "draft_length",
            unmodelled="a tree of a fixed shape",
        ),
        "two_models": Flag(
            f"{_SPEC}eagle3_one_model",
            table.switched_off,
            unmodelled="a drafter in an engine of its own",
            approximate=True,
        ),
        "waits": Flag("--disable_overlap_scheduler", switch, unmodelled=table.NO_OVERLAP, approximate=True),
        "pp": Flag(
            "--pp_size --pipeline_parallel_size",
            several,
            Role.SETTING,
            "tp",
            unmodelled="pipeline parallelism",
        ),
        "cp": Flag(
            "--cp_size --context_parallel_size", several, Role.SETTING, "tp", unmodelled="context parallelism"
        ),
        "lora": Flag("--lora_config", setting="model", unmodelled="LoRA adapters"),
        "runtime": Flag(
            "--backend", lambda text: text != "pytorch", unmodelled="a backend other than PyTorch"
        ),
        "beams": Flag("--max_beam_width", several, unmodelled="beam search"),
        "set": Flag("--set", unmodelled="keys that are set outside the config file"),
        "cache_size": Flag(f"{_CACHE}max_tokens", limit, unmodelled=table.CACHE_SIZE, approximate=True),
        "cache_bytes": Flag(
            f"{_CACHE}max_gpu_total_bytes", limit, unmodelled=table.CACHE_SIZE, approximate=True
        ),
    },
    interpret=_interpret,
    keep=_keep,
    needs=_needs,
    program=r"((\S*/)?trtllm-serve|-m tensorrt_llm\.commands\.serve)( serve|(?! disagg| mm_emb))",
    usual_program=("trtllm-serve",),
    config_name="specplan-trtllm.yaml",
    release=r"tensorrt-llm/release:(\d+\.\d+\.\d+)",
    takes_operand=True,
    keys_in_file=True,
    config_signs=r"kv-cache-config|cuda-graph-config|max-num-tokens|max-batch-size|enable-attention-dp|decoding-type",
)
