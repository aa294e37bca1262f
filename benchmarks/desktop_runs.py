"""Public runs of llama.cpp as specplan scenarios: timed passes, and speculative speedups."""

import itertools
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.public_data import read_rows
from specplan.core.names import ComputeBackend
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize
from specplan.engines.build import build
from specplan.engines.llama_cpp.costing import costing
from specplan.engines.llama_cpp.costs import Costs
from specplan.engines.llama_cpp.kernels import usual_backend
from specplan.models.reader import read_model
from specplan.setup.acceptance import expect
from specplan.setup.gates import as_drafted
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup
from specplan.speculation.gate import Gate
from specplan.speculation.prediction import Prediction

UNEXPLAINED = ("coder-7b-rtx5060ti-cuda-k5-b1", "moe3090-dflash-batch-k4-b8", "reap3060-29b-cpumoe-58k-k2-b1")
"""Two runs collapse to a quarter of the plain speed, and a fork's verifies for nothing. No fit uses them."""
_CONFIG_FOLDERS = ("desktop/models", "rigs/models", "published/models", "serving/models", "configs")
_MUSE_DRAFTER = "transformers--Muse-Glimmer-30B-assistant.json"
_model = cache(read_model)
Row = dict[str, str]


@dataclass(frozen=True)
class _Measured:
    setup: Setup

    @property
    def rig(self) -> str:
        """The chip. Its memory sizes and counts of cores are left out of a fit together."""
        return re.sub(r"-\d+(c|gb)$", "", self.setup.profile.name)

    @property
    def backend(self) -> ComputeBackend:
        return self.setup.scenario.backend or usual_backend(self.setup.profile)

    def costed(self, costs: Costs) -> Setup:
        """The values in `costs` may be arrays, which broadcast."""
        spec, layout = self.setup.spec, self.setup.layout
        return replace(self.setup, server=build(spec, layout, Notes(), costing(spec, layout, Notes(), costs)))


@dataclass(frozen=True)
class Passes(_Measured):
    """The timed passes of one deployment."""

    sweep: str
    rows: list[Row]

    def column(self, name: str) -> np.ndarray:
        return np.array([float(row[name] or "nan") for row in self.rows])

    def ratios(self, costs: Costs) -> np.ndarray:
        """Predicted over measured time."""
        setup, sequences = self.costed(costs), self.column("sequences")
        # With -ub, only the last of a long prompt's passes goes through the output head.
        logits = 0.0 if self.sweep.endswith("-ub") else 1.0
        tokens, context = self.column("tokens_per_pass") / sequences, np.nan_to_num(self.column("context"))
        time = forward(setup.server.placement, setup.target, PassSize(sequences, tokens, context, logits))
        return 1e3 * time.total_s / self.column("pass_ms")


@dataclass(frozen=True)
class Case(_Measured):
    """A speculative run, given its true accept length or else its accepted share."""

    row: Row

    @property
    def sweep(self) -> str:
        return self.row["sweep"]

    @property
    def speedup(self) -> float:
        return float(self.row["speedup"])

    @property
    def p_min(self) -> float:
        return float(self.row["p_min"])

    @property
    def length(self) -> int:
        return int(self.row["draft_length"])

    @property
    def is_fitted(self) -> bool:
        return bool(self.row["accept_length"]) and self.row["id"] not in UNEXPLAINED

    def predict(self, costs: Costs) -> Prediction:
        return self.costed(costs).predict([self.length])

    def under(self, gate: Gate) -> "Case":
        """With the acceptance that the planner would infer from the run, had it this model of a gate."""
        setup = self.setup
        if not self.p_min:
            return self
        own = gate._replace(p_min=self.p_min, keeps_unsure=setup.server.gate.keeps_unsure)
        setup = replace(setup, server=replace(setup.server, gate=own))
        found = expect(setup.scenario, setup.drafter.method, None, Notes(), target=setup.target)
        return replace(self, setup=replace(setup, expectation=as_drafted(setup, found, Notes())))


def _config(data: Path, name: str) -> str | None:
    return next(
        (str(data / folder / name) for folder in _CONFIG_FOLDERS if (data / folder / name).is_file()), None
    )


def _setup(data: Path, row: Row, **settings: object) -> Setup:
    target = _model(_config(data, row["model"]))
    draft = row.get("draft") or (_MUSE_DRAFTER if "Muse" in row["model"] else None)
    given = {key: row[key] or None for key in ("backend", "engine_version")} | {"weight_dtype": row["quant"]}
    scenario = Scenario(model=target.name, engine="llama.cpp", **given | settings)
    return resolve(scenario, target=target, draft=draft and _model(_config(data, draft)))


def timed_passes(data: Path) -> list[Passes]:
    """llama.cpp's passes of the models that have a config."""
    rows = sorted(read_rows(data / "desktop/passes.csv"), key=lambda row: row["sweep"])
    rows = [row for row in rows if _config(data, row["model"]) and not row["sweep"].endswith("-verify")]
    sweeps = []
    for name, grouped in itertools.groupby(rows, lambda row: row["sweep"]):
        group, offloaded = list(grouped), re.search(r"-ngl(\d+)-", name)
        setup = _setup(data, group[0], gpu=group[0]["device"], gpu_layers=offloaded and offloaded[1])
        sweeps.append(Passes(setup, name, group))
    return sweeps


def case(data: Path, row: Row, **changes: object) -> Case:
    def stated(pattern: str) -> str | None:
        match = re.search(pattern, row["placement"])
        return match and match[1]

    keys = ("gpu", "method", "tp", "batch", "context", "draft_length", "p_min", "accept_length")
    settings = {key: row[key] or None for key in keys} | {
        "accepted_share": None if row["accept_length"] else row["accepted_over_drafted"],
        "kv_dtype": {"turbo4": "q4_0"}.get(row["kv_dtype"], row["kv_dtype"]) or None,
        "draft_dtype": {"Q4": "Q4_0"}.get(row["draft_quant"], row["draft_quant"]) or None,
        "layer_split": stated(r"layers over (\d+) GPUs"),
        "gpu_layers": stated(r"^(\d+) (of \d+ )?layers on GPU"),
        "cpu_moe_layers": stated(r"experts of (\d+) layers"),
        "threads": stated(r"(\d+) threads"),
        "batch_threads": stated(r"(\d+) for batches"),
    }
    return Case(_setup(data, row, **settings | changes), row)


def speedup_cases(data: Path) -> list[Case]:
    """llama.cpp's runs. Two are left out: their only acceptance is a rate that replays distort."""
    rows = [row for name in ("desktop/cases.csv", "rigs/desktop.csv") for row in read_rows(data / name)]
    rows = [row for row in rows if row["engine"] == "llama.cpp"]
    return [case(data, row) for row in rows if row["accept_length"] or float(row["p_min"])]
