"""A schedule as a terminal page."""

from specplan.core import units
from specplan.planning.schedule import LatencyGoal, Range, Schedule
from specplan.render.engine import show_engine_settings
from specplan.render.recommend import acceptance_text, gpus
from specplan.render.terminal import Page

_MAP_COLUMNS = 7


def print_schedule(result: Schedule) -> None:
    page = Page()
    page.text("Draft length by batch size", "bold")
    page.text(subject(result))
    page.verbatim()
    show_ranges(page, result)
    show_rates(page, result)
    _show_map(page, result)
    show_dynamic(page, result)
    page.notes(result.warnings, result.assumptions)
    if result.engine_settings:
        show_engine_settings(page, result.engine_settings)


def subject(result: Schedule) -> str:
    engine = f", {result.scenario.engine}" if result.scenario.engine else ""
    return (
        f"{result.model} with {result.drafter} on {gpus(result.tp, result.gpu)}{engine}, context "
        f"{result.context:,}"
    )


def batches(one: Range) -> str:
    return str(one.min_batch) if one.min_batch == one.max_batch else f"{one.min_batch}-{one.max_batch}"


def goal_text(goal: LatencyGoal, result: Schedule) -> str:
    def reach(batch: int, room: int) -> str:
        if not batch:
            return "at no batch size"
        limit = (
            " (the KV cache's limit)"
            if batch == room
            else " (as far as planned)" * (batch == result.scenario.max_batch)
        )
        return f"up to batch {batch}{limit}"

    return (
        f"{units.seconds(goal.max_time_per_token_s)} a token is met {reach(goal.max_batch, result.kv_batch)} "
        f"with speculation, and {reach(goal.baseline_max_batch, result.baseline_kv_batch)} without"
    )


def show_ranges(page: Page, result: Schedule) -> None:
    rows = [(batches(one), str(one.draft_length or "0 (off)")) for one in result.ranges]
    page.table(("batch", "draft length"), rows, "<<")
    page.verbatim()
    room = f"Room for batch {result.kv_batch:,} beside the drafter, {result.baseline_kv_batch:,} without it"
    goal = [("Latency", goal_text(result.latency_goal, result))] if result.latency_goal else []
    page.fields([*goal, ("KV cache", room), ("Acceptance", acceptance_text(result.acceptance))])


def show_rates(page: Page, result: Schedule) -> None:
    page.heading("Tokens/s, with speculation and plain")
    rows = [
        (
            str(one.batch),
            str(one.draft_length),
            units.times(one.speedup),
            f"{one.tokens_per_s_per_user:,.1f}",
            f"{one.baseline_tokens_per_s_per_user:,.1f}",
            f"{one.tokens_per_s:,.0f}",
            f"{one.baseline_tokens_per_s:,.0f}",
            "" if one.fits else "KV cache full",
        )
        for one in result.points
    ]
    page.table(("batch", "length", "speedup", "per user", "plain", "total", "plain", ""), rows, ">>>>>>><")


def _show_map(page: Page, result: Schedule) -> None:
    page.heading("Length and speedup by context and batch")
    count = len(result.points)
    columns = sorted({round(i * (count - 1) / (_MAP_COLUMNS - 1)) for i in range(_MAP_COLUMNS)})
    rows = []
    for plan in result.contexts:
        points = [plan.points[column] for column in columns]
        cells = [f"{one.draft_length} {one.speedup:.1f}×" if one.draft_length else "off" for one in points]
        marked = [cell + (" " if one.fits else "*") for cell, one in zip(cells, points, strict=True)]
        rows.append((f"{plan.context // 1024}k" if plan.context % 1024 == 0 else str(plan.context), *marked))
    page.table(
        ("context", *(f"{result.points[column].batch} " for column in columns)),
        rows,
        ">" * (len(columns) + 1),
    )
    if any("*" in cell for row in rows for cell in row):
        page.text("* The KV cache does not hold this many.", prefix="  ")


def show_dynamic(page: Page, result: Schedule) -> None:
    if not result.dynamic:
        return
    first = result.dynamic[0]
    page.heading(
        f"Dynamic depth, simulated on easy and hard prompts (alpha {first.easy_alpha:.2f}, "
        f"{first.hard_alpha:.2f})"
    )
    rows = [
        (
            str(one.batch),
            f"{units.times(one.fixed_speedup)} at {one.fixed_draft_length}",
            units.times(one.dynamic_speedup),
            f"{one.dynamic_speedup / one.fixed_speedup - 1:+.1%}",
        )
        for one in result.dynamic
    ]
    page.table(("batch", "best fixed length", "dynamic", "gain"), rows, ">>>>")
