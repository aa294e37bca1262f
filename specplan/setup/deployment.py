"""Read the `deployment` setting, and lay the user's other settings over what it says."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from specplan.core.deployment import (
    Deployment,
    Reading,
    ReadSources,
    ServerLimits,
    Speculation,
    Start,
    Stated,
)
from specplan.core.dtypes import parse_weight_type
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.notes import Notes
from specplan.core.setting_types import as_list
from specplan.core.settings import Scenario
from specplan.engines.deployments.sources import read_sources
from specplan.models.reader import read_model, read_target
from specplan.models.sources import hub_gguf, hub_reference
from specplan.setup.observed import activity_of, by_trust, read_named, running_now

_NAMES = ("model", "gpu")
"""A log may spell these otherwise than the command does."""
_CONFIGS = (".json", ".jsonc", ".yaml", ".yml")


def read_deployment(
    settings: Mapping[str, Any], *, stored: bool = False, guards: bool = False
) -> dict[str, Any]:
    """`settings` with those of its deployment. `stored` says that a file names it, and not the user.

    With `guards` the server is judged as it is: it keeps its draft length and its limit on requests.
    """
    settings, named = (settings, []) if stored else read_named(settings)
    given = {key: value for key, value in settings.items() if as_list(value)}
    sources = ReadSources(_parsed("deployment", given))
    if not (sources or named):
        return dict(settings)
    readings = read_sources(sources, _parsed("engine", given), given.get("model"), stored=stored)
    readings = sorted([*readings, *named], key=by_trust)
    if len(starts := [one.source for one in readings if one.start]) > 1:
        raise SpecplanError(f"{' and '.join(starts)} each start a server. Give one of them as --deployment.")
    start, notes = readings[0].start, Notes(note for one in readings for note in one.notes)
    stated = _merged(readings, notes)
    _require_settled(readings, given, stated, notes)
    if start and (engine := _parsed("engine", given)) not in (None, stated["engine"].value):
        raise SpecplanError(
            f"{start.name} starts {stated['engine'].value}, and not {engine}. Leave out --engine."
        )

    own_model = next((name for one in readings if (name := _model_of(one))), None)
    model = given.get("model") or own_model or _refuse_model(readings, stated)
    _as_replicas(stated, model, notes)
    activity = activity_of(readings)
    speculation = running_now(readings, activity, notes)
    if speculation and start and (own := readings[0].speculation) and own.method is speculation.method:
        speculation = speculation._replace(draft=own.draft or speculation.draft)  # as the patch will leave it
    if "model" in stated and not own_model:
        stated |= _named_type(stated["model"], model, "weight_dtype", given | stated, notes)
    if (
        speculation
        and speculation.draft
        and "draft" in given
        and not _located(speculation.draft, start)
        and not _is_checkpoint(given["draft"])
    ):
        stated |= _named_type(
            Stated(speculation.draft, speculation.where), given["draft"], "draft_dtype", given | stated, notes
        )
    drafter = dict(_drafter(speculation, given, start, notes))
    if speculation and speculation.method and "draft" not in given:
        speculation = speculation._replace(method=drafter.get("method", speculation.method))
    found = {key: one.value for key, one in stated.items() if key in Scenario.model_fields}
    changed = {key for key in given.keys() & Scenario.model_fields.keys() if _differs(key, given, found)}
    if not own_model or str(model) == own_model or not _is_checkpoint(model):
        changed.discard("model")
    for key in ("ep", "attention_dp"):  # a switch spreads them over all of the GPUs, however many
        if "tp" in changed and found.get(key, 1) == found.get("tp") != 1:
            found[key] = given["tp"]
    notes.assume("deployment", *_what_was_read(stated, given, speculation))
    keeps_drafter = _keeps_drafter(speculation, drafter | given, start)
    drafter["tree_tokens"] = speculation.tree_tokens if speculation and keeps_drafter else None
    limits = _limits(stated, {} if guards else given)
    has_groups = (start or (activity and activity.all_options)) and _parsed("attention_dp", found | given) > 1
    sources.deployment = Deployment(
        start=start,
        settings=stated,
        given=frozenset(given),
        changed=frozenset(changed),
        limits=limits._replace(deepep=bool(limits.deepep)) if has_groups else limits,  # no patch adds it
        speculation=speculation,
        keeps_drafter=keeps_drafter,
        notes=list(notes),
        activity=activity,
        several_gpus="gpu" not in stated and len(as_list(given.get("gpu"))) > 1,
    )
    if guards and speculation and (keeps_drafter or not given.keys() & {"method", "draft"}):
        drafter["draft_length"] = speculation.length_at(_parsed("batch", given))
    return found | drafter | given | {"model": model, "deployment": sources}


def _parsed(key: str, given: Mapping[str, Any]) -> Any:
    return getattr(Scenario.parse({"model": "-", key: given.get(key)}), key)


def _differs(key: str, given: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
    with suppress(SpecplanError):  # a list, which the command reads itself
        return bool(_parsed(key, given) != found.get(key, Scenario.model_fields[key].default))
    return True


def _merged(readings: Sequence[Reading], notes: Notes) -> dict[str, Stated]:
    stated: dict[str, Stated] = {}
    for reading in readings:
        for key, one in reading.settings.items():
            first = stated.setdefault(key, one)
            if str(first.value).lower() != str(one.value).lower() and key not in _NAMES:
                notes.warn(
                    "deployment-differs",
                    f"{key} is {first.value} in {first.where}, but {one.value} in {one.where}. "
                    f"The plan takes {first.value}: check that these are one server.",
                )
    return stated


def _require_settled(
    readings: Sequence[Reading], given: Mapping[str, Any], stated: Mapping[str, Stated], notes: Notes
) -> None:
    """All the faults are told at once, so that one more run settles them."""
    faults = []
    for text, setting, warning in (one for reading in readings for one in reading.unsettled):
        if setting not in given and (warning or setting not in stated):
            faults.append(text)
        elif warning:
            notes.warn("unmodelled", warning)
    if faults:
        raise SpecplanError(" ".join(list(dict.fromkeys(faults))[:4]))


def _located(name: str, start: Start | None) -> str | None:
    """A checkpoint as we can read it: on this machine, or on the hub."""
    if path := start.local_path(name) if start else name if os.path.lexists(name) else None:
        return path
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?([\w./-]+\.gguf)?$", name):
        return f"{cached[1]}/{cached[2]}" + (f":{cached[3]}" if cached[3] else "")
    with suppress(SpecplanError):
        if hub_gguf(name) or (
            hub_reference(name) and "/" in name and not name.startswith(("model/", "models/", "."))
        ):
            return name
    return None


def _model_of(reading: Reading) -> str | None:
    stated = reading.settings.get("model")
    return _located(stated.value, reading.start) if stated else None


def _refuse_model(readings: Sequence[Reading], stated: Mapping[str, Stated]) -> str:
    names = " and ".join(one.source for one in readings)
    model = stated.get("model")
    fault = (
        f"{model.where} serves {model.value}, which is not on this machine"
        if model
        else f"No model is named in {names}"
    )
    raise SpecplanError(f"{fault}. Give its hub id or its config as --model.")


def _is_checkpoint(location: Any) -> bool:
    """A config only describes a model. It is no other model to serve."""
    return isinstance(location, str | os.PathLike) and not str(location).lower().endswith(_CONFIGS)


def _named_type(
    unseen: Stated, stand_in: Any, key: str, known: Mapping[str, Any], notes: Notes
) -> dict[str, Stated]:
    """A checkpoint that we cannot see may show in its name that it is quantised, and its stand-in not."""
    name, other = str(unseen.value).rstrip("/").rpartition("/")[2], str(stand_in).lower()
    if key in known or "gguf" in other:
        return {}
    if (mix := re.search(r"(?i)(ud-)?(?<![a-z])i?q\d_\w+(?=(-\d+-of-\d+)?\.gguf$)", name)) and (
        kind := parse_weight_type(mix[0])
    ):
        return {key: Stated(kind, unseen.where)}
    if (mark := re.search(r"fp8|fp4|awq|gptq|int[48]|w\da\d+", name.lower())) and mark[0] not in other:
        notes.warn(
            "stand-in",
            f"{name} has {mark[0]} in its name. Check that {stand_in} is quantised alike, or give "
            f"--{key.replace('_', '-')}.",
        )
    return {}


def _as_replicas(stated: dict[str, Stated], model: Any, notes: Notes) -> None:
    """Without experts, data-parallel ranks are servers of their own."""
    groups = stated.get("attention_dp")
    if groups and groups.value > 1 and not read_target(_parsed("model", {"model": model})).main_experts:
        stated["replicas"] = groups
        for key in stated.keys() & {"tp", "ep", "attention_dp", "max_requests"}:
            stated[key] = stated[key]._replace(value=max(stated[key].value // groups.value, 1))
    if (replicas := stated.get("replicas")) and replicas.value > 1:
        notes.assume("replicas", f"{replicas.where} starts {replicas.value} replicas. The plan is for one.")


def _limits(stated: Mapping[str, Stated], given: Mapping[str, Any]) -> ServerLimits:
    """A batch or cache hits that the user asks for override the server's limits."""
    limits = ServerLimits(**{key: stated[key].value for key in ServerLimits._fields if key in stated})
    batches = as_list([*as_list(given.get("batch")), *as_list(given.get("max_batch"))], split=True)
    asked = max((_parsed("batch", {"batch": one}) for one in batches), default=0)
    if limits.prefix_caching is False and _parsed("cached_share", given):
        limits = limits._replace(prefix_caching=None)
    return limits._replace(max_requests=limits.max_requests and max(limits.max_requests, asked))


def _drafter(
    now: Speculation | None, given: Mapping[str, Any], start: Start | None, notes: Notes
) -> Iterator[tuple[str, Any]]:
    """The server's own drafter, unless the user names another. Its length is searched."""
    if not (now and now.method) or "draft" in given:
        return
    if [_parsed("method", {"method": one}) for one in as_list(given.get("method"))] not in ([], [now.method]):
        return
    method, draft = now.method, now.draft and _located(now.draft, start)
    if draft and method is Method.DRAFT_MODEL:  # the engines, too, know a head by its config
        with suppress(SpecplanError):  # it is told when the plan reads it
            head = read_model(draft).drafter
            method = head.method if head else method
    elif now.draft and not draft:
        fault = f"{now.where} drafts with {now.draft}, which is not on this machine"
        if method.traits.weights == "model" and start:
            raise SpecplanError(f"{fault}. Give its hub id or its config as --draft.")
        notes.assume("drafter-shape", f"{fault}, so it is costed as a usual {method} drafter (--draft).")
    yield from (("method", method), ("draft", draft))


def _keeps_drafter(own: Speculation | None, planned: Mapping[str, Any], start: Start | None) -> bool:
    """A config, or a draft model that stands in for one that we cannot see, is no other drafter."""
    methods, drafts = as_list(planned.get("method")), as_list(planned.get("draft"))
    if not (own and own.method) or len(methods) > 1 or len(drafts) > 1:
        return False
    if not drafts or not own.draft:
        return not drafts and [_parsed("method", {"method": one}) for one in methods] == [own.method]
    located = _located(own.draft, start)
    stands_in = not _is_checkpoint(drafts[0]) or (own.method.traits.weights == "model" and not located)
    return str(drafts[0]) in (located, own.draft) or (
        stands_in and not (located and located.lower().endswith(_CONFIGS))
    )


def _what_was_read(
    stated: Mapping[str, Stated], given: Mapping[str, Any], now: Speculation | None
) -> Iterator[str]:
    """One sentence for each source, with the line and the flag of each setting."""
    parts = {
        key: one
        for key, one in stated.items()
        if key not in (*given, "shared_context", "replicas")
        and not (one.value == 1 and key in ("ep", "attention_dp"))
    }
    if now and now.method:
        parts["method"] = Stated(f"{now.method}, {now.draft_length or 'its usual'} tokens", now.where)
    by_source: dict[str, list[str]] = {}
    for key, (value, where) in parts.items():
        source, rest = re.fullmatch(r"(?s)(.*?)((?::\d+|,| -| \w+$).*|)", where).groups()  # type: ignore[union-attr]
        place = re.sub(r"^:(\d+) ?", r"line \1, ", rest).strip(", ")
        by_source.setdefault(source, []).append(f"{key} {value}" + (f" ({place})" if place else ""))
    for source, facts in by_source.items():
        yield f"From {source}: {'; '.join(facts)}."
