"""Write reports/speed.md: how long planning takes. Run it on an idle machine.

python -m benchmarks.speed
"""

import compileall
import os
import platform
import statistics
import subprocess
import sys
import time

from benchmarks.public_data import ROOT

_REPEATS = 15
_TARGET = 1.5
_LLAMA = ["--model", "examples/llama-3.1-70b.json"]
_QWEN = ["--model", "examples/qwen3-32b.json", "--method", "eagle3"]
_COMMANDS = {
    "Importing typer, rich, pydantic, numpy and yaml": ["-c", "import typer, rich, pydantic, numpy, yaml"],
    "The same, with `BaseModel` and rich's `Console`, which those two load lazily": [
        "-c",
        "import typer, rich.console, numpy, yaml; from pydantic import BaseModel",
    ],
    "`recommend`, a model alone": ["-m", "specplan", "recommend", *_LLAMA],
    "`recommend`, with a drafter and an engine": ["-m", "specplan", "recommend", *_QWEN, "--engine", "vllm"],
    "`schedule`, 256 batch sizes by 8 contexts": ["-m", "specplan", "schedule", *_QWEN],
}


def cold_s(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)
    return time.perf_counter() - start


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
            f"The target for `recommend` is {_TARGET} times the first row: "
            f"{'met' if medians[2] <= _TARGET * medians[0] else '**missed**'}. Most of the excess is in "
            "defining classes and building pydantic's validators.",
            "",
        ]
    )


if __name__ == "__main__":
    text = report()
    (ROOT / "reports" / "speed.md").write_text(text, encoding="utf-8")
    print(text)
