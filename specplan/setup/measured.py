"""Correct a plan by the KV capacity and the time per token that the user's server shows.

Both belong to the server as it runs now. What we miss there is carried over to the plan's drafter and length.
docs/dev/cost-model.md has the formulas.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import exp, hypot, inf, log

import numpy as np

from specplan.core import units
from specplan.core.activity import Activity, Timing
from specplan.core.deployment import Speculation
from specplan.core.errors import SpecplanError
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.settings import ACCEPTANCE_KEYS, MAX_BATCH, MAX_DRAFT_LENGTH, Scenario
from specplan.core.traffic import Traffic
from specplan.cost.budget import GIB
from specplan.cost.device import Array
from specplan.cost.layout import Layout
from specplan.engines.build import build
from specplan.engines.layouts import smallest_layout
from specplan.engines.readers.served import held_context, served_traffic
from specplan.engines.spec import ServerSpec, Timed
from specplan.engines.table import get_engine
from specplan.hardware.catalogue import shipped_name
from specplan.models.architecture import Architecture
from specplan.setup.inputs import Inputs
from specplan.setup.observed import caches_every_token, runs_now
from specplan.setup.setup import Setup
from specplan.speculation.load import Load
from specplan.speculation.prediction import Prediction

Deploy = Callable[[Inputs], Setup]

_PLAUSIBLE_CORRECTION = 0.15
"""As a share of the memory. Our estimate is seldom off by more than a third of this."""
_USUAL_GAP = 0.2
"""Assumed: the log ratio by which one server in ten misses its predicted time, speculation aside."""
_FEW_REQUESTS, _QUIET_MOMENT = 4, 2
"""If so few ran as the metrics were read, a mean time this many times ours is that of a busier time."""
_MOST_DOUBT = 0.5
_TP_SIZES = (1, 2, 4, 8)
_NEAR_CAPACITY = log(1.4)
_FITTING_STEPS = 2
_FLAGS = ("tp", "ep", "attention_dp", "kv_dtype", "memory_fraction", "gpu_layers", "cpu_moe_layers")
"""A source that shows all of a server's flags, and none of these, shows that it has their defaults."""
_LOAD = ("context", "prompt_tokens", "output_tokens", "cached_share", "workload")


def as_measured(
    inputs: Inputs, spec: ServerSpec, load: Load, notes: Notes, deploy: Deploy
) -> tuple[ServerSpec, Layout, Load]:
    spec = _with_logged_tp(inputs, spec, notes)
    layout = smallest_layout(spec, int(load.batch) * load.streams, spec.context, notes)
    spec, load = _corrected(inputs, spec, layout, load, notes, deploy)
    return spec, layout, load


def _with_logged_tp(inputs: Inputs, spec: ServerSpec, notes: Notes) -> ServerSpec:
    """Metrics do not say how many GPUs a server has, but few layouts come near its KV capacity."""
    activity = inputs.activity
    if (
        spec.tp
        or not (activity and activity.kv_tokens and caches_every_token(spec.target))
        or _changes(inputs)
    ):
        return spec

    def miss(tp: int) -> float:
        try:
            sized = replace(spec, tp=tp)
            memory = build(sized, smallest_layout(sized, 1, spec.context, Notes()), Notes()).memory
        except SpecplanError:
            return inf
        tokens = spec.context * float(memory.sequences(spec.context)) / memory.placement.layout.attention_dp
        return abs(log(tokens / (activity.kv_tokens or 1))) if tokens else inf

    if miss(tp := min(_TP_SIZES, key=miss)) > _NEAR_CAPACITY:
        return spec
    notes.assume(
        "tp", f"Tensor parallelism: {tp}, which best explains the KV capacity in {activity.source} (--tp)."
    )
    return replace(spec, tp=tp)


def _corrected(
    inputs: Inputs, spec: ServerSpec, layout: Layout, load: Load, notes: Notes, deploy: Deploy
) -> tuple[ServerSpec, Load]:
    """The load changes only where nothing but the time gives it."""
    scenario, activity = inputs.scenario, inputs.activity or Activity(source="")
    timing, changes = _timing(scenario, activity), _changes(inputs)
    if scenario.kv_tokens:
        server = "with this drafter loaded" if spec.drafter and spec.drafter.held else "without a drafter"
        where = f"taken as logged at tp {layout.tp} {server} (--kv-tokens)"
        spec = _with_capacity(spec, layout, int(load.batch), scenario.kv_tokens, where, notes, given=True)
    if not (timing or activity.kv_tokens or activity.running or activity.backend):
        return spec, load
    if changes and (timing or activity.kv_tokens):
        what = (
            "its KV capacity is" if changes.keys().isdisjoint(("gpu", "engine")) else "its measurements are"
        )
        notes.assume(
            "other-capacity", f"The plan changes the server's {' and '.join(changes)}, so {what} not used."
        )
    if "gpu" in changes or "engine" in changes:
        return spec, load
    try:
        now = deploy(_as_it_runs(inputs, layout, changes))
    except SpecplanError as error:
        notes.warn("measured", f"The server's own figures are not used, as it cannot be costed. {error}")
        return spec, load
    if not (scenario.kv_tokens or changes):
        if with_backend := _with_logged_backend(now, activity):
            now = with_backend
            spec = replace(
                spec, scenario=spec.scenario.model_copy(update={"attention_backend": activity.backend})
            )
        now = _with_room(_with_logged_capacity(now, activity, notes), activity, notes)
        spec = replace(spec, cache_correction_bytes=now.spec.cache_correction_bytes)
    if not timing or now.obstacle or (now.drafter and not now.expectation):
        return spec, load
    return _with_time(inputs, spec, now, load, timing, notes)


def _with_time(
    inputs: Inputs, spec: ServerSpec, now: Setup, load: Load, timing: Timing, notes: Notes
) -> tuple[ServerSpec, Load]:
    """`now` is the server as it runs. The time is fitted at the load under which it was measured."""
    scenario, seen = inputs.scenario, inputs.activity and inputs.activity.running
    drafting, gave_load = speculation_now(inputs), False
    if timing.running:
        batch = min(max(round(timing.running * now.layout.attention_dp), 1), MAX_BATCH)
        now, length = now.with_load(batch=batch, requests_per_s=None), running_length(now, drafting)
        is_quiet = timing.is_instant and timing.running <= _FEW_REQUESTS
        if is_quiet and timing.time_s > _QUIET_MOMENT * _predicted_s(now.predict([length]), timing):
            gave_load = load.batch == batch and "batch" not in scenario.model_fields_set
            now = now.with_load(batch=_batch_from_time(now, length, timing, notes if gave_load else Notes()))
            load = replace(load, batch=now.batch) if gave_load else load
    elif not ("batch" in scenario.model_fields_set or scenario.requests_per_s or seen or now.batch > 1):
        now = now.with_load(batch=_batch_from_time(now, running_length(now, drafting), timing, notes))
        load, gave_load = replace(load, batch=now.batch), True
    elif not scenario.measured_time_per_token_ms:
        return spec, load  # the metrics' mean is of an unknown load, which need not be the given one
    timed = _fit_time(now, running_length(now, drafting), timing, notes)
    return replace(spec, timed=timed._replace(gave_load=gave_load)), load


def speculation_now(inputs: Inputs) -> Speculation | None:
    """With no source that tells, a server speculates at the length at which its acceptance was measured."""
    scenario, measured = inputs.scenario, inputs.acceptance
    if scenario.deployed and scenario.deployed.speculation:
        return scenario.deployed.speculation
    length = scenario.accept_length_at or (measured and measured.longest_draft)
    length = length or (scenario.draft_length if scenario.accept_length or scenario.accepted_share else None)
    p_min = (measured and measured.p_min) or scenario.accept_p_min
    p_min = scenario.p_min if p_min is None and not measured else p_min
    return Speculation("the given acceptance", draft_length=length, p_min=p_min) if length else None


def running_length(setup: Setup, now: Speculation | None) -> int:
    """At the setup's batch."""
    if not (now and setup.drafter):
        return 0
    return min(now.length_at(setup.batch) or 0, setup.drafter.max_draft_length or MAX_DRAFT_LENGTH)


def with_running_drafter(inputs: Inputs) -> Inputs:
    """The scenario with the drafter that the server has now, or with none."""
    now = speculation_now(inputs)
    inputs = replace(inputs.changed(p_min=(now and now.p_min) or 0), as_it_runs=True)
    if now and now.method and not now.stacks_lookup:
        inputs = inputs.changed(lookup_share=None)
    if runs_now(inputs, now):
        tree_tokens = now.tree_tokens if now and now.method else inputs.scenario.tree_tokens
        return inputs.changed(draft_length=None, tree_tokens=tree_tokens)
    drafts = bool(now and now.drafts)
    other = inputs.changed(
        **dict.fromkeys((*ACCEPTANCE_KEYS, "accept_length_at", "draft", "draft_dtype", "draft_length")),
        method=now and now.method,
        tree_tokens=now and now.tree_tokens,
    )
    acceptance = inputs.activity.acceptance if drafts and inputs.activity else None
    return replace(other, draft=inputs.running_draft, acceptance=acceptance, published=False)


def _as_it_runs(inputs: Inputs, layout: Layout, changes: dict[str, object]) -> Inputs:
    """With nothing left to correct it by, and under its own load where that is known."""
    settings = {
        "kv_tokens": None,
        "measured_time_per_token_ms": None,
        "tp": layout.tp if layout.layer_split == 1 else None,
    }
    now, activity = with_running_drafter(inputs).changed(**settings | changes), inputs.activity
    if own := activity and _own_traffic(activity, inputs.target):
        now = replace(now.changed(**dict.fromkeys(_LOAD)), traffic=own)
    if activity and activity.running:
        batch = round(activity.running.requests * now.scenario.attention_dp)
        if not (inputs.scenario.measured_time_per_token_ms and "batch" in inputs.scenario.model_fields_set):
            now = now.changed(batch=min(max(batch, 1), MAX_BATCH), requests_per_s=None)
    return replace(now, activity=None, usual_workload=Workload.CHAT)


def _own_traffic(activity: Activity, target: Architecture) -> Traffic | None:
    """None unless the server itself shows how long its requests are."""
    return served_traffic(activity, held_context(activity, tokens_only=caches_every_token(target)))


def _timing(scenario: Scenario, activity: Activity) -> Timing | None:
    if given := scenario.measured_time_per_token_ms:
        return Timing("--measured-time-per-token-ms", given / 1000)
    return activity.timing


def _changes(inputs: Inputs) -> dict[str, object]:
    """The server's own values of the settings that the plan has otherwise."""
    scenario, deployed = inputs.scenario, inputs.scenario.deployed
    if deployed is None:
        return {}
    whole = deployed.start or (inputs.activity and inputs.activity.all_options)
    changes: dict[str, object] = {}
    for key in ("engine", "weight_dtype", *_FLAGS):
        planned, own = getattr(scenario, key), Scenario.model_fields[key].default
        if key in deployed.settings:
            with suppress(SpecplanError):  # then the user's value settles one that we could not take
                own = planned
                own = getattr(Scenario.parse({"model": "-", key: deployed.settings[key].value}), key)
        elif (key in deployed.given and not (whole and key in _FLAGS)) or (key == "tp" and planned == 1):
            continue  # the user says what the sources do not
        if planned != own:
            changes[key] = own
    stated = deployed.settings.get("gpu")
    cards = {shipped_name(str(stated.value)), shipped_name(inputs.profile.name)} if stated else set()
    return changes | ({"gpu": None} if len(cards - {None}) > 1 or deployed.several_gpus else {})


def _rebuilt(setup: Setup, spec: ServerSpec) -> Setup:
    return replace(setup, spec=spec, server=build(spec, setup.layout, Notes()))


def _with_logged_backend(now: Setup, activity: Activity) -> Setup | None:
    """The server with the backend that its engine chose, if we know it and expected another."""
    if not activity.backend or now.scenario.attention_backend:
        return None
    scenario = now.spec.scenario.model_copy(update={"attention_backend": activity.backend})
    try:
        other = _rebuilt(now, replace(now.spec, scenario=scenario))
    except SpecplanError:
        return None
    return None if other.obstacle or other.server.placement.backend == now.server.placement.backend else other


def _with_logged_capacity(now: Setup, activity: Activity, notes: Notes) -> Setup:
    if not (activity.kv_tokens and caches_every_token(now.target)):
        return now
    where = f"at tp {now.layout.tp}, as in {activity.source}"
    return _rebuilt(now, _with_capacity(now.spec, now.layout, now.batch, activity.kv_tokens, where, notes))


def _with_capacity(
    spec: ServerSpec,
    layout: Layout,
    batch: int,
    tokens: int,
    where: str,
    notes: Notes,
    *,
    given: bool = False,
) -> ServerSpec:
    """The difference from our estimate is kept in bytes, so that it holds for other drafters or none."""
    memory = build(spec, layout, Notes()).memory
    correction = memory.bytes_for_tokens(spec.context, tokens) - float(memory.free_bytes(batch))
    notes.assume(
        "kv-tokens" if given else "source-capacity", f"The KV cache holds {tokens:,} tokens, {where}."
    )
    # A user who gives a small figure may have a small memory fraction. A log may be of another server.
    surprise = correction if given else abs(correction)
    if surprise > _PLAUSIBLE_CORRECTION * memory.placement.budget.available_bytes:
        side = "more" if correction > 0 else "less"
        notes.warn(
            "kv-tokens",
            f"{tokens:,} tokens take {abs(correction) / GIB:,.1f} GiB {side} on each GPU than this setup "
            "seems to leave. Check that --gpu, --tp, --weight-dtype and --kv-dtype are those of the logged "
            "server.",
        )
    return replace(spec, cache_correction_bytes=correction)


def _with_room(now: Setup, activity: Activity, notes: Notes) -> Setup:
    """Requests that were seen to run do fit. We count a shared prefix in each, and it is stored once."""
    running, memory = activity.running, now.server.memory
    if not (running and _own_traffic(activity, now.target)):
        return now
    drafted = running_length(now, speculation_now(now.inputs))
    room = float(memory.sequences(now.context, drafted, now.batch))
    if not 0 < room < now.sequences or not (activity.kv_tokens or running.kv_usage):
        return now
    needed = now.sequences / min(running.kv_usage or 1, 1) + 0.5  # the half survives rounding down
    notes.assume(
        "kv-tokens",
        f"The server runs {now.batch:,} requests where we count room for {room:,.0f}, as when they share a "
        f"prefix. The cache is taken to hold {needed:,.0f}.",
    )
    more_bytes = float(memory.free_bytes(now.batch)) * (needed / room - 1)
    return _rebuilt(
        now, replace(now.spec, cache_correction_bytes=now.spec.cache_correction_bytes + more_bytes)
    )


def _predicted_s(prediction: Prediction, timing: Timing) -> Array:
    """At the last length, counted as the source counts it."""
    served = prediction.served
    times_s = {
        "token": served.time_per_token_s,
        "token with prefill": served.running / served.tokens_per_s,
        "round": served.time_per_token_s * prediction.accept_length,
    }
    return np.asarray(times_s[timing.kind][..., -1])


def _batch_from_time(now: Setup, length: int, timing: Timing, notes: Notes) -> int:
    """The time hardly changes over the first few requests, so one is assumed where one could explain it."""
    deployed = now.scenario.deployed
    usual = 1 if get_engine(now.engine).reads_gguf else MAX_BATCH  # such a server has one user, unless told
    most = min((deployed and deployed.limits.max_requests) or usual, now.server.max_batch or MAX_BATCH)
    room = float(now.server.memory.sequences(now.context, length)) // now.load.streams
    batches = np.unique(np.geomspace(1, max(min(most, room), 1), 128).round())
    gaps = np.log(timing.time_s / _predicted_s(now.predict([length], batches), timing))
    likely = batches[abs(gaps) <= _USUAL_GAP]
    batch = 1 if gaps[0] <= _USUAL_GAP else int(batches[abs(gaps).argmin()])
    spread = (
        f" Any from {likely[0]:,.0f} to {likely[-1]:,.0f} is within our error." if len(likely) > 1 else ""
    )
    notes.assume(
        "traffic",
        f"Batch: {batch:,}, the load that best explains {units.seconds(timing.time_s)} a token "
        f"{f'with drafts of {length}' if length else 'without speculation'}.{spread} Give --batch, or the "
        "server's log.",
    )
    return batch


def _fit_time(now: Setup, length: int, timing: Timing, notes: Notes) -> Timed:
    """One time cannot tell slow kernels from a costly round, so they share the gap as their errors do."""
    prediction = now.predict([length])
    predicted_s = float(_predicted_s(prediction, timing))
    gap, doubt = log(timing.time_s / predicted_s), prediction.doubt
    sides = (doubt.slower, doubt.fewer) if gap > 0 else (doubt.faster, doubt.more)
    own_error = hypot(*(float(side[-1]) for side in sides)) if length else 0
    own_gap = float(
        np.clip(gap * own_error**2 / (own_error**2 + _USUAL_GAP**2), -2 * own_error, 2 * own_error)
    )
    unexplained = abs(gap) - _USUAL_GAP
    timed = Timed(
        source=timing.source,
        measured_s=timing.time_s,
        predicted_s=predicted_s,
        predicted_first_token_s=float(prediction.served.time_to_first_token_s[-1]),
        kind=timing.kind,
        batch=now.batch,
        draft_length=length,
        error=min(max(unexplained / 2, 0), _MOST_DOUBT),
    )

    def fitted_s(timed: Timed) -> float:
        return float(_predicted_s(_rebuilt(now, replace(now.spec, timed=timed)).predict([length]), timing))

    if length and (overheads_s := predicted_s - fitted_s(timed._replace(drafting=0))) > 0:
        timed = timed._replace(drafting=max(1 + predicted_s * (exp(own_gap) - 1) / overheads_s, 0))
    for _ in range(_FITTING_STEPS):
        timed = timed._replace(speed=timed.speed * timing.time_s / fitted_s(timed))
    what = f"{units.seconds(timing.time_s)} a {'round' if timing.kind == 'round' else 'token'}"
    state = f"at batch {now.batch:,} {f'with drafts of {length}' if length else 'without speculation'}"
    beside = (
        f"The server takes {what} {state} ({timing.source}), and we predict {units.seconds(predicted_s)}."
    )
    if unexplained > 0:
        known = (
            "--gpu, --weight-dtype and the load" if now.inputs.traffic else "--gpu and the requests' lengths"
        )
        notes.warn(
            "measured",
            f"{beside} We cannot explain that gap: the times follow yours, and the range is wider. "
            f"Check {known}.",
        )
    else:
        notes.assume("measured", f"{beside} The plan's times are corrected to yours.")
    return timed
