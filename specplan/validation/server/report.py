"""The report of a validation on servers: their timings beside the prediction, and the verdict."""

import math
from collections.abc import Collection, Mapping

from specplan.core.notes import Notes
from specplan.core.version import __version__
from specplan.validation.deployment_fit import as_timed
from specplan.validation.report import REQUESTS, Validation, Verdict
from specplan.validation.server.analysis import Analysis
from specplan.validation.verdict import conclude

_TYPICAL = "It was a typical figure, not this drafter's."
_NO_ACCEPTANCE = (
    "No acceptance is known for this method, so the prediction counts only its cost. Give --alpha, "
    "--accept-length or --acceptance-from."
)


def report_on(
    analysis: Analysis,
    own_notes: Notes,
    interrupted: str | None = None,
    *,
    explored: Collection[int] = (),
    conditions: Mapping[str, str] | None = None,
) -> Validation:
    """`explored` lengths were chosen after seeing the others, so their predictions are not judged."""
    experiment, baselines, runs = analysis.experiment, analysis.baselines, analysis.runs
    setup, tolerance = experiment.setup, experiment.settings.tolerance
    notes = Notes([*experiment.notes(), *analysis.notes, *own_notes])
    lossless = _lossless(analysis, notes) if runs and experiment.compares_texts else None
    timed = [as_timed(setup, baseline) for baseline in baselines]
    first = timed[0] if timed else setup.with_load(batch=experiment.batches[0])
    recommended = {one.batch: experiment.recommended(one) for one in timed or [first]}

    planned = [run for run in runs if run.draft_length not in explored]
    others = [run for run in runs if run.draft_length in explored]
    per_batch = [sum(run.batch == batch for run in planned) for batch in experiment.batches]
    guess = _TYPICAL if experiment.acceptance_origin == "typical" else None
    verdict, reason = conclude(planned, recommended, lossless, tolerance, others, guess)
    if runs and setup.expectation is None and lossless is not False:
        verdict, reason = Verdict.INCONCLUSIVE, _NO_ACCEPTANCE
    elif runs and (fault := _text_of("no-baseline", notes)):
        verdict, reason = Verdict.INCONCLUSIVE, fault
    elif (
        verdict is Verdict.REFUTED
        and lossless is not False
        and (unlike := _text_of("unlike-the-plan", notes))
    ):
        verdict, reason = Verdict.INCONCLUSIVE, f"{reason} {unlike}"
    elif verdict is Verdict.CONFIRMED and (interrupted or len(set(per_batch)) > 1):
        verdict, reason = Verdict.INCONCLUSIVE, "The plan held, but not everything was measured."
    elif verdict is Verdict.CONFIRMED and others:
        worst = math.ceil(100 * max(abs(run.error) for run in planned))
        reason = f"The first prediction held, to within {worst}%."
    engine = setup.engine or "a well-tuned engine"
    return Validation(
        verdict=verdict,
        reason=reason,
        lossless=lossless,
        recommended_draft_length=recommended[first.batch] if setup.expectation else None,
        baseline_tokens_per_s=baselines[0].tokens_per_s if baselines else 0,
        tolerance=tolerance,
        method=setup.drafter.method if setup.drafter else None,
        acceptance_origin=experiment.acceptance_origin,
        acceptance=analysis.acceptance,
        scenario=first.settings().model_copy(update={"tp": setup.layout.tp}),
        conditions={
            **(conditions or {}),
            REQUESTS: experiment.requests.description,
            "Predicted for": f"{engine} on {setup.profile.name}, tp {setup.layout.tp}",
            "Version": f"specplan {__version__}",
        },
        baselines=baselines,
        runs=runs,
        interrupted=interrupted,
        assumptions=notes.assumptions,
        warnings=notes.warnings,
    )


def _text_of(key: str, notes: Notes) -> str | None:
    return next((note.text for note in notes if note.key == key), None)


def _lossless(analysis: Analysis, notes: Notes) -> bool | None:
    answers = {timing.lossless for timing in analysis.speculative}
    if False in answers:
        return False
    if None in answers:
        notes.warn(
            "texts-differ",
            "Some greedy texts differ. Without the baseline's logits at those points we cannot tell whether "
            "rounding explains it. Engines do round differently from one batch size to another.",
        )
        return None
    return True
