"""How an answer follows from its figures: sums that are true as they are printed, and their inputs."""

from collections.abc import Callable

from specplan.core import units
from specplan.planning.recommendation import Candidate, EndToEnd, Working
from specplan.render.terminal import Page


def worked(text: str, formula: Callable[..., str], *figures: float) -> str:
    """`text` and its answer, with the figures to the fewest digits from which `formula` gives it."""
    answer = formula(*figures)
    for digits in range(3, 17):
        shown = [
            float(f"{figure:.{digits}g}") if figure < 10**digits else round(figure) for figure in figures
        ]
        if formula(*shown) == answer:
            break
    return f"{text.format(*(f'{figure:,}'.removesuffix('.0') for figure in shown))} = {answer}"


def decoding_sum(candidate: Candidate, step_s: float) -> str:
    if candidate.accept_length is None:
        return "the accept length that breaks even is round / plain step = " + worked(
            "{} ms / {} ms", lambda a, b: f"{a / b:.2f}", 1e3 * candidate.round_s, 1e3 * step_s
        )
    figures = candidate.accept_length, 1e3 * step_s, 1e3 * candidate.round_s
    return "tokens a round × plain step / round = " + worked(
        "{} × {} ms / {} ms", lambda tokens, step, whole: units.times(tokens * step / whole), *figures
    )


def request_sum(first_token_s: float, output_tokens: int, token_s: float) -> str:
    """Prefill gives the first token, and a reply of one token is costed with a second."""
    rest = max(output_tokens - 1, 1)
    return worked(
        f"{{}} ms + {rest:,} × {{}} ms",
        lambda first, each: units.seconds((first + rest * each) / 1e3),
        1e3 * first_token_s,
        1e3 * token_s,
    )


def _request_sums(request: EndToEnd, drafts: bool) -> list[tuple[str, str]]:
    sums = [
        (label, request_sum(first_s, request.output_tokens, token_s))
        for label, first_s, token_s in (
            ("Plain", request.baseline_time_to_first_token_s, request.baseline_time_per_token_s),
            ("Speculating", request.time_to_first_token_s, request.time_per_token_s if drafts else None),
        )
        if first_s is not None and token_s
    ]
    if sums:
        rule = (
            "time to the first token + further tokens × time per token. Both times include the steps that "
            "carry other requests' prompts"
        )
        sums.insert(0, ("A request", rule))
    if drafts and request.request_s and request.baseline_request_s:
        times = request.baseline_request_s, request.request_s
        ratio = worked("{} s / {} s", lambda plain, planned: units.times(plain / planned), *times)
        sums.append(("Speedup", f"plain request / speculating = {ratio}"))
    return sums


def show_working(page: Page, working: Working, title: str = "The sums") -> None:
    chosen, request = working.chosen, working.end_to_end
    sums = []
    if chosen.draft_length:
        label = "Break-even" if chosen.accept_length is None else "Decoding alone" if request else "Speedup"
        sums.append((label, decoding_sum(chosen, working.baseline_step_s)))
    if request:
        sums += _request_sums(request, chosen.draft_length > 0)
    if sums:
        page.heading(title)
        page.fields(sums)
    _show_parts(page, working)
    if working.sources:
        page.heading("Where each input came from")
        page.fields(list(working.sources.items()))


def _show_parts(page: Page, working: Working) -> None:
    step_s, round_s, drafts = working.baseline_step_s, working.chosen.round_s, working.chosen.draft_length
    step = units.seconds(step_s)
    page.heading(
        f"A round takes {units.seconds(round_s)}, a plain step {step}"
        if drafts
        else f"A plain step takes {step}"
    )
    plain = {share.part: units.seconds(share.time_s) for share in working.baseline_breakdown}
    parts = [(share.part, share.time_s, share.bound or "") for share in working.breakdown]
    # The parts are those of a round that has a draft, and the round above is the mean of all.
    if (saved_s := sum(share.time_s for share in working.breakdown) - round_s) > 1e-3 * round_s:
        parts.append(("rounds with no draft", -saved_s, ""))
    rows = [
        (part, plain.get(part, ""), units.seconds(time_s), f"{time_s / round_s:.0%}", bound)
        for part, time_s, bound in parts
    ]
    if drafts and plain:
        page.table(("part", "plain step", "round", "share", "bound by"), rows, "<>>><")
    else:
        page.table(("part", "time", "share", "bound by"), [(row[0], *row[2:]) for row in rows], "<>><")
