"""A schedule as a terminal page."""

from specplan.core import units
from specplan.planning.schedule import LatencyGoal, Point, Range, Schedule
from specplan.render.engine import show_engine_settings
from specplan.render.phrases import acceptance_text, gain_text, gated, marked, may_lose, scope, traffic_field
from specplan.render.terminal import Page, counted, gpus

MAP_HEADING = "Best draft length and its speedup, by context (rows) and batch (columns)"
_MAP_COLUMNS = 7


def print_schedule(result: Schedule) -> None:
    page = Page()
    page.text(headline(result), "bold")
    page.text(subject(result))
    if not result.kv_batch:
        page.notes(result.warnings, result.assumptions)
        return
    page.verbatim()
    show_ranges(page, result)
    show_rates(page, result)
    _show_map(page, result)
    show_dynamic(page, result)
    page.notes(result.warnings, result.assumptions)
    if result.engine_settings:
        show_engine_settings(page, result.engine_settings)


def headline(result: Schedule) -> str:
    if not result.kv_batch:
        return "Does not fit: there is no room for the weights, the drafter and one sequence"
    last, whole = result.ranges[-1], result.scenario.output_tokens is not None
    stops = last.draft_length == 0
    lengths = sorted({one.draft_length for one in (result.ranges[:-1] if stops else result.ranges)})
    if not lengths:
        return f"Do not speculate at any batch up to {last.max_batch:,} ({scope(whole)})"
    tokens = f"{lengths[0]} to {lengths[-1]} tokens" if len(lengths) > 1 else counted(lengths[0], "token")
    reach = f", and stop from batch {last.min_batch:,}" if stops else f" up to batch {last.max_batch:,}"
    gain = f" ({scope(whole)})"
    if point := next((one for one in reversed(result.points) if one.draft_length and one.fits), None):
        gain = f". At batch {point.batch:,}: {gain_text(point.speedup, None, whole, result.chat_speedup)}"
        gain += may_lose(result.acceptance.guessed, point.speedup, result.speedup_range)
    return marked(f"Draft {tokens}{gated(result.p_min)}{reach}{gain}", result.hypothetical)


def subject(result: Schedule) -> str:
    engine = f", {result.scenario.engine}" if result.scenario.engine else ""
    return (
        f"{result.model} with {result.drafter} on {gpus(result.gpus or result.tp, result.gpu)}{engine}, "
        f"context {result.context:,}"
    )


def batches(one: Range) -> str:
    return str(one.min_batch) if one.min_batch == one.max_batch else f"{one.min_batch}-{one.max_batch}"


def goal_text(goal: LatencyGoal, result: Schedule) -> str:
    def reach(batch: int, room: int) -> str:
        if not batch:
            return "at no batch size"
        if batch == room:
            return f"up to batch {batch} (the KV cache's limit)"
        if batch == result.scenario.max_batch:
            return f"up to batch {batch} (the largest planned)"
        return f"up to batch {batch}"

    return (
        f"The goal of {units.seconds(goal.max_time_per_token_s)} per token is met "
        f"{reach(goal.max_batch, result.kv_batch)} with speculation, "
        f"and {reach(goal.baseline_max_batch, result.baseline_kv_batch)} without"
    )


def show_ranges(page: Page, result: Schedule) -> None:
    rows = [(batches(one), str(one.draft_length or "0 (off)")) for one in result.ranges]
    page.table(("batch", "draft length"), rows, "<<")
    page.verbatim()
    room = (
        f"Holds a batch of {result.kv_batch:,} with the drafter, and {result.baseline_kv_batch:,} without it"
    )
    goal = [("Latency", goal_text(result.latency_goal, result))] if result.latency_goal else []
    page.fields(
        [
            *goal,
            ("KV cache", room),
            ("Acceptance", acceptance_text(result.acceptance)),
            *traffic_field(result.traffic),
        ]
    )


def show_rates(page: Page, result: Schedule) -> None:
    page.heading(
        f"Tokens/s{', prefill included' if result.scenario.output_tokens else ' of decoding alone'}: "
        "without speculation → with it"
    )
    each = _before_and_after(
        [
            (f"{p.baseline_tokens_per_s_per_user:,.1f}", f"{p.tokens_per_s_per_user:,.1f}")
            for p in result.points
        ]
    )
    total = _before_and_after(
        [(f"{p.baseline_tokens_per_s:,.0f}", f"{p.tokens_per_s:,.0f}") for p in result.points]
    )
    rows = [
        (str(one.batch), str(one.draft_length), units.times(one.speedup), *rates, "")
        if one.fits
        else (str(one.batch), str(one.draft_length), "", "", "", "requests queue")
        for one, *rates in zip(result.points, each, total, strict=True)
    ]
    page.table(("batch", "length", "speedup", "for each user", "for all users", ""), rows, ">>>>><")


def _before_and_after(pairs: list[tuple[str, str]]) -> list[str]:
    """The cells of one column, padded so that their arrows line up."""
    width = max(len(after) for _, after in pairs)
    return [f"{before} → {after:>{width}}" for before, after in pairs]


def _show_map(page: Page, result: Schedule) -> None:
    page.heading(MAP_HEADING)
    count = len(result.points)
    columns = sorted({round(i * (count - 1) / (_MAP_COLUMNS - 1)) for i in range(_MAP_COLUMNS)})
    rows = []
    for plan in result.contexts:
        points = [plan.points[column] for column in columns]
        context = f"{plan.context // 1024}k" if plan.context % 1024 == 0 else str(plan.context)
        rows.append((context, *map(_cell, points)))
    page.table(
        ("context", *(str(result.points[column].batch) for column in columns)),
        rows,
        ">" * (len(columns) + 1),
    )
    if any("full" in row for row in rows):
        page.text("full: the KV cache does not hold this many sequences.", prefix="  ")


def _cell(point: Point) -> str:
    if not point.fits:
        return "full"
    return f"{point.draft_length} {point.speedup:.1f}×" if point.draft_length else "off"


def show_dynamic(page: Page, result: Schedule) -> None:
    if not result.dynamic:
        return
    first = result.dynamic[0]
    page.heading(
        f"A draft length that adapts each round, simulated on easy and hard prompts "
        f"(alpha {first.easy_alpha:.2f} and {first.hard_alpha:.2f}), {scope(False)}"
    )
    rows = [
        (
            str(one.batch),
            f"{units.times(one.fixed_speedup)} at {one.fixed_draft_length}",
            units.times(one.dynamic_speedup),
            f"{one.dynamic_speedup / one.fixed_speedup - 1:+.1%}",
        )
        for one in result.dynamic
        if one.batch <= result.kv_batch
    ]
    page.table(("batch", "best fixed length", "dynamic", "gain"), rows, ">>>>")
