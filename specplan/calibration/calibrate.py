"""`calibrate`: fit a GPU's profile to timings of kernels or of whole passes."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from specplan.calibration.deployment import DeploymentCalibration, calibrate_deployment
from specplan.calibration.pass_timings import read_pass_timings
from specplan.calibration.passes import PassCalibration, calibrate_passes
from specplan.calibration.predict_timings import Gpu, profile_of
from specplan.calibration.timings.fitting import Donors, SectionErrors, fit_profile
from specplan.calibration.timings.layouts import LATENCY, layout_of, nearest_layout, open_table
from specplan.calibration.timings.table import Table
from specplan.core.errors import SpecplanError
from specplan.core.files import as_path, read_text
from specplan.core.names import Origin
from specplan.core.setting_types import as_list
from specplan.hardware.catalogue import shipped_name
from specplan.hardware.profile import Profile

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_POOR_MEDIAN_ERROR = 0.2
_FEW_ROWS = 10
_ABOVE_PEAK = 1.1
_ABOVE_MEASURED = 2
"""A measured profile holds what our kernels reached, which better ones can pass."""
_FAR_SLOWER = 5


@dataclass(frozen=True)
class Calibration:
    profile: Profile
    errors: list[SectionErrors]
    warnings: list[str]


def calibrate(gpu: Gpu | None = None, timings: Paths = (), *, from_validation: Paths = ()) -> Profile:
    """The profile of `gpu` (a name, a file or a profile), fitted to its rows in the `timings` tables.

    `timings` may instead time whole passes: the output of `llama-bench` or `llama-batched-bench`, or a table
    with the columns tokens and pass_ms. Plans then follow those times.

    With `from_validation` in place of `timings`, it gains the overheads fitted to those validation reports.

    Example:
        profile = specplan.calibrate("h100", timings="gemm.csv")
        plan = specplan.recommend(model="examples/qwen3-32b.json", method="eagle3", gpu=profile)
    """
    return any_calibration(gpu, timings, from_validation).profile


def any_calibration(
    gpu: Gpu | None, timings: Paths, reports: Paths
) -> Calibration | PassCalibration | DeploymentCalibration:
    timings, reports = as_list(timings), as_list(reports)
    if timings and reports:
        raise SpecplanError(
            "Fit timings and a validation one at a time: first --timings, then --from-validation with the "
            "saved profile as --gpu."
        )
    if reports:
        return calibrate_deployment(reports, profile_of(gpu) if gpu else None)

    texts = {path: read_text(path) for path in dict.fromkeys(as_path(one, "timings") for one in timings)}
    passes = {path: read_pass_timings(path, text) for path, text in texts.items()}
    if passes and all(passes.values()):
        return calibrate_passes(gpu, [one for timed in passes.values() for one in timed])
    if any(passes.values()):
        whole, other = (next(path for path in passes if bool(passes[path]) is kind) for kind in (True, False))
        raise SpecplanError(
            f"{whole} times whole passes, and {other} does not. Give kernel tables first, and then the "
            "passes with the saved profile as --gpu."
        )
    if gpu is None:
        raise SpecplanError("Give --gpu NAME with --timings FILE, or else --from-validation REPORT.")
    profile = profile_of(gpu)
    if not texts:
        raise SpecplanError("There are no timings to fit. Give at least one kernel table (--timings FILE).")
    calibration = calibrate_to(profile, [open_table(path, text) for path, text in texts.items()])
    _require_under_peak(calibration)
    return calibration


def _require_under_peak(calibration: Calibration) -> None:
    profile = calibration.profile
    assert profile.kernels
    for section in (one.section for one in calibration.errors):
        fit = dict(profile.kernels.get(section) or ())
        share = max(fit.get(key, 0) for key in ("bandwidth_share", "flops_share", "link_share"))
        if share > (_ABOVE_MEASURED if profile.measurements else _ABOVE_PEAK):
            raise SpecplanError(
                f"The timings of {' '.join(section)} beat the {profile.name}'s peak rates. Check --gpu "
                "and the unit (µs), and that the timer waited for the GPU."
            )


def calibrate_to(profile: Profile, tables: Sequence[Table], donors: Donors = None) -> Calibration:
    tables, skipped = _kernel_tables(tables)
    own = _own_rows(profile, tables)
    skipped += [f"{table.path} has no rows for {profile.name}." for table in own if not len(table)]
    skipped += _unknown_gpu_warnings(tables, own)
    used = [table for table in own if len(table)]

    fitted, errors = fit_profile(profile, used, donors)
    assert fitted.kernels
    source = f"Fitted to {', '.join(table.path.name for table in used)}."
    if profile.kernels and profile.kernels.source not in ("", source):
        source += f" Before that: {profile.kernels.source}"
    kernels = fitted.kernels.model_copy(update={"origin": Origin.FITTED, "source": source})
    fitted = fitted.model_copy(update={"kernels": kernels})
    return Calibration(fitted, errors, [*skipped, *_fit_warnings(errors)])


def _kernel_tables(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """Skip CSV files that are not kernel tables, so that `--timings *.csv` works."""
    others = [table for table in tables if LATENCY not in table.columns and not nearest_layout(table)]
    if len(others) == len(tables):
        others = []
    kept = [table for table in tables if not any(table is other for other in others)]
    for table in kept:
        layout_of(table)
        if LATENCY not in table.columns:
            raise SpecplanError(f"{table.path} has no {LATENCY} column. Add the times, in microseconds.")
    return kept, [f"{table.path} is not a kernel table, and was left out." for table in others]


def _own_rows(profile: Profile, tables: Sequence[Table]) -> list[Table]:
    """The rows that name this GPU or no GPU.

    If the tables use only one label, it is taken to mean this GPU, unless both are names of shipped GPUs.
    """
    labels = {label for table in tables for label in table.text("gpu")}
    if not labels:
        raise SpecplanError(f"{tables[0].path} has a header but no rows. Add the timings.")
    named = labels - {""}
    own = {label for label in named if _identity(label) == _identity(profile.name)}
    if len(named) == 1 and not (shipped_name(*named) and shipped_name(profile.name)):
        own = named
    if not own and "" not in labels:
        raise SpecplanError(
            f"The timings have no rows for {profile.name}, only for {', '.join(sorted(named)[:12])}. "
            "Name one of those with --gpu, or correct the gpu column."
        )
    return [table.take(np.isin(table.text("gpu"), [*own, ""])) for table in tables]


def _unknown_gpu_warnings(tables: Sequence[Table], own: Sequence[Table]) -> Iterator[str]:
    """Warn of skipped rows whose label is not a shipped GPU, since it may be this GPU's name mistyped."""
    for table, kept in zip(tables, own, strict=True):
        others = sorted(name for name in {*table.text("gpu")} - {*kept.text("gpu")} if not shipped_name(name))
        if others and len(kept):
            names = ", ".join(repr(name[:40]) for name in others[:5])
            yield f"{table.path}: the rows whose gpu is {names} were left out."


def _identity(name: str) -> str:
    return shipped_name(name) or re.sub(r"[\W_]", "", name.lower())


def _fit_warnings(errors: Sequence[SectionErrors]) -> Iterator[str]:
    for section in errors:
        name, median = " ".join(section.section), np.median(np.abs(section.after))
        if (slower := 1 / np.median(1 + section.before)) > _FAR_SLOWER:
            yield (
                f"{name}: the timings are {slower:,.0f} times what this GPU should take. Check the GPU and "
                "the unit (µs), and that each row times one call."
            )
        elif median > _POOR_MEDIAN_ERROR:
            yield f"{name}: the fit misses by {median:.0%} at the median. Check the sizes and the unit (µs)."
        elif len(section.after) < _FEW_ROWS:
            yield f"{name}: with under {_FEW_ROWS} rows, most parameters stay near their starting values."
