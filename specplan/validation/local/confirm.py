"""Run a forecast's trials, and set each measurement beside its prediction."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specplan.core.errors import SpecplanError
from specplan.core.progress import listener
from specplan.runner.faults import DeviceError, watching_device
from specplan.runner.lossless import find_divergence
from specplan.validation.local.forecast import Forecast
from specplan.validation.local.models import LoadedPair
from specplan.validation.local.survey import from_rounds
from specplan.validation.local.timing import ArmTiming, speedup_samples, time_in_turns
from specplan.validation.report import Baseline, Divergence, Run, TileStep, Verdict
from specplan.validation.verdict import interval, judged_run

_FEWEST_ROUNDS = 2
"""What each way must have played for an interrupted batch size to be kept. The first round is not timed."""
_SMALLEST_STEP = 1.02
"""A rise in verify time of less than this, beyond one more token's even share, is not called a step."""


@dataclass(frozen=True, slots=True)
class BatchResult:
    baseline: Baseline
    runs: list[Run]
    tile_step: TileStep | None
    why_no_graphs: str | None
    complete: bool
    outputs_compared: bool


def confirm(
    pair: LoadedPair,
    prompts: Sequence[Sequence[int]],
    forecasts: Sequence[Forecast],
    repeats: int,
    tolerance: float,
    between_turns: Callable[[], None],
) -> tuple[list[BatchResult], str | None]:
    """A result for each batch size, and why the run stopped early if it did.

    An interruption or a fault is raised only if nothing had been measured by then.
    """

    def reached(share: float) -> None:
        listener().reached(share)
        between_turns()

    results: list[BatchResult] = []
    for expected in forecasts:
        ways = [expected.plain, *(trial.options for trial in expected.trials)]
        timings = [ArmTiming(len(prompts)) for _ in ways]
        names = ("dynamic" if way.policy else str(way.draft_length or "plain") for way in ways)
        complete = False
        try:
            listener().stage(f"Timing batch {expected.plain.batch}: {', '.join(names)}")
            with watching_device(f"at batch {expected.plain.batch}", "Lower --batch or --context."):
                time_in_turns(pair, prompts, ways, repeats, timings, reached)
                complete = True
                results.append(_compare(pair, prompts, expected, timings, tolerance, complete, outputs=True))
            continue
        except (KeyboardInterrupt, SpecplanError) as stop:
            device_failed, why = isinstance(stop, DeviceError), str(stop) or "Stopped from the keyboard."
            usable = all(len(timing.rounds) >= _FEWEST_ROUNDS for timing in timings)
            usable &= device_failed or isinstance(stop, KeyboardInterrupt)
            if not results and not usable:
                raise
        if usable:  # outside the handler, whose traceback keeps the cache in memory
            results.append(
                _compare(pair, prompts, expected, timings, tolerance, complete, outputs=not device_failed)
            )
        return results, why
    return results, None


def _compare(
    pair: LoadedPair,
    prompts: Sequence[Sequence[int]],
    expected: Forecast,
    timings: Sequence[ArmTiming],
    tolerance: float,
    complete: bool,
    *,
    outputs: bool,
) -> BatchResult:
    """Comparing `outputs` runs the target, which a device that has failed cannot do."""
    plain, *drafting = timings
    forced = expected.plain.forced is not None
    baseline = Baseline(
        batch=expected.plain.batch,
        context=round(plain.context),
        tokens_per_s=plain.tokens_per_s,
        step_s=plain.round_s,
        predicted_step_s=expected.step_s,
        step_samples_s=[plain.round_s * slowness for slowness in plain.slowness().values()],
        prefill_s=plain.prefill_s,
        outputs=plain.outputs,
    )
    sampled, comparable = (
        not pair.sampling.greedy and not forced,
        pair.sampling.greedy and not forced and outputs,
    )
    runs = [
        judged_run(
            trial.prediction,
            baseline,
            tokens_per_s=timing.tokens_per_s,
            accept_length=timing.accept_length(),
            speedup_samples=speedup_samples(plain, timing, random_acceptance=sampled),
            tolerance=tolerance,
            dynamic=trial.options.policy is not None,
            prefill_s=timing.prefill_s,
            acceptance=from_rounds(
                timing.drafts(), "forced acceptance" if forced else "a run of specplan validate"
            ),
            divergences=_divergences(pair, prompts, plain, timing, complete) if comparable else [],
            outputs=timing.outputs,
        )
        for trial, timing in zip(expected.trials, drafting, strict=True)
    ]
    # The acceptance of a few tokens says little about the prediction, and so does a run without graphs.
    if not complete or plain.why_no_graphs:
        runs = [run.model_copy(update={"verdict": Verdict.INCONCLUSIVE}) for run in runs]
    return BatchResult(
        baseline, runs, tile_step(expected, timings), plain.why_no_graphs, complete, comparable
    )


def _divergences(
    pair: LoadedPair, prompts: Sequence[Sequence[int]], plain: ArmTiming, timing: ArmTiming, complete: bool
) -> list[Divergence]:
    found = []
    for index, (ours, theirs) in enumerate(zip(plain.outputs, timing.outputs, strict=True)):
        end = None if complete else min(len(ours), len(theirs))
        if one := find_divergence(pair.target, prompts[index], ours[:end], theirs[:end]):
            found.append(
                Divergence(prompt=index, position=one.position, logit_gap=one.gap, near_tie=one.near_tie)
            )
    return found


def tile_step(expected: Forecast, timings: Sequence[ArmTiming]) -> TileStep | None:
    """How much longer verifying took just past the tile. None unless both lengths ran.

    `timings` are plain decoding's and then each trial's.
    """
    tile, length = expected.tile, expected.tile_length
    fixed = {
        trial.prediction.draft_length: (trial.verify_s, _verify_times(timing, trial.options.draft_length))
        for trial, timing in zip(expected.trials, timings[1:], strict=True)
        if trial.options.policy is None
    }
    if not length or not tile.group_size or not {length, length + 1} <= fixed.keys():
        return None
    (predicted_s, within), (predicted_next_s, beyond) = fixed[length], fixed[length + 1]
    if not within or not beyond:  # n-gram lookup may never have found a draft
        return None
    verify_s, next_verify_s = statistics.median(within.values()), statistics.median(beyond.values())
    step = next_verify_s / verify_s
    bounds = interval(step, [beyond[block] / within[block] for block in within.keys() & beyond.keys()])
    # With no tile, each drafted token would add the same time, as the tokens up to here did on average.
    plain_s = statistics.median(_verify_times(timings[0], 0).values())
    even_step = 1 + max(1 - plain_s / verify_s, 0) / length
    least = even_step * _SMALLEST_STEP
    return TileStep(
        batch=expected.plain.batch,
        tile_rows=tile.rows,
        group_size=tile.group_size,
        draft_length=length,
        verify_s=verify_s,
        next_verify_s=next_verify_s,
        predicted_verify_s=predicted_s,
        predicted_next_verify_s=predicted_next_s,
        measured_step=step,
        measured_range=bounds,
        predicted_step=predicted_next_s / predicted_s,
        even_step=even_step,
        seen=None if bounds is None or bounds[0] <= least <= bounds[1] else step > least,
    )


def _verify_times(timing: ArmTiming, draft_length: int) -> dict[int, float]:
    """The median verify time in each block, over the rounds that drafted the full length."""
    by_block: defaultdict[int, list[float]] = defaultdict(list)
    for one, block in timing.steady_rounds():
        if max(one.depths) >= draft_length:
            by_block[block].append(one.verify_s)
    return {block: statistics.median(times) for block, times in by_block.items()}
