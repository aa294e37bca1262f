"""`acceptance --replies`, from the log to the plan."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import specplan
from specplan import SpecplanError
from specplan.validation.replies import counts, replay

EXAMPLE = Path(__file__).parents[3] / "examples/llama-3.1-8b.json"
FIXTURES = Path(__file__).parents[2] / "fixtures"
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def row(prompt, reply, **fields):
    return {"prompt": prompt, "response": reply, **fields}


def test_a_worked_replay_by_category_and_context(chat_model, log):
    # After A and B, the lookup copies C to Z and the prompt's end token: 25 of the reply's 27 tokens.
    copied, fresh = row(LETTERS.upper(), LETTERS.upper(), category="edit"), row("?" * 1500, "0123456789")
    report = specplan.acceptance(model=chat_model(), method="ngram", replies=log(copied, fresh))
    overall, edit = report.tasks
    assert (overall.tokens, edit.category, edit.tokens) == (38, "edit", 27)
    assert (edit.steps[3], edit.rounds[3], edit.drafted[3]) == (1 + 5, 5, 20)
    assert edit.accept_lengths[3] == pytest.approx(26 / 6)
    assert overall.accept_lengths[3] == pytest.approx((26 + 10) / (6 + 10))
    assert overall.accepted_by_position == [2] * 7 + [1] * 9
    assert [(one.context_up_to, one.steps[3]) for one in report.contexts] == [(1024, 6), (2048, 10)]


def test_a_lookup_needs_no_torch_and_its_report_has_no_text_and_feeds_a_plan(chat_model, log, tmp_path):
    words = ["quokka", "wombat", "numbat", "dingo", "galah", "bilby", "potoroo"]
    draw = np.random.default_rng(0)
    path = log(*(row(" ".join(draw.choice(words, 9)), " ".join(draw.choice(words, 30))) for _ in range(20)))
    saved = tmp_path / "mine.json"
    without = "import sys; sys.modules.update(torch=None, transformers=None)"
    arguments = ["--model", chat_model(), "--method", "suffix", "--replies", path, "--output", saved]
    program = f"{without}; from specplan.__main__ import run; run()"
    done = subprocess.run(
        [sys.executable, "-c", program, "acceptance", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not any(word in saved.read_text() + done.stdout + done.stderr for word in words)
    planned = {
        "model": EXAMPLE,
        "gpu": "h200",
        "method": "suffix",
        "acceptance_from": saved,
        "draft_length": 3,
    }
    plan = specplan.recommend(**planned, engine="vllm")
    measured = json.loads(saved.read_text())["tasks"][0]["accept_lengths"][2]
    assert plan.candidates[0].accept_length == pytest.approx(measured, rel=0.05)  # it is smoothed
    assert not any("matches" in text for text in plan.warnings)
    assert any("as vLLM matches" in text for text in specplan.recommend(**planned, engine="trtllm").warnings)


@pytest.fixture(scope="module")
def written(pair, tmp_path_factory):
    """A log of the tiny target's own replies, and their tokens. Each id is a letter of its own."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from specplan.runner.decoder import generate
    from specplan.runner.records import Options
    from tests.runner import tiny

    root = tmp_path_factory.mktemp("written")
    letters = [chr(0x4E00 + index) for index in range(tiny.model().vocab_size)]
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(root / "target")
    tiny.source("llama", 0.02).save_pretrained(root / "draft")
    prompts = [[1, 2, 3, 4, *ids] for ids in pair.prompt_ids]
    outputs = generate(tiny.model(), None, prompts, Options(80, 0, batch=3)).outputs
    rows = [
        {
            "prompt": "".join(letters[one] for one in prompt),
            "choices": [{"text": "".join(letters[one] for one in output)}],
        }
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    (root / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "model": root / "target",
        "draft": root / "draft",
        "replies": root / "log.jsonl",
        "device": "cpu",
    }
    return settings, prompts, outputs


def test_a_draft_model_takes_the_steps_of_real_drafts_with_and_without_a_gate(written):
    import torch

    from tests.runner import tiny
    from tests.validation.replies.texts import steps_taken

    settings, prompts, outputs = written
    report, drafter, seen = specplan.acceptance(**settings), tiny.source("llama", 0.02).eval(), {}

    def propose(text, length, p_min):
        draft = []
        while len(draft) < length:
            if (key := (*text, *draft)) not in seen:
                with torch.no_grad():
                    seen[key] = drafter(torch.tensor([key])).logits[0, -1].topk(10)
            if seen[key].values.softmax(0)[0] < p_min:
                break
            draft.append(int(seen[key].indices[0]))
        return draft

    pairs, gate = list(zip(prompts, outputs, strict=True)), report.acceptance.gates[0]
    for length in (1, 3):
        steps = steps_taken(pairs, lambda text: propose(text, length, 0))  # noqa: B023
        assert report.tasks[0].steps[length - 1] == steps
    assert steps < gate.steps[2] == steps_taken(pairs, lambda text: propose(text, 3, gate.p_min)) < 3 * 79
    bins = report.acceptance.confidences
    assert sum(one.drafted for one in bins) == 3 * 79
    assert sum(one.accepted for one in bins) / (3 * 79) == pytest.approx(report.acceptance.rank_shares[0])


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_reading_in_chunks_from_a_kept_cache_equals_one_pass(tmp_path, monkeypatch, family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from specplan.runner import reading

    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    if family == "hybrid":
        sizes |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
        sizes |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text" if family == "hybrid" else family, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(reading, "_CHUNK_TOKENS", 7)
    reader = reading.Reader(str(tmp_path), torch.device("cpu"), None)
    text = np.random.default_rng(0).integers(0, 40, 50)
    for ids, first in (
        (text[:30], 10),
        (text, 35),
        (np.append(text[:20], text[30:]), 25),
        (text[::-1].copy(), 2),
    ):
        with torch.no_grad():
            logits = model(torch.from_numpy(ids)[None]).logits[0, first - 1 : -1]
        ranks = (logits > logits.gather(1, torch.from_numpy(ids[first:, None]))).sum(1).clamp(max=10)
        choices = reader.choices(ids, first)
        assert choices.ranks.tolist() == ranks.tolist()
        assert choices.confidences == pytest.approx(logits.topk(10).values.softmax(1)[:, 0], abs=1e-4)


def test_sampling_stops_at_the_margin_and_an_interruption_keeps_what_was_read(written, log, monkeypatch):
    from specplan.runner import reading

    settings, draw, read = written[0], np.random.default_rng(0), []

    def choices(_self, ids, first):
        if len(read) == stop_at:
            raise KeyboardInterrupt
        read.append(first)
        return reading.Choices(draw.integers(0, 2, len(ids) - first), np.ones(len(ids) - first, np.float32))

    monkeypatch.setattr(reading.Reader, "choices", choices)
    settings, stop_at = settings | {"replies": log(*settings["replies"].read_text().split("\n") * 200)}, None
    report = specplan.acceptance(**settings)
    assert 0.015 < report.margin <= 0.02
    assert 30 < len(read) == report.tasks[0].prompts < 400
    assert report.tasks[0].accept_lengths[0] == pytest.approx(1.5, rel=0.03)
    stop_at = len(read) + 5
    report = specplan.acceptance(**settings)
    assert (report.tasks[0].prompts, "interrupted" in report.acceptance.warnings[0]) == (5, True)


def test_the_margin_holds_the_truth_in_95_of_100_logs():
    draw, held = np.random.default_rng(0), 0
    for _ in range(400):
        steps = draw.integers(20, 300, 40)
        tokens = steps * draw.uniform(1, 4, 40)
        held += abs(tokens.sum() / steps.sum() / 2.5 - 1) <= counts.margin(tokens, steps)
    assert 0.92 < held / 400 < 0.98


def test_a_long_log_is_cut_to_a_sample(chat_model, log, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_LOOKUP_TOKENS", 100)
    settings = {"model": chat_model(), "method": "ngram", "replies": log(*[row("Go", "123456789")] * 50)}
    assert "Replayed 10 of 50 rows" in " ".join(specplan.acceptance(**settings).warnings)
    assert specplan.acceptance(**settings, max_prompts=3).tasks[0].prompts == 3


def test_the_page_gives_the_first_position_that_a_plan_takes(chat_model, cli, log):
    text = "one two three four five six " * 3
    path = log(row(text, text + "seven two three nine four five ten"))
    settings = {"model": chat_model(), "method": "ngram", "replies": path}
    first = specplan.acceptance(**settings).acceptance.per_position[0]
    page = cli("acceptance", *(word for key, value in settings.items() for word in (f"--{key}", value))).out
    assert f"accepted {first:.0%} of the time" in page


def test_a_head_is_refused_with_the_commands_that_measure_it(cli, log):
    path = log(row("Go", "Gone"))
    shown = cli(
        "acceptance", "--model", "my model", "--method", "eagle3", "--draft", "a/b", "--replies", path
    )
    assert (shown.code, "hidden states" in shown.err) == (2, True)
    commands = [shlex.split(line) for line in shown.err.splitlines() if line.startswith("  specplan")]
    named = ["--model", "my model", "--draft", "a/b", "--method", "eagle3", "--prompts", str(path)]
    assert commands[0][:10] == ["specplan", "acceptance", *named]
    assert commands[1][:5] == ["specplan", "validate", "--launch", "--engine", "vllm"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model": EXAMPLE}, "no tokenizer.json"),
        ({"method": None}, "nothing to draft with"),
        ({"method": "suffix", "engine": "llama.cpp"}, "llama.cpp has no suffix"),
        ({"method": "suffix", "engine_version": "0.32.0"}, "Arctic"),
        ({"prompts": "a.txt"}, "only one"),
        ({"replies": None, "engine": "sglang"}, "add --replies"),
    ],
)
def test_what_cannot_be_replayed_is_refused(chat_model, log, settings, said):
    with pytest.raises(SpecplanError, match=said):
        specplan.acceptance(
            **{"model": chat_model(), "method": "ngram", "replies": log(row("a", "bc"))} | settings
        )


def test_the_report_never_replaces_the_log(cli, chat_model, log):
    path = log(row("Go", "Gone"))
    shown = cli(
        "acceptance", "--model", chat_model(), "--method", "ngram", "--replies", path, "--output", path
    )
    assert (shown.code, json.loads(path.read_text())) == (2, row("Go", "Gone"))


def test_a_stored_report_opens_whole():
    from specplan.engines.readers.acceptance import read_acceptance

    path = FIXTURES / "v1/acceptance-replay.json"
    stored = json.loads(path.read_text())
    report = specplan.AcceptanceReport.parse(stored)
    assert report.tasks[0].steps == stored["tasks"][0]["steps"]
    assert read_acceptance(str(path)).per_position == stored["acceptance"]["per_position"]
