"""Fit the typical acceptance to published figures, and test its ranges on sources that were left out.

    python -m benchmarks.fit_acceptance            prints the tables of specplan/speculation/typical.py
    python -m benchmarks.fit_acceptance --report   prints the tables of reports/acceptance.md

The fit works in difficulty, log(-log(first position's chance)). A harder task raises every position's chance
to some power, which adds a constant to the difficulty whatever the drafter.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from benchmarks.public_data import data_folder, equal_weights, quantile, read_rows
from specplan.core.methods import Method
from specplan.core.names import Task
from specplan.models.architecture import generation_of
from specplan.models.reader import read_target
from specplan.speculation.acceptance import SurvivalCurve, solve_first, through_accept_length
from specplan.speculation.tree import best_tree
from specplan.speculation.typical import Tables, Typical

_STEP = 0.02
_DIFFICULTIES = np.arange(-4.5, 1.5, _STEP)
_FADES = np.arange(0.4, 2.21, 0.05).round(2)
_ALPHA_DEPTH = 4  # a published alpha is turned into the accept length at this depth
_MEDUSA_TREE = (64, 4)  # tokens, depth
_PRIOR_DEPTHS = (1, 3, 5, 7)
_FAMILY_PRIOR = 0.5  # in a family's fit, the method's own curve counts as this many sources
_OUTLIER = 0.15  # a log error above this counts linearly, so that one broken run cannot move a family far
_SPREAD_PRIOR = 3  # in a method's spread, that of all methods counts as this many sources

METHODS = {"parallel_eagle": Method.PEAGLE, "draft_model": Method.DRAFT_MODEL} | {m.value: m for m in Method}
_TASKS = {
    "code": Task.CODE,
    "math": Task.MATH,
    "gsm8k": Task.MATH,
    "math500": Task.MATH,
    "mtbench": Task.CHAT,
}
_ENGINE_PROJECTS = ("vllm-project", "ggml-org", "NVIDIA", "lm-sys")
_UNTYPICAL_TASKS = ("copy", "translation")
_MODEL_TYPES = {
    "Llama-3": "llama",
    "Llama-4": "llama4",
    r"Qwen3\.\d": "qwen3_5",
    "Qwen3": "qwen3",
    "Qwen2": "qwen2",
    "DeepSeek-R1": "deepseek_v3",
    "Kimi-K2": "kimi_k2",
    "MiniMax-M3": "minimax_m3",
    "gpt-oss": "gpt_oss",
}


@cache
def _log_lengths() -> np.ndarray:
    """[draft length - 1, difficulty, fade]: the log of the accept length."""
    positions = np.arange(1, 17)[:, None, None]
    return np.log1p(np.exp(-np.exp(_DIFFICULTIES)[:, None] * positions**_FADES).cumsum(axis=0))


@dataclass(frozen=True)
class Series:
    """One drafter on one set of prompts."""

    source: str
    method: Method
    family: str
    pair: tuple[str, str]
    """The target and the drafter."""
    task: Task | None
    """None for random prompts, and where the source does not say."""
    points: tuple[tuple[int, float], ...]
    """(draft length, accept length)"""

    @cached_property
    def loss(self) -> np.ndarray:
        """[difficulty, fade]: the mean squared log error of that curve."""
        return np.mean(
            [(_log_lengths()[depth - 1] - np.log(length)) ** 2 for depth, length in self.points], 0
        )

    def difficulty(self, fade: float) -> float:
        return float(_DIFFICULTIES[self.loss[:, abs(_FADES - fade).argmin()].argmin()])


def read_series(data: Path) -> list[Series]:
    points = defaultdict(list)
    for key, depth, accept_length in (*_published_points(data), *_case_points(data)):
        points[key].append((depth, accept_length))
    return [Series(*key[:5], tuple(found)) for key, found in points.items()]


def _published_points(data: Path) -> Iterator[tuple[tuple, int, float]]:
    for row in read_rows(data / "published" / "acceptance.csv"):
        past_limit = "max_position_embeddings" in row["notes"]
        untypical = row["tree_tokens"] or row["task"] in _UNTYPICAL_TASKS or past_limit
        if untypical or row["method"] not in METHODS or not (row["alpha"] or row["draft_length"]):
            continue
        kind = next((kind for name, kind in _MODEL_TYPES.items() if re.search(name, row["target"])), None)
        key = (
            source_of(row["source_url"]),
            METHODS[row["method"]],
            generation_of(kind),
            (row["target"], row["drafter"]),
            _TASKS.get(row["task"], Task.CHAT),
            row["dataset"],
            row["temperature"],
        )
        if row["alpha"]:
            yield key, _ALPHA_DEPTH, sum(float(row["alpha"]) ** i for i in range(_ALPHA_DEPTH + 1))
        else:
            yield key, int(row["draft_length"]), float(row["accept_length"])


def _case_points(data: Path) -> Iterator[tuple[tuple, int, float]]:
    @cache
    def family(name: str) -> str:
        path = next((path for path in sorted(data.glob(f"**/{name}")) if name), None)
        return generation_of(read_target(str(path)).model_type) if path else ""

    for row in (*read_rows(data / "serving" / "cases.csv"), *read_rows(data / "desktop" / "cases.csv")):
        if row["tree_tokens"] or not row["accept_length"] or float(row.get("p_min") or 0):
            continue
        dataset = "".join(re.findall(r"dataset=(\w+)", row.get("notes", "")))
        key = (
            source_of(row["source_url"]),
            METHODS[row["method"]],
            family(row["model"]) if row["model"] else "",
            (row.get("target") or row["model"], row["sweep"] if "notes" in row else row["draft"]),
            _TASKS.get(dataset),
            dataset,
        )
        yield key, int(row["draft_length"]), float(row["accept_length"])


def source_of(url: str) -> str:
    """A paper, or a repository's owner. In an engine's project, each thread or post has its own authors."""
    owner, name, *rest = [*url.split("#")[0].split("/")[3:], ""]
    if owner == "abs":
        return f"arXiv {name}"
    post = re.search(r"(?:issues|pull|discussions)/\d+|[^/]+(?=\.md)", "/".join(rest))
    return f"{owner} {post[0]}" if post and owner in _ENGINE_PROJECTS else owner


def _grouped(series: list[Series], key: Callable[[Series], Hashable]) -> dict[Hashable, list[Series]]:
    groups = defaultdict(list)
    for one in series:
        groups[key(one)].append(one)
    return groups


def _weights(series: list[Series]) -> np.ndarray:
    return equal_weights([one.source for one in series])


def _sources(series: list[Series]) -> int:
    return len({one.source for one in series})


def _fade_loss(series: list[Series]) -> tuple[np.ndarray, int]:
    """How badly each fade fits the series with several draft lengths, and the sources that have some.

    Each series takes its own difficulty, so that the differences between series say nothing about the fade.
    """
    sweeps = [one for one in series if len(dict(one.points)) > 1]
    if not sweeps:
        return 1e-9 * abs(_FADES - 1), 0
    return _weights(sweeps) @ [one.loss.min(axis=0) for one in sweeps], _sources(sweeps)


def _task_shifts(series: list[Series], fades: dict[Method, float]) -> dict[Task | None, float]:
    """Each task's difficulty less chat's, from drafters that one source ran on both."""
    shifts: dict[Task | None, float] = {Task.CHAT: 0.0}
    for task in (Task.CODE, Task.MATH):
        sources, differences = [], []
        for (source, method, _), runs in _grouped(series, lambda s: (s.source, s.method, s.pair)).items():
            this, chat = (
                [one.difficulty(fades[method]) for one in runs if one.task is kind]
                for kind in (task, Task.CHAT)
            )
            if this and chat:
                sources.append(source)
                differences.append(np.mean(this) - np.mean(chat))
        shifts[task] = float(equal_weights(sources) @ differences)
    return shifts | {None: float(np.mean(list(shifts.values())))}  # unstated prompts are a mix of the three


def _family_curve(
    series: list[Series], shifts: dict, centre: float, method_fade_loss: np.ndarray
) -> tuple[float, float]:
    """The difficulty and fade that best fit a family's accept lengths, drawn towards the method's."""
    fade_loss, count = _fade_loss(series)
    column = (count * fade_loss + _FAMILY_PRIOR * method_fade_loss).argmin()
    method_curve = SurvivalCurve(np.exp(-np.exp(centre)), _FADES[method_fade_loss.argmin()])
    lengths = np.log(method_curve.accept_lengths(max(_PRIOR_DEPTHS)))
    prior = np.mean(
        [(_log_lengths()[depth - 1, :, column] - lengths[depth]) ** 2 for depth in _PRIOR_DEPTHS], 0
    )
    loss = _FAMILY_PRIOR * np.sqrt(prior + _OUTLIER**2)
    for one, weight in zip(series, _weights(series) * _sources(series), strict=True):
        on_its_task = np.arange(len(_DIFFICULTIES)) + round(shifts[one.task] / _STEP)
        loss += weight * np.sqrt(one.loss[:, column].take(on_its_task, mode="clip") + _OUTLIER**2)
    return float(_DIFFICULTIES[loss.argmin()]), float(_FADES[column])


def fit(series: list[Series]) -> Tables:
    by_method = _grouped(series, lambda one: one.method)
    fade_losses = {method: _fade_loss(runs)[0] for method, runs in by_method.items()}
    fades = {method: float(_FADES[loss.argmin()]) for method, loss in fade_losses.items()}
    shifts = _task_shifts(series, fades)

    def on_chat(runs: list[Series]) -> np.ndarray:
        return np.array([one.difficulty(fades[one.method]) - shifts[one.task] for one in runs])

    centres = {method: quantile(on_chat(runs), 0.5, _weights(runs)) for method, runs in by_method.items()}
    # A user who does not state the task gets chat's range, so that range must hold such runs as they are.
    residuals = {
        method: on_chat(runs) - centres[method] + [0 if one.task else shifts[None] for one in runs]
        for method, runs in by_method.items()
    }
    several = [method for method, runs in by_method.items() if _sources(runs) > 1]
    pooled = np.concatenate([residuals[method] for method in several])
    weights = equal_weights([(one.source, method) for method in several for one in by_method[method]])
    easier, harder = (quantile(pooled, share, weights) for share in (0.1, 0.9))

    by_method_table, by_family = {}, {}
    for method, runs in by_method.items():
        count = _sources(runs)
        variance = _weights(runs) @ residuals[method] ** 2 / (weights @ pooled**2)
        # The last factor is for the error of the centre itself.
        scale = np.sqrt(
            ((count - 1) * variance + _SPREAD_PRIOR) / (count - 1 + _SPREAD_PRIOR) * (1 + 1 / count)
        )
        offsets = scale * np.array([harder, 0, easier])
        centre = centres[method]
        # A lone source may have an easy setup. Its EAGLE-3 runs, which many others measured, show how easy.
        beside = [one for one in by_method[Method.EAGLE3] if one.source == runs[0].source]
        if count == 1 and beside:
            centre -= float(on_chat(beside).mean()) - centres[Method.EAGLE3]
        by_method_table[method] = _typical(centre + offsets, fades[method], count)
        for family, members in sorted(_grouped(runs, lambda one: one.family).items()):
            if family and any(one.task is Task.CHAT for one in members):
                own, fade = _family_curve(members, shifts, centre, fade_losses[method])
                by_family[method, family] = _typical(own + offsets, fade, _sources(members))
    powers = {task: round(float(np.exp(shifts[task])), 2) for task in Task}
    return Tables(by_method_table, by_family, powers)


def _typical(difficulties: np.ndarray, fade: float, sources: int) -> Typical:
    low, median, high = np.exp(-np.exp(difficulties)).round(3).tolist()
    return Typical(low, median, high, fade, sources)


def shipped_tables(data: Path) -> Tables:
    """The fit, and Medusa. Its one figure is for its reference tree, so it takes EAGLE's fade and spread."""
    tables = fit(read_series(data))
    eagle = tables.by_method[Method.EAGLE]
    rows = read_rows(data / "published" / "acceptance.csv")
    accept_length = next(float(row["accept_length"]) for row in rows if row["method"] == "medusa")
    medusa = solve_first(
        SurvivalCurve(0, eagle.fade), lambda c: best_tree(c, *_MEDUSA_TREE).accept_length, accept_length
    )
    like = eagle.to_power(np.log(medusa.first) / np.log(eagle.median))
    tables.by_method[Method.MEDUSA] = _typical(
        np.log(-np.log([like.low, like.median, like.high])), like.fade, 1
    )
    return tables


@dataclass(frozen=True)
class HeldOut:
    """A published accept length against the fit to all the other sources."""

    series: Series
    inside: bool
    log_error: float
    log_width: float
    by_family: bool


def leave_sources_out(series: list[Series], *, families: bool = True) -> list[HeldOut]:
    """Prompts of unstated kind get the default task, as they would from a user. A lone source is skipped."""
    results = []
    for source, runs in _grouped(series, lambda one: one.source).items():
        tables = fit([one for one in series if one.source != source])
        for one in runs:
            if typical := tables.lookup(one.method, one.task or Task.CHAT, one.family if families else None):
                for depth, measured in one.points:
                    low, median, high = (
                        SurvivalCurve(first, typical.fade).accept_lengths(depth)[-1]
                        for first in (typical.low, typical.median, typical.high)
                    )
                    by_family = (one.method, one.family) in tables.by_family
                    errors = np.log(median / measured), np.log(high / low)
                    results.append(HeldOut(one, low <= measured <= high, *errors, by_family))
    return results


def held_out_weights(results: list[HeldOut]) -> np.ndarray:
    """Each source weighs the same, and so does each of its series."""
    counts = {
        source: len(runs)
        for source, runs in _grouped(list({r.series for r in results}), lambda s: s.source).items()
    }
    weights = np.array([1 / counts[r.series.source] / len(r.series.points) for r in results])
    return weights / weights.sum()


def _print_tables(tables: Tables) -> None:
    def shown(typical: Typical) -> str:
        firsts = f"{typical.low}, {typical.median}, {typical.high}"
        return f"Typical({firsts}, fade={typical.fade}, sources={typical.sources})"

    print("TYPICAL = Tables(\n    by_method={")
    for method, typical in tables.by_method.items():
        print(f"        Method.{method.name}: {shown(typical)},")
    print("    },\n    by_family={")
    for (method, family), typical in tables.by_family.items():
        print(f'        (Method.{method.name}, "{family}"): {shown(typical)},')
    powers = ", ".join(f"Task.{task.name}: {power}" for task, power in tables.task_powers.items())
    print(f"    }},\n    task_powers={{{powers}}},\n)")


def _print_report(data: Path) -> None:
    series, tables = read_series(data), shipped_tables(data)
    print(
        "| Method | Sources | Fade | Draft length | Chat (80% range) | Code | Maths "
        "| Error at other lengths | With a constant alpha |"
    )
    print("|---" * 9 + "|")
    for method, typical in tables.by_method.items():
        depth = 15 if method is Method.DFLASH else 7 if method.traits.block else 3
        firsts = [typical.low, typical.high, *(tables.lookup(method, task).median for task in Task)]
        low, high, chat, code, maths = (
            SurvivalCurve(x, typical.fade).accept_lengths(depth)[-1] for x in firsts
        )
        errors = [
            _extension_error([s for s in series if s.method is method], fade) for fade in (typical.fade, 1)
        ]
        print(
            f"| {method} | {typical.sources} | {typical.fade:g} | {depth} "
            f"| {chat:.2f} ({low:.2f} to {high:.2f}) "
            f"| {code:.2f} | {maths:.2f} | {' | '.join(errors)} |"
        )
    results = leave_sources_out(series)
    groups = {
        "All": results,
        "The family has other sources": [r for r in results if r.by_family],
        "The same, with the method's figure": [
            r for r in leave_sources_out(series, families=False) if r.by_family
        ],
        "It has none": [r for r in results if not r.by_family],
        **{f"Task: {t or 'not stated'}": [r for r in results if r.series.task is t] for t in (*Task, None)},
        **{str(method): [r for r in results if r.series.method is method] for method in Method},
    }
    print(
        "\n| Left out | Sources | Figures | Inside the range | Median error | 90th percentile "
        "| Bias | Range, high over low |"
    )
    print("|---" * 8 + "|")
    for name, group in groups.items():
        if group:
            weights = held_out_weights(group)
            errors, widths = np.array([(r.log_error, r.log_width) for r in group]).T
            print(
                f"| {name} | {_sources([r.series for r in group])} | {len(group)} "
                f"| {weights @ [r.inside for r in group]:.0%} "
                f"| {np.expm1(quantile(abs(errors), 0.5, weights)):.0%} "
                f"| {np.expm1(quantile(abs(errors), 0.9, weights)):.0%} "
                f"| {np.expm1(quantile(errors, 0.5, weights)):+.0%} "
                f"| {np.exp(quantile(widths, 0.5, weights)):.2f} |"
            )


def _extension_error(series: list[Series], fade: float) -> str:
    """The 80th percentile of the error in carrying a series' middle accept length to its other lengths."""
    errors = []
    for points in (sorted(one.points) for one in series):
        depth, accept_length = points[(len(points) - 1) // 2]
        lengths = through_accept_length(accept_length, depth, fade).accept_lengths(points[-1][0])
        errors += [abs(np.log(lengths[other] / measured)) for other, measured in points if other != depth]
    return f"{np.quantile(errors, 0.8):.1%}" if errors else ""


if __name__ == "__main__":
    if "--report" in sys.argv:
        _print_report(data_folder())
    else:
        _print_tables(shipped_tables(data_folder()))
