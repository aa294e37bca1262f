import json
from pathlib import Path

import pytest

import specplan
from specplan.runner import memory
from specplan.runner.decoder import generate
from specplan.runner.drafters.untrained import DraftModel
from specplan.runner.records import Options
from specplan.validation.local import models
from specplan.validation.local.survey import from_rounds
from tests.models.test_gguf import write_header
from tests.runner import tiny

LLAMA_8B = Path(__file__).parents[2] / "examples/llama-3.1-8b.json"


def test_one_measurement_gives_the_accept_length_of_a_real_run_at_each_length(pair):
    report = specplan.acceptance(model=pair.model, draft=pair.draft, prompts=pair.prompts, max_new_tokens=150)
    drafter = DraftModel(tiny.model("llama", 0.02))
    for length in (1, 3, 8):
        run = generate(tiny.model(), drafter, pair.prompt_ids, Options(150, length, batch=3))
        assert 1.1 < run.accept_length < length + 0.9
        assert report.tasks[0].accept_lengths[length - 1] == pytest.approx(run.accept_length, rel=0.03)


def test_with_little_memory_fewer_replies_are_written_at_once(pair, monkeypatch):
    settings = {"model": pair.model, "method": "ngram", "max_new_tokens": 10}
    roomy, load = specplan.acceptance(**settings), models.load_models

    def load_and_fill_the_memory(*arguments):
        loaded = load(*arguments)
        monkeypatch.setattr(memory, "_process_bytes", lambda: 500_000)  # a row's cache takes 33 kB or more
        return loaded

    monkeypatch.setattr(models, "load_models", load_and_fill_the_memory)
    assert specplan.acceptance(**settings).acceptance == roomy.acceptance


def test_categories_are_shown_and_the_json_feeds_a_plan(cli, pair, tmp_path):
    prompts, saved = tmp_path / "mine.jsonl", tmp_path / "acceptance.json"
    items = [("code", "def f"), ("[red]chat", "hello"), ("code", "import os")]
    prompts.write_text("\n".join(json.dumps({"category": kind, "prompt": text}) for kind, text in items))
    named = ("--model", pair.model, "--draft", pair.draft)
    shown = cli("acceptance", *named, "--prompts", prompts, "--max-new-tokens", 10, "--output", saved)
    tasks = json.loads(saved.read_text())["tasks"]
    assert [(task["category"], task["tokens"]) for task in tasks] == [
        (None, 30),
        ("code", 20),
        ("[red]chat", 10),
    ]
    assert all(text in shown.out for text in ("[red]chat", "only a rough curve"))
    plan = cli("recommend", *named, "--acceptance-from", saved, "--draft-length", 3, "--format", "json").json
    assert plan["candidates"][0]["accept_length"] == pytest.approx(tasks[0]["accept_lengths"][2])


@pytest.mark.parametrize("command", ["validate", "acceptance"])
@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        *(({}, ["--method", method], method) for method in ("pard", "peagle", "suffix")),
        ({}, ["--method", "ngram", "--weight-dtype", "Q4_K_M"], "weight"),
        ({}, ["--method", "ngram", "--weight-dtype", "q8_0"], "weight"),
        ({"dspark_block_size": 5, "sliding_window": 128}, ["--method", "dspark"], "dspark drafter inside"),
        ({"vocab_size": 32_000}, ["--draft", LLAMA_8B], "different tokenizers"),
    ],
)
def test_what_the_runner_cannot_run_is_refused_from_the_configs(cli, config, command, changes, flags, said):
    shown = cli(command, "--model", config(**changes), "--device", "cpu", *flags)
    assert (shown.code, said in " ".join(shown.err.split())) == (2, True), shown.err


@pytest.mark.parametrize("command", ["validate", "acceptance"])
def test_a_gguf_file_is_refused_with_the_way_to_validate_it(cli, tmp_path, command):
    write_header(tmp_path / "model.gguf")
    shown = cli(command, "--model", tmp_path / "model.gguf", "--method", "ngram", "--device", "cpu")
    assert (shown.code, "--baseline-url" in shown.err) == (2, True), shown.err


def test_counted_rounds_in_each_spelling():
    counted = from_rounds([(3, 3), (3, 1), (0, 0), (2, 0), (0, 0), (0, 0)], "test")
    assert counted.per_position == pytest.approx([2 / 3, 1 / 3, 1 / 3])
    assert (counted.accept_length, counted.accepted_per_drafted) == pytest.approx((1 + 4 / 3, 4 / 8))
    assert counted.drafting_share == 0.5
    assert from_rounds([(0, 0)], "test") is None
