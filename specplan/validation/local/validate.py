"""Validate with our own runner, on this machine: predict first, then time."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.progress import listener
from specplan.engines.limits import length_refusal
from specplan.engines.readers.acceptance import read_acceptance
from specplan.engines.table import get_engine
from specplan.hardware.local import CPU, find_gpu
from specplan.hardware.profile import Profile
from specplan.profiler.bandwidth import BandwidthProbe
from specplan.profiler.identity import identify, watch_for_other_work
from specplan.profiler.profile_gpu import choose_device, current_profile, measure_and_save
from specplan.profiler.sampling import sampling_costs
from specplan.runner.faults import watching_device
from specplan.runner.memory import free_bytes
from specplan.runner.models.fused import FusedModel
from specplan.runner.models.model import Model
from specplan.runner.records import Options
from specplan.setup.acceptance import expect
from specplan.setup.resolve import resolve
from specplan.setup.setup import DraftingSetup
from specplan.validation.local.confirm import confirm
from specplan.validation.local.corpus import Corpus, gather
from specplan.validation.local.default_models import with_default_models
from specplan.validation.local.forecast import Forecast, forecast
from specplan.validation.local.memory import RunSize, require_room
from specplan.validation.local.models import LoadedPair, ModelConfigs, load_models, read_configs
from specplan.validation.local.survey import keeping, survey
from specplan.validation.local.write_up import Evidence, write_up
from specplan.validation.report import AcceptanceOrigin, Bandwidth, Validation
from specplan.validation.settings import CPU_NEW_TOKENS, ENGINE_ONLY_KEYS, ValidationSettings

_FORCED_ALPHA = 0.7
"""Forced on random weights, for a method with no published acceptance."""


@dataclass(frozen=True, slots=True)
class LocalRun:
    """What is settled before any model is loaded."""

    settings: ValidationSettings
    device: Any
    profile: Profile | None
    """None if the device has not been measured yet."""
    configs: ModelConfigs
    origin: AcceptanceOrigin
    acceptance: MeasuredAcceptance | None
    """What `acceptance_from` holds."""
    has_acceptance: bool
    """Whether an acceptance was given, or is published for the method."""

    def require_room(self, size: RunSize, *, loaded: bool = False) -> None:
        on_cpu = self.device.type == "cpu"
        require_room(self.configs, size, free_bytes(self.device), on_cpu=on_cpu, loaded=loaded)


@watching_device("as it started")
def prepare(settings: ValidationSettings, *, default_models: bool = False) -> LocalRun:
    """Find the device and read the configs. Whatever is wrong with the settings is refused here."""
    _refuse_what_cannot_run(settings)
    device, profile = _device_and_profile(settings)
    on_cpu = device.type == "cpu"
    if default_models:
        if not on_cpu and not settings.audio:  # the choice rests on the profile
            profile = profile or measure_and_save(device, replace=False)
        settings = with_default_models(settings, None if on_cpu else profile, free_bytes(device))
    real_text = not settings.random_weights and not settings.audio
    if on_cpu and real_text and "max_new_tokens" not in settings.model_fields_set:
        settings = settings.model_copy(update={"max_new_tokens": CPU_NEW_TOKENS})

    acceptance = None
    if settings.acceptance_from:
        drafted = settings.accept_length_at or settings.draft_length
        acceptance = read_acceptance(settings.acceptance_from, drafted)
    configs = read_configs(settings.scenario(1))
    if configs.target.model_type == "whisper" and not settings.audio:
        raise SpecplanError(f"{settings.model} transcribes speech. Give it recordings with --audio FILE.")
    _check_lengths(settings, configs)
    known = expect(configs.scenario, configs.drafter.method, acceptance, Notes()) is not None
    origin: AcceptanceOrigin = "given" if settings.acceptance_keys else "measured"
    origin = "forced" if settings.random_weights else origin
    return LocalRun(settings, device, profile, configs, origin, acceptance, known)


@watching_device("before the timing")
def validate_text(run: LocalRun, planned: int | None = None) -> Validation:
    """`planned` is a saved plan's draft length, for the first batch size."""
    settings = run.settings

    def check_memory(prompt_tokens: int) -> None:
        run.require_room(RunSize.of(settings, prompt_tokens))

    measures = run.origin == "measured"
    corpus = gather(settings, run.configs.target, check_memory, measures_acceptance=measures)
    pair = load_models(run.configs, settings, run.device, run.profile, random_weights=settings.random_weights)
    return predict_and_confirm(run, pair, corpus, planned)[0]


def predict_and_confirm(
    run: LocalRun, pair: LoadedPair, corpus: Corpus, planned: int | None
) -> tuple[Validation, DraftingSetup]:
    """The report, and the setup that made its predictions for the first batch size."""
    profile = _with_runner_tile(run.profile or measure_and_save(run.device, replace=False), pair.target)
    if run.origin != "measured":
        return _forecast_and_time(run, pair, corpus, planned, profile, run.acceptance)
    acceptance = survey(pair, corpus.held_out, corpus.held_out_name).acceptance(range(len(corpus.held_out)))
    with keeping(acceptance):
        return _forecast_and_time(run, pair, corpus, planned, profile, acceptance)


@watching_device("before the timing", "Lower --batch, or stop other work on it.")
def _forecast_and_time(
    run: LocalRun,
    pair: LoadedPair,
    corpus: Corpus,
    planned: int | None,
    profile: Profile,
    acceptance: MeasuredAcceptance | None,
) -> tuple[Validation, DraftingSetup]:
    settings = run.settings
    probe = BandwidthProbe(run.device)  # first, so that the checks of memory count its buffer
    forecasts: list[Forecast] = []
    for batch in settings.batches:
        setup = _resolve(run, _with_runner_costs(profile, pair, settings, batch), corpus, acceptance, batch)
        plain = Options(settings.max_new_tokens, batch=batch, sampling=pair.sampling)
        expected = forecast(setup, plain, settings, len(corpus.timed), None if forecasts else planned)
        lengths = [trial.options.draft_length for trial in expected.trials]
        size = RunSize.of(settings, max(map(len, corpus.timed)))
        run.require_room(replace(size, batch=batch, lengths=lengths), loaded=True)
        forecasts.append(expected)

    watch = watch_for_other_work(run.device)
    results, interrupted = confirm(
        pair, corpus.timed, forecasts, settings.repeats, settings.tolerance, probe.sample_if_due
    )
    bandwidth = Bandwidth(
        samples_bytes_per_s=probe.samples_bytes_per_s,
        profiled_bytes_per_s=profile.measurements.probed_bytes_per_s if profile.measurements else None,
    )
    evidence = Evidence(forecasts[: len(results)], results, interrupted, watch.warnings(), bandwidth)
    return write_up(settings, pair, corpus, run.origin, evidence), forecasts[0].setup


def _refuse_what_cannot_run(settings: ValidationSettings) -> None:
    elsewhere = "To confirm it on your servers, give --baseline-url and --speculative-url."
    if settings.engine not in (None, EngineName.SPECPLAN):
        raise SpecplanError(f"specplan does not start {settings.engine}. {elsewhere} Or leave out --engine.")
    if (settings.tp or 1) > 1 or settings.ep > 1:
        raise SpecplanError(f"The runner uses one device, so tp and ep must be 1. {elsewhere}")
    for key in ENGINE_ONLY_KEYS:
        if getattr(settings, key) != ValidationSettings.model_fields[key].default:
            flag = f"--{key.replace('_', '-')}"
            raise SpecplanError(f"{flag} is for a serving engine, not the runner: leave it out. {elsewhere}")
    if settings.tree_tokens and settings.dynamic:
        raise SpecplanError("Dynamic depth is for chains: leave out --tree-tokens or --dynamic.")


def _check_lengths(settings: ValidationSettings, configs: ModelConfigs) -> None:
    drafter, modules = configs.drafter, configs.target.mtp_layers
    for length in settings.lengths:
        why = length_refusal(
            get_engine(EngineName.SPECPLAN), drafter.method, length, modules, drafter.max_draft_length
        )
        if settings.tree_tokens and length >= settings.tree_tokens:
            why = f"a tree of {settings.tree_tokens} tokens, its root included, is not that deep"
        if why:
            raise SpecplanError(f"Draft length {length} cannot run, because {why}. Give a shorter one.")


def _device_and_profile(settings: ValidationSettings) -> tuple[Any, Profile | None]:
    """The profile is None if the device has not been measured yet."""
    wants_cpu = (settings.gpu or "").strip().lower() == CPU
    named = find_gpu(settings.gpu)[0] if settings.gpu and not wants_cpu else None
    wants_cpu = wants_cpu or (named is not None and named.kind == "cpu")
    device = choose_device(settings.device or (CPU if wants_cpu else None))
    if settings.gpu and wants_cpu != (device.type == "cpu"):
        raise SpecplanError(
            f"--gpu {settings.gpu} does not describe the {identify(device).name} that would run. Leave out "
            "--gpu to predict for this device, or confirm on that GPU's servers with --baseline-url."
        )
    return device, named or _unless_outdated(current_profile(device))


def _unless_outdated(saved: Profile | None) -> Profile | None:
    if saved and saved.measurements and saved.measurements.is_outdated:
        listener().note(
            "The saved profile is older than the runner's kernels, so this run measures its own. "
            "`specplan profile-gpu` replaces it."
        )
        return None
    return saved


def _with_runner_tile(profile: Profile, target: Model) -> Profile:
    """`profile` with the tile that this run has. Wide heads or `--tile` can make it a smaller one."""
    head_dim = max(max(shape.key_dim, shape.value_dim) for shape in target.cache_shapes)
    rows, measured = target.kernel.attention_tile_rows(head_dim), profile.measurements
    if rows is None:
        return profile
    if measured is None:
        return profile.model_copy(update={"tile_rows": profile.tile_rows.model_copy(update={"value": rows})})
    if rows >= (measured.attention.tile_rows or math.inf):
        return profile
    measured = measured.model_copy(update={"attention": measured.attention.with_smaller_tile(rows)})
    return profile.model_copy(update={"measurements": measured})


def _with_runner_costs(
    profile: Profile, pair: LoadedPair, settings: ValidationSettings, batch: int
) -> Profile:
    """`profile` with the costs that depend on this run: a model outside the fused family, and sampling."""
    measured, target = profile.measurements, pair.target
    if measured is None:
        return profile
    costs, changes = measured.runner, {}
    if not isinstance(target, FusedModel):
        changes["layer_s"] = costs.layer_s + costs.unfused_layer_s
    if not pair.sampling.greedy:
        samples = pair.drafter.has_logits and not settings.tree_tokens
        sequence_s, token_s = sampling_costs(
            target.kernel, target.vocab_size, pair.sampling, batch, drafter_samples=samples
        )
        changes |= {"sequence_s": costs.sequence_s + sequence_s, "token_s": costs.token_s + token_s}
    measured = measured.model_copy(update={"runner": costs.model_copy(update=changes)})
    return profile.model_copy(update={"measurements": measured})


def _resolve(
    run: LocalRun, profile: Profile, corpus: Corpus, acceptance: MeasuredAcceptance | None, batch: int
) -> DraftingSetup:
    """The setup at one batch size, as the runner will really run it."""
    settings, configs = run.settings, run.configs
    changes: dict[str, Any] = {
        "engine": EngineName.SPECPLAN,
        "method": configs.drafter.method,
        "weight_dtype": configs.dtype,
        "kv_dtype": Dtype.FP32 if profile.kind == "cpu" else None,
        "context": round(statistics.fmean(map(len, corpus.timed)) + settings.max_new_tokens / 2),
        "workload": None,
    }
    if settings.acceptance_keys and settings.alpha is None:  # the report's scenario has no draft_length
        changes["accept_length_at"] = settings.accept_length_at or settings.draft_length or None
    if acceptance is None and not run.has_acceptance:
        changes["alpha"] = _FORCED_ALPHA
    return resolve(
        settings.scenario(batch, **changes),
        target=configs.target,
        draft=configs.draft,
        profile=profile,
        acceptance=acceptance,
        needs_method=True,
    )
