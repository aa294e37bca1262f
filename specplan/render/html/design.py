"""The HTML page of `specplan design`."""

from collections.abc import Callable

from matplotlib.axes import Axes

from specplan.core import units
from specplan.designs.result import Design, Variant
from specplan.render import design as words
from specplan.render.html.page import Chart, HtmlPage
from specplan.render.html.plotting import BLUE, GREY, INK, ORANGE, chart, label_ticks, log_ticks


def draw(result: Design) -> HtmlPage:
    page = HtmlPage("design", words.headline(result), words.subject(result))
    original, rows = result.original, words.highlights(result)
    rate_label = "Tokens/s per GPU now, first load" if len(result.loads) > 1 else "Tokens/s per GPU now"
    page.figures(
        (rate_label, words.rate_of(original)),
        ("Draft length now", str(original.draft_length)),
        ("Speedup now", units.times(original.speedup) if original.fits else "-"),
    )
    words.show_advice(page, result)
    if any(map(result.has_gain, result.variants[1:])):
        page.charts(_cache_chart(result, rows), _depth_chart(result, rows))
    words.show_variants(page, result, rows, rest="the whole Pareto set is below")
    if len(result.loads) > 1:
        _show_loads(page, result, rows)
    words.show_reasons(page, rows)
    words.show_mtp_depths(page, result)
    _show_pareto_set(page, result)
    words.show_tile_fills(page, result)
    words.show_files(page, result)
    words.show_notes(page, result)
    return page


def _show_loads(page: HtmlPage, result: Design, rows: list[Variant]) -> None:
    page.heading(words.LOADS_HEADING)
    lines = []
    for index, load in enumerate(result.loads):
        gains = (words.gain_under(index, one, result) for one in rows)
        now = words.rate_of(result.original.scores[index])
        lines.append((load.gpu, str(load.batch), f"{load.context:,}", now, *gains))
    page.table(("GPU", "batch", "context", "now", *(str(n + 1) for n in range(len(rows)))), lines)


def _show_pareto_set(page: HtmlPage, result: Design) -> None:
    page.heading("The whole Pareto set", folded=True)
    rows = [
        (
            words.gain_of(one, result),
            words.span(one.gain_range) if one.gain_range else "-",
            f"{one.capacity.cache:.0%}",
            units.count(one.parameters),
            ", ".join(f"{key} {value}" for key, value in one.changes.items()) or "the original",
        )
        for one in result.pareto_set
    ]
    page.table(("gain", "80% range", "cache", "params", "changes"), rows, ">>>><")


def _cache_chart(result: Design, rows: list[Variant]) -> Chart:
    def plot(axes: Axes) -> None:
        axes.set(xscale="log", xlabel="KV cache per layer, as a share of the original's")
        _scatter(axes, result, rows, lambda one: one.capacity.cache)
        log_ticks(axes.xaxis, lambda share: f"{share * 100:.4g}%")

    caption = (
        "Points to the left have a smaller KV cache, which may cost quality. Numbers are the table's rows."
    )
    return chart("Speed against cache", caption, plot)


def _depth_chart(result: Design, rows: list[Variant]) -> Chart:
    def plot(axes: Axes) -> None:
        _scatter(axes, result, rows, lambda one: one.shape.layers)
        axes.set_xlabel("layers")
        depths = sorted({one.shape.layers for one in result.variants})
        axes.set_xticks(depths[:: 1 + len(depths) // 12])

    caption = (
        "Points to the left have fewer layers. A slower point can still be in the Pareto set, because it "
        "keeps more of something that this chart does not show, such as KV cache or attention width."
    )
    return chart("Speed against depth", caption, plot)


def _scatter(axes: Axes, result: Design, rows: list[Variant], x: Callable[[Variant], float]) -> None:
    def points(variants: list[Variant]) -> tuple[list[float], list[float]]:
        return [x(one) for one in variants], [one.gain - 1 for one in variants]

    if beaten := [one for one in result.variants[1:] if not one.pareto and result.has_gain(one)]:
        axes.plot(
            *points(beaten), "o", color=GREY, alpha=0.3, markersize=3, markeredgewidth=0, label="others"
        )
    axes.plot(*points(result.pareto_set), "o", color=BLUE, markersize=3.5, label="Pareto set")
    axes.axhline(0, color=GREY, linewidth=1)
    axes.plot(*points([result.original]), "D", color=ORANGE, markersize=8, zorder=4, label="original")
    axes.margins(0.1)
    axes.set_ylabel("tokens/s per GPU against the original")
    label_ticks(axes.yaxis, lambda gain: f"{gain * 100:+.4g}%" if abs(gain) > 1e-9 else "0")
    _number(axes, list(zip(*points(rows), strict=True)))


def _number(axes: Axes, points: list[tuple[float, float]]) -> None:
    """Number the points from 1. A number that would cover an earlier one moves right, on a line."""
    axes.autoscale_view()
    to_share = (axes.transScale + axes.transLimits).transform
    taken: list[tuple[float, float]] = []
    for number, point in enumerate(points, 1):
        x, y = to_share(point) + 0.045
        while any(abs(x - other_x) < 0.06 and abs(y - other_y) < 0.08 for other_x, other_y in taken):
            x += 0.02
        taken.append((x, y))
        axes.annotate(
            str(number),
            point,
            (x, y),
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=8,
            zorder=5,
            bbox={"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": INK, "linewidth": 0.7},
            arrowprops={"arrowstyle": "-", "color": INK, "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0},
        )
