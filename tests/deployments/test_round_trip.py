"""Our own export reads as the same server, and a patched file as the planned one, in every kind of file."""

import json
import random
import shlex
from pathlib import Path

import pytest
import yaml

import specplan

ENGINES = {
    "vllm": {
        "tp": [1, 2],
        "kv_dtype": [None, "fp8"],
        "weight_dtype": [None, "fp8"],
        "memory_fraction": [0.85],
    },
    "sglang": {"tp": [1, 4], "kv_dtype": [None, "fp8"], "memory_fraction": [None, 0.8]},
    "trtllm": {"tp": [1, 2], "kv_dtype": [None, "fp8"], "memory_fraction": [None, 0.8]},
    "llama.cpp": {"layer_split": [1, 2], "kv_dtype": [None, "q8_0"], "gpu_layers": [None, 30]},
}
DRAFTERS = [{"method": "eagle3"}, {"method": "ngram"}, {"draft": "d.json"}]


def _pod(**container):
    return {"kind": "Pod", "spec": {"containers": [{"name": "llm", "image": "ours", **container}]}}


def _script(words):
    return " \\\n  ".join(map(shlex.quote, words))


KINDS = {
    "run.sh": lambda words: f"#!/bin/sh\nexec {_script(words)}\n",
    "array.sh": lambda words: f'A=(\n  {shlex.join(words[1:])}\n)\n{words[0]} "${{A[@]}}"',
    "docker.sh": lambda words: f"docker run --gpus all ours:1 {_script(words)}\n".replace("\n", "\r\n"),
    "llm.service": lambda words: f"[Service]\nExecStart={_script(words)}\nRestart=always\n",
    "compose.yaml": lambda words: yaml.dump({"services": {"llm": {"image": "ours", "command": words}}}),
    "folded.yaml": lambda words: (
        f"services:\n  llm:\n    command: >-\n      {shlex.join(words)}\n    image: x\n"
    ),
    "pod.yaml": lambda words: yaml.dump(_pod(command=words[:1], args=words[1:])),
    "flow.yaml": lambda words: yaml.dump(_pod(command=words), default_flow_style=None),
    "block.yaml": lambda words: yaml.dump(_pod(command=["sh", "-c", _script(words)]), default_style="|"),
    "quoted.yaml": lambda words: yaml.dump(_pod(command=["sh", "-c", shlex.join(words)]), default_style='"'),
    "pod.json": lambda words: json.dumps(_pod(command=words), indent=2),
}


def _server(plan):
    keys = ("engine", "kv_dtype", "weight_dtype", "memory_fraction", "layer_split", "gpu_layers")
    return plan.gpus, plan.tp, plan.method, *(getattr(plan.scenario, key) for key in keys)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("engine", ENGINES)
def test_export_read_patch_read(engine, name, write, read, apply):
    chance = random.Random(f"{engine} {name}")
    settings = {key: chance.choice(values) for key, values in ENGINES[engine].items()}
    load = {"gpu": "h200", "alpha": 0.7, "batch": chance.choice([1, 4])}
    first, second = (
        {**chance.choice(DRAFTERS), "draft_length": length} for length in chance.sample(range(5), 2)
    )
    exported = specplan.recommend(model="m.json", engine=engine, **load, **settings, **first)
    if file := exported.engine_settings.file:
        write(file.name, file.content)
    write(name, KINDS[name](shlex.split(exported.engine_settings.command.replace("\\\n", ""))))

    again = apply(name, **load, **first)
    assert (_server(again), again.diff) == (_server(exported), "")

    planned = apply(name, **load, **second)
    drafts = read(name).get("drafts")
    assert (drafts[2] if drafts else 0) == second["draft_length"], Path(name).read_text()
    after = apply(name, **load, **second)
    assert (_server(after), after.speedup, after.diff) == (_server(planned), planned.speedup, "")
