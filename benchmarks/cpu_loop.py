"""Profile, predict and confirm on this CPU. Writes reports/cpu-loop.md.

Run `python -m benchmarks.cpu_loop` on an idle machine. It takes about seven minutes and 8 GB of memory.
"""

import time

import specplan
from benchmarks.local_runs import DRAFT, TARGET, table, this_cpu, write_page
from specplan.core.units import seconds, times
from specplan.render.progress import showing_progress
from specplan.validation.local.drift import describe_bandwidth
from specplan.validation.report import Validation

LENGTHS = (3, 4, 5, 7, 11, 15)
NEW_TOKENS = 48


def main() -> None:
    with showing_progress():
        start = time.perf_counter()
        specplan.profile_gpu("cpu")
        profile_s = time.perf_counter() - start
        report = specplan.validate(
            model=TARGET, draft=DRAFT, device="cpu", draft_lengths=LENGTHS, max_new_tokens=NEW_TOKENS
        )
    baseline = report.baselines[0]
    write_page(
        "cpu-loop",
        "Profile, predict, confirm on a CPU",
        this_cpu(),
        f"{TARGET} drafted by {DRAFT}, batch 1. Prompts: {report.conditions['Prompts']}. Acceptance was "
        f"{report.conditions['Acceptance']}. The profile took {profile_s:.0f} s. Memory was read at "
        f"{describe_bandwidth(report.bandwidth)}.",
        table(("Figure", "Measured"), figures(report)),
        f"Plain decoding ran at {baseline.tokens_per_s:.1f} tokens/s: {seconds(baseline.step_s)} a step, "
        f"against a predicted {seconds(baseline.predicted_step_s)}. Lossless: {report.lossless}. "
        f"Verdict: {report.verdict}.",
        table(
            (
                "Length",
                "Predicted",
                "Measured",
                "95% interval",
                "Error",
                "From acceptance",
                "From cost",
                "Tokens/s",
            ),
            [
                (
                    run.draft_length,
                    times(run.predicted_speedup),
                    times(run.measured_speedup),
                    "{:.2f} to {:.2f}".format(*run.measured_range),
                    f"{run.error:+.1%}",
                    f"{1 / run.acceptance_factor - 1:+.1%}",
                    f"{1 / run.cost_factor - 1:+.1%}",
                    f"{run.tokens_per_s:.1f}",
                )
                for run in report.runs
            ],
        ),
    )


def figures(report: Validation) -> list[tuple[str, ...]]:
    speedups = {0: 1.0} | {run.draft_length: run.measured_speedup for run in report.runs}
    recommended, best = report.recommended_draft_length, max(speedups, key=speedups.get)
    if recommended not in speedups:
        raise SystemExit(f"The recommended length here is {recommended}: add it to LENGTHS.")
    worst, regret = max(abs(run.error) for run in report.runs), 1 - speedups[recommended] / speedups[best]
    return [
        ("Predicted speedup against measured, at the worst length", f"{worst:.1%}"),
        (f"The recommended length ({recommended}) against the best ({best})", f"{regret:.1%}"),
        ("Speculative against plain decoding", times(speedups[recommended])),
    ]


if __name__ == "__main__":
    main()
