"""From predictions and timings to a verdict. Pure, and the same for our runner and for a server."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specplan.core.units import times
from specplan.validation.report import Baseline, Run, Verdict


@dataclass(frozen=True, slots=True)
class Prediction:
    """What the planner said of one batch size and draft length, before anything was timed."""

    draft_length: int
    speedup: float
    accept_length: float | None = None
    round_s: float | None = None
    speedup_range: tuple[float, float] | None = None


def interval(value: float, samples: Sequence[float], drift: float = 0.0) -> tuple[float, float] | None:
    """A 95% interval about `value`, from repeated samples of it. Ratios are compared by their logarithms.

    `drift` is a share by which all the samples may be off together, which their spread cannot show.
    """
    freedom = len(samples) - 1
    if freedom < 1:
        return None
    from scipy.special import stdtrit

    t = float(stdtrit(freedom, 0.975))  # Student's t, for a two-sided interval
    noise = t * statistics.stdev(map(math.log, samples)) / math.sqrt(len(samples))
    factor = math.exp(math.hypot(noise, math.log1p(drift)))
    return value / factor, value * factor


def judge(predicted: float, measured: float, bounds: tuple[float, float] | None, tolerance: float) -> Verdict:
    """Refuted when no value in the interval is within tolerance.

    Confirmed when the measurement is within it, and the noise is narrow enough to have shown a miss.
    """
    if bounds is None:
        return Verdict.INCONCLUSIVE
    low, high = bounds
    if predicted > high * (1 + tolerance) or predicted < low * (1 - tolerance):
        return Verdict.REFUTED
    if abs(predicted / measured - 1) <= tolerance and high / measured - 1 <= tolerance:
        return Verdict.CONFIRMED
    return Verdict.INCONCLUSIVE


def judged_run(
    predicted: Prediction,
    baseline: Baseline,
    *,
    tokens_per_s: float,
    accept_length: float | None,
    speedup_samples: Sequence[float],
    tolerance: float,
    drift: float = 0.0,
    **evidence: Any,
) -> Run:
    """One run beside its prediction. `evidence` is any further field of `Run`, such as `outputs`."""
    measured = tokens_per_s / baseline.tokens_per_s
    bounds = interval(measured, speedup_samples, drift)
    acceptance_factor = (
        accept_length / predicted.accept_length if accept_length and predicted.accept_length else None
    )
    verdict = judge(predicted.speedup, measured, bounds, tolerance)
    if verdict is Verdict.REFUTED and _inside(measured, predicted.speedup_range):
        verdict = Verdict.INCONCLUSIVE
    return Run(
        batch=baseline.batch,
        draft_length=predicted.draft_length,
        verdict=verdict,
        predicted_speedup=predicted.speedup,
        predicted_range=predicted.speedup_range,
        measured_speedup=measured,
        measured_range=bounds,
        predicted_accept_length=predicted.accept_length,
        accept_length=accept_length,
        predicted_round_s=predicted.round_s,
        round_s=accept_length * baseline.step_s / measured if accept_length else None,
        acceptance_factor=acceptance_factor,
        cost_factor=measured / predicted.speedup / acceptance_factor if acceptance_factor else None,
        tokens_per_s=tokens_per_s,
        speedup_samples=list(speedup_samples),
        **evidence,
    )


def conclude(
    runs: Sequence[Run],
    recommended: Mapping[int, int],
    lossless: bool | None,
    tolerance: float,
    explored: Sequence[Run] = (),
    guess: str | None = None,
) -> tuple[Verdict, str]:
    """The verdict on all runs, with its reason. `recommended` gives each batch size's draft length.

    `explored` runs were chosen after seeing the others. They count only if one beats the recommended length.
    `guess` says where the acceptance came from, if it was neither given nor measured on such prompts.
    """
    if lossless is False:
        return Verdict.REFUTED, "Speculation changed the output by more than rounding explains."
    if not runs:
        return Verdict.INCONCLUSIVE, "Only plain decoding was measured."
    guessed = [run for run in runs if guess and _missed_only_in_acceptance(run, tolerance)]
    excuse = f" The cost held, and only the acceptance missed. {guess}" if guessed else ""
    if refuted := [run for run in runs if run.verdict is Verdict.REFUTED and run not in guessed]:
        return Verdict.REFUTED, _miss(max(refuted, key=lambda run: abs(run.error)))
    for batch, draft_length in recommended.items():
        rivals = [run for run in (*runs, *explored) if run.batch == batch]
        if reason := _better_choice(rivals, draft_length, tolerance):
            return Verdict.REFUTED, reason + excuse
    if guessed:
        return Verdict.INCONCLUSIVE, f"{_figures(max(guessed, key=lambda run: abs(run.error)))}.{excuse}"
    if not any(run.draft_length for run in runs):
        return Verdict.INCONCLUSIVE, "Nothing was drafted, so no speculation was measured."
    if unclear := [run for run in runs if run.verdict is Verdict.INCONCLUSIVE]:
        return Verdict.INCONCLUSIVE, _doubt(max(unclear, key=lambda run: abs(run.error)), tolerance)
    worst = max(abs(run.error) for run in runs)
    return Verdict.CONFIRMED, f"Every prediction held, the worst within {math.ceil(worst * 100)}%."


def _where(run: Run) -> str:
    depth = "dynamic depth" if run.dynamic else f"draft length {run.draft_length}"
    return depth if run.batch == 1 else f"{depth} and batch {run.batch}"


def _inside(value: float, bounds: tuple[float, float] | None) -> bool:
    return bounds is not None and bounds[0] <= value <= bounds[1]


def _missed_only_in_acceptance(run: Run, tolerance: float) -> bool:
    return run.cost_factor is not None and abs(1 / run.cost_factor - 1) <= tolerance < abs(run.error)


def _figures(run: Run) -> str:
    predicted, measured = times(run.predicted_speedup), times(run.measured_speedup)
    return f"At {_where(run)} we predicted {predicted} and measured {measured}"


def _miss(run: Run) -> str:
    text = _figures(run)
    if run.acceptance_factor is None or run.cost_factor is None:
        return f"{text}."
    by_acceptance = abs(math.log(run.acceptance_factor)) > abs(math.log(run.cost_factor))
    return f"{text}; the difference is mostly in {'acceptance' if by_acceptance else 'cost'}."


def _doubt(run: Run, tolerance: float) -> str:
    if (
        run.predicted_range
        and _inside(run.measured_speedup, run.predicted_range)
        and abs(run.error) > tolerance
    ):
        low, high = run.predicted_range
        return (
            f"{_miss(run)} That is inside the plan's range, {low:.2f} to {high:.2f}, but not within "
            f"{tolerance:.0%}."
        )
    if run.measured_range is None:
        return f"One sample at {_where(run)} cannot show the noise. Raise --repeats."
    low, high = run.measured_range
    return (
        f"{_miss(run)} The interval, {low:.2f} to {high:.2f}, is too wide to tell whether that is within "
        f"{tolerance:.0%}. Raise --repeats, or stop other work on the machine."
    )


def _better_choice(runs: Sequence[Run], recommended: int, tolerance: float) -> str | None:
    """A sentence, if another length or plain decoding clearly beat the recommended one."""
    bounds = {run.draft_length: run.measured_range for run in runs if run.measured_range and not run.dynamic}
    bounds[0] = (1.0, 1.0)
    if recommended not in bounds:
        return None
    best = max(bounds, key=lambda length: bounds[length][0])
    if bounds[best][0] <= bounds[recommended][1] * (1 + tolerance):
        return None
    winner = f"Draft length {best}" if best else "Plain decoding"
    return f"{winner} beat the recommended length, {recommended}, by more than {tolerance:.0%}."
