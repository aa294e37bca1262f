"""Fit the engines' overheads to published runs, and write specplan/engines/fitted.py.

    python -m benchmarks.fit_engines

Every engine's overhead is a common value times a factor of its own. A prior holds the factors near 1, so an
engine with little data stays close to the others, and the unnamed engine takes the common value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.public_data import ROOT, data_folder, equal_weights, quantile
from benchmarks.published_runs import Run, decode_steps, speedup_cases
from specplan.core.names import EngineName
from specplan.engines.overheads import Overheads
from specplan.planning.evaluate import evaluate

ENGINES = (EngineName.VLLM, EngineName.SGLANG, EngineName.TRTLLM)
# Orders of magnitude to start from. The first four may differ by engine.
_START = {
    "step_s": 3e-4,
    "sequence_s": 1e-5,
    "round_s": 5e-4,
    "draft_pass_s": 2e-4,
    "token_s": 5e-6,
    "tree_pass_s": 1e-4,
}
_BY_ENGINE = 4
_NOVELTIES = (0.2, 0.4, 0.6, 0.8, 1.0)
_NOISE = 0.08  # how far one setup lies from any model of it, as a log ratio
_ENGINE_SPREAD = 0.7  # engines differ by about a factor of two
_START_SPREAD = 2.0


@dataclass(frozen=True)
class Fit:
    values: np.ndarray
    """[engine, overhead] in seconds. The last row is the common value."""
    novelty: float

    def overheads(self, engine: EngineName | None) -> Overheads:
        row = self.values[ENGINES.index(engine) if engine else -1]
        return Overheads(**{name: float(f"{value:.2g}") for name, value in zip(_START, row, strict=True)})

    def predict(self, run: Run) -> tuple[float, float]:
        """A plain step's seconds, and the speedup, by the planner itself."""
        evaluation = evaluate(run.served_with(self.overheads(run.engine), self.novelty), [run.length])
        return float(evaluation.round_s[0]), float(evaluation.speedup[-1])


class Evidence:
    """The runs, each as kernel time plus a count of every overhead, in which the planner is linear."""

    def __init__(self, data: Path) -> None:
        self.steps, self.cases = decode_steps(data), speedup_cases(data)
        self.runs = self.steps + self.cases
        self._engine = np.array([ENGINES.index(run.engine) for run in self.runs])
        self._kernel_s = np.array([self._kernel_times(run) for run in self.runs])  # [run, novelty, 2]
        self._counts = np.array([self._overhead_counts(run) for run in self.runs])  # [run, overhead, 2]
        self._step_s = np.array([run.step_s or np.nan for run in self.runs])
        self._ratio = np.array(
            [run.setup.scenario.accept_length / run.speedup if run.speedup else np.nan for run in self.runs]
        )

    @staticmethod
    def _times(run: Run, overheads: Overheads, novelty: float = 1.0) -> np.ndarray:
        return evaluate(run.served_with(overheads, novelty), [run.length]).round_s[[0, -1]]

    def _kernel_times(self, run: Run) -> list[np.ndarray]:
        if not run.length:
            return [self._times(run, Overheads())] * len(_NOVELTIES)
        return [self._times(run, Overheads(), novelty) for novelty in _NOVELTIES]

    def _overhead_counts(self, run: Run) -> list[np.ndarray]:
        bare, unit_s = self._times(run, Overheads()), 1e-6
        names = list(_START) if run.length else ["step_s", "sequence_s"]
        return [
            (self._times(run, Overheads(**{name: unit_s})) - bare) / unit_s if name in names else 0 * bare
            for name in _START
        ]

    def fit(self, keep: Callable[[Run], bool] = lambda _run: True) -> Fit:
        """Least squares on log errors, in which each setup counts as one observation."""
        kept = np.array([keep(run) for run in self.runs])
        timed, sped = (np.flatnonzero(kept & ~np.isnan(column)) for column in (self._step_s, self._ratio))
        scales = np.sqrt(np.concatenate([self._weights(timed), self._weights(sped)])) / _NOISE

        def residuals(parameters: np.ndarray) -> np.ndarray:
            step_s, round_s = self._predict(_unpack(parameters)).T
            errors = [np.log(step_s / self._step_s)[timed], np.log(round_s / step_s / self._ratio)[sped]]
            robust = _NOISE * np.arcsinh(np.concatenate(errors) / _NOISE)
            common, factors = np.split(parameters[:-1], [len(_START)])
            return np.concatenate(
                [
                    scales * robust,
                    common / _START_SPREAD,
                    factors / _ENGINE_SPREAD,
                    parameters[-1:] / _START_SPREAD,
                ]
            )

        return _unpack(least_squares(residuals, np.zeros(len(_START) + len(ENGINES) * _BY_ENGINE + 1)).x)

    def _weights(self, indices: np.ndarray) -> np.ndarray:
        runs = [self.runs[index] for index in indices]
        setups = [run.place for run in runs]
        return equal_weights(setups) * len(set(setups))

    def _predict(self, fit: Fit) -> np.ndarray:
        shares = [np.interp(fit.novelty, _NOVELTIES, one) for one in np.eye(len(_NOVELTIES))]
        return np.einsum("n,rnt->rt", shares, self._kernel_s) + np.einsum(
            "ro,rot->rt", fit.values[self._engine], self._counts
        )

    def held_out(self, runs: list[Run], key: str) -> list[Fit]:
        """For each run, a fit that has seen no run of the same `key`: "place" or "shape"."""
        group = attrgetter(key)
        fits = {one: self.fit(lambda run, one=one: group(run) != one) for one in set(map(group, runs))}
        return [fits[group(run)] for run in runs]


def _unpack(parameters: np.ndarray) -> Fit:
    common, factors = np.split(parameters[:-1], [len(_START)])
    logs = np.tile(np.log(list(_START.values())) + common, (len(ENGINES) + 1, 1))
    logs[:-1, :_BY_ENGINE] += factors.reshape(len(ENGINES), _BY_ENGINE)
    low = _NOVELTIES[0]
    return Fit(np.exp(logs), low + (1 - low) / (1 + np.exp(-parameters[-1])))


def cost_errors(cases: list[Run], speedups: np.ndarray) -> np.ndarray:
    """Absolute log errors of what a round adds to a plain step."""
    accept = np.array([run.setup.scenario.accept_length for run in cases])
    return np.abs(np.log((accept / speedups - 1) / (accept / [run.speedup for run in cases] - 1)))


def cost_error(cases: list[Run], speedups: np.ndarray) -> float:
    """The width of the 80% interval, from held-out predictions."""
    return quantile(cost_errors(cases, speedups), 0.8, equal_weights([run.sweep for run in cases]))


def source(evidence: Evidence) -> str:
    fit, cases = evidence.fit(), evidence.cases
    unseen = np.array(
        [one.predict(run)[1] for one, run in zip(evidence.held_out(cases, "place"), cases, strict=True)]
    )
    entries = ""
    for engine in (None, *ENGINES):
        values = fit.overheads(engine).model_dump(include=set(_START))
        lines = "".join(f"        {name}={value * 1e6:g}e-6,\n" for name, value in values.items())
        entries += f"    {engine and f'EngineName.{engine.name}'}: Overheads(\n{lines}    ),\n"
    return f'''"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.core.names import EngineName
from specplan.engines.overheads import Overheads

OVERHEADS: dict[EngineName | None, Overheads] = {{
{entries}}}
ROUTING_NOVELTY = {round(fit.novelty, 2)}
COST_ERROR = {round(cost_error(cases, unseen), 2)}
"""The 80th percentile of the log error in what a round adds to a step, on setups left out of the fit."""
'''


if __name__ == "__main__":
    text = source(Evidence(data_folder()))
    (ROOT / "specplan" / "engines" / "fitted.py").write_text(text)
    print(text)
