"""The HTML page of `specplan capacity`."""

from matplotlib.axes import Axes

from specplan.planning.capacity import Capacity
from specplan.render import capacity as words
from specplan.render.html.page import Chart, HtmlPage, Tone
from specplan.render.html.plotting import INK, ORANGE, SERIES, chart, mark_x


def draw(result: Capacity) -> HtmlPage:
    page = HtmlPage("capacity", words.headline(result), words.subject(result), _tone(result))
    figures = []
    for label, fleet in (("with speculation", result.best), ("without", result.baseline)):
        if fleet and (fleet.draft_length or fleet is result.baseline):
            count, span = f"{fleet.gpus:,}", words.count_range(fleet)
            card = f"{fleet.gpu} " if len(result.cards) > 1 else ""
            figures += [
                (f"{card}GPUs {label}", count if span in ("", count) else f"{count} ({span})"),
                (f"A month {label}", words.monthly(fleet)),
            ]
    if figures:
        page.figures(*(figure for figure in figures if figure[1]))
    page.heading("The answer")
    words.show_answer(page, result)
    page.notes(result.warnings, result.assumptions)
    words.show_command(page, result)
    page.heading("Speed against throughput")
    page.charts(_frontier_chart(result))
    words.show_reasons(page, result)
    return page


def _tone(result: Capacity) -> Tone:
    if result.nearest:
        return "bad"
    return "good" if result.best and result.best.draft_length else "neutral"


def _frontier_chart(result: Capacity) -> Chart:
    cards = [card.gpu for card in result.cards]

    def plot(axes: Axes) -> None:
        for (gpu, speculates), curve in words.frontiers(result).items():
            kind = "speculating" if speculates else "plain"
            axes.plot(
                [1 / one.time_per_token_s for one in curve],
                [one.tokens_per_s_per_gpu for one in curve],
                color=SERIES[cards.index(gpu) % len(SERIES)],
                linestyle="-" if speculates else ":",
                marker="o" if speculates else "",
                markersize=3,
                label=f"{gpu}, {kind}" if len(cards) > 1 else kind,
            )
        if (goal_ms := result.scenario.max_time_per_token_ms) and not result.scenario.percentile:
            mark_x(axes, 1e3 / goal_ms, "latency goal", ORANGE)
        if best := result.best:
            axes.plot(
                1 / best.time_per_token_s, best.tokens_per_s_per_gpu, "D", color=INK, label="the answer"
            )
        axes.set(xlabel="tokens/s for each user", ylabel="output tokens/s for each GPU")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)

    caption = (
        "Each point is the best layout, load and draft length for its mean speed. Up and right is better."
    )
    return chart("The frontier", caption, plot)
