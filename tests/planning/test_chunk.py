"""Action chunking, for Llama-3.1-8B on an H100 unless a test says otherwise."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specplan
from specplan.engines.serving import FRONT_END

LAYER_WEIGHTS = 32 * (4096 * 6144 + 4096 * 4096 + 3 * 4096 * 14336)
READ_WEIGHTS_S = 2 * (LAYER_WEIGHTS + 4096 * 128_256) / 3.35e12


@pytest.fixture(scope="module")
def arm(examples):
    return {"model": examples / "llama-3.1-8b.json", "gpu": "h100", "control_hz": 50, "tokens_per_action": 7}


def flags(settings):
    return [part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)]


def test_serial_decoding_reads_the_weights_for_every_token_and_so_never_reaches_50_hz(arm):
    serial = specplan.chunk(**arm).serial
    assert 7 * READ_WEIGHTS_S > 1 / 50
    assert serial.smallest_chunk is None
    for one in serial.chunks:
        assert 1 < one.latency_s / (7 * one.actions * READ_WEIGHTS_S) < 2


def test_a_serial_chunk_is_a_request_with_the_observation_as_its_prompt(arm):
    request = specplan.recommend(model=arm["model"], gpu="h100", context=600, output_tokens=28).end_to_end
    four = specplan.chunk(**arm, observation_tokens=600).serial.chunks[3]
    front_end_s = FRONT_END.request_s + 600 * FRONT_END.token_s  # a policy sends no text over HTTP
    assert four.latency_s == pytest.approx(request.baseline_request_s - front_end_s, rel=0.015)


def test_one_token_costs_only_the_observation(arm):
    result = specplan.chunk(**arm | {"tokens_per_action": 1})
    assert result.serial.chunks[0].latency_s == result.observation_s
    assert result.serial.chunks[1].latency_s == pytest.approx(result.observation_s + result.step_s)


def test_one_pass_is_bound_by_the_arithmetic_of_the_observation_and_the_chunk(arm):
    result = specplan.chunk(**arm, observation_tokens=2000)
    for one in result.one_pass.chunks:
        at_peak_s = 2 * LAYER_WEIGHTS * (2000 + 7 * one.actions) / 989e12
        assert 1 < one.latency_s / at_peak_s < 2.5
    assert result.one_pass.smallest_chunk in (2, 3, 4)  # 28 to 71 ms, in periods of 20


@given(hz=st.floats(0.5, 3000), tokens=st.integers(1, 32), extra_ms=st.floats(0, 300))
def test_the_answer_is_the_first_chunk_that_is_ready_in_time(arm, hz, tokens, extra_ms):
    changes = {"control_hz": hz, "tokens_per_action": tokens, "extra_latency_ms": extra_ms, "max_chunk": 24}
    result = specplan.chunk(**arm | changes)
    for way in (result.serial, result.one_pass):
        assert [one.actions for one in way.chunks] == list(range(1, 25))
        in_time = [one.actions for one in way.chunks if one.latency_s <= one.actions / hz]
        assert way.smallest_chunk == min(in_time, default=None)
        assert way.chunks[0].latency_s >= result.observation_s + extra_ms / 1e3


@pytest.mark.parametrize("more", [{"batch": 8}, {"context": "32k"}, {"gpu": "l4"}, {"extra_latency_ms": 9}])
def test_more_to_do_takes_longer(arm, more):
    usual, slower = specplan.chunk(**arm), specplan.chunk(**arm | more)
    assert slower.serial.chunks[7].latency_s > usual.serial.chunks[7].latency_s
    assert slower.one_pass.chunks[7].latency_s > usual.one_pass.chunks[7].latency_s


def test_chunks_stop_at_the_position_limit(arm, config):
    result = specplan.chunk(**arm | {"model": config(max_position_embeddings=288 + 75)})
    assert len(result.one_pass.chunks) == 10
    assert any("stop at 10" in text for text in result.assumptions)
    past = specplan.chunk(**arm | {"model": config(max_position_embeddings=128)})
    assert any("position limit" in text for text in past.warnings)


def test_a_model_that_does_not_fit_is_planned_with_a_warning(arm):
    assert any("fit" in text for text in specplan.chunk(**arm | {"gpu": "t4", "tp": 1}).warnings[1:])


def test_the_page_answers_first_and_says_what_it_changes_and_leaves_out(cli, arm):
    done = cli("chunk", *flags(arm | {"extra_latency_ms": 100}))
    assert done.out.startswith("Smallest chunk for 50 Hz: 6 actions in one pass\n")  # 100 + 10 ms < 6 x 20
    assert max(map(len, done.out.splitlines())) <= 80
    usual = " ".join(cli("chunk", *flags(arm)).out.split())
    for words in ("unlike speculation, changes the output", "An observation is 288 tokens", "vision tower"):
        assert words in usual


def test_a_rate_out_of_reach_is_an_answer(cli, arm):
    done = cli("chunk", *flags(arm | {"control_hz": 100_000}))
    assert done.code == 0
    assert done.out.startswith("No chunk of up to 128 actions sustains 100000 Hz\n")


def test_json_is_the_python_result(cli, arm):
    printed = cli("chunk", *flags(arm), "--format", "json").json
    assert printed == specplan.chunk(**arm).model_dump(mode="json")


@pytest.mark.parametrize(
    "bad",
    [
        {"control_hz": 0},
        {"control_hz": "nan"},
        {"tokens_per_action": 2.5},
        {"observation_tokens": "128m"},
        {"batch": 0},
        {"tp": 3},
        {"alpha": 0.8},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(arm, bad):
    with pytest.raises(specplan.SpecplanError, match=next(iter(bad))):
        specplan.chunk(**arm | bad)


def test_a_model_with_an_encoder_is_refused(arm, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "whisper", "d_model": 384}))
    with pytest.raises(specplan.SpecplanError, match="has an encoder"):
        specplan.chunk(**arm | {"model": tmp_path})
