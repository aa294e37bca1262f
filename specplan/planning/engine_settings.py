"""Gathers from a setup what an engine's settings need, and exports them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf
from pathlib import Path
from typing import Literal

import numpy as np

from specplan.core.dtypes import UNQUANTIZED, Dtype
from specplan.core.errors import SpecplanError
from specplan.core.inline_config import InlineConfig
from specplan.cost.layout import gpu_layers_of
from specplan.engines.backends import backend_for
from specplan.engines.export import export, write_settings
from specplan.engines.plan import TARGET_PLACEHOLDER, DraftRange, EnginePlan, EngineSettings
from specplan.engines.table import get_engine
from specplan.hardware.profile import NODE_GPUS
from specplan.hardware.rates import gpus_in_node
from specplan.models.architecture import Architecture, Installed, Recurrent, Role
from specplan.models.sources import hub_gguf, hub_reference
from specplan.setup.setup import Setup
from specplan.speculation.lengths import verified_tokens
from specplan.speculation.prediction import Prediction

_SURE_ROOM = 1.25  # the engine's workspace is only an estimate, so we ask for this margin
_CACHE_STEP = 256
_SPEECH_TYPES = re.compile("whisper|speech|moonshine|asr")


def settings_at(setup: Setup, prediction: Prediction, length: int) -> EngineSettings | None:
    """For one load. Under arrivals, the command lets in as many requests as the prediction did."""
    index, deployed = prediction.lengths.index(length), setup.scenario.deployed
    now, running = deployed and deployed.speculation, setup.batch
    if prediction.arrivals:
        if not prediction.carried[index if prediction.acceptance else 0]:
            return None
        running = ceil(prediction.served.concurrent[index])
        setup = setup.with_load(batch=int(prediction.arrivals.places[index]))
    keeps = bool(now and now.schedule and length and now.length_at(running) == length)
    ranges = [DraftRange(setup.batch, setup.batch, length)]
    return engine_settings(setup, ranges, is_schedule=False, keeps_schedule=keeps)


def engine_settings(
    setup: Setup, ranges: Sequence[DraftRange], *, is_schedule: bool, keeps_schedule: bool = False
) -> EngineSettings | None:
    """What to paste into the setup's engine, or None where `engine_plan` gives none."""
    if setup.layout.disaggregated and not setup.load.requests_per_s:
        ranges = _decoding_ranges(setup, ranges)
    plan = engine_plan(setup, ranges, is_schedule=is_schedule)
    if not (plan and setup.engine):
        return None
    deployed = setup.scenario.deployed
    now = deployed.speculation if deployed and deployed.keeps_drafter else None
    if now and now.draft and now.method is plan.method:
        plan = replace(plan, drafter=now.draft)  # as the server names it
    plan = replace(plan, keeps_schedule=keeps_schedule)
    settings = export(setup.engine, plan)
    if not (deployed and deployed.start):
        return settings
    from specplan.engines.deployments.patch import with_patch

    return with_patch(settings, plan, write_settings(setup.engine, plan), deployed)


def _decoding_ranges(setup: Setup, ranges: Sequence[DraftRange]) -> list[DraftRange]:
    """The same in the batches of the decoding server, which does not count the requests in prefill."""
    found: list[DraftRange] = []
    for first, last, length in ranges:
        most = ceil(setup.predict([length], last).served.cached[-1])
        least = found[-1].max_batch + 1 if found else most if first == last else 1
        if least <= most:
            found.append(DraftRange(least, most, length))
    return found


def engine_plan(setup: Setup, ranges: Sequence[DraftRange], *, is_schedule: bool) -> EnginePlan | None:
    """None if no engine or drafter is named, if the length is only the tile rule's ceiling, or if the
    server would not start or not hold the batch. A schedule needs room for only one request."""
    scenario, server, placement, drafter = setup.scenario, setup.server, setup.server.placement, setup.drafter
    if server.engine is None or drafter is None or setup.request_refusal:
        return None
    if setup.expectation is None and scenario.draft_length is None:
        return None
    depth = max(one.draft_length for one in ranges)
    if (setup if depth else setup.without_drafter()).obstacle:
        return None
    if depth and drafter.hypothetical and server.target.precision.from_gguf_file:
        return None  # the file that the command would load has no such layers
    verified = verified_tokens(server, depth, setup.expectation)

    def room(context: int) -> float:
        return float((server if depth else server.plain).memory.sequences(context, verified - 1, setup.batch))

    requests = int(room(setup.context))
    if requests < setup.load.streams * (1 if is_schedule else ranges[-1].max_batch):
        return None
    target, target_revision, target_on_hub = _checkpoint(scenario.model, setup.target)
    separate = drafter.method.traits.weights and not (drafter.bundled and scenario.draft is None)
    deployed = scenario.deployed
    draft = setup.inputs.draft if separate else None
    head, head_revision, head_on_hub = _checkpoint(scenario.draft if separate else None, draft)
    lowered = get_engine(server.engine).limits.context_limit(setup.spec) if depth else None
    limit = lowered or setup.target.max_positions
    # A server that runs is known to hold its longest request, unless a drafter takes the room.
    sure_room = _SURE_ROOM if not deployed else 0 if deployed.keeps_drafter or not depth else 1
    return EnginePlan(
        target=target or TARGET_PLACEHOLDER,
        drafter=head,
        target_revision=target_revision,
        drafter_revision=head_revision,
        hub_ids=tuple(name for name, on in ((target, target_on_hub), (head, head_on_hub)) if name and on),
        installed=_as_gguf(setup.target),
        installed_drafter=_as_gguf(draft),
        app_context=_app_context(setup),
        app_lack=app_lack(setup, min(ranges[-1].max_batch, requests)),
        layers=len(setup.target.layers),
        method=drafter.method,
        variant=draft.drafter.variant if draft and draft.drafter else None,
        bundled=drafter.bundled,
        from_gguf_file=server.target.precision.from_gguf_file,
        separate_head=drafter.is_separate_head,
        ranges=tuple(ranges),
        is_schedule=is_schedule,
        p_min=server.p_min,
        stacks_lookup=server.lookup is not None,
        tp=placement.layout.tp,
        node_gpus=min(gpus_in_node(setup.profile), NODE_GPUS),
        ep=placement.layout.ep,
        attention_dp=placement.layout.attention_dp,
        disaggregated=placement.layout.disaggregated,
        layer_split=placement.layout.layer_split,
        gpu_layers=gpu_layers_of(server.target, placement.layout),
        cpu_moe_layers=placement.layout.cpu_moe_layers,
        projector=_projector(setup),
        threads=scenario.threads,
        batch_threads=scenario.batch_threads,
        compute_backend=scenario.backend or setup.profile.timed_backend,
        compute_capability=setup.profile.compute_capability,
        on_cpu=setup.profile.kind == "cpu",
        # A tree that is too shallow to fill is smaller than the setting.
        tree_tokens=server.tree_tokens and (verified if depth else server.tree_tokens),
        exit_layer=drafter.exit_layer,
        draft_experts=drafter.draft_experts,
        mtp_modules=setup.target.mtp_layers,
        depth_limit=drafter.max_draft_length,
        weight_dtype=scenario.weight_dtype,
        checkpoint_differs=_weight_bits(setup.inputs.target) != _weight_bits(server.target),
        checkpoint_quantized=bool(setup.inputs.target.precision.quantized),
        draft_dtype=scenario.draft_dtype,
        kv_dtype=_cache_dtype(setup),
        attention_backend=placement.backend
        if scenario.attention_backend or _replaces_backend(setup)
        else None,
        memory_fraction=scenario.memory_fraction,
        engine_version=scenario.engine_version,
        release=placement.budget.release,
        context=setup.context,
        sequence_tokens=_sequence_tokens(setup, requests / min(ranges[-1].max_batch, requests)),
        longest_request_tokens=_longest_request_tokens(setup, requests),
        target_positions=setup.target.max_positions,
        context_limit=lowered,
        drafter_positions=draft.max_positions if draft else None,
        drafter_scales_rope=bool(draft and draft.rope_type == "yarn"),
        room=requests,
        own_cache_tokens=_own_cache_tokens(setup, depth, ranges[-1].max_batch),
        holds_longest=not limit or room(limit) / placement.layout.attention_dp >= sure_room,
        default_requests=placement.budget.max_requests,
        step_tokens=placement.budget.step_tokens,
        recurrent=any(isinstance(block, Recurrent) for block in setup.target.blocks),
        replays_states=placement.budget.replays_states and depth > 0,
        compressed_attention=setup.target.has_compressed_attention,
        has_own_code=setup.target.has_own_code,
        source=_source(setup.target),
        limits=setup.spec.limits,
    )


def app_lack(setup: Setup, requests: int) -> str | None:
    app = get_engine(setup.engine).app
    return app and app.first_lack(setup.spec, requests)


def _app_context(setup: Setup) -> int | None:
    installed, app = setup.target.installed, get_engine(setup.engine).app
    return (installed and installed.context) or (app and app.usual_context(setup.spec))


def _own_cache_tokens(setup: Setup, depth: int, batch: int) -> int | None:
    """An engine for GGUF files sets aside its whole cache at the start. One that runs is known to fit.

    A cache that must shrink leaves room for the screen, unless plain decoding shows that there is none.
    """
    limits, deployed = setup.spec.limits, setup.scenario.deployed
    each, slots = limits.max_context or _app_context(setup), limits.max_requests or batch
    whole = setup.target.max_positions if limits.shared_context is not None else None
    tokens = each * (1 if limits.shared_context else slots) if each else whole
    if not (tokens and get_engine(setup.engine).reads_gguf):
        return None
    now = (
        deployed.speculation
        if deployed and deployed.keeps_drafter and not deployed.changed - {"gpu"}
        else None
    )
    if deployed and (not depth or (now and depth <= (now.draft_length or 0))):
        return tokens
    server = setup.server
    memory, spare = (server if depth else server.plain).memory, server.placement.budget.screen_bytes
    if deployed and 0 <= server.plain.memory.spare_bytes(tokens / slots, 0, slots) < spare:
        spare = 0
    sizes = np.unique(np.append(np.linspace(1, tokens, 256) // _CACHE_STEP * _CACHE_STEP, tokens))[1:]
    fits = memory.sequences(sizes / slots, depth, slots) >= slots
    return int(
        sizes[fits & (memory.spare_bytes(sizes / slots, depth, slots) >= spare)].max(initial=_CACHE_STEP)
    )


def _replaces_backend(setup: Setup) -> bool:
    placement = setup.server.placement
    return placement.backend != backend_for(setup.spec, setup.layout, placement.kv_dtype)


def _projector(setup: Setup) -> bool | None:
    if setup.server.placement.budget.projector_bytes:
        return True
    return False if setup.target.has_projector and setup.scenario.projector_gib == 0 else None


def _cache_dtype(setup: Setup) -> Dtype | None:
    """The type that the command must name for the engine to have the cache that was costed."""
    dtype, precision = setup.server.placement.kv_dtype, setup.target.precision
    limits = get_engine(setup.engine).limits
    if dtype not in UNQUANTIZED:
        return dtype
    if not (limits.cache_follows_model and setup.scenario.kv_dtype):
        return setup.scenario.kv_dtype
    return precision.dtype if precision.kv_dtype or limits.own_cache(setup.spec) else None


def _as_gguf(model: Architecture | None) -> Installed | None:
    return model.installed if model and model.installed and not model.installed.mlx else None


def _checkpoint(location: str | None, model: Architecture | None) -> tuple[str | None, str | None, bool]:
    """The name that an engine loads, its revision, and whether it is on the hub."""
    if model and model.installed:
        return None if model.installed.mlx else model.installed.path, None, False
    if location is None or isinstance(location, InlineConfig):
        return None, None, False
    if gguf := hub_gguf(location):
        return f"{gguf.repository}:{gguf.tag}", gguf.revision, True
    try:
        reference = hub_reference(location)
    except SpecplanError:  # the caller gave the model itself, and this is only its name
        reference = None
    if reference:
        return *reference, True
    # A quoted ~ would mean nothing to the shell.
    return str(Path(location).expanduser()) if location.startswith("~/") else location, None, False


def _sequence_tokens(setup: Setup, spare: float) -> int:
    """How long a request grows: by half its reply past the mean context, if `spare` times that would fit."""
    longest = setup.context + ceil((setup.load.output_tokens or 0) / 2)
    return min(longest, int(spare * setup.context))


def _longest_request_tokens(setup: Setup, room: int) -> int | None:
    """What the longest requests of real traffic need, as far as the model and the cache allow."""
    traffic = setup.inputs.traffic
    if traffic is None:
        return None
    prompt, output = traffic.prompt_tokens.p99, traffic.output_tokens.p99
    longest = max([ceil(prompt + output), *map(sum, traffic.sample)]) if prompt and output else inf
    return int(min(longest, setup.target.max_positions or inf, room * setup.context))


def _weight_bits(model: Architecture) -> list[tuple[float, str]]:
    """What tells the checkpoints of one model apart. Engines convert freely between the 16-bit types."""
    formats = map(model.precision.format_of, (Role.ATTENTION, Role.MLP, Role.EXPERT))
    return [(weight.bits, weight.name if weight.bits < 16 else "") for weight in formats]


def _source(target: Architecture) -> Literal["text", "speech"] | None:
    if not target.encoder_layers:
        return None
    return "speech" if _SPEECH_TYPES.search(target.model_type or "") else "text"
