import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import specplan
from specplan.validation.launch.commands import ServerCommand, free_port
from specplan.validation.launch.process import running


@pytest.fixture(autouse=True)
def one_small_probe(monkeypatch):
    """Tests share their machine, so its changes of speed must not decide their verdicts."""
    if "specplan.profiler.bandwidth" in sys.modules:
        monkeypatch.setattr("specplan.profiler.bandwidth._MOST_BYTES", 2**16)
        monkeypatch.setattr("specplan.profiler.bandwidth._PAUSE_S", 1e6)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A tiny target and a near copy of it, with a tokenizer of letters, and a stored CPU profile."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from tests.runner import tiny

    letters = models.BPE(
        {letter: index for index, letter in enumerate("? <>abcdefghijklmnopqrstuvwxyz")}, [], unk_token="?"
    )
    template = "{% for m in messages %}<{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(letters), chat_template=template)
    root = tmp_path_factory.mktemp("pair")
    for name, noise in (("target", 0.0), ("draft", 0.02)):
        tiny.source("llama", noise).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    texts = ["one two", "the cat sat on the mat", "zebra"]
    (root / "prompts.txt").write_text("\n".join(texts))
    return SimpleNamespace(
        model=root / "target",
        draft=root / "draft",
        prompts=root / "prompts.txt",
        prompt_ids=[tokenizer.encode(f"<{text}>") for text in texts],
        profile=Path(__file__).parents[1] / "fixtures/v1/cpu-profile.yaml",
    )


def _drafted_in_a_round(reply, metrics):
    if counts := reply.get(
        "timings"
    ):  # llama.cpp's. Each round gives one token beside those that it accepts.
        return counts["draft_n"] / (counts["predicted_n"] - 1 - counts["draft_n_accepted"])
    tokens, rounds = (
        re.search(rf"num_{name}_total{{.*}} (.*)", metrics)[1] for name in ("draft_tokens", "drafts")
    )
    return float(tokens) / float(rounds)


@pytest.fixture
def patch_and_restart(tmp_path, monkeypatch):
    """Start a real server from a script, plan from both, apply the patch, and start it again.

    It gives the plan, and the mean draft of each server, by its own counts.
    """

    def run(script, start_s, **settings):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "serve.sh").write_text(script)
        plan, lengths = None, []
        for log in ("before.log", "after.log"):
            port = free_port()
            command = ServerCommand(["sh", "serve.sh"], {"PORT": str(port)}, port, None)
            with running(command, tmp_path / log) as server:
                server.wait_until_ready("The server", {}, start_s)
                model = httpx.get(f"{server.url}/v1/models").json()["data"][0]["id"]
                request = {"model": model, "prompt": "one two three four five six. " * 4, "max_tokens": 19}
                url = f"{server.url}/v1/completions"
                reply = httpx.post(url, json=request | {"temperature": 0}, timeout=start_s).json()
                lengths.append(_drafted_in_a_round(reply, httpx.get(f"{server.url}/metrics").text))
                now = specplan.recommend(deployment=["serve.sh", server.url], **settings)
            if plan is None:
                plan = now
                subprocess.run(["git", "apply"], input=plan.diff.encode(), check=True)
        assert (now.diff, now.current.draft_length) == ("", plan.draft_length)
        return plan, lengths

    return run
