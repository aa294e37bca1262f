"""The llama.cpp section of reports/accuracy.md. Each rig is predicted by a fit that has not seen it.

python -m benchmarks.desktop_accuracy
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.desktop_runs import UNEXPLAINED, Case, Passes, case
from benchmarks.fit_llama_cpp import BACKENDS, Runs, fit, gate_ratios
from benchmarks.public_data import data_folder, equal_weights, quantile
from specplan.engines.llama_cpp.costs import Costs
from specplan.setup.gates import WORTH_A_CHANGE
from specplan.validation.deployment_fit import MeasuredStep, fit_deployment, with_engine_costs

_BEFORE = """\
**What to expect on a new rig.** The last blind test was of the fit before this one, on 93 runs from new rigs.
On the 52 ungated runs its error was 30% / 57% (median / 90th percentile of the rows), its 80% range held 33%,
and it foresaw 3 of 8 losses. Left out in turn, its own rigs had given 8% / 20%. It had no model of a gate,
and was off by 37% / 72% over all 93. Those runs are now in the fit, and the formulas were revised with the
errors below in view: the kernels' twice, and the gate's four times. So those errors flatter."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    predicted: float
    interval: tuple[float, float]

    @property
    def error(self) -> float:
        return self.predicted / self.case.speedup - 1


def outcome(one: Case, costs: Costs) -> Outcome:
    """Through the planner itself. The gate's values and the range's width also come from `costs`."""
    prediction = one.predict(costs)
    low, high = prediction.speedup_range
    return Outcome(one, float(prediction.speedup[1]), (low[1], high[1]))


def _spread(errors: Sequence[float], sweeps: list[str]) -> str:
    sizes, weights = np.abs(errors), equal_weights(sweeps)
    return " / ".join(f"{quantile(sizes, share, weights):.1%}" for share in (0.5, 0.9))


def speedup_spread(found: list[Outcome]) -> str:
    return _spread([one.error for one in found], [one.case.sweep for one in found]) if found else ""


def inside(found: list[Outcome]) -> str:
    held = np.array([one.interval[0] <= one.case.speedup <= one.interval[1] for one in found])
    return f"{held @ equal_weights([one.case.sweep for one in found]):.0%} ({held.mean():.0%} of the rows)"


def _sweeps(cases: list[Case]) -> dict[tuple[str, ...], list[Case]]:
    """The runs that differ only in their length and gate."""
    groups = defaultdict(list)
    for one in cases:
        keys = (one.row[key] for key in ("context", "batch", "draft", "quant"))
        groups[one.sweep.removesuffix("-pmin"), *keys].append(one)
    return {
        key: group for key, group in groups.items() if len({(one.length, one.p_min) for one in group}) > 1
    }


def _first_run(group: list[Case]) -> Case:
    return min(group, key=lambda one: (one.p_min, abs(one.length - 3)))


def after_one_run(cases: list[Case], by_rig: dict[str, Costs]) -> list[tuple[Outcome, Outcome]]:
    """A sweep's other runs, before and after `validate --launch`'s fit to the first and a plain step."""
    found = []
    for group in _sweeps(cases).values():
        first, costs = _first_run(group), by_rig[group[0].rig]
        if not first.row["baseline_step_ms"]:
            continue
        setup, step_s = first.costed(costs), float(first.row["baseline_step_ms"]) / 1e3
        round_s = step_s * setup.predict([first.length]).accept_length[1] / first.speedup
        timed = [MeasuredStep(setup, 0, step_s), MeasuredStep(setup, first.length, round_s)]
        fitted = fit_deployment(timed, setup.drafter.method).costs
        for one in group:
            if one is not first:
                before = outcome(one, costs)
                speedup = with_engine_costs(one.costed(costs), fitted).predict([one.length]).speedup[1]
                found.append((before, replace(before, predicted=float(speedup))))
    return found


def regrets(cases: list[Case], by_rig: dict[str, Costs]) -> list[tuple[float, str]]:
    """For each sweep, the speedup lost by taking the run whose length and gate we would choose, or no draft.

    The planner is given the acceptance of one run only: the ungated one nearest to the default length of 3.
    """
    found = []
    for (name, *_), group in _sweeps(cases).items():
        known = _first_run(group)
        setup, choices = known.costed(by_rig[known.rig]), [(1.0, 1.0)]
        for one in group:
            merit = float(setup.with_gate(one.p_min).predict([one.length]).merit[1])
            choices.append((merit / (WORTH_A_CHANGE if one.p_min else 1), one.speedup))
        found.append((1 - max(choices)[1] / max(speedup for _, speedup in choices), name))
    return sorted(found, reverse=True)


def _figures(found: list[Outcome]) -> list[str]:
    errors, sweeps = np.array([one.error for one in found]), [one.case.sweep for one in found]
    losses, wins = ([one for one in found if (one.case.speedup < 1) == lost] for lost in (True, False))
    return [
        f"{len(found)} in {len(set(sweeps))}",
        speedup_spread(found),
        " / ".join(f"{value:.1%}" for value in np.percentile(np.abs(errors), [50, 90])),
        f"{quantile(errors, 0.5, equal_weights(sweeps)):+.1%}",
        f"{sum(one.predicted < 1 for one in losses)} of {len(losses)}",
        f"{sum(one.interval[0] < 1 for one in losses)} of {len(losses)}",
        f"{sum(one.predicted < 1 for one in wins)} of {len(wins)}",
        inside(found),
    ]


_QUANTITIES = (
    "Runs, in sweeps",
    "Error of the speedup, median / 90th percentile",
    "The same with every row weighing the same",
    "Median signed error (above 0 is hopeful)",
    "Losses foreseen",
    "Losses whose range reaches below 1",
    "Gains predicted to be losses",
    "Measurements inside the 80% range",
)


def _pass_spread(sweeps: list[Passes], by_rig: dict[str, Costs]) -> str:
    errors = [error for one in sweeps for error in one.ratios(by_rig[one.rig]) - 1]
    return _spread(errors, [one.sweep for one in sweeps for _ in one.rows]) if sweeps else ""


def _gate_spreads(cases: list[Case], by_rig: dict[str, Costs]) -> list[str]:
    ratios = [
        found
        for rig, costs in by_rig.items()
        for found in gate_ratios([one for one in cases if one.rig == rig], costs.gate)
    ]
    known = ([(row[0].sweep, row[column] - 1) for row in ratios if row[column]] for column in (1, 2))
    return [
        f"{_spread([e for _, e in rows], [name for name, _ in rows])} ({len(rows)} runs)" for rows in known
    ]


def _table(rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def section(data: Path) -> str:
    runs = Runs.read(data)
    shipped, by_rig = fit(runs)
    found = [outcome(one.under(by_rig[one.rig].gate), by_rig[one.rig]) for one in runs.cases]
    ungated, gated = ([one for one in found if bool(one.case.p_min) is kind] for kind in (False, True))
    unknown = (case(data, one.case.row, accept_length=None, accepted_share=None) for one in gated)
    typical = [outcome(one, by_rig[one.rig]) for one in unknown]
    lost, (share, tokens) = regrets(runs.cases, by_rig), _gate_spreads(runs.cases, by_rig)
    pairs = after_one_run([one.case for one in found], by_rig)
    before, after = (speedup_spread(list(side)) for side in zip(*pairs, strict=True))
    backends, rigs = [], []
    for backend in BACKENDS:
        own = [one for one in found if one.case.backend is backend]
        counts = len({one.case.rig for one in own}), len(own)
        backends.append(
            (backend, *counts, speedup_spread(own), inside(own), f"{shipped.errors[backend]:.2f}")
        )
    for rig in runs.rigs:
        own, passes = [one for one in found if one.case.rig == rig], [p for p in runs.passes if p.rig == rig]
        timings = sum(len(one.rows) for one in passes)
        rigs.append((rig, len(own), speedup_spread(own), timings, _pass_spread(passes, by_rig)))
    shares_only = sum(not one.case.row["accept_length"] for one in gated)
    worst = ", ".join(f"{one:.1%} in `{name}`" for one, name in lost[:3])
    mean_lost, timed = np.mean([one for one, _ in lost]), sum(len(one.rows) for one in runs.passes)
    return f"""## llama.cpp on desktop hardware

{_BEFORE}

These are public runs on {len(by_rig)} chips, from llama.cpp's own benchmarks, pull requests and issues (MIT),
sudoingX/qwen38-mtp and AIwork4me/Muse-Glimmer-30B-ROCm (Apache-2.0), thc1006's RTX 3090 and V100 studies
(CC0), InventiveHQ/speculative-decoding-consumer-gpus, mobius-style/gemma4-mtp-quality-study and
tiboitel/rtx-3060-mtp-benchmark (CC BY 4.0), TimGasch/llamacpp-mtp-speculative-rdna3, alexziskind1/draftbench
and SergiioB/intel-arc-pro-b70-inference-cookbook (MIT), and other posts and repositories. Each chip is left
out of the fit in turn, and predicted from its datasheet, the file's type, the build, the threads, the gate
and the run's true accept length. {shares_only} gated runs give only their accepted share. Every sweep weighs
the same.

| | Ungated | Gated | Both | Gated, with no acceptance given |
|---|---|---|---|---|
{_table(zip(_QUANTITIES, *map(_figures, (ungated, gated, found, typical)), strict=True))}

The table includes three runs that their sources do not explain, and that no fit uses:
`{"`, `".join(UNEXPLAINED)}`.

Given one ungated run's acceptance, our choice among a sweep's lengths and gates loses {mean_lost:.1%} of the
speedup on average, over {len(lost)} sweeps. The worst are {worst}.
The fit of `validate --launch` to that run and to plain decoding cuts the error on the sweep's other runs
({len(pairs)} in all) from {before} to {after}, given their true accept lengths. One of that fit's
values, the factor on the kernels' arithmetic, was added with these runs in view: without it, 4.6% / 21.5%.
From a sweep's ungated runs, a gated run's accepted share is off by {share}, and its accept length by
{tokens}. No run checks a stacked lookup, or a gate above batch 1.

| Backend | Chips | Runs | Speedup | Inside the range | Shipped log error of what a round adds |
|---|--:|--:|--:|--:|--:|
{_table(backends)}

The time of a pass is off by {_pass_spread(runs.passes, by_rig)}, on the {timed} timings in
{len(runs.passes)} sweeps whose model has a config. They span two years of builds.

| Chip left out | Runs | Speedup | Timings | Time of a pass |
|---|--:|--:|--:|--:|
{_table(rigs)}
"""


if __name__ == "__main__":
    print(section(data_folder()))
