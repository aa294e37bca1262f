"""The CUDA branches of `profile-gpu` and `validate`, on the pretend card. Its timings mean nothing."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import specplan
from specplan.core.methods import Method
from specplan.engines.runner import ENGINE as RUNNER
from specplan.hardware.busy import BusyWatch
from specplan.hardware.catalogue import load_profile
from specplan.hardware.local import saved_path
from specplan.profiler import measure, sampling
from specplan.profiler.sizes import TOY_SIZES
from specplan.runner import decoder, rounds
from specplan.validation.local import confirm
from specplan.validation.report import Validation, Verdict
from tests.pretend_card import CARDS, PretendCard
from tests.runner import tiny
from tests.validation.test_speech import save_whisper

pytest.importorskip("triton")
pytestmark = pytest.mark.pretend_card

on_both = pytest.mark.parametrize("card", CARDS, indirect=True)
PROFILES = {}
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.fixture(autouse=True)
def toy_sizes(monkeypatch):
    monkeypatch.setattr(measure, "sizes_for", lambda device: TOY_SIZES)
    monkeypatch.setattr("specplan.profiler.timing._LEAST_SWEEPS", 2)
    monkeypatch.setattr("specplan.profiler.experts._ROWS", (1, 4, 5))
    monkeypatch.setattr(sampling, "_BUDGET_S", 0)
    monkeypatch.setattr(BusyWatch, "warnings", lambda self: [])


@pytest.fixture
def card(request, pair):
    with PretendCard(getattr(request, "param", "sm_90")).plugged_in() as plugged:
        yield plugged


def profile_of(name):
    """Measured once for each card, with the card plugged in."""
    if name not in PROFILES:
        PROFILES[name] = specplan.profile_gpu()
    return PROFILES[name]


@pytest.fixture
def toy(card, tmp_path):
    """Validate a tiny model of some family, with random weights."""
    profile = profile_of(card.name)

    def validate(family="llama", **changes):
        tiny.config(family, dtype="bfloat16").to_json_file(tmp_path / "toy.json", use_diff=False)
        usual = {
            "model": tmp_path / "toy.json",
            "gpu": profile,
            "random_weights": True,
            "method": "layer-skip",
        }
        sizes = {"alpha": 0.5, "draft_lengths": 2, "context": 20, "max_new_tokens": 8}
        return specplan.validate(**usual | sizes | changes)

    return validate


@pytest.fixture
def real(card, pair):
    """Settings for a tiny pair with stored weights, whose outputs are compared."""
    usual = {"model": pair.model, "draft": pair.draft, "prompts": pair.prompts, "gpu": profile_of(card.name)}
    return usual | {"alpha": 0.5, "draft_lengths": 2, "max_new_tokens": 8}


def assert_ran_on_our_kernels(report):
    assert (report.graphs, report.interrupted) == (True, None), report.warnings
    assert report.attention_kernel == "specplan's Triton attention"
    assert not any("in place of" in warning for warning in report.warnings)


@on_both
def test_the_three_commands(card, cli, examples, pair):
    shown = cli("profile-gpu")
    assert (shown.code, "specplan's Triton experts" in shown.out) == (0, True), shown.err
    measured = PROFILES.setdefault(card.name, load_profile(saved_path(card.name))).measurements
    assert (measured.eager_models, measured.attention.tile_rows) == ([], 128)
    assert not any("in place of" in warning for warning in measured.warnings)
    assert {"_attention", "_group", "_multiply"} <= set(card.launches)

    plan = cli("recommend", "--model", examples / "llama-3.1-70b.json", "--format", "json")
    assert (plan.code, "as `specplan profile-gpu` measured it" in plan.out) == (0, True), plan.err

    models = ("--model", pair.model, "--draft", pair.draft, "--weight-dtype", "fp16")
    sizes = ("--timed-prompts", 2, "--batch", 2, "--max-new-tokens", 4, "--draft-lengths", 2)
    shown = cli("validate", *models, *sizes, "--format", "json")
    assert "Profiling" not in shown.err
    report = Validation.parse(shown.json)
    assert_ran_on_our_kernels(report)
    assert (report.lossless, report.acceptance_origin) == (True, "measured")


@on_both
@pytest.mark.parametrize("method", RUNNER.limits.methods)
def test_every_method(card, toy, method):
    replays = card.replays
    report = toy("mixtral" if method is Method.EXPERT_SKIP else "llama", method=method)
    assert_ran_on_our_kernels(report)
    assert card.replays > replays


@pytest.mark.parametrize(
    ("card", "family"),
    [("sm_89", "qwen3_moe"), ("sm_89", "gpt_oss"), ("sm_90", "qwen3_moe"), ("sm_90", "deepseek_v3")],
    indirect=["card"],
)
def test_an_moe_runs_every_length_in_graphs_on_our_kernel(toy, family):
    report = toy(family, draft_lengths="1,17", batch=2)
    assert_ran_on_our_kernels(report)
    assert report.experts_kernel == report.conditions["Experts"] == "specplan's Triton experts"


@on_both
def test_whisper(card, tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, np.random.default_rng(0).normal(size=16000).astype("float32"))
    models = {"model": save_whisper(tmp_path / "target"), "draft": save_whisper(tmp_path / "draft", 0.02)}
    sizes = {"draft_lengths": 2, "max_new_tokens": 8, "weight_dtype": "fp16"}
    report = specplan.validate(**models, **sizes, audio=tmp_path / "a.wav", gpu=profile_of(card.name))
    assert_ran_on_our_kernels(report)
    assert (report.lossless, len(report.speech.whole_clip)) == (True, 2)


@pytest.mark.parametrize("extra", [{"tree_tokens": 6}, {"dynamic": True}, {"batch": 3}], ids=str)
def test_replayed_graphs_write_what_transformers_does(real, pair, extra):
    report = specplan.validate(**real, **extra)
    assert report.graphs
    assert report.runs[-1].outputs == [
        tiny.greedy(tiny.source("llama", 0.0), one, 8) for one in pair.prompt_ids
    ]


@pytest.mark.parametrize("version", ["2.13.0", "2.14.1"])
def test_sampling_is_captured_before_and_after_torch_stopped_registering_generators(
    toy, monkeypatch, version
):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert_ran_on_our_kernels(toy(temperature=1, top_p=0.9))


def far_slower_than_predicted(monkeypatch):
    step = decoder.Decoder.step
    monkeypatch.setattr(
        decoder.Decoder, "step", lambda self: replace(step(self), time_s=1 + 999 * self.options.draft_length)
    )


@pytest.mark.parametrize("obstacle", [None, "a wait", "an upload"])
def test_if_one_length_cannot_be_captured_none_is_and_the_plan_is_not_refuted(
    card, toy, monkeypatch, obstacle
):
    draft, time_in_turns, timed = rounds.Rounds._draft, confirm.time_in_turns, []

    def obstructed(self, rows, proposal, vary):
        if obstacle == "a wait" and proposal.tree.depth == 2:
            rows.lengths.tolist()
        elif obstacle and proposal.tree.depth == 2:
            self._tokens[:1, 0].copy_(torch.zeros(1), non_blocking=True)
        draft(self, rows, proposal, vary)

    monkeypatch.setattr(rounds.Rounds, "_draft", obstructed)
    monkeypatch.setattr(
        confirm, "time_in_turns", lambda *given: timed.extend(given[4]) or time_in_turns(*given)
    )
    far_slower_than_predicted(monkeypatch)
    report = toy(draft_lengths="1,2", alpha=1, max_new_tokens=18, context=30)
    captured = [any(played.cold for played, _ in timing.rounds) for timing in timed]
    assert (captured, report.graphs) == ([not obstacle] * 3, not obstacle)
    verdicts = {report.verdict, *(run.verdict for run in report.runs)}
    assert verdicts == {Verdict.INCONCLUSIVE if obstacle else Verdict.REFUTED}
    assert report.reason.startswith("CUDA graphs were not used") == bool(obstacle)


def test_an_moe_without_triton_is_eager_and_says_so(toy, monkeypatch):
    from specplan.runner.kernels import choice

    monkeypatch.setenv("SPECPLAN_NO_TRITON", "1")
    for cached in (choice.available_kernels, choice.choose_kernel):
        cached.cache_clear()
    far_slower_than_predicted(monkeypatch)
    report = toy("mixtral")
    assert (report.verdict, report.graphs) == (Verdict.INCONCLUSIVE, False)
    assert "linear layers" in report.experts_kernel


def fail(card, fault, when):
    """From the first call at which `when()` holds, the card has faulted, or is out of memory once."""

    def hook():
        if when():
            card.before_each_call, card.faulted = lambda: None, fault == "fault"
            if fault == "memory":
                raise OUT_OF_MEMORY

    card.before_each_call = hook


ADVICE = {"fault": "Set SPECPLAN_NO_TRITON=1", "memory": "ran out of memory"}


@pytest.mark.parametrize("fault", ADVICE)
def test_a_failure_at_any_point_of_a_validation_says_what_to_do_and_keeps_the_finished_batch(
    card, real, fault
):
    calls, began, compare = itertools.count(), [], confirm._compare
    settings = real | {"batch": "1,2", "timed_prompts": 1, "weight_dtype": "fp16"}
    specplan.validate(**settings)  # the kernels' trials run only once
    card.before_each_call = lambda: next(calls)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(confirm, "_compare", lambda *a, **k: (compare(*a, **k), began.append(next(calls)))[0])
        specplan.validate(**settings)
    first_done, total = began
    for point in [
        *np.linspace(1, first_done - 40, 5),
        *np.linspace(first_done + 1, total - 40, 4),
        total - 8,
    ]:
        calls, card.faulted = itertools.count(), False
        fail(card, fault, lambda: next(calls) >= point)  # noqa: B023
        try:
            report = specplan.validate(**settings)
            said, batches = report.interrupted, [run.batch for run in report.runs]
            assert report.verdict is not Verdict.CONFIRMED
        except specplan.SpecplanError as error:
            said, batches = str(error), []
        assert ADVICE[fault] in said, point
        assert batches[:1] == [1] or point < first_done, point
    assert batches == [1, 2]  # the last point leaves enough rounds of the second


def test_a_capture_that_runs_out_of_memory_is_not_taken_for_one_that_cannot_be_made(card, toy):
    captures = []
    toy()
    fail(
        card, "memory", lambda: (card.capturing and captures.append(card.captures)) or len(set(captures)) > 7
    )
    report = toy(batch="1,2")
    assert ([run.batch for run in report.runs], report.graphs) == ([1], True)
    assert "out of memory at batch 2. Lower --batch" in report.interrupted


@pytest.mark.parametrize("fault", ADVICE)
def test_a_failure_while_profiling_keeps_the_samples_and_the_saved_profile(
    card, cli, specplan_home, monkeypatch, fault
):
    saved, sample, sweeps = saved_path(card.name), measure.sample, []
    saved.parent.mkdir(parents=True)
    saved.write_text("the earlier profile")
    fail(card, fault, lambda: card.capturing)
    early = cli("profile-gpu")
    assert (early.code, ADVICE[fault] in early.err, "--gpu" in early.err) == (2, True, False), early.err

    card.faulted = False
    monkeypatch.setattr(
        measure, "sample", lambda series, *rest: sweeps.extend(series) or sample(series, *rest)
    )
    fail(card, fault, lambda: sweeps and all(one.sweeps for one in sweeps))
    late, kept = cli("profile-gpu"), specplan_home / "last-profile.json"
    assert (late.code, ADVICE[fault] in late.err, kept.name in late.err) == (2, True, True), late.err
    assert "cut short" in json.dumps(load_profile(kept).measurements.warnings)
    assert saved.read_text() == "the earlier profile"
