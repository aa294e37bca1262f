"""Write reports/speed.md: how long planning takes. Run it on an idle machine.

python -m benchmarks.speed
"""

import compileall
import cProfile
import os
import platform
import pstats
import statistics
import subprocess
import sys
import time
import timeit

import specplan
from benchmarks.design_check import failing_check_s
from benchmarks.design_speed import speed_table
from benchmarks.public_data import ROOT
from benchmarks.readers import reading_s

_REPEATS = 15
_LLAMA = ["--model", "examples/llama-3.1-70b.json"]
_QWEN = ["--model", "examples/qwen3-32b.json", "--method", "eagle3"]
_MOE = (
    "--model examples/new-moe.yaml --gpu h200 --engine sglang --prompt-tokens 8k --output-tokens 1k "
    "--requests-per-s 20 --max-time-per-token-ms 50"
)
_COMMANDS = {
    "Importing typer, rich, pydantic, numpy and yaml": ["-c", "import typer, rich, pydantic, numpy, yaml"],
    "The same, with `BaseModel` and rich's `Console`, which those two load lazily": [
        "-c",
        "import typer, rich.console, numpy, yaml; from pydantic import BaseModel",
    ],
    "`recommend`, a model alone": ["-m", "specplan", "recommend", *_LLAMA],
    "`recommend`, with a drafter and an engine": ["-m", "specplan", "recommend", *_QWEN, "--engine", "vllm"],
    "`schedule`, 256 batch sizes by 8 contexts": ["-m", "specplan", "schedule", *_QWEN],
    "`capacity`, a mixture of experts on one GPU type": ["-m", "specplan", "capacity", *_MOE.split()],
}
_WARM = {
    "`recommend`, a model alone": {"model": ROOT / _LLAMA[1]},
    "`recommend`, with a drafter and an engine": {
        "model": ROOT / _QWEN[1],
        "method": "eagle3",
        "engine": "vllm",
    },
    "The same at batch 32, on the `chat` workload": {
        "model": ROOT / _QWEN[1],
        "method": "eagle3",
        "engine": "vllm",
        "batch": 32,
        "workload": "chat",
    },
    "A model alone at batch 32, which also plans each method for `chat`": {
        "model": ROOT / _LLAMA[1],
        "batch": 32,
    },
}


def cold_s(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)
    return time.perf_counter() - start


def warm_s(settings: dict) -> float:
    return statistics.median(timeit.repeat(lambda: specplan.recommend(**settings), number=1, repeat=50))


def warm_calls(settings: dict) -> int:
    """Built-in functions included, as cProfile counts them."""
    profile = cProfile.Profile()
    profile.runcall(specplan.recommend, **settings)
    return pstats.Stats(profile).total_calls


def report() -> str:
    compileall.compile_dir(ROOT / "specplan", quiet=1)  # as an install does
    rounds = [[cold_s(arguments) for arguments in _COMMANDS.values()] for _ in range(_REPEATS + 1)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    rows = [
        f"| {name} | {time_s:.2f} s | {time_s / medians[0]:.2f} | {time_s / medians[1]:.2f} |"
        for name, time_s in zip(_COMMANDS, medians, strict=True)
    ]
    return "\n".join(
        [
            "# Planning speed",
            "",
            f"Written by `python -m benchmarks.speed` on {os.cpu_count()} {platform.machine()} cores with "
            f"Python {platform.python_version()}. Each time is a new process: the median of {_REPEATS}, "
            "interleaved.",
            "",
            "| Process | Time | Over the first row | Over the second |",
            "| --- | --- | --- | --- |",
            *rows,
            "",
            "Most of the excess over the imports is in defining classes and building pydantic's validators.",
            "",
            "| From Python, once loaded (median of 50) | Time | Python calls |",
            "| --- | --- | --- |",
            *(
                f"| {name} | {1e3 * warm_s(one):.1f} ms | {warm_calls(one):,} |"
                for name, one in _WARM.items()
            ),
            "",
            "| Large inputs (one run) | Time |",
            "| --- | --- |",
            f"| `check`, 200 scenarios that each fail several rules | {failing_check_s():.1f} s |",
            *(f"| {name}, a million lines | {time_s:.1f} s |" for name, time_s in reading_s(10**6)),
            "",
            "Scoring 1,000 variants with `design`, in a new process:",
            "",
            speed_table(),
            "",
        ]
    )


if __name__ == "__main__":
    text = report()
    (ROOT / "reports" / "speed.md").write_text(text, encoding="utf-8")
    print(text)
