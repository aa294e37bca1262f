"""Fit what serving adds to kernel times. Writes specplan/engines/fitted.py and AMD's profiles.

    python -m benchmarks.fit_engines

vLLM, SGLang and TensorRT-LLM share every value: values for each engine did no better on sources left out.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import OptimizeResult, least_squares, minimize

from benchmarks.public_data import ROOT, data_folder, equal_weights
from benchmarks.published_runs import Run, fitted_runs
from specplan.cost.device import Numbers
from specplan.cost.served import ServedDevice
from specplan.cost.serving import Overheads
from specplan.engines import fitted
from specplan.engines.costing import classes_of
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.catalogue import load_profile, save_profile, shipped_folder
from specplan.hardware.kernel_fit import CarriedFactors, KernelFit
from specplan.setup.setup import Setup
from specplan.speculation.prediction import Prediction
from specplan.speculation.round import at
from specplan.speculation.server import Errors
from specplan.speculation.uncertainty import Doubt, round_doubt
from specplan.speculation.widths import Widths

Values = Mapping[str, Numbers]

PRIORS = {  # a first guess, and its likely log error
    "step_s": (3e-4, 0.7),
    "sequence_s": (1e-5, 0.7),
    "round_s": (3e-4, 0.7),
    "sync_s": (5e-4, 0.7),
    "draft_pass_s": (2e-4, 0.7),
    "layer_launch_s": (1e-4, 0.7),
    "state_launch_s": (4e-4, 0.7),
    "state_token_s": (2e-6, 0.7),
    "token_s": (5e-6, 0.7),
    "routing_novelty": (0.7, 0.5),
    "launch_share": (0.7, 0.5),
    "portable_rate": (20e9, 0.7),
    "amd_launch": (1.0, 0.5),
    "cdna3_rate": (1.0, 0.5),
}
ASSUMED = {"tree_pass_s": 1e-4, "sustained_share": 0.9, "cdna4_rate": 1.0}
"""Only one source drafts trees. Sustained shares from 0.8 to 1 explain the runs about equally well.
Left free, the MI355X's rate would pass its peak bandwidth."""
_AMD_RATES = {"mi300x": "cdna3_rate", "mi325x": "cdna3_rate", "mi350x": "cdna4_rate", "mi355x": "cdna4_rate"}
_AMD_SOURCE = "Fitted to the serving times of ROCm/vllm, ROCm/ATOM and SemiAnalysis InferenceX."
_BY_MODEL = ("decode-dominated", "prefill-heavy", "data-parallel")
_NOISE = 0.08
"""How far a typical rig lies from any model of it, as a log ratio."""
_OUTLIER = 0.15
"""Errors beyond this count for less."""
_BASELINE_WEIGHT = 0.3
"""A case's plain step is a by-product, often derived from a throughput."""
_UNDETERMINED = 2 / 3
_NUDGE = 0.1
_OUTSIDE = 0.1
"""The share of runs on each side of an 80% range."""
_WIDTH_GUESSES = Widths(added=0.2, any_server=0.05, sparse=0.1, several_gpus=0.1, amd=0.2)
_WIDTH_PRIOR = 0.05
"""Small. It holds a class that has no runs left at its guess."""


def shipped_values() -> dict[str, float]:
    overheads = fitted.SERVER_OVERHEADS.model_dump(include=set(PRIORS))
    carried = load_profile("mi300x").kernels.carried
    return {
        **overheads,
        "routing_novelty": fitted.ROUTING_NOVELTY,
        "launch_share": fitted.LAUNCH_SHARE,
        "portable_rate": fitted.PORTABLE_BYTES_PER_S,
        "amd_launch": carried.launch,
        "cdna3_rate": carried.rate,
    }


class Planner:
    """The planner as it would be with `values` shipped. They may be arrays, to try many at once."""

    def __init__(self, values: Values) -> None:
        self.values = ASSUMED | dict(values)
        self._devices: dict[str, ServedDevice] = {}

    def setup(self, run: Run) -> Setup:
        values, usual = self.values, run.setup.server.placement.serving
        overheads = Overheads.model_construct(**{key: values.get(key, 0) for key in Overheads.model_fields})
        serving = replace(usual, overheads=overheads, routing_novelty=values["routing_novelty"])
        return run.costed(self._device(run), serving)

    def _device(self, run: Run) -> ServedDevice:
        profile, values = run.setup.profile, self.values
        if profile.name not in self._devices:
            if rate := _AMD_RATES.get(profile.name):
                factors = CarriedFactors.model_construct(launch=values["amd_launch"], rate=values[rate])
                profile = profile.model_copy(update={"kernels": KernelFit(carried=factors)})
            shares = values["launch_share"], values["sustained_share"], values["portable_rate"]
            self._devices[profile.name] = ServedDevice(profile, resolve_fits(profile), *shares)
        return self._devices[profile.name]

    def times_s(self, runs: list[Run]) -> np.ndarray:
        """[..., run, 2]: each run's figure as a numerator and a denominator, which is 1 for a time."""
        alike = defaultdict(list)
        for index, run in enumerate(runs):
            setup = run.setup
            unloaded = setup.scenario.model_copy(update={"batch": 1})
            alike[
                setup.profile.name, setup.spec.draft and setup.spec.draft.name, run.measure, unloaded
            ].append(index)
        times_s = np.ones((*np.shape(self.values["step_s"])[:-2], len(runs), 2))
        for indices in alike.values():
            first, batches = runs[indices[0]], np.array([runs[i].setup.batch for i in indices])
            each_s = _measured_like(first, self.setup(first).predict([first.length], batches))
            times_s[..., indices, 0] = each_s[..., 0]
            if first.is_speedup:
                times_s[..., indices, 1] = each_s[..., -1]
        return times_s

    def predict(self, runs: list[Run]) -> np.ndarray:
        times_s = self.times_s(runs)
        return times_s[..., 0] / times_s[..., 1]


def _measured_like(run: Run, prediction: Prediction) -> np.ndarray:
    """The seconds, at each length, that the run's source measured."""
    if run.measure in ("step", "decode speedup"):
        return prediction.round_s / prediction.accept_length
    served = prediction.served
    return served.request_s if run.measure == "request speedup" else served.time_per_token_s


class Evidence:
    """The runs, with each time as a linear function of the values near `centre`.

    `doubt` multiplies the likely errors of the first guesses.
    """

    def __init__(self, runs: list[Run], centre: Mapping[str, float], doubt: float = 1) -> None:
        self.runs, self._doubt = runs, doubt
        self._centre = np.log([centre[name] for name in PRIORS])
        self._signs = np.array([-1 if name.endswith("_rate") else 1 for name in PRIORS])  # time is 1 / rate
        nudged = np.vstack([np.zeros(len(PRIORS)), np.diag(self._signs * np.log1p(_NUDGE))])
        trials = np.exp(self._centre + nudged).T[..., None, None]
        times_s = Planner(dict(zip(PRIORS, trials, strict=True))).times_s(runs)
        self._times_s, self._slopes = times_s[0], (times_s[1:] - times_s[0]) / _NUDGE
        self._measured = np.array([run.value for run in runs])
        self._weights = _weights(runs)

    def fit(self, without: str | None = None) -> dict[str, float]:
        logs = self._centre + self._solve(without).x
        return {name: float(f"{value:.3g}") for name, value in zip(PRIORS, np.exp(logs), strict=True)}

    def undetermined(self) -> set[str]:
        """The values that remain assumptions, since the runs leave them nearly as uncertain as the guess."""
        slopes = self._solve(None).jac
        spreads = dict(zip(PRIORS, np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes))), strict=True))
        return {name for name, (_, guessed) in PRIORS.items() if spreads[name] > _UNDETERMINED * guessed}

    def _solve(self, without: str | None) -> OptimizeResult:
        """Robust least squares on log errors. Leaving out a model drops its runs from every source."""
        shapes = {run.shape for run in self.runs if run.source == without and run.table in _BY_MODEL}
        kept = [run.source != without and run.shape not in shapes for run in self.runs]
        scales = np.sqrt(self._weights * kept)
        guesses, spreads = (np.array(list(PRIORS.values())) * [1, self._doubt]).T

        def residuals(change: np.ndarray) -> np.ndarray:
            times_s = self._times_s + np.tensordot(np.expm1(self._signs * change), self._slopes, 1)
            plain_s, drafted_s = np.maximum(times_s, self._times_s / 10).T
            errors = _OUTLIER * np.arcsinh(np.log(plain_s / drafted_s / self._measured) / _OUTLIER)
            return np.append(scales * errors / _NOISE, (self._centre + change - np.log(guesses)) / spreads)

        return least_squares(residuals, np.zeros(len(PRIORS)))

    @cached_property
    def held_out(self) -> dict[str, Planner]:
        """For each source, a planner that has not seen it."""
        return {
            source: Planner(self.fit(source)) for source in dict.fromkeys(run.source for run in self.runs)
        }

    def held_out_predictions(self, runs: list[Run]) -> np.ndarray:
        predicted = np.zeros(len(runs))
        for source, planner in self.held_out.items():
            own = [index for index, run in enumerate(runs) if run.source == source]
            predicted[own] = planner.predict([runs[index] for index in own])
        return predicted


def _weights(runs: list[Run]) -> np.ndarray:
    """A source's n sweeps share a rig, so they count as the square root of n, in times and in speedups."""
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[run.source, run.is_speedup].append(index)
    weights = np.zeros(len(runs))
    for indices in groups.values():
        sweeps = [runs[index].sweep for index in indices]
        weights[indices] = equal_weights(sweeps) * np.sqrt(len(set(sweeps)))
    return weights * [_BASELINE_WEIGHT if run.table == "baselines" else 1 for run in runs]


@dataclass(frozen=True)
class HeldOutCase:
    """A speedup, predicted without its source."""

    run: Run
    setup: Setup
    prediction: Prediction

    @property
    def speedups(self) -> np.ndarray:
        times_s = _measured_like(self.run, self.prediction)
        return times_s[0] / times_s

    @property
    def predicted(self) -> float:
        return float(self.speedups[-1])


class Ranges:
    """The widths that give the best 80% ranges of the speedups, each predicted without its source."""

    def __init__(self, evidence: Evidence) -> None:
        self.cases = []
        for run in evidence.runs:
            if run.is_speedup:
                setup = evidence.held_out[run.source].setup(run)
                self.cases.append(HeldOutCase(run, setup, setup.predict([run.length])))
        self.runs = [case.run for case in self.cases]

        def each(figure: Callable[[HeldOutCase], object]) -> np.ndarray:
            return np.array([figure(case) for case in self.cases], dtype=float).T

        self._measured, self._predicted = each(lambda case: (case.run.value, case.predicted))
        self._errors = Errors(*each(lambda case: case.setup.server.errors))
        self._classes = each(lambda case: classes_of(case.setup.spec, case.setup.layout))
        self._shares = each(lambda case: [share[-1] for share in case.prediction.round_shares])
        self._tokens = each(lambda case: case.prediction.accept_length[-1])
        self._decoding = each(lambda case: at(case.prediction.served.decoding_share, 1))

    def of(self, widths: Widths) -> np.ndarray:
        """The low and the high end of each case's range. Its accept length is known."""
        errors = self._errors._replace(slower=widths.added, faster=widths.added)
        known = np.zeros(len(self.cases))
        step = widths.whole(*self._classes)
        doubt = Doubt(*round_doubt(errors, *self._shares), known, known, self._tokens, step, known == 0)
        return np.array(doubt.around(self._predicted, self._decoding))

    def fit(self, without: str | None = None) -> Widths:
        """Minimises the interval score (Gneiting and Raftery 2007): the width, and ten times any miss."""
        weights = _weights(self.runs) * [run.source != without for run in self.runs]

        def score(logs: np.ndarray) -> float:
            below, above = np.log(self.of(Widths(*np.exp(logs))) / self._measured)
            missed = np.maximum(below, 0) + np.maximum(-above, 0)
            guess = ((logs - np.log(_WIDTH_GUESSES)) ** 2).sum() * _WIDTH_PRIOR
            return float(weights @ (above - below + missed / _OUTSIDE) + guess)

        best = minimize(score, np.log(_WIDTH_GUESSES), method="Powell", options={"xtol": 1e-2, "ftol": 1e-4})
        return Widths(*np.exp(best.x).round(2).tolist())

    @cached_property
    def held_out(self) -> np.ndarray:
        """Each range, by widths that have not seen its case's source."""
        ends = np.zeros((2, len(self.runs)))
        for source in {run.source for run in self.runs}:
            own = [run.source == source for run in self.runs]
            ends[:, own] = self.of(self.fit(source))[:, own]
        return ends


def converged(runs: list[Run]) -> Evidence:
    """Starts from the first guesses, so that the fit does not depend on the files that it replaces."""
    evidence = Evidence(runs, {name: guess for name, (guess, _) in PRIORS.items()})
    for _ in range(3):
        evidence = Evidence(runs, evidence.fit())
    return evidence


def fitted_module(values: Mapping[str, float], undetermined: set[str], widths: Widths) -> str:
    values = {**values, **ASSUMED}
    remarks = {name: "  # assumed" if name in undetermined or name in ASSUMED else "" for name in values}
    overheads = "".join(
        f"    {name}={value * 1e6:g}e-6,{remarks[name]}\n"
        for name, value in values.items()
        if name.endswith("_s")
    )
    shares = "".join(
        f"{name.upper()} = {values[name]}{remarks[name]}\n"
        for name in ("routing_novelty", "launch_share", "sustained_share")
    )
    return f'''"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.cost.serving import Overheads
from specplan.speculation.widths import Widths

SERVER_OVERHEADS = Overheads(
{overheads})
{shares}PORTABLE_BYTES_PER_S = {values["portable_rate"] / 1e9:g}e9{remarks["portable_rate"]}

# Log errors on sources that were left out of the fit.
WIDTHS = {widths}
'''


def main() -> None:
    evidence = converged(fitted_runs(data_folder()))
    values = evidence.fit()
    text = fitted_module(values, evidence.undetermined(), Ranges(evidence).fit())
    (ROOT / "specplan" / "engines" / "fitted.py").write_text(text)
    print(text)
    for gpu, rate in _AMD_RATES.items():
        factors = CarriedFactors(launch=values["amd_launch"], rate=(ASSUMED | values)[rate])
        kernels = KernelFit(source=_AMD_SOURCE, carried=factors)
        save_profile(
            load_profile(gpu).model_copy(update={"kernels": kernels}), shipped_folder() / f"{gpu}.yaml"
        )
        print(gpu, factors)


if __name__ == "__main__":
    main()
