"""Does `validate --launch` find what a sweep of restarts finds, and how soon? Writes reports/launch.md.

It wants a llama-server compiled for this CPU. Build one as benchmarks/llama_cpp.py says, but with
-DLLAMA_BUILD_SERVER=ON and the target llama-server. Then, on an idle machine:

    LLAMA_SERVER=/tmp/llama-build/bin/llama-server python -m benchmarks.launch

It takes about eight minutes on two cores, and the first time also writes 3.7 GB of GGUF files under .tools/.
Without $LLAMA_SERVER it uses the packaged server of scripts/test-server, and its report says so.
With --small it tries itself on the 135M model, and writes no report.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import specplan
from benchmarks.llama_server import SMALL_MODEL, convert, find_server, server_version
from benchmarks.local_runs import DRAFT, TARGET, table, write_page
from specplan.core.units import times
from specplan.hardware.catalogue import save_profile
from specplan.hardware.local import CPU, saved_profile
from specplan.validation.prompts import read_prompts, split_prompts
from specplan.validation.report import Validation

LONGEST = 12
PROMPTS = 8
"""Half of them are timed."""
NEW_TOKENS = 32


def timed(**settings: object) -> tuple[Validation, float]:
    start = time.perf_counter()
    report = specplan.validate(launch=True, **settings)
    if report.interrupted or any(launch.failure for launch in report.launches):
        raise SystemExit(report.interrupted or "\n".join(report.warnings))
    return report, time.perf_counter() - start


def rates(report: Validation) -> dict[int, float]:
    return {0: report.baseline_tokens_per_s} | {run.draft_length: run.tokens_per_s for run in report.runs}


def write_up(
    tuned: Validation, tuned_s: float, sweep: Validation, sweep_s: float, fitted: dict[int, float]
) -> list[str]:
    ours, swept = rates(tuned), rates(sweep)
    best, chosen = max(swept, key=swept.get), tuned.best_draft_length
    noise = max(abs(rate / swept[length] - 1) for length, rate in ours.items())
    unseen = [run for run in sweep.runs if run.draft_length not in ours]

    def errors(predicted: dict[int, float]) -> str:
        sizes = sorted(abs(predicted[run.draft_length] / run.measured_speedup - 1) for run in unseen)
        return f"median {sizes[len(sizes) // 2]:.1%}, worst {sizes[-1]:.1%}"

    order = ", ".join(str(launch.draft_length or "plain") for launch in tuned.launches)
    figures = [
        (
            f"Tokens/s at our length ({chosen}) against the sweep's best ({best}), in the sweep",
            f"{swept[chosen] / swept[best] - 1:+.1%}",
        ),
        ("Noise: the most that two launches of one length differed", f"{noise:.1%}"),
        ("Launches", f"{len(tuned.launches)} ({order}) against {len(sweep.launches)}"),
        ("Wall time", f"{tuned_s:.0f} s against {sweep_s:.0f} s: {tuned_s / sweep_s:.0%}"),
        (f"The fitted profile's error at the {len(unseen)} lengths that were not launched", errors(fitted)),
        ("The same before the fit", errors({run.draft_length: run.predicted_speedup for run in unseen})),
    ]
    rows = [
        (
            run.draft_length,
            f"{run.tokens_per_s:.1f}",
            f"{ours[run.draft_length]:.1f}" if run.draft_length in ours else "-",
            times(run.measured_speedup),
            times(run.predicted_speedup),
            times(fitted[run.draft_length]),
        )
        for run in sweep.runs
    ]
    header = ("Length", "Sweep, tokens/s", "`--launch`, tokens/s", "Sweep", "First prediction", "Fitted")
    return [
        table(("Figure", "Measured"), figures),
        f"The first prediction was {tuned.verdict}. {tuned.reason}",
        table(header, [("plain", f"{swept[0]:.1f}", f"{ours[0]:.1f}", "-", "-", "-"), *rows]),
    ]


def main() -> None:
    if (server := find_server()) is None:
        raise SystemExit(__doc__)
    small = "--small" in sys.argv
    pair = ((SMALL_MODEL, "Q8_0"), (SMALL_MODEL, "Q4_0")) if small else ((TARGET, "F16"), (DRAFT, "F16"))
    longest, new_tokens = (4, 8) if small else (LONGEST, NEW_TOKENS)
    profile = saved_profile(CPU) or specplan.profile_gpu(CPU)
    plan = {"engine": "llama.cpp", "model": convert(*pair[0]), "draft": convert(*pair[1])}
    threads = 1 if small else os.cpu_count()

    with tempfile.TemporaryDirectory() as scratch:
        prompts, saved, gpu, fit = (
            Path(scratch, name) for name in ("a.txt", "a.json", "cpu.json", "fit.json")
        )
        chosen = split_prompts(read_prompts(None), PROMPTS)[0]
        prompts.write_text("".join(" ".join(prompt.text.split()) + "\n" for prompt in chosen))
        save_profile(profile, gpu)
        run = plan | {"gpu": gpu, "prompts": prompts, "max_new_tokens": new_tokens, "launch_dir": scratch}
        run |= {"server_command": [server], "server_args": ["--threads", threads]}
        tuned, tuned_s = timed(**run, output=saved, save_profile=fit)
        sweep, sweep_s = timed(**run, draft_lengths=range(1, longest + 1), max_launches=1 + longest)
        replan = plan | {"gpu": fit, "acceptance_from": saved, "context": tuned.scenario.context}
        fitted = {n: specplan.recommend(**replan, draft_length=n).speedup for n in range(1, longest + 1)}

    results = write_up(tuned, tuned_s, sweep, sweep_s, fitted)
    if small:
        print("\n\n".join(results))
        return
    build = "compiled for this CPU" if "LLAMA_SERVER" in os.environ else "a packaged, generic build"
    write_page(
        "launch",
        "Tuning by launches, against a sweep",
        f"{profile.name}, {threads} threads; llama-server {server_version()}, {build}",
        f"{TARGET} drafted by {DRAFT}, both in float16: batch 1, greedy, {PROMPTS // 2} built-in prompts, up "
        f"to {NEW_TOKENS} new tokens each. `validate --launch` runs with its default of at most 4 launches, "
        f"and is given no acceptance. The sweep then starts the plain server and each length from 1 to "
        f"{LONGEST}, and times the same requests in the same way.",
        *results,
        "The fitted column is `recommend` with the saved profile and the report's acceptance. With so few "
        "tokens, where a round happens to end can move a length's speed, and no fit follows that.",
    )


if __name__ == "__main__":
    main()
