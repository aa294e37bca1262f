"""A stand-in engine to launch, whose costs and acceptance only the test knows."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from specplan.validation.server import client

STAND_IN = Path(__file__).with_name("stand_in.py")


def is_running(pid):
    """A killed process whose parent has gone stays listed until the machine's init reaps it."""
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


@dataclass
class StandIn:
    folder: Path
    settings: dict

    def behave(self, round_in_steps=lambda length: 1.1 + 0.08 * length, **changes):
        self.behaviour = {
            "records": str(self.folder),
            "owner": "vllm",
            "step_s": 0.007,
            "alpha": 0.7,
            "round_in_steps": [1, *map(round_in_steps, range(1, 65))],
            "slowdown": 1,
            "faults": {},
            "words": {},
        } | changes
        (self.folder / "behaviour.json").write_text(json.dumps(self.behaviour))

    def true_speedup(self, length):
        tokens = sum(self.behaviour["alpha"] ** depth for depth in range(length + 1))
        return tokens / self.behaviour["round_in_steps"][length]

    @property
    def starts(self):
        count = len(list(self.folder.glob("*.start")))
        return [json.loads((self.folder / f"{number}.start").read_text()) for number in range(count)]

    def requests(self, launch):
        return [json.loads(line) for line in (self.folder / f"{launch}.requests").read_text().splitlines()]

    def survivors(self):
        return [pid for start in self.starts for pid in start["pids"] if is_running(pid)]

    def flags(self, **changes):
        settings = self.settings | changes
        words = {
            f"--{key.replace('_', '-')}": " ".join(value) if isinstance(value, list) else value
            for key, value in settings.items()
        }
        return [name if value is True else f"{name}={value}" for name, value in words.items()]


@pytest.fixture
def stand_in(tmp_path, examples, monkeypatch):
    """The client takes each event's time from its stamp, so that no result depends on this machine."""
    read_events = client.read_events
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=float))
    monkeypatch.setattr(client, "read_events", lambda *given: [(e["at"], e) for _, e in read_events(*given)])
    monkeypatch.delenv("SPECPLAN_API_KEY", raising=False)
    folder, prompts = tmp_path / "stand-in", tmp_path / "prompts.txt"
    folder.mkdir()
    (folder / "version").write_text("0.32.0")
    prompts.write_text("".join(f"Explain topic number {number}.\n" for number in range(8)))
    head = tmp_path / "head"
    head.mkdir()
    config = json.loads((examples / "llama-3.1-8b.json").read_text())
    changes = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
    (head / "config.json").write_text(json.dumps(config | changes))
    engine = StandIn(
        folder,
        {
            "launch": True,
            "engine": "vllm",
            "model": str(examples / "llama-3.1-8b.json"),
            "draft": str(head),
            "gpu": "h100-sxm",
            "alpha": 0.7,
            "prompts": str(prompts),
            "max_new_tokens": 200,
            "server_command": [sys.executable, "-S", str(STAND_IN)],
            "server_args": ["--behaviour", str(folder / "behaviour.json")],
        },
    )
    engine.behave()
    yield engine
    assert not engine.survivors()
