"""`calibrate --from-validation`: fit a deployment's overheads to the steps and rounds that a report timed."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.files import as_path, read_mapping
from specplan.core.settings import ACCEPTANCE_KEYS, MAX_DRAFT_LENGTH
from specplan.engines.corrections import active_bytes
from specplan.hardware.catalogue import shipped_name
from specplan.hardware.engine_fit import EngineCosts, EngineFit
from specplan.hardware.local import CPU, find_gpu
from specplan.hardware.profile import Profile
from specplan.hardware.reachable import require_reachable
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup
from specplan.validation.deployment_fit import (
    MeasuredStep,
    fit_deployment,
    measured_steps,
    starting_costs,
    with_fit,
)
from specplan.validation.report import Baseline, Validation

_POOR_FIT = 0.1
_FAR_OFF = 3
_OF_THE_SERVER = {
    "weight_dtype",
    "kv_dtype",
    "ep",
    "attention_dp",
    "attention_backend",
    "backend",
    "gpu_layers",
    "cpu_moe_layers",
}


@dataclass(frozen=True, slots=True)
class DeploymentCalibration:
    profile: Profile
    fit: EngineFit
    start: EngineCosts
    timings: list[MeasuredStep]
    warnings: list[str]


def calibrate_deployment(
    reports: Iterable[str | os.PathLike[str]], profile: Profile | None = None
) -> DeploymentCalibration:
    """Fit reports of one deployment. `profile` defaults to the device that the first one ran on."""
    read = {path: _read(path) for path in (as_path(one, "from_validation") for one in reports)}
    if not read:
        raise SpecplanError("There is no report to fit. Give one with --from-validation FILE.")
    profile, assumed = _profile_for(read, profile)
    unfitted = profile.model_copy(update={"engine_fits": None})
    timings = [one for path, report in read.items() for one in _timings(path, report, unfitted)]
    _require_one_deployment(timings)

    fit = fit_deployment(timings, next((report.method for report in read.values() if report.runs), None))
    warnings = [*assumed, *_noise_warnings(read), *_fit_warnings(fit, timings)]
    return DeploymentCalibration(with_fit(profile, fit), fit, starting_costs(timings), timings, warnings)


def _read(path: Path) -> Validation:
    data = read_mapping(path)
    if not data.get("baselines"):
        raise SpecplanError(
            f"{path} is not a validation report. Save one with `specplan validate --output FILE`."
        )
    report = Validation.parse(data, str(path))
    _require_possible_values(path, report)
    return report


def _require_possible_values(path: Path, report: Validation) -> None:
    values: list[tuple[str, float | None]] = []
    for baseline in report.baselines:
        values += [("batch", baseline.batch), ("context", baseline.context), ("step_s", baseline.step_s)]
    for run in report.runs:
        values += [("batch", run.batch), ("round_s", run.round_s)]
        values += [("measured_range", end) for end in run.measured_range or ()]
        if not 0 <= run.draft_length <= MAX_DRAFT_LENGTH:
            raise SpecplanError(
                f"{path}: draft_length is {run.draft_length}: it should be from 0 to {MAX_DRAFT_LENGTH}."
            )
    for key, value in values:
        if value is not None and value <= 0:
            raise SpecplanError(f"{path}: {key} is {value}: it should be greater than 0.")


def _ran_on_cpu(report: Validation) -> bool | None:
    """None where the report does not say, as a server's need not. Our runner lists a CPU's threads."""
    if workers := re.search(r"\d (thread|SM)s?\b", report.conditions.get("Device", "")):
        return workers[1] == "thread"
    return True if (report.scenario.gpu or "").strip().lower() == CPU else None


def _profile_for(reports: Mapping[Path, Validation], given: Profile | None) -> tuple[Profile, list[str]]:
    """The profile to fit, and what was assumed to choose it. It must be of the kind of device that ran."""
    first = next(iter(reports.values()))
    cards = {shipped_name(report.scenario.gpu or "") or "" for report in reports.values()} - {""}
    if len(cards) > 1:
        raise SpecplanError(
            f"The reports are of different GPUs ({', '.join(sorted(cards))}). Fit each alone."
        )
    named = first.scenario.gpu or (CPU if _ran_on_cpu(first) else None)
    profile, assumed = (given, []) if given else find_gpu(named)
    for path, report in reports.items():
        on_cpu = _ran_on_cpu(report)
        if on_cpu is not None and on_cpu != (profile.kind == "cpu"):
            raise SpecplanError(
                f"{path} was measured on a {'CPU' if on_cpu else 'GPU'}, which {profile.name} is not. "
                "Give the profile of the device that ran it as --gpu."
            )
    return profile, assumed


def _timings(path: Path, report: Validation, profile: Profile) -> list[MeasuredStep]:
    def setup_at(baseline: Baseline, acceptance: MeasuredAcceptance | None) -> Setup:
        """Acceptance affects a round's time mainly through the share of rounds that have a draft."""
        load: dict[str, object] = {
            "method": report.method,
            "batch": baseline.batch,
            "context": baseline.context,
        }
        load |= {"p_min": (acceptance and acceptance.p_min) or 0, "accept_p_min": None}
        try:
            return resolve(
                report.scenario.model_copy(update=load | dict.fromkeys((*ACCEPTANCE_KEYS, "traffic"))),
                profile=profile,
                acceptance=acceptance,
            )
        except SpecplanError as error:
            raise SpecplanError(
                f"Cannot rebuild the setup in {path}. {error} A report's paths are relative to the folder "
                "in which validate ran."
            ) from None

    steps = measured_steps(report.baselines, report.runs, setup_at)
    for step in steps:
        target, tp = step.setup.target, step.setup.layout.tp
        require_reachable(profile, str(path), step.measured_s, active_bytes(target), target.name, tp)
    return steps


def _require_one_deployment(timings: Sequence[MeasuredStep]) -> None:
    setups = [timing.setup for timing in timings]
    found = {_deployment(one) for one in setups}
    drafters = {
        one.drafter.description
        for one, step in zip(setups, timings, strict=True)
        if step.draft_length and one.drafter
    }
    found = found if len(found) > 1 else drafters
    if len(found) > 1:
        raise SpecplanError(
            f"The reports are of different deployments ({'; '.join(sorted(found))}). Fit each alone."
        )


def _deployment(setup: Setup) -> str:
    given = setup.scenario.model_dump(mode="json", include=_OF_THE_SERVER, exclude_defaults=True)
    changed = "".join(f", {key} {value}" for key, value in given.items())
    return f"{setup.target.name} on {setup.engine or 'any engine'}, tp {setup.layout.tp}{changed}"


def _noise_warnings(reports: dict[Path, Validation]) -> Iterator[str]:
    for path, report in reports.items():
        ranges = (run.measured_range for run in report.runs if run.measured_range)
        if (spread := max(((high / low) ** 0.5 - 1 for low, high in ranges), default=0)) > _POOR_FIT:
            yield (
                f"A speedup in {path.name} is uncertain by ±{spread:.0%}, and so is this fit. "
                "Validate again with more --repeats, or on a quieter machine."
            )


def _fit_warnings(fit: EngineFit, timings: Sequence[MeasuredStep]) -> Iterator[str]:
    if not fit.draft_lengths:
        yield "The report times no speculative round, so only the plain step is fitted."
    elif len(fit.draft_lengths) == 1:
        yield (
            "With one draft length, the fit cannot separate the overhead per round from the overhead per "
            "draft token, so it keeps their usual ratio. Add a report at a second length to fit both."
        )
    if (worst := max(abs(one.predicted_s(fit.costs) / one.measured_s - 1) for one in timings)) > _POOR_FIT:
        yield f"The fit misses a measured time by {worst:.0%}. Check the drafter, and the machine's load."
    ratio = timings[0].measured_s / timings[0].predicted_s()
    if not 1 / _FAR_OFF < ratio < _FAR_OFF:
        yield (
            f"A plain step took {ratio:.2g} times the prediction, more than overheads usually explain. "
            "Check --gpu and the weights' type, and trust this fit only near the measured batch sizes."
        )
