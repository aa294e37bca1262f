"""SGLang counts D + 1 in most flags, and its schedule is a file keyed by lower bounds."""

import json

from specplan.core.dtypes import Dtype
from specplan.core.names import Method
from specplan.engines.export.exporter import Exporter, Flags, Written, above, quoted, shell_command
from specplan.engines.export.plan import EnginePlan, SettingsFile

_METHODS = {
    Method.DRAFT_MODEL: "STANDALONE",
    Method.EAGLE: "EAGLE",
    Method.EAGLE3: "EAGLE3",
    Method.MTP: "NEXTN",
    Method.DFLASH: "DFLASH",
    Method.DSPARK: "DSPARK",
    Method.NGRAM: "NGRAM",
}
_EAGLE_FAMILY = (Method.EAGLE, Method.EAGLE3, Method.MTP)
_KV_DTYPES = {Dtype.BF16: "bfloat16", Dtype.FP8: "fp8_e4m3", Dtype.NVFP4: "nvfp4"}
_REQUEST_CAP = 48  # what speculation makes of --max-running-requests when it is not given


def _length_flags(plan: EnginePlan) -> Flags:
    length = plan.draft_length
    if plan.method is Method.DSPARK:
        return {"--speculative-dspark-block-size": length}
    if plan.method is Method.DFLASH:
        return {"--speculative-num-draft-tokens": length + 1}
    if plan.method is Method.NGRAM:
        return {"--speculative-num-draft-tokens": length + 1, "--speculative-ngram-max-bfs-breadth": 1}
    return {
        "--speculative-num-steps": length,
        "--speculative-eagle-topk": plan.tree_branches,
        "--speculative-num-draft-tokens": plan.tree_tokens or length + 1,
    }


def _adaptive_config(plan: EnginePlan) -> SettingsFile:
    """A single candidate for each range pins its length."""
    lengths = {item.min_batch: item.draft_length for item in plan.ranges}
    if plan.max_batch < _REQUEST_CAP and plan.ranges[-1].draft_length:
        lengths[plan.max_batch + 1] = 0
    entries = (f'  "{batch}": {json.dumps({"candidate_steps": [steps]})}' for batch, steps in lengths.items())
    return SettingsFile(name="specplan-adaptive.json", content="{\n" + ",\n".join(entries) + "\n}\n")


def _write(plan: EnginePlan) -> Written:
    file = _adaptive_config(plan) if plan.is_schedule and plan.draft_length else None
    speculation: Flags = {}
    notes = []
    if plan.draft_length:
        speculation = {
            "--speculative-algorithm": _METHODS[plan.method],
            "--speculative-draft-model-path": plan.drafter,
            **_length_flags(plan),
            "--speculative-adaptive": file is not None,
            "--speculative-adaptive-config": file.name if file else None,
            "--max-running-requests": above(plan.max_batch, _REQUEST_CAP),
        }
        if plan.max_batch <= _REQUEST_CAP:
            notes.append(f"With speculation SGLang runs at most {_REQUEST_CAP} requests at once by default.")
    if file:
        notes.append(
            "SGLang rounds the batch up to a CUDA graph's size before it looks up the length. It drops the "
            "schedule under attention data parallelism, multi-layer EAGLE or two-batch overlap."
        )
    flags: Flags = {
        "--model-path": plan.target,
        "--tp-size": above(plan.tp, 1),
        "--ep-size": above(plan.ep, 1),
        "--kv-cache-dtype": plan.kv_dtype and _KV_DTYPES[plan.kv_dtype],
        "--attention-backend": plan.attention_backend,
        "--mem-fraction-static": plan.memory_fraction,
        **speculation,
    }
    command = shell_command(["python", "-m", "sglang.launch_server"], flags)
    return Written(command, " ".join(quoted(speculation)), file, notes)


EXPORTER = Exporter(
    title="SGLang",
    version="1.0.1",
    methods=_METHODS,
    write=_write,
    schedule_methods=_EAGLE_FAMILY,
    tree_methods=(Method.DRAFT_MODEL, *_EAGLE_FAMILY),
    kv_dtypes=_KV_DTYPES,
)
