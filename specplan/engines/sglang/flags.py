"""SGLang's flags. Read from the source of 1.0.1, with the older spellings that manifests still have."""

import json

from specplan.core.methods import Method
from specplan.engines import flag_table as table
from specplan.engines.flag_table import Flag, FlagTable, Role, Values, count, limit, several, switch
from specplan.engines.flags import Flags
from specplan.engines.plan import EnginePlan
from specplan.engines.sglang.memory import REQUEST_CAP

_NGRAM_TOKENS = 12
_NO_LIMIT = 65_536


def _schedule(text: str) -> tuple[tuple[int, int, int], ...]:
    """The keys of its file are lower bounds."""
    steps = {int(key): max(one["candidate_steps"]) for key, one in json.loads(text).items() if key.isdigit()}
    firsts = sorted(steps)
    return tuple(
        (first, next_ - 1, steps[first])
        for first, next_ in zip(firsts, [*firsts[1:], _NO_LIMIT + 1], strict=True)
    )


def _interpret(values: Values) -> None:
    if values.get("dp_attention") and "attention_dp" not in values:
        values.derive("attention_dp", values.pop("replicas", 1), "dp_attention")
    if values.get("all_to_all") == "deepep":
        values.derive("deepep", True, "all_to_all")
    if values.get("all_to_all", "none") != "none" or values.get("spreads_experts"):
        values.derive(
            "ep", values.get("tp", 1), "spreads_experts" if values.get("spreads_experts") else "all_to_all"
        )
    if values.get("role") == "prefill":
        values.refusals.append(("role", "makes it a prefill server, which drafts nothing", None))
    elif values.get("role") == "decode":
        values.derive("disaggregated", True, "role")
    if values.get("no_prefix_cache"):
        values.derive("prefix_caching", False, "no_prefix_cache")
    if values.get("step_tokens"):  # the attention groups share a chunk
        values["step_tokens"] //= values.get("attention_dp", 1)
    if method := values.get("method"):
        _interpret_drafts(values, method)


def _interpret_drafts(values: Values, method: Method) -> None:
    if method is Method.EAGLE and "draft" not in values.where:
        values["method"] = Method.MTP
    tokens = values.get("verified")
    if method is Method.NGRAM:
        values["draft_length"] = (tokens or _NGRAM_TOKENS) - 1
    elif method.traits.block:
        values["draft_length"] = values.get("block") or (tokens and tokens - 1)
    elif values.get("branches", 1) > 1 and tokens:
        values.derive("tree_tokens", tokens, "verified")


def _keep(plan: EnginePlan, flags: Flags) -> Flags:
    limits = plan.limits
    kept: Flags = {
        "max_context": limits.max_context,
        "step_tokens": limits.step_tokens and limits.step_tokens * plan.attention_dp,
        "eager": limits.eager,
        "graph_requests": limits.graph_requests,
        "no_prefix_cache": limits.prefix_caching is False,
    }
    return flags | {key: value for key, value in kept.items() if value}


def _needs(key: str, plan: EnginePlan, _values: Values) -> bool:
    return plan.draft_length > 0 and (key != "max_requests" or plan.max_batch > REQUEST_CAP)


TABLE = FlagTable(
    flags={
        "model": Flag("--model-path --model"),
        "revision": Flag("--revision"),
        "config": Flag("--config"),
        "tp": Flag("--tp-size --tp --tensor-parallel-size", count, Role.SETTING),
        "ep": Flag("--ep-size --ep --expert-parallel-size", count, Role.SETTING),
        "attention_dp": Flag("--attn-dp-size --attention-data-parallel-size", count, Role.SETTING),
        "replicas": Flag("--dp-size --dp --data-parallel-size", count),
        "dp_attention": Flag("--enable-dp-attention", switch),
        "spreads_experts": Flag("--enable-ep-moe --enable-deepep-moe", switch),
        "all_to_all": Flag("--moe-a2a-backend"),
        "role": Flag("--disaggregation-mode", role=Role.SETTING, setting="disaggregated"),
        "dtype": Flag("--dtype", table.wide_type, Role.SETTING, "weight_dtype"),
        "weight_dtype": Flag("--quantization", table.conversion, Role.SETTING),
        "kv_dtype": Flag("--kv-cache-dtype", table.cache_type, Role.SETTING),
        "attention_backend": Flag(
            "--attention-backend --decode-attention-backend", table.backend, Role.SETTING
        ),
        "memory_fraction": Flag("--mem-fraction-static", float, Role.SETTING),
        "max_context": Flag("--context-length", limit),
        "max_requests": Flag("--max-running-requests", limit, Role.LIMIT, reason=table.HOLDS_BATCH),
        "step_tokens": Flag("--chunked-prefill-size", limit),
        "graph_requests": Flag("--cuda-graph-max-bs-decode --cuda-graph-max-bs", limit),
        "eager": Flag("--disable-cuda-graph --disable-decode-cuda-graph", switch),
        "no_prefix_cache": Flag("--disable-radix-cache", switch, setting="cached_share"),
        "longer_context": Flag(
            "$SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
            switch,
            Role.LIMIT,
            reason="or SGLang refuses a drafter that has fewer positions than the target",
        ),
        "method": Flag("--speculative-algorithm", table.method, Role.DRAFTER),
        "draft": Flag(
            "--speculative-draft-model-path --speculative-draft-model --speculative-draft", role=Role.DRAFTER
        ),
        "draft_revision": Flag("--speculative-draft-model-revision", role=Role.DRAFTER),
        "token_map": Flag("--speculative-token-map", role=Role.DRAFTER),
        "head_by_group": Flag(
            "--enable-dp-lm-head", switch, Role.LIMIT, reason="as a block drafter needs it"
        ),
        "draft_length": Flag("--speculative-num-steps", count, Role.LENGTH),
        "branches": Flag("--speculative-eagle-topk", count, Role.LENGTH),
        "verified": Flag(
            "--speculative-num-draft-tokens --speculative-dflash-block-size", count, Role.LENGTH
        ),
        "block": Flag("--speculative-dspark-block-size", count, Role.LENGTH),
        "breadth": Flag("--speculative-ngram-max-bfs-breadth", count, Role.LENGTH),
        "adaptive": Flag("--speculative-adaptive", switch, Role.LENGTH),
        "schedule": Flag("--speculative-adaptive-config", _schedule, Role.LENGTH, in_file=True),
        "draft_dtype": Flag(
            "--speculative-draft-model-quantization",
            lambda text: table.conversion(text.replace("unquant", "none")),
        ),
        "pp": Flag(
            "--pp-size --pp --pipeline-parallel-size",
            several,
            Role.SETTING,
            "tp",
            unmodelled="pipeline parallelism",
        ),
        "dcp": Flag(
            "--dcp-size --decode-context-parallel-size",
            several,
            Role.SETTING,
            "tp",
            unmodelled="context parallelism",
        ),
        "machines": Flag("--nnodes", lambda text: text != "1", approximate=True),
        "lora": Flag("--enable-lora", switch, setting="model", unmodelled="LoRA adapters"),
        "lora_paths": Flag("--lora-paths", setting="model", unmodelled="LoRA adapters"),
        "offload": Flag("--cpu-offload-gb", float, unmodelled="weights in the host's memory"),
        "cpu_experts": Flag("--kt-weight-path", unmodelled="experts on the CPU"),
        "pooling": Flag("--is-embedding", switch, unmodelled="a model that generates no text"),
        "torchao": Flag("--torchao-config", setting="weight_dtype", unmodelled="TorchAO's quantisation"),
        "overrides": Flag(
            "--json-model-override-args", unmodelled="changes to the model's config", approximate=True
        ),
        "cache_size": Flag("--max-total-tokens", unmodelled=table.CACHE_SIZE, approximate=True),
        "waits": Flag("--disable-overlap-schedule", switch, unmodelled=table.NO_OVERLAP, approximate=True),
        "overlap": Flag(
            "--enable-two-batch-overlap", switch, unmodelled="overlapped half batches", approximate=True
        ),
    },
    interpret=_interpret,
    keep=_keep,
    needs=_needs,
    program=r"(\S*/)?sglang serve|-m sglang\.launch_server",
    usual_program=("python", "-m", "sglang.launch_server"),
    release=r"lmsysorg/sglang:v?(\d+\.\d+\.\d+)",
    abbreviates=True,
    config_signs=r"model-path|mem-fraction-static|tp-size|context-length|max-running-requests|speculative-algorithm",
)
