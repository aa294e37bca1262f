"""`validate` on servers that are already up. A stored report may stand in for the plain one."""

from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.files import read_mapping
from specplan.core.notes import Notes
from specplan.core.progress import listener
from specplan.engines.http import endpoint, split_url
from specplan.engines.readers.tally import Tally
from specplan.hardware.catalogue import shipped_name
from specplan.hardware.detect import local_gpu
from specplan.hardware.nvml import first_visible_gpu
from specplan.setup.resolve import resolve
from specplan.setup.setup import DraftingSetup, Setup
from specplan.speculation.lengths import require_length, taken_lengths
from specplan.validation.report import REQUESTS, Validation
from specplan.validation.server.analysis import Analysis, acceptance_of, drafted_length
from specplan.validation.server.client import Server, connect
from specplan.validation.server.experiment import Experiment
from specplan.validation.server.lossless import reply_hash
from specplan.validation.server.report import report_on
from specplan.validation.server.requests import RequestSet
from specplan.validation.server.timing import Timing, WarmServer, Waves, take_turns
from specplan.validation.settings import ValidationSettings

_PLAIN, _SPECULATIVE, _CONTROLS, _ENGINE = "Baseline", "Speculative", "Controls", "Engine version"
"""Labels among a report's conditions."""
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0", "::1")


def validate_servers(settings: ValidationSettings) -> Validation:
    """A fault after the first timed wave goes in the report's `interrupted`, and the results are kept."""
    settings = _checked(settings)
    waves = Waves(RequestSet.of(settings), settings.max_new_tokens, settings.context)
    conditions = {_CONTROLS: "repeated prompts are numbered, and a known engine's default samplers are off"}
    stored: dict[int, Timing] = {}
    earlier = None
    if settings.baseline_from:
        earlier, stored = _stored_baseline(settings.baseline_from, waves, settings.batches)
        conditions[_PLAIN] = f"{earlier.conditions[_PLAIN]}, measured earlier"
    urls = {_PLAIN: settings.baseline_url, _SPECULATIVE: settings.speculative_url}
    servers = {side: connect(url, settings) for side, url in urls.items() if url}
    conditions |= {side: f"{server.model} at {server.name}" for side, server in servers.items()}
    if version := (servers.get(_PLAIN) or servers[_SPECULATIVE]).version():
        conditions[_ENGINE] = version
    if earlier:
        _require_same_server(earlier, servers[_SPECULATIVE], version, settings)
    setup = _setup(settings, servers)

    timed, interrupted = _measure(waves, servers, settings)
    plain, speculative = [], []
    for batch, sides in timed.items():
        plain.append(stored.get(batch) or sides[_PLAIN].timing())
        if drafting := sides.get(_SPECULATIVE):
            judge = None if interrupted else servers.get(_PLAIN)
            speculative.append(drafting.timing(None if settings.temperature else plain[-1], judge))
    setup = _as_measured(setup, plain, speculative if waves.requests.held_out else [])
    lengths = taken_lengths(setup.server) if isinstance(setup, DraftingSetup) else []
    experiment = Experiment(settings, setup, settings.batches, waves, lengths)
    analysis = Analysis(experiment, plain, speculative, in_turns=not stored)
    return report_on(analysis, _notes(analysis, servers), interrupted, conditions=conditions)


def _measure(
    waves: Waves, servers: dict[str, Server], settings: ValidationSettings
) -> tuple[dict[int, dict[str, WarmServer]], str | None]:
    """Each batch size's sides that were timed, and why the run stopped early if it did."""
    started: dict[int, dict[str, WarmServer]] = {}
    fault = None
    try:
        for batch in settings.batches:
            listener().stage(f"Warming up at batch {batch}")
            started[batch] = {side: waves.warm_up(server, batch) for side, server in servers.items()}
            drafting = started[batch].get(_SPECULATIVE)
            if drafting and not drafting.warm_up[-1].shows_drafts and settings.draft_length is None:
                raise SpecplanError(
                    f"{drafting.server.name} shows no sign of speculation in its replies or its /metrics. "
                    "Check that it was started with a drafter. If it was, give its length as --draft-length."
                )
            listener().stage(f"Timing batch {batch}")
            take_turns(list(started[batch].values()))
    except (SpecplanError, KeyboardInterrupt) as error:
        fault = error
    timed = {}
    for batch, sides in started.items():
        if ran := {side: warm for side, warm in sides.items() if warm.waves}:
            timed[batch], both = ran, min(len(warm.waves) for warm in ran.values())
            for warm in ran.values():
                del warm.waves[both:]  # so that the sides have the same prompts
    if fault and not timed:
        raise fault
    return timed, (str(fault) or "Stopped from the keyboard.") if fault else None


def _checked(settings: ValidationSettings) -> ValidationSettings:
    if settings.baseline_url and settings.baseline_from:
        raise SpecplanError("baseline_url and baseline_from each give the baseline: keep one.")
    if not (settings.baseline_url or (settings.baseline_from and settings.speculative_url)):
        raise SpecplanError(
            "A speedup needs both sides. Give --speculative-url with --baseline-url. With room for only one "
            "server, run --baseline-url U --output FILE, then --speculative-url U --baseline-from FILE."
        )
    urls = [endpoint(url, "") for url in (settings.baseline_url, settings.speculative_url) if url]
    if len(set(urls)) < len(urls):
        raise SpecplanError(
            "The two addresses are the same server. Measure each in turn, with --baseline-from."
        )
    if settings.random_weights:
        raise SpecplanError("--random-weights is for specplan's own runner, or for --launch: leave it out.")
    if not settings.draft_lengths:
        return settings
    if len(settings.draft_lengths) > 1:
        raise SpecplanError(
            "A server runs at the length that it was started with: give that one as --draft-length."
        )
    return settings.model_copy(update={"draft_length": settings.draft_lengths[0], "draft_lengths": None})


def _stored_baseline(location: str, waves: Waves, batches: list[int]) -> tuple[Validation, dict[int, Timing]]:
    """The report that `--baseline-from` names, and its timing at each batch size."""
    data = read_mapping(Path(location))
    report = Validation.parse(data, location) if "baselines" in data else None
    remedy = "`specplan validate --baseline-url URL --output FILE`"
    if report is None or not {REQUESTS, _PLAIN} <= report.conditions.keys():
        raise SpecplanError(f"{location} is not a report of a server. Make one with {remedy}.")
    if _CONTROLS not in report.conditions:
        raise SpecplanError(
            f"{location} was timed with the model's own repetition penalty and with identical prompts, so "
            f"this run cannot be compared with it. Measure it again with {remedy}."
        )
    if report.conditions[REQUESTS] != waves.description:
        raise SpecplanError(
            f"{location} timed other requests ({report.conditions[REQUESTS]}) than this run would "
            f"({waves.description}). Give both the same --prompts, --context, --max-new-tokens, --repeats "
            "and sampling."
        )
    timings = {
        one.batch: Timing(
            batch=one.batch,
            context=one.context,
            texts=one.texts,
            reply_hashes=one.reply_hashes or list(map(reply_hash, one.texts)),
            draft_length=0,
            samples_s=one.step_samples_s,
            prefill_s=one.prefill_s or 0,
            tally=Tally(),
            shows_drafts=False,
        )
        for one in report.baselines
        if min(one.step_samples_s, default=0) > 0
    }
    if missing := [batch for batch in batches if batch not in timings]:
        raise SpecplanError(
            f"{location} has no baseline at batch {missing[0]}, only at {', '.join(map(str, timings))}. "
            "Choose among those with --batch, or measure it again."
        )
    return report, timings


def _require_same_server(
    earlier: Validation, server: Server, version: str | None, settings: ValidationSettings
) -> None:
    """As far as the report and this run both say."""
    then = earlier.scenario
    pairs: dict[str, tuple[object, object]] = {
        "served model": (earlier.conditions[_PLAIN].rpartition(" at ")[0], server.model),
        "engine": (then.engine, server.engine),
        "engine version": (earlier.conditions.get(_ENGINE), version),
        "--model": (Path(then.model).name, Path(settings.model).name),
        "--gpu": (shipped_name(then.gpu or ""), shipped_name(settings.gpu or "")),
        "--weight-dtype": (then.weight_dtype, settings.weight_dtype),
        "--kv-dtype": (then.kv_dtype, settings.kv_dtype),
    }
    for name, (before, now) in pairs.items():
        if before and now and before != now:
            raise SpecplanError(
                f"{settings.baseline_from} was timed with {name} {before}, and this run has {now}. Time this "
                "deployment's plain server with `specplan validate --baseline-url URL --output FILE`."
            )


def _setup(settings: ValidationSettings, servers: dict[str, Server]) -> Setup:
    """Resolved before any timing, to find faults in the settings early. The context is not yet known."""
    engine = settings.engine or (servers.get(_SPECULATIVE) or servers[_PLAIN]).engine
    scenario = settings.scenario(settings.batches[0], engine=engine, context=1, p_min=settings.p_min or 0)
    setup = resolve(scenario, needs_method=_SPECULATIVE in servers)
    if scenario.draft_length and isinstance(setup, DraftingSetup):
        require_length(setup.server, scenario.draft_length)
    return setup


def _as_measured(setup: Setup, plain: list[Timing], held_out: list[Timing]) -> Setup:
    """Resolved again, so that the default `tp` holds the heaviest load that was run.

    If the user gave no acceptance, it is that of the `held_out` timings' warm-ups.
    """
    heaviest = max(plain, key=lambda one: one.batch * one.context)
    scenario = setup.settings().model_copy(update={"batch": heaviest.batch, "context": heaviest.context})
    warm_up = Tally() if scenario.acceptance_keys else sum((one.warm_up for one in held_out), Tally())
    source = "the speculative server, on other prompts than the timed ones"
    acceptance = acceptance_of(warm_up, setup, scenario.draft_length, source)
    return resolve(scenario, acceptance=acceptance, needs_method=setup.drafter is not None)


def _notes(analysis: Analysis, servers: dict[str, Server]) -> Notes:
    settings, setup, notes = analysis.experiment.settings, analysis.experiment.setup, Notes()
    if settings.engine is None and setup.engine:
        notes.assume("engine", f"Engine: {setup.engine}, as the server says (--engine).")
    if acceptance := setup.inputs.acceptance:
        notes.assume("acceptance", f"The prediction's acceptance is from {acceptance.source}.")
    if settings.baseline_from and analysis.runs:
        drift = max(analysis.drift(run.batch) for run in analysis.runs)
        notes.assume("drift", f"The intervals allow for a drift of {drift:.0%} since the baseline was timed.")
    is_here = all(split_url(server.url).hostname in _THIS_MACHINE for server in servers.values())
    if settings.gpu is None and not (is_here and (first_visible_gpu() or local_gpu())):
        notes.warn(
            "unlike-the-plan", f"The prediction is for {setup.profile.name}: name the server's with --gpu."
        )
    if len(names := dict.fromkeys(server.model for server in servers.values())) > 1:
        same_texts = all(timing.lossless for timing in analysis.speculative)
        notes.warn(
            "models" if same_texts else "no-baseline",
            f"The servers name different models: {' and '.join(names)}.",
        )
    for run in analysis.runs:
        seen = drafted_length(run.acceptance, setup)
        if seen and seen != run.draft_length and not setup.scenario.tree_tokens:
            notes.warn(
                "unlike-the-plan",
                f"At batch {run.batch} the server drafted {seen} tokens a round, but --draft-length says "
                f"{run.draft_length}.",
            )
    return notes
