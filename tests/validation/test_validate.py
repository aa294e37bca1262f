"""`validate` from end to end, on tiny models. Their timings mean nothing, so no test judges them."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import specplan
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.engines.runner import ENGINE as RUNNER
from specplan.hardware.busy import BusyWatch
from specplan.hardware.catalogue import load_profile, save_profile
from specplan.hardware.local import saved_path, saved_profile
from specplan.profiler import bandwidth, measure
from specplan.render.validate import print_validation
from specplan.runner import decoder, rounds, turns
from specplan.runner.models.checkpoints import load_tokenizer
from specplan.runner.records import Forced
from specplan.validation.local import validate as local
from specplan.validation.report import Validation, Verdict
from tests.profiler import devices
from tests.runner import tiny

TOKENS = 12


@pytest.fixture
def settings(pair):
    return {
        "model": pair.model,
        "draft": pair.draft,
        "gpu": pair.profile,
        "prompts": pair.prompts,
        "max_new_tokens": TOKENS,
    }


def flags(settings):
    return [part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)]


def far_slower_than_predicted(monkeypatch):
    step = decoder.Decoder.step
    monkeypatch.setattr(
        decoder.Decoder, "step", lambda self: replace(step(self), time_s=1 + 999 * self.options.draft_length)
    )


def own_outputs(pair):
    return [tiny.greedy(tiny.source("llama", 0.0), prompt, TOKENS) for prompt in pair.prompt_ids]


def test_every_run_gives_transformers_output_for_each_templated_prompt(cli, settings, pair, tmp_path):
    saved = tmp_path / "report.json"
    shown = cli(
        "validate",
        *flags(settings),
        "--batch",
        "1,2,4",
        "--draft-lengths",
        "1,3",
        "--format",
        "json",
        "--output",
        saved,
    )
    report = shown.json
    assert report == json.loads(saved.read_text())
    assert shown.code == (report["verdict"] == "refuted")
    assert (report["lossless"], report["acceptance_origin"]) == (True, "measured")
    assert [(run["batch"], run["draft_length"]) for run in report["runs"]] == [
        (b, d) for b in (1, 2, 4) for d in (1, 3)
    ]
    assert not any("outputs" in run for run in (*report["runs"], *report["baselines"]))
    assert "of the built-in set" in report["conditions"]["Acceptance"]
    assert "Timing batch 4" in shown.err

    plan = specplan.recommend(model=pair.model, draft=pair.draft, acceptance_from=saved, draft_length=3)
    assert plan.chosen.accept_length == pytest.approx(report["runs"][1]["accept_length"])


def test_the_prediction_is_the_planners_and_is_made_before_any_timing(settings, pair, monkeypatch):
    events = []
    for name in ("forecast", "confirm"):
        real = getattr(local, name)
        monkeypatch.setattr(
            local, name, lambda *a, name=name, real=real, **k: events.append(name) or real(*a, **k)
        )
    report = specplan.validate(**settings, alpha=0.6, batch=[1, 2], draft_length=2)
    assert events == ["forecast", "forecast", "confirm"]
    plan = specplan.recommend(**report.scenario.model_dump() | {"draft_length": 2})
    assert report.runs[0].predicted_speedup == pytest.approx(plan.speedup)
    assert report.runs[0].predicted_accept_length == pytest.approx(1 + 0.6 + 0.36)
    assert report.scenario.accept_length_at is None


def test_a_wrong_acceptance_rule_is_caught_and_exits_with_1(cli, settings, monkeypatch):
    monkeypatch.setattr(decoder.Decoder, "_forced", lambda self, depths: [d or rounds.FREE for d in depths])
    shown = cli("validate", *flags(settings), "--alpha", 0.5, "--draft-length", 4)
    assert shown.code == 1
    assert shown.out.startswith("Refuted. Speculation changed the output")
    assert "too wide for rounding" in " ".join(shown.out.split())


@pytest.mark.parametrize(
    "extra", [{"method": "ngram"}, {"method": "layer-skip"}, {"method": "lookahead"}], ids=str
)
def test_methods_without_a_drafter_are_lossless_at_their_measured_acceptance(settings, pair, extra):
    report = specplan.validate(**settings | {"draft": None}, **extra, draft_length=2)
    assert (report.lossless, report.runs[0].outputs) == (True, own_outputs(pair))


@pytest.mark.parametrize(
    "extra", [{"tree_tokens": 6, "draft_length": 3}, {"dynamic": True, "batch": 2}], ids=str
)
def test_trees_and_dynamic_depth_are_lossless(settings, pair, extra, capsys):
    report = specplan.validate(**settings, **extra, alpha=0.6)
    assert report.runs[-1].outputs == own_outputs(pair)
    assert report.runs[-1].dynamic == ("dynamic" in extra)
    print_validation(report)
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 80


def test_sampling_repeats_with_its_seed_and_is_not_compared(settings, monkeypatch):
    monkeypatch.setattr("specplan.profiler.sampling._BUDGET_S", 0)
    sampled = {**settings, "temperature": 1, "top_p": 0.9, "alpha": 0.5, "draft_length": 2, "repeats": 2}
    first, again, other = (specplan.validate(**sampled, seed=seed) for seed in (1, 1, 2))
    assert first.lossless is None
    assert first.runs[0].outputs == again.runs[0].outputs != other.runs[0].outputs


@pytest.mark.parametrize("method", RUNNER.limits.methods)
def test_random_weights_run_every_method_from_a_config_at_the_forced_acceptance(method, pair, tmp_path):
    config = tmp_path / "design.json"
    tiny.config("mixtral" if method is Method.EXPERT_SKIP else "llama").to_json_file(config, use_diff=False)
    report = specplan.validate(
        model=config,
        method=method,
        gpu=pair.profile,
        random_weights=True,
        alpha=0.5,
        draft_length=2,
        context=60,
    )
    assert (report.acceptance_origin, report.lossless, report.method) == ("forced", None, method)
    assert report.runs[0].accept_length == pytest.approx(1.75, abs=0.1)
    assert report.baselines[0].context == pytest.approx(60, abs=3)


def test_a_batch_of_experts_has_different_prompts_or_a_warning(settings, pair, tmp_path):
    tiny.source("mixtral", 0.0).save_pretrained(tmp_path)
    load_tokenizer(str(pair.model)).save_pretrained(tmp_path)
    settings |= {"model": tmp_path, "draft": None, "method": "expert-skip", "alpha": 0.5, "batch": 4}
    assert any("share their experts" in text for text in specplan.validate(**settings).warnings)

    drawn = specplan.validate(**settings | {"prompts": None, "random_weights": True, "timed_prompts": 2})
    assert drawn.conditions["Prompts"].startswith("4 of")
    assert not any("share their experts" in text for text in drawn.warnings)


def test_replies_on_a_cpu_are_short_unless_asked_for(settings):
    report = specplan.validate(**settings | {"max_new_tokens": None, "alpha": 0.5, "draft_lengths": 2})
    assert max(map(len, report.runs[0].outputs)) == 40


def test_a_saved_plan_gives_the_models_and_the_length(cli, pair, tmp_path):
    models, saved = {"model": pair.model, "draft": pair.draft}, tmp_path / "plan.json"
    cli(
        "recommend",
        *flags(models),
        "--accept-length",
        2.5,
        "--draft-length",
        4,
        "--engine",
        "vllm",
        "--output",
        saved,
    )
    report = specplan.validate(plan=saved, gpu=pair.profile, prompts=pair.prompts, max_new_tokens=TOKENS)
    assert report.recommended_draft_length == 4
    assert [run.draft_length for run in report.runs] == [3, 4, 5, 63]  # the tile's length is 128/2 - 1
    assert report.runs[1].predicted_accept_length == pytest.approx(2.5)
    assert report.assumptions[0].startswith("The plan was for")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"draft": None}, "nothing to draft with"),
        ({"engine": "vllm"}, "--baseline-url"),
        ({"tp": 2}, "one device"),
        ({"gpu": "h100", "device": "cpu"}, "does not describe"),
        ({"device": "tpu"}, "no device"),
        ({"max_new_tokens": 500}, "passes the 512 positions"),
        ({"max_new_tokens": 512}, "only 512 positions"),
        ({"draft_lengths": "3,x"}, "draft_lengths"),
        ({"draft_lengths": "3", "draft_length": 2}, "only one"),
        ({"batch": 65536, "max_new_tokens": 400, "draft_lengths": 1000}, "Lower --batch to"),
        ({"attention_backend": "fa3"}, "--attention-backend is for a serving engine"),
        ({"weight_dtype": "Q4_K_M"}, "no kernels for"),
        ({"weight_dtype": "fp8"}, "no kernels for fp8"),
        ({"layer_split": 2}, "--layer-split is for a serving engine"),
        ({"tree_tokens": 4, "draft_lengths": "2,4"}, "not that deep"),
        ({"draft": None, "method": "medusa", "draft_lengths": 40}, "at most"),
        ({"tolerance": 15}, "tolerance"),
        ({"max_new_token": 5}, "Did you mean max_new_tokens"),
        ({"plan": Path(__file__).parents[2] / "examples/llama-3.1-8b.json"}, "not a plan"),
        ({"output": Path(__file__).parent}, "is a folder"),
    ],
)
def test_bad_settings_are_refused_before_any_model_is_loaded(settings, change, message, monkeypatch):
    monkeypatch.setattr(local, "load_models", None)
    with pytest.raises(SpecplanError, match=message):
        specplan.validate(**settings | change)


def test_with_no_model_it_says_what_it_will_download(cli, monkeypatch):
    def stop(scenario):
        raise SpecplanError(f"{scenario.model} + {scenario.draft}")

    monkeypatch.setattr(local, "read_configs", stop)
    shown = cli("validate", "--device", "cpu")
    assert "downloads at most 3.7 GB" in shown.err
    assert "SmolLM2-1.7B-Instruct + HuggingFaceTB/SmolLM2-135M-Instruct" in shown.err


def test_ctrl_c_before_any_timing_leaves_the_old_report(cli, settings, tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    saved = tmp_path / "report.json"
    saved.write_text("old")
    monkeypatch.setattr(decoder.Decoder, "step", interrupt)
    shown = cli("validate", *flags(settings), "--output", saved)
    assert (shown.code, shown.out, "Traceback" in shown.err) == (130, "", False)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.json", "old")]


def test_ctrl_c_after_the_acceptance_was_measured_keeps_it(cli, settings, monkeypatch):
    def interrupt(self, first):
        raise KeyboardInterrupt

    given = settings | {"draft_length": 2}
    with monkeypatch.context() as patches:
        patches.setattr(turns.Turns, "load", interrupt)
        stopped = cli("validate", *flags(given))
    kept = stopped.err.partition("--acceptance-from")[2].split()[0]
    resumed, whole = specplan.validate(**given, acceptance_from=kept), specplan.validate(**given)
    assert (stopped.code, resumed.acceptance_origin) == (130, "given")
    assert resumed.runs[0].predicted_speedup == pytest.approx(whole.runs[0].predicted_speedup)


def test_a_report_of_the_first_release_opens(pair, capsys, opens_whole):
    assert opens_whole(Validation, "v1/validation.json")
    path = pair.profile.with_name("validation.json")
    report = Validation.parse(json.loads(path.read_text()))
    print_validation(report)
    assert capsys.readouterr().out.startswith(report.verdict.capitalize())
    plan = specplan.recommend(model=pair.model, draft=pair.draft, acceptance_from=path)
    assert plan.acceptance.accept_length == pytest.approx(report.acceptance.accept_length)


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_default_run_on_a_gpu():
    report = specplan.validate(batch=[1, 8])
    assert (report.lossless, report.verdict is Verdict.REFUTED) == (True, False)


def test_a_models_config_file_stands_for_its_folder(settings, pair):
    files = {"model": pair.model / "config.json", "draft": pair.draft / "config.json"}
    report = specplan.validate(**settings | files, alpha=0.6, draft_length=2)
    assert report.runs[0].outputs == own_outputs(pair)


def test_a_random_context_past_the_positions_names_the_flag(settings):
    with pytest.raises(SpecplanError, match="Lower --context to"):
        specplan.validate(**settings | {"prompts": None}, random_weights=True, context="1M")


@pytest.mark.parametrize("has_one", [True, False])
def test_a_run_saves_its_profile_only_where_there_is_none(settings, pair, monkeypatch, has_one):
    made = load_profile(pair.profile)
    monkeypatch.setattr(measure, "measure", lambda *_: made)
    mine = devices.profile(replace(devices.CPU, workers=torch.get_num_threads() + 1))
    if has_one:
        save_profile(mine, saved_path("cpu"))
    specplan.validate(**settings | {"gpu": "cpu"}, alpha=0.6, draft_length=2)
    assert saved_profile("cpu") == (mine if has_one else made)


def test_a_speech_model_asks_for_audio(pair, tmp_path):
    from transformers import WhisperConfig

    WhisperConfig().save_pretrained(tmp_path)
    with pytest.raises(SpecplanError, match="--audio FILE"):
        specplan.validate(model=tmp_path, method="ngram", gpu=pair.profile)


@pytest.mark.parametrize(
    ("number", "why"), [(signal.SIGINT, "from the keyboard"), (signal.SIGTERM, "by SIGTERM")]
)
@pytest.mark.parametrize("batches", [[2], [1, 2]])
def test_a_signal_keeps_what_was_measured(cli, settings, pair, tmp_path, monkeypatch, number, why, batches):
    step, calls = decoder.Decoder.step, []

    def signalling(self):
        calls.append(self.options.batch)
        if calls.count(2) == 12:
            os.kill(os.getpid(), number)
        return step(self)

    monkeypatch.setattr(decoder.Decoder, "step", signalling)
    saved, before = tmp_path / "report.json", signal.getsignal(signal.SIGTERM)
    extra = {"alpha": 0.5, "draft_length": 2, "batch": ",".join(map(str, batches)), "output": saved}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    shown = cli("validate", *flags(settings | extra))
    signal.signal(signal.SIGINT, previous)
    report = Validation.parse(json.loads(saved.read_text()))
    assert (shown.code, why in shown.err, why in report.interrupted) == (2, True, True)
    assert "Batch 2" in shown.out
    assert [run.batch for run in report.runs] == batches
    assert (report.runs[-1].verdict, report.lossless) == (Verdict.INCONCLUSIVE, True)
    assert signal.getsignal(signal.SIGTERM) is before


def test_the_progress_line_says_that_acceptance_comes_from_the_built_in_prompts(cli, settings):
    shown = cli("validate", *flags(settings), "--draft-length", 1)
    assert "Measuring acceptance on 24 built-in prompts, as all of yours are timed" in shown.err


@pytest.mark.parametrize(
    ("busy", "acceptance", "verdict"),
    [
        ([], {"random_weights": True, "alpha": 1}, Verdict.REFUTED),
        (["Busy."], {"random_weights": True, "alpha": 1}, Verdict.INCONCLUSIVE),
        (["Busy."], {"alpha": 1}, Verdict.REFUTED),
    ],
)
def test_a_busy_machine_excuses_a_miss_in_cost_but_not_in_acceptance(
    settings, monkeypatch, busy, acceptance, verdict
):
    far_slower_than_predicted(monkeypatch)
    monkeypatch.setattr(BusyWatch, "warnings", lambda self: busy)
    report = specplan.validate(**settings, **acceptance, draft_length=4)
    assert (report.verdict, "Busy." in report.warnings) == (verdict, bool(busy))
    assert {run.verdict for run in report.runs} == {verdict}
    assert ("tokens a round" in report.reason) == ("random_weights" not in acceptance)


def test_a_busy_machine_refutes_nothing_at_a_length_that_only_shows_the_tile(settings, monkeypatch):
    monkeypatch.setattr("specplan.validation.local.forecast.default_lengths", lambda *_: [20])
    monkeypatch.setattr(BusyWatch, "warnings", lambda self: ["Busy."])
    far_slower_than_predicted(monkeypatch)
    report = specplan.validate(**settings | {"draft": settings["model"], "max_new_tokens": 45}, alpha=0.3)
    assert (report.verdict, "leaves out length 20" in report.reason) == (Verdict.INCONCLUSIVE, True)


def test_a_profile_of_a_busy_machine_refutes_no_cost(settings, pair, monkeypatch):
    far_slower_than_predicted(monkeypatch)
    monkeypatch.setattr(BusyWatch, "_cpu_warning", lambda self: "other programs used 2 of its 2 CPU cores")
    profile = load_profile(pair.profile)
    measured = profile.measurements.model_copy(update={"warnings": BusyWatch().warnings()})
    monkeypatch.setattr(BusyWatch, "warnings", lambda self: [])
    settings["gpu"] = profile.model_copy(update={"measurements": measured})
    report = specplan.validate(**settings, random_weights=True, alpha=1, draft_length=4)
    assert (report.verdict, "busy when it was profiled" in report.reason) == (Verdict.INCONCLUSIVE, True)


@pytest.mark.parametrize(
    ("profiled", "speed", "said"),
    [
        (40, lambda step: 44 if step < 8 else 37, None),
        (36.6, lambda step: 47 if step < 8 else 32.4, None),  # an idle virtual machine
        (40, lambda step: 10 if step == 3 else 40, None),
        (None, lambda step: 20, None),
        (
            None,
            lambda step: 40 if step < 8 else 20,
            "40.0 GB/s in the first half of the run, and at 20.0 GB/s",
        ),
        (40, lambda step: 20, "40.0 GB/s when it was profiled, and at 20.0 GB/s in this run"),
        (20, lambda step: 40, "run `specplan profile-gpu`"),
    ],
)
def test_a_machine_that_changed_speed_gives_no_verdict(settings, pair, monkeypatch, profiled, speed, said):
    step, played = decoder.Decoder.step, []

    def far_too_slow(self):
        played.append(self)
        return replace(step(self), time_s=1 + 999 * self.options.draft_length)

    timer = SimpleNamespace(prepare=lambda work: lambda: work.__self__.nbytes / speed(len(played)) / 1e9)
    monkeypatch.setattr(decoder.Decoder, "step", far_too_slow)
    monkeypatch.setattr(bandwidth, "timer_for", lambda device: timer)
    monkeypatch.setattr(bandwidth, "_PAUSE_S", 0)
    monkeypatch.setattr(BusyWatch, "warnings", lambda self: [])
    profile = load_profile(pair.profile)
    measured = profile.measurements.model_copy(update={"probed_bytes_per_s": profiled and profiled * 1e9})
    settings |= {"gpu": profile.model_copy(update={"measurements": measured}), "prompts": None}
    report = specplan.validate(
        **settings, random_weights=True, alpha=1, draft_lengths=2, timed_prompts=1, context=32
    )
    assert {report.verdict, report.runs[0].verdict} == {Verdict.INCONCLUSIVE if said else Verdict.REFUTED}
    assert (said or "we predicted") in report.reason


def test_a_long_draft_added_for_the_tile_is_judged_by_its_cost(settings, monkeypatch):
    real, step, cost = local.confirm, decoder.Decoder.step, {}

    def as_predicted(pair, prompts, forecasts, *rest):
        """Every round takes its predicted time. Only the tile's length misses, in acceptance."""
        [expected] = forecasts
        cost.update({one.options.draft_length: one.prediction.round_s for one in expected.trials})
        cost[0], tile = expected.step_s, expected.trials[-1]
        expected.trials[-1] = replace(tile, options=replace(tile.options, forced=Forced([1] * 9)))
        return real(pair, prompts, forecasts, *rest)

    monkeypatch.setattr(local, "confirm", as_predicted)
    monkeypatch.setattr(
        decoder.Decoder, "step", lambda self: replace(step(self), time_s=cost[self.options.draft_length])
    )
    usual = settings | {"random_weights": True, "alpha": 0.5, "tile": 36, "max_new_tokens": 30}
    report = specplan.validate(**usual)
    assert (report.runs[-1].draft_length, report.runs[-1].verdict) == (17, Verdict.REFUTED)
    assert report.verdict is Verdict.CONFIRMED
    assert "leaves out length 17" in report.reason
    assert specplan.validate(**usual, draft_lengths="1,17").verdict is Verdict.REFUTED


def test_both_sides_of_the_tile_give_a_step_and_the_kernel_is_named(settings, capsys):
    report = specplan.validate(**settings, alpha=0.5, tile=8, draft_lengths="3,4")
    [step] = report.tile_steps
    assert (step.tile_rows, step.group_size, step.draft_length) == (8, 2, 3)
    assert 0 < step.verify_s < 10 * report.runs[0].round_s
    print_validation(report)
    shown = " ".join(capsys.readouterr().out.split())
    assert "Length 3 is the longest that fits a tile of 8 rows" in shown
    assert report.attention_kernel in shown
    one_side = specplan.validate(**settings, alpha=0.5, tile=8, draft_lengths=3)
    assert not one_side.tile_steps
    assert any("--draft-lengths '3 4'" in text for text in one_side.assumptions)


@pytest.mark.parametrize("key", ["prompts", "baseline_from", "acceptance_from"])
def test_an_input_is_never_overwritten(settings, tmp_path, key):
    (path := tmp_path / "mine.json").write_text("mine")
    with pytest.raises(SpecplanError, match="would replace an input"):
        specplan.validate(**settings | {key: path}, output=path)
    assert path.read_text() == "mine"


def test_a_report_that_cannot_be_saved_is_still_returned(settings, tmp_path, monkeypatch):
    output, load = tmp_path / "report.json", local.load_models
    monkeypatch.setattr(local, "load_models", lambda *a, **k: output.mkdir() or load(*a, **k))
    with pytest.warns(UserWarning, match="not saved"):
        report = specplan.validate(**settings, alpha=0.5, draft_length=1, output=output)
    assert report.lossless


@pytest.mark.parametrize("on_servers", [False, True])
def test_a_flag_overrides_a_plans_acceptance(cli, pair, tmp_path, monkeypatch, on_servers):
    saved, models = tmp_path / "plan.json", {"model": pair.model, "draft": pair.draft}
    cli("recommend", *flags(models), "--accept-length", 2.5, "--draft-length", 4, "--output", saved)
    monkeypatch.setattr("specplan.validation.validate._run", lambda settings, *_, **__: settings)
    where = {"baseline_url": "http://127.0.0.1:1"} if on_servers else {}  # never contacted
    seen = specplan.validate(plan=saved, alpha=0.3, **where)
    assert (seen.alpha, seen.accept_length, seen.accept_length_at) == (0.3, None, None)
    seen = specplan.validate(plan=saved, accept_length_at=6, **where)
    assert (seen.accept_length, seen.accept_length_at) == (2.5, 6)


def test_help_shows_no_internal_default(cli):
    assert "Pydantic" not in cli("validate", "--help").out
