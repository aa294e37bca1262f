"""Fit llama.cpp's costs to public runs, and write specplan/engines/llama_cpp/fitted.py.

    python -m benchmarks.fit_llama_cpp

Each backend's own values start from a shared one, and move from it only as far as its runs demand.
"""

import subprocess
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.desktop_runs import UNEXPLAINED, Sweep, speedup_cases, timed_passes
from benchmarks.public_data import ROOT, data_folder, equal_weights, quantile
from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import Costs, KernelCosts

BACKENDS = [backend for backend in ComputeBackend if backend is not ComputeBackend.CPU]
# Each value's prior, and the standard deviation of its logarithm.
_PRIORS = {
    "bandwidth_share": (0.88, 0.05),
    "cache_bandwidth_share": (0.8, 0.15),
    "launch_cycles": (8000, 0.7),
    "mat_vec_macs": (32, 0.7),
    "k_quant_cost": (1.4, 0.3),
    "tile_weights": (16, 0.7),
    "tile_share": (0.6, 0.3),
    "i_quant_cost": (1.4, 0.3),
    "unpack_tokens": (0.5, 0.7),
    "sum_inputs": (512, 0.7),
    "reread_share": (0.8, 0.15),
    "popular_share": (0.7, 0.3),
    "unfused_launches": (1, 0.7),
    "sorting_launches": (8, 0.7),
    "idle_outputs": (32, 0.4),
    "vector_attention_macs": (12, 0.5),
    "small_op_share": (0.5, 0.4),
    "overlap": (2.5, 0.3),
    "step_s": (2e-4, 0.7),
    "round_s": (1e-3, 0.7),
    "draft_pass_s": (5e-4, 0.7),
    "logit_s": (1e-9, 0.4),
    "routing_novelty": (0.7, 0.15),
    "old_launch_factor": (1.2, 0.12),
    "handover_s": (5e-4, 1),
    "host_bytes_per_s": (35e9, 0.4),
}
# The values that differ by backend, with the standard deviation of a backend's logarithm from the shared one.
_BY_BACKEND = {
    "bandwidth_share": 0.05,
    "cache_bandwidth_share": 0.2,
    "launch_cycles": 0.5,
    "mat_vec_macs": 0.35,
    "k_quant_cost": 0.25,
    "tile_weights": 0.6,
    "tile_share": 0.3,
}
_OTHERS = ("logit_s", "routing_novelty", "old_launch_factor", "handover_s", "host_bytes_per_s")
_NAMES = [*_PRIORS, *((name, backend) for name in _BY_BACKEND for backend in BACKENDS)]
_SPREADS = np.array(
    [*(spread for _, spread in _PRIORS.values()), *np.repeat([*_BY_BACKEND.values()], len(BACKENDS))]
)
# The usual error of a speedup and of a time. Larger ones count linearly, so that outliers matter little.
_SPEEDUP_NOISE, _TIME_NOISE = 0.05, 0.1
_ROWS_A_SWEEP = 3
"""The errors of a sweep's rows are correlated, so they count as at most this many independent ones."""
_STEP = 1e-4


def costs_at(point: np.ndarray) -> Costs:
    """`point` holds the logarithm of each value over its prior. Further axes give arrays of values."""
    logs = dict(zip(_NAMES, point, strict=True))

    def value(name: str, backend: ComputeBackend | None = None) -> float:
        return _PRIORS[name][0] * np.exp(logs[name] + logs.get((name, backend), 0))

    kernels = {
        backend: KernelCosts(**{field.name: value(field.name, backend) for field in fields(KernelCosts)})
        for backend in BACKENDS
    }
    overheads = Overheads.model_construct(
        **{name: value(name) for name in Overheads.model_fields if name in logs}
    )
    return Costs(kernels, overheads, **{name: value(name) for name in _OTHERS})


@dataclass(frozen=True)
class Runs:
    passes: list[Sweep]
    cases: list[Sweep]

    @classmethod
    def read(cls, data: Path) -> "Runs":
        return cls(timed_passes(data), speedup_cases(data))

    @property
    def rigs(self) -> list[str]:
        return sorted({sweep.rig for sweep in (*self.passes, *self.cases)})

    def without(self, rig: str) -> "Runs":
        return Runs(
            *([sweep for sweep in sweeps if sweep.rig != rig] for sweeps in (self.passes, self.cases))
        )

    def residuals(self, costs: Costs) -> np.ndarray:
        parts = []
        for sweep in self.passes:
            parts.append(_softened(np.log(1e3 * sweep.pass_s(costs) / sweep.column("pass_ms")) / _TIME_NOISE))
        for sweep in self.cases:
            step_s, round_s = sweep.step_and_round_s(costs)
            errors = np.log(sweep.column("accept_length") * step_s / round_s / sweep.column("speedup"))
            explained = [row["id"] not in UNEXPLAINED for row in sweep.rows]
            if any(explained):
                parts.append(_softened(errors[..., explained] / _SPEEDUP_NOISE))
            if sweep.rows[0]["baseline_step_ms"]:
                errors = np.log(1e3 * step_s / sweep.column("baseline_step_ms"))
                parts.append(_softened(errors[..., :1] / _TIME_NOISE))
        return np.concatenate(parts, axis=-1)


def _softened(errors: np.ndarray) -> np.ndarray:
    """Squared, these are one sweep's soft L1 loss."""
    weight = min(1, _ROWS_A_SWEEP / errors.shape[-1])
    return errors * np.sqrt(2 * weight / (1 + np.hypot(1, errors)))


def fit(runs: Runs) -> Costs:
    count = len(_NAMES)

    def residuals(point: np.ndarray) -> np.ndarray:
        return np.concatenate([runs.residuals(costs_at(point)), point / _SPREADS])

    def jacobian(point: np.ndarray) -> np.ndarray:
        """The cost model broadcasts, so one evaluation moves every value in turn."""
        trials = point[:, None] + _STEP * np.eye(count, count + 1)
        moved = runs.residuals(costs_at(trials[..., None]))
        return np.vstack([((moved[:-1] - moved[-1]) / _STEP).T, np.diag(1 / _SPREADS)])

    return costs_at(least_squares(residuals, np.zeros(count), jacobian, ftol=1e-3).x)


def held_out(runs: Runs) -> dict[str, Costs]:
    """For each rig, the costs fitted to all the others."""
    return {rig: fit(runs.without(rig)) for rig in runs.rigs}


def cost_error(cases: list[Sweep], by_rig: dict[str, Costs]) -> float:
    """The 80th percentile of the log error in what a round adds to a step."""
    errors, names = [], []
    for sweep in cases:
        step_s, round_s = sweep.step_and_round_s(by_rig[sweep.rig])
        measured = sweep.column("accept_length") / sweep.column("speedup") - 1
        errors += np.abs(np.log((round_s / step_s - 1) / measured)).tolist()
        names += [sweep.name] * len(measured)
    return quantile(np.array(errors), 0.8, equal_weights(names))


def _source(costs: Costs, error: float) -> str:
    def arguments(values: dict[str, float]) -> str:
        return "".join(f"{name}={value:.3g}, " for name, value in values.items())

    def kernels(backend: ComputeBackend, own: bool) -> dict[str, float]:
        names = [field.name for field in fields(KernelCosts) if (field.name in _BY_BACKEND) == own]
        return {name: getattr(costs.kernels[backend], name) for name in names}

    backends = "".join(
        f"ComputeBackend.{one.name}: _kernels({arguments(kernels(one, True))}), " for one in BACKENDS
    )
    overheads = arguments({name: value for name, value in costs.overheads if value})
    rest = {name: getattr(costs, name) for name in _OTHERS}
    return f'''"""Written by `python -m benchmarks.fit_llama_cpp`. See reports/accuracy.md for the sources."""

from functools import partial

from specplan.core.names import ComputeBackend
from specplan.engines.llama_cpp.costs import Costs, KernelCosts
from specplan.cost.serving import Overheads

_kernels = partial(KernelCosts, {arguments(kernels(BACKENDS[0], False))})
COSTS = Costs(kernels={{{backends}}}, overheads=Overheads({overheads}), {arguments(rest)})
COST_ERROR = {error:.2f}
"""The 80th percentile of the log error in what a round adds to a step, on rigs left out of the fit."""
'''


def main() -> None:
    runs, path = Runs.read(data_folder()), ROOT / "specplan/engines/llama_cpp/fitted.py"
    path.write_text(_source(fit(runs), cost_error(runs.cases, held_out(runs))), encoding="utf-8")
    subprocess.run(["ruff", "format", "--quiet", path], check=True)
    print(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
