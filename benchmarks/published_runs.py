"""Published serving runs as specplan scenarios: times of plain decoding, and speedups of speculation."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from benchmarks.public_data import read_rows
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.device import Device
from specplan.cost.serving import Serving
from specplan.engines.backends import backend_for
from specplan.engines.build import build
from specplan.engines.spec import Costing
from specplan.hardware.catalogue import load_profile
from specplan.models.architecture import Architecture, Moe, Recurrent
from specplan.models.reader import read_config, read_model
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup

Measure = Literal["step", "time per token", "decode speedup", "token speedup", "request speedup"]
"""A step and a decode speedup have no prefill in them. The others are of a loaded server."""

_SETTINGS = ("method", "tp", "ep", "attention_dp", "weight_dtype", "kv_dtype", "batch", "context")
_DRAFT_SETTINGS = ("draft_length", "tree_tokens", "accept_length")
_MODEL_FOLDERS = ("serving/models", "published/models", "desktop/models", "rigs/models", "configs")
_UNSTATED_CONTEXT = 1024
"""For the model cards that give only a limit of 4,096 tokens of reasoning."""
_WITHOUT_PREFILL = ("station",)
"""Labelled as loaded, but at batch 128 the prompts alone would need more than the measured time per token."""
_SORTING_SAMPLER_VERSION = "0.11.0"
"""The runs that log their cache name only a commit. Its memory accounting is this release's."""
_RELEASES = {
    "vllm16035": "0.8.4",  # April 2025
    "vllm-h100-llama8b": "0.9.2",  # July 2025
    "vllm-h100-qwen3-32b": _SORTING_SAMPLER_VERSION,
    "sglang-h200": "0.5.6",  # December 2025, recalled
    "bunya": "0.5.16",  # July 2026
    "cadamcat": "0.28.0",  # that of the source's other runs
    "club": "0.28.0",  # nightly builds of mid-2026
}
"""For the sweeps that name no release: that of their date. Any other is taken to run the current one."""
_BACKENDS = {"alesha.*bf16kv": "TRITON_ATTN"}
"""The table leaves it out, but the launch command that the source gives for one of these sweeps names it."""
_PUBLISHERS = {
    "tomasruizt": "tomasruizt",
    "SpecForge": "specforge",
    "2602.06036": "zlab",  # the DFlash paper and its model cards share their authors' rig
    "TensorRT-LLM": "nvidia",
    "vllm/issues": "vllm-issue",
    "adfusco": "adfusco",
}


@dataclass(frozen=True)
class Run:
    """One measured figure, and the setup that gave it."""

    row: dict[str, str]
    setup: Setup
    measure: Measure
    value: float
    table: str
    source: str
    """What is left out together: a publisher's rig or, in a table from a single publisher, a model."""
    sweep: str

    @property
    def is_speedup(self) -> bool:
        return self.measure.endswith("speedup")

    @property
    def shape(self) -> tuple[int, int]:
        """Tells models apart, but not two names for one architecture."""
        return len(self.setup.target.layers), self.setup.target.hidden_size

    @property
    def has_experts(self) -> bool:
        return any(isinstance(block, Moe) for block in self.setup.target.blocks)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(block, Recurrent) for block in self.setup.target.blocks)

    @property
    def on_amd(self) -> bool:
        return self.setup.profile.is_amd

    def costed(self, device: Device, serving: Serving) -> Setup:
        """The setup on other kernels and overheads than the shipped ones."""
        setup = self.setup
        return replace(setup, server=build(setup.spec, setup.layout, Notes(), Costing(device, serving)))

    def with_default_engine(self) -> "Run":
        """The run as if its engine's release and attention backend were not known."""
        spec = self.setup.spec
        scenario = spec.scenario.model_copy(update={"engine_version": None, "attention_backend": None})
        return replace(self, setup=replace(self.setup, spec=replace(spec, scenario=scenario)))

    @property
    def length(self) -> int:
        return self.setup.scenario.draft_length or 0


@cache
def stored_model(data: Path, name: str) -> Architecture:
    folders = [data / folder for folder in _MODEL_FOLDERS]
    return read_model(str(next(folder / name for folder in folders if (folder / name).exists())))


def _setup(target: Architecture, row: dict[str, str], draft: Architecture | None = None, **given) -> Setup:
    engine = row["engine"] if row["engine"] in set(EngineName) else None
    settings = {key: row.get(key) or None for key in (*_SETTINGS, *_DRAFT_SETTINGS)} | given
    if engine:
        settings["engine_version"] = settings.get("engine_version") or _release(row)
    scenario = Scenario(model=target.name, engine=engine, **settings)
    setup = resolve(scenario, target=target, draft=draft, profile=load_profile(row["gpu"]))
    # Their commands are not ours, so they are taken to keep the engine's default backend and graphs.
    spec, placement = setup.spec, setup.server.placement
    if (usual := backend_for(spec, setup.layout, placement.kv_dtype)) != placement.backend:
        spec = replace(spec, scenario=scenario.model_copy(update={"attention_backend": usual}))
    serving = replace(placement.serving, graphs=placement.serving.graphs._replace(raised=False))
    return replace(
        setup, spec=spec, server=build(spec, setup.layout, Notes(), Costing(placement.device, serving))
    )


def _release(row: dict[str, str]) -> str | None:
    stated = re.match(r"\d+\.\d+(\.\d+)?", row.get("engine_version", ""))
    return stated[0] if stated else _by_sweep(_RELEASES, row)


def _by_sweep(table: dict[str, str], row: dict[str, str]) -> str | None:
    return next((value for sweep, value in table.items() if re.match(sweep, row.get("sweep", ""))), None)


def _shape(prompt: str, output: str) -> dict[str, int]:
    return {
        "prompt_tokens": int(prompt),
        "output_tokens": int(output),
        "context": int(prompt) + int(output) // 2,
    }


def _four_bits(target: Architecture, precision: str) -> str:
    """NVIDIA's tables say only fp4."""
    return precision.replace("fp4", "mxfp4" if target.model_type == "gpt_oss" else "nvfp4")


def loaded_servers(data: Path, quantised_kv: str | None = "fp8") -> list[Run]:
    """Times per token on NVIDIA GPUs.

    The cache's type is not recorded. It is taken to be `quantised_kv` beside quantised weights, else 16-bit.
    """
    configs = json.loads((data / "measured" / "models.json").read_text())
    models = {name: read_config(config, name) for name, config in configs.items()}
    runs = []
    for row in read_rows(data / "measured" / "decode_step.csv"):
        target, engine = models[row["model"]], row["backend"].split("-")[0]
        setup = _setup(
            target,
            row | {"engine": engine},
            tp=max(int(row["tp"]), int(row["ep"])),
            weight_dtype=_four_bits(target, row["precision"]),
            kv_dtype=None if row["precision"] == "bf16" else quantised_kv,
            batch=row["concurrency"],
            **_shape(row["input_tokens"], row["output_tokens"]),
        )
        table = "decode-dominated" if row["decode_dominated"] == "1" else "prefill-heavy"
        sweep = f"{row['model']} {engine} {row['gpu']}"
        runs.append(
            Run(row, setup, "time per token", float(row["tpot_us"]) / 1e6, table, row["model"], sweep)
        )
    return runs


def data_parallel_steps(data: Path) -> list[Run]:
    """Decode workers that prefill elsewhere. All run DeepSeek-V3's architecture."""
    runs = []
    for row in read_rows(data / "serving" / "attention_dp.csv"):
        target = stored_model(data, row["model"])
        setup = _setup(
            target,
            row,
            tp=row["attention_dp"],
            weight_dtype=_four_bits(target, row["precision"]),
            kv_dtype="fp8",  # the larger batches fit in no other type
            context=_shape(row["prompt_tokens"], row["output_tokens"])["context"],
        )
        sweep = f"{row['gpu']} {row['engine']} {row['precision']}"
        runs.append(
            Run(row, setup, "step", float(row["tpot_ms"]) / 1e3, "data-parallel", "DeepSeek-V3", sweep)
        )
    return runs


def amd_steps(data: Path) -> list[Run]:
    runs = []
    for row in read_rows(data / "serving" / "steps.csv"):
        setup = _setup(
            stored_model(data, row["model"]), row, **_shape(row["prompt_tokens"], row["output_tokens"])
        )
        labels = ("amd", row["sweep"].split("-")[0], row["sweep"])
        runs.append(Run(row, setup, "time per token", float(row["tpot_ms"]) / 1e3, *labels))
        if row["step_ms"]:
            runs.append(Run(row, setup, "step", float(row["step_ms"]) / 1e3, *labels))
    return runs


def notes_of(row: dict[str, str]) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in row["notes"].split("; ") if "=" in pair)


def _case(data: Path, row: dict[str, str], source: str, table: str, **given) -> Iterator[Run]:
    """A case's speedup, given its true accept length, and its plain step if that was published."""
    draft = stored_model(data, row["draft"]) if row["draft"] else None
    setup = _setup(stored_model(data, row["model"]), row, draft, **given)
    measure: Measure = "decode speedup"
    if setup.scenario.output_tokens:
        measure = "token speedup" if row["basis"] == "decode" else "request speedup"
    yield Run(row, setup, measure, float(row["speedup"]), table, source, row["sweep"])
    if row["baseline_step_ms"]:
        yield Run(row, setup, "step", float(row["baseline_step_ms"]) / 1e3, "baselines", source, row["sweep"])


def speedup_cases(data: Path) -> list[Run]:
    """Every case that states its batch. A case whose request shape is known is a loaded server."""
    published = {row["id"]: row for row in read_rows(data / "published" / "speedups.csv")}
    runs: list[Run] = []
    for row in read_rows(data / "published" / "cases.csv"):
        origin = published[row["id"]]
        source = next(name for part, name in _PUBLISHERS.items() if part in origin["source_url"])
        output = notes_of(origin).get("output_tokens")
        shape = _shape(origin["context_tokens"], output) if output else {}
        runs += _case(data, row, source, "cases", **shape)
    for row in read_rows(data / "serving" / "cases.csv"):
        if not row["batch"]:
            continue
        source = row["sweep"].split("-")[0]
        loaded = row["prefill_mixed"] == "1" and source not in _WITHOUT_PREFILL
        shape = _shape(row["prompt_tokens"], row["output_tokens"]) if loaded else {}
        runs += _case(data, row, source, "cases", **{"context": row["context"] or _UNSTATED_CONTEXT} | shape)
    return runs


def rig_cases(data: Path) -> list[Run]:
    """vLLM on further rigs. None prefills other requests meanwhile, so only a throughput includes prompts.

    Two runs that specplan refuses to plan are left out: PARD, and a draft model with another vocabulary.
    """
    runs: list[Run] = []
    for row in read_rows(data / "rigs" / "serving.csv"):
        if row["method"] == "pard":
            continue
        whole = row["basis"] == "e2e" and "warm prefix cache" not in row["notes"]
        shape = _shape(row["prompt_tokens"], row["output_tokens"]) if whole else {}
        backend = _by_sweep(_BACKENDS, row)
        runs += _case(data, row, row["sweep"].split("-")[0], "cases", attention_backend=backend, **shape)
    return [run for run in runs if not run.setup.obstacle]


def fitted_runs(data: Path) -> list[Run]:
    return [
        *speedup_cases(data),
        *rig_cases(data),
        *loaded_servers(data),
        *data_parallel_steps(data),
        *amd_steps(data),
    ]


def consumer_cards(data: Path) -> list[Run]:
    """vLLM on GeForce and workstation cards. No fit sees these.

    Runs whose drafter has another tokenizer are left out, since specplan refuses to plan them.
    """
    rows = [row for row in read_rows(data / "desktop" / "cases.csv") if row["engine"] == "vllm"]
    runs = [run for row in rows for run in _case(data, row, row["sweep"].split("-")[1], "consumer cards")]
    return [run for run in runs if run.is_speedup and not run.setup.obstacle]


def whole_requests(data: Path) -> list[Run]:
    """The vLLM runs that are no case, since their cache is full or their prompts are long. No fit sees them.

    Each takes its files from a case of the same target and method, and its speedup is of throughput.
    """
    rows = {row["id"]: row for row in read_rows(data / "published" / "speedups.csv")}
    cases = read_rows(data / "published" / "cases.csv")

    def family(row: dict[str, str]) -> tuple[str, ...]:
        return row["target"], row["method"], row["drafter"] if row["method"] == "draft_model" else ""

    like = {family(rows[case["id"]]): case for case in cases}
    gpus = {rows[case["id"]]["gpu"]: case["gpu"] for case in cases}
    runs: list[Run] = []
    for row in (rows[key] for key in sorted(rows.keys() - {case["id"] for case in cases})):
        notes = notes_of(row)
        if not (row["engine"].startswith("vLLM") and family(row) in like and "output_tokens" in notes):
            continue
        kept = ("id", "weight_dtype", "batch", "draft_length", "accept_length", "speedup", "notes")
        own = {key: row[key] for key in kept} | {"gpu": gpus[row["gpu"]], "sweep": notes["sweep"]}
        case = like[family(row)] | own | {"basis": "e2e", "baseline_step_ms": "", "tree_tokens": ""}
        shape = _shape(row["context_tokens"], notes["output_tokens"])
        version = _SORTING_SAMPLER_VERSION if "spec_kv_tokens" in notes else None
        runs += _case(data, case, notes["sweep"], "whole requests", engine_version=version, **shape)
    return runs
