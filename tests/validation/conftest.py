import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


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
