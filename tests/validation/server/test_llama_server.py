"""Against a real llama-server, started with our own exported flags. Run with scripts/test-server."""

import json
import re

import pytest

import specplan
from specplan import SpecplanError
from specplan.engines.readers.acceptance import read_acceptance

pytestmark = pytest.mark.server

KEY = "sk-test-4f9a"
COPYING = "Repeat: " + "one two three four five six seven eight nine ten. " * 2


@pytest.fixture(scope="module")
def llama():
    from benchmarks import llama_server

    assert llama_server.find_server(), "There is no llama-server: run scripts/test-server."
    return llama_server


@pytest.fixture(scope="module")
def models(llama):
    """The drafter is the target at 4 bits, so that it is often right and often wrong."""
    try:
        return {
            "model": llama.convert(llama.SMALL_MODEL, "Q8_0"),
            "draft": llama.convert(llama.SMALL_MODEL, "Q4_0"),
            "gpu": "l4",  # the timings are not judged here, so any profile serves
        }
    except OSError as error:
        pytest.skip(f"needs {llama.SMALL_MODEL} from the hub: {error}")


@pytest.fixture
def serve(llama, tmp_path):
    def start(settings, *extra):
        command = specplan.recommend(engine="llama.cpp", **settings).engine_settings.command
        # Its threads spin while they wait for each other, which crawls on a busy machine.
        return llama.serve(command, tmp_path / f"{settings['draft_length']}.log", "--threads", "1", *extra)

    return start


def flags(**settings):
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]


def test_from_exported_flags_to_a_calibrated_plan(models, serve, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPLAN_API_KEY", KEY)
    prompts, saved, fitted = (tmp_path / name for name in ("prompts.txt", "report.json", "fitted.yaml"))
    prompts.write_text("Explain tides.\nWhat is a compiler?\nDescribe Paris.\nWhy is the sky blue?\n")
    with (
        serve(models | {"draft_length": 0, "batch": 2}, "--api-key", KEY) as plain,
        serve(models | {"draft_length": 3, "batch": 2}, "--api-key", KEY) as drafting,
    ):
        urls = {"baseline_url": plain, "speculative_url": drafting}
        run = cli(
            "validate",
            *flags(**models, **urls, prompts=prompts, batch=2, max_new_tokens=10, output=saved),
        )
        monkeypatch.setenv("SPECPLAN_API_KEY", "wrong")
        with pytest.raises(SpecplanError, match=r"HTTP 401.*SPECPLAN_API_KEY"):
            specplan.validate(**models, **urls)

    assert run.code in (0, 1), run.err
    assert KEY not in run.out + run.err + saved.read_text()
    report = json.loads(saved.read_text())
    assert (report["scenario"]["engine"], report["lossless"]) == ("llama.cpp", True)
    assert [(one["batch"], one["draft_length"]) for one in report["runs"]] == [(2, 3)]
    assert all(1.2 < one["accept_length"] < 4 for one in report["runs"])
    assert "Tides" not in str(report)

    logged = read_acceptance(str(tmp_path / "3.log"))
    assert logged.accepted_per_drafted == pytest.approx(report["acceptance"]["accepted_per_drafted"], abs=0.2)
    assert 2.5 < logged.draft_length <= 3

    assert cli("calibrate", "--from-validation", saved, "--output", fitted).code == 0
    plan = specplan.recommend(**models | {"gpu": fitted}, engine="llama.cpp", acceptance_from=saved)
    assert any("fitted to a deployment" in assumption for assumption in plan.assumptions)


def test_ngram_lookups_one_server_at_a_time(models, serve, tmp_path):
    prompts, saved = tmp_path / "prompts.txt", tmp_path / "baseline.json"
    prompts.write_text(COPYING)
    plan = models | {"draft": None, "method": "ngram"}
    load = plan | {"prompts": prompts, "max_new_tokens": 16}
    with serve(plan | {"draft_length": 0}) as url:
        specplan.validate(**load, baseline_url=url, output=saved)
    with serve(plan | {"draft_length": 2}) as url:
        report = specplan.validate(**load, speculative_url=url, baseline_from=saved)

    (run,) = report.runs
    assert (run.draft_length, report.lossless) == (2, True)
    assert 0 < run.acceptance.drafting_share < 1
    log = (tmp_path / "2.log").read_text()
    requests = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) accepted / +(\d+) generated", log)]
    accepted, drafted = map(sum, zip(*requests, strict=True))
    assert read_acceptance(str(tmp_path / "2.log")).accepted_per_drafted == accepted / drafted


@pytest.fixture
def launch(llama, models, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Explain tides.\nWhat is a compiler?\n")
    program = {"server_command": [llama.find_server()], "server_args": "--threads 1"}
    return models | program | {"launch": True, "prompts": prompts}


def test_launch_starts_both_servers_and_reads_their_capacity_and_acceptance(launch):
    itself = {"draft": launch["model"]}  # a generic build runs 4-bit weights several times slower
    report = specplan.validate(**launch | itself, draft_length=2, max_new_tokens=8, max_launches=2)
    assert (report.interrupted, report.lossless, report.scenario.engine) == (None, True, "llama.cpp")
    assert [(one.draft_length, one.failure) for one in report.launches] == [(0, None), (2, None)]
    assert all(one.kv_tokens >= 2048 for one in report.launches)
    assert 1.2 < report.runs[0].accept_length <= 3
    assert report.engine_settings.command.endswith("--threads 1")


def test_launch_under_load_sends_requests_of_the_given_shape(launch):
    shape = {"prompt_tokens": 48, "output_tokens": 3, "batch": 2, "method": "ngram", "draft": None}
    report = specplan.validate(**launch | shape, draft_length=2, max_launches=2)
    assert report.interrupted is None
    assert report.baselines[0].shape.prompt_tokens == pytest.approx(48, rel=0.15)
    assert report.baselines[0].shape.output_tokens == 3
    assert report.runs[0].latency.time_to_first_token_s > 0


def test_a_flag_that_the_server_refuses_is_quoted_from_its_log(launch):
    with pytest.raises(SpecplanError, match=r"(?s)invalid argument: --no-such-flag.*Check --server-args"):
        specplan.validate(**launch | {"server_args": "--no-such-flag"})


def test_a_patched_script_drafts_the_planned_length(llama, models, patch_and_restart):
    script = f"""#!/bin/sh
MODEL={models["model"]}
TOKENS=5
exec {llama.find_server()} -m "$MODEL" -md "$MODEL" --spec-type draft-simple \\
    --spec-draft-n-max $TOKENS --spec-draft-p-min 0 \\
    -c 512 -np 1 --threads 1 --metrics --no-warmup --host 127.0.0.1 --port $PORT
"""
    plan, (before, after) = patch_and_restart(script, 120, gpu="l4", draft_length=2)
    assert (plan.current.draft_length, "+TOKENS=2\n" in plan.diff) == (5, True)
    assert (before, after) == pytest.approx((5, 2), rel=0.2)  # the end of a reply cuts a draft short


def test_an_app_is_timed_on_llama_server_and_gets_its_own_settings(launch, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")  # LM Studio has no setting for the flag
    app = {"engine": "lmstudio", "draft": launch["model"], "draft_lengths": [2], "max_new_tokens": 12}
    report = specplan.validate(**launch | app | {"server_args": []}, max_launches=2)
    assert report.engine_settings.command.startswith("lms load ")
    fitted = {"gpu": report.fitted_profile, "acceptance_from": report.saved_acceptance, "draft_length": 2}
    plan = specplan.recommend(**report.scenario.model_dump(exclude_none=True) | fitted | {"alpha": None})
    assert plan.scenario.engine == "lmstudio"
    assert plan.baseline_step_s == pytest.approx(report.baselines[0].step_s, rel=0.3)


def test_a_launch_runs_the_gate_and_counts_its_steps(launch):
    itself = {"draft": launch["model"]}  # so only the gate ends a draft
    report = specplan.validate(
        **launch | itself, p_min=0.7, draft_length=6, max_new_tokens=12, max_launches=2
    )
    assert "--spec-draft-p-min 0.7" in report.launches[1].command
    (run,) = report.runs
    assert (run.draft_length, run.acceptance.p_min, run.acceptance.gated_length) == (6, 0.7, 6)
    assert 1 < run.accept_length < 5
