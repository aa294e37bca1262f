"""The report of a validation on our own runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from specplan.core.notes import Notes
from specplan.core.units import times
from specplan.hardware.busy import was_busy
from specplan.profiler.identity import identify
from specplan.validation.acceptance_report import SURVEY_DEPTH
from specplan.validation.local.confirm import BatchResult
from specplan.validation.local.corpus import LEAST_TO_SPLIT, Corpus
from specplan.validation.local.drift import change_of_speed, describe_bandwidth
from specplan.validation.local.forecast import Forecast
from specplan.validation.local.models import LoadedPair, describe_sampling
from specplan.validation.report import AcceptanceOrigin, Bandwidth, EnginePrediction, Run, Validation, Verdict
from specplan.validation.settings import ValidationSettings
from specplan.validation.verdict import conclude

_STALE_RATIO = 1.5
"""A plain step that is this far from its prediction suggests that the profile no longer holds."""
_WIDE_RATIO = 1.25
"""An engine's predicted speedup that is this far from the runner's gets a warning."""
_BORROWED = (
    f"It came from the built-in prompts, which are unlike yours. Give {LEAST_TO_SPLIT} or more, or pass this "
    "report as --acceptance-from."
)
_EAGER = (
    "Launches then set the time, which the prediction leaves out. To judge the plan, run it on your engine "
    "with --launch."
)


@dataclass(frozen=True, slots=True)
class Evidence:
    forecasts: Sequence[Forecast]
    results: Sequence[BatchResult]
    """One for each forecast."""
    interrupted: str | None
    busy_warnings: Sequence[str]
    bandwidth: Bandwidth


def write_up(
    settings: ValidationSettings,
    pair: LoadedPair,
    corpus: Corpus,
    origin: AcceptanceOrigin,
    evidence: Evidence,
) -> Validation:
    first, results = evidence.forecasts[0], evidence.results
    runs = [run for result in results for run in result.runs]
    lossless: bool | None = all(one.near_tie for run in runs for one in run.divergences)
    if lossless and not all(result.outputs_compared for result in results):
        lossless = None
    verdict, reason = _verdict(settings, corpus, evidence, lossless)
    if why := change_of_speed(evidence.bandwidth):
        runs = [run.model_copy(update={"verdict": Verdict.INCONCLUSIVE}) for run in runs]
        if lossless is not False:
            verdict, reason = Verdict.INCONCLUSIVE, why
    elif verdict is Verdict.INCONCLUSIVE and _other_work(evidence):
        unproved = {"verdict": Verdict.INCONCLUSIVE}
        runs = [run.model_copy(update=unproved) if run.verdict is Verdict.REFUTED else run for run in runs]
    longest = max((run for run in runs if not run.dynamic), key=lambda run: run.draft_length)
    notes = _notes(settings, pair, corpus, evidence)
    on_gpu = pair.target.device.type == "cuda"
    return Validation(
        verdict=verdict,
        reason=reason,
        lossless=lossless,
        recommended_draft_length=first.recommended,
        baseline_tokens_per_s=results[0].baseline.tokens_per_s,
        tolerance=settings.tolerance,
        method=pair.method,
        acceptance_origin=origin,
        acceptance=longest.acceptance,
        scenario=first.setup.settings(),
        conditions=_conditions(settings, pair, corpus, evidence),
        baselines=[result.baseline for result in results],
        runs=runs,
        tile_steps=[result.tile_step for result in results if result.tile_step],
        engine_predictions=[one for expected in evidence.forecasts for one in expected.engines],
        attention_kernel=pair.target.kernel.attention_name,
        experts_kernel=_experts_kernel(pair, first),
        graphs=not any(result.why_no_graphs for result in results) if on_gpu else None,
        bandwidth=evidence.bandwidth,
        interrupted=evidence.interrupted,
        assumptions=notes.assumptions,
        warnings=notes.warnings,
    )


def _verdict(
    settings: ValidationSettings, corpus: Corpus, evidence: Evidence, lossless: bool | None
) -> tuple[Verdict, str]:
    runs, excused, noise = list[Run](), set[int](), _other_work(evidence)
    for expected, result in zip(evidence.forecasts, evidence.results, strict=True):
        for run in result.runs if result.complete and not result.why_no_graphs else ():
            if _missed_only_by_extrapolation(run, expected, settings, noisy=bool(noise)):
                excused.add(run.draft_length)
            else:
                runs.append(run)
    recommended = {expected.plain.batch: expected.recommended for expected in evidence.forecasts}
    guess = _BORROWED if corpus.borrowed else None
    verdict, reason = conclude(runs, recommended, lossless, settings.tolerance, guess=guess)
    if lossless is False:
        return verdict, reason
    if excused:
        reason += (
            f" That leaves out length {' and '.join(map(str, sorted(excused)))}, run only to show the tile: "
            f"{'' if noise else 'the cost held there, and '}acceptance that deep is extrapolated."
        )
    if verdict is not Verdict.REFUTED:
        if evidence.interrupted:
            return Verdict.INCONCLUSIVE, "The run stopped early. This is what it had measured by then."
        if eager := next(filter(None, (result.why_no_graphs for result in evidence.results)), None):
            return Verdict.INCONCLUSIVE, f"{eager} {_EAGER}"
        return verdict, reason
    if not noise:
        return verdict, reason
    for run in runs:
        if run.verdict is Verdict.REFUTED and abs(1 / (run.acceptance_factor or 1) - 1) > settings.tolerance:
            return verdict, (
                f"At draft length {run.draft_length} we predicted {run.predicted_accept_length:.2f} tokens a "
                f"round and measured {run.accept_length:.2f}. Other work on the machine cannot explain that."
            )
    return Verdict.INCONCLUSIVE, f"{reason} But {noise}"


def _other_work(evidence: Evidence) -> str | None:
    """The probe of bandwidth keeps its best read, so it can miss other work that spoiled a profile."""
    if evidence.busy_warnings:
        return "the machine was busy, so the timings prove nothing."
    if was_busy(evidence.forecasts[0].setup.profile):
        return "the machine was busy when it was profiled. Run `specplan profile-gpu`, and validate again."
    return None


def _missed_only_by_extrapolation(
    run: Run, expected: Forecast, settings: ValidationSettings, *, noisy: bool
) -> bool:
    """Whether a long draft, added only to show the tile, missed while its cost held, or cannot be judged."""
    added = not settings.lengths and run.draft_length > max(SURVEY_DEPTH, expected.recommended + 1)
    cost_held = noisy or abs(1 / (run.cost_factor or 1) - 1) <= settings.tolerance
    return added and not run.dynamic and cost_held and abs(run.error) > settings.tolerance


def _notes(settings: ValidationSettings, pair: LoadedPair, corpus: Corpus, evidence: Evidence) -> Notes:
    setup, notes = evidence.forecasts[0].setup, corpus.notes.copy()
    notes.warn("busy", *evidence.busy_warnings)
    notes.warn("kernel-fallback", *pair.target.kernel.fallbacks)
    for result in evidence.results:
        if result.why_no_graphs:
            notes.warn(
                "no-graphs",
                f"At batch {result.baseline.batch}, every length ran eagerly. {result.why_no_graphs}",
            )
    for expected in evidence.forecasts:
        notes.warn("engine-differs", *filter(None, map(engine_warning, expected.engines)))
        if expected.why_no_tile_step:
            notes.assume("tile-step", f"The tile's step was not measured: {expected.why_no_tile_step}.")
    notes.extend(setup.notes.without("memory-fraction"))

    if measured := setup.profile.measurements:
        notes.warn("profile", *(f"When the profile was made: {text}" for text in measured.warnings))
    elif not pair.sampling.greedy:
        notes.warn(
            "profile", "The prediction leaves out the cost of sampling, which needs a measured profile."
        )
    if settings.context and (settings.prompts or not settings.random_weights):
        notes.warn(
            "unused-setting",
            "--context was ignored: the prompts set the context. Give --prompts of that length.",
        )
    for key in ("kv_dtype", "workload"):
        if getattr(settings, key):
            notes.warn(
                "unused-setting", f"--{key.replace('_', '-')} was ignored: the runner has no such option."
            )
    batch = max(settings.batches)
    if len(corpus.timed) < batch and setup.target.main_experts:
        notes.warn(
            "repeated-prompts",
            f"A batch of {batch} repeats its prompts. Equal rows share their experts, so it runs faster than "
            f"real traffic would. Time at least {batch} different prompts.",
        )
    ratios = [
        result.baseline.step_s / expected.step_s
        for expected, result in zip(evidence.forecasts, evidence.results, strict=True)
    ]
    if any(not 1 / _STALE_RATIO < ratio < _STALE_RATIO for ratio in ratios):
        notes.warn(
            "stale-profile",
            "A plain step was far from its predicted time. If other work was running, now or during "
            "profiling, stop it and run `specplan profile-gpu` again.",
        )
    return notes


def engine_warning(one: EnginePrediction) -> str | None:
    """A sentence, if the engine's predicted speedup is far from the runner's."""
    if 1 / _WIDE_RATIO < one.speedup / one.runner_speedup < _WIDE_RATIO:
        return None
    return (
        f"This run does not carry over to {one.engine}. At batch {one.batch} and draft length "
        f"{one.draft_length} we predict {times(one.speedup)} for it, with {one.kernel}, against "
        f"{times(one.runner_speedup)} for the runner. Plan with `specplan recommend --engine {one.engine}`."
    )


def _experts_kernel(pair: LoadedPair, expected: Forecast) -> str | None:
    if not expected.setup.target.main_experts:
        return None
    return pair.target.kernel.experts_name if pair.target.has_kernel_experts else "transformers' own code"


def _conditions(
    settings: ValidationSettings, pair: LoadedPair, corpus: Corpus, evidence: Evidence
) -> dict[str, str]:
    setup, kernel, identity = evidence.forecasts[0].setup, pair.target.kernel, identify(pair.target.device)
    on_gpu = pair.target.device.type == "cuda"
    source = setup.require_expectation().source
    if corpus.held_out:
        source = f"{source} {'of the built-in set' if corpus.borrowed else 'that were not timed'}"
    tree = f", in a tree of {settings.tree_tokens} tokens" if settings.tree_tokens else ""
    named = f" ({settings.draft})" if settings.draft else ""
    graphs = "not used" if any(result.why_no_graphs for result in evidence.results) else "used in every run"
    return {
        "Target": f"{settings.model}, random weights" if settings.random_weights else settings.model,
        "Drafter": f"{setup.drafter.description}{named}{tree}",
        "Device": f"{identity.name}, {identity.workers} {'SMs' if on_gpu else 'threads'}; "
        f"{kernel.weight_dtype} weights on the {kernel.name} kernel",
        "Attention": kernel.attention_name,
        **({"Experts": experts} if (experts := _experts_kernel(pair, evidence.forecasts[0])) else {}),
        "Graphs": f"CUDA graphs were {graphs}" if on_gpu else "not used on a CPU",
        "Bandwidth": describe_bandwidth(evidence.bandwidth),
        "Prompts": f"{corpus.description}; up to {settings.max_new_tokens:,} new tokens, "
        f"{describe_sampling(pair.sampling)}",
        "Acceptance": f"{'forced to' if settings.random_weights else 'predicted from'} {source}",
        "Software": f"torch {version('torch')}, transformers {version('transformers')}",
    }
