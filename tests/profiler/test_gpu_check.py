"""`scripts/gpu-check`, rehearsed on the pretend card."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from specplan.hardware.busy import BusyWatch
from specplan.hardware.catalogue import load_profile
from specplan.profiler import experts, measure
from tests.pretend_card import PretendCard

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "scripts/gpu_check.py"))


def gpu_check(*arguments, folder, **environment):
    """With a Python outside any virtual environment, which finds its packages only on PYTHONPATH."""
    bare = {
        "PYTHON": str(Path(sys.executable).resolve()),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    command = [ROOT / "scripts/gpu-check", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | bare | environment, capture_output=True, text=True
    )


@pytest.mark.pretend_card
def test_the_whole_check_runs_at_toy_sizes(tmp_path, specplan_home, monkeypatch, capsys):
    """Its parts run in this process, since starting torch for each would take most of a minute."""

    def python(arguments, limit_s):
        kind, program, *rest = arguments
        if program == "pytest":
            return int("tests/runner/test_triton_kernels.py" not in rest), "", ""
        monkeypatch.setattr(sys, "argv", [kind, *rest])
        with pytest.raises(SystemExit) as stop:
            exec(program, {}) if kind == "-c" else runpy.run_module(program, run_name="__main__")
        return stop.value.code or 0, *capsys.readouterr()

    pytest.importorskip("triton")
    monkeypatch.setattr(measure, "sizes_for", None)  # the rehearsal replaces it, and this puts it back
    monkeypatch.setattr(experts, "_ROWS", (1, 4))
    monkeypatch.setattr(BusyWatch, "warnings", lambda self: [])
    check = SCRIPT["Check"](tmp_path, toy=True, time_scale=1)
    check.python = python
    with PretendCard().plugged_in():
        report = check.run("rehearsal", tmp_path).read_text(encoding="utf-8")
    assert report.count("| ran |") == 5, report
    assert "not measured" not in report.partition("## Profile")[0]
    assert "| batch 2, context 128 | 7 to 8 |" in report  # 128 rows hold 8 tokens of 16 heads
    assert "| an MoE, batch 1 | 15 |" in report
    assert "| specplan's Triton experts |" in report
    assert load_profile(tmp_path / "gpu-rehearsal-profile.json").measurements.attention.lighter_loads
    assert check.environment["SPECPLAN_HOME"] != str(specplan_home)


def test_with_no_gpu_it_exits_with_2(tmp_path):
    done = gpu_check("--output", "out", folder=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "needs a GPU" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_it_goes_on_past_failed_parts_and_writes_as_it_goes(tmp_path):
    check, report, seen = SCRIPT["Check"](tmp_path, toy=False, time_scale=1), tmp_path / "gpu-h100.md", []

    def crash(arguments, limit_s):
        seen.append(report.read_text().count("| failed: exit code 1 |") if report.exists() else 0)
        return 1, "", "Traceback\nCUDA out of memory"

    check.python = crash
    assert check.run("NVIDIA H100", tmp_path) == report
    assert seen == [0, 1, 2, 3, 4, 5, 6]
    assert report.read_text().count("CUDA out of memory") == 7
    assert "--batch 32 --context 8192 --draft-lengths 3,31,32" in report.read_text()
    assert report.read_text().count("--gpu 'NVIDIA H100'") == 4  # with no profile, the shipped one predicts


def test_the_limits_add_up_to_under_nine_minutes():
    limits_s = [SCRIPT[f"{part}_S"] for part in ("PROFILE", "KERNELS", *["VALIDATION"] * 4, "TESTS", "GRACE")]
    assert sum(limits_s) < 9 * 60


def test_a_part_that_hangs_is_stopped(tmp_path):
    check = SCRIPT["Check"](tmp_path, toy=True, time_scale=1)
    check.part("Hang", "sleep", ["-c", "import time; time.sleep(600)"], allowed_s=0.1)
    assert [part.failure for part in check.parts] == ["ran out of time"]


def test_a_plain_steps_bytes_are_llamas_published_size(examples):
    config = json.loads((examples / "llama-3.1-8b.json").read_text())
    weights, cache = 2 * (8_030_261_248 - 128_256 * 4096), 2048 * 128 * 1024  # 128 KiB for each token
    assert SCRIPT["step_bytes"](config, 1, 2048) == pytest.approx(weights + cache, rel=1e-4)
