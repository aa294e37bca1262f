"""llama.cpp's flags, each of which may also be a variable. Scripts still have the older spellings."""

import os
import re

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.core.names import ComputeBackend
from specplan.core.setting_types import ALL_LAYERS
from specplan.engines import flag_table as table
from specplan.engines.flag_table import Flag, FlagTable, Role, Values, count, limit, switch
from specplan.engines.flags import Flags
from specplan.engines.plan import EnginePlan

_USUAL_SLOTS = 4
_USUAL_LENGTH = 3
_USUAL_PROJECTOR_GIB = 0.9
_USUAL_LOOKUP, _LONG_LOOKUP = 48, 64
_OLD_P_MIN = 0.75
_REMOVED = ("--draft", "--draft-n", "--draft-max", "$LLAMA_ARG_DRAFT_MAX")
_ALL_EXPERTS = r"(\.?\*?\\?\.?(ffn_(\.\*|\((?=.*up)(?=.*down)(?=.*gate)[a-z|_]+\)))?_?)exps\\?\.?\*?=CPU"


def _flag(names: str, variable: str) -> str:
    return f"{names} $LLAMA_ARG_{variable}"


def _methods(text: str) -> dict[str, Method]:
    """By name, since its several lookups are one method."""
    return {
        name: Method(
            name.removeprefix("draft-").replace("simple", "draft") if name.startswith("draft-") else name
        )
        for name in text.split(",")
        if name != "none"
    }


def _interpret_methods(values: Values) -> None:
    """Of several kinds, the one with weights is the drafter."""
    if methods := values.pop("method", None):
        values["method"] = drafter = max(methods.values(), key=lambda one: one.traits.weights is not None)
        if "ngram-mod" in methods:
            values["usual_lookup"] = _LONG_LOOKUP
        if drafter.traits.weights and Method.NGRAM in methods.values():
            values["stacks_lookup"] = True
            values.remarks.append("The server's stacked lookup is costed only with --lookup-share.")


def _gate(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError
    return min(float(text), 0.999)


def _layers(text: str) -> int | None:
    return None if text in ("all", "auto", "-1") or count(text) >= ALL_LAYERS else count(text)


def _cards(text: str) -> int:
    return sum(float(share) > 0 for share in re.split("[,/]", text))


def _interpret(values: Values) -> None:
    _interpret_methods(values)
    if repository := values.get("repository"):
        file = values.get("file")
        values.derive(
            "model", f"{repository.partition(':')[0]}:{file}" if file else _tagged(repository), "repository"
        )
    if repository := values.get("draft_repository"):
        values.derive("draft", _tagged(repository), "draft_repository")
    _interpret_layout(values)
    if values.get("no_projector"):
        values.derive("projector_gib", 0.0, "no_projector")
    elif projector := values.get("projector"):
        size = os.path.getsize(projector) if os.path.isfile(projector) else 0  # noqa: PTH113, PTH202
        values.derive("projector_gib", round(size / 2**30, 2) or _USUAL_PROJECTOR_GIB, "projector")
    types = [values.get(key) or Dtype.FP16 for key in ("kv_dtype", "value_dtype")]
    if types[0] != types[1]:
        key = "kv_dtype" if "kv_dtype" in values else "value_dtype"
        values.refusals.append((key, f"gives {types[0]} keys beside {types[1]} values", "kv_dtype"))
        values.pop("kv_dtype", None)
    if "cache_tokens" in values.where:
        _interpret_context(values)
    if values.get("draft") and "method" not in values.where:
        values.derive("method", Method.DRAFT_MODEL, "draft")
        if values.spelled.get("draft_length") not in _REMOVED:
            values["lacks_method"] = True
            values.remarks.append(
                f"{values.where['draft']} is taken to draft. New builds also need --spec-type."
            )
    if values.get("method") is Method.NGRAM:
        values["draft_length"] = values.get("lookup_length") or values.get("usual_lookup", _USUAL_LOOKUP)
    elif values.get("method") and "draft_length" not in values.where:
        values["draft_length"] = _USUAL_LENGTH
    if values.spelled.get("draft_length") in _REMOVED and "p_min" not in values:
        values["p_min"] = _OLD_P_MIN


def _interpret_context(values: Values) -> None:
    slots = None if values.get("unified") else values.get("max_requests")
    values.derive("shared_context", not slots, "cache_tokens")
    if tokens := values.get("cache_tokens"):  # 0 is the model's own limit
        values.derive("max_context", tokens // (slots or 1), "cache_tokens")


def _tagged(repository: str) -> str:
    """With no tag llama.cpp takes Q4_K_M, or else the only type of a repository that is named after one."""
    named = re.search(r"(?i)-(i?q\d_\w+)-gguf$", repository)
    return repository if ":" in repository else f"{repository}:{named[1].upper() if named else 'Q4_K_M'}"


def _interpret_layout(values: Values) -> None:
    if values.get("cpu_experts") or re.fullmatch(_ALL_EXPERTS, values.get("tensors", "")):
        values.derive("cpu_moe_layers", ALL_LAYERS, "cpu_experts" if values.get("cpu_experts") else "tensors")
        values.pop("tensors", None)
    if values.get("devices") == "none":
        values.derive("gpu_layers", 0, "devices")
    elif backend := re.match("(?i)cuda|rocm|vulkan|sycl", values.get("devices", "")):
        values.derive("backend", ComputeBackend(backend[0].lower()), "devices")
    if values.get("gpu_layers") == 0 or not values.get("draft"):  # the drafter is then where the target is
        values.pop("draft_layers", None)
        values.pop("draft_devices", None)
    cards, origin = values.gpus or 1, "its GPUs"
    if values.get("shares") or values.get("devices"):
        origin = "shares" if values.get("shares") else "devices"
        cards = values.get("shares") or len(values["devices"].split(","))
    if cards > 1 and values.get("split") != "none":
        values.remarks.append(f"The {cards} cards are taken to be alike, and to share the model evenly.")
        values.derive("tp" if values.get("split") in ("row", "tensor") else "layer_split", cards, origin)
    elif values.get("split") in ("row", "tensor") and not values.gpus:
        values.refusals.append(
            ("split", "splits the model over a number of cards that it does not state", "tp")
        )


def _keep(plan: EnginePlan, flags: Flags) -> Flags:
    """It sets aside the whole cache at the start, so that shrinks only if the drafter leaves no room."""
    limits = plan.limits
    slots = limits.max_requests or int(flags["max_requests"] or 1)
    kept: Flags = {"max_requests": slots, "step_tokens": limits.step_tokens}
    if limits.max_context or (limits.shared_context is not None and plan.own_cache_tokens):
        is_whole = not limits.max_context and plan.own_cache_tokens == plan.target_positions
        kept["cache_tokens"] = 0 if is_whole else plan.own_cache_tokens
        kept["unified"] = bool(limits.shared_context)
    elif not flags["unified"]:
        kept["cache_tokens"] = int(flags["cache_tokens"] or 0) // int(flags["max_requests"] or 1) * slots
    return flags | kept


def _needs(key: str, plan: EnginePlan, values: Values) -> bool:
    is_old = values.spelled.get("draft_length") in _REMOVED  # such a build ends most drafts early by default
    more_slots = plan.max_batch > _USUAL_SLOTS and not values.get("max_requests")
    return {
        "max_requests": more_slots,
        "unified": more_slots,
        "cache_tokens": False,  # left to itself, it fits the cache to the memory
        "p_min": is_old or bool(plan.p_min),
    }.get(key, True)


TABLE = FlagTable(
    flags={
        "model": Flag(_flag("-m --model", "MODEL")),
        "repository": Flag(_flag("-hf -hfr --hf-repo", "HF_REPO"), setting="model"),
        "file": Flag(_flag("--hf-file -hff", "HF_FILE"), setting="model"),
        "cache_tokens": Flag(
            _flag("-c --ctx-size", "CTX_SIZE"),
            limit,
            Role.LIMIT,
            reason="so that the cache holds the planned slots, and fits beside the drafter",
        ),
        "max_requests": Flag(
            _flag("--parallel -np", "N_PARALLEL"), limit, Role.LIMIT, reason=table.HOLDS_BATCH
        ),
        "unified": Flag(
            _flag("--kv-unified -kvu", "KV_UNIFIED"),
            switch,
            Role.LIMIT,
            reason="so that the slots still share the cache",
        ),
        "step_tokens": Flag(_flag("--ubatch-size -ub", "UBATCH"), limit),
        "gpu_layers": Flag(_flag("-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS"), _layers, Role.SETTING),
        "cpu_moe_layers": Flag(_flag("--n-cpu-moe -ncmoe", "N_CPU_MOE"), count, Role.SETTING),
        "threads": Flag(_flag("--threads -t", "THREADS"), limit, Role.SETTING),
        "batch_threads": Flag("--threads-batch -tb", limit, Role.SETTING),
        "cpu_experts": Flag(_flag("--cpu-moe -cmoe", "CPU_MOE"), switch, Role.SETTING, "cpu_moe_layers"),
        "split": Flag(_flag("--split-mode -sm", "SPLIT_MODE"), str, Role.SETTING, "layer_split"),
        "shares": Flag(_flag("--tensor-split -ts", "TENSOR_SPLIT"), _cards, Role.SETTING, "layer_split"),
        "devices": Flag(_flag("--device -dev", "DEVICE"), setting="layer_split"),
        "kv_dtype": Flag(_flag("--cache-type-k -ctk", "CACHE_TYPE_K"), table.cache_type, Role.SETTING),
        "value_dtype": Flag(
            _flag("--cache-type-v -ctv", "CACHE_TYPE_V"), table.cache_type, Role.SETTING, "kv_dtype"
        ),
        "method": Flag(
            _flag("--spec-type", "SPEC_TYPE"),
            _methods,
            Role.DRAFTER,
            reason="as the plan was costed with that",
        ),
        "draft": Flag(
            _flag("-md --model-draft --spec-draft-model $LLAMA_ARG_MODEL_DRAFT", "SPEC_DRAFT_MODEL"),
            role=Role.DRAFTER,
        ),
        "draft_repository": Flag(
            _flag("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "SPEC_DRAFT_HF_REPO"),
            str,
            Role.DRAFTER,
            "draft",
        ),
        "draft_layers": Flag(
            _flag("-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", "N_GPU_LAYERS_DRAFT"),
            lambda text: text == "0",
            Role.DRAFTER,
            unmodelled="a drafter on the CPU",
        ),
        "draft_devices": Flag(
            "--device-draft -devd --spec-draft-device",
            lambda text: text == "none",
            unmodelled="a drafter on the CPU",
        ),
        "draft_key_dtype": Flag("--cache-type-k-draft -ctkd --spec-draft-type-k", role=Role.DRAFTER),
        "draft_value_dtype": Flag("--cache-type-v-draft -ctvd --spec-draft-type-v", role=Role.DRAFTER),
        "draft_length": Flag(
            " ".join([_flag("--spec-draft-n-max", "SPEC_DRAFT_N_MAX"), *_REMOVED]), count, Role.LENGTH
        ),
        "least_length": Flag(
            _flag("--spec-draft-n-min --draft-min --draft-n-min", "SPEC_DRAFT_N_MIN"),
            count,
            Role.LENGTH,
            reason="so that no short draft is thrown away",
        ),
        "p_min": Flag(
            _flag("--spec-draft-p-min --draft-p-min", "SPEC_DRAFT_P_MIN"),
            _gate,
            Role.LENGTH,
            reason="as the plan was costed with this gate",
        ),
        "lookup_match": Flag("--spec-ngram-simple-size-n", count, Role.LENGTH),
        "lookup_length": Flag(
            "--spec-ngram-simple-size-m --spec-ngram-mod-n-max "
            "--spec-ngram-map-k-size-m --spec-ngram-map-k4v-size-m",
            count,
            Role.LENGTH,
        ),
        "tensors": Flag(
            _flag("--override-tensor -ot", "OVERRIDE_TENSOR"),
            str,
            Role.SETTING,
            "cpu_moe_layers",
            unmodelled="tensors placed by name",
        ),
        "cpu_ffn": Flag(
            _flag("--n-cpu-ffn -ncffn", "N_CPU_FFN"),
            count,
            Role.SETTING,
            "gpu_layers",
            unmodelled="dense layers split with the CPU",
        ),
        "host_cache": Flag("--no-kv-offload -nkvo", switch, unmodelled="a KV cache in the host's memory"),
        "rpc": Flag(_flag("--rpc", "RPC"), unmodelled="layers on other machines"),
        "lora": Flag("--lora --lora-scaled", setting="model", unmodelled="LoRA adapters"),
        "pooling": Flag(
            _flag("--embeddings --embedding --rerank --reranking", "EMBEDDINGS"),
            switch,
            setting="model",
            unmodelled="embeddings",
        ),
        "router": Flag(
            _flag("--models-dir --models-preset", "MODELS_DIR"),
            setting="model",
            unmodelled="several models behind one router",
        ),
        "preset": Flag(
            "--spec-default --fim-qwen-7b-spec --fim-qwen-14b-spec",
            switch,
            Role.DRAFTER,
            "method",
            unmodelled="a preset's own drafter",
        ),
        "flash": Flag(
            _flag("--flash-attn -fa", "FLASH_ATTN"),
            table.switched_off,
            unmodelled="attention without its fused kernel",
            approximate=True,
        ),
        "projector": Flag(_flag("--mmproj -mm", "MMPROJ"), setting="projector_gib"),
        "no_projector": Flag(
            "--no-mmproj --no-mmproj-auto --no-mmproj-offload", switch, setting="projector_gib"
        ),
    },
    interpret=_interpret,
    keep=_keep,
    needs=_needs,
    program=r"(\S*[/\\])?llama-server(\.exe)?",
    usual_program=("llama-server",),
    cpu_image=r"(ggml-org|ggerganov)/llama\.cpp:server(-b\d+)?$",
    image=r"llama\.?-?cpp[^:]*:server",
    release=r"(?:ggml-org|ggerganov)/llama\.cpp:\S*\b(b\d{4,5})\b",
)
