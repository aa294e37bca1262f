"""The HTML page of `specplan schedule`."""

import math

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator

from specplan.core.units import times
from specplan.planning.schedule import Point, Schedule
from specplan.render import schedule as words
from specplan.render.engine import show_engine_settings
from specplan.render.html.page import Cell, Chart, HtmlPage
from specplan.render.html.plotting import BLUE, GREY, ORANGE, chart, doubling_x, log_ticks, mark_x

_GAINS = LinearSegmentedColormap.from_list("gains", ["#eaf2fc", "#6ba6ea"])  # light enough for dark text
_OFF = "#eceef1"


def draw(result: Schedule) -> HtmlPage:
    drafts = result.kv_batch and any(one.draft_length for one in result.ranges)
    page = HtmlPage("schedule", words.headline(result), words.subject(result), "good" if drafts else "bad")
    held = [one for one in result.points if one.fits]
    if not held:
        page.notes(result.warnings, result.assumptions)
        return page
    page.figures(
        *(
            (f"Speedup at batch {one.batch}", times(one.speedup))
            for one in dict.fromkeys((held[0], held[-1]))
        ),
        ("Largest batch that fits", f"{result.kv_batch:,}"),
        ("Largest without the drafter", f"{result.baseline_kv_batch:,}"),
    )
    page.charts(_lengths_chart(result), _rates_chart(result, held))
    page.heading("Draft length by batch size")
    words.show_ranges(page, result)
    _show_map(page, result)
    words.show_rates(page, result)
    words.show_dynamic(page, result)
    if result.engine_settings:
        show_engine_settings(page, result.engine_settings)
    page.notes(result.warnings, result.assumptions)
    return page


def _lengths_chart(result: Schedule) -> Chart:
    last = result.ranges[-1].max_batch

    def plot(axes: Axes) -> None:
        edges = [0.85, *(math.sqrt(one.max_batch * (one.max_batch + 1)) for one in result.ranges)]
        lengths = [one.draft_length for one in result.ranges]
        axes.stairs(lengths, edges, color=BLUE, alpha=0.13, fill=True)
        axes.stairs(lengths, edges, color=BLUE, linewidth=2, baseline=None, label="draft length")
        doubling_x(axes, [1, last], "batch")
        axes.set(ylabel="draft length", ylim=(-0.05, 1.15 * max(*lengths, 1)))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        if 0 < result.kv_batch < last:
            mark_x(axes, result.kv_batch + 0.5, "KV cache full")

    return chart("The schedule", f"At a context of {result.context:,}. At 0, speculation is off.", plot)


def _rates_chart(result: Schedule, held: list[Point]) -> Chart:
    def plot(axes: Axes) -> None:
        fitting = [one for one in result.points if one.batch <= result.baseline_kv_batch]
        plain = [(one.baseline_tokens_per_s_per_user, one.baseline_tokens_per_s) for one in fitting]
        drafted = [(one.tokens_per_s_per_user, one.tokens_per_s) for one in held]
        for rates, colour, label in ((plain, GREY, "plain"), (drafted, BLUE, "with speculation")):
            axes.plot(*zip(*rates, strict=True), color=colour, marker="o", label=label)
        for rate, one in zip(drafted, held, strict=True):
            axes.annotate(str(one.batch), rate, (5, 2), textcoords="offset points", fontsize=8.5, color=BLUE)
        if result.latency_goal:
            mark_x(axes, 1 / result.latency_goal.max_time_per_token_s, "latency goal", ORANGE)
        axes.set(xlabel="tokens/s for each user", ylabel="tokens/s for all users", yscale="log")
        axes.margins(0.1)
        axes.set_xlim(left=0)
        log_ticks(axes.yaxis)

    caption = "Each point is a batch size that the KV cache holds. Up and to the right is better."
    return chart("Throughput against speed for each user", caption, plot)


def _show_map(page: HtmlPage, result: Schedule) -> None:
    fastest = max(one.speedup for plan in result.contexts for one in plan.points)

    def cell(point: Point) -> Cell:
        if not (point.draft_length and point.fits):
            return Cell("off" if point.fits else "", "", _OFF, hatched=not point.fits)
        share = math.log(point.speedup) / math.log(max(fastest, 1.5))
        colour = to_hex(_GAINS(max(share, 0.0)))
        return Cell(str(point.draft_length), times(point.speedup), colour, hatched=False)

    page.heading(words.MAP_HEADING)
    rows = [(f"{plan.context:,}", [cell(one) for one in plan.points]) for plan in result.contexts]
    page.map("context \\ batch", [str(one.batch) for one in result.points], rows)
    page.text("Darker is faster. Hatched: the KV cache does not hold this many sequences.", "dim")
