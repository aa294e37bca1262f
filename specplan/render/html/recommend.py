"""The HTML page of `specplan recommend`."""

from specplan.core import units
from specplan.planning.recommendation import Recommendation
from specplan.render import recommend as words
from specplan.render.current import lead, show_findings, show_measured
from specplan.render.html import lengths
from specplan.render.html.page import HtmlPage, Tone
from specplan.render.html.roofline import roofline_chart
from specplan.render.phrases import may_lose
from specplan.render.terminal import rounded


def draw(result: Recommendation) -> HtmlPage:
    title, subject = words.headline(result), words.subject(result)
    if now := lead(result):
        title, subject = now, f"{title}. {subject}"
    page = HtmlPage("recommend", title, subject, _tone(result))
    show_measured(page, result)
    show_findings(page, result)
    if not result.failure:
        page.figures(*_figures(result))
        if result.scenario.requests_per_s:
            words.show_latencies(page, result)
        if guess := words.guess_sentences(result):
            page.text(guess)
        # A plan of version 1 may lack the speedups of its other lengths.
        known = (
            result.speedup
            if result.scenario.requests_per_s
            else all(one.speedup for one in result.candidates)
        )
        by_length = lengths.speedup_chart if known else lengths.break_even_chart
        page.charts(by_length(result), roofline_chart(result.roofline))
    words.show_what_to_do(page, result)
    if result.basis == "speedup" and not (result.failure or result.acceptance):
        words.show_break_even(page, result)
    words.show_reasons(page, result)
    if result.acceptance and len(result.candidates) > 1 and not result.failure:
        page.heading("A round at each length")
        page.charts(lengths.cost_chart(result), lengths.acceptance_chart(result.acceptance))
    page.notes(result.warnings, result.assumptions)
    return page


def _tone(result: Recommendation) -> Tone:
    if result.obstacle:
        return "bad"
    if result.failure:
        return "unsure"
    if result.speedup is None:
        return "neutral"
    if may_lose(bool(result.acceptance and result.acceptance.guessed), result.speedup, result.speedup_range):
        return "unsure"
    return "good" if result.speedup > 1 else "bad"


def _figures(result: Recommendation) -> list[tuple[str, str]]:
    chosen, step_s = result.chosen, result.baseline_step_s
    round_label = "Verify step" if result.basis == "hardware" else "Round"
    figures = [("Plain step", units.seconds(step_s))]
    if result.draft_length:
        figures.append((round_label, units.seconds(chosen.round_s)))
    if result.draft_length and chosen.accept_length:
        figures.append(("Tokens per round", f"{chosen.accept_length:.2f}"))
    if (rates := words.user_rates(result)) and result.draft_length and result.speedup:
        figures.append(("Tokens/s for each user", " → ".join(map(rounded, rates))))
    elif rates:
        figures.append(("Plain tokens/s for each user", rounded(rates[0])))
    return figures
