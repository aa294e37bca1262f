"""What a plan's reader should know beside its answer: why it does not fit, and what it rests on."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from specplan.core import units
from specplan.core.errors import SpecplanError
from specplan.core.names import Origin
from specplan.core.notes import Notes
from specplan.cost.passes import Part
from specplan.engines.backends import packing_backend
from specplan.engines.build import build
from specplan.engines.table import get_engine
from specplan.models.architecture import Attention
from specplan.planning.ceiling import group_size
from specplan.planning.engine_settings import app_lack
from specplan.planning.recommendation import (
    Candidate,
    Memory,
    Tile,
)
from specplan.setup.resolve import deploy
from specplan.setup.setup import Setup
from specplan.speculation.arrivals import USUAL_HEADROOM
from specplan.speculation.load import COLD_SHARE
from specplan.speculation.prediction import Prediction
from specplan.speculation.round import at


def note_plan(setup: Setup, length: int, notes: Notes) -> None:
    """What every plan whose longest draft is `length` says."""
    _note_backend(setup, length, notes)
    _note_depth(setup, length, notes)
    _note_graphs(setup, length, notes)
    _note_cliffs(setup, length, notes)
    _note_lookup(setup, notes)
    if lack := app_lack(setup, setup.batch):
        title = get_engine(setup.engine).title
        notes.warn("app-lacks", f"{title} cannot be set up for {lack}, so this plan is for llama-server.")
    _note_hits(setup, notes)


def note_unknown_load(setup: Setup, notes: Notes) -> None:
    """A file says how many requests a server lets in, and a request log not how many servers shared them."""
    deployed, inputs, traffic = setup.scenario.deployed, setup.inputs, setup.inputs.traffic
    is_given = "batch" in setup.scenario.model_fields_set or setup.scenario.requests_per_s
    if is_given and deployed and (replicas := deployed.settings.get("replicas")) and replicas.value > 1:
        notes.warn(
            "replicas",
            f"The load is taken as that of one of the {replicas.value} replicas that {replicas.where} "
            f"starts. If it is that of all, divide it by {replicas.value}.",
        )
    seen = (inputs.activity and inputs.activity.running) or (traffic and traffic.concurrency)
    if traffic and traffic.requests_per_s and not (is_given or seen or setup.spec.timed):
        notes.warn(
            "unknown-load",
            f"The traffic's {traffic.requests_per_s:.3g} requests/s may be a whole fleet's, so the plan is "
            "for one request at a time. Give one server's share as --requests-per-s, or use `capacity`.",
        )
        return
    if not (deployed and deployed.start) or deployed.given & {"batch", "requests_per_s"} or setup.spec.timed:
        return
    most = deployed.limits.max_requests
    if not seen and (most > 1 if most else not get_engine(setup.engine).reads_gguf):
        notes.warn(
            "unknown-load",
            "Nothing gives this server's load, so the plan is for one request at a time. Add its log or "
            "address as --deployment, or give --batch.",
        )


def note_arrivals(setup: Setup, prediction: Prediction, length: int, notes: Notes) -> None:
    if prediction.arrivals is None:
        return
    index = prediction.lengths.index(length) if prediction.acceptance else 0
    note_spread(setup, notes)
    note_request_limit(setup, prediction, length, notes)
    planned, plain = (at(prediction.served.utilization, one) for one in (index, 0))
    if planned >= 1:
        notes.warn(
            "overloaded",
            "The queue would grow without end. Lower --requests-per-s or raise --tp, or let `specplan "
            "capacity` count the replicas that this rate needs.",
        )
    elif (fullest := planned if plain >= 1 else max(planned, plain)) > 1 - USUAL_HEADROOM:
        who = "The server" if fullest == planned else "Plain decoding"
        notes.warn(
            "nearly-full",
            f"{who} is at {fullest:.0%} of the rate that it can carry. There a small error in a step's time "
            "changes its latencies several times over.",
        )


def note_request_limit(setup: Setup, prediction: Prediction, length: int, notes: Notes) -> None:
    """A deployment's own limit may be what sets the greatest rate."""
    limit, room = setup.spec.limits.max_requests, at(prediction.room, prediction.lengths.index(length))
    if limit and limit < min(room, _USUAL_REQUESTS) / 2 and not get_engine(setup.engine).reads_gguf:
        notes.warn(
            "request-limit",
            f"Your server runs at most {limit:,} requests at once, and the plan keeps that. Its cache holds "
            f"{room:,.0f}: with a higher limit it carries more.",
        )


def note_spread(setup: Setup, notes: Notes, *, has_goal: bool = False) -> None:
    """Percentiles follow the lengths more than the load."""
    load = setup.load
    if not (load.prompt_spread or (load.prefilled and load.prefilled.variation == 0)):
        (notes.warn if has_goal else notes.assume)(
            "spread",
            "Prompts are taken to be of one length. If yours vary, the p99 to the first token can be three "
            "times as long: give a request log as --traffic.",
        )
    if load.cached_share and not load.prefilled:
        notes.assume(
            "cold-requests",
            f"For percentiles, {COLD_SHARE:.0%} of the tokens that miss the prefix cache are taken to be in "
            "requests that hit nothing.",
        )


def _note_hits(setup: Setup, notes: Notes) -> None:
    requests, lost = setup.load.requests(np.asarray(setup.context, float)), setup.server.lost_hit_tokens
    if requests is None or not setup.drafter or requests.prefix_tokens < 1:
        return
    release = f"{get_engine(setup.engine).title} {setup.scenario.engine_version}"
    if lost == np.inf:
        notes.warn(
            "lost-hits",
            f"In {release}, speculating with this drafter takes a recurrent model's prefix-cache hits to 0, "
            "so the plan prefills every prompt whole. The current release keeps them.",
        )
    elif lost:
        (notes.warn if lost > _WORTH_A_WARNING * requests.prompt_tokens else notes.assume)(
            "lost-hits",
            f"In {release}, speculating computes the last {lost:,.0f} tokens of each prefix-cache hit again, "
            "which the plan counts. The current release does not.",
        )
    if setup.load.cached_share and lost < np.inf:
        notes.assume(
            "hits-stay",
            "The prefix cache is taken to hit as often with speculation. If it only just holds your "
            "conversations, the drafter's memory evicts some: compare the hit rates.",
        )


def note_slower_requests(chosen: Candidate, notes: Notes) -> None:
    if chosen.speedup and chosen.decode_speedup and chosen.speedup < 1 < chosen.decode_speedup:
        notes.warn(
            "slower-requests",
            f"Decoding alone gains {units.times(chosen.decode_speedup)}, but whole requests get slower "
            f"({units.times(chosen.speedup)}): prefill uses the compute that speculation needs, and "
            "the drafter must read each prompt too.",
        )


def _note_cliffs(setup: Setup, length: int, notes: Notes) -> None:
    if setup.drafter and (cliffs := setup.server.cliffs):
        plan = "has such passes" if setup.predict([length]).on_cliff[-1] else "keeps clear of them"
        notes.warn(
            "cliffs",
            f"On some such devices a pass of {cliffs[0]} to {cliffs[-1]} tokens is several times slower, and "
            f"this plan {plan}. llama-bench shows whether yours is one.",
        )


def _note_lookup(setup: Setup, notes: Notes) -> None:
    if not (setup.server.lookup and setup.expectation):
        return
    alone = replace(setup, server=replace(setup.server, lookup=None))
    stacked, own = (float(one.speedup[one.best()]) for one in (setup.search(), alone.search()))
    if own > stacked:
        notes.warn(
            "lookup",
            f"The lookup's long drafts cost more than they give here: the drafter alone gives "
            f"{units.times(own)}. Leave out --lookup-share.",
        )


def _note_graphs(setup: Setup, length: int, notes: Notes) -> None:
    graphs = setup.server.graphs
    if length and graphs.verify is not graphs.plain:
        notes.warn(
            "graph-mode",
            f"In this release, {setup.server.placement.backend} verifies with {graphs.verify} CUDA graphs, "
            "so the host launches every layer and may set the pace. The current release keeps full graphs.",
        )


def leading_first(notes: Notes, influence: Mapping[str, float] | None = None) -> Notes:
    """The same notes, with those of most `influence` in front, and then those that usually matter most."""
    moves, places = influence or {}, {key: place for place, key in enumerate(_LEADING)}
    return Notes(sorted(notes, key=lambda note: (-moves.get(note.key, 0), places.get(note.key, len(places)))))


_LEADING = (
    "gpu",
    "usual-type",
    "traffic",
    "request-rate",
    "method",
    "typical-acceptance",
    "workload",
    "context",
    "tp",
    "engine",
)
_WORTH_A_BACKEND = 1.05
_WORTH_A_WARNING = 0.25
_USUAL_REQUESTS = 256


def note_tile(setup: Setup, tile: Tile, notes: Notes) -> None:
    main, placement = setup.target.main_attention, setup.server.placement
    if main is None:
        return
    if tile.origin is Origin.ASSUMED:
        notes.assume(
            "tile", f"The attention tile is assumed to be {tile.rows} rows (--engine, --tile or profile-gpu)."
        )
    if (on_gpu := group_size(setup)) != main.group_size:
        notes.assume(
            "group-size",
            f"G is {main.group_size} in the model and {on_gpu} on each of the "
            f"{placement.layout.attention_tp} GPUs that share its heads.",
        )
    attention = [block for block in setup.target.blocks if isinstance(block, Attention)]
    if others := sorted({placement.group_size(block) for block in attention} - {on_gpu}):
        notes.assume(
            "group-size",
            f"The tile is shown for the commonest layer. Others have G = {', '.join(map(str, others))}.",
        )


def _note_backend(setup: Setup, length: int, notes: Notes) -> None:
    """Say so when the engine's kernel does not pack a verify step, and another backend would be faster."""
    placement, main = setup.server.placement, setup.target.main_attention
    if placement.kernel.packs or main is None:
        return
    if placement.kernel.last_resort and setup.scenario.attention_backend is None:
        return
    flag = packing_backend(setup.engine, setup.profile.compute_capability, latent=main.value_in_key)
    if flag is None:
        return
    # The whole server is built again: a backend may be refused, or differ by release, or lose CUDA graphs.
    spec = replace(setup.spec, scenario=setup.spec.scenario.model_copy(update={"attention_backend": flag}))
    try:
        packed = build(spec, setup.layout, Notes())
    except SpecplanError:
        return
    lengths = [max(length, 1)]
    now, then = setup.predict(lengths), replace(setup, server=packed).predict(lengths)
    if packed.obstacle or (ratio := now.round_s[1] / then.round_s[1]) <= 1:
        return
    plain_s, verify_s = (at(now.round.verify.part_s(Part.ATTENTION), index) for index in (0, 1))
    text = (
        f"{placement.kernel.name} stops packing a group's heads once a draft is verified, so attention "
        f"takes {verify_s / plain_s:.1f} times as long as in a plain step. --attention-backend {flag} "
        "avoids that"
    )
    if ratio > _WORTH_A_BACKEND:
        notes.warn("attention-backend", f"{text}, and makes a round {units.times(ratio)} as fast.")
    else:
        notes.assume("attention-backend", f"{text}, which matters at longer contexts.")


def note_memory(setup: Setup, memory: Memory, notes: Notes, verified_tokens: int = 1) -> None:
    host = setup.server.host_memory_bytes
    if memory.host_bytes and host is None:
        notes.warn(
            "host-memory",
            f"What is offloaded takes {units.size(memory.host_bytes)} of the host's RAM, and this plan holds "
            "only if that much is free. Give yours as --host-memory-gib.",
        )
    if memory.fits or setup.target.uncounted_key:
        _note_tight(setup, verified_tokens, notes)
        if memory.host_bytes and host:
            needed = units.size(memory.host_bytes)
            notes.assume(
                "host-memory", f"What is offloaded takes {needed} of the host's {units.size(host)} of RAM."
            )
        return
    if host and memory.host_bytes > host and not setup.profile.unified_memory:
        notes.warn(
            "weights-too-large",
            f"What is offloaded takes {units.size(memory.host_bytes)}, and the host has {units.size(host)} "
            "of RAM. No speed holds for this setup. Offload less, or choose a smaller --weight-dtype.",
        )
        return
    where, remedy = f"{setup.layout.gpus} × {setup.profile.name}", _what_would_fit(setup, verified_tokens)
    context = setup.context
    room, plain_room = memory.kv_tokens // context, memory.baseline_kv_tokens // context
    if not memory.kv_tokens:
        weights = memory.weight_bytes + memory.drafter_bytes
        taken = f"{units.size(weights)} of the {units.size(memory.available_bytes)} on each"
        if memory.host_bytes and host and setup.profile.unified_memory:
            whole = units.size(weights + memory.host_bytes)
            taken = f"{whole} of the {units.size(host)} that it shares with the CPU"
        elif memory.host_bytes and host:
            taken += f" and {units.size(memory.host_bytes)} of the host's {units.size(host)}"
        notes.warn(
            "weights-too-large",
            f"The model does not fit on {where}: its "
            f"weights{' and the drafter' if memory.drafter_bytes else ''} "
            f"take {taken}, and the engine needs workspace. No speed holds for this setup. "
            f"{remedy or 'Raise --tp, quantise (--weight-dtype) or choose a larger GPU.'}",
        )
        return
    beside = f" beside the drafter ({plain_room:,} without it)" if room != plain_room else ""
    waits = "No speed holds for this setup"
    if room:
        waits = "The rest queue, and in the JSON a speedup counts the wait"
    notes.warn(
        "cache-full",
        f"The KV cache does not fit on {where}: there is room for {room:,} of {setup.sequences:,} sequences "
        f"of {context:,} tokens{beside}. {waits}. "
        f"{remedy or 'Lower --batch or --context, or try --kv-dtype fp8 or a larger --tp.'}",
    )


def _note_tight(setup: Setup, verified_tokens: int, notes: Notes) -> None:
    budget = setup.server.placement.budget
    if not budget.screen_bytes:
        return
    spare = float(setup.server.memory.spare_bytes(setup.context, verified_tokens - 1, setup.sequences))
    if 0 <= spare < budget.screen_bytes:
        others = "your screen" if budget.projector_bytes else "your screen, or holds a vision projector"
        notes.warn(
            "tight-fit",
            f"It fits with only {units.size(spare)} to spare, and may run out of memory if the card also "
            f"drives {others}. Give the share that is free as --memory-fraction.",
        )


def _what_would_fit(setup: Setup, verified_tokens: int) -> str | None:
    """A sentence of changes, each of which alone makes the batch fit, for an engine that lists them."""
    remedies = get_engine(setup.engine).remedies
    if remedies is None:
        return None
    # A GGUF file is costed by its own tensors, whatever type is asked for.
    inputs = setup.inputs.changed(method=setup.drafter and setup.drafter.method, p_min=0)
    target = setup.inputs.target
    retyped = replace(
        inputs, target=replace(target, precision=replace(target.precision, from_gguf_file=False))
    )

    def fits(setting: str, value: object) -> bool:
        other = deploy((retyped if setting == "weight_dtype" else inputs).changed(**{setting: value}))
        return bool(other.server.memory.sequences(other.context, verified_tokens - 1) >= setup.sequences)

    changes = []
    for setting, values, text in remedies(setup.spec, setup.layout):
        if (index := bisect_left(values, True, key=partial(fits, setting))) < len(values):
            changes.append(text.format(values[index]))
    if not changes:
        return "No one change makes it fit: choose a smaller type and more memory together."
    return f"Any one of these would fit: {'; '.join(changes)}."


def _note_depth(setup: Setup, length: int, notes: Notes) -> None:
    """Say so when acceptance was measured at another depth than the plan's."""
    expectation = setup.expectation
    if expectation is None or expectation.depth is None or not length:
        return
    if length > len(expectation.curve.measured) and length != round(expectation.depth):
        shape = "a constant alpha" if expectation.curve.fade == 1 else "the method's published curve"
        notes.assume(
            "acceptance-depth",
            f"Acceptance was measured at length {expectation.depth:.3g}; other lengths follow {shape}.",
        )
