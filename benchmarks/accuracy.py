"""Write reports/accuracy.md and its plot: every prediction against measurements that its fit did not see.

python -m benchmarks.accuracy
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import fit_acceptance
from benchmarks.fit_engines import Evidence
from benchmarks.kernel_accuracy import HeldOut, kernel_accuracy
from benchmarks.public_data import ROOT, data_folder, read_rows
from benchmarks.published_runs import Run, decode_steps, notes_of, speedup_cases, whole_requests
from benchmarks.serving_accuracy import (
    HeldOutCases,
    Points,
    datasheet_speedup,
    formula_speedup,
    speedup_points,
    step_points,
)
from specplan.planning.recommend import recommend_for
from specplan.speculation.typical import TYPICAL

_KERNEL_NAMES = {
    "gemm": "GEMM",
    "decode_attention": "Decode attention",
    "verify_attention": "Verify attention (FlashAttention-2)",
    "mla_decode": "MLA decode",
    "moe": "MoE layer",
    "allreduce": "All-reduce",
}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def pair(errors: tuple[float, float]) -> str:
    return f"{errors[0]:.1%} / {errors[1]:.1%}"


def figure_row(
    name: str, left_out: str, errors: tuple[float, float], target: tuple[float, float] | None
) -> list[str]:
    if target is None:
        return [name, left_out, pair(errors), ""]
    verdict = "" if errors[0] <= target[0] and errors[1] <= target[1] else ": **missed**"
    return [name, left_out, pair(errors), f"{target[0]:.0%} / {target[1]:.0%}{verdict}"]


def headline_table(kernels: list[HeldOut], steps: Points, steps_fp8: Points, held: HeldOutCases) -> str:
    setup = "engine, GPU and model"
    bases = {
        basis: held.points.where([r.row["basis"] == basis for r in held.cases]) for basis in ("decode", "e2e")
    }
    coverage = held.coverage()
    rows = [
        figure_row("Speedup", setup, held.points.errors, (0.08, 0.21)),
        figure_row("- published as time per token", setup, bases["decode"].errors, None),
        figure_row("- published as throughput, against our decode speedup", setup, bases["e2e"].errors, None),
        figure_row("Speedup lost by taking our length (mean / worst)", setup, held.losses(), (0.01, 0.05)),
        figure_row(
            "- told the accept length at one length only", setup, held.losses(from_one_length=True), None
        ),
        [
            "Inside `speedup_range`",
            setup,
            f"{coverage:.0%}",
            "70% to 90%" + ("" if 0.7 <= coverage <= 0.9 else ": **missed**"),
        ],
        figure_row("Time per token", "the model", steps.errors, (0.10, 0.28)),
        figure_row("- if quantised runs had an fp8 KV cache", "the model", steps_fp8.errors, None),
        *(figure_row(_KERNEL_NAMES[one.table], one.left_out, one.errors(), one.target) for one in kernels),
    ]
    return table(["Quantity", "Left out", "Error", "Target"], rows)


def worst_speedups(points: Points) -> str:
    """Each setup's worst case, from the worst, with the part of the round in which the miss lies."""
    worst = {}
    for index in np.argsort(-abs(points.signed)):
        worst.setdefault(points.runs[index].place, index)
    rows = []
    for index in list(worst.values())[:5]:
        run = points.runs[index]
        accept = run.setup.scenario.accept_length
        costs = (f"{accept / speedup[index] - 1:.0%}" for speedup in (points.predicted, points.measured))
        rows.append([f"`{run.row['id']}`", f"{points.signed[index]:+.0%}", *costs, run.row["assumed"]])
    return table(
        ["Case", "Error", "A round adds, predicted", "Measured", "Inputs that the source leaves out"], rows
    )


def worst_steps(points: Points) -> str:
    sweeps = {
        name: points.where([run.sweep == name for run in points.runs])
        for name in {r.sweep for r in points.runs}
    }
    worst = sorted(sweeps, key=lambda name: -abs(np.median(sweeps[name].signed)))[:5]
    rows = [[name, str(len(sweeps[name].runs)), f"{np.median(sweeps[name].signed):+.0%}"] for name in worst]
    return table(["Model, engine, GPU", "Rows", "Median error"], rows)


def losing_table(runs: list[Run]) -> str:
    points = speedup_points(runs, [recommend_for(run.setup).end_to_end.speedup for run in runs])
    full = ["kv_limited" in notes_of(run.row) for run in runs]
    rows = []
    for name, keep in (("Long prompts, short replies", [not one for one in full]), ("A full KV cache", full)):
        part = points.where(keep)
        lose, foreseen = part.measured < 1, part.predicted < 1
        caught, alarms = (
            f"{(lose & foreseen).sum()} of {lose.sum()}",
            f"{(~lose & foreseen).sum()} of {(~lose).sum()}",
        )
        rows.append([name, str(len(part.runs)), pair(part.errors), caught, alarms])
    return table(["Runs", "Count", "Error", "Losses foreseen", "Gains called losses"], rows)


def capacity_table(data: Path, cases: list[Run]) -> str:
    notes = {row["id"]: notes_of(row) for row in read_rows(data / "published" / "speedups.csv")}
    logged = {run.sweep: run for run in reversed(cases) if "spec_kv_tokens" in notes[run.row["id"]]}
    figures = {}
    for run in logged.values():
        memory, note = recommend_for(run.setup).memory, notes[run.row["id"]]
        figures["None"] = memory.baseline_kv_tokens, int(note["baseline_kv_tokens"])
        figures[run.row["draft"].split("--")[-1].removesuffix(".json")] = (
            memory.kv_tokens,
            int(note["spec_kv_tokens"]),
        )
    rows = [
        [name, f"{ours:,}", f"{theirs:,}", f"{ours / theirs - 1:+.0%}"]
        for name, (ours, theirs) in figures.items()
    ]
    return table(["Drafter", "Predicted tokens", "Logged by vLLM", "Error"], rows)


def acceptance_table(data: Path) -> str:
    published = read_rows(data / "published" / "acceptance.csv")
    rows = []
    for method in fit_acceptance.FITTED:
        typical = TYPICAL[method]
        sweeps = [
            one for one in fit_acceptance.chain_series(published, method).values() if len(dict(one)) > 1
        ]
        errors = [
            np.quantile([abs(e) for one in sweeps for e in fit_acceptance.extension_errors(one, fade)], 0.8)
            for fade in (typical.fade, 1.0)
        ]
        first = f"{typical.median:.2f} ({typical.low:.2f} to {typical.high:.2f})"
        rows.append(
            [method, str(typical.series), first, f"{typical.fade:g}", *(f"{error:.1%}" for error in errors)]
        )
    return table(
        [
            "Method",
            "Series",
            "First position (80% of them)",
            "Fade",
            "Error at other depths",
            "With a constant alpha",
        ],
        rows,
    )


def sources(data: Path) -> str:
    rows = [
        row for name in ("speedups", "acceptance") for row in read_rows(data / "published" / f"{name}.csv")
    ]
    return "\n".join(f"- <{url}>" for url in sorted({row["source_url"].split("/blob/")[0] for row in rows}))


def plot(predictors: dict[str, Points], steps: Points, kernels: list[HeldOut], path: Path) -> None:
    unseen = {one.table: one for one in kernels if one.left_out == "shapes"}
    panels = {f"Speedup: {name}": (one.measured, one.predicted) for name, one in predictors.items()}
    panels["Time per token, ms"] = (steps.measured * 1e3, steps.predicted * 1e3)
    for name in ("gemm", "decode_attention"):
        panels[f"{_KERNEL_NAMES[name]}, µs"] = (unseen[name].measured_s * 1e6, unseen[name].predicted_s * 1e6)
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    for axes, (title, (measured, predicted)) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        ends = (0.6, 8) if title.startswith("Speedup") else (0.8 * measured.min(), 1.2 * measured.max())
        axes.plot(ends, ends, color="0.5", linewidth=0.8)
        axes.scatter(measured, predicted, s=10 if len(measured) < 1000 else 1, alpha=0.5, linewidths=0)
        scale = "linear" if title.startswith("Speedup") else "log"
        axes.set(
            title=title,
            xlabel="measured",
            ylabel="predicted",
            xscale=scale,
            yscale=scale,
            xlim=ends,
            ylim=ends,
        )
        axes.minorticks_off()
    figure.savefig(path, dpi=90)


def report(data: Path) -> str:
    evidence = Evidence(decode_steps(data), speedup_cases(data))
    held, kernels = HeldOutCases(evidence), kernel_accuracy(data)
    fits = evidence.held_out(evidence.steps, "shape")
    steps, steps_fp8 = step_points(evidence.steps, fits), step_points(decode_steps(data, "fp8"), fits)
    cases = evidence.cases
    predictors = {
        "specplan": held.points,
        "datasheet roofline": speedup_points(cases, [datasheet_speedup(run) for run in cases]),
        "Leviathan's formula": speedup_points(cases, [formula_speedup(run) for run in cases]),
    }
    plot(predictors, steps, kernels, ROOT / "reports" / "accuracy.png")
    ranking = [
        [name, pair(one.errors), f"{one.weights @ (one.signed > 0):.0%}"] for name, one in predictors.items()
    ]
    return (
        (Path(__file__).parent / "accuracy_template.md")
        .read_text(encoding="utf-8")
        .format(
            headline=headline_table(kernels, steps, steps_fp8, held),
            cases=len(cases),
            sweeps=len({run.sweep for run in cases}),
            setups=len({run.place for run in cases}),
            steps=len(steps.runs),
            predictors=table(["Predictor", "Error", "Too hopeful in"], ranking),
            worst_speedups=worst_speedups(held.points),
            worst_steps=worst_steps(steps),
            losses=losing_table(whole_requests(data)),
            capacity=capacity_table(data, cases),
            acceptance=acceptance_table(data),
            sources=sources(data),
        )
    )


if __name__ == "__main__":
    text = report(data_folder())
    (ROOT / "reports" / "accuracy.md").write_text(text, encoding="utf-8")
    print(text)
