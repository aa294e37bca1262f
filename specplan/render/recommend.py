"""A recommendation as a terminal page: the answer, its evidence, and what it rests on."""

from collections.abc import Callable

from specplan.core import units
from specplan.core.names import Workload
from specplan.planning.ceiling import limit_arithmetic
from specplan.planning.explain import SEARCHED_BATCHES
from specplan.planning.recommendation import Candidate, EndToEnd, MethodGain, Recommendation, Tile
from specplan.render.current import lead, show_findings, show_measured
from specplan.render.detail import FULL, Detail, bar, print_page, show_assumptions, show_table, show_warnings
from specplan.render.engine import ADD_ENGINE, show_bench_step, show_engine_settings, show_launch_step
from specplan.render.phrases import (
    MEASURE,
    acceptance_text,
    drafter_name,
    gain_text,
    gated,
    guess_text,
    host_text,
    lead_text,
    load_text,
    marked,
    may_lose,
    prompt_text,
    rate_text,
    scope,
    span,
    traffic_field,
)
from specplan.render.terminal import Page, counted, gpus, rounded
from specplan.render.working import decoding_sum, show_working

_BAR_COLUMNS = 32
_IN_ONE_LINE = 4
_TILE_ORIGINS = {"given": "as given", "assumed": "assumed", "measured": "measured"}


def print_recommendation(result: Recommendation, explain: bool = True) -> None:
    def show(page: Page, detail: Detail) -> None:
        for line in filter(None, (lead(result), headline(result))):
            page.text(line, "bold")
        page.text(subject(result))
        if result.speedup and not result.failure:
            page.text(f"{_meaning(result)} {guess_sentences(result)}".rstrip())
        show_measured(page, result, detail)
        if result.scenario.requests_per_s and not result.failure:
            show_latencies(page, result)
        show_findings(page, result, detail)
        show_warnings(page, result.warnings, detail)
        show_what_to_do(page, result, detail)
        if result.basis == "speedup" and not result.failure and detail.body:
            (_show_chart if result.acceptance else show_break_even)(page, result, detail)
        if detail.full:
            show_reasons(page, result)
        show_assumptions(page, result.assumptions, detail)

    print_page(show, explain=explain, most_rows=7)


def headline(result: Recommendation) -> str:
    length, whole = result.draft_length, result.end_to_end is not None
    alone = "" if whole else f" ({scope(whole)})"
    if result.overloaded and result.memory.fits and not result.obstacle:
        return _overloaded(result)
    if result.basis == "hardware":
        return _ceiling(result) + alone
    if result.obstacle:
        return "This setup cannot work: see the warning below"
    if not result.memory.fits:
        return _does_not_fit(result)
    if result.speedup is None and result.acceptance:
        without = f"plain decoding cannot carry {rate_text(result.scenario.requests_per_s or 0)}"
        return marked(f"Draft {counted(length, 'token')}: {without}", result.hypothetical)
    if result.speedup is None:
        return f"Acceptance is unknown for {result.method}: here is what it needs to break even{alone}"
    if length == 0:
        return f"Do not speculate: draft length 0{alone}"
    what = f"Draft {counted(length, 'token')}"
    if result.p_min:
        what = f"Draft up to {counted(length, 'token')}, p-min {result.p_min:g}"
    if result.scenario.lookup_share and result.method and result.method.traits.weights:
        what += ", after a lookup"
    if result.scenario.tree_tokens:
        what = f"Draft a tree of {result.chosen.verified_tokens} tokens, {length} deep"
    gain = gain_text(result.speedup, result.speedup_range, whole, result.chat_speedup)
    if (accepted := result.acceptance) and not accepted.drafting_share_known:
        gain += f", if {accepted.drafting_share:.0%} of steps have a draft"
    verdict = ". Do not speculate at this length" if result.speedup < 1 else ""
    verdict += may_lose(bool(accepted and accepted.guessed), result.speedup, result.speedup_range)
    return marked(f"{what}: {gain}{verdict}", result.hypothetical)


def _overloaded(result: Recommendation) -> str:
    request, length = result.end_to_end, result.draft_length
    assert request
    text = f"This server cannot carry {rate_text(result.scenario.requests_per_s or 0)}: the most is "
    plain = f"{rate_text(request.baseline_max_requests_per_s or 0)} without speculation"
    if not (length and request.max_requests_per_s):
        return text + plain
    return f"{text}{rate_text(request.max_requests_per_s)} at draft length {length}, and {plain}"


def show_latencies(page: Page, result: Recommendation) -> None:
    """Both servers side by side. One that cannot carry the arrivals has only the most that it can."""
    sides = {f"draft {result.draft_length}": ""} if result.draft_length and result.acceptance else {}
    sides["plain"] = "baseline_"

    def column(key: str, text: Callable[[float], str] = units.seconds) -> list[str]:
        values = (getattr(result.end_to_end, side + key) for side in sides.values())
        return ["" if value is None else text(value) for value in values]

    page.verbatim()
    columns = {
        "server": list(sides),
        "per token": column("time_per_token_s"),
        "p99": column("time_per_token_p99_s"),
        "to first": column("time_to_first_token_s"),
        " p99": column("time_to_first_token_p99_s"),
        "in flight": column("concurrency", rounded),
        "most req/s": column("max_requests_per_s", lambda most: rate_text(most).split()[0]),
    }
    show_table(page, columns)


def _ceiling(result: Recommendation) -> str:
    length, tile = result.draft_length, result.tile
    if result.scenario.draft_length is not None:
        return f"Draft length {length}, as given, on the hardware basis"
    if tile.of == "attention" and tile.packs and tile.group_size == 1 and length == tile.draft_length:
        return f"The attention tile does not limit this model: {tile_arithmetic(tile)}"
    batch = "this load" if result.scenario.requests_per_s else f"batch {result.scenario.batch}"
    ridge = f"the ridge, past which {batch} is compute-bound"
    limit = tile_arithmetic(tile) if length == tile.draft_length else ridge
    return f"Draft at most {counted(length, 'token')}: {limit}"


def _room(result: Recommendation) -> int:
    return result.memory.kv_tokens // (result.scenario.context or 1)


def _does_not_fit(result: Recommendation) -> str:
    if room := _room(result):
        return (
            f"Batch {result.scenario.batch:,} does not fit: the KV cache holds {counted(room, 'sequence')} "
            "of this length"
        )
    what = "one sequence of this length" if result.memory.kv_tokens else "the weights"
    host = " and its host" if result.memory.host_bytes else ""
    return f"Does not fit: there is no room for {what} on {gpus(result.gpus, result.gpu)}{host}"


def subject(result: Recommendation) -> str:
    scenario = result.scenario
    drafter = f" with {result.drafter}" if result.drafter else ""
    engine = f", {scenario.engine}" if scenario.engine else ""
    return (
        f"{result.model}{drafter} on {gpus(result.gpus, result.gpu)}{host_text(result.working)}{engine}, "
        f"{load_text(scenario.batch, scenario.requests_per_s)}, context {scenario.context:,}"
    )


def user_rates(result: Recommendation) -> tuple[float, float] | None:
    """Tokens a second for each user, without speculation and with it. A stored plan may lack them."""
    if (request := result.end_to_end) is None:
        return 1 / result.baseline_step_s, (result.speedup or 1) / result.baseline_step_s
    plain_s = request.baseline_time_per_token_s
    return (1 / plain_s, 1 / (request.time_per_token_s or plain_s)) if plain_s else None


def _meaning(result: Recommendation) -> str:
    """The speedup as a user would feel it, and the reason for a length that is not the chart's peak."""
    request, rates = result.end_to_end, user_rates(result)
    if not result.draft_length:
        return result.reason
    text = ""
    if request and request.request_s and request.baseline_request_s:
        text = (
            f"A request of {prompt_text(request.prompt_tokens, result.scenario.cached_share)} and "
            f"{request.output_tokens:,} out takes "
            f"{units.seconds(request.request_s)}, against {units.seconds(request.baseline_request_s)}."
        )
    elif rates:
        text = f"Each user gets {rounded(rates[1])} tokens/s, against {rounded(rates[0])}."
    if result.break_even_batch and result.break_even_batch <= _room(result):
        text += f" It loses from batch {result.break_even_batch:,}."
    return text if result.scenario.draft_length is None else f"{text} {result.reason}"


def guess_sentences(result: Recommendation) -> str:
    """The break-even of a guessed acceptance, and the next step if its range holds a gain and a loss."""
    drafts = [one for one in result.candidates if one.draft_length and one.speedup_range]
    if not (result.acceptance and result.acceptance.guessed and drafts):
        return ""
    one = result.chosen if result.draft_length else drafts[0]
    low, high = one.speedup_range or (1, 1)
    text = guess_text(one.draft_length, one.accept_length or 1, one.break_even_accept_length)
    return f"{text} {MEASURE}" if low < 1 < high and not _times_next(result) else text


def _times_next(result: Recommendation) -> bool:
    """On a desktop one timed run is cheap, and settles both the acceptance and the rig's own costs."""
    return bool(result.bench_command and not result.measured)


def show_what_to_do(page: Page, result: Recommendation, detail: Detail = FULL) -> None:
    bench, gpu = None if result.failure else result.bench_command, result.scenario.gpu or result.gpu
    bench_first = result.bench_first and detail.body
    if bench and bench_first:
        show_bench_step(page, bench, gpu)
    if result.basis == "hardware":
        _show_methods(page, result, detail)
    elif result.engine_settings and not result.failure:
        show_engine_settings(page, result.engine_settings, detail)
        if detail.full or (detail.next_step and _times_next(result) and not bench_first):
            commands = f"{result.engine_settings.command} {result.engine_settings.text} {bench or ''}"
            show_launch_step(page, result.at_fixed_batch, result.method, commands)
    elif result.acceptance and result.draft_length and not (result.failure or result.scenario.engine):
        page.heading(ADD_ENGINE)
    if bench and detail.full and not bench_first:
        show_bench_step(page, bench, gpu)


def _show_methods(page: Page, result: Recommendation, detail: Detail) -> None:
    if result.overloaded:
        _show_most_carried(page, result)
        return
    # A plan of version 1 has its methods' speedups only for decoding alone.
    whole = result.end_to_end is not None and all(gain.speedup for gain in result.methods)
    gains = [gain.model_copy(update={} if whole else _decoding(gain)) for gain in result.methods]
    if detail.rows:
        page.verbatim()
        ceiling = "That length is a ceiling, not a setting: it ignores how many drafted tokens are accepted."
        at_tile = result.draft_length == result.tile.draft_length
        page.text(f"{_tile_text(result.tile) if at_tile else result.reason} {ceiling}")
    page.heading("What to do")
    page.text(_advice(result, gains, whole), prefix="  ")
    if not (detail.body and any(gain.fits is not False for gain in gains)):
        return
    held = [gain if gain.fits is not False else None for gain in gains]
    on_chat = any(gain.chat_speedup for gain in gains)
    columns = {
        "method": [str(gain.method) for gain in gains],
        "drafter": [drafter_name(gain.draft or "", 17 if on_chat else 26) for gain in gains],
        "GPUs": [str(gain.gpus or gain.tp or result.gpus) for gain in gains],
        "length": [str(gain.draft_length) if gain else "" for gain in held],
        "speedup": [units.times(gain.speedup) if gain and gain.speedup else "" for gain in held],
        "80% range": [
            span(gain.speedup_range) if gain and gain.speedup_range else "does not fit" for gain in held
        ],
        "on chat": [units.times(gain.chat_speedup) if gain and gain.chat_speedup else "" for gain in held],
    }
    page.heading(f"At typical published acceptance, {scope(whole)}")
    show_table(page, columns, [(gain and gain.speedup) or 0 for gain in held])
    if result.scenario.draft_length is None and any(
        gain and gain.draft_length > result.draft_length for gain in held
    ):
        page.text("Tokens past the ceiling cost more, but can still pay if enough are accepted.", prefix="  ")


def _show_most_carried(page: Page, result: Recommendation) -> None:
    rows = [
        (str(gain.method), f"{rate_text(gain.max_requests_per_s)} on {gpus(gain.gpus or 1, result.gpu)}")
        for gain in result.methods
        if gain.fits and gain.draft_length and gain.max_requests_per_s
    ]
    if rows:
        page.heading("With --method, at typical published acceptance, the most is")
        page.fields(rows)


def _decoding(gain: MethodGain) -> dict[str, object]:
    return {"speedup": gain.decode_speedup, "speedup_range": gain.decode_speedup_range}


def _advice(result: Recommendation, gains: list[MethodGain], whole: bool) -> str:
    """The fastest row that most users can get a drafter for, and any row that is faster still."""
    if not gains:
        return "No common method works with these settings. Name one with --method to see why."
    if all(gain.fits is False for gain in gains):
        if result.memory.fits:
            return "The model fits, but not with a drafter: lower --batch or --context, or add memory."
        return "Make the model and its batch fit first: the warning says how."
    gaining = [gain for gain in gains if gain.fits is not False and gain.draft_length]
    gaining.sort(key=lambda gain: -(gain.speedup or 0))
    if not gaining:
        return "At this load, no method that fits is likely to beat plain decoding. Do not speculate."
    # Block drafters are published for few models. A method that may be bundled is listed only if it is.
    easy = [
        gain
        for gain in gaining
        if gain.draft or gain.method.traits.may_be_bundled or not gain.method.traits.block
    ]
    if any(gain.method.traits.weights and not gain.third_party for gain in easy):
        easy = [gain for gain in easy if not gain.third_party]
    gain, fastest = (easy or gaining)[0], gaining[0]
    traits = gain.method.traits
    if gain.draft:
        drafter = gain.draft
    elif traits.may_be_bundled:
        drafter = "the head that is published beside the model" if gain.assumed else "the model's own layers"
    elif traits.weights == "model":
        drafter = "a small model with the same tokenizer"
    else:
        drafter = (
            "a head, if one is published for this model" if traits.weights else "a lookup, with no drafter"
        )
    given = "" if result.scenario.draft_length is None else " in place of --draft-length"
    more = f" on {gpus(gain.gpus, result.gpu)}" if gain.gpus and gain.gpus != result.gpus else ""
    text = (
        f"Add --method {gain.method}{given}: {counted(gain.draft_length, 'token')}{gated(gain.p_min)} from "
        f"{drafter}. It gives about {gain_text(gain.speedup or 1, None, whole, gain.chat_speedup)}{more}."
    )
    if may_lose(True, gain.speedup or 1, gain.speedup_range):
        text += " It may lose, so measure its acceptance first."
    if fastest is not gain:
        why = "its drafter is a third party's" if fastest.draft else "few models have such a drafter"
        text += f" {fastest.method} is faster still, but {why}."
    elif gaining[1:] and not any(one.assumed for one in gains):
        text += lead_text(gain, gaining[1], gaining[1].method)
    return text


def tile_arithmetic(tile: Tile) -> str:
    return limit_arithmetic(tile.rows, tile.group_size or 1)


def kernel_edge_text(tile: Tile) -> str:
    return (
        f"A pass of up to {tile.rows} tokens uses {tile.kernel} and a wider pass another, so the cost can "
        "fall or jump at that edge."
    )


def _tile_text(tile: Tile) -> str:
    if tile.of == "linear layers":
        return kernel_edge_text(tile)
    origin = _TILE_ORIGINS.get(tile.origin, tile.kernel)
    group = "this kernel gives each query head a tile of its own, so each verified token takes one (G = 1)"
    if tile.packs:
        group = f"each verified token takes G = {tile.group_size}: the query heads that share a KV head"
    return f"An attention tile has {tile.rows} rows ({origin}), and {group}."


def show_reasons(page: Page, result: Recommendation) -> None:
    """All that `--explain` adds, but for the assumptions."""
    page.heading("Why")
    tile, fields = result.tile, [("Memory", memory_text(result))]
    if result.failure:
        page.fields(
            [*fields, *(("Source", text) for name, text in result.sources.items() if name == "Memory")]
        )
        return
    fields.append(("Length", result.reason))
    if not result.draft_length and (drafts := [one for one in result.candidates if one.draft_length]):
        sums = decoding_sum(drafts[0], result.baseline_step_s)
        fields.append((f"At {drafts[0].draft_length}", f"For decoding alone, {sums}"))
    if tile.group_size:
        fields.append(("Tile", f"{tile_arithmetic(tile)}. {_tile_text(tile)}"))
    if result.acceptance:
        fields.append(("Acceptance", acceptance_text(result.acceptance)))
    if result.speedup is not None and not result.scenario.requests_per_s:
        fields.append(("Break-even", _break_even_text(result)))
    page.fields([*fields, *_request_fields(result)])
    show_working(page, result.working)


def _break_even_text(result: Recommendation) -> str:
    what = "This length" if result.draft_length else "The shortest draft"
    searched, room = max(SEARCHED_BATCHES, 4 * result.scenario.batch), _room(result)
    if room < (result.break_even_batch or searched):
        return f"{what} is no slower than plain decoding up to batch {room:,}, which fills the KV cache"
    if result.break_even_batch is None:
        return f"{what} is no slower than plain decoding up to batch {searched:,}, the largest tried"
    return f"{what} is slower than plain decoding from batch {result.break_even_batch:,}"


def memory_text(result: Recommendation) -> str:
    memory = result.memory
    start = "Fits" if memory.fits else "Does not fit"
    weights = f"weights {units.size(memory.weight_bytes)}"
    if result.gpus > 1:
        weights += " per GPU"
    if memory.drafter_bytes:
        weights += f", drafter {units.size(memory.drafter_bytes)}"
    lost = 1 - memory.kv_tokens / memory.baseline_kv_tokens if memory.baseline_kv_tokens else 0
    if round(lost, 2) == 0:
        return f"{start}: {weights}, KV cache for {memory.kv_tokens:,} tokens"
    return (
        f"{start}: {weights}. Speculation costs {lost:.0%} of the KV cache: {memory.kv_tokens:,} tokens in "
        f"place of {memory.baseline_kv_tokens:,}, in sequences of this length"
    )


def _request_fields(result: Recommendation) -> list[tuple[str, str]]:
    request = result.end_to_end
    if request is None or request.baseline_request_s is None:
        return traffic_field(result.traffic)
    label = "Per image" if result.scenario.workload is Workload.IMAGE else "End to end"
    fields = [(label, _request_text(request))]
    first_s = request.time_to_first_token_p99_s or request.baseline_time_to_first_token_p99_s
    token_s = request.time_per_token_p99_s or request.baseline_time_per_token_p99_s
    if first_s and token_s and not result.scenario.requests_per_s:
        fields.append(("p99", f"{units.seconds(token_s)} per token, {units.seconds(first_s)} to the first"))
    if (plain := request.baseline_tokens_per_s_per_gpu) and not result.scenario.requests_per_s:
        planned = result.draft_length and request.tokens_per_s_per_gpu
        gain = f", and {rounded(planned)} with it" if planned else ""
        more = (
            f". That counts {request.prefill_gpus:.2g} more GPUs for prefill" if request.prefill_gpus else ""
        )
        fields.append(("Throughput", f"{rounded(plain)} tokens/s per GPU without speculation{gain}{more}"))
    return [*fields, *traffic_field(result.traffic)]


def _request_text(request: EndToEnd) -> str:
    plain = (
        f"{units.seconds(request.baseline_request_s or 0)} without speculation, of which "
        f"{units.seconds(request.prefill_s or 0)} is prefill "
        f"({request.prompt_tokens:,} tokens in, {request.output_tokens:,} out)"
    )
    if request.request_s is None or request.request_s == request.baseline_request_s:
        return plain
    return f"{units.seconds(request.request_s)} against {plain}"


def _charted(result: Recommendation, detail: Detail) -> list[Candidate]:
    """The answer, plain decoding, a long draft and every peak. Then the lengths around the answer."""
    length, edge = result.draft_length, result.tile.draft_length
    known = [one for one in result.candidates if one.speedup]
    speedups = [one.speedup or 0 for one in known]
    peaks = [
        one.draft_length for i, one in enumerate(known) if one.speedup == max(speedups[max(i - 1, 0) : i + 2])
    ]
    wanted = [length, 0, 2 * length + 2, *peaks, length - 1, length + 1, 1]
    wanted += [edge, edge + 1] if edge and detail.full else []
    wanted += sorted((one.draft_length for one in known), key=lambda other: abs(other - length))
    known.sort(key=lambda one: wanted.index(one.draft_length))
    return sorted(
        known[: _IN_ONE_LINE if detail.rows == 1 else detail.rows], key=lambda one: one.draft_length
    )


def _show_chart(page: Page, result: Recommendation, detail: Detail) -> None:
    candidates, tile = _charted(result, detail), result.tile
    if len(candidates) < 2:
        return
    if detail.rows == 1:
        pairs = (f"{units.times(one.speedup or 0)} at {one.draft_length}" for one in candidates)
        page.heading(f"Speedup by draft length: {', '.join(pairs)}")
        return
    page.heading("Speedup by draft length")
    fastest = max(one.speedup or 0 for one in candidates)
    # A tree fills the tile with its nodes, whatever its depth, so no draft length marks the edge.
    edge = tile.draft_length if detail.full and not result.scenario.tree_tokens else None
    inside = [one for one in candidates if edge and one.verified_tokens <= edge + 1]
    for one in candidates:
        speedup, mark = one.speedup or 0, ""
        if one.draft_length == result.draft_length:
            mark = "  ← best" if speedup == fastest else "  ← chosen"
        page.verbatim(
            f"  {one.draft_length:>3}  {bar(speedup, fastest, _BAR_COLUMNS)}  {units.times(speedup)}{mark}"
        )
        if inside and one is inside[-1]:
            page.verbatim(f"       {f' tile edge: {tile_arithmetic(tile)} ':─^{_BAR_COLUMNS}}", "dim")
    if detail.full and result.scenario.tree_tokens and tile.utilization:
        page.text(f"The tree's nodes fill {tile.utilization:.0%} of their attention tiles.", prefix="  ")


def show_break_even(page: Page, result: Recommendation, detail: Detail = FULL) -> None:
    page.heading("Accept length needed to break even")
    rows = []
    for one in [one for one in result.candidates if one.draft_length][: max(detail.rows, 3)]:
        needed = one.break_even_accept_length
        note = "out of reach" if needed >= one.draft_length + 1 else ""
        rows.append((str(one.draft_length), units.seconds(one.round_s), f"{needed:.2f}", note))
    page.table(("draft length", "round time", "accept length needed", ""), rows, ">>><")
    page.text("Measure yours with `specplan acceptance`, then pass --acceptance-from.", prefix="  ")
