"""Against a real vLLM on the CPU, started with our own exported flags. Run with scripts/test-vllm.

Each server takes minutes to start. With SAVE_FIXTURES set to a folder, its logs and metrics are saved there.
"""

import os
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import specplan
from specplan import SpecplanError
from specplan.engines.http import fetch_lines
from specplan.engines.plan import DraftRange
from specplan.engines.readers.acceptance import read_acceptance
from specplan.validation.launch.checkpoints import stage
from specplan.validation.launch.plan import plan_launches
from specplan.validation.launch.process import running
from specplan.validation.prompts import read_prompts
from specplan.validation.server.client import connect
from specplan.validation.server.measure import pooled, run_wave
from specplan.validation.settings import ValidationSettings

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_CPU = "--enforce-eager --max-model-len 1024 --max-num-seqs 8 --dtype float32"
START_S = 900


@pytest.fixture
def settings():
    return {
        "launch": True,
        "engine": "vllm",
        "model": MODEL,
        "gpu": "l4",  # the timings are not judged here, so any profile serves
        "max_new_tokens": 24,
        "server_command": [os.environ["VLLM"]],
        "server_args": ON_A_CPU,
        "timeout_s": 600,
    }


@pytest.fixture
def keep(tmp_path):
    def save(name, text):
        """Without this machine's paths."""
        if folder := os.environ.get("SAVE_FIXTURES"):
            text = re.sub(r"/[^\s\"']*/site-packages/", "site-packages/", text)
            environment = Path(os.environ["VLLM"]).parent.parent
            places = {tmp_path: "tmp", environment: "venv", environment.resolve(): "venv", Path.home(): "~"}
            for place, name_for_it in ({sys.base_prefix: "python"} | places).items():
                text = text.replace(str(place), name_for_it)
            Path(folder, name).write_text(text.replace(f"{tempfile.gettempdir()}/", "tmp/"))

    return save


@contextmanager
def serving(plan, command, log):
    log.unlink(missing_ok=True)
    with running(command, log) as process:
        try:
            process.wait_until_ready("vLLM", plan.commands.launcher.stages, START_S)
        except SpecplanError as error:
            pytest.fail(process.explain(error))
        yield process


def test_launch_with_ngram(settings, keep, tmp_path):
    prompts = tmp_path / "prompts.txt"
    counting = "one two three four five six seven eight nine ten. " * 2
    prompts.write_text("".join(f"{verb}: {counting}\n" for verb in ("Repeat", "Copy", "Say", "Write again")))
    report = specplan.validate(
        **settings, method="ngram", prompts=prompts, draft_length=3, max_launches=2, launch_dir=tmp_path
    )
    plain, drafting = report.launches
    keep("plain.log", Path(plain.log).read_text())
    keep("ngram.log", Path(drafting.log).read_text())

    assert report.interrupted is None
    (run,) = report.runs
    assert (run.draft_length, report.lossless) == (3, True)
    assert 1 < run.accept_length <= 4
    # 1 GiB of cache, and 30 layers of 3 key and 3 value heads of 64 numbers in 4 bytes, in whole blocks.
    assert plain.kv_tokens == pytest.approx(2**30 / (30 * 6 * 64 * 4), rel=0.01)
    assert report.engine_settings.command.endswith(ON_A_CPU)


def test_a_draft_model_follows_a_schedule_and_our_readers_agree(settings, keep, tmp_path):
    given = settings | {"draft": MODEL, "batch": 4, "launch_dir": tmp_path}
    plan = plan_launches(ValidationSettings.parse(given))
    schedule = plan.commands.to_paste([DraftRange(1, 1, 4), DraftRange(2, 4, 2)])
    command = plan.commands.to_launch(4)
    arguments = list(command.arguments)
    arguments[arguments.index("--speculative-config") + 1] = schedule.text
    log, metrics, prompts = tmp_path / "schedule.log", tmp_path / "metrics.txt", read_prompts(None)
    with serving(plan, replace(command, arguments=arguments), log) as process:
        server = connect(process.url, plan.settings)
        alone, together = run_wave(server, prompts[:1]), run_wave(server, prompts[1:5])
        run_wave(server, prompts[5:6])  # enough rounds at the longer length for the readers to take
        metrics.write_text("\n".join(fetch_lines(f"{process.url}/metrics", 60, is_engine=True)) + "\n")
        time.sleep(12)  # it logs its counts every 10 s
    keep("schedule.log", log.read_text())
    keep("schedule-metrics.txt", metrics.read_text())

    assert alone.tally.drafted / alone.tally.rounds == pytest.approx(4, abs=0.4)
    assert together.tally.drafted / together.tally.rounds == pytest.approx(2, abs=0.6)
    total = pooled([alone, together])
    assert total.accepted > 0.9 * total.drafted  # the drafter is the target itself
    logged, counted = read_acceptance(str(log)), read_acceptance(str(metrics))
    assert logged.accepted_per_drafted == pytest.approx(counted.accepted_per_drafted, abs=0.05)
    assert logged.kv_tokens == pytest.approx(counted.kv_tokens, rel=0.01)


@pytest.fixture
def untrained(settings, tmp_path):
    """An EAGLE-3 head that has no config, for a target that has only one."""
    from huggingface_hub import hf_hub_download

    design = tmp_path / "design.json"
    design.write_text(Path(hf_hub_download(MODEL, "config.json")).read_text())
    given = settings | {"model": design, "method": "eagle3", "random_weights": True, "launch_dir": tmp_path}
    given["server_args"] += f" --tokenizer {MODEL}"
    plan = plan_launches(ValidationSettings.parse(given))
    stage(plan.configs, plan.folder)
    return plan


def test_eagle3_serves_from_configs_alone(untrained, keep, tmp_path):
    unforced = replace(
        untrained.commands, settings=untrained.settings.model_copy(update={"random_weights": False})
    )
    command = unforced.to_launch(3)
    command = replace(command, arguments=[*command.arguments, "--load-format", "dummy"])
    with serving(untrained, command, tmp_path / "eagle3.log") as process:
        server = replace(connect(process.url, untrained.settings), ignores_eos=True)
        wave = run_wave(server, read_prompts(None)[:2])
    keep("eagle3.log", process.log.path.read_text())

    assert [reply.tokens for reply in wave.replies] == [24, 24]
    assert wave.tally.drafted / wave.tally.rounds == pytest.approx(3, abs=0.3)


def test_forced_acceptance_is_taken_and_its_failure_on_a_cpu_is_explained(untrained, keep, tmp_path):
    with serving(untrained, untrained.commands.to_launch(3), tmp_path / "forced.log") as process:
        with pytest.raises(SpecplanError) as raised:
            run_wave(
                replace(connect(process.url, untrained.settings), ignores_eos=True), read_prompts(None)[:1]
            )
        explanation = process.explain(raised.value)
    keep("forced.log", process.log.path.read_text())

    assert "This build cannot force acceptance" in explanation


def test_a_patched_script_drafts_the_planned_length(patch_and_restart):
    script = f"""#!/bin/sh
exec {os.environ["VLLM"]} serve {MODEL} {ON_A_CPU} \\
    --speculative-config '{{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3}}' \\
    --host 127.0.0.1 --port $PORT
"""
    plan, lengths = patch_and_restart(script, START_S, gpu="l4", draft_length=2)
    assert plan.current.draft_length == 5
    assert lengths == pytest.approx([5, 2], rel=0.2)  # the end of a reply cuts a draft short
