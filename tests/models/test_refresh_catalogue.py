"""The script that checks the catalogue, against a stand-in for the hub."""

import json
import shutil

import pytest

from scripts.refresh_catalogue import GONE, main
from specplan.models.catalogue import table

RETRAINED, SAME, ABSENT, GATED = (
    "z-lab/Qwen3-8B-DFlash-b16",
    "Qwen/Qwen3-32B",
    "Tengyunw/qwen3_8b_eagle3",
    "z-lab/Qwen3.6-27B-DFlash",
)


@pytest.fixture
def answers(serve_configs, examples, tmp_path, monkeypatch):
    """What the stand-in says of each id: a config, or an error. The tables are copies."""
    for name in ("DRAFTERS", "TARGETS"):
        monkeypatch.setattr(table, name, tmp_path / shutil.copy(getattr(table, name), tmp_path))
    qwen = json.loads((examples / "qwen3-32b.json").read_text())
    head = qwen | {"num_hidden_layers": 6, "hidden_size": 4096, "num_attention_heads": 32}
    head |= {"intermediate_size": 12288, "architectures": ["DFlashDraftModel"], "block_size": 8}
    found = {RETRAINED: head, SAME: qwen, ABSENT: (404, "RepoNotFound"), GATED: (403, "GatedRepo")}

    serve_configs(lambda path: found.get("/".join(path.split("/")[1:3]), (404, "RepoNotFound")))
    return found


def rows():
    return {row["id"]: row for path in (table.DRAFTERS, table.TARGETS) for row in table.read_table(path)}


def test_it_reports_and_then_mends_only_what_changed(answers, capsys):
    before = rows()
    assert (main(list(answers)), rows()) == (1, before)
    assert f"{RETRAINED}: layers 5 to 6, longest 15 to 7" in capsys.readouterr().out
    assert main([*answers, "--write"]) == 0
    changed = {
        RETRAINED: before[RETRAINED] | {"layers": "6", "longest": "7"},
        ABSENT: before[ABSENT] | {"niche": GONE},
    }
    assert rows() == before | changed
    assert main(list(answers)) == 0


def test_a_hub_that_stops_answering_changes_nothing(answers):
    before, answers[GATED] = rows(), (429, "")
    assert (main([*answers, "--write"]), rows()) == (2, before)
