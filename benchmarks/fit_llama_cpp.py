"""Fit llama.cpp's costs to public runs, and write specplan/engines/llama_cpp/fitted.py.

    python -m benchmarks.fit_llama_cpp

Each backend's own values start from a shared one, and move from it only as far as its runs demand.
"""

import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.desktop_runs import Case, Passes, speedup_cases, timed_passes
from benchmarks.public_data import ROOT, data_folder, equal_weights, quantile
from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import Costs, KernelCosts
from specplan.speculation.acceptance import through_points
from specplan.speculation.gate import Gate, chain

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
    "fine_scale_cost": (1.2, 0.2),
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
    "host_macs": (8, 0.4),
    "reshape_layer_s": (3e-5, 0.7),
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
_OTHERS = (
    "logit_s",
    "routing_novelty",
    "old_launch_factor",
    "handover_s",
    "host_bytes_per_s",
    "host_macs",
    "reshape_layer_s",
)
_NAMES = [*_PRIORS, *((name, backend) for name in _BY_BACKEND for backend in BACKENDS)]
_SPREADS = np.array(
    [*(spread for _, spread in _PRIORS.values()), *np.repeat([*_BY_BACKEND.values()], len(BACKENDS))]
)
# The usual error of a speedup and of a time. Larger ones count linearly, so that outliers matter little.
_SPEEDUP_NOISE, _TIME_NOISE = 0.05, 0.1
_ROWS_A_SWEEP = 3
"""The errors of a sweep's rows are correlated, so they count as at most this many independent ones."""
_STEP = 1e-4
_MOST_STEPS, _SETTLED = 12, 1.0
"""A fit ends once its last step moves no measurement by more than its usual error."""
_WIDTHS = np.linspace(0, 2, 201)
_POOLED_RIGS = 4
"""All backends' errors together weigh as much as this many rigs of one."""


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
    passes: list[Passes]
    cases: list[Case]

    @classmethod
    def read(cls, data: Path) -> "Runs":
        return cls(timed_passes(data), speedup_cases(data))

    @property
    def rigs(self) -> list[str]:
        return sorted({one.rig for one in (*self.passes, *self.cases)})

    def linearised(self, point: np.ndarray) -> "_Linear":
        """The cost model broadcasts, so one evaluation moves every value in turn."""
        costs = costs_at((point[:, None] + _STEP * np.eye(len(point), len(point) + 1))[..., None])
        errors, weights, rigs = [], [], []

        def add(ratios: np.ndarray, noise: float, rows: int, rig: str) -> None:
            errors.append(np.log(ratios) / noise)
            weights.extend([min(1, _ROWS_A_SWEEP / rows)] * ratios.shape[-1])
            rigs.extend([rig] * ratios.shape[-1])

        for sweep in self.passes:
            add(sweep.ratios(costs), _TIME_NOISE, len(sweep.rows), sweep.rig)
        cases = [case for case in self.cases if case.is_fitted]
        sizes = Counter(case.sweep for case in cases)
        for case in cases:
            predicted, rows = case.predict(costs), sizes[case.sweep]
            add(predicted.decode_speedup[..., 1:] / case.speedup, _SPEEDUP_NOISE, rows, case.rig)
            if step_ms := case.row["baseline_step_ms"]:
                add(1e3 * predicted.step_s / float(step_ms), _TIME_NOISE, _ROWS_A_SWEEP * rows, case.rig)
        moved = np.concatenate(errors, axis=-1)
        return _Linear(
            point, moved[-1], (moved[:-1] - moved[-1]).T / _STEP, np.array(weights), np.array(rigs)
        )


@dataclass(frozen=True)
class _Linear:
    """Each measurement's error near one point."""

    point: np.ndarray
    errors: np.ndarray
    slopes: np.ndarray
    weights: np.ndarray
    rigs: np.ndarray

    def best(self, without: str | None = None) -> np.ndarray:
        """Least squares, reweighted to a soft L1 loss."""
        point = self.point
        for _ in range(30):
            errors = self.errors + self.slopes @ (point - self.point)
            weighted = self.slopes.T * self.weights * (self.rigs != without) / np.hypot(1, errors)
            pull = weighted @ errors + point / _SPREADS**2
            point = point - np.linalg.solve(weighted @ self.slopes + np.diag(_SPREADS**-2), pull)
        return point


def _settled(runs: Runs, near: _Linear, without: str | None = None) -> _Linear:
    for _ in range(_MOST_STEPS):
        point = near.best(without)
        if np.abs(near.slopes @ (point - near.point)).max() < _SETTLED:
            break
        near = runs.linearised(point)
    return near


def fit(runs: Runs) -> tuple[Costs, dict[str, Costs]]:
    """The costs, and for each rig those fitted to all the others. A range's width follows from the latter."""
    whole = _settled(runs, runs.linearised(np.zeros(len(_NAMES))))
    by_rig = {rig: costs_at(_settled(runs, whole, rig).best(rig)) for rig in runs.rigs}
    needed = [(case, _needed_error(case, by_rig[case.rig])) for case in runs.cases]

    def finished(costs: Costs, without: str | None) -> Costs:
        gate = fit_gate([case for case in runs.cases if case.rig != without])
        return replace(costs, errors=_errors([one for one in needed if one[0].rig != without]), gate=gate)

    return finished(costs_at(whole.best()), None), {rig: finished(one, rig) for rig, one in by_rig.items()}


def _needed_error(case: Case, costs: Costs) -> float:
    """The least error of the backend with which the range holds the run."""
    predicted = case.predict(replace(costs, errors=dict.fromkeys(BACKENDS, _WIDTHS[:, None])))
    low, high = predicted.decode_speedup_range
    inside = (low[..., 1] <= case.speedup) & (case.speedup <= high[..., 1])
    return float(_WIDTHS[inside.argmax() if inside.any() else -1])


def _errors(needed: list[tuple[Case, float]]) -> dict[ComputeBackend, float]:
    """A backend's own runs count beside those of all backends, and more rigs narrow what is not known."""
    cases, widths = [case for case, _ in needed], np.array([width for _, width in needed])
    weights, errors = equal_weights([case.sweep for case in cases]), {}
    for backend in BACKENDS:
        own = np.array([case.backend is backend for case in cases])
        rigs = len({case.rig for case in cases if case.backend is backend})
        mixed = _POOLED_RIGS * weights + (rigs * own * weights / (own @ weights) if rigs else 0)
        errors[backend] = quantile(widths, 0.8, mixed) * np.sqrt(1 + 1 / (1 + rigs))
    return errors


def gate_ratios(cases: list[Case], gate: Gate) -> list[tuple[Case, float, float | None]]:
    """Each gated run's accepted share and accept length, predicted over measured from its ungated runs."""
    found = []
    for case in (case for case in cases if case.p_min):
        ungated = [
            (float(one.length), float(one.row["accept_length"]))
            for one in cases
            if one.sweep == case.sweep.removesuffix("-pmin") and not one.p_min
        ]
        if ungated:
            curve = through_points(ungated, case.setup.expectation.curve.fade)
            kept, accepted, rejected = map(
                sum, chain(curve, gate.of(case.setup.drafter.method, case.p_min), case.length)
            )
            tokens = 1 + accepted / (1 + rejected * bool(case.setup.drafter.replay_s))
            share, length = float(case.row["accepted_over_drafted"]), float(case.row["accept_length"] or 0)
            found.append((case, accepted / kept / share, tokens / length if length else None))
    return found


def fit_gate(cases: list[Case]) -> Gate:
    def gate_at(point: np.ndarray) -> Gate:
        return Gate(right_stopped=float(point[0]), overconfidence=float(point[1]))

    def residuals(point: np.ndarray) -> np.ndarray:
        rows = [
            (case.sweep, one) for case, *ratios in gate_ratios(cases, gate_at(point)) for one in ratios if one
        ]
        return np.log([one for _, one in rows]) * np.sqrt(equal_weights([sweep for sweep, _ in rows]))

    return gate_at(least_squares(residuals, [0.5, 1.5], bounds=([0, 0.2], [1, 5]), diff_step=1e-4).x)


def _source(costs: Costs) -> str:
    def arguments(values: dict[str, float]) -> str:
        return "".join(f"{name}={value:.3g}, " for name, value in values.items())

    def kernels(backend: ComputeBackend, own: bool) -> dict[str, float]:
        names = [field.name for field in fields(KernelCosts) if (field.name in _BY_BACKEND) == own]
        return {name: getattr(costs.kernels[backend], name) for name in names}

    backends = "".join(
        f"ComputeBackend.{one.name}: _kernels({arguments(kernels(one, True))}), " for one in BACKENDS
    )
    overheads = arguments({name: value for name, value in costs.overheads if value})
    errors = "".join(f"ComputeBackend.{one.name}: {error:.2f}, " for one, error in costs.errors.items())
    rest = {name: getattr(costs, name) for name in _OTHERS}
    return f'''"""Written by `python -m benchmarks.fit_llama_cpp`. See reports/accuracy.md for the sources."""

from functools import partial

from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import Costs, KernelCosts

_kernels = partial(KernelCosts, {arguments(kernels(BACKENDS[0], False))})
COSTS = Costs(kernels={{{backends}}}, overheads=Overheads({overheads}), {arguments(rest)}errors={{{errors}}})
'''


def main() -> None:
    runs, path = Runs.read(data_folder()), ROOT / "specplan/engines/llama_cpp/fitted.py"
    costs = fit(runs)[0]
    path.write_text(_source(costs), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
    print(path.read_text(encoding="utf-8"), f"For speculation/gate.py: {costs.gate}")


if __name__ == "__main__":
    main()
