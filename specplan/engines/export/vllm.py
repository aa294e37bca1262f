"""vLLM counts D, and its schedule is a list of inclusive ranges whose last length carries on."""

import json
from typing import Any

from specplan.core.dtypes import Dtype
from specplan.core.names import Method
from specplan.engines.export.exporter import Exporter, Flags, Written, above, shell_command
from specplan.engines.export.plan import DraftRange, EnginePlan

_METHODS = {
    Method.DRAFT_MODEL: "draft_model",
    Method.EAGLE: "eagle",
    Method.EAGLE3: "eagle3",
    Method.MTP: "mtp",
    Method.DFLASH: "dflash",
    Method.DSPARK: "dspark",
    Method.NGRAM: "ngram",
}
_DTYPES = {Dtype.FP32: "float32"}  # left alone, it serves a 32-bit checkpoint in 16
_KV_DTYPES = {Dtype.BF16: "bfloat16", Dtype.FP16: "float16", Dtype.FP8: "fp8", Dtype.NVFP4: "nvfp4"}
_DEFAULT_SEQUENCES = 256  # --max-num-seqs, on all but the largest GPUs


def _broken_rule(method: Method, length: int, mtp_modules: int, depth_limit: int | None) -> str | None:
    if method is Method.MTP and length > mtp_modules and length % mtp_modules:
        return f"beyond the model's {mtp_modules} MTP modules it takes only multiples of {mtp_modules}"
    return None


def _speculative_config(plan: EnginePlan) -> dict[str, Any]:
    config: dict[str, Any] = {"method": _METHODS[plan.method]}
    if plan.drafter:
        config["model"] = plan.drafter
    config["num_speculative_tokens"] = plan.draft_length
    if plan.is_schedule:
        closing = [DraftRange(plan.max_batch + 1, 2 * plan.max_batch, 0)] * bool(plan.ranges[-1].draft_length)
        config["num_speculative_tokens_per_batch_size"] = [*plan.ranges, *closing]
    return config


def _write(plan: EnginePlan) -> Written:
    config = json.dumps(_speculative_config(plan), separators=(",", ":")) if plan.draft_length else None
    flags: Flags = {
        "--tensor-parallel-size": above(plan.tp, 1),
        "--enable-expert-parallel": plan.ep > 1,
        "--dtype": plan.weight_dtype and _DTYPES.get(plan.weight_dtype),
        "--kv-cache-dtype": plan.kv_dtype and _KV_DTYPES[plan.kv_dtype],
        "--attention-backend": plan.attention_backend and plan.attention_backend.upper(),
        "--gpu-memory-utilization": plan.memory_fraction,
        "--max-model-len": None if plan.holds_longest else "auto",
        "--max-num-seqs": above(plan.max_batch, _DEFAULT_SEQUENCES),
        "--speculative-config": config,
    }
    notes = []
    if not plan.holds_longest:
        notes.append(
            "vLLM starts only if the cache holds one sequence at the model's position limit, which it may "
            "not here: --max-model-len auto lowers the limit to what fits."
        )
    if 1 < plan.ep < plan.tp:
        notes.append(f"vLLM spreads the experts over all {plan.tp} GPUs, not over the plan's {plan.ep}.")
    if config and plan.is_schedule:
        notes.append(
            "vLLM's batch counts the requests in prefill too. At a scheduled length of 0 it still runs the "
            "drafter, so a server that stays at such loads is faster with no speculation at all."
        )
    return Written(shell_command(["vllm", "serve", plan.target], flags), config or "", notes=notes)


EXPORTER = Exporter(
    title="vLLM",
    version="0.35.0",
    methods=_METHODS,
    write=_write,
    schedule_methods=_METHODS,
    kv_dtypes=_KV_DTYPES,
    broken_rule=_broken_rule,
)
