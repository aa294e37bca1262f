"""The report of `validate --launch`: the verdict on the first prediction, and what to serve with."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.core.units import times
from specplan.core.version import __version__
from specplan.engines.table import get_engine
from specplan.hardware.catalogue import save_profile
from specplan.hardware.detect import local_datasheet
from specplan.hardware.nvml import first_visible_gpu
from specplan.validation.deployment_fit import as_timed
from specplan.validation.launch.analysis import Analysis
from specplan.validation.launch.journal import Entry
from specplan.validation.launch.load import Load
from specplan.validation.launch.plan import LaunchPlan
from specplan.validation.launch.tuning import POOR_FIT, as_ranges, best_lengths, next_length
from specplan.validation.report import AcceptanceOrigin, Launch, Speedup, Validation, Verdict
from specplan.validation.server.report import NO_ACCEPTANCE, runs_are_lossless
from specplan.validation.verdict import conclude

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


def planning_notes(plan: LaunchPlan) -> Notes:
    """What is known before any launch."""
    settings, loaded = plan.settings, isinstance(plan.requests, Load)
    notes = plan.setup.notes.copy() if loaded else plan.setup.notes.without("context")
    notes.extend(plan.requests.requests.notes)
    if settings.gpu is None and first_visible_gpu() is None and local_datasheet() is None:
        notes.warn(
            "gpu",
            f"No GPU was found, so the prediction and the fit are for {plan.setup.profile.name}. The "
            "measurements hold all the same. Name this machine's device with --gpu.",
        )
    if not settings.random_weights:
        notes.warn("few-prompts", *plan.requests.requests.warnings(max(plan.batches)))
        if settings.prompts is None:
            notes.assume("prompts", "The prompts are built in. Acceptance depends on them: give --prompts.")
        if loaded or settings.context:
            ending = ", and replies run on past their natural end" if loaded else ""
            notes.assume(
                "synthetic-lengths",
                f"Short prompts are padded with random words{ending}. That can change the acceptance: "
                "prompts that already have the right length are best.",
            )
    elif plan.setup.target.active_parameters < plan.setup.target.parameters:
        notes.warn(
            "random-routing",
            "A router with random weights chooses other experts than a trained one, so a trained model's "
            "verify pass may read more or fewer of them.",
        )
    return notes


def dry_run_report(plan: LaunchPlan) -> Validation:
    notes = planning_notes(plan)
    first = plan.setup.with_scenario(batch=plan.batches[0])
    return Validation(
        verdict=Verdict.INCONCLUSIVE,
        reason=f"This is a dry run, so nothing was started. {prediction_text(plan)}",
        lossless=None,
        recommended_draft_length=plan.recommended(first) if first.expectation else None,
        baseline_tokens_per_s=0,
        scenario=first.scenario.model_copy(update={"tp": first.deployment.tp}),
        baselines=[],
        runs=[],
        launches=[
            Launch(command=str(plan.commands.to_launch(length)), draft_length=length)
            for length in (0, *plan.first_lengths)
        ],
        estimates=plan.first_prediction() if first.expectation else [],
        **_shared(plan, notes),
    )


def report_on(plan: LaunchPlan, entries: Sequence[Entry], interrupted: str | None) -> Validation:
    analysis, notes = Analysis(plan, entries), planning_notes(plan)
    baselines, runs = analysis.baselines, analysis.runs
    notes.extend(analysis.notes)
    _note_servers(entries, bool(plan.commands.launcher.cache_size), notes)
    lossless = runs_are_lossless(baselines, runs, notes) if runs and plan.compares_texts else None
    recommended = {one.batch: plan.recommended(as_timed(plan.setup, one)) for one in baselines}

    # If the planned lengths failed, the first that worked is judged: it too was chosen before any fit.
    worked = [entry.length for entry in entries if entry.length and entry.timings]
    judged = set(worked) & set(plan.first_lengths) or set(worked[:1])
    planned = [run for run in runs if run.draft_length in judged]
    explored = [run for run in runs if run.draft_length not in judged]
    verdict, reason = conclude(planned, recommended, lossless, plan.settings.tolerance, explored)
    if runs and plan.setup.expectation is None and lossless is not False:
        verdict, reason = Verdict.INCONCLUSIVE, NO_ACCEPTANCE
    elif verdict is Verdict.CONFIRMED and len(planned) < len(judged) * len(plan.batches):
        verdict, reason = Verdict.INCONCLUSIVE, "The plan held, but not every batch size was measured."
    elif verdict is Verdict.CONFIRMED:
        worst = math.ceil(100 * max(abs(run.error) for run in planned))
        reason = f"The first prediction held, to within {worst}%."

    tuned = _tuned(plan, entries, analysis, notes) if runs else {}
    first = as_timed(plan.setup, baselines[0])
    saved = _save_profile(plan, analysis, notes) if runs else None
    return Validation(
        verdict=verdict,
        reason=reason,
        lossless=lossless,
        recommended_draft_length=recommended[baselines[0].batch] if first.expectation else None,
        baseline_tokens_per_s=baselines[0].tokens_per_s,
        acceptance=analysis.acceptance
        and analysis.acceptance.model_copy(update={"kv_tokens": analysis.kv_tokens}),
        scenario=first.scenario.model_copy(update={"tp": first.deployment.tp}),
        baselines=baselines,
        runs=runs,
        launches=[entry.launch for entry in entries],
        interrupted=interrupted,
        **tuned,
        fitted_profile=saved,
        **_shared(plan, notes),
    )


def _shared(plan: LaunchPlan, notes: Notes) -> dict[str, Any]:
    """The fields that a dry run's report and a real one's have in common."""
    setup = plan.setup
    origin: AcceptanceOrigin = "given" if setup.scenario.acceptance_keys else "typical"
    return {
        "tolerance": plan.settings.tolerance,
        "method": setup.drafter.method,
        "acceptance_origin": "forced" if plan.settings.random_weights else origin,
        "conditions": {
            "Requests": plan.requests.description,
            "Predicted for": f"{plan.commands.engine} on {setup.profile.name}, tp {setup.deployment.tp}",
            "Version": f"specplan {__version__}",
        },
        "assumptions": notes.assumptions,
        "warnings": notes.warnings,
    }


def _tuned(plan: LaunchPlan, entries: Sequence[Entry], analysis: Analysis, notes: Notes) -> dict[str, Any]:
    """The fields that say what to serve with."""
    curves, setup = analysis.curves, plan.setup
    can_schedule = setup.drafter.method in get_engine(plan.commands.engine).limits.schedule_methods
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
            f"Length {promising} was not launched, and could be faster. To try it, raise --max-launches "
            "or give --draft-lengths.",
        )
    if (error := max(curve.fit_error for curve in curves.values())) > POOR_FIT:
        notes.warn(
            "poor-fit",
            f"The fitted profile misses a measured speedup by {error:.0%}, so trust it less than the "
            "measurements. The engine may have a cliff, or --gpu or --draft may not be what it ran.",
        )
    drift = max(analysis.drift(batch) for batch in curves)
    _note_drift(drift, analysis.drift_is_measured, notes)
    last = max(_FEWEST_ESTIMATES, *(run.draft_length + 2 for run in analysis.runs))
    return {
        "best_draft_length": next(iter(best.values())),
        "best_lengths": [
            Speedup(batch=batch, draft_length=length, speedup=measured[batch][length])
            for batch, length in best.items()
        ],
        "engine_settings": plan.commands.to_paste(ranges),
        "estimates": [
            Speedup(batch=batch, draft_length=length, speedup=curve.measured.get(length, speedup))
            for batch, curve in curves.items()
            for length, speedup in zip(curve.lengths, curve.fitted, strict=True)
            if 0 < length <= last
        ],
        "drift": drift,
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
        if entry.launch.failure:
            notes.warn("launch-failed", f"The server failed ({name}), so the answer rests on the others.")
        if not entry.length and any(timing.tally.drafted for timing in entry.timings):
            notes.warn("plain-speculates", "The plain server speculated too. Check --server-args.")
        for timing in entry.timings:
            room = entry.launch.kv_tokens
            if timing.shape and room and not sized_by_flag and room < timing.batch * timing.context:
                notes.warn(
                    "queued",
                    f"The KV cache of the server ({name}) holds {room:,} tokens, too few for {timing.batch} "
                    f"requests of {timing.context:,}, so its times include queueing.",
                )
            if timing.running and timing.running < timing.batch:
                notes.warn(
                    "queued",
                    f"The server ({name}) decoded only {timing.running} of {timing.batch} requests at once. "
                    "Check its KV capacity, or raise --max-new-tokens if prefill is slow.",
                )


def _save_profile(plan: LaunchPlan, analysis: Analysis, notes: Notes) -> str | None:
    """A copy is always kept beside the logs. Returns the user's place for it, or else that copy's."""
    saved = None
    for place in filter(None, (str(plan.folder / "fitted.yaml"), plan.settings.save_profile)):
        try:
            save_profile(analysis.fitted_profile, Path(place))
            saved = place
        except SpecplanError as error:
            notes.warn("profile-not-saved", f"The fitted profile was not saved. {error}")
    return saved
