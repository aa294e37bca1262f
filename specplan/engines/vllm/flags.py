"""vLLM's flags. Read from the source of 0.32 and 0.35, with the older spellings that manifests still have."""

import json
import re

from specplan.core.methods import Method
from specplan.engines import flag_table as table
from specplan.engines.flag_table import Flag, FlagTable, Role, Values, count, limit, several, switch
from specplan.engines.flags import Flags
from specplan.engines.plan import EnginePlan

_SPEC, _GRAPHS = "--speculative-config.", "--compilation-config."


def _schedule(text: str) -> tuple[tuple[int, int, int], ...]:
    return tuple((int(first), int(last), int(length)) for first, last, length in json.loads(text))


def _largest(text: str) -> int:
    return max(map(int, re.findall(r"\d+", text)))


def _interpret(values: Values) -> None:
    if (groups := values.get("attention_dp", 1)) > 1:  # its sizes are for each data-parallel rank
        values.derive("tp", values.get("tp", 1) * groups, "attention_dp")
        if values.get("max_requests"):
            values["max_requests"] *= groups
    if values.get("spreads_experts"):
        values.derive("ep", values.get("tp", 1), "spreads_experts")
    if values.get("graph_mode") == "NONE" or values.get("optimization") == "0":
        values.derive("eager", True, "graph_mode" if "graph_mode" in values else "optimization")
    if values.get("graph_sizes") and not values.get("graph_tokens"):
        values.derive("graph_tokens", values["graph_sizes"], "graph_sizes")
    if values.get("role") == "kv_producer":
        values.refusals.append(("role", "makes it a prefill server, which drafts nothing", None))
    elif values.get("role") == "kv_consumer":
        values.derive("disaggregated", True, "role")
    _interpret_drafts(values)


def _interpret_drafts(values: Values) -> None:
    """With no method, it goes by the drafter's name and then by its config."""
    if "method" not in values.where and re.search(r"(?i)gemma.*-assistant", values.get("draft", "")):
        values.derive("method", Method.MTP, "draft")
    elif "method" not in values.where and (draft := values.get("draft")):
        named = re.search(r"^\[?(ngram)\]?$|(eagle3|eagle(?=-)|dflash|dspark)", draft.lower())
        values.derive("method", Method(named[1] or named[2]) if named else Method.DRAFT_MODEL, "draft")
    elif "method" not in values and "draft" not in values.where and values.get("draft_length"):
        values.derive("method", Method.MTP, "draft_length")  # as older releases took it
    if values.get("parallel_drafts"):
        values["method"] = Method.PARD if values.get("method") is Method.DRAFT_MODEL else Method.PEAGLE
    if values.get("method") is Method.SUFFIX:
        values.setdefault("draft_length", 8)


def _keep(plan: EnginePlan, flags: Flags) -> Flags:
    limits = plan.limits
    kept: Flags = {
        "max_context": flags.get("max_context") or limits.max_context,
        "max_requests": limits.max_requests and plan.in_each_group(limits.max_requests),
        "step_tokens": flags.get("step_tokens") or limits.step_tokens,
        "eager": limits.eager,
        "graph_tokens": limits.graph_tokens,
        "--no-enable-prefix-caching": limits.prefix_caching is False,
    }
    if limits.eager or limits.graph_tokens:
        flags = flags | {"--compilation-config": None, "graph_tokens": None}
    return flags | {key: value for key, value in kept.items() if value}


def _needs(key: str, plan: EnginePlan, values: Values) -> bool:
    if key == "max_requests":  # it starts only if it has room for every request's recurrent states
        more_states = plan.recurrent and plan.draft_length > values.get("draft_length", 0)
        return more_states or plan.in_each_group(plan.max_batch) > plan.default_requests
    return plan.draft_length > 0


TABLE = FlagTable(
    flags={
        "model": Flag("--model --model-id --model-tag"),
        "revision": Flag("--revision --model-revision"),
        "config": Flag("--config"),
        "tp": Flag("--tensor-parallel-size -tp", count, Role.SETTING),
        "attention_dp": Flag("--data-parallel-size -dp", count, Role.SETTING),
        "spreads_experts": Flag("--enable-expert-parallel -ep", switch, Role.SETTING, "ep"),
        "deepep": Flag("--all2all-backend $VLLM_ALL2ALL_BACKEND", lambda text: text == "deepep_low_latency"),
        "role": Flag("--kv-transfer-config.kv_role", setting="disaggregated"),
        "dtype": Flag("--dtype", table.wide_type, Role.SETTING, "weight_dtype"),
        "weight_dtype": Flag("--quantization -q", table.conversion, Role.SETTING),
        "kv_dtype": Flag("--kv-cache-dtype", table.cache_type, Role.SETTING),
        "attention_backend": Flag(
            "--attention-backend --attention-config.backend $VLLM_ATTENTION_BACKEND",
            table.backend,
            Role.SETTING,
        ),
        "memory_fraction": Flag("--gpu-memory-utilization --device-memory-utilization", float, Role.SETTING),
        "max_context": Flag("--max-model-len", limit, Role.LIMIT, reason=table.HOLDS_CONTEXT),
        "max_requests": Flag("--max-num-seqs", limit, Role.LIMIT, reason=table.HOLDS_BATCH),
        "step_tokens": Flag("--max-num-batched-tokens", limit, Role.LIMIT, reason=table.HOLDS_STEP),
        "graph_tokens": Flag(
            f"--max-cudagraph-capture-size {_GRAPHS}max_cudagraph_capture_size",
            limit,
            Role.LIMIT,
            reason=table.HOLDS_GRAPH,
        ),
        "graph_requests": Flag(
            f"{_GRAPHS}max_decode_cudagraph_capture_requests", limit, Role.LIMIT, reason=table.HOLDS_GRAPH
        ),
        "decode_graph_tokens": Flag(
            f"{_GRAPHS}max_decode_cudagraph_capture_tokens", limit, Role.LIMIT, reason=table.HOLDS_GRAPH
        ),
        "replays": Flag(
            "--use-replayssm", switch, Role.LIMIT, reason="so that drafts keep no recurrent states"
        ),
        "replayed": Flag(
            "--replayssm-buffer-len", count, Role.LIMIT, reason="so that a whole draft is replayed"
        ),
        "graph_sizes": Flag(
            f"--cudagraph-capture-sizes --cuda-graph-sizes {_GRAPHS}cudagraph_capture_sizes", _largest
        ),
        "graph_mode": Flag(f"{_GRAPHS}cudagraph_mode", str.upper),
        "optimization": Flag("--optimization-level -O"),
        "eager": Flag("--enforce-eager", switch),
        "prefix_caching": Flag("--enable-prefix-caching", switch, setting="cached_share"),
        "device": Flag("--device"),
        "method": Flag(f"{_SPEC}method --spec-method", table.method, Role.DRAFTER),
        "draft": Flag(f"{_SPEC}model --spec-model --speculative-model", role=Role.DRAFTER),
        "draft_revision": Flag(f"{_SPEC}revision", role=Role.DRAFTER),
        "parallel_drafts": Flag(f"{_SPEC}parallel_drafting", switch, Role.DRAFTER, "method"),
        "least_match": Flag(f"{_SPEC}prompt_lookup_min --ngram-prompt-lookup-min", role=Role.DRAFTER),
        "most_match": Flag(f"{_SPEC}prompt_lookup_max --ngram-prompt-lookup-max", role=Role.DRAFTER),
        "draft_length": Flag(
            f"{_SPEC}num_speculative_tokens --spec-tokens --num-speculative-tokens", count, Role.LENGTH
        ),
        "schedule": Flag(f"{_SPEC}num_speculative_tokens_per_batch_size", _schedule, Role.LENGTH),
        "draft_dtype": Flag(f"{_SPEC}quantization", table.conversion),
        "pp": Flag(
            "--pipeline-parallel-size -pp", several, Role.SETTING, "tp", unmodelled="pipeline parallelism"
        ),
        "dcp": Flag(
            "--decode-context-parallel-size -dcp",
            several,
            Role.SETTING,
            "tp",
            unmodelled="context parallelism",
        ),
        "pcp": Flag(
            "--prefill-context-parallel-size -pcp",
            several,
            Role.SETTING,
            "tp",
            unmodelled="context parallelism",
        ),
        "machines": Flag("--nnodes -n", lambda text: text != "1", approximate=True),
        "lora": Flag("--enable-lora", switch, setting="model", unmodelled="LoRA adapters"),
        "offload": Flag(
            "--cpu-offload-gb --offload-group-size", float, unmodelled="weights in the host's memory"
        ),
        "pooling": Flag(
            "--runner --task",
            lambda text: text not in ("auto", "generate", "text_generation", "transcription"),
            unmodelled="a model that generates no text",
        ),
        "overrides": Flag("--hf-overrides", unmodelled="changes to the model's config", approximate=True),
        "cache_size": Flag(
            "--kv-cache-memory-bytes --num-gpu-blocks-override", unmodelled=table.CACHE_SIZE, approximate=True
        ),
        "waits": Flag(
            "--async-scheduling", table.switched_off, unmodelled=table.NO_OVERLAP, approximate=True
        ),
        "overlap": Flag("--enable-dbo", switch, unmodelled="overlapped half batches", approximate=True),
    },
    aliases={"-sc": _SPEC[:-1], "-cc": _GRAPHS[:-1], "-ac": "--attention-config"},
    interpret=_interpret,
    keep=_keep,
    needs=_needs,
    program=r"(\S*/)?vllm serve|-m vllm\.entrypoints\.(openai\.)?api_server"
    r"|-m vllm(\.entrypoints\.cli\.main)? serve",
    usual_program=("vllm", "serve"),
    first_release=(0, 8, 5),
    cpu_image=r"vllm[\w-]*-cpu",
    image=r"vllm-openai|vllm-(\w+-)*release-repo",
    release=r"(?:\bvllm/vllm-openai[\w-]*|vllm-[\w-]*release-repo):v?(\d+\.\d+\.\d+)",
    abbreviates=True,
    takes_operand=True,
    config_signs=r"max-model-len|gpu-memory-utilization|max-num-seqs|tensor-parallel-size|served-model-name",
)
