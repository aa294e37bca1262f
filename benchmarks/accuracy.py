"""Write reports/accuracy.md and its plot: every prediction against measurements that its fit did not see.

python -m benchmarks.accuracy
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import desktop_accuracy
from benchmarks.fit_engines import ASSUMED, PRIORS, Evidence, Planner, Ranges, shipped_values
from benchmarks.fit_verify_kernels import VerifyTimings
from benchmarks.kernel_accuracy import HeldOut, kernel_accuracy
from benchmarks.public_data import ROOT, data_folder, quantile, read_rows
from benchmarks.published_runs import (
    Run,
    consumer_cards,
    fitted_runs,
    loaded_servers,
    notes_of,
    whole_requests,
)
from benchmarks.serving_accuracy import (
    SPEEDUPS,
    Points,
    coverage,
    datasheet_speedup,
    formula_speedup,
    length_losses,
)

_KERNEL_NAMES = {
    "gemm": "GEMM",
    "decode_attention": "Decode attention",
    "verify_attention": "Verify attention (FlashAttention-2)",
    "mla_decode": "MLA decode",
    "moe": "MoE layer",
    "allreduce": "All-reduce",
}
_TIMES = {
    "decode-dominated": "NVIDIA, little prefill",
    "prefill-heavy": "NVIDIA, much prefill or queueing",
    "data-parallel": "Data-parallel attention, decode workers",
    "amd": "AMD Instinct",
}
_DOUBT = 3
_COLUMNS = ["Runs", "Sources", "Error, source left out", "Bias", "Error of the shipped fit"]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def pair(errors: tuple[float, float]) -> str:
    return f"{errors[0]:.1%} / {errors[1]:.1%}"


def class_row(name: str, keep: Callable[[Run], bool], held: Points, shipped: Points) -> list[str]:
    part = held.where(keep)
    counts = len(part.runs), len({run.source for run in part.runs})
    return [name, *map(str, counts), pair(part.errors), f"{part.bias:+.0%}", pair(shipped.where(keep).errors)]


def in_table(name: str) -> Callable[[Run], bool]:
    return lambda run: run.table == name


def worst_sweeps(points: Points) -> str:
    sweeps = {run.sweep for run in points.runs}
    parts = {name: points.where(lambda run, name=name: run.sweep == name) for name in sweeps}
    worst = sorted(parts, key=lambda name: -abs(parts[name].signed).mean())[:6]
    rows = []
    for name in worst:
        low, middle, high = np.percentile(parts[name].signed, [0, 50, 100])
        rows.append([f"`{name}`", str(len(parts[name].runs)), f"{middle:+.0%}", f"{low:+.0%} to {high:+.0%}"])
    return table(["Sweep", "Runs", "Median error", "Least to most"], rows)


def losing_table(speedups: Points, whole: Points) -> str:
    parts = {
        "Those above, source left out": speedups,
        "Long prompts, short replies": whole.where(lambda run: "kv_limited" not in notes_of(run.row)),
        "A full KV cache": whole.where(lambda run: "kv_limited" in notes_of(run.row)),
        "All": Points(speedups.runs + whole.runs, np.append(speedups.predicted, whole.predicted)),
    }
    rows = []
    for name, part in parts.items():
        lose, foreseen = part.measured < 1, part.predicted < 1
        caught = f"{(lose & foreseen).sum()} of {lose.sum()}"
        alarms = f"{(~lose & foreseen).sum()} of {(~lose).sum()}"
        rows.append([name, str(len(part.runs)), pair(part.errors), caught, alarms])
    return table(["Runs", "Count", "Error", "Losses foreseen", "Gains called losses"], rows)


def values_table(evidence: Evidence) -> str:
    def shown(name: str, value: float) -> str:
        if name == "portable_rate":
            return f"{value / 1e9:.3g} GB/s"
        return f"{value * 1e6:.3g} µs" if name.endswith("_s") else f"{value:.2f}"

    rows, undetermined = [], evidence.undetermined()
    for name, value in shipped_values().items():
        folds = [planner.values[name] for planner in evidence.held_out.values()]
        spread = f"{shown(name, min(folds))} to {shown(name, max(folds))}"
        origin = "assumed" if name in undetermined else "fitted"
        rows.append([f"`{name}`", shown(name, PRIORS[name][0]), shown(name, value), spread, origin])
    rows += [[f"`{name}`", *[shown(name, value)] * 2, "", "assumed"] for name, value in ASSUMED.items()]
    return table(["Value", "First guess", "Shipped", "With one source left out", "Origin"], rows)


def kernel_table(kernels: list[HeldOut], verify: VerifyTimings) -> str:
    rows = [[_KERNEL_NAMES[one.table], one.left_out, pair(one.errors())] for one in kernels]
    misses = abs(np.expm1(verify.held_out_errors()))
    for name, kept in (("kernels that pack", verify.packs), ("a block for each token", ~verify.packs)):
        errors = tuple(quantile(misses[kept], share, verify.weights[kept]) for share in (0.5, 0.9))
        rows.append([f"Verify against plain attention, {name}", "the source", pair(errors)])
    return table(["Kernel", "Left out", "Error"], rows)


def sources(data: Path) -> str:
    names = ("published/speedups", "serving/cases", "serving/steps", "serving/verify_kernels", "rigs/serving")
    urls = {row["source_url"] for name in names for row in read_rows(data / f"{name}.csv")}
    projects = {"/".join(url.split("/")[:5]) for url in urls}
    return "\n".join(f"- <{url}>" for url in sorted(projects))


def plot(predictors: dict[str, Points], times: Points, kernels: list[HeldOut], path: Path) -> None:
    unseen = {one.table: one for one in kernels if one.left_out == "shapes"}
    panels = {f"Speedup: {name}": (one.measured, one.predicted) for name, one in predictors.items()}
    panels["Time per token, ms"] = (times.measured * 1e3, times.predicted * 1e3)
    for name in ("gemm", "decode_attention"):
        panels[f"{_KERNEL_NAMES[name]}, µs"] = (unseen[name].measured_s * 1e6, unseen[name].predicted_s * 1e6)
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    for axes, (title, (measured, predicted)) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        ends = (0, 8) if title.startswith("Speedup") else (0.8 * measured.min(), 1.2 * measured.max())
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
    runs = fitted_runs(data)
    evidence, planner = Evidence(runs, shipped_values()), Planner(shipped_values())
    held, shipped = Points(runs, evidence.held_out_predictions(runs)), Points(runs, planner.predict(runs))
    speedups, times = held.where(lambda run: run.is_speedup), held.where(lambda run: run.table in _TIMES)
    wide = loaded_servers(data, quantised_kv=None)
    wide_cache = Points(wide, evidence.held_out_predictions(wide))
    untold = [run.with_default_engine() for run in speedups.runs]
    doubting = Evidence(runs, shipped_values(), doubt=_DOUBT)
    cards, whole = consumer_cards(data), whole_requests(data)
    on_cards = Points(cards, planner.predict(cards))
    ranges, kernels = Ranges(evidence), kernel_accuracy(data)
    inside, width = coverage(ranges)
    predictors = {
        "specplan": speedups,
        "datasheet roofline": Points(speedups.runs, np.array([*map(datasheet_speedup, speedups.runs)])),
        "Leviathan's formula": Points(speedups.runs, np.array([*map(formula_speedup, speedups.runs)])),
    }
    plot(predictors, times, kernels, ROOT / "reports" / "accuracy.png")
    ranking = [[name, pair(one.errors), f"{one.bias:+.0%}"] for name, one in predictors.items()]
    shipped_speedups = shipped.where(lambda run: run.is_speedup)
    speedup_rows = [
        [*class_row(name, keep, speedups, shipped_speedups), f"{coverage(ranges, keep)[0]:.0%}"]
        for name, keep in SPEEDUPS.items()
    ]
    time_rows = [class_row(label, in_table(name), held, shipped) for name, label in _TIMES.items()]
    template = (Path(__file__).parent / "accuracy_template.md").read_text(encoding="utf-8")
    return template.format(
        speedups=table(["Speedup", *_COLUMNS, "Inside the range"], speedup_rows),
        times=table(["Time per token", *_COLUMNS], time_rows),
        wide_decode=pair(wide_cache.where(in_table("decode-dominated")).errors),
        wide_prefill=pair(wide_cache.where(in_table("prefill-heavy")).errors),
        doubting=pair(Points(speedups.runs, doubting.held_out_predictions(speedups.runs)).errors),
        untold=pair(Points(untold, evidence.held_out_predictions(untold)).errors),
        card_runs=len(cards),
        card_errors=pair(on_cards.errors),
        cards=worst_sweeps(on_cards),
        inside=inside,
        width=width,
        lost=length_losses(ranges.cases),
        lost_from_one=length_losses(ranges.cases, from_one_length=True),
        predictors=table(["Predictor", "Error", "Bias"], ranking),
        worst_speedups=worst_sweeps(speedups),
        worst_times=worst_sweeps(times),
        losses=losing_table(speedups, Points(whole, planner.predict(whole))),
        values=values_table(evidence),
        desktop=desktop_accuracy.section(data).strip(),
        kernels=kernel_table(kernels, VerifyTimings(data)),
        sources=sources(data),
    )


if __name__ == "__main__":
    text = report(data_folder())
    (ROOT / "reports" / "accuracy.md").write_text(text, encoding="utf-8")
    print(text)
