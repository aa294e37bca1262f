"""`recommend`, `schedule` and `compare` as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

import specplan
from specplan.cli.app import COMMANDS


@pytest.fixture
def llama(examples):
    return "--model", examples / "llama-3.1-70b.json", "--gpu", "h100-sxm"


def test_the_answer_and_its_arithmetic_come_first(cli, llama):
    outcome = cli("recommend", *llama)
    assert (outcome.code, outcome.err) == (0, "")
    assert "128/8 − 1 = 15" in outcome.out.splitlines()[0]


def test_explain_adds_the_round_and_its_sources(cli, llama):
    out = cli("recommend", *llama, "--method", "eagle3", "--explain").out
    for words in (
        "← ",
        "tile edge",
        "bound by",
        "slower than plain decoding from batch",
        "of the KV cache",
        "vllm-project/vllm",
        "Assumptions",
    ):
        assert words in " ".join(out.split())


def test_a_loss_is_said_in_words(cli, llama):
    assert cli("recommend", *llama, "--alpha", "0.01").out.startswith("Do not speculate")


@pytest.mark.parametrize(
    "arguments",
    [
        ["recommend"],
        ["recommend", "--method", "dflash", "--workload", "agent"],
        ["recommend", "--method", "medusa", "--tree-tokens", "64"],
        ["recommend", "--method", "layer-skip"],
        ["recommend", "--method", "ngram", "--draft-length", "0"],
        ["schedule", "--max-batch", "1000", "--max-time-per-token-ms", "30"],
        ["compare", "--gpu", "b200", "--batch", "64"],
    ],
    ids=" ".join,
)
def test_pages_fit_80_columns_in_a_pipe(cli, llama, arguments):
    outcome = cli(*arguments, *llama)
    assert outcome.code == 0
    assert max(map(len, outcome.out.splitlines())) <= 80
    assert "\x1b" not in outcome.out


@pytest.mark.parametrize("command", ["recommend", "schedule", "compare"])
def test_json_is_the_python_result(cli, llama, command):
    result = getattr(specplan, command)(model=llama[1], gpu="h100-sxm", method="eagle3", context="4k")
    printed = cli(command, *llama, "--method", "eagle3", "--context", "4096", "--format", "json").json
    assert printed == result.model_dump(mode="json")
    assert printed["schema_version"] == (1 if command == "schedule" else 2)


def test_format_engine_prints_only_what_to_paste(cli, llama):
    plan = ("recommend", *llama, "--method", "mtp", "--engine", "vllm")
    length = cli(*plan, "--format", "json").json["draft_length"]
    assert cli(*plan, "--format", "engine").json == {"method": "mtp", "num_speculative_tokens": length}


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--engine", "vllm", "--format", "engine"], "--method"),
        (["--method", "mtp", "--format", "engine"], "--engine"),
        (["--method", "layer-skip", "--engine", "transformers", "--format", "engine"], "--alpha"),
        (["--batch", "many"], "batch"),
        (["--gpu", "h10"], "h100"),
    ],
)
def test_a_fault_exits_with_2_and_names_the_remedy(cli, llama, arguments, remedy):
    outcome = cli("recommend", *llama, *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert remedy in outcome.err


def test_output_saves_the_plan(cli, llama, tmp_path):
    cli("recommend", *llama, "--output", tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["draft_length"] == 15


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_examples(cli, command):
    assert f"specplan {command}" in cli(command, "--help").out.split("Examples:")[1]


def test_version(cli):
    assert cli("--version").out == f"specplan {specplan.__version__}\n"


def test_every_public_name_exists():
    assert all(getattr(specplan, name) for name in specplan.__all__)


def test_planning_loads_no_heavy_library_and_survives_an_ascii_terminal(llama):
    command = [sys.executable, "-X", "importtime", "-m", "specplan", "recommend", *llama]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "128/8 - 1 = 15" in done.stdout
    imported = {line.rsplit("|", 1)[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "matplotlib", "scipy", "huggingface_hub", "jinja2"}


def test_the_shell_completes_commands():
    words = {"_SPECPLAN_COMPLETE": "complete_bash", "COMP_WORDS": "specplan reco", "COMP_CWORD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "specplan"], capture_output=True, text=True, env=os.environ | words
    )
    assert done.stdout.split() == ["recommend"]


@pytest.mark.parametrize("command", ["recommend", "schedule", "design", "validate"])
def test_the_output_never_replaces_the_config(cli, examples, tmp_path, command):
    text, config = (examples / "llama-3.1-8b.json").read_text(), tmp_path / "config.json"
    config.write_text(text)
    for model in (config, tmp_path):
        outcome = cli(command, "--model", model, "--gpu", "h200", "--output", config)
        assert (outcome.code, config.read_text()) == (2, text)
        assert "would replace an input" in outcome.err


@pytest.mark.parametrize("command", ["validate", "acceptance"])
def test_the_output_never_replaces_the_prompts(cli, llama, tmp_path, command):
    (prompts := tmp_path / "prompts.json").write_text('["Why?"]')
    outcome = cli(command, *llama[:2], "--prompts", prompts, "--output", prompts)
    assert (outcome.code, prompts.read_text()) == (2, '["Why?"]')
    assert "would replace an input" in outcome.err


def test_a_method_with_no_weights_shows_no_drafter_in_memory(cli, llama):
    assert "drafter 0 B" not in cli("recommend", *llama, "--method", "ngram").out


def test_a_gpu_may_be_a_number_as_yaml_reads_it(examples):
    assert specplan.recommend(model=examples / "llama-3.1-8b.json", gpu=4090).gpu == "rtx-4090"
