"""A comparison as a terminal page."""

from specplan.core import units
from specplan.planning.compare import Comparison, Entry
from specplan.render.detail import Detail, ending, print_page, show_assumptions, show_table, show_warnings
from specplan.render.engine import ADD_ENGINE, show_engine_settings
from specplan.render.phrases import (
    MEASURE,
    drafter_name,
    gain_text,
    gated,
    guess_text,
    host_text,
    lead_text,
    load_text,
    may_lose,
    rate_text,
    scope,
)
from specplan.render.terminal import Page, gpus, rounded
from specplan.render.working import show_working

_NAME_COLUMNS = 26
_GPU_COLUMNS = 12


def print_comparison(result: Comparison, explain: bool = True) -> None:
    if any(one.decode_speedup and not one.speedup for one in result.entries):
        result = _for_decoding_alone(result)
    best, engine = result.entries[0], f", {result.engine}" if result.engine else ""
    load = load_text(result.batch, result.requests_per_s)
    subject = f"{result.model}{host_text(result.working)}{engine}, {load}"

    def show(page: Page, detail: Detail) -> None:
        page.text(_headline(result), "bold")
        page.text(f"{subject}, context {result.context:,}")
        if detail.body and (why := _why_first(result)):
            page.text(why)
        show_warnings(page, result.warnings, detail)
        if result.engine_settings:
            show_engine_settings(page, result.engine_settings, detail, "recommend --format diff")
        elif best.runs and best.accept_length and best.draft_length and not result.engine:
            page.heading(ADD_ENGINE)
        if detail.full:
            for gpu in dict.fromkeys(entry.gpu for entry in result.entries):
                _show_entries(page, result, [one for one in result.entries if one.gpu == gpu], detail)
            _show_training(page, result)
            if result.working:
                show_working(page, result.working, f"The sums for {best.draft or best.method} on {best.gpu}")
        elif detail.body:
            _show_entries(page, result, _leading(result.entries, max(detail.rows, 2)), detail)
        show_assumptions(page, result.assumptions, detail)

    print_page(show, explain=explain, most_rows=14)


def _for_decoding_alone(result: Comparison) -> Comparison:
    """A comparison of version 1 has no other speedups."""
    entries = [
        one.model_copy(update={"speedup": one.decode_speedup, "speedup_range": one.decode_speedup_range})
        for one in result.entries
    ]
    return result.model_copy(update={"entries": entries, "with_prefill": False})


def _headline(result: Comparison) -> str:
    best, alone = result.entries[0], "" if result.with_prefill else f" ({scope(False)})"
    if not best.matches:
        return "None of these can work: see the warnings below"
    if not best.fits:
        return "Nothing here fits in memory"
    name = f"{best.draft or best.method}{' (hypothetical)' * best.hypothetical} on {_cards(result, best)}"
    if best.overloaded:
        most = rate_text(best.max_requests_per_s or best.baseline_max_requests_per_s or 0)
        how = name if best.draft_length else f"plain decoding on {_cards(result, best)}"
        return f"None of these can carry the rate. The most is {most}, with {how}"
    if best.speedup is None and best.tokens_per_s_per_user:
        return f"Fastest: {name} at length {best.draft_length}. Plain decoding cannot carry the rate"
    if best.speedup is None:
        return f"Acceptance is unknown: here is what each needs to break even{alone}"
    if best.draft_length == 0:
        return f"Fastest: plain decoding on {_cards(result, best)}{alone}"
    return (
        f"Fastest: {name} at length {best.draft_length}{gated(best.p_min)}, "
        f"{gain_text(best.speedup, best.speedup_range, result.with_prefill, best.chat_speedup)}"
        f"{'. Plain decoding is faster' if best.speedup < 1 else ''}"
        f"{may_lose(best.acceptance_guessed, best.speedup, best.speedup_range)}"
    )


def _why_first(result: Comparison) -> str:
    best, *rest = result.entries
    rivals = [one for one in rest if one.gpu == best.gpu and one.runs and one.draft_length]
    if not (best.runs and best.draft_length and best.speedup and best.accept_length):
        return ""
    text = lead_text(best, rivals[0], rivals[0].draft or rivals[0].method) if rivals else ""
    if best.acceptance_guessed:
        text += f" {guess_text(best.draft_length, best.accept_length, best.break_even_accept_length)}"
    if may_lose(best.acceptance_guessed, best.speedup, best.speedup_range):
        text += f" {MEASURE}"
    return text.lstrip()


def _cards(result: Comparison, entry: Entry) -> str:
    return gpus(entry.gpus or result.tp, entry.gpu)


def _leading(entries: list[Entry], count: int) -> list[Entry]:
    """The first of each GPU, and then the fastest of the rest."""
    firsts = list({entry.gpu: entry for entry in reversed(entries)}.values())
    kept = sorted(entries, key=lambda entry: entry not in firsts)[:count]
    return [entry for entry in entries if entry in kept]


def _show_entries(page: Page, result: Comparison, entries: list[Entry], detail: Detail) -> None:
    """A table of those that have a speedup, and a sentence for each other kind."""
    plain = {
        one.gpu: f"{rounded(one.baseline_tokens_per_s_per_user)} on {_cards(result, one)}"
        for one in entries
        if one.runs and one.baseline_tokens_per_s_per_user
    }
    several = len({one.gpu for one in entries}) > 1
    after = ", after the first token and" if result.with_prefill else ""
    page.heading(
        f"Tokens/s for each user{after} without speculation: {', '.join(plain.values())}"
        if plain
        else f"On {' or '.join(dict.fromkeys(_cards(result, one) for one in entries))}"
    )
    _show_table(page, [one for one in entries if one.runs and one.tokens_per_s_per_user], several, detail)

    def name(one: Entry) -> str:
        return drafter_name(one.draft or one.method, _NAME_COLUMNS) + (f" on {one.gpu}" if several else "")

    others = {
        "With no published acceptance, the tokens a round that break even": [
            f"{name(one)} {_needs(one)}" for one in entries if one.runs and not one.accept_length
        ],
        "Cannot carry the rate, with the most that each can": [
            *dict.fromkeys(
                f"plain decoding{f' on {one.gpu}' * several} {rate_text(most)}"
                for one in entries
                if (most := one.baseline_max_requests_per_s) and not one.baseline_tokens_per_s_per_user
            ),
            *(
                f"{name(one)} {rate_text(most)}"
                for one in entries
                if one.overloaded and one.draft_length and one.fits and (most := one.max_requests_per_s)
            ),
        ],
        "No room for the weights and this batch's KV cache": [
            name(one) for one in entries if one.matches and not one.fits
        ],
        "Cannot work, as the warnings say": [name(one) for one in entries if not one.matches],
    }
    for label, names in others.items():
        if names:
            page.text(f"{label}: {', '.join(names)}.", prefix="  ")
    if not detail.full and (more := len(result.entries) - len(entries)):
        page.text(f"... and {more} more, in --explain.", "dim", prefix="  ")


def _needs(entry: Entry) -> str:
    return f"{entry.break_even_accept_length:.2f} at {entry.break_even_at}"


def _show_table(page: Page, entries: list[Entry], several: bool, detail: Detail) -> None:
    if not entries:
        return
    rates = [one.tokens_per_s_per_user or 0 for one in entries]
    bars = (
        rates if several or not all(one.speedup for one in entries) else [one.speedup or 0 for one in entries]
    )
    name_columns = _NAME_COLUMNS - 10 * (several or detail.full or any(one.p_min for one in entries))
    columns = {
        "drafter": [
            drafter_name((one.draft or one.method) + "*" * one.hypothetical, name_columns) for one in entries
        ],
        "GPU": [ending(one.gpu, _GPU_COLUMNS) * several for one in entries],
        "length": [str(one.draft_length) for one in entries],
        "p-min": [f"{one.p_min:g}" if one.p_min else "" for one in entries],
        "speedup": [units.times(one.speedup) if one.speedup else "" for one in entries],
        "80% range": [
            "{:.1f}-{:.1f}".format(*one.speedup_range) if one.speedup_range else "" for one in entries
        ],
        "chat": [units.times(one.chat_speedup) if one.chat_speedup else "" for one in entries],
        "tok/s": [rounded(rate) for rate in rates],
    }
    if detail.full:
        columns["accepts"] = [f"{one.accept_length:.2f}" for one in entries]
        columns["needs"] = [_needs(one) for one in entries]
    show_table(page, columns, () if detail.full else bars)
    if any(one.hypothetical for one in entries):
        page.text("* Hypothetical: the model has no such layers.", "dim", prefix="  ")
    if detail.full:
        legend = "accepts is the tokens a round. needs is the number that breaks even, at the length given."
        page.text(legend, "dim", prefix="  ")


def _show_training(page: Page, result: Comparison) -> None:
    rows = [
        (
            drafter_name(entry.draft or entry.method, _NAME_COLUMNS),
            entry.gpu,
            units.count(entry.training.parameters),
            rounded(entry.training.gpu_hours),
            _payback(entry.training.payback_tokens, entry.accept_length),
        )
        for entry in result.entries
        if entry.training and entry.runs
    ]
    if rows:
        page.heading("If you train the drafter: its cost, and the tokens to serve before it pays back")
        page.table(("drafter", "GPU", "params", "GPU-hours", "tokens"), rows, "<<>>>")


def _payback(tokens: float | None, accept_length: float | None) -> str:
    if tokens:
        return units.count(tokens)
    return "never" if accept_length else "?"
