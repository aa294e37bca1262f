"""Whisper through the runner writes what transformers writes."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

import specplan
from specplan import SpecplanError
from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.runner.decoder import generate
from specplan.runner.models.checkpoints import load_tokenizer, locate
from specplan.runner.records import Options
from specplan.runner.speech import encode_clip, load_whisper_pair
from specplan.runner.tree import DraftTree
from specplan.validation.report import Validation
from specplan.validation.speech.audio import RATE, read_clips
from tests.runner.tiny import CPU

PROFILE = str(Path(__file__).parents[1] / "fixtures/v1/cpu-profile.yaml")
TOKENS = 14
_SPECIAL = {"decoder_start_token_id": 40, "eos_token_id": 39, "pad_token_id": 39, "bos_token_id": 39}
_MULTILINGUAL = {"lang_to_id": {"<|en|>": 41, "<|de|>": 42, "<|fr|>": 43}, "task_to_id": {"transcribe": 44}}


def save_whisper(folder, noise=0.0, multilingual=True, vocab_size=46):
    torch.manual_seed(0)
    sizes = {"attention_heads": 2, "ffn_dim": 24}
    config = WhisperConfig(
        vocab_size=vocab_size,
        d_model=16,
        encoder_layers=1,
        decoder_layers=2,
        max_target_positions=40,
        init_std=0.4,
        begin_suppress_tokens=None,
        tie_word_embeddings=False,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **_SPECIAL,
    )
    model = WhisperForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide faults
            parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.0)
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * noise
    model.generation_config = GenerationConfig(
        **_SPECIAL,
        **(_MULTILINGUAL if multilingual else {}),
        is_multilingual=multilingual,
        no_timestamps_token_id=45,
        suppress_tokens=[*range(0, 39, 3), *range(39, 46)],
        begin_suppress_tokens=list(range(1, 39, 3)),
    )
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return cache(
        lambda *arguments, **options: save_whisper(tmp_path_factory.mktemp("w"), *arguments, **options)
    )


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder, times = tmp_path_factory.mktemp("audio"), np.arange(RATE * 30) / RATE
    for number in range(8):
        wavfile.write(folder / f"{number}.wav", RATE, np.sin(times ** (1 + number / 8) * 900, dtype="f4"))
    return sorted(map(str, folder.iterdir()))


@cache
def transcribed(location, file, tokens=TOKENS):
    model, samples = WhisperForConditionalGeneration.from_pretrained(location), read_clips(file)[0].samples()
    features = WhisperFeatureExtractor()(samples, sampling_rate=RATE, return_tensors="pt").input_features
    task = {"task": "transcribe"} if model.generation_config.is_multilingual else {}
    return model.generate(features, max_new_tokens=tokens, **task)[0].tolist()


@pytest.mark.parametrize(
    ("method", "multilingual", "kernel", "shape"),
    [
        ("draft-model", True, "native-fp32", {"draft_length": 3}),
        ("draft-model", False, "torch-fp32", {"draft_length": 3, "policy": lambda rows: [3, 1][: len(rows)]}),
        ("draft-model", True, "torch-fp32", {"tree": DraftTree.of([-1, 0, 0, 1, 2], [0, 0, 1, 0, 0])}),
        ("layer-skip", False, "native-fp32", {"draft_length": 2}),
        ("lookahead", True, "native-fp32", {"draft_length": 2}),
    ],
)
def test_rows_of_different_clips_match_transformers(whisper, recordings, method, multilingual, kernel, shape):
    model, draft = whisper(multilingual=multilingual), whisper(0.02, multilingual)
    pair = load_whisper_pair(model, Method(method), draft, device=CPU, dtype=Dtype.FP32, kernel_name=kernel)
    files = recordings[::3]
    prompts = [encode_clip(pair.target, pair.drafter, read_clips(file)[0].samples()).prompt for file in files]
    result = generate(pair.target, pair.drafter, prompts, Options(TOKENS, batch=2, **shape))
    assert result.outputs == [transcribed(model, file) for file in files]
    assert len(set(map(tuple, result.outputs))) == len(files)
    assert result.accept_length > (1.5 if method == "draft-model" else 1)


def test_the_command_counts_the_encoders(cli, whisper, recordings, tmp_path):
    models = ("--model", whisper(), "--draft", whisper(0.02), "--gpu", PROFILE, "--draft-lengths", 2)
    audio = ("--audio", *recordings[:2], "--audio", recordings[2], "--max-new-tokens", TOKENS)
    shown = cli("validate", *models, *audio, "--output", tmp_path / "report.json")
    report = Validation.model_validate_json((tmp_path / "report.json").read_text())
    files = [one.file for one in report.speech.transcripts]
    assert sorted(files) == recordings[:3]
    assert (report.runs[0].outputs, {one.text for one in report.speech.transcripts}) == ([], {""})
    assert (report.lossless, report.acceptance_origin) == (True, "in-sample")
    plain, drafted = report.speech.whole_clip
    assert drafted.predicted_encoders_s == pytest.approx(2 * plain.predicted_encoders_s)  # two of one shape
    assert drafted.total_s == pytest.approx(drafted.encoders_s + TOKENS / report.runs[0].tokens_per_s)
    assert "With the encoders counted" in " ".join(shown.out.split())
    assert "on the costs alone" in " ".join(shown.out.split())


def test_with_enough_clips_acceptance_comes_from_those_not_timed(whisper, recordings):
    report = specplan.validate(
        model=whisper(), draft=whisper(0.02), audio=recordings, gpu=PROFILE, draft_lengths=2, max_new_tokens=5
    )
    assert [one.file for one in report.speech.transcripts] == recordings[::2]
    assert report.acceptance_origin == "measured"
    assert "4 prompts that were not timed" in report.conditions["Acceptance"]


def test_refusals(whisper, recordings, pair):
    for settings, message in [
        ({"model": str(pair.model), "draft": whisper()}, "needs Whisper models"),
        ({"draft": whisper(vocab_size=47)}, "47 and 46 tokens"),
        ({"method": "medusa"}, "no medusa head for Whisper"),
        ({"method": "draft-model"}, "Give --draft"),
        ({"method": "ngram", "random_weights": True}, "does not go with --random-weights"),
        ({"method": "ngram", "max_new_tokens": 39}, "lower --max-new-tokens"),
    ]:
        with pytest.raises(SpecplanError, match=message):
            specplan.validate(**{"model": whisper(), "audio": recordings[0], "gpu": PROFILE} | settings)


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to make its audio")
def test_whisper_tiny_hears_what_was_said(tmp_path):
    name, file = "openai/whisper-tiny", str(tmp_path / "said.wav")
    try:
        folder = str(locate(name, weights=True))
    except SpecplanError as error:
        pytest.skip(str(error))
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "140", "-w", file, "Thank you all for coming today."], check=True
    )
    pair = load_whisper_pair(
        name, Method.LAYER_SKIP, None, device=CPU, dtype=Dtype.FP32, kernel_name="torch-fp32"
    )
    prompt = encode_clip(pair.target, None, read_clips(file)[0].samples()).prompt
    [output] = generate(pair.target, pair.drafter, [prompt], Options(30, 2)).outputs
    assert output[:-1] == transcribed(folder, file, 30)  # transformers drops the stop token
    assert "thank you" in load_tokenizer(name).decode(output).lower()
