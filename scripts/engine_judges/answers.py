"""The engines' stored answers, and how they differ from what we export and cost."""

import csv
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from scripts.engine_judges.grid import SETTINGS, Export
from specplan.core.dtypes import Dtype, parse_dtype
from specplan.core.methods import NGRAM_MATCH
from specplan.core.names import EngineName
from specplan.models.architecture import Attention

ENGINES = VLLM, SGLANG = (EngineName.VLLM, EngineName.SGLANG)
RESOLVED = (
    "backend", "graphs", "graph_requests", "graph_tokens", "cache", "fraction", "step_tokens",
    "context_limit", "match", "lengths",
)  # fmt: skip
COLUMNS = (*SETTINGS, "room", "holds_longest", "command", "verdict", *RESOLVED, "reason")
Row = dict[str, str]
_FRACTION_TOLERANCE = 0.01
_SIXTEEN_BITS = {Dtype.BF16, Dtype.FP16}


class LateRule(NamedTuple):
    """A refusal that an engine makes only as it loads the weights. Its source stands in for its verdict."""

    engine: EngineName
    ours: str
    path: str
    theirs: str


LATE_RULES = (
    LateRule(VLLM, "TRITON_ATTN attention backend cannot read a KV cache in fp8",
             "v1/attention/backends/triton_attn.py", "FP8 KV cache is not supported"),
    LateRule(VLLM, "TRITON_MLA attention backend cannot read a KV cache in fp8",
             "v1/attention/backends/mla/triton_mla.py", "FP8 KV cache is not supported"),
    LateRule(SGLANG, "vocabulary size",
             "srt/speculative/standalone_worker_v2.py", "target_vocab_size != draft_vocab_size"),
    LateRule(SGLANG, "splits the drafter",
             "srt/models/qwen2.py", "assert self.total_num_heads % tp_size == 0"),
    LateRule(SGLANG, "cannot split experts", "srt/layers/quantization/fp8.py", "quantization block_n"),
)  # fmt: skip


def fixture(engine: EngineName) -> Path:
    return Path(__file__).parents[2] / "tests" / "fixtures" / "judged" / f"{engine}.csv"


def read(engine: EngineName) -> list[Row]:
    with fixture(engine).open(newline="") as file:
        return list(csv.DictReader(file))


def write(engine: EngineName, rows: list[Row]) -> None:
    with fixture(engine).open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def checksum(ours: Export) -> str:
    """Of the command, and the files that it names."""
    return f"{zlib.crc32(f'{ours.command}{ours.files}'.encode()):08x}"


def late_rule(ours: Export) -> LateRule | None:
    rules = (rule for rule in LATE_RULES if rule.engine is ours.setup.engine and not stricter(ours))
    return next((rule for rule in rules if rule.ours in (ours.refusal or "")), None)


def stricter(ours: Export) -> str | None:
    """Why we hold back a command that the engine's checks pass."""
    refusal, sparse = ours.refusal or "", _is_sparse(ours)
    if "SGLang's flashinfer attention backend cannot read a KV cache in nvfp4" in refusal:
        return "it would decode on another backend than the one that was asked for"
    if sparse and "cannot read a KV cache in fp8" in refusal and ours.plan.compute_capability == (8, 0):
        return "we know of no sparse kernel that reads fp8 on an A100"
    return None


def _is_sparse(ours: Export) -> bool:
    return any(isinstance(block, Attention) and block.indexer for block in ours.setup.target.blocks)


def known_difference(name: str, ours: Export) -> str | None:
    """Why we know that a value may differ."""
    target, on_sglang = ours.setup.target, ours.setup.engine is SGLANG
    if name == "backend" and _is_sparse(ours):
        return "a sparse kernel is costed by the dense one's tiles"
    if name == "backend" and on_sglang and not ours.plan.draft_length:
        return "plain decoding is costed on the backend that the drafter gets"
    if name == "fraction" and on_sglang and target.model_type == "qwen2_vl":
        return "the config leaves out the depth of the image encoder"
    return None


def faults(ours: Export, row: Row) -> list[str]:
    """How the engine's answer contradicts us."""
    if row["verdict"] == "unloadable":
        return []
    if row["verdict"] == "refused":
        return [] if ours.refusal else [f"we export what it refuses: {row['reason']}"]
    if ours.refusal:
        return [] if late_rule(ours) or stricter(ours) else [f"we refuse what it takes: {ours.refusal}"]
    return [
        f"its {name} is {row[name]}, and we cost {value}"
        for name, (agrees, value) in agreement(ours, row).items()
        if not agrees and not known_difference(name, ours)
    ]


def agreement(ours: Export, row: Row) -> dict[str, tuple[bool, object]]:
    """For each value that the engine resolved: whether it is the one that we costed, and ours."""
    plan, target = ours.plan, ours.setup.target
    server = ours.setup.server if plan.draft_length else ours.setup.server.plain
    placement = server.placement
    budget = placement.budget
    theirs = [int(n) for n, count in re.findall(r"(\d+)x(\d+)", row["lengths"]) for _ in range(int(count))]
    # Each range's largest batch that the cache holds, in one attention group.
    steps = {
        plan.in_each_group(min(one.max_batch, plan.running_batch)): one.draft_length
        for one in reversed(plan.ranges)
    }
    widest = max(steps), plan.widest_step_tokens
    limit = plan.context_limit or target.max_positions
    cache = parse_dtype(row["cache"].replace("fp8_ds_mla", "fp8"))
    fraction = server.memory.fraction(plan.running_batch)
    graphs = ours.setup.server.graphs
    mode = graphs.verify if plan.draft_length else graphs.plain
    backend = server.placement.backend
    checks = {
        "backend": (row["backend"] == backend, backend),
        "graphs": (row["graphs"] == mode, mode),
        "lengths": (all(theirs[n - 1 : n] == [length] for n, length in steps.items()), steps),
        "graph_requests": (int(row["graph_requests"]) >= widest[0], widest[0]),
        "graph_tokens": (int(row["graph_tokens"] or 0) >= widest[1], widest[1]),
        "cache": (
            cache is placement.kv_dtype or {cache, placement.kv_dtype} == _SIXTEEN_BITS,
            placement.kv_dtype,
        ),
        "fraction": (abs(float(row["fraction"]) - fraction) <= _FRACTION_TOLERANCE, round(fraction, 3)),
        "step_tokens": (int(row["step_tokens"]) >= budget.step_tokens, budget.step_tokens),
        "context_limit": (limit is None or int(row["context_limit"]) >= limit, limit),
        "match": (row["match"] == f"{NGRAM_MATCH[0]}-{NGRAM_MATCH[-1]}", NGRAM_MATCH),
    }
    if plan.disaggregated:  # the budget that we cost is that of the servers that prefill
        del checks["step_tokens"]
    return {name: check for name, check in checks.items() if row[name]}
