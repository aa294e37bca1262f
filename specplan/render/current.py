"""How the user's own server is doing, at the top of a recommendation."""

from specplan.core import units
from specplan.planning.recommendation import Current, Recommendation
from specplan.render.detail import FULL, Detail
from specplan.render.terminal import Page, counted

_WORTH_A_CHANGE = 1.01


def lead(result: Recommendation) -> str | None:
    """None unless the server already speculates, or its acceptance shows a fault."""
    now, batch, rate = result.current, result.scenario.batch, result.scenario.requests_per_s
    if now is None or now.best_draft_length is None or result.obstacle:
        broken = result.acceptance and result.acceptance.looks_broken
        return "The drafter's setup looks broken: mend that first. As it runs now:" if broken else None
    load = "with one request" if batch == 1 else f"at your {batch:,} requests"
    load = f"at {rate:g} requests/s" if rate else load
    if now.speedup is None:
        return f"Your server is overloaded {load} with its drafts of {now.draft_length}."
    if not now.draft_length:
        return f"Your schedule drafts nothing {load}."
    verb = "gives" if now.draft_length == 1 else "give"
    text = f"Your {counted(now.draft_length, 'token')} {verb} {units.times(now.speedup)} {load}."
    if any(one.key == "setup-fault" for one in result.findings):
        return f"{text} Its setup looks broken: mend that first."
    return f"{text} With another drafter:" if now.is_replaced else _with_advice(text, now, result)


def _with_advice(text: str, now: Current, result: Recommendation) -> str:
    assert now.speedup is not None
    adds_lookup = result.scenario.lookup_share and result.speedup != now.speedup
    if result.scenario.draft_length is not None or adds_lookup:
        return text
    if any(one.key == "tree-too-wide" for one in result.findings):
        chain = f"Draft a chain of {result.draft_length}" if not result.scenario.tree_tokens else ""
        return f"{text} {chain or 'A chain would be faster'} in place of your tree."
    if result.draft_length and result.p_min != now.p_min:
        return f"{text} Draft {result.draft_length}, with p-min {result.p_min:g} in place of {now.p_min:g}."
    if result.draft_length != now.best_draft_length:
        return text
    if result.draft_length == now.draft_length:
        return f"{text} Keep that."
    if now.speedup >= 1 and now.speedup * _WORTH_A_CHANGE >= (result.speedup or 1):
        return f"{text} You may keep that: {result.draft_length} is about as fast."
    edge = now.break_even_batch if now.speedup < 1 else None
    above = f" above {edge - 1:,}" if edge and edge > 1 else ""
    if not result.draft_length:
        return f"{text} Turn it off{above}."
    return f"{text} Draft {result.draft_length}{f', or turn it off{above}' if above else ''}."


def show_findings(page: Page, result: Recommendation, detail: Detail = FULL) -> None:
    """On a short page the later ones keep only what they are about."""
    whole, rest = result.findings[: detail.findings], result.findings[detail.findings :]
    texts = [one.text for one in whole]
    if rest:
        texts.append(f"{'Also' if whole else 'Found'}: {', '.join(one.key for one in rest)} (--explain).")
    page.bullets("What holds it back", texts)


def show_measured(page: Page, result: Recommendation, detail: Detail = FULL) -> None:
    """A gap that we cannot explain has a warning, which gives both times."""
    seen = result.measured
    if seen is None or not (seen.explained or (detail.full and seen.time_to_first_token_s)):
        return
    unit = "round" if seen.per == "round" else "token"
    theirs, ours = units.seconds(seen.time_s), units.seconds(seen.predicted_s)
    text = f"You measure {theirs} a {unit}, and we predicted {ours}."
    if seen.gave_load:
        text = f"Your {theirs} a {unit} suggests {counted(seen.batch, 'request')} at once (--batch)."
    if detail.full and seen.time_to_first_token_s and seen.predicted_time_to_first_token_s:
        text += (
            f" The first token takes {units.seconds(seen.time_to_first_token_s)}, and we predicted "
            f"{units.seconds(seen.predicted_time_to_first_token_s)}."
        )
    page.text(text)
