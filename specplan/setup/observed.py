"""What the user's running server gives a plan: its settings, its acceptance and its traffic."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.activity import Activity, merged
from specplan.core.deployment import Reading, Speculation
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Note, Notes, Severity
from specplan.core.setting_types import ReadLocation, as_list
from specplan.core.settings import Scenario
from specplan.core.traffic import Traffic
from specplan.engines.deployments.doing import as_reading
from specplan.engines.readers.served import held_context, served_traffic
from specplan.hardware.catalogue import shipped_name
from specplan.models.architecture import Architecture, Attention, Recurrent
from specplan.models.reader import read_model
from specplan.setup.inputs import Inputs

_USUAL_CONTEXT = 2048


def read_named(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[Reading]]:
    """Read `acceptance_from` and `traffic`. A server's own log or metrics there stands for a deployment."""
    keys = ("acceptance_from", "traffic", "traffic_model", "accept_length_at", "draft_length", "engine")
    named = Scenario.parse({"model": "-"} | {key: settings.get(key) for key in keys})
    read: dict[str, ReadLocation] = {}
    if named.acceptance_from:
        from specplan.engines.readers.acceptance import read_acceptance

        read["acceptance_from"] = location = ReadLocation(named.acceptance_from)
        location.content = read_acceptance(
            named.acceptance_from, named.accept_length_at or named.draft_length
        )
    if named.traffic:
        from specplan.engines.readers.traffic import read_traffic

        planned = str(model) if isinstance(model := settings.get("model"), str | PurePath) else ""
        read["traffic"] = location = ReadLocation(named.traffic)
        location.content = read_traffic(named.traffic, named.traffic_model, planned)
    shown = [one.content.activity for one in read.values()]
    servers = [one for one in shown if one and (one.options or one.running or one.kv_tokens)]
    if as_list(settings.get("deployment")) or not servers:
        return {**settings, **read}, []
    # Traffic that drafts otherwise is another server's.
    lengths = [one.acceptance and one.acceptance.longest_draft for one in servers]
    same = [one for one, length in zip(servers, lengths, strict=True) if length == lengths[0]]
    return {**settings, **read}, [_lenient(as_reading(one), named.engine) for one in same]


def _lenient(reading: Reading, engine: EngineName | None) -> Reading:
    """Such a source was named for one figure, so what we cannot take from it stops nothing."""
    settings = {key: one for key, one in reading.settings.items() if key != "attention_backend"}
    if "gpu" in settings and not shipped_name(settings["gpu"].value):
        del settings["gpu"]
    if engine and "engine" in settings and engine != settings["engine"].value:
        return replace(reading, settings={"engine": settings["engine"]}, unsettled=(), notes=())
    left = [Note("unmodelled", Severity.WARNING, one.warning or one.text) for one in reading.unsettled]
    return replace(reading, settings=settings, unsettled=(), notes=[*reading.notes, *left])


def by_trust(reading: Reading) -> tuple[bool, bool]:
    """What starts a server, then a log, then metrics, which name the model only as it is served."""
    return reading.start is None, bool(reading.observed and reading.observed.has_metrics)


def activity_of(readings: Sequence[Reading]) -> Activity | None:
    """A log gives the load over time, and metrics count the lengths and the hits exactly."""
    shown = [one.observed for one in readings if one.observed]
    if not shown:
        return None
    logged, counted = merged(shown), merged(sorted(shown, key=lambda one: not one.has_metrics))
    fell = logged.hits and logged.hits.earlier
    return replace(
        logged, shape=counted.shape, timing=counted.timing, hits=logged.hits if fell else counted.hits
    )


def running_now(readings: Sequence[Reading], activity: Activity | None, notes: Notes) -> Speculation | None:
    """What a server shows outranks how it is started. Metrics show a length alone, which the others name."""
    ranked = sorted(
        readings, key=lambda one: (not (one.observed and one.observed.all_options), one.observed is None)
    )
    told = [one.speculation for one in ranked if one.speculation]
    counted = activity.acceptance.longest_draft if activity and activity.acceptance else None
    if activity and counted and not activity.all_options and not any(one.drafts for one in told):
        told.insert(0, Speculation(activity.source, draft_length=counted))
    if not told:
        return None
    now = told[0]
    for other in told[1:]:
        same = other.drafts == now.drafts and len({now.method, other.method} - {None}) < 2
        if not same or len({now.draft_length, other.draft_length} - {None}) > 1:
            other = other._replace(schedule=(), tree_tokens=None)  # they go with its length
            notes.warn(
                "deployment-differs",
                f"{now.where} and {other.where} differ on how the server drafts. The first is taken as what "
                "runs now: check that the server was restarted.",
            )
        if same:
            now = now._replace(**{key: one for key, one in other._asdict().items() if not getattr(now, key)})
    gated = activity and activity.acceptance and activity.acceptance.gated_length
    if gated and not now.draft_length and now.p_min is None:
        notes.warn(
            "deployment",
            f"{now.where} shows a gate, but neither it nor the longest draft, so both are guessed. Add the "
            "server's command as --deployment.",
        )
    return now._replace(draft_length=now.draft_length or counted) if now.drafts else now


def with_observed(inputs: Inputs) -> Inputs:
    """The inputs with what the server shows, wherever the user gave nothing else."""
    scenario, notes, deployed = inputs.scenario, inputs.notes, inputs.scenario.deployed
    assert deployed
    now, activity = deployed.speculation, deployed.activity
    if now and now.draft and not runs_now(inputs, now):
        with suppress(SpecplanError):  # then its method's usual shape stands in
            inputs = replace(inputs, running_draft=read_model(now.draft))
    if activity is None:
        return inputs
    notes.warn("deployment", *activity.warnings)
    traffic = inputs.traffic
    if traffic.activity and not traffic.activity.shape if traffic else not scenario.workload:
        traffic = _traffic(scenario, activity, inputs.target, notes) or traffic
    elif traffic and traffic.cached_share is None and activity.hits:
        traffic = traffic.model_copy(update={"cached_share": activity.hits.share})
    acceptance = inputs.acceptance or _acceptance(inputs, activity, notes)
    return replace(inputs, activity=activity, acceptance=acceptance, traffic=traffic)


def runs_now(inputs: Inputs, now: Speculation | None) -> bool:
    """Whether the plan's drafter is the server's. A config or a local copy may stand in for it."""
    scenario, draft = inputs.scenario, inputs.draft
    if not (now and now.drafts):
        return False
    named = (draft.drafter.method if draft.drafter else Method.DRAFT_MODEL) if draft else None
    if now.method is None or (scenario.method or named or now.method) is not now.method:
        return now.method is None
    if scenario.draft is None or now.draft is None or (scenario.deployed and scenario.deployed.keeps_drafter):
        return True
    return PurePath(now.draft).name.lower() in scenario.draft.lower()


def _acceptance(inputs: Inputs, activity: Activity, notes: Notes) -> MeasuredAcceptance | None:
    """The server's own, if the plan is for its drafter and the user gives no other."""
    scenario = inputs.scenario
    now = scenario.deployed and scenario.deployed.speculation
    if scenario.acceptance_keys or not (now and now.drafts):
        return None
    if not runs_now(inputs, now):
        if activity.acceptance:
            notes.assume(
                "other-drafter",
                f"The acceptance in {activity.source} is that of the server's own drafter, so it is not used "
                "for this one. If they are the same, give that source as --acceptance-from.",
            )
        return None
    if not (now.method or scenario.method or scenario.draft):
        notes.warn(
            "method",
            f"{now.where} shows drafts but not what makes them, so the drafter is a guess. Add the server's "
            "command or log as --deployment, or give --method.",
        )
    if activity.acceptance is None and activity.acceptance_fault:
        notes.warn("acceptance-source", activity.acceptance_fault)
    return activity.acceptance


def _traffic(scenario: Scenario, activity: Activity, target: Architecture, notes: Notes) -> Traffic | None:
    """A log that counts no requests still gives the tokens read for each one written."""
    held = held_context(activity, tokens_only=caches_every_token(target))
    limits = (activity.longest_context, scenario.deployed.limits.max_context if scenario.deployed else None)
    context = held or scenario.context or min(filter(None, (_USUAL_CONTEXT, target.max_positions, *limits)))
    traffic = served_traffic(activity, context)
    if traffic is None or activity.shape:
        return traffic
    basis = "the KV cache in use" if held else f"a context of {context:,.0f} tokens (--context)"
    notes.assume(
        "context",
        f"{traffic.source} does not count enough requests, so their lengths follow from its throughput and "
        f"{basis}. A longer log would give them.",
    )
    return traffic if held else traffic.model_copy(update={"requests_per_s": None})


def caches_every_token(model: Architecture) -> bool:
    """With windows or a recurrent state, an engine's count of tokens follows a convention of its own."""
    return not any(
        isinstance(block, Recurrent) or (isinstance(block, Attention) and block.window)
        for block in model.blocks
    )
