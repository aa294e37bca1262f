"""A recommendation as a terminal page: the answer, its evidence, and what it rests on."""

from specplan.core import units
from specplan.core.names import Workload
from specplan.core.traffic import Lengths, Traffic
from specplan.planning.ceiling import limit_arithmetic
from specplan.planning.explain import SEARCHED_BATCHES
from specplan.planning.recommendation import Acceptance, Candidate, EndToEnd, Recommendation, Tile
from specplan.render.engine import show_engine_settings, show_launch_step
from specplan.render.terminal import Page, counted, gpus, rounded

_BAR_COLUMNS = 32
_CHART_ROWS = 12
_TILE_ORIGINS = {"given": "as given", "assumed": "assumed", "measured": "measured"}


def print_recommendation(result: Recommendation) -> None:
    page = Page()
    page.text(headline(result), "bold")
    page.text(subject(result))
    page.verbatim()
    if result.basis == "hardware":
        show_ceiling(page, result)
    elif not can_run(result):
        page.fields([("Memory", memory_text(result))])
    else:
        show_speedup(page, result)
        if result.speedup is not None and len(result.candidates) > 1:
            _show_chart(page, result)
        show_breakdown(page, result)
    page.notes(result.warnings, result.assumptions)
    if result.engine_settings:
        show_engine_settings(page, result.engine_settings)
        show_launch_step(page, result.scenario, result.method)
    if result.bench_command and can_run(result):
        from specplan.render.bench import show_bench_step

        show_bench_step(page, result.bench_command, result.scenario.gpu or result.gpu)


def can_run(result: Recommendation) -> bool:
    """Whether at least one sequence runs, so that the plan's speeds mean something."""
    return result.obstacle is None and result.memory.kv_tokens >= (result.scenario.context or 1)


def marked(headline: str, hypothetical: bool) -> str:
    return f"Hypothetical: {headline[0].lower()}{headline[1:]}" if hypothetical else headline


def headline(result: Recommendation) -> str:
    length, tile = result.draft_length, result.tile
    if result.basis == "hardware":
        if result.scenario.draft_length is not None:
            return f"Draft length {length}, as given (hardware basis)"
        if tile.of == "attention" and tile.packs and tile.group_size == 1 and length == tile.draft_length:
            return f"The attention tile does not limit this model: {tile_arithmetic(tile)}"
        sums = (
            tile_arithmetic(tile)
            if length == tile.draft_length
            else f"the ridge, past which batch {result.scenario.batch} is compute-bound"
        )
        return f"Draft at most {counted(length, 'token')}: {sums}"
    if result.obstacle:
        return "This setup cannot work: see the warning below"
    if not result.memory.fits:
        return does_not_fit(result)
    if result.speedup is None or result.speedup_range is None:
        return f"Acceptance is unknown for {result.method}: here is what it needs to break even"
    if length == 0:
        return "Do not speculate: draft length 0"
    what = f"Draft {counted(length, 'token')}"
    if result.scenario.tree_tokens:
        what = f"Draft a tree of {result.chosen.verified_tokens} tokens, {length} deep"
    gain, interval, scope = result.speedup, result.speedup_range, ""
    if (request := result.end_to_end) and request.speedup and request.speedup_range:
        gain, interval, scope = request.speedup, request.speedup_range, " for whole requests"
    if (accepted := result.acceptance) and not accepted.drafting_share_known:
        scope += f" if {accepted.drafting_share:.0%} of steps have a draft"
    verdict = ". Do not speculate at this length" if gain < 1 else ""
    return marked(
        f"{what}: {units.times(gain)}{scope} (80% range {span(interval)}){verdict}", result.hypothetical
    )


def does_not_fit(result: Recommendation) -> str:
    room = result.memory.kv_tokens // (result.scenario.context or 1)
    if room:
        return (
            f"Batch {result.scenario.batch:,} does not fit: the KV cache holds {counted(room, 'sequence')} "
            "of this length"
        )
    what = "one sequence of this length" if result.memory.kv_tokens else "the weights"
    return f"Does not fit: there is no room for {what} on {_cards(result)}"


def _cards(result: Recommendation) -> str:
    return gpus(result.gpus, result.gpu)


def subject(result: Recommendation) -> str:
    scenario = result.scenario
    drafter = f" with {result.drafter}" if result.drafter else ""
    engine = f", {scenario.engine}" if scenario.engine else ""
    return (
        f"{result.model}{drafter} on {_cards(result)}{engine}, batch {scenario.batch}, context "
        f"{scenario.context:,}"
    )


def span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}"


def tile_arithmetic(tile: Tile) -> str:
    return limit_arithmetic(tile.rows, tile.group_size or 1)


def kernel_edge_text(tile: Tile) -> str:
    return (
        f"llama.cpp multiplies a pass of up to {tile.rows} tokens with one kernel and a wider pass with "
        "another, so the cost can fall or jump at that edge."
    )


def _tile_field(tile: Tile) -> list[tuple[str, str]]:
    if tile.group_size is None:
        return []
    if tile.of == "linear layers":
        return [("Tile", f"{tile_arithmetic(tile)}. {kernel_edge_text(tile)}")]
    origin = _TILE_ORIGINS.get(tile.origin, tile.kernel)
    group = (
        f"each verified token takes G = {tile.group_size} of them: G is the number of query heads that "
        "share a KV head"
        if tile.packs
        else "this kernel gives each query head a tile of its own, so each verified token takes one "
        "row (G = 1)"
    )
    return [
        ("Tile", f"{tile_arithmetic(tile)}. An attention tile has {tile.rows} rows ({origin}), and {group}.")
    ]


def show_ceiling(page: Page, result: Recommendation) -> None:
    chosen = result.chosen
    page.fields(
        [
            *_tile_field(result.tile),
            (
                "Ceiling",
                "This is a ceiling, not a setting: it ignores how many drafted tokens are accepted. "
                f"{result.reason}",
            ),
        ]
    )
    page.heading("What to do")
    page.text(next_step(result), prefix="  ")
    page.verbatim()
    rows = [
        (
            gain.method,
            str(gain.draft_length),
            *(
                (units.times(gain.speedup), span(gain.speedup_range))
                if gain.fits and gain.speedup and gain.speedup_range
                else ("", "does not fit")
            ),
            str(gain.tp),
        )
        for gain in result.methods
    ]
    page.table(("method", "length", "speedup", "80% range", "GPUs"), rows)
    page.text(
        "Each is at its typical published acceptance, against plain decoding on the same GPUs.",
        "dim",
        prefix="  ",
    )
    page.heading("The model alone")
    verify = (
        f"{units.seconds(chosen.round_s)} for {counted(chosen.verified_tokens, 'token')}, "
        f"{units.times(chosen.break_even_accept_length)} a plain step "
        f"({units.seconds(result.baseline_step_s)})"
    )
    page.fields([("Verify", verify), ("Memory", memory_text(result)), *_request_fields(result)])


def next_step(result: Recommendation) -> str:
    """The likely best length, with the first drafter in the table that most users can get."""
    fitting = [gain for gain in result.methods if gain.fits]
    if not result.methods:
        return "No common method works with these settings. Name one with --method to see why."
    if not fitting:
        return "Make the model and its batch fit first: the warning below says how."
    # Block drafters are published for few models, so they are not the first advice.
    gaining = [
        gain
        for gain in fitting
        if gain.draft_length and (gain.method.traits.may_be_bundled or not gain.method.traits.block)
    ]
    if not gaining:
        return "At this load, no easily found drafter is likely to beat plain decoding. Do not speculate."
    gain = gaining[0]
    traits = gain.method.traits
    if traits.may_be_bundled:  # such a method is listed only for a model that has it
        drafter = f"the model's own {gain.method} layers"
    elif traits.weights == "head":
        drafter = f"an {gain.method} head, if one is published for this model"
    else:
        drafter = (
            "a small model with the same tokenizer" if traits.weights else "a lookup, which needs no drafter"
        )
    engine = "" if result.scenario.engine else " and your --engine"
    more = f" on {gpus(gain.tp, result.gpu)}" if gain.tp and gain.tp != result.tp else ""
    return (
        f"Start with {counted(gain.draft_length, 'token')} from {drafter}: likely about "
        f"{gain.speedup:.1f}×{more}. "
        f"For a plan and the engine's settings, add --method {gain.method}{engine}."
    )


def show_speedup(page: Page, result: Recommendation) -> None:
    fields = [("Basis", f"Predicted speedup. {result.reason}"), *_tile_field(result.tile)]
    if result.acceptance:
        fields.append(("Acceptance", acceptance_text(result.acceptance)))
    if result.speedup is not None:
        plain = 1 / result.baseline_step_s
        rate = (
            f"{plain * (result.decode_speedup or 1):,.1f} tokens/s for each user, against {plain:,.1f} "
            f"without speculation. A round yields {result.chosen.accept_length:.2f} tokens"
        )
        label = "Decoding" if result.end_to_end else "Speed"
        if result.end_to_end:
            rate = f"{units.times(result.decode_speedup or 1)} with no prefill: {rate}"
        fields += [(label, rate if result.draft_length else f"{plain:,.1f} tokens/s for each user")]
        fields += [("Break-even", break_even_text(result))]
    page.fields([*fields, ("Memory", memory_text(result)), *_request_fields(result)])

    if result.speedup is None:
        _show_break_even(page, result)


def acceptance_text(acceptance: Acceptance) -> str:
    positions = " ".join(f"{share:.2f}" for share in acceptance.per_position[:16])
    if len(acceptance.per_position) > 16:
        positions += " ..."
    if acceptance.drafting_share < 1:
        positions += f". These are of the {acceptance.drafting_share:.0%} of steps that have a draft"
    return (
        f"{acceptance.source}. At draft length {acceptance.draft_length}: accept length "
        f"{acceptance.accept_length:.2f}, "
        f"alpha {acceptance.alpha:.2f}, accepted/drafted {acceptance.accepted_per_drafted:.0%}, "
        f"per position {positions}"
    )


def break_even_text(result: Recommendation) -> str:
    what = "This length" if result.draft_length else "The shortest draft"
    if result.break_even_batch is None:
        searched = max(SEARCHED_BATCHES, 4 * result.scenario.batch)
        room = result.memory.kv_tokens // (result.scenario.context or 1)
        if room < searched:
            return f"{what} is no slower than plain decoding up to batch {room:,}, which fills the KV cache"
        return f"{what} is no slower than plain decoding up to batch {searched:,}, the largest tried"
    return f"{what} is slower than plain decoding from batch {result.break_even_batch:,}"


def memory_text(result: Recommendation) -> str:
    memory = result.memory
    start = "Fits" if memory.fits else "Does not fit"
    weights = f"weights {units.size(memory.weight_bytes)}"
    if result.tp > 1:
        weights += " per GPU"
    if memory.drafter_bytes:
        weights += f", drafter {units.size(memory.drafter_bytes)}"
    lost = 1 - memory.kv_tokens / memory.baseline_kv_tokens if memory.baseline_kv_tokens else 0
    if round(lost, 2) == 0:
        return f"{start}: {weights}, KV cache for {memory.kv_tokens:,} tokens"
    return (
        f"{start}: {weights}. Speculation costs {lost:.0%} of the KV cache: {memory.kv_tokens:,} tokens in "
        f"place of {memory.baseline_kv_tokens:,}"
    )


def _request_fields(result: Recommendation) -> list[tuple[str, str]]:
    request = result.end_to_end
    if request is None:
        return []
    label = "Per image" if result.scenario.workload is Workload.IMAGE else "End to end"
    fields = [(label, request_text(request))]
    plain = _served_text(
        request.baseline_time_per_token_s,
        request.baseline_time_to_first_token_s,
        request.baseline_tokens_per_s_per_gpu,
    )
    planned = _served_text(
        request.time_per_token_s, request.time_to_first_token_s, request.tokens_per_s_per_gpu
    )
    if plain:
        fields.append(
            (
                "Under load",
                f"{planned}. Without speculation: {plain}" if planned and result.draft_length else plain,
            )
        )
    if request.prefill_gpus:
        fields.append(
            ("Prefill", f"Takes {request.prefill_gpus:.2g} more GPUs, which tokens/s per GPU counts")
        )
    return [*fields, *traffic_field(result.traffic)]


def _served_text(token_s: float | None, first_token_s: float | None, per_gpu: float | None) -> str | None:
    if token_s is None or first_token_s is None or per_gpu is None:
        return None
    return (
        f"{units.seconds(token_s)} per token, {units.seconds(first_token_s)} to the first, "
        f"{rounded(per_gpu)} tokens/s per GPU"
    )


def request_text(request: EndToEnd) -> str:
    plain = (
        f"{units.seconds(request.baseline_request_s)} without speculation, of which "
        f"{units.seconds(request.prefill_s)} is prefill "
        f"({request.prompt_tokens:,} tokens in, {request.output_tokens:,} out)"
    )
    if request.request_s is None or request.request_s == request.baseline_request_s:
        return plain
    return f"{units.seconds(request.request_s)} against {plain}"


def traffic_field(traffic: Traffic | None) -> list[tuple[str, str]]:
    """What was read from `--traffic`, so that the user can check it."""
    if traffic is None:
        return []

    def lengths(name: str, one: Lengths) -> str:
        spread = f" (median {one.p50:,.0f}, 99th percentile {one.p99:,.0f})" if one.p50 and one.p99 else ""
        return f"mean {name} {one.mean:,.0f} tokens{spread}"

    parts = [counted(traffic.requests, "request")] if traffic.requests else []
    parts += [lengths("prompt", traffic.prompt_tokens), lengths("reply", traffic.output_tokens)]
    if traffic.requests_per_s:
        peak = f", peaking at {rounded(traffic.peak_requests_per_s)}" if traffic.peak_requests_per_s else ""
        parts.append(f"{rounded(traffic.requests_per_s)} requests/s{peak}")
    if traffic.concurrency:
        parts.append(f"{rounded(traffic.concurrency)} at once")
    return [("Traffic", f"From {traffic.source}: {'; '.join(parts)}")]


def _charted(result: Recommendation) -> list[Candidate]:
    """The lengths to chart: those around the answer and the tile's edge, filled up with the shortest."""
    edge = result.tile.draft_length
    wanted = {0, *range(result.draft_length - 2, result.draft_length + 3)}
    wanted |= set() if edge is None else {edge, edge + 1}
    chosen = sorted(result.candidates, key=lambda one: (one.draft_length not in wanted, one.draft_length))
    return sorted(chosen[:_CHART_ROWS], key=lambda one: one.draft_length)


def _show_chart(page: Page, result: Recommendation) -> None:
    page.heading("Speedup by draft length")
    candidates, tile = _charted(result), result.tile
    fastest = max(one.speedup or 0 for one in candidates)
    # A tree fills the tile with its nodes, whatever its depth, so no draft length marks the edge.
    edge = None if result.scenario.tree_tokens else tile.draft_length or None
    inside = [one for one in candidates if edge is not None and one.verified_tokens <= edge + 1]
    for one in candidates:
        speedup = one.speedup or 0
        bar = "█" * max(round(_BAR_COLUMNS * speedup / fastest), 1)
        mark = ""
        if one.draft_length == result.draft_length:
            mark = "  ← best" if speedup == fastest else "  ← chosen"
        page.verbatim(f"  {one.draft_length:>3}  {bar:<{_BAR_COLUMNS}}  {units.times(speedup)}{mark}")
        if inside and one is inside[-1]:
            page.verbatim(f"       {f' tile edge: {tile_arithmetic(tile)} ':─^{_BAR_COLUMNS}}", "dim")
    if result.scenario.tree_tokens and tile.utilization:
        page.text(f"The tree's nodes fill {tile.utilization:.0%} of their attention tiles.", prefix="  ")


def _show_break_even(page: Page, result: Recommendation) -> None:
    page.heading("Accept length needed to break even")
    rows = []
    for one in [one for one in result.candidates if one.draft_length][:8]:
        needed = one.break_even_accept_length
        note = "out of reach" if needed >= one.draft_length + 1 else ""
        rows.append((str(one.draft_length), units.seconds(one.round_s), f"{needed:.2f}", note))
    page.table(("draft length", "round time", "accept length needed", ""), rows, ">>><")
    page.text("Measure yours with `specplan acceptance`, then pass --acceptance-from.", prefix="  ")


def show_breakdown(page: Page, result: Recommendation) -> None:
    total_s = sum(share.time_s for share in result.breakdown)
    step = units.seconds(result.baseline_step_s)
    drafts = result.draft_length > 0
    page.heading(
        f"A round takes {units.seconds(total_s)}, a plain step {step}"
        if drafts
        else f"A plain step takes {step}"
    )
    rows = [
        (
            f"verify: {share.part}" if share.bound and drafts else share.part,
            units.seconds(share.time_s),
            f"{share.time_s / total_s:.0%}",
            share.bound or "",
        )
        for share in result.breakdown
    ]
    page.table(("part", "time", "share", "bound by"), rows, "<>><")
