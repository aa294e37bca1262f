"""What we export and cost, against the answers of vLLM and SGLang that `scripts/test-engines` stored."""

import pytest

from scripts.engine_judges import answers, grid
from specplan.core.methods import Method
from specplan.engines.table import get_engine


@pytest.mark.parametrize("engine", answers.ENGINES)
def test_the_engine_takes_our_commands_and_resolves_what_we_cost(engine, data):
    faults = []
    for row in answers.read(engine):
        ours = grid.export(engine, row, data)
        if ours is None or answers.checksum(ours) != row["command"]:
            found = ["the command has changed: run scripts/test-engines --changed"]
        else:
            found = answers.faults(ours, row)
        faults += [f"{[row[key] for key in grid.SETTINGS]}: {fault}" for fault in found]
    assert not faults, "\n".join(faults[:20])


@pytest.mark.parametrize("engine", answers.ENGINES)
def test_the_engine_has_passed_every_method_layout_and_gpu(engine):
    passed = [row for row in answers.read(engine) if row["verdict"] == "passed"]
    assert len(passed) >= 300
    drafting = [row for row in passed if row["draft_length"] != "0"]
    assert {Method(row["method"]) for row in drafting} == set(get_engine(engine).limits.methods)
    assert {row["gpu"] for row in drafting} == set(grid.GPUS)
    for key in ("tp", "ep", "attention_dp", "disaggregated", "schedule"):
        assert any(row[key] not in ("", "1") for row in drafting)
    assert any(row["weight_dtype"] == "fp8" for row in drafting)
