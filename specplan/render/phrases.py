"""What the pages of several plans say in the same words."""

from typing import Protocol

from specplan.core import units
from specplan.core.traffic import Lengths, Traffic
from specplan.planning.recommendation import Acceptance, Interval, Working
from specplan.render.detail import ending
from specplan.render.terminal import counted, rounded
from specplan.speculation.prediction import TIE


def scope(whole_requests: bool) -> str:
    return "for whole requests" if whole_requests else "for decoding alone"


def gain_text(speedup: float, interval: Interval | None, whole_requests: bool, chat: float | None) -> str:
    """A speedup, what it is of, its range, and what is left of it once prompts are counted."""
    doubt = f" (80% range {span(interval)})" if interval else ""
    on_chat = f", {units.times(chat)} on chat" if chat else ""
    return f"{units.times(speedup)} {scope(whole_requests)}{doubt}{on_chat}"


def rate_text(requests_per_s: float) -> str:
    return f"{rounded(requests_per_s) if requests_per_s >= 100 else f'{requests_per_s:.3g}'} requests/s"


def load_text(batch: int, requests_per_s: float | None) -> str:
    return rate_text(requests_per_s) if requests_per_s else f"batch {batch}"


def prompt_text(tokens: int, cached_share: float | None) -> str:
    return f"{tokens:,} tokens in" + (f" ({cached_share:.0%} cached)" if cached_share else "")


def may_lose(guessed: bool, speedup: float, interval: Interval | None) -> str:
    """For a headline whose gain rests on a guess at the acceptance."""
    return ". It may lose: measure first" if guessed and interval and interval[0] < 1 <= speedup else ""


def gated(p_min: float) -> str:
    return f" with p-min {p_min:g}" if p_min else ""


def guess_text(length: int, guess: float, needed: float) -> str:
    return f"Acceptance is a guess: {guess:.2f} tokens a round at length {length}; {needed:.2f} breaks even."


MEASURE = "Next, measure it with `specplan acceptance` or on a server, and give --acceptance-from."


def host_text(working: Working | None) -> str:
    needed = working and working.memory.host_bytes
    return f", {units.size(needed)} of the host's RAM" if needed else ""


def marked(headline: str, hypothetical: bool) -> str:
    return f"Hypothetical: {headline[0].lower()}{headline[1:]}" if hypothetical else headline


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}"


def acceptance_text(acceptance: Acceptance) -> str:
    positions = " ".join(f"{share:.2f}" for share in acceptance.per_position[:16])
    if len(acceptance.per_position) > 16:
        positions += " ..."
    if acceptance.drafting_share < 1:
        positions += f". These are of the {acceptance.drafting_share:.0%} of steps that have a draft"
    return (
        f"{acceptance.source}. At draft length {acceptance.draft_length}: accept length "
        f"{acceptance.accept_length:.2f}, alpha {acceptance.alpha:.2f}, "
        f"accepted/drafted {acceptance.accepted_per_drafted:.0%}, per position {positions}"
    )


def traffic_field(traffic: Traffic | None) -> list[tuple[str, str]]:
    """What was read from `--traffic`, so that the user can check it."""
    if traffic is None:
        return []

    def lengths(name: str, one: Lengths) -> str:
        spread = f" (median {one.p50:,.0f}, 99th percentile {one.p99:,.0f})" if one.p50 and one.p99 else ""
        return f"mean {name} {one.mean:,.0f} tokens{spread}"

    parts = [counted(traffic.requests, "request")] if traffic.requests else []
    parts += [lengths("prompt", traffic.prompt_tokens), lengths("reply", traffic.output_tokens)]
    if traffic.cached_share:
        parts.append(f"{traffic.cached_share:.0%} of prompt tokens cached")
    if traffic.requests_per_s:
        peak = f", peaking at {rounded(traffic.peak_requests_per_s)}" if traffic.peak_requests_per_s else ""
        parts.append(f"{rounded(traffic.requests_per_s)} requests/s{peak}")
    if traffic.concurrency:
        parts.append(f"{rounded(traffic.concurrency)} at once")
    columns = f" (columns {', '.join(traffic.columns.values())})" if traffic.columns else ""
    return [("Traffic", f"From {traffic.source}{columns}: {'; '.join(parts)}")]


class _Ranked(Protocol):
    @property
    def accept_length(self) -> float | None: ...
    @property
    def decode_speedup(self) -> float | None: ...


def lead_text(first: _Ranked, second: _Ranked, name: str) -> str:
    """Why one drafter is ahead of the next, which is called `name`: what a round gives, and what it costs."""
    if not (first.accept_length and first.decode_speedup and second.accept_length and second.decode_speedup):
        return ""
    steps, others = first.accept_length / first.decode_speedup, second.accept_length / second.decode_speedup
    if abs(first.decode_speedup / second.decode_speedup - 1) < TIE:
        return f" It ties with {name}."
    why = "more of its tokens are accepted" if first.accept_length > second.accept_length else "it costs less"
    return (
        f" It leads because {why}: {first.accept_length:.2f} tokens a round in {steps:.2f} plain steps, "
        f"against {second.accept_length:.2f} in {others:.2f} for {name}."
    )


def drafter_name(name: str, columns: int) -> str:
    """A hub id keeps its publisher and its end. A path keeps its end."""
    publisher, _, rest = name.partition("/")
    room = columns - len(publisher) - 1
    if len(name) <= columns or not publisher or "/" in rest or room < 7:
        return ending(name, columns)
    return f"{publisher}/{ending(rest, room)}"
