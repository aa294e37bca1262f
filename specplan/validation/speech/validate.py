"""Validate on speech: time Whisper's decoder like any other, then add the encoders for each whole clip."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from specplan.core.errors import SpecplanError
from specplan.core.progress import listener
from specplan.runner.decoder import generate
from specplan.runner.faults import watching_device
from specplan.runner.models.checkpoints import load_tokenizer
from specplan.runner.records import Options
from specplan.runner.speech import EncodedClip, encode_clip, load_whisper_pair
from specplan.setup.setup import DraftingSetup
from specplan.speculation.round import prefill_s
from specplan.validation.local.corpus import Corpus
from specplan.validation.local.memory import RunSize
from specplan.validation.local.models import LoadedPair, profiled_kernel
from specplan.validation.local.validate import LocalRun, predict_and_confirm
from specplan.validation.report import Baseline, Run, Speech, Transcript, Validation, WholeClip
from specplan.validation.speech.audio import Clip, read_clips

_LEAST_TO_SPLIT = 8
_MOST_OF_EACH = 8
_AS_WRITTEN = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
_IN_SAMPLE = (
    "Acceptance was measured on the timed audio itself, so the verdict is on the costs alone. To test both, "
    f"give {_LEAST_TO_SPLIT} clips of up to 30 s, or an earlier report as --acceptance-from."
)


@watching_device("while preparing the audio", "Free some memory, or use a smaller model.")
def validate_speech(run: LocalRun, planned: int | None = None) -> Validation:
    settings = run.settings
    for key in ("prompts", "random_weights"):
        if getattr(settings, key):
            raise SpecplanError(f"--audio does not go with --{key.replace('_', '-')}. Leave one out.")
    clips = [clip for file in settings.audio for clip in read_clips(file)]
    timed, held_out = _split(clips, settings.timed_prompts, run.origin == "measured")
    run.require_room(RunSize.of(settings, 0))
    pair = _load(run)
    encoded = _encode_all(pair, [*timed, *held_out])
    prompts = [one.prompt for one in encoded]
    in_sample = run.origin == "measured" and not held_out
    amount = f"{len(timed)} of {len(clips)}" if len(timed) < len(clips) else len(timed)
    corpus = Corpus(
        timed=prompts[: len(timed)],
        held_out=prompts if in_sample else prompts[len(timed) :],
        description=f"{amount} {'clip' if len(clips) == 1 else 'clips'} of audio",
        held_out_name="clips",
    )
    # Progress is measured against the reply's limit and decides whose turn it is, so set a realistic limit.
    plain = Options(pair.max_new_tokens, sampling=pair.sampling)
    longest = max(map(len, generate(pair.target, None, corpus.timed, plain).outputs))
    if longest == 1:
        raise SpecplanError(f"{settings.model} heard no words, so there is nothing to time. Give speech.")
    capped = settings.model_copy(update={"max_new_tokens": longest})
    report, setup = predict_and_confirm(replace(run, settings=capped), pair, corpus, planned)
    if report.interrupted:  # a clip's total time needs its whole transcript
        return report.model_copy(update=_as_in_sample(report) if in_sample else {})
    changes = {"speech": _speech(report, setup, timed, encoded[: len(timed)])}
    return report.model_copy(update=changes | (_as_in_sample(report) if in_sample else {}))


def _split(clips: list[Clip], count: int | None, measures_acceptance: bool) -> tuple[list[Clip], list[Clip]]:
    """The clips to time, and others to measure acceptance on."""
    if count is None and measures_acceptance and len(clips) >= _LEAST_TO_SPLIT:
        return clips[::2][:_MOST_OF_EACH], clips[1::2][:_MOST_OF_EACH]
    count = count or _MOST_OF_EACH
    return clips[:count], clips[count:][:_MOST_OF_EACH] if measures_acceptance else []


def _load(run: LocalRun) -> LoadedPair:
    settings, method, dtype = run.settings, run.configs.drafter.method, run.configs.dtype
    listener().stage("Loading the models")
    models = load_whisper_pair(
        settings.model,
        method,
        settings.draft,
        device=run.device,
        dtype=dtype,
        kernel_name=profiled_kernel(run.profile, dtype),
        exit_layer=settings.exit_layer,
    )
    pair = LoadedPair.of(models, method, settings)
    if "max_new_tokens" in settings.model_fields_set:
        return pair
    return replace(pair, max_new_tokens=pair.target.max_positions // 2)  # Whisper's own limit for a clip


def _encode_all(pair: LoadedPair, clips: Sequence[Clip]) -> list[EncodedClip]:
    listener().stage("Encoding the audio")
    encoded = []
    for clip in [clips[0], *clips]:  # the first warms up
        encoded.append(encode_clip(pair.target, pair.drafter, clip.samples()))
        listener().reached(len(encoded) / (len(clips) + 1))
    return encoded[1:]


def _as_in_sample(report: Validation) -> dict[str, object]:
    return {
        "acceptance_origin": "in-sample",
        "conditions": report.conditions | {"Acceptance": "predicted from the transcripts that were timed"},
        "warnings": [_IN_SAMPLE, *report.warnings],
    }


def _speech(
    report: Validation, setup: DraftingSetup, clips: Sequence[Clip], encoded: Sequence[EncodedClip]
) -> Speech:
    tokenizer, outputs = load_tokenizer(report.scenario.model), report.baselines[0].outputs
    transcripts = [
        Transcript(
            file=clip.file,
            start_s=clip.start_s,
            duration_s=clip.duration_s,
            text=tokenizer.decode(output, **_AS_WRITTEN).strip() if tokenizer else "",
        )
        for clip, output in zip(clips, outputs, strict=True)
    ]
    whole = [
        _whole_clip(setup, encoded, baseline, run)
        for baseline in report.baselines
        for run in (None, *(run for run in report.runs if run.batch == baseline.batch and not run.dynamic))
    ]
    return Speech(transcripts=transcripts, whole_clip=whole)


def _whole_clip(
    setup: DraftingSetup, encoded: Sequence[EncodedClip], baseline: Baseline, run: Run | None
) -> WholeClip:
    """Clips are encoded one at a time, and share the time of a batch's decoding."""
    assert baseline.predicted_step_s is not None
    networks = [setup.target, *(setup.drafter.prefills if run else ())]
    predicted_s = sum(
        prefill_s(setup.server.placement, one, 1, len(encoded[0].prompt) - 1, 0) for one in networks
    )
    encoders_s = statistics.fmean(one.target_s + (one.draft_s if run else 0) for one in encoded)
    encoders_s += (run or baseline).prefill_s or 0
    tokens = statistics.fmean(map(len, baseline.outputs))
    predicted_rate = baseline.batch / baseline.predicted_step_s * (run.predicted_speedup if run else 1)
    return WholeClip(
        batch=baseline.batch,
        draft_length=run.draft_length if run else 0,
        predicted_encoders_s=predicted_s,
        encoders_s=encoders_s,
        predicted_total_s=predicted_s + tokens / predicted_rate,
        total_s=encoders_s + tokens / (run or baseline).tokens_per_s,
    )
