"""The GPUs that a load needs, as a terminal page."""

from math import ceil

from specplan.core import units
from specplan.planning.capacity import Capacity
from specplan.planning.fleets import HOURS_A_MONTH, Fleet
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
from specplan.render.phrases import (
    acceptance_text,
    host_text,
    marked,
    may_lose,
    prompt_text,
    rate_text,
    traffic_field,
)
from specplan.render.terminal import Page, counted, rounded
from specplan.render.working import request_sum, show_working, worked

_FRONTIER_ROWS = 8
_CARD_COLUMNS = 12
_CARDS_KEPT = 4
_SAVINGS = 3
_LEGEND = (
    "The range holds four outcomes in five, given our error on the card and in the acceptance. load is a "
    f"replica's rate over the most that it carries. A month has {HOURS_A_MONTH} hours at this rate, and "
    "cost/M is for a million output tokens. Times are means unless marked."
)


def print_capacity(result: Capacity, explain: bool = True) -> None:
    def show(page: Page, detail: Detail) -> None:
        page.text(headline(result), "bold")
        page.text(subject(result))
        if (traffic := result.traffic) and detail.body and not detail.full:
            columns = f", columns {', '.join(traffic.columns.values())}" if traffic.columns else ""
            page.text(f"From {traffic.source}{columns}.")
        show_warnings(page, result.warnings, detail)
        show_answer(page, result, detail)
        if detail.full:
            show_reasons(page, result)
            show_command(page, result)
        elif not result.best:
            _show_frontier(page, result, min(detail.rows // len(frontiers(result)), _FRONTIER_ROWS))
        show_assumptions(page, result.assumptions, detail)

    print_page(show, explain=explain, most_rows=12)


def headline(result: Capacity) -> str:
    return marked(_answer(result), result.hypothetical)


def _answer(result: Capacity) -> str:
    best, baseline = result.best, result.baseline
    if result.nearest:
        return "The goal cannot be met. The nearest is {} per token, with {} to the first".format(
            *_goal_times(result.nearest)
        )
    if best is None:
        return "Speed for each user against throughput for each GPU"
    several = len(result.cards) > 1
    count = counted(best.gpus, f"{best.gpu} GPU" if several else "GPU")
    if baseline is None:
        text = f"{count} with speculation. Without it, the goal cannot be met"
    elif not best.draft_length:
        text = f"{count}, without speculation: it does not help at this load"
    else:
        card = f" {baseline.gpu}" if baseline.gpu != best.gpu else ""
        text = f"{count} with speculation, {baseline.gpus:,}{card} without"
    if tied := [
        f"{one.best.gpus:,} {one.gpu}"
        for one in result.cards
        if one.tied and one.best and one.gpu != best.gpu
    ]:
        return f"{text}. Within our error, that is tied with {' and '.join(tied)}"
    return text + (_doubt(result) if best.draft_length else "")


def _doubt(result: Capacity) -> str:
    low, chosen = result.gpus_at_low_acceptance, result.working and result.working.chosen
    if chosen and (warning := may_lose(result.acceptance.guessed, chosen.speedup or 1, chosen.speedup_range)):
        return warning
    if result.best and low == result.best.gpus:
        return ". Low acceptance needs no more" if result.acceptance.guessed else ""
    return f". At low acceptance {f'it takes {low:,}' if low else 'the goal is missed'}"


def subject(result: Capacity) -> str:
    scenario, engine = result.scenario, f", {result.scenario.engine}" if result.scenario.engine else ""
    cards = (card.gpu + (f" at ${card.gpu_price:,.2f}/h" if card.gpu_price else "") for card in result.cards)
    server = (
        f"{result.model} with {result.drafter} on {' or '.join(cards)}{engine}{host_text(result.working)}"
    )
    prompt = prompt_text(scenario.prompt_tokens or scenario.context or 0, scenario.cached_share)
    rate = f"{rate_text(result.requests_per_s)} of " if result.requests_per_s else ""
    load = f"{rate}{prompt} and {scenario.output_tokens:,} out, context {scenario.context:,}"
    goals = [
        f"{goal_ms:g} ms {what}"
        for goal_ms, what in (
            (scenario.max_time_per_token_ms, "per token"),
            (scenario.max_time_to_first_token_ms, "to the first token"),
        )
        if goal_ms
    ]
    goal = f" Goal: a {_statistic(result)} of at most {' and '.join(goals)}." if goals else ""
    return f"{server}. {load}.{goal}"


def _statistic(result: Capacity) -> str:
    return f"p{result.scenario.percentile:g}" if result.scenario.percentile else "mean"


def _goal_times(fleet: Fleet) -> tuple[str, str]:
    """Per token and to the first, as the goals count them."""
    return (
        units.seconds(fleet.time_per_token_percentile_s or fleet.time_per_token_s),
        units.seconds(fleet.time_to_first_token_percentile_s or fleet.time_to_first_token_s),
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
    fleets += [*(card.best for card in result.cards), *(card.baseline for card in result.cards)]
    return list(dict.fromkeys(filter(None, fleets)))


def monthly(fleet: Fleet) -> str:
    return f"${fleet.cost_per_month:,.0f}" if fleet.cost_per_month else ""


def count_range(fleet: Fleet) -> str:
    if fleet.gpus_range is None:
        return ""
    low, high = fleet.gpus_range
    return f"{low:,}+" if high is None else f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _show_fleets(page: Page, result: Capacity, fleets: list[Fleet], detail: Detail) -> None:
    missed, several = (result.nearest, result.baseline_nearest), len(result.cards) > 1
    names = {
        "card": [ending(one.gpu, _CARD_COLUMNS) * several for one in fleets],
        "draft": [f"{one.draft_length or 'off'}{'*' * (one in missed)}" for one in fleets],
    }
    sizes = {
        "GPUs": [f"{one.gpus:,}" for one in fleets],
        "range": [count_range(one) for one in fleets],
        "replicas": [f"{one.replicas:,} × {layout(one)}" for one in fleets],
        "load": [f"{one.utilization:.0%}" if one.utilization else "" for one in fleets],
    }
    token, first = zip(*map(_goal_times, fleets), strict=True)
    times, month = (
        {"per token": list(token), "to first": list(first)},
        {"a month": list(map(monthly, fleets))},
    )
    page.verbatim()
    if detail.full:
        show_table(page, names | sizes | month | {"cost/M": list(map(dollars, fleets))})
        page.verbatim()
        show_table(page, names | _latencies(result, fleets))
        page.text(_LEGEND, "dim", prefix="  ")
    else:
        columns = names | sizes | times | month
        for spare in ("load", "replicas"):  # until it fits
            if (
                sum(2 + max(map(len, [name, *cells])) for name, cells in columns.items() if any(cells))
                > page.width
            ):
                del columns[spare]
        show_table(page, columns)
        page.text(_times_note(result, fleets[0]), prefix="  ")
    if any(one.gpus_range and one.gpus_range[1] is None for one in fleets):
        page.text("+ Within our error, no number of GPUs may meet the goal.", prefix="  ")
    if any(one in missed for one in fleets):
        page.text("* It misses the goal, and nothing comes nearer.", prefix="  ")
    if any(one.prefill_gpus for one in fleets):
        page.text(
            f"Of these GPUs, {' and '.join(f'{one.prefill_gpus:,}' for one in fleets)} only prefill.",
            prefix="  ",
        )
    if result.best and (cards := [card.gpu for card in result.cards if not card.best]):
        page.text(f"The goal is missed on {' and '.join(cards)}.", prefix="  ")


def _latencies(result: Capacity, fleets: list[Fleet]) -> dict[str, list[str]]:
    keys = {"batch": "batch"}
    for index, (name, key) in enumerate(
        (("per token", "time_per_token"), ("to first", "time_to_first_token"))
    ):
        keys |= {name: f"{key}_s", " " * index + "p99": f"{key}_p99_s"}
        if result.scenario.percentile not in (None, 99):
            keys[" " * index + _statistic(result)] = f"{key}_percentile_s"

    def text(value: float | None) -> str:
        return f"{value:,}" if isinstance(value, int) else units.seconds(value) if value else ""

    return {name: [text(getattr(one, key)) for one in fleets] for name, key in keys.items()}


def _times_note(result: Capacity, fleet: Fleet) -> str:
    """The first row's other times."""
    text = f"Times are {_statistic(result)}s. The first row's "
    name, token_s, first_s = "p99s", fleet.time_per_token_p99_s, fleet.time_to_first_token_p99_s
    if result.scenario.percentile:
        name, token_s, first_s = "means", fleet.time_per_token_s, fleet.time_to_first_token_s
    return (
        f"{text}{name} are {units.seconds(token_s)} and {units.seconds(first_s)}."
        if token_s and first_s
        else ""
    )


def _show_savings(page: Page, result: Capacity, detail: Detail) -> None:
    shown = result.savings[: None if detail.full else _SAVINGS if detail.rows else 1]
    if not shown:
        return
    card = f" {result.scenario.gpu}" if len(result.cards) > 1 else ""
    page.heading(f"Fewer{card} GPUs" if result.best else f"The{card} GPUs that would meet the goal")
    rows = []
    for one in shown:
        caveat = ", at its typical acceptance" if one.change.startswith("--method") else ""
        caveat += ": check the output's quality first" * one.changes_output
        rows.append((f"{one.gpus:,}", f"with {one.change}{caveat}"))
    page.fields(rows)


def show_answer(page: Page, result: Capacity, detail: Detail = FULL) -> None:
    rows = max(detail.rows, 1 + min(len(result.cards), _CARDS_KEPT))
    if detail.body and (fleets := _fleets(result)[: None if detail.full else rows]):
        _show_fleets(page, result, fleets, detail)
    if detail.body:
        _show_savings(page, result, detail)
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
    sums = [(one, _count_sum(one, result)) for one in _fleets(result)[:2] if one.utilization]
    if result.requests_per_s and sums:
        fields += [("With" if fleet.draft_length else "Without", text) for fleet, text in sums]
    page.fields(fields)
    if result.working:
        show_working(page, result.working, "The sums for one replica, against plain decoding at its rate")
    _show_frontier(page, result, _FRONTIER_ROWS)
    if any(fleet.attention_dp > 1 for fleet in result.frontier):
        legend = "tp is a replica's GPUs. Of those, ep share the experts, and dp run attention data-parallel."
        page.text(legend, "dim", prefix="  ")


def _count_sum(fleet: Fleet, result: Capacity) -> str:
    rate, fullest = result.requests_per_s or 0, 1 - result.scenario.headroom
    most = (fleet.requests_per_s or 0) / (fleet.utilization or 1)
    replicas = worked(
        f"ceil({{}}/s / ({fullest:g} × {{}}/s))",
        lambda rate, most: f"{ceil(rate / (fullest * most)):,}",
        rate,
        most,
    )
    more = f", and the goal needs {fleet.replicas:,}" * (fleet.replicas > ceil(rate / (fullest * most)))
    request = request_sum(
        fleet.time_to_first_token_s, result.scenario.output_tokens or 1, fleet.time_per_token_s
    )
    return (
        f"A replica carries at most {rate_text(most)}, so the rate needs {replicas}{more}. A request takes "
        f"{request}. Each GPU gives {rounded(fleet.tokens_per_s_per_gpu)} output tokens/s"
    )


def show_command(page: Page, result: Capacity) -> None:
    if result.command:
        page.heading("To plan this again")
        page.verbatim(result.command)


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
