"""What `validate --launch` adds to a report: the launches, and what to serve with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.core.units import times
from specplan.engines.table import get_engine
from specplan.hardware.catalogue import as_yaml, save_profile
from specplan.hardware.profile import Profile
from specplan.validation.launch.fit import FittedAnalysis
from specplan.validation.launch.journal import Entry
from specplan.validation.launch.plan import LaunchPlan
from specplan.validation.launch.tuning import POOR_FIT, as_ranges, best_lengths, next_length
from specplan.validation.report import KeptAcceptance, Launch, Speedup, Validation
from specplan.validation.server.report import report_on

_PROFILE, _ACCEPTANCE = KEPT_FILES = "fitted.yaml", "fitted-acceptance.json"
"""Beside the logs."""
_LARGE_DRIFT = 0.05
_FEWEST_ESTIMATES = 12


def launch_name(length: int) -> str:
    return f"length {length}" if length else "plain"


def prediction_text(plan: LaunchPlan) -> str:
    if plan.setup.expectation is None:
        return f"No acceptance is known for {plan.setup.drafter.method}, so no speedup is predicted."
    predictions = plan.first_prediction()
    sentences = []
    for length in plan.first_lengths:
        own = [one for one in predictions if one.draft_length == length]
        speedups = ", ".join(f"{times(one.speedup)} at batch {one.batch}" for one in own)
        sentences.append(f"Draft length {length} is predicted to give {speedups}.")
    return " ".join(sentences)


def dry_run_report(plan: LaunchPlan) -> Validation:
    lengths = (0, *plan.first_lengths)
    fields = {
        "reason": f"This is a dry run, so nothing was started. {prediction_text(plan)}",
        "launches": [Launch(command=str(plan.commands.to_launch(one)), draft_length=one) for one in lengths],
        "estimates": plan.first_prediction() if plan.setup.expectation else [],
    }
    return report_on(FittedAnalysis(plan, []), Notes()).model_copy(update=fields)


def launch_report(plan: LaunchPlan, entries: Sequence[Entry], interrupted: str | None) -> Validation:
    analysis, notes = FittedAnalysis(plan, entries), Notes()
    _note_servers(entries, bool(plan.commands.launcher.cache_size), notes)
    # No length is worth serving with if any changed the output.
    is_sound = analysis.runs and all(timing.lossless is not False for timing in analysis.speculative)
    tuned = _tuned(plan, entries, analysis, notes) if is_sound else {}
    # If the planned lengths failed, the first that worked is judged: it too was chosen before any fit.
    worked = [entry.length for entry in entries if entry.length and entry.timings]
    judged = set(worked) & set(plan.first_lengths) or set(worked[:1])
    report = report_on(analysis, notes, interrupted, explored=set(worked) - judged)
    return report.model_copy(update={"launches": [entry.launch for entry in entries], **tuned})


def _tuned(
    plan: LaunchPlan, entries: Sequence[Entry], analysis: FittedAnalysis, notes: Notes
) -> dict[str, Any]:
    """The fields that say what to serve with."""
    curves, acceptance, setup = analysis.curves, analysis.acceptance, plan.setup
    can_schedule = setup.drafter.method in get_engine(plan.commands.engine).limits.schedule_methods
    acceptance = acceptance and acceptance.model_copy(update={"kv_tokens": analysis.kv_tokens})
    failed = {entry.length for entry in entries if entry.launch.failure} - {0}
    measured = {
        batch: {length: speedup for length, speedup in curve.measured.items() if length not in failed}
        for batch, curve in curves.items()
    }
    best = best_lengths(measured, can_schedule=can_schedule and not setup.scenario.tree_tokens)
    ranges = as_ranges(best)
    if len(ranges) > 1:
        notes.assume(
            "schedule",
            "Each length was measured on a server of its own, and the schedule that joins them was not "
            "started. It changes length halfway between the measured batch sizes.",
        )
    for run in analysis.runs:
        if run.draft_length == best[run.batch] and run.measured_range and run.measured_range[0] <= 1:
            notes.warn(
                "gain-within-noise",
                f"At batch {run.batch}, the best length is not clearly faster than plain decoding.",
            )
    untried = set(plan.lengths) - {entry.length for entry in entries}
    if promising := next_length(list(curves.values()), untried, is_last=True):
        notes.warn(
            "untried-length",
            f"Length {promising} was not launched, and could be faster. To try it, give --draft-lengths "
            f"'{' '.join(map(str, sorted({*best.values(), promising} - {0})))}'.",
        )
    if (error := max(curve.fit_error for curve in curves.values())) > POOR_FIT:
        notes.warn(
            "poor-fit",
            f"The fitted profile misses a measured speedup by {error:.0%}, so trust it less than the "
            "measurements. The engine may have a cliff, or --gpu or --draft may not be what it ran.",
        )
    drift = max(analysis.drift(batch) for batch in curves)
    _note_drift(drift, analysis.drift_is_measured, notes)
    version = entries[0].launch.engine_version
    if is_unlike := plan.commands.is_unlike_app(version):
        notes.warn(
            "unlike-app",
            "On a Mac, drafts cost very differently in this llama-server and in the build that "
            f"{get_engine(setup.engine).title} is taken to have (--engine-version). So the length is for "
            "llama-server, and no fit is saved: for one, give --engine llama.cpp.",
        )
    last = max(_FEWEST_ESTIMATES, *(run.draft_length + 2 for run in analysis.runs))
    return {
        "best_draft_length": next(iter(best.values())),
        "best_lengths": [
            Speedup(batch=batch, draft_length=length, speedup=measured[batch][length])
            for batch, length in best.items()
        ],
        "engine_settings": plan.commands.to_paste(ranges, version),
        "estimates": [
            Speedup(batch=batch, draft_length=length, speedup=curve.measured.get(length, speedup))
            for batch, curve in curves.items()
            for length, speedup in zip(curve.lengths, curve.fitted, strict=True)
            if 0 < length <= last
        ],
        "drift": drift,
        "acceptance": acceptance,
        **({} if is_unlike else _save_fit(plan, analysis.fitted_profile, acceptance, notes)),
    }


def _note_drift(drift: float, is_measured: bool, notes: Notes) -> None:
    if not is_measured:
        notes.assume(
            "drift",
            f"The intervals allow for a drift of {drift:.0%} between launches. To measure it, raise "
            "--max-launches: a spare launch times the plain server again.",
        )
    elif drift > _LARGE_DRIFT:
        notes.warn(
            "drift",
            f"Plain decoding drifted by {drift:.0%} between the first launch and the last, so lengths whose "
            "speedups are closer than that cannot be ranked. Stop other work on the machine.",
        )


def _note_servers(entries: Sequence[Entry], sized_by_flag: bool, notes: Notes) -> None:
    for entry in entries:
        name = launch_name(entry.length)
        if entry.launch.resumed:
            notes.assume(
                "resumed",
                f"This run resumed an unfinished one, and reuses its timings of {name}. The models, the "
                "engine, its environment and the GPU were the same, and plain decoding was timed again.",
            )
        if entry.launch.failure:
            notes.warn("launch-failed", f"The server failed ({name}), so the answer rests on the others.")
        for timing in entry.timings:
            room = entry.launch.kv_tokens
            if timing.shape and room and not sized_by_flag and room < timing.batch * timing.context:
                notes.warn(
                    "queued",
                    f"The KV cache of the server ({name}) holds {room:,} tokens, too few for {timing.batch} "
                    f"requests of {timing.context:,}, so its times include queueing.",
                )


def _save_fit(
    plan: LaunchPlan, profile: Profile, acceptance: MeasuredAcceptance | None, notes: Notes
) -> dict[str, str]:
    """The fields that say where. The user's place for the profile comes before the copy beside the logs."""
    saved = {}
    try:
        saved["fitted_profile"] = str(plan.files.write(_PROFILE, as_yaml(profile)))
        if acceptance:
            text = KeptAcceptance(acceptance=acceptance).model_dump_json(indent=2) + "\n"
            saved["saved_acceptance"] = str(plan.files.write(_ACCEPTANCE, text))
    except SpecplanError as error:
        notes.warn("profile-not-saved", f"The fit was not saved beside the logs. {error}")
    if place := plan.settings.save_profile:
        try:
            save_profile(profile, Path(place))
            saved["fitted_profile"] = place
        except SpecplanError as error:
            notes.warn("profile-not-saved", f"The fitted profile was not saved. {error}")
    return saved
