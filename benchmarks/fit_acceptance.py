"""Fit the typical acceptance to published figures: `python -m benchmarks.fit_acceptance`.

It writes the tables of specplan/speculation/typical.py. The fit works in difficulty, log(-log(chance)) at the
middle of a usual draft. Raising every position's chance to a power adds a constant to the difficulty, so
a series' difficulty is a sum of effects. Those of families, drafters and sources are random effects: each is
drawn towards 0 as far as the scatter in the data calls for.
"""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.acceptance_data import Series, Setting, read_series
from benchmarks.public_data import data_folder, equal_weights, quantile, read_rows
from specplan.core.methods import Method
from specplan.core.names import Task
from specplan.speculation import typical as shipped
from specplan.speculation.acceptance import SurvivalCurve, solve_first
from specplan.speculation.tree import best_tree
from specplan.speculation.typical import USUAL_TRAINED_CONTEXT, Tables, Typical

_DIFFICULTIES = np.arange(-4.5, 4, 0.02)
_FADES = np.arange(0.4, 2.21, 0.05).round(2)
_MIDDLE = 2.5  # at this position, curves of different fades that give one accept length about agree
_MEDUSA_TREE = (64, 4)  # tokens, depth
_SPREAD_PRIOR = 3  # in a method's spread, that of all methods counts as this many sources
_FREE = 3.0  # the standard deviation of an effect that is not drawn towards 0

FIXED: dict[str, Callable[[Setting], Hashable]] = {
    "method": lambda of: of.method,
    "task": lambda of: str(of.task),
}
RANDOM: dict[str, Callable[[Setting], Hashable]] = {
    "family": lambda of: of.family and (of.method, of.family),
    "drafter": lambda of: of.drafter,
    "source": lambda of: of.source,
    "a source's setup of a method": lambda of: (of.source, of.method),
    "a source's setup of a drafter": lambda of: (of.source, of.method, of.target, of.name),
    "a source's prompts": lambda of: (of.source, of.dataset),
    "the rest": lambda of: of,
}
"""Series with the same key share the effect. An empty key has none."""


@cache
def _log_lengths() -> np.ndarray:
    """[draft length - 1, difficulty, fade]: the log of the accept length."""
    positions = np.arange(1, 17)[:, None, None] / _MIDDLE
    return np.log1p(np.exp(-np.exp(_DIFFICULTIES)[:, None] * positions**_FADES).cumsum(axis=0))


@cache
def _profile(one: Series) -> tuple[np.ndarray, np.ndarray]:
    """At each fade, the series' difficulty and the mean squared log error that is left."""
    loss = np.mean([(_log_lengths()[depth - 1] - np.log(length)) ** 2 for depth, length in one.points], 0)
    return _DIFFICULTIES[loss.argmin(axis=0)], loss.min(axis=0)


def _difficulty(one: Series, fade: float) -> float:
    return float(_profile(one)[0][round((fade - _FADES[0]) / 0.05)])


def grouped(series: Iterable[Series], key: Callable[[Setting], Hashable]) -> dict[Hashable, list[Series]]:
    groups = defaultdict(list)
    for one in series:
        groups[key(one.of)].append(one)
    return groups


def _weights(series: list[Series]) -> np.ndarray:
    return equal_weights([one.of.source for one in series])


def count_sources(series: Iterable[Series]) -> int:
    return len({one.of.source for one in series})


def follows_context(method: Method) -> bool:
    """Draft models, and layers that were trained with their target, know its whole context."""
    return method.traits.weights == "head" and not method.traits.part_of_target


def _past_training(of: Setting) -> float:
    trained = of.reach.trained or USUAL_TRAINED_CONTEXT
    return np.log(of.context / trained) if of.context > trained and follows_context(of.method) else 0


def short_series(series: Iterable[Series]) -> list[Series]:
    """Those that say how good a drafter is where the context plays no part."""
    return [
        one
        for one in series
        if one.of.context <= USUAL_TRAINED_CONTEXT
        and not one.of.length_assumed
        and not _past_training(one.of)
    ]


def _fade_loss(series: list[Series]) -> tuple[np.ndarray, int]:
    """How badly each fade fits the series with several draft lengths, and the sources that have some."""
    sweeps = [one for one in series if len(dict(one.points)) > 1]
    if not sweeps:
        return 1e-9 * abs(_FADES - 1), 0
    return _weights(sweeps) @ [_profile(one)[1] for one in sweeps], count_sources(sweeps)


def _fades(series: list[Series]) -> dict[Hashable, float]:
    """By method, and by method and family. In a family's, the method's counts as one source."""
    losses = {method: _fade_loss(runs)[0] for method, runs in grouped(series, FIXED["method"]).items()}
    for key, runs in grouped(series, RANDOM["family"]).items():
        if key:
            loss, count = _fade_loss(runs)
            losses[key] = count * loss + losses[key[0]]
    return {key: float(_FADES[loss.argmin()]) for key, loss in losses.items()}


def _difficulties(series: list[Series], fades: dict[Hashable, float]) -> np.ndarray:
    return np.array(
        [_difficulty(s, fades.get((s.of.method, s.of.family), fades[s.of.method])) for s in series]
    )


def _shared(series: list[Series], key: Callable[[Setting], Hashable]) -> np.ndarray:
    """[series, series]: whether the two share the effect."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(k, len(numbers)) if (k := key(one.of)) else -1 for one in series])
    return (codes[:, None] == codes) & (codes >= 0)


def _fixed_covariance(series: list[Series]) -> np.ndarray:
    heat = np.array([one.of.temperature for one in series])
    return _FREE**2 * (np.outer(heat, heat) + sum(_shared(series, key) for key in FIXED.values()))


@cache
def spreads(data: Path) -> dict[str, float]:
    """The standard deviation of each random effect, by maximum marginal likelihood (MacKay's iteration)."""
    series = short_series(read_series(data))
    difficulties, fixed = _difficulties(series, _fades(series)), _fixed_covariance(series)
    shared = {name: _shared(series, key) for name, key in RANDOM.items()}
    variances = dict.fromkeys(RANDOM, 0.04)
    for _ in range(10):
        inverse = np.linalg.inv(fixed + sum(variances[name] * shared[name] for name in RANDOM))
        pull = inverse @ difficulties
        for name, mask in shared.items():
            variances[name] *= pull @ mask @ pull / inverse[mask].sum()
    return {name: round(float(variance**0.5), 2) for name, variance in variances.items()}


def fit(every: list[Series], deviations: dict[str, float]) -> Tables:
    series = short_series(every)
    fades = _fades(series)
    covariance = _fixed_covariance(series)
    covariance += sum(deviations[name] ** 2 * _shared(series, key) for name, key in RANDOM.items())
    inverse = np.linalg.inv(covariance)
    pull = dict(zip(series, inverse @ _difficulties(series, fades), strict=True))

    def effects(name: str) -> dict[Hashable, float]:
        groups = grouped(series, (FIXED | RANDOM)[name])
        variance = deviations.get(name, _FREE) ** 2
        return {key: variance * sum(pull[one] for one in runs) for key, runs in groups.items() if key}

    tasks, methods = effects("task"), effects("method")
    chat = tasks[Task.CHAT]
    # A user who does not state the task gets chat's range, so that range must hold such runs as they are.
    misses = _held_out_misses(series, inverse, pull)
    offsets = _offsets(
        {one: miss + (0 if one.of.task else tasks["None"] - chat) for one, miss in misses.items()}
    )

    def curve(key: Hashable, method: Method, shift: float, runs: list[Series]) -> Typical:
        at_first = methods[method] + chat + shift + offsets[method] - fades[key] * np.log(_MIDDLE)
        return Typical(*np.exp(-np.exp(at_first)).round(3).tolist(), fades[key], count_sources(runs))

    families = grouped(series, RANDOM["family"])
    tables = Tables(
        by_method={m: curve(m, m, 0, runs) for m, runs in grouped(series, FIXED["method"]).items()},
        by_family={
            key: curve(key, key[0], shift, families[key]) for key, shift in sorted(effects("family").items())
        },
        drafter_powers={name: _power(shift) for name, shift in sorted(effects("drafter").items())},
        task_powers={task: _power(tasks[task] - chat) for task in Task},
        temperature_power=_power(_FREE**2 * sum(pull[one] * one.of.temperature for one in series)),
        serial_slope=0,
        block_slope=0,
    )
    return replace(tables, serial_slope=_slope(every, tables, False), block_slope=_slope(every, tables, True))


def _power(shift: float) -> float:
    return round(float(np.exp(shift)), 2)


def _held_out_misses(
    series: list[Series], inverse: np.ndarray, pull: dict[Series, float]
) -> dict[Series, float]:
    """Each difficulty less what the other sources predict for it, which needs no further fit."""
    misses, sources = {}, np.array([one.of.source for one in series])
    for source, runs in grouped(series, RANDOM["source"]).items():
        own = np.flatnonzero(sources == source)
        found = np.linalg.solve(inverse[np.ix_(own, own)], [pull[one] for one in runs])
        misses.update(zip(runs, found, strict=True))
    return misses


def _offsets(misses: dict[Series, float]) -> dict[Method, np.ndarray]:
    """The ends and the middle of each method's range: all methods' misses, scaled by the method's own."""
    by_method = grouped(misses, FIXED["method"])
    tested = [one for runs in by_method.values() if count_sources(runs) > 1 for one in runs]
    pooled = np.array([misses[one] for one in tested])
    weights = equal_weights([(one.of.source, one.of.method) for one in tested])
    ends = np.array([quantile(pooled, 0.9, weights), 0, quantile(pooled, 0.1, weights)])
    usual, offsets = quantile(abs(pooled), 0.8, weights), {}
    for method, runs in by_method.items():
        count = count_sources(runs)
        own = quantile(np.abs([misses[one] for one in runs]), 0.8, _weights(runs)) / usual
        # A lone source's figure is as doubtful as the next run.
        variance = (count * own**2 + _SPREAD_PRIOR) / (count + _SPREAD_PRIOR) if count > 1 else 2
        offsets[method] = ends * variance**0.5
    return offsets


def _slope(series: list[Series], tables: Tables, block: bool) -> float:
    """The rise in difficulty past the trained context, from its sweep's short prompts or else the fit."""
    sweeps = grouped(series, lambda of: of._replace(context=0))
    runs, slopes = [], []
    for one in series:
        of = one.of
        if not (_past_training(of) and of.reach.full_share == 1 and bool(of.method.traits.block) == block):
            continue
        if typical := tables.lookup(of.method, of.task or Task.CHAT, of.family, of.drafter, of.temperature):
            short = [s for s in sweeps[of._replace(context=0)] if not _past_training(s.of)]
            usual = np.log(-np.log(typical.median)) + typical.fade * np.log(_MIDDLE)
            before = np.mean([_difficulty(s, typical.fade) for s in short]) if short else usual
            runs.append(one)
            slopes.append((_difficulty(one, typical.fade) - before) / _past_training(of))
    return round(quantile(np.array(slopes), 0.5, _weights(runs)), 2)


def shipped_tables(data: Path) -> Tables:
    """The fit, and Medusa. Its one figure is for its reference tree, so it takes EAGLE's fade and spread."""
    tables = fit(read_series(data), spreads(data))
    eagle = tables.by_method[Method.EAGLE]
    rows = read_rows(data / "published" / "acceptance.csv")
    accept_length = next(float(row["accept_length"]) for row in rows if row["method"] == "medusa")
    medusa = solve_first(
        SurvivalCurve(0, eagle.fade), lambda c: best_tree(c, *_MEDUSA_TREE).accept_length, accept_length
    )
    like = eagle.to_power(np.log(medusa.first) / np.log(eagle.median))
    firsts = (round(float(first), 3) for first in (like.low, like.median, like.high))
    tables.by_method[Method.MEDUSA] = Typical(*firsts, like.fade, 1)
    return tables


def _as_source(value: object) -> str:
    if isinstance(value, Method | Task):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, Typical):
        return (
            f"Typical({value.low}, {value.median}, {value.high}, fade={value.fade}, sources={value.sources})"
        )
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_source, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_source(key)}: {_as_source(one)}" for key, one in value.items()) + "}"
    return repr(value)


def write_tables(tables: Tables) -> None:
    path = Path(shipped.__file__)
    fields = ", ".join(f"{name}={_as_source(getattr(tables, name))}" for name in Tables.__slots__)
    code = path.read_text(encoding="utf-8").partition("\nTYPICAL = ")[0]
    path.write_text(f"{code}\nTYPICAL = Tables({fields})\n", encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", str(path)], check=True)


if __name__ == "__main__":
    write_tables(shipped_tables(data_folder()))
