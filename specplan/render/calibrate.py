"""The terminal pages of `specplan calibrate`: for kernel timings, whole passes and validation reports."""

import shlex
from pathlib import Path

import numpy as np

from specplan.calibration.calibrate import Calibration
from specplan.calibration.deployment import DeploymentCalibration
from specplan.calibration.passes import PassCalibration
from specplan.core.units import seconds, times
from specplan.cost.device import Array
from specplan.render.terminal import Page, counted

_OVERHEADS = {
    "step_s": "Each step",
    "sequence_s": "Each sequence in a step",
    "layer_s": "Each layer of a pass",
    "round_s": "Each speculative round",
    "draft_pass_s": "Each draft pass",
    "token_s": "Each drafted token",
}


def print_any_calibration(
    result: Calibration | PassCalibration | DeploymentCalibration, saved_as: Path | None = None
) -> None:
    if isinstance(result, DeploymentCalibration):
        print_deployment_calibration(result, saved_as)
    elif isinstance(result, PassCalibration):
        print_pass_calibration(result, saved_as)
    else:
        print_calibration(result, saved_as)


def print_calibration(result: Calibration, saved_as: Path | None) -> None:
    page = Page()
    before = np.concatenate([section.before for section in result.errors])
    after = np.concatenate([section.after for section in result.errors])
    page.text(
        f"Fitted {result.profile.name} to {len(after):,} timings: median error "
        f"{np.median(np.abs(after)):.1%}, from {np.median(np.abs(before)):.1%}.",
        "bold",
    )
    page.heading("Error on those timings, median / 90th percentile")
    page.table(
        ("op", "kind", "rows", "before", "after"),
        (
            (*fit.section, f"{len(fit.after):,}", _spread(fit.before), _spread(fit.after))
            for fit in result.errors
        ),
        align="<<>>>",
    )
    page.notes(result.warnings)
    _show_saving(page, saved_as)


def print_pass_calibration(result: PassCalibration, saved_as: Path | None) -> None:
    page = Page()
    count = sum(len(curve.timings) for curve in result.curves)
    page.text(f"Plans on the {result.profile.name} will follow {counted(count, 'timing')}.", "bold")
    for curve in result.curves:
        page.heading(f"{curve.model or 'The target'}, from {curve.source}")
        timings = sorted(curve.timings, key=lambda timing: (timing.rows, timing.context or 0))
        page.table(
            ("tokens", "sequences", "context", "a pass", "over the first"),
            (
                (
                    f"{one.rows:,}",
                    f"{one.sequences:,}",
                    "any" if one.context is None else f"{one.context:,}",
                    seconds(one.time_s),
                    times(one.time_s / timings[0].time_s),
                )
                for one in timings
            ),
            align=">>>>>",
        )
    page.notes(result.warnings)
    _show_saving(page, saved_as)


def _show_saving(page: Page, saved_as: Path | None, flags: str = "") -> None:
    page.verbatim()
    if saved_as:
        page.verbatim(f"Saved. Plan with --gpu {shlex.quote(str(saved_as))}{flags}")
    else:
        page.text("Nothing was saved. Add --output FILE to keep this profile.")


def print_deployment_calibration(result: DeploymentCalibration, saved: Path | None) -> None:
    page, fit = Page(), result.fit
    page.text(f"Fitted {fit.model} on {fit.engine or 'its engine'}, {result.profile.name}.", "bold")

    page.heading("Time of a plain step (length 0) or a round")
    rows = [
        (
            str(timing.setup.batch),
            str(timing.draft_length),
            *map(seconds, (timing.measured_s, timing.predicted_s(), timing.predicted_s(fit.costs))),
        )
        for timing in result.timings
    ]
    page.table(("Batch", "Length", "Measured", "Before", "Fitted"), rows, ">>>>>")

    page.heading("Costs")
    both = (result.start, fit.costs)
    costs = [(label, *(seconds(getattr(one, name)) for one in both)) for name, label in _OVERHEADS.items()]
    factors = [("Kernel times", *(times(one.kernel_factor) for one in both))]
    if fit.own_kernels:
        factors.append(("Their arithmetic", *(times(one.arithmetic_factor) for one in both)))
    page.table(("", "Start", "Fitted"), [*factors, *costs])
    page.notes(result.warnings)
    _show_saving(page, saved, f" --engine {fit.engine}" if fit.engine else "")


def _spread(errors: Array) -> str:
    median, high = np.percentile(np.abs(errors), [50, 90])
    return f"{median:.1%} / {high:5.1%}"
