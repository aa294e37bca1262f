"""The llama.cpp section of reports/accuracy.md. Each rig is predicted by a fit that has not seen it.

python -m benchmarks.desktop_accuracy
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.desktop_runs import UNEXPLAINED, Sweep, case_setup
from benchmarks.fit_llama_cpp import Runs, cost_error, held_out
from benchmarks.public_data import data_folder, equal_weights, quantile, read_rows
from specplan.engines.llama_cpp.costs import Costs
from specplan.speculation.server import Errors


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    row: dict[str, str]
    predicted: float
    interval: tuple[float, float]

    @property
    def measured(self) -> float:
        return float(self.row["speedup"])


def outcomes(data: Path, cases: list[Sweep], by_rig: dict[str, Costs]) -> list[Outcome]:
    """Through the planner itself. The range's width also comes from the other rigs alone."""
    widths = {rig: cost_error([sweep for sweep in cases if sweep.rig != rig], by_rig) for rig in by_rig}
    found = []
    for sweep in cases:
        for row in sweep.rows:
            setup = sweep.costed(by_rig[sweep.rig], case_setup(data, row))
            server = replace(setup.server, errors=Errors(widths[sweep.rig], widths[sweep.rig]))
            prediction = replace(setup, server=server).predict([int(row["draft_length"])])
            low, high = prediction.speedup_range
            found.append(Outcome(sweep, row, float(prediction.speedup[1]), (low[1], high[1])))
    return found


def _spread(errors: list[float], sweeps: list[str]) -> str:
    sizes, weights = np.abs(errors), equal_weights(sweeps)
    return " / ".join(f"{quantile(sizes, share, weights):.1%}" for share in (0.5, 0.9))


def speedup_spread(found: list[Outcome]) -> str:
    return _spread([one.predicted / one.measured - 1 for one in found], [one.sweep.name for one in found])


def regrets(found: list[Outcome]) -> list[tuple[float, str]]:
    """For each sweep over lengths, the speedup lost by taking the best predicted of them, or no draft."""
    groups = defaultdict(lambda: [(1.0, 1.0)])
    for one in found:
        groups[one.sweep.name, one.row["context"], one.row["batch"]].append((one.predicted, one.measured))
    return [
        (1 - max(pairs)[1] / max(measured for _, measured in pairs), name)
        for (name, *_), pairs in groups.items()
        if len(pairs) > 2
    ]


def _figures(found: list[Outcome]) -> list[str]:
    errors = np.array([one.predicted / one.measured - 1 for one in found])
    weights = equal_weights([one.sweep.name for one in found])
    losses, wins = ([one for one in found if (one.measured < 1) == lost] for lost in (True, False))
    inside = np.array([one.interval[0] <= one.measured <= one.interval[1] for one in found])
    lost = [regret for regret, _ in regrets(found)]
    return [
        f"{len(found)} in {len({one.sweep.name for one in found})}",
        speedup_spread(found),
        " / ".join(f"{value:.1%}" for value in np.percentile(np.abs(errors), [50, 90])),
        f"{quantile(errors, 0.5, weights):+.1%}",
        f"{np.mean(lost):.1%} / {max(lost):.1%} ({len(lost)} sweeps)",
        f"{sum(one.predicted < 1 for one in losses)} of {len(losses)}",
        f"{sum(one.interval[0] < 1 for one in losses)} of {len(losses)}",
        f"{sum(one.predicted < 1 for one in wins)} of {len(wins)}",
        f"{inside @ weights:.0%} ({inside.mean():.0%} of the rows)",
    ]


_QUANTITIES = (
    "Runs, in sweeps",
    "Error of the speedup, median / 90th percentile",
    "The same with every row weighing the same",
    "Median signed error (above 0 is hopeful)",
    "Speedup lost by taking our length, mean / worst",
    "Losses foreseen",
    "Losses whose range reaches below 1",
    "Gains predicted to be losses",
    "Measurements inside the 80% range",
)


def _pass_spread(sweeps: list[Sweep], by_rig: dict[str, Costs]) -> str:
    errors = [1e3 * sweep.pass_s(by_rig[sweep.rig]) / sweep.column("pass_ms") - 1 for sweep in sweeps]
    return _spread(list(np.concatenate(errors)), [sweep.name for sweep in sweeps for _ in sweep.rows])


def _rig_row(rig: str, runs: Runs, found: list[Outcome], by_rig: dict[str, Costs]) -> str:
    own, passes = (
        [one for one in found if one.sweep.rig == rig],
        [one for one in runs.passes if one.rig == rig],
    )
    speedups = f"{len(own)} | {speedup_spread(own)}" if own else "0 | "
    times = f"{sum(len(one.rows) for one in passes)} | {_pass_spread(passes, by_rig)}" if passes else "0 | "
    return f"| {rig} | {speedups} | {times} |"


def section(data: Path) -> str:
    runs = Runs.read(data)
    by_rig = held_out(runs)
    found = outcomes(data, runs.cases, by_rig)
    explained = [one for one in found if one.row["id"] not in UNEXPLAINED]
    table = zip(_QUANTITIES, _figures(explained), _figures(found), strict=True)
    cases = [row for row in read_rows(data / "desktop/cases.csv") if row["engine"] == "llama.cpp"]
    gated = sum(float(row["p_min"]) > 0 for row in cases)
    timed = sum(len(sweep.rows) for sweep in runs.passes)
    worst = ", ".join(f"{lost:.1%} in `{name}`" for lost, name in sorted(regrets(found))[:-4:-1])
    newline = "\n"
    return f"""## llama.cpp on desktop hardware

These are public runs on {len(by_rig)} chips, from llama.cpp's own benchmarks, pull requests and issues (MIT),
sudoingX/qwen38-mtp (Apache-2.0), thc1006's RTX 3090 and V100 studies (CC0),
InventiveHQ/speculative-decoding-consumer-gpus (CC BY 4.0) and other GitHub repositories. Each chip is left
out of the fit in turn, and predicted from its datasheet, the file's type, the build and the run's true accept
length. Every sweep weighs the same. The form of the formulas was chosen with all of these runs in view, so
a new rig may do a little worse.

| | Without the two unexplained runs | With them |
|---|---|---|
{newline.join(f"| {' | '.join(row)} |" for row in table)}

The unexplained runs are `{UNEXPLAINED[0]}` and `{UNEXPLAINED[1]}`.
Both fell to a quarter of the plain speed, and no fit uses their speedups. Of the {len(cases)} runs of
llama.cpp, {gated} are not scored because `--spec-draft-p-min` cut their drafts short, and
{len(cases) - gated - len(found)} because they give no accept length.

The three worst choices of length lose {worst}.

The time of a pass is off by {_pass_spread(runs.passes, by_rig)} (median / 90th percentile),
on the {timed} timings in {len(runs.passes)} sweeps whose model has a config. They span two years of builds.
The largest errors are on a chip that is nearly alone in its backend, and in attention at long
contexts on Radeons.

| Chip left out | Runs | Speedup | Timings | Time of a pass |
|---|--:|--:|--:|--:|
{newline.join(_rig_row(rig, runs, explained, by_rig) for rig in runs.rigs)}
"""


if __name__ == "__main__":
    print(section(data_folder()))
