"""The GPUs that a load needs, as a terminal page."""

from math import ceil

from specplan.core import units
from specplan.core.names import Origin
from specplan.planning.capacity import Capacity
from specplan.planning.fleets import Fleet
from specplan.render.detail import (
    FULL,
    Detail,
    ending,
    print_page,
    show_assumptions,
    show_table,
    show_warnings,
)
from specplan.render.engine import ADD_ENGINE, show_engine_settings
from specplan.render.phrases import acceptance_text, host_text, marked, traffic_field
from specplan.render.terminal import Page, counted, rounded
from specplan.render.working import request_sum, show_working, worked

_FRONTIER_ROWS = 8
_CARD_COLUMNS = 12


def print_capacity(result: Capacity, explain: bool = True) -> None:
    def show(page: Page, detail: Detail) -> None:
        page.text(headline(result), "bold")
        page.text(subject(result))
        show_warnings(page, result.warnings, detail)
        show_answer(page, result, detail)
        if detail.full:
            show_reasons(page, result)
        elif not result.best:
            _show_frontier(page, result, min(detail.rows // len(frontiers(result)), _FRONTIER_ROWS))
        show_assumptions(page, result.assumptions, detail)

    print_page(show, explain=explain, most_rows=12)


def headline(result: Capacity) -> str:
    return marked(_answer(result), result.hypothetical)


def _answer(result: Capacity) -> str:
    best, baseline = result.best, result.baseline
    if result.nearest:
        return f"The goal cannot be met. The nearest is {_times(result.nearest)}"
    if best is None:
        return "Speed for each user against throughput for each GPU"
    several = len(result.cards) > 1
    count = counted(best.gpus, f"{best.gpu} GPU" if several else "GPU")
    if baseline is None:
        return f"{count} with speculation. Without it, the goal cannot be met{_doubt(result)}"
    if not best.draft_length:
        return f"{count}, without speculation: it does not help at this load"
    card = f" {baseline.gpu}" if baseline.gpu != best.gpu else ""
    return f"{count} with speculation, {baseline.gpus:,}{card} without{_doubt(result)}"


def _doubt(result: Capacity) -> str:
    low = result.gpus_at_low_acceptance
    if result.best and low == result.best.gpus:
        typical = result.acceptance.origin is Origin.ASSUMED and result.scenario.alpha is None
        return ". Low acceptance needs no more" if typical else ""
    return f". At low acceptance {f'it takes {low:,}' if low else 'the goal is missed'}"


def subject(result: Capacity) -> str:
    scenario = result.scenario
    parts = [f"{result.model} with {result.drafter} on {' or '.join(card.gpu for card in result.cards)}"]
    if scenario.engine:
        parts.append(scenario.engine)
    parts.append(
        f"{scenario.prompt_tokens or scenario.context:,} tokens in and {scenario.output_tokens:,} out"
    )
    if result.requests_per_s:
        parts.append(f"{rounded(result.requests_per_s)} requests/s")
    if scenario.max_time_per_token_ms:
        parts.append(f"at most {scenario.max_time_per_token_ms:g} ms per token")
    if scenario.max_time_to_first_token_ms:
        parts.append(f"at most {scenario.max_time_to_first_token_ms:g} ms to the first token")
    return ", ".join(parts) + host_text(result.working)


def _times(fleet: Fleet) -> str:
    return (
        f"{units.seconds(fleet.time_per_token_s)} per token, with "
        f"{units.seconds(fleet.time_to_first_token_s)} to the first"
    )


def layout(fleet: Fleet) -> str:
    sizes = {"tp": fleet.tp, "split": fleet.layer_split, "ep": fleet.ep, "dp": fleet.attention_dp}
    return " ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "tp 1"


def dollars(fleet: Fleet) -> str:
    cost = fleet.cost_per_million_tokens
    return "" if cost is None else f"${cost:,.2f}" if cost >= 0.1 else f"${cost:.2g}"


def _fleets(result: Capacity) -> list[Fleet]:
    """The answer and its baseline, then those of the other cards. Where a goal is missed, the nearest."""
    fleets = [result.best or result.nearest, result.baseline or result.baseline_nearest]
    fleets += [fleet for card in result.cards for fleet in (card.best, card.baseline)]
    return list(dict.fromkeys(filter(None, fleets)))


def _show_fleets(page: Page, result: Capacity, fleets: list[Fleet]) -> None:
    missed, several = (result.nearest, result.baseline_nearest), len(result.cards) > 1
    columns = {
        "card": [ending(one.gpu, _CARD_COLUMNS) * several for one in fleets],
        "draft": [f"{one.draft_length or 'off'}{'*' * (one in missed)}" for one in fleets],
        "GPUs": [f"{one.gpus:,}" for one in fleets],
        "replicas": [f"{one.replicas:,} × {layout(one)}" for one in fleets],
        "batch": [f"{one.batch:,}" for one in fleets],
        "per token": [units.seconds(one.time_per_token_s) for one in fleets],
        "to first": [units.seconds(one.time_to_first_token_s) for one in fleets],
        "cost/M": [dollars(one) for one in fleets],
    }
    page.verbatim()
    show_table(page, columns, [one.gpus for one in fleets])
    if any(one in missed for one in fleets):
        page.text("* It misses the goal, and nothing comes nearer.", prefix="  ")
    if any(one.prefill_gpus for one in fleets):
        page.text(
            f"Of these GPUs, {' and '.join(f'{one.prefill_gpus:,}' for one in fleets)} only prefill.",
            prefix="  ",
        )
    if result.best and (cards := [card.gpu for card in result.cards if not card.best]):
        page.text(f"The goal is missed on {' and '.join(cards)}.", prefix="  ")


def show_answer(page: Page, result: Capacity, detail: Detail = FULL) -> None:
    if detail.body and (fleets := _fleets(result)[: None if detail.full else max(detail.rows, 2)]):
        _show_fleets(page, result, fleets)
    if result.engine_settings:
        show_engine_settings(page, result.engine_settings, detail)
    elif result.requests_per_s is None:
        page.heading("For a number of GPUs, add --requests-per-s or --traffic.")
    elif result.best and not result.scenario.engine:
        page.heading(ADD_ENGINE)


def show_reasons(page: Page, result: Capacity) -> None:
    """All that `--explain` adds, but for the assumptions."""
    page.heading("Why")
    fields = [("Acceptance", acceptance_text(result.acceptance)), *traffic_field(result.traffic)]
    if (rate := result.requests_per_s) and (output := result.scenario.output_tokens):
        rule = "the requests in flight (the rate × a request's time) over one replica's batch, rounded up"
        fields.append(("Replicas", rule))
        fields += [
            ("With" if fleet.draft_length else "Without", _count_sum(fleet, rate, output))
            for fleet in _fleets(result)[:2]
        ]
    page.fields(fields)
    if result.working:
        show_working(page, result.working, "The sums for one replica, against plain decoding at its batch")
    _show_frontier(page, result, _FRONTIER_ROWS)
    if any(fleet.attention_dp > 1 for fleet in result.frontier):
        legend = "tp is a replica's GPUs. Of those, ep share the experts, and dp run attention data-parallel."
        page.text(legend, "dim", prefix="  ")


def _count_sum(fleet: Fleet, requests_per_s: float, output_tokens: int) -> str:
    first_s, token_s = fleet.time_to_first_token_s, fleet.time_per_token_s
    replicas = worked(
        f"ceil({{}}/s × {{}} s / {fleet.batch:,})",
        lambda rate, request_s: f"{ceil(rate * request_s / fleet.batch):,}",
        requests_per_s,
        first_s + max(output_tokens - 1, 1) * token_s,
    )
    return (
        f"A request takes {request_sum(first_s, output_tokens, token_s)}, and {replicas}. Each GPU gives "
        f"{rounded(fleet.tokens_per_s_per_gpu)} output tokens/s"
    )


def frontiers(result: Capacity) -> dict[tuple[str, bool], list[Fleet]]:
    """The frontier of each card, with speculation (True) and without."""
    curves: dict[tuple[str, bool], list[Fleet]] = {}
    for fleet in result.frontier:
        curves.setdefault((fleet.gpu, fleet.draft_length > 0), []).append(fleet)
    return curves


def _show_frontier(page: Page, result: Capacity, count: int) -> None:
    for (gpu, speculates), curve in frontiers(result).items() if count > 1 else ():
        page.heading(f"Frontier on {gpu}, {'with' if speculates else 'without'} speculation")
        picked = sorted({round(row * (len(curve) - 1) / (count - 1)) for row in range(count)})
        fleets = [curve[index] for index in picked]
        columns = {
            "tok/s/user": [rounded(1 / one.time_per_token_s) for one in fleets],
            "first token": [units.seconds(one.time_to_first_token_s) for one in fleets],
            "replica": [layout(one) for one in fleets],
            "batch": [f"{one.batch:,}" for one in fleets],
            "draft": [str(one.draft_length or "") for one in fleets],
            "cost/M": [dollars(one) for one in fleets],
            "tok/s/GPU": [rounded(one.tokens_per_s_per_gpu) for one in fleets],
        }
        show_table(page, columns, [one.tokens_per_s_per_gpu for one in fleets])
