"""Check specplan on a real GPU: the profile, the kernel benchmark, four validations and the GPU tests.

It needs no network and ends within 9 minutes. Each part runs in a process of its own, so a failed part does
not stop the rest, and the report is rewritten after each. The exit code is 0 if every part ran, 1 if one
failed, and 2 if there is no usable GPU.
"""

import argparse
import datetime
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "examples/llama-3.1-8b.json"
TOY_MODEL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 512,
}
EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 8, "num_experts": 64, "num_experts_per_tok": 8}
"""Makes an MoE of the model, with 15 GB of weights."""
MOE_LOAD = "an MoE, batch 1"
USUAL_TILE_ROWS = 128

# Seconds for each part, 530 in all. The time that a part leaves unused passes to the next, so most of the
# slack is given to the profile: it compiles the kernels, and the validations depend on it.
PROFILE_S, KERNELS_S, VALIDATION_S, TESTS_S = 200, 50, 50, 80
TEST_WORKERS = 4
"""The GPU tests spend most of their time compiling on the CPU, so several run at once."""
GRACE_S = 5
"""How long a part may take to save its results after it is told to stop."""

NAME_THE_GPU = """
import sys
from specplan.core.errors import SpecplanError, require_extra
from specplan.profiler.profile_gpu import choose_device
try:
    require_extra("run", "This check")
    device = choose_device("cuda")
except SpecplanError as error:
    sys.exit(str(error))
from specplan.profiler.identity import identify
print(identify(device).name)
"""
SPECPLAN_WITH_A_TOY_PROFILE = """
import sys
from specplan.cli.app import main
from specplan.profiler import measure, sizes
measure.sizes_for = lambda device: sizes.TOY_SIZES
main(sys.argv[1:])
"""


@dataclass(frozen=True)
class Part:
    title: str
    command: str
    time_s: float
    failure: str | None
    output: str
    """As Markdown."""


class Check:
    def __init__(self, scratch: Path, *, toy: bool, time_scale: float) -> None:
        self.scratch, self.toy, self.time_scale = scratch, toy, time_scale
        self.deadline = time.monotonic()
        self.parts: list[Part] = []
        self.validations: dict[str, dict] = {}
        self.config = json.loads((ROOT / MODEL).read_text()) | (TOY_MODEL if toy else {})
        given = [
            Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *given])),
            "PYTHONIOENCODING": "utf-8",
            "PYTHONUNBUFFERED": "1",  # so that a part which is stopped has printed what it found
            "HF_HUB_OFFLINE": "1",
            "SPECPLAN_HOME": str(scratch),  # the user's saved profiles stay as they are
            **({"CUDA_VISIBLE_DEVICES": ""} if toy else {}),
        }

    def python(self, arguments: list[str], limit_s: float) -> tuple[int | None, str, str]:
        """The exit code, stdout and stderr. The code is None if the process ran out of time."""
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=ROOT, env=self.environment, stdout=out, stderr=err)
            code = None
            try:
                code = process.wait(limit_s)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # validate and pytest then report what they have
                try:
                    process.wait(GRACE_S)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
            out.seek(0)
            err.seek(0)
            return code, out.read().decode(errors="replace"), err.read().decode(errors="replace")

    def part(
        self, title: str, shown: str, arguments: list[str], allowed_s: float, result: Path | None = None
    ) -> None:
        """Run one part. One that writes its `result` file may exit with 1, which is then a verdict."""
        print(f"{title}...", file=sys.stderr, flush=True)
        start = time.monotonic()
        self.deadline += allowed_s * self.time_scale
        code, out, err = self.python(arguments, max(self.deadline - start, 0))
        ran = code == 0 or (code == 1 and result is not None and result.exists())
        failure = None if ran else "ran out of time" if code is None else f"exit code {code}"
        output = out.strip() if out.startswith("## ") else fenced(out)
        if failure:
            output += "\n\n" + fenced("\n".join(err.splitlines()[-25:]))
            print(f"  failed: {failure}", file=sys.stderr, flush=True)
        self.parts.append(Part(title, shown, time.monotonic() - start, failure, output.strip()))

    def run(self, name: str, folder: Path) -> Path:
        stem = "gpu-" + re.sub("[^a-z0-9]+", "-", name.lower()).strip("-").removeprefix("nvidia-")
        report, profile_path = folder / f"{stem}.md", folder / f"{stem}-profile.json"
        fresh = self.scratch / "profile.json"  # an earlier run's profile must not be taken for this one's
        profile: dict = {}

        def write() -> None:
            report.write_text(self.markdown(name, profile), encoding="utf-8")

        program = ["-c", SPECPLAN_WITH_A_TOY_PROFILE] if self.toy else ["-m", "specplan"]
        self.part(
            "Profile", "specplan profile-gpu", [*program, "profile-gpu", "--output", str(fresh)], PROFILE_S
        )
        if fresh.exists():
            profile = json.loads(fresh.read_text(encoding="utf-8"))
            profile_path.write_bytes(fresh.read_bytes())
        write()

        kernels = ["-m", "benchmarks.gpu_kernels", *(["--toy"] if self.toy else [])]
        self.part("Kernel benchmark", " ".join(["python", *kernels]), kernels, KERNELS_S)
        write()

        tile_rows = profile and profile["measurements"]["attention"].get("tile_rows")
        group = self.config["num_attention_heads"] // self.config["num_key_value_heads"]
        at_tile = (tile_rows or USUAL_TILE_ROWS) // group - 1
        # If profiling failed, it would fail again in each validation, which can still time its runs.
        shipped = [] if profile or self.toy else ["--gpu", name]
        loads = [(1, 2048, [3, 7]), (1, 32768, [3, 7]), (32, 8192, [3, at_tile, at_tile + 1])]
        for batch, context, lengths in loads[-1:] if self.toy else loads:
            small = (min(batch, 2), context // 64)
            self.validate(program, *(small if self.toy else (batch, context)), lengths, shipped)
            write()
        self.validate(program, 1, 256, [3, 15], shipped, moe=True)
        write()

        # The profile's own GPU test would repeat the first part.
        files = [
            path for path in sorted(ROOT.glob("tests/**/test_*.py")) if not path.match("test_profile.py")
        ]
        marked = [str(path.relative_to(ROOT)) for path in files if b"pytest.mark.gpu" in path.read_bytes()]
        tests = ["-m", "pytest", "-m", "gpu and not hub", "-q", "--tb=short", "-p", "no:cacheprovider"]
        if not self.toy and importlib.util.find_spec("xdist"):
            tests += ["--numprocesses", str(TEST_WORKERS)]
        self.part("GPU tests", "pytest -m gpu", [*tests, "--continue-on-collection-errors", *marked], TESTS_S)
        write()
        return report

    def validate(
        self,
        program: list[str],
        batch: int,
        context: int,
        lengths: list[int],
        gpu: list[str],
        moe: bool = False,
    ) -> None:
        """It finds the profile in the data folder, unless the flags in `gpu` name a shipped one."""
        load = MOE_LOAD if moe else f"batch {batch}, context {context:,}"
        model, result = Path(MODEL), self.scratch / f"{batch}-{context}.json"
        if self.toy or moe:
            model = self.scratch / "model.json"
            experts = EXPERTS | {"moe_intermediate_size": self.config["hidden_size"] // 4} if moe else {}
            model.write_text(json.dumps(self.config | experts))
        flags = (
            f"--method eagle3 --random-weights --batch {batch} --context {context} "
            f"--draft-lengths {','.join(map(str, lengths))} --max-new-tokens {16 if self.toy else 64}"
        )
        arguments = ["validate", "--model", str(model), *flags.split(), *gpu]
        self.part(
            f"Validation at {load}",
            shlex.join(["specplan", *arguments]),
            [*program, *arguments, "--output", str(result)],
            VALIDATION_S,
            result,
        )
        if result.exists():
            self.validations[load] = json.loads(result.read_text(encoding="utf-8"))

    def markdown(self, name: str, profile: dict) -> str:
        subject = (
            "This is a rehearsal on the CPU at toy sizes, so its timings mean nothing."
            if self.toy
            else "The validations run Llama-3.1-8B and an MoE, with EAGLE-3 and random weights."
        )
        results = [
            (part.title, f"failed: {part.failure}" if part.failure else "ran", f"{part.time_s:.0f} s")
            for part in self.parts
        ]
        sections = [
            f"# specplan on {name}",
            f"Written by `scripts/gpu-check` on {datetime.date.today()}. {subject}",
            table(("Part", "Result", "Time"), results),
            *self.summary(profile.get("bandwidth_bytes_per_s", {}).get("value")),
            *experts_summary(profile),
        ]
        for part in self.parts:
            output = re.sub(r"^## ", "### ", part.output, flags=re.MULTILINE)
            sections += [f"## {part.title}", f"`{part.command}`", output]
        return "\n\n".join(filter(None, sections)) + "\n"

    def summary(self, bandwidth: float | None) -> list[str]:
        steps, speedups, tiles = [], [], []
        for load, report in self.validations.items():
            for plain in report["baselines"] if load != MOE_LOAD else ():
                rate = step_bytes(self.config, plain["batch"], plain["context"]) / plain["step_s"]
                share = f"{rate / bandwidth:.0%}" if bandwidth else "unknown"
                ran_on = (report["attention_kernel"], "yes" if report["graphs"] else "no")
                step_ms = f"{plain['step_s'] * 1e3:.2f} ms"
                steps.append((load, *ran_on, step_ms, f"{rate / 1e9:,.0f} GB/s", share))
            for run in report["runs"]:
                predicted, measured = run["predicted_speedup"], run["measured_speedup"]
                error = f"{predicted / measured - 1:+.1%}"
                speedups.append(
                    (load, str(run["draft_length"]), f"{predicted:.2f}×", f"{measured:.2f}×", error)
                )
            for step in report["tile_steps"]:
                ratios = (f"{step[key]:.2f}×" for key in ("predicted_step", "measured_step"))
                seen = {True: "yes", False: "no", None: "unclear"}[step["seen"]]
                tiles.append((load, f"{step['draft_length']} to {step['draft_length'] + 1}", *ratios, seen))
        if not steps:
            return []
        return [
            "## Plain step against the measured bandwidth",
            "The bytes are the 16-bit weights, without the embedding table, and the KV cache.",
            table(
                ("Load", "Attention", "CUDA graphs", "Step", "Bytes read", "Share of the bandwidth"), steps
            ),
            "## Predicted against measured speedup",
            table(("Load", "Draft length", "Predicted", "Measured", "Error"), speedups),
            "## The step at the tile's edge",
            "The step is the verify time with one token more than the tile holds, over that of a full tile. "
            "The matrix products may step at the same length. The kernel benchmark times attention alone.",
            table(("Load", "Draft length", "Predicted", "Measured", "Seen"), tiles),
        ]


def experts_summary(profile: dict) -> list[str]:
    experts = profile and profile["measurements"].get("experts")
    rows = []
    for weights, curve in experts["by_weights"].items() if experts else ():
        for each, time_s in zip(curve["rows"], curve["time_s"], strict=True):
            if each in (1, 4, 16):
                share = 2 * int(weights) / time_s / profile["bandwidth_bytes_per_s"]["value"]
                rows.append(
                    (experts["kernel"], f"{2 * int(weights) / 1e6:,.0f} MB", str(each), f"{share:.0%}")
                )
    header = ("Kernel", "Weights in use", "Rows for each expert", "Share of the bandwidth")
    return ["## Experts against the measured bandwidth", table(header, rows)]


def step_bytes(config: dict, batch: int, context: int) -> int:
    """What one plain step of a Llama must read, in 16 bits."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    layer = hidden * (2 * (heads + kv_heads) * head_dim + 3 * config["intermediate_size"])
    cache = 2 * kv_heads * head_dim * batch * context
    return 2 * (layers * (layer + cache) + hidden * config["vocab_size"])


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else "This was not measured."


def fenced(text: str) -> str:
    return f"```text\n{text.rstrip()}\n```" if text.strip() else ""


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--output", type=Path, help="The folder for the report and the profile. Default: reports."
    )
    parser.add_argument(
        "--toy", action="store_true", help="Rehearse on the CPU at toy sizes. Needs --output."
    )
    parser.add_argument(
        "--time-scale", type=float, default=1, help="Multiply the time limits, as 3 for a slower card."
    )
    options = parser.parse_args()
    if options.toy and options.output is None:
        parser.error("--toy needs --output, so that a rehearsal is not filed among the real reports")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's parts would ignore it
    folder = options.output or ROOT / "reports"
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(Path(scratch), toy=options.toy, time_scale=options.time_scale)
        code, name, why = (0, "rehearsal", "") if options.toy else check.python(["-c", NAME_THE_GPU], 120)
        if code != 0:
            reason = (why.strip().splitlines() or ["CUDA did not answer."])[-1]
            print(f"gpu-check needs a GPU. {reason}", file=sys.stderr)
            return 2
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            parser.error(f"cannot write in {folder}: {error.strerror}. Choose a folder with --output")
        print(f"Wrote {check.run(name.strip().splitlines()[-1], folder)}")
    return int(any(part.failure for part in check.parts))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("Stopped. The report holds the parts that had finished.", file=sys.stderr)
        sys.exit(130)
