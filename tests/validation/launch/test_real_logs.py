"""Our readers on what a real vLLM wrote. scripts/test-vllm made these files, on a CPU."""

import io
from pathlib import Path

import pytest

from specplan.core.names import EngineName
from specplan.engines.launcher import get_launcher
from specplan.engines.readers.acceptance import read_acceptance
from specplan.engines.readers.table import ENGINE_FORMATS
from specplan.engines.vllm.readers import VllmLog
from specplan.validation.launch.log import ServerLog, copy_output

FIXTURES = Path(__file__).parents[2] / "fixtures" / "vllm-cpu"


def logged_acceptance(name):
    reader = VllmLog()
    for line in ServerLog(FIXTURES / name).lines():
        reader.read(line)
    return reader.acceptance(name, None)


@pytest.mark.parametrize("stamp", ["", "0.01.200.300 E "])
def test_every_line_of_a_reply_that_llama_cpp_quotes_stays_out_of_its_log(tmp_path, stamp):
    quoting = f"{stamp}srv    send_error: error: Failed to parse input at pos 3: my\n\nsalary\nis low\n"
    after = f"{stamp}slot      release: id 0 | stop processing\n     total time = 9 ms\n"
    copy_output(io.BytesIO((quoting + after).encode()), (tmp_path / "log").open("wb"))
    assert (tmp_path / "log").read_text() == f"{quoting.partition('my')[0]}...\n{after}"


def test_the_stages_of_a_start_come_in_order(tmp_path):
    growing, seen = ServerLog(tmp_path / "growing.log"), []
    lines = ServerLog(FIXTURES / "plain.log").lines()[:80]
    for count in range(len(lines)):
        growing.path.write_text("\n".join(lines[:count]))
        seen.append(growing.progress(get_launcher(EngineName.VLLM).stages))
    assert list(dict.fromkeys(stage for stage, _ in seen)) == [
        None,
        "starting the engine",
        "loading the weights",
        "allocating the KV cache",
        "starting the API server",
    ]
    assert ("loading the weights", 1.0) in seen


def test_a_draft_model_as_large_as_the_target_halves_the_cache():
    pattern = ENGINE_FORMATS[EngineName.VLLM].kv_capacity
    assert ServerLog(FIXTURES / "plain.log").number(pattern) == 23_296
    assert ServerLog(FIXTURES / "schedule.log").number(pattern) == 11_648
    assert read_acceptance(str(FIXTURES / "schedule-metrics.txt")).kv_tokens == 11_648


def test_a_schedule_is_read_as_a_perfect_drafter_at_two_lengths():
    """The drafter was the target itself. This release's metrics do not count drafts by position."""
    logged = logged_acceptance("schedule.log")
    assert logged.per_position == [1, 1, 1, 1]
    assert [tuple(point) for point in logged.by_draft_length] == [(2, 3), (4, 5)]
    counted = read_acceptance(str(FIXTURES / "schedule-metrics.txt"))
    assert counted.accepted_per_drafted == 1
    assert any("deep positions look too poor" in warning for warning in counted.warnings)


def test_most_steps_of_a_lookup_have_no_draft():
    logged = logged_acceptance("ngram.log")
    assert logged.accepted_per_drafted == pytest.approx(12 / 18)
    assert logged.drafting_share < 0.2


def test_a_warning_is_not_quoted_as_the_cause_of_a_failure():
    assert "failed to automatically increase" in (FIXTURES / "plain.log").read_text()
    assert "failed to automatically increase" not in ServerLog(FIXTURES / "plain.log").explanation()


def test_a_death_is_explained_by_its_first_exception():
    first, cause, *_, remedy = ServerLog(FIXTURES / "forced.log").explanation().splitlines()
    assert first == "Its log says:"
    assert "synthetic" in cause.lower()
    assert remedy.startswith("This build cannot force acceptance.")
