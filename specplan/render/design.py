"""An architecture search as a terminal page."""

import shlex
from collections.abc import Callable
from pathlib import Path

from specplan.core import units
from specplan.designs.design import QUALITY
from specplan.designs.experts import CHOICES
from specplan.designs.pareto import net_gain
from specplan.designs.reasons import given_up, moves
from specplan.designs.result import Design, MtpDepth, Score, ServingLoad, Variant, has_gain
from specplan.designs.settings import Axis
from specplan.render.terminal import Page, counted, gpus

LOADS_HEADING = "Under each load: the original's tokens/s per GPU, and the gain of each variant"
_MOST_ROWS = 8
_FIRST_SHOWN = sorted(Axis, key=lambda axis: axis not in CHOICES)  # the experts, if there are any


def print_design(result: Design, show_all: bool = False) -> None:
    page = Page()
    rows = [one for one in result.pareto_set if one.changes] if show_all else highlights(result)
    page.text(headline(result), "bold")
    page.text(subject(result))
    show_advice(page, result)
    show_variants(page, result, rows)
    show_loads(page, result, rows)
    show_reasons(page, rows)
    show_mtp_depths(page, result)
    show_tile_fills(page, result)
    show_files(page, result)
    show_notes(page, result)


def headline(result: Design) -> str:
    scope = "" if result.with_prefill else " for decoding alone"
    if result.advice:
        best = result.advice[0]
        gain = f"{best.gain - 1:+.1%} tokens/s per GPU{scope}"
        if best.gain_range:
            gain += f" (80% range {span(best.gain_range)})"
        if best.chat_gain:
            gain += f", and {best.chat_gain - 1:+z.1%} on the chat workload,"
        return f"{gain} from one change: {best.change}"
    if result.failure:
        return result.failure
    if len(result.variants) == 1:
        return "No variant was found on these axes"
    if not any(map(result.has_gain, result.variants)):
        return "The original has no room for one request, so there is no gain over it. Raise --tp."
    if next(iter(result.pareto_set), result.original).gain <= 1:
        return f"No variant is faster than the original{scope}"
    usual = " to a usual size" if any(one.unusual for one in result.variants) else ""
    return f"No single change{usual} gains as much as 1%{scope}"


def subject(result: Design) -> str:
    first, loads, original = result.loads[0], len(result.loads), result.original
    where = _load(first, _gpus(original)) if loads == 1 else f"{loads} loads"
    how = "as a loaded server" if result.with_prefill else "decoding alone"
    size = f"{result.parameter_tolerance * 100:g}% of {units.count(original.parameters)} parameters"
    if original.shape.experts:
        size += f" and {units.count(original.active_parameters)} active"
    scored = f"Scored {counted(len(result.variants), 'architecture')} within {size}."
    return f"{result.model} with {result.method} on {where}, {how}. {scored}"


def show_advice(page: Page, result: Design) -> None:
    by_name = {one.name: one for one in result.variants}
    listed = [(by_name[one.variant], one.change) for one in result.advice]
    buildable = (one for one in result.pareto_set if result.has_gain(one) and not one.unusual)
    fastest, now = next(buildable, result.original), result.original.shape
    if len(fastest.axes) > 1 and fastest.gain > 1:
        chosen = [Axis(axis) for axis in fastest.axes]
        listed.append((fastest, f"The fastest combination: {moves(now, fastest.shape, chosen)}"))
    items = [
        f"{gain_of(one, result)}{f' ({span(one.gain_range)})' if one.gain_range else ''}  {change}. "
        + _price(one, result)
        for one, change in listed
    ]
    page.bullets("The changes that gain most, in tokens/s per GPU (80% range)", items)
    page.text(QUALITY, prefix="  " if items else "")


def _price(variant: Variant, result: Design) -> str:
    parts = given_up(variant, result.original.shape)
    price = "Its KV cache, depth, attention width and experts are no smaller."
    if parts:
        price = f"It gives up {', '.join(parts[:-1])}{' and ' if parts[:-1] else ''}{parts[-1]}."
    if (count := _gpus(variant)) != _gpus(result.original):
        price += f" It runs on {counted(count, 'GPU')} in place of {_gpus(result.original)}."
    return price


def highlights(result: Design) -> list[Variant]:
    """A few variants that show the range of choices, fastest first.

    They are the advised ones and, of the Pareto set, the fastest, the simplest that fills the tile better,
    the best that gives up nothing, the best single change on each axis, and then the simplest of the rest.
    """
    front = sorted(
        (one for one in result.pareto_set if one.changes), key=lambda one: (bool(one.unusual), -net_gain(one))
    )
    simplest = sorted(front, key=lambda one: len(one.axes))
    intact = [one for one in front if not given_up(one, result.original.shape)]
    advised, now = {one.variant for one in result.advice}, result.original.tile_utilization or 0
    groups = [
        *([one] for one in result.variants if one.name in advised),
        sorted(front, key=lambda one: (bool(one.unusual), -one.gain)),
        sorted((one for one in intact if (one.tile_utilization or 0) > now), key=lambda one: len(one.axes)),
        [one for one in intact if one.gain > 1],
        *([one for one in front if one.axes == [axis] and one.gain > 1] for axis in _FIRST_SHOWN),
        *([one] for one in simplest if one.gain > 1),
        *([one] for one in simplest),
    ]
    chosen = {group[0].name: group[0] for group in groups if group}
    return sorted(list(chosen.values())[:_MOST_ROWS], key=lambda one: -one.gain)


def show_variants(
    page: Page, result: Design, rows: list[Variant], rest: str = "--all lists the Pareto set"
) -> None:
    has_more = any(one.changes and one not in rows for one in result.pareto_set)
    page.heading((f"Trade-offs ({rest})" if has_more else "Trade-offs") if rows else "The original")
    numbered = [("now", result.original), *((str(number), one) for number, one in enumerate(rows, 1))]
    experts = result.original.shape.experts > 0
    columns: dict[str, Callable[[Variant], str]] = {
        "gain": lambda one: gain_of(one, result) if one.changes else "",
        "tok/s/GPU": rate_of,
        "GPUs": lambda one: str(_gpus(one)),
        "G": lambda one: str(one.group_size or "-"),
        "D": lambda one: str(one.draft_length),
        "tile": lambda one: _percent(one.tile_utilization),
        "KV room": lambda one: units.count(one.kv_tokens),
        "params": lambda one: units.count(one.parameters),
        "active": lambda one: units.count(one.active_parameters),
        "cache": lambda one: _percent(one.capacity.cache),
        "depth": lambda one: _percent(one.capacity.depth),
    }
    del columns["depth" if experts else "active"]
    page.table(
        ("", *columns),
        (
            (
                label if one.always_fits else f"{label}*",
                *(cell(one) for cell in columns.values()),
            )
            for label, one in numbered
        ),
    )
    legend = (
        "G is the query heads per KV head, D the draft length, tile the share of the attention tiles that is "
        "filled, KV room the tokens that fit in the KV cache, and cache a layer's KV cache "
        "against the original's."
    )
    if len(result.loads) > 1:
        legend += " The gain is the mean over all loads, and the other columns are for the first load."
    page.text(legend, "dim", prefix="  ")
    if not all(one.always_fits for _, one in numbered):
        queues = not result.original.always_fits and any(map(result.has_gain, rows))
        over = " The gains are over the original with some of its requests queueing." if queues else ""
        page.text(f"* The weights and the batch's KV cache do not fit in memory.{over}", "dim", prefix="  ")


def show_mtp_depths(page: Page, result: Design) -> None:
    now = result.original.shape.mtp_layers
    page.bullets(f"MTP depth (now {counted(now, 'layer')})", [_mtp_depth(one) for one in result.mtp_depths])


def _mtp_depth(one: MtpDepth) -> str:
    text = (
        f"{counted(one.layers, 'layer')}: {units.size(abs(one.added_bytes))} "
        f"{'more' if one.added_bytes > 0 else 'less'} on each GPU, and {one.gain - 1:+z.1%} tokens/s per GPU "
        "at the same acceptance."
    )
    if not one.draft_length:
        return f"{text} Speculation does not pay at this load."
    if one.break_even_accept_length is None:
        return f"{text} No acceptance makes up for that at D = {one.draft_length}."
    text += (
        f" It breaks even at {one.break_even_accept_length:.2f} tokens a round, against "
        f"{one.accept_length:.2f} now at D = {one.draft_length}."
    )
    if one.gain_without_fade and one.gain_without_fade > one.gain + 0.001:
        text += (
            f" If acceptance does not fade over the trained layers, it gives "
            f"{one.gain_without_fade - 1:+z.1%}."
        )
    return text


def show_notes(page: Page, result: Design) -> None:
    by_reason: dict[str, list[str]] = {}
    for axis, reason in result.skipped_axes.items():
        by_reason.setdefault(reason, []).append(axis)
    page.bullets("Axes that do not apply", [f"{', '.join(axes)}: {why}." for why, axes in by_reason.items()])
    page.notes(result.warnings, [text for text in result.assumptions if text != QUALITY])


def show_loads(page: Page, result: Design, rows: list[Variant]) -> None:
    if len(result.loads) == 1:
        return
    page.heading(LOADS_HEADING)
    for index, load in enumerate(result.loads):
        gains = (f"{n}:{gain_under(index, one, result)}" for n, one in enumerate(rows, 1))
        page.text(f"{_load(load, 1)}: {rate_of(result.original.scores[index])}", prefix="  ")
        if rows:
            page.text("  ".join(gains), prefix="    ")


def show_reasons(page: Page, rows: list[Variant]) -> None:
    if rows:
        page.heading("What changes, and why")
    for number, one in enumerate(rows, 1):
        lines = [
            *one.reasons,
            *([f"Unusual in released models: {', '.join(one.unusual)}."] * bool(one.unusual)),
        ]
        lines += [f"80% range of the gain: {span(one.gain_range)}."] if one.gain_range else []
        for place, reason in enumerate(lines):
            page.text(reason, prefix=f"{'' if place else number:>3}  ")


def show_tile_fills(page: Page, result: Design) -> None:
    if (fills := result.tile_fills) is None:
        return
    page.heading(f"The usual group sizes that best fill a tile at D = {fills.draft_length} (--draft-length)")
    if not fills.groups:
        page.text(
            "This engine's kernel gives each query head its own tile, so G makes no difference.", prefix="  "
        )
    for fill in fills.groups:
        page.text(
            f"G = {fill.group_size} fills {fill.rows} of {fill.padded_rows} rows ({fill.utilization:.0%})",
            prefix="  ",
        )


def show_files(page: Page, result: Design) -> None:
    if result.original.config:
        written = sum(1 for one in result.variants if one.config)
        folder = Path(result.original.config).parent.parent
        fastest = [one.config for one in (*result.pareto_set, result.original) if one.config]
        runnable = next((path for path in fastest if path.endswith(".json")), None)
        page.heading(f"Wrote {written} configs under {folder}.{' To time one:' if runnable else ''}")
        if runnable:
            model = shlex.quote(runnable)
            page.verbatim(f"  specplan validate --random-weights --method {result.method} --model {model}")
        if any((one.config or "").endswith(".yaml") for one in result.variants):
            page.text(
                "Those in model.yaml fit no transformers family: they can be planned but not run.",
                prefix="  ",
            )


def _load(load: ServingLoad, count: int) -> str:
    return f"{gpus(count, load.gpu)}, batch {load.batch}, context {load.context:,}"


def _gpus(variant: Variant) -> int:
    return variant.gpus or variant.tp  # a stored result may have only `tp`


def gain_of(variant: Variant, result: Design) -> str:
    return f"{variant.gain - 1:+.1%}" if result.has_gain(variant) else "-"


def gain_under(load: int, variant: Variant, result: Design) -> str:
    score, now = variant.scores[load], result.original.scores[load]
    if not has_gain([score], [now], [result.loads[load]]):
        return "-"
    return f"{score.tokens_per_s_per_gpu / now.tokens_per_s_per_gpu - 1:+z.1%}"


def rate_of(score: Score) -> str:
    return f"{score.tokens_per_s_per_gpu:,.0f}" if score.fits else "-"


def span(gains: tuple[float, float]) -> str:
    return f"{gains[0] - 1:+z.0%} to {gains[1] - 1:+z.0%}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
