"""Write reports/acceptance.md: `python -m benchmarks.acceptance_accuracy`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.acceptance_data import Series, on_random_tokens, read_series, source_of
from benchmarks.fit_acceptance import count_sources, fit, follows_context, short_series, spreads
from benchmarks.public_data import ROOT, data_folder, equal_weights, quantile, read_rows
from benchmarks.published_runs import consumer_cards, notes_of, rig_cases, speedup_cases, whole_requests
from specplan.core.methods import Method
from specplan.core.names import Task
from specplan.core.notes import Notes
from specplan.setup.acceptance import expect
from specplan.speculation.acceptance import SurvivalCurve
from specplan.speculation.typical import TYPICAL, USUAL_TRAINED_CONTEXT, Tables, Typical


@dataclass(frozen=True)
class HeldOut:
    """A published accept length against the fit to all the other sources."""

    series: Series
    measured: float
    low: float
    median: float
    high: float

    @property
    def inside(self) -> bool:
        return self.low <= self.measured <= self.high


@cache
def without(data: Path, source: str) -> Tables:
    return fit([one for one in read_series(data) if one.of.source != source], spreads(data))


def _lengths(typical: Typical, depth: int) -> list[float]:
    firsts = (typical.low, typical.median, typical.high)
    return [float(SurvivalCurve(first, typical.fade).accept_lengths(depth)[-1]) for first in firsts]


def leave_sources_out(
    data: Path, series: list[Series], *, drafters: bool = True, contexts: bool = True
) -> list[HeldOut]:
    """Prompts of unstated kind get the default task, as they would from a user. A lone source is skipped."""
    results = []
    for one in series:
        of, tables = one.of, without(data, one.of.source)
        drafter = of.drafter if drafters else None
        if typical := tables.lookup(of.method, of.task or Task.CHAT, of.family, drafter, of.temperature):
            if contexts and follows_context(of.method):
                typical = tables.at_context(typical, of.method, of.reach, of.context)
            results += [HeldOut(one, length, *_lengths(typical, depth)) for depth, length in one.points]
    return results


def held_out_weights(results: list[HeldOut]) -> np.ndarray:
    """Each source weighs the same, and so does each of its series."""
    counts = Counter(one.of.source for one in {result.series for result in results})
    weights = np.array([1 / counts[r.series.of.source] / len(r.series.points) for r in results])
    return weights / weights.sum()


def _table(header: str, rows: list[str]) -> str:
    return "\n".join(
        [f"| {header} |", "|---" * (header.count("|") + 1) + "|", *(f"| {row} |" for row in rows)]
    )


def _errors(signed: np.ndarray, weights: np.ndarray) -> str:
    median, worst = (quantile(abs(signed), share, weights) for share in (0.5, 0.9))
    return f"{median:.0%} / {worst:.0%} | {quantile(signed, 0.5, weights):+.0%}"


def _held_out_table(groups: dict[str, list[HeldOut]]) -> str:
    rows = []
    for name, group in groups.items():
        if group:
            weights = held_out_weights(group)
            signed, widths = np.array([(r.median / r.measured - 1, r.high / r.low) for r in group]).T
            rows.append(
                f"{name} | {count_sources(r.series for r in group)} | {len(group)} "
                f"| {_errors(signed, weights)} | {weights @ [r.inside for r in group]:.0%} "
                f"| {quantile(widths, 0.5, weights):.2f}"
            )
    return _table("Left out | Sources | Figures | Error | Bias | Inside the range | High over low", rows)


def _short_prompts(data: Path) -> str:
    series = short_series(read_series(data))
    results, plain = leave_sources_out(data, series), leave_sources_out(data, series, drafters=False)

    def has_own(result: HeldOut) -> bool:
        return result.series.of.drafter in without(data, result.series.of.source).drafter_powers

    known = [r for r in results if r.series.of.task]
    return _held_out_table(
        {
            "All": results,
            "**The task is known**": known,
            "... and the drafter is in the catalogue": [r for r in known if r.series.of.drafter],
            "Another source ran the drafter": list(filter(has_own, results)),
            "... with its own figures ignored": list(filter(has_own, plain)),
            **{
                f"Task: {t or 'not stated'}": [r for r in results if r.series.of.task is t]
                for t in (*Task, None)
            },
            **{str(method): [r for r in results if r.series.of.method is method] for method in Method},
        }
    )


def _long_prompts(data: Path) -> str:
    long = [one for one in read_series(data) if one.of.context > USUAL_TRAINED_CONTEXT]
    heads = [one for one in long if follows_context(one.of.method)]
    return _held_out_table(
        {
            "Heads": leave_sources_out(data, heads),
            "... with the context ignored": leave_sources_out(data, heads, contexts=False),
            "MTP and draft models": leave_sources_out(data, [one for one in long if one not in heads]),
        }
    )


def _fitted() -> str:
    rows = []
    for method, typical in TYPICAL.by_method.items():
        depth = 15 if method is Method.DFLASH else 7 if method.traits.block else 3
        low, chat, high = _lengths(typical, depth)
        others = [TYPICAL.lookup(method, task) for task in (Task.CODE, Task.MATH)]
        others.append(TYPICAL.lookup(method, Task.CHAT, temperature=1))
        figures = " | ".join(f"{_lengths(one, depth)[1]:.2f}" for one in others)
        rows.append(
            f"{method} | {typical.sources} | {typical.fade:g} | {depth} "
            f"| {chat:.2f} ({low:.2f} to {high:.2f}) | {figures}"
        )
    return _table(
        "Method | Sources | Fade | Draft length | Chat (80% range) | Code | Maths | Chat at temperature 1",
        rows,
    )


@dataclass(frozen=True)
class FirstPlan:
    """A timed run, planned with no accept length."""

    row: dict[str, str]
    case: tuple
    """What the runs of one server and load share."""
    speedup: float
    interval: tuple[float, float]
    advised: int
    advised_low: float

    @property
    def measured(self) -> float:
        return float(self.row["speedup"])


def first_plans(data: Path) -> Iterator[FirstPlan]:
    """The typical acceptance is fitted without the run's source."""
    urls = {row["id"]: row["source_url"] for row in read_rows(data / "published" / "speedups.csv")}
    for table, runs in (
        ("rigs", rig_cases(data)),
        ("others", [*speedup_cases(data), *consumer_cards(data), *whole_requests(data)]),
    ):
        for run in runs:
            setup, row = run.setup, run.row
            if not run.is_speedup or setup.scenario.tree_tokens or on_random_tokens(row):
                continue
            scenario = setup.scenario.model_copy(update={"accept_length": None, "draft_length": None})
            source = source_of(row.get("source_url") or urls[row["id"]])
            with patch("specplan.setup.typical.TYPICAL", without(data, source)):
                facts = {"target": setup.target, "draft": setup.spec.draft, "context": setup.context}
                guess = expect(scenario, setup.drafter.method, None, Notes(), **facts)
            prediction = replace(setup, expectation=guess).search([run.length])
            at, best = prediction.lengths.index(run.length), int(prediction.best())
            low, high = prediction.speedup_range
            dataset = notes_of(row).get("dataset") if "notes" in row else None
            case = (table, run.sweep, dataset, setup.batch, setup.context)
            yield FirstPlan(
                row, case, prediction.speedup[at], (low[at], high[at]), prediction.lengths[best], low[best]
            )


def _first_time(data: Path) -> str:
    every, rows = list(first_plans(data)), []
    for name, plans in (
        ("The further rigs", [one for one in every if one.case[0] == "rigs"]),
        ("All", every),
    ):
        weights = equal_weights([one.row["sweep"] for one in plans])
        signed = np.array([one.speedup / one.measured - 1 for one in plans])
        inside = weights @ [one.interval[0] <= one.measured <= one.interval[1] for one in plans]
        cases = defaultdict(list)
        for one in plans:
            cases[one.case].append(one)
        lost = [runs[0] for runs in cases.values() if max(one.measured for one in runs) < 1]
        won = [runs[0] for runs in cases.values() if max(one.measured for one in runs) > 1.1]
        advised = [one for one in lost if one.advised]
        rows.append(
            f"{name} | {len(plans)} | {_errors(signed, weights)} | {inside:.0%} "
            f"| {len(advised)} of {len(lost)} | {sum(one.advised_low >= 1 for one in advised)} "
            f"| {sum(not one.advised for one in won)} of {len(won)}"
        )
    return _table(
        "Runs | Count | Error | Bias | Inside the range | Advised, and every length lost "
        "| Of those, with no warning | Advised against, and one gained 10%",
        rows,
    )


def _sources(data: Path) -> str:
    projects = {"/".join(one.of.url.split("#")[0].split("/")[:5]) for one in read_series(data)}
    return ",\n".join(
        f"[{url.split('/', 3)[3].replace('abs/', 'arXiv ')}]({url})"
        for url in sorted(projects, key=str.lower)
    )


def report(data: Path) -> str:
    template = Path(__file__).with_name("acceptance_template.md").read_text(encoding="utf-8")
    return template.format(
        fitted=_fitted(),
        spreads=", ".join(f"{name} {deviation:.2f}" for name, deviation in spreads(data).items()),
        tables=TYPICAL,
        code=TYPICAL.task_powers[Task.CODE],
        maths=TYPICAL.task_powers[Task.MATH],
        usual=USUAL_TRAINED_CONTEXT,
        short=_short_prompts(data),
        long=_long_prompts(data),
        first_time=_first_time(data),
        sources=_sources(data),
    )


if __name__ == "__main__":
    (ROOT / "reports" / "acceptance.md").write_text(report(data_folder()), encoding="utf-8")
