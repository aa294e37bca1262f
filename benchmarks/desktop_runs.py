"""Public runs of llama.cpp as specplan scenarios: timed passes, and speculative speedups."""

import itertools
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.public_data import read_rows
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize
from specplan.engines.build import build
from specplan.engines.llama_cpp.costing import costing
from specplan.engines.llama_cpp.costs import Costs
from specplan.models.reader import read_model
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup
from specplan.speculation.drafter import Draft
from specplan.speculation.round import speculative_round

UNEXPLAINED = ("coder-7b-rtx5060ti-cuda-k5-b1", "moe3090-dflash-batch-k4-b8")
"""The two runs that collapse to a quarter of the plain speed, for no reason that their sources give."""
_CONFIG_FOLDERS = ("desktop/models", "published/models", "configs")
_model = cache(read_model)


@dataclass(frozen=True)
class Sweep:
    """Rows that share a deployment."""

    name: str
    setup: Setup
    rows: list[dict[str, str]]

    @property
    def rig(self) -> str:
        """The chip. Its memory sizes and counts of cores are left out of a fit together."""
        return re.sub(r"-\d+(c|gb)$", "", self.setup.profile.name)

    def column(self, name: str) -> np.ndarray:
        return np.array([float(row[name] or "nan") for row in self.rows])

    def costed(self, costs: Costs, setup: Setup | None = None) -> Setup:
        setup = setup or self.setup
        spec, layout = setup.spec, setup.layout
        return replace(setup, server=build(spec, layout, Notes(), costing(spec, layout, Notes(), costs)))

    def pass_s(self, costs: Costs) -> np.ndarray:
        setup, sequences = self.costed(costs), self.column("sequences")
        # With -ub, only the last of a long prompt's passes goes through the output head.
        logits = 0.0 if self.name.endswith("-ub") else 1.0
        size = PassSize(
            sequences,
            self.column("tokens_per_pass") / sequences,
            np.nan_to_num(self.column("context")),
            logits,
        )
        return forward(setup.server.placement, setup.target, size).total_s

    def step_and_round_s(self, costs: Costs) -> tuple[np.ndarray, np.ndarray]:
        """Each row's plain step and round. The values in `costs` may be arrays, which broadcast."""
        setup = self.costed(costs)
        depth = np.concatenate([0 * self.column("draft_length"), self.column("draft_length")])
        batch, context = (np.tile(self.column(name), 2) for name in ("batch", "context"))
        one = speculative_round(setup.server, Draft(depth, 1 + depth), batch, context)
        return tuple(np.split(one.total_s, 2, axis=-1))


def _config(data: Path, name: str) -> str | None:
    return next(
        (str(data / folder / name) for folder in _CONFIG_FOLDERS if (data / folder / name).is_file()), None
    )


def _by_sweep(rows: list[dict[str, str]]) -> list[tuple[str, list[dict[str, str]]]]:
    ordered = sorted(rows, key=lambda row: row["sweep"])
    return [(name, list(group)) for name, group in itertools.groupby(ordered, lambda row: row["sweep"])]


def _setup(data: Path, row: dict[str, str], **settings: object) -> Setup:
    target = _model(_config(data, row["model"]))
    draft = _model(_config(data, row["draft"])) if row.get("draft") else None
    given = {key: row[key] or None for key in ("backend", "engine_version")} | {"weight_dtype": row["quant"]}
    scenario = Scenario(model=target.name, engine="llama.cpp", **given, **settings)
    return resolve(scenario, target=target, draft=draft)


def timed_passes(data: Path) -> list[Sweep]:
    """llama.cpp's passes of the models that have a config."""
    rows = read_rows(data / "desktop/passes.csv")
    rows = [row for row in rows if _config(data, row["model"]) and not row["sweep"].endswith("-verify")]
    sweeps = []
    for name, group in _by_sweep(rows):
        offloaded = re.search(r"-ngl(\d+)-", name)
        setup = _setup(data, group[0], gpu=group[0]["device"], gpu_layers=offloaded and offloaded[1])
        sweeps.append(Sweep(name, setup, group))
    return sweeps


def case_setup(data: Path, row: dict[str, str]) -> Setup:
    """A speculative run, given its true accept length."""
    cards = re.match(r"layers over (\d+) GPUs", row["placement"])
    offloaded = re.match(r"(\d+) (of \d+ )?layers on GPU", row["placement"])
    keys = ("gpu", "method", "tp", "batch", "context", "draft_length", "accept_length", "kv_dtype")
    return _setup(
        data,
        row,
        **{key: row[key] or None for key in keys},
        draft_dtype={"Q4": "Q4_0", "": None}.get(row["draft_quant"], row["draft_quant"]),
        layer_split=cards and cards[1],
        gpu_layers=offloaded and offloaded[1],
    )


def speedup_cases(data: Path) -> list[Sweep]:
    """llama.cpp's ungated runs that have an accept length."""
    rows = read_rows(data / "desktop/cases.csv")
    rows = [
        row
        for row in rows
        if row["engine"] == "llama.cpp" and row["accept_length"] and not float(row["p_min"])
    ]
    return [Sweep(name, case_setup(data, group[0]), group) for name, group in _by_sweep(rows)]
