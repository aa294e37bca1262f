"""A recommendation's charts against the draft length."""

import math
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from specplan.core.units import times
from specplan.planning.recommendation import Acceptance, Recommendation
from specplan.render.html.page import Chart
from specplan.render.html.plotting import BLUE, GREEN, GREY, INK, ORANGE, chart, label_ticks, mark_x, ratio_y
from specplan.render.phrases import scope
from specplan.render.recommend import kernel_edge_text

_WIDEST_JOINED = 8
"""Lengths further apart than this are not joined by a line, which would hide the steps between them."""


def speedup_chart(result: Recommendation) -> Chart:
    def plot(axes: Axes) -> None:
        lengths = [one.draft_length for one in result.candidates]
        lows, highs = zip(*(one.speedup_range or (np.nan, np.nan) for one in result.candidates), strict=True)
        _curve(axes, result, [one.speedup or np.nan for one in result.candidates])
        if len(lengths) > 1:
            axes.fill_between(lengths, lows, highs, color=BLUE, alpha=0.13, linewidth=0, label="80% range")
        else:
            axes.vlines(lengths, lows, highs, color=BLUE, alpha=0.25, linewidth=10, label="80% range")
        ratio_y(axes, f"speedup {scope(result.end_to_end is not None)}")
        _mark_limits(axes, result)

    return chart(
        "Speedup by draft length", f"Below 1×, plain decoding is faster. {_limits_note(result)}", plot
    )


def break_even_chart(result: Recommendation) -> Chart:
    """For a result with no acceptance, which has costs and no speedups."""

    def plot(axes: Axes) -> None:
        _curve(axes, result, [one.break_even_accept_length for one in result.candidates])
        ratio_y(axes, "time against a plain step")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.15)
        _mark_limits(axes, result)

    what = "Verify time" if result.basis == "hardware" else "Round time"
    caption = f"A round must yield more tokens than this to gain anything. {_limits_note(result)}"
    return chart(f"{what} by draft length", caption, plot)


def cost_chart(result: Recommendation) -> Chart:
    def plot(axes: Axes) -> None:
        lengths = [one.draft_length for one in result.candidates]
        verify, draft, whole = (
            1e3 * np.array([(c.verify_s, c.draft_s, c.round_s) for c in result.candidates]).T
        )
        axes.bar(lengths, verify, color=BLUE, label="verify")
        axes.bar(lengths, draft, bottom=verify, color=ORANGE, label="drafting")
        # Where some rounds have no draft, the mean round is shorter than one that has.
        rest = np.maximum(whole - verify - draft, 0)
        axes.bar(lengths, rest, bottom=verify + draft, color=GREY, label="other")
        axes.axhline(1e3 * result.baseline_step_s, color=INK, linewidth=1.1, label="plain step")
        axes.set_ylabel("ms")
        _whole_x(axes, lengths, "draft length")

    caption = "The grey part is the engine's overhead, and any wait for room in the KV cache."
    return chart("What a round costs", caption, plot)


def acceptance_chart(acceptance: Acceptance) -> Chart:
    def plot(axes: Axes) -> None:
        positions = list(range(1, len(acceptance.per_position) + 1))
        axes.bar(positions, acceptance.per_position, color=GREEN, label=f"{acceptance.origin} acceptance")
        axes.set(ylim=(0, 1), ylabel="rounds in which it is accepted")
        label_ticks(axes.yaxis, "{:.0%}".format)
        _whole_x(axes, positions, "position in the draft")

    caption = (
        f"A round yields {acceptance.accept_length:.2f} tokens: the sum of the bars, plus the one token "
        "that the target always adds."
    )
    return chart("What a round yields", caption, plot)


def _whole_x(axes: Axes, values: list[int], label: str) -> None:
    margin = max(0.9, 0.04 * (values[-1] - values[0]))
    axes.set(xlabel=label, xlim=(values[0] - margin, values[-1] + margin))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))


def _curve(axes: Axes, result: Recommendation, values: list[float]) -> None:
    """Plot one value for each draft length, and mark the recommended one."""
    lengths = [one.draft_length for one in result.candidates]
    gaps = np.flatnonzero(np.diff(lengths) > _WIDEST_JOINED) + 1
    xs, ys = (np.insert(np.array(column, float), gaps, np.nan) for column in (lengths, values))
    axes.plot(xs, ys, color=BLUE, marker="o", markersize=3.5, label="predicted")
    _whole_x(axes, lengths, "draft length")
    axes.margins(y=0.12)

    if result.draft_length:
        _point_out(axes, (result.draft_length, values[lengths.index(result.draft_length)]), lengths)


def _point_out(axes: Axes, answer: tuple[int, float], lengths: list[int]) -> None:
    axes.plot(*answer, color=ORANGE, marker="o", markersize=9, markeredgecolor="white")
    along = (answer[0] - lengths[0]) / max(lengths[-1] - lengths[0], 1)
    side = "left" if along < 0.1 else "right" if along > 0.7 else "center"
    text = f"{times(answer[1])} at {answer[0]}"
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "alpha": 0.85, "linewidth": 0}
    axes.annotate(text, answer, (0, 10), textcoords="offset points", ha=side, weight="bold", bbox=box)


def tile_edges(result: Recommendation) -> list[float]:
    """The x positions just after each draft length beyond which attention needs another tile."""
    group, rows = result.tile.group_size or 0, result.tile.rows
    edges = [
        one.draft_length + 0.5
        for one, longer in pairwise(result.candidates)
        if math.ceil(group * longer.verified_tokens / rows) > math.ceil(group * one.verified_tokens / rows)
        and longer.draft_length - one.draft_length <= _WIDEST_JOINED
    ]
    return edges if result.tile.of == "attention" else edges[:1]  # the kernel changes only once


def _mark_limits(axes: Axes, result: Recommendation) -> None:
    for number, edge in enumerate(tile_edges(result)):
        mark_x(axes, edge, None if number else "tile edge")
    if (ridge := _ridge_edge(result)) is not None:
        axes.axvline(ridge, color=GREEN, linestyle=":", linewidth=1.4, label="ridge")


def _ridge_edge(result: Recommendation) -> float | None:
    """The x position of the ridge. It is drawn a little left of a tile edge, so that both are visible."""
    for one, longer in pairwise(result.candidates):
        if one.verified_tokens == result.ridge.draft_length + 1 < longer.verified_tokens:
            return one.draft_length + 0.4
    return None


def _limits_note(result: Recommendation) -> str:
    if _ridge_edge(result) is None:
        return _tile_note(result)
    return f"{_tile_note(result)} Past the ridge, the linear layers are limited by arithmetic, not by memory."


def _tile_note(result: Recommendation) -> str:
    tile = result.tile
    if tile.group_size is None:
        return "This model has no attention, and so no tile."
    if tile.of == "linear layers":
        return kernel_edge_text(tile)
    if tile_edges(result):
        return f"Past a tile edge, attention pays for another tile of {tile.rows} rows."
    return f"One attention tile of {tile.rows} rows holds a chain of {tile.draft_length} drafted tokens."
