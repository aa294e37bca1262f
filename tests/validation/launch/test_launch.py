"""`validate --launch` from end to end, on a stand-in engine that runs as a real process."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.validation.launch.plan import plan_launches
from specplan.validation.server.timing import Waves
from specplan.validation.settings import ValidationSettings


def lengths(report):
    return [launch.draft_length for launch in report.launches]


def value(start, flag):
    return start["arguments"][start["arguments"].index(flag) + 1]


def followed(cli, run):
    """The plan that the page's last command gives."""
    return cli(
        *shlex.split(run.out.rpartition("\nspecplan ")[2].replace("\\\n", "")), "--format", "json"
    ).json


def cliff(length):
    return 1.1 + 0.06 * length + (1.5 if length > 3 else 0)


def dip(length):
    return 1.3 + 0.16 * length - (1.0 if length >= 8 else 0)


def loss(length):
    return 2 + 0.6 * length


def test_a_right_prediction_is_confirmed_and_its_profile_plans(stand_in, cli, tmp_path):
    saved, profile = tmp_path / "report.json", tmp_path / "fitted.yaml"
    plan = {key: stand_in.settings[key] for key in ("engine", "model", "draft", "gpu", "alpha")}
    run = cli("validate", *stand_in.flags(batch="1,2", output=saved, save_profile=profile))
    report = json.loads(saved.read_text())

    assert (run.code, report["verdict"], report["lossless"]) == (0, "confirmed", True)
    first = specplan.recommend(**plan, context=report["scenario"]["context"])
    assert [one["draft_length"] for one in report["launches"]] == [0, first.draft_length, 0]
    assert report["runs"][0]["predicted_speedup"] == pytest.approx(first.speedup)
    assert report["runs"][0]["measured_speedup"] == pytest.approx(
        stand_in.true_speedup(first.draft_length), rel=0.02
    )
    assert report["launches"][1]["kv_tokens"] == 400_000 - 1000 * first.draft_length
    assert report["acceptance"]["per_position"][:2] == pytest.approx([0.7, 0.49], abs=0.01)
    assert all(value(start, "--host") == "127.0.0.1" for start in stand_in.starts)
    assert all("Starting to load" in Path(one["log"]).read_text() for one in report["launches"])

    assert report["engine_settings"]["version"] == "vLLM 0.32.0"
    pasted = report["engine_settings"]["command"]
    assert pasted in run.out
    assert f'"num_speculative_tokens":{report["best_draft_length"]}' in pasted
    assert "--behaviour" in pasted
    assert "--port" not in pasted
    assert run.err.index("--speculative-config") < run.err.index("Launch 1")

    advised = followed(cli, run)
    assert (advised["draft_length"], advised["warnings"]) == (report["best_draft_length"], [])
    assert any("fitted to a deployment" in one for one in advised["assumptions"])

    fitted = plan | {"gpu": profile, "alpha": None, "acceptance_from": saved, "context": 115}
    for length in (2, 8):
        predicted = specplan.recommend(**fitted, draft_length=length).speedup
        assert predicted == pytest.approx(stand_in.true_speedup(length), rel=0.1)


@pytest.mark.parametrize(("curve", "best", "most"), [(cliff, 3, 4), (dip, 8, 7), (loss, 0, 4)])
def test_it_finds_the_best_length_where_the_prediction_is_wrong(stand_in, curve, best, most):
    stand_in.behave(curve)
    assert max(range(33), key=stand_in.true_speedup) == best
    report = specplan.validate(**stand_in.settings, max_launches=most)
    assert (report.verdict, report.best_draft_length) == ("refuted", best), lengths(report)
    assert f"draft length {report.launches[1].draft_length} " in report.reason
    assert ("--speculative-config" in report.engine_settings.command) == bool(best)


def test_drift_between_launches_widens_the_interval(stand_in):
    stand_in.behave(slowdown=1.15)
    report = specplan.validate(**stand_in.settings, draft_lengths=[5])
    assert lengths(report) == [0, 5, 0]
    assert report.drift == pytest.approx(1.15**2 - 1)
    low, high = report.runs[0].measured_range
    assert low < stand_in.true_speedup(5) / 1.15 < stand_in.true_speedup(5) * 1.15 < high
    assert report.verdict == "inconclusive"
    assert any("drifted by 32%" in warning for warning in report.warnings)


def test_a_changed_output_refutes(stand_in):
    stand_in.behave(words={"5": "ward "})
    report = specplan.validate(**stand_in.settings, draft_length=5, max_launches=2)
    assert (report.verdict, report.lossless) == ("refuted", False)
    assert (report.engine_settings, report.best_draft_length, report.fitted_profile) == (None, None, None)
    low, high = report.runs[0].measured_range
    assert high / low > 1.05**2  # the drift was not measured, so some is assumed


def test_a_load_test_is_staggered_distinct_and_judged_as_whole_requests(stand_in, tmp_path):
    shape = {"prompt_tokens": 3000, "output_tokens": 100, "batch": 4, "draft_length": 4}
    report = specplan.validate(**stand_in.settings, **shape, max_launches=2, output=tmp_path / "load.json")

    sent = [request for request in stand_in.requests(1) if request["max_tokens"] > 2]
    assert {request["max_tokens"] for request in sent} == {25, 50, 75, 100}
    assert all(request["ignore_eos"] for request in sent)
    assert len({request["messages"][0]["content"][:12] for request in sent}) == len(sent)
    (baseline,), (run,) = report.baselines, report.runs
    assert baseline.shape.prompt_tokens == pytest.approx(3000, rel=0.01)
    # The stand-in takes 0.3 s for a prompt, and 7 ms for each of 99 more tokens.
    assert baseline.step_s == pytest.approx((0.3 + 99 * 0.007) / 100, rel=0.01)
    assert run.measured_speedup == pytest.approx(0.993 / (0.3 + 0.693 / stand_in.true_speedup(4)), rel=0.03)
    plan = specplan.recommend(**report.scenario.model_dump(exclude_none=True))
    assert run.predicted_speedup == pytest.approx(plan.end_to_end.speedup)
    assert run.latency.predicted_time_per_token_s == pytest.approx(plan.end_to_end.time_per_token_s)
    assert specplan.calibrate(from_validation=tmp_path / "load.json").engine_fits[0].draft_lengths == [4]


def test_traffic_gives_the_lengths(stand_in, tmp_path):
    log = tmp_path / "traffic.jsonl"
    pairs = [(200, 20), (1000, 60)] * 20
    log.write_text("".join(json.dumps({"prompt_tokens": p, "completion_tokens": o}) + "\n" for p, o in pairs))
    report = specplan.validate(**stand_in.settings, traffic=log, max_launches=2)
    timed = stand_in.requests(0)[-8:]
    seen = {(round(len(one["messages"][0]["content"]) / 4, -2), one["max_tokens"]) for one in timed}
    assert seen == set(pairs)
    assert timed == stand_in.requests(1)[-8:]
    assert report.baselines[0].shape.output_tokens == 40


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_random_weights_start_from_configs_with_forced_acceptance(stand_in, engine):
    settings = stand_in.settings | {"engine": engine, "draft": None, "method": "eagle3", "draft_length": 3}
    with pytest.raises(SpecplanError, match="needs a tokenizer"):
        specplan.validate(**settings, random_weights=True)
    settings["server_args"] += ["--tokenizer-path", "some/tokenizer"]
    stand_in.behave(words={"0": "", "3": ""})  # a random model's tokens may have no text
    report = specplan.validate(**settings, random_weights=True, max_launches=2)

    assert (report.acceptance_origin, report.lossless, report.acceptance) == ("forced", None, None)
    assert report.runs[0].measured_speedup == pytest.approx(stand_in.true_speedup(3), rel=0.02)
    plain, drafting = stand_in.starts
    assert value(plain, "--load-format") == value(drafting, "--load-format") == "dummy"
    if engine == "vllm":
        config = json.loads(value(drafting, "--speculative-config"))
        head, forced = config["model"], config["synthetic_acceptance_length"]
    else:
        head = value(drafting, "--speculative-draft-model-path")
        forced = float(drafting["environment"]["SGLANG_SIMULATE_ACC_LEN"])
    assert forced == pytest.approx(1 + 0.7 + 0.49 + 0.343)
    plan = {key: settings[key] for key in ("model", "gpu", "alpha", "draft_length")}
    assert specplan.recommend(**plan, draft=head).speedup == pytest.approx(
        specplan.recommend(**plan, method="eagle3").speedup
    )
    assert "dummy" not in report.engine_settings.command


def test_the_advice_after_random_weights_works(stand_in, cli):
    arguments = [*stand_in.settings["server_args"], "--tokenizer", "some/tokenizer"]
    run = cli("validate", *stand_in.flags(random_weights=True, server_args=arguments, max_launches=2))
    assert followed(cli, run)["scenario"]["alpha"] == 0.7


def test_a_miss_in_a_typical_acceptance_says_so(stand_in):
    stand_in.behave(alpha=0.45)
    report = specplan.validate(**stand_in.settings | {"alpha": None}, max_launches=2)
    assert (report.verdict, report.runs[0].error > 0.3) == ("inconclusive", True)
    assert "only the acceptance missed. It was a typical figure" in report.reason


def test_a_flag_that_cannot_be_costed_refutes_nothing(stand_in):
    stand_in.behave(loss)
    arguments = [*stand_in.settings["server_args"], "--enforce-eager"]
    report = specplan.validate(**stand_in.settings | {"server_args": arguments}, max_launches=2)
    assert (report.verdict, report.best_draft_length) == ("inconclusive", 0)
    assert report.reason.endswith("cannot predict the cost of --enforce-eager.")


@pytest.mark.parametrize(
    ("engine", "arguments", "meant"),
    [
        ("vllm", "--tensor-parallel-size 4 --quantization fp8", {"tp": 4, "weight_dtype": "fp8"}),
        ("vllm", "-tp=2 --kv_cache_dtype fp8_e4m3 --dtype half", {"tp": 2, "kv_dtype": "fp8"}),
        ("vllm", "--dtype float32 --kv-cache-dtype auto", {"weight_dtype": "fp32"}),
        ("vllm", "-tp 2 --enable-expert-parallel", {"tp": 2, "ep": 2}),
        ("sglang", "--tp 2 --mem-fraction-static 0.7", {"tp": 2, "memory_fraction": 0.7}),
        ("trtllm", "--tp_size 2", {"tp": 2}),
        ("llama.cpp", "-ngl 20 -ctk q8_0 -ctv q8_0", {"gpu_layers": 20, "kv_dtype": "q8_0"}),
    ],
)
def test_server_args_are_part_of_the_prediction(stand_in, engine, arguments, meant):
    settings = stand_in.settings | {"engine": engine, "dry_run": True, "server_args": None}
    theirs, ours = (
        specplan.validate(**settings | {"server_args": arguments}),
        specplan.validate(**settings, **meant),
    )
    assert (theirs.scenario, theirs.estimates) == (ours.scenario, ours.estimates)
    assert theirs.estimates != specplan.validate(**settings).estimates
    assert theirs.launches[0].command.count("-size ") <= 1


def test_one_failure_is_told_once(stand_in, cli):
    stand_in.behave(faults={"6": "dies loading", "3": "dies loading"})
    run = cli("validate", *stand_in.flags(draft_length=6))
    assert (run.code, (run.out + run.err).count("OutOfMemoryError")) == (2, 1)
    assert "again" not in run.err


def test_tensorrt_llm_gets_its_settings_file_and_is_read_at_its_own_path(stand_in):
    stand_in.behave(owner="tensorrt_llm")
    report = specplan.validate(**stand_in.settings | {"engine": "trtllm"}, draft_length=3, max_launches=2)
    for start in stand_in.starts:
        assert "return_perf_metrics: true" in Path(value(start, "--config")).read_text()
    assert report.runs[0].acceptance.per_position == pytest.approx([0.7, 0.49, 0.343], abs=0.01)


def test_a_server_that_dies_while_loading_is_explained(stand_in, cli):
    stand_in.behave(faults={"0": "dies loading"})
    run = cli("validate", *stand_in.flags())
    assert run.code == 2
    said = " ".join(run.err.split())
    assert "exited with status 3. Its log says: torch.OutOfMemoryError: Tried 2.00 GiB" in said
    assert "raise --tp" in said
    assert len(stand_in.starts) == 1


def test_a_server_that_is_never_ready_is_stopped(stand_in):
    stand_in.behave(faults={"0": "never ready"})
    with pytest.raises(SpecplanError, match=r"was still .* after 0.3 s.*--startup-timeout-s"):
        specplan.validate(**stand_in.settings, startup_timeout_s=0.3)


def test_a_failure_at_one_length_keeps_the_others(stand_in, cli, tmp_path):
    stand_in.behave(faults={"6": "dies serving"}, dies_after=3)
    page = tmp_path / "report.html"
    run = cli("validate", *stand_in.flags(draft_length=6, max_launches=3, output=page, format="json"))
    assert run.code == 0
    assert [(one["draft_length"], bool(one["failure"])) for one in run.json["launches"]] == [
        (0, False),
        (6, True),
        (3, False),
    ]
    assert run.json["best_draft_length"] == 3
    assert "illegal memory access" in page.read_text()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_specplan(stand_in, stop):
    stand_in.behave(faults={"0": "hangs"})
    command = [sys.executable, "-m", "specplan", "validate", *stand_in.flags()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for((stand_in.folder / "hanging").exists)
        assert len(stand_in.survivors()) == 2
        process.send_signal(stop)
    if stop == signal.SIGKILL:
        wait_for(lambda: not stand_in.survivors())
    else:
        assert (process.returncode, stand_in.survivors()) == (128 + stop, [])


def test_a_dry_run_starts_and_writes_nothing(stand_in, cli, specplan_home):
    arguments = ["--api-key", "sk-secret", "--note", "'a b; $(c)'"]
    run = cli("validate", *stand_in.flags(dry_run=True, server_command="vllm", server_args=arguments))
    assert run.code == 0
    assert run.out.count("vllm serve ") == 2
    assert """--api-key "${API_KEY:?}" --note 'a b; $(c)' --host 127.0.0.1 --port""" in run.out
    assert not list(specplan_home.iterdir())


@pytest.mark.parametrize(
    ("engine", "given", "start"),
    [
        ("vllm", "/env/bin/vllm", "/env/bin/vllm serve /"),
        ("vllm", "uv run vllm serve", "uv run vllm serve /"),
        ("sglang", "/env/bin/python3", "/env/bin/python3 -m sglang.launch_server --model-path"),
        ("sglang", "/env/bin/sglang", "/env/bin/sglang serve --model-path"),
        ("sglang", "sglang serve", "sglang serve --model-path"),
        ("llama.cpp", "build/bin/llama-server", "build/bin/llama-server -m"),
    ],
)
def test_server_command_replaces_the_program(stand_in, engine, given, start):
    changes = {"engine": engine, "server_command": given, "dry_run": True}
    assert specplan.validate(**stand_in.settings | changes).launches[0].command.startswith(start)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engine": None}, "which engine to start"),
        ({"engine": "transformers", "draft": None, "method": "ngram"}, "cannot start transformers"),
        ({"server_command": "no-such-engine"}, "no program named no-such-engine"),
        ({"server_args": "--port=8000"}, "free loopback port"),
        ({"server_args": "'unclosed"}, "cannot be split"),
        ({"server_args": "--speculative_config.num_speculative_tokens 2"}, "plain server too"),
        ({"server_args": "-tp 2", "tp": 4}, "has -tp 2, but --tp is 4"),
        ({"weight_dtype": "int4"}, "Give --model a checkpoint in int4"),
        ({"launch": None}, "add --launch"),
        ({"baseline_from": "plain.json"}, "starts its own servers"),
        ({"draft": None, "method": "eagle3"}, "give it as --draft"),
        ({"draft_lengths": [1, 2, 3], "max_launches": 3}, "need 4 launches"),
        ({"batch": 512, "context": "64k", "tp": 1}, "do not fit"),
        ({"engine": "llama.cpp", "random_weights": True}, "with random weights"),
    ],
)
def test_what_cannot_work_is_refused_before_any_launch(stand_in, changes, message):
    with pytest.raises(SpecplanError, match=message):
        specplan.validate(**stand_in.settings | changes)
    assert not stand_in.starts


def test_the_profile_never_replaces_an_input(stand_in):
    with pytest.raises(SpecplanError, match="is also an input"):
        specplan.validate(**stand_in.settings, save_profile=stand_in.settings["prompts"])


def test_a_context_pads_the_prompts_and_tools_are_sent(stand_in, tmp_path):
    prompts, tools = tmp_path / "tools.jsonl", [{"type": "function", "function": {"name": "weather"}}]
    prompts.write_text(json.dumps({"messages": [{"role": "user", "content": "Rain?"}], "tools": tools}))
    report = specplan.validate(**stand_in.settings | {"prompts": prompts}, context=4000, max_launches=2)
    assert report.baselines[0].context == pytest.approx(4000, rel=0.02)
    last = stand_in.requests(1)[-1]
    assert last["tools"] == tools
    assert last["messages"][0]["content"].endswith("Rain?")


@pytest.mark.parametrize("load", [{"context": 48_000}, {"prompt_tokens": 47_000, "output_tokens": 2000}])
def test_a_launch_on_a_full_card_asks_for_no_more_cache_than_fits(examples, load):
    given = {"model": examples / "llama-3.1-8b.json", "gpu": "3060", "method": "ngram", "draft_length": 3}
    room = specplan.recommend(**given, **load).memory.kv_tokens
    assert 48_000 < room < 1.1 * 48_000
    plan = plan_launches(ValidationSettings.parse(given | load | {"launch": True, "dry_run": True}))
    cache = int(value({"arguments": plan.commands.to_launch(3).arguments}, "-c"))
    assert 1.1 * plan.requests.longest_tokens < cache <= room + 256  # llama.cpp pads it to that


def test_a_drafter_that_is_not_here_is_asked_for_before_any_launch(stand_in):
    flags = json.dumps({"method": "eagle3", "model": "/x/head", "num_speculative_tokens": 2})
    deployment = f"vllm serve {stand_in.settings['model']} -sc '{flags}'"
    with pytest.raises(SpecplanError, match="--draft"):
        specplan.validate(**stand_in.settings | {"draft": None, "deployment": deployment})
    assert not stand_in.starts


def test_batch_sizes_that_want_other_lengths_get_a_schedule(stand_in, monkeypatch):
    measure = Waves.measure

    def slower_when_busy(waves, server, batch, plain):
        timing = measure(waves, server, batch, plain)
        factor = 3 if batch > 1 and timing.tally.drafted else 1
        return timing.model_copy(update={"samples_s": [factor * one for one in timing.samples_s]})

    monkeypatch.setattr(Waves, "measure", slower_when_busy)
    report = specplan.validate(**stand_in.settings, batch=[1, 4], draft_length=4, max_launches=2)
    assert [(one.batch, one.draft_length) for one in report.best_lengths] == [(1, 4), (4, 0)]
    assert '"num_speculative_tokens_per_batch_size":[[1,2,4],[3,4,0]]' in report.engine_settings.command
