"""Read the `deployment` setting, and lay the user's other settings over what it says."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specplan.core.deployment import Deployment, Reading, ReadSources, ServerLimits, Speculation, Stated
from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.core.settings import Scenario, as_list
from specplan.engines.deployments.sources import read_source
from specplan.setup.observed import activity_of, by_trust, read_named, running_now

_NAMES = ("model", "gpu")
"""A log may spell these otherwise than the command does."""


def read_deployment(settings: Mapping[str, Any], *, stored: bool = False) -> dict[str, Any]:
    """`settings` with those of its deployment. `stored` says that a file names it, and not the user."""
    sources = ReadSources(Scenario.parse({"model": "-", "deployment": settings.get("deployment")}).deployment)
    settings, named = (settings, []) if stored else read_named(settings)
    if not (sources or named):
        return dict(settings)
    readings = [read_source(source, stored=stored) for source in dict.fromkeys(sources)]
    readings = sorted([*readings, *named], key=by_trust)
    if len(starts := [one.source for one in readings if one.start]) > 1:
        raise SpecplanError(f"{' and '.join(starts)} each start a server. Give one of them as --deployment.")
    given = {key: value for key, value in settings.items() if as_list(value)}
    notes = Notes(note for one in readings for note in one.notes)
    stated = _merged(readings, notes)
    for one in readings:
        for text, setting, warning in one.unsettled:
            if setting not in given and (warning or setting not in stated):
                raise SpecplanError(text)
            notes.warn("unmodelled", *filter(None, [warning]))
    activity = activity_of(readings)
    speculation = running_now(readings, activity, notes)
    found = {key: one.value for key, one in stated.items() if key in Scenario.model_fields}
    sources.deployment = Deployment(
        readings=readings,
        settings=stated,
        given=frozenset(given),
        limits=ServerLimits(**{key: stated[key].value for key in ServerLimits._fields if key in stated}),
        speculation=speculation,
        notes=list(notes),
        activity=activity,
        several_gpus="gpu" not in stated and len(as_list(given.get("gpu"))) > 1,
    )
    return found | dict(_drafter(speculation, given)) | given | {"deployment": sources}


def _merged(readings: Sequence[Reading], notes: Notes) -> dict[str, Stated]:
    stated: dict[str, Stated] = {}
    for reading in readings:
        for key, one in reading.settings.items():
            first = stated.setdefault(key, one)
            if str(first.value) != str(one.value) and key not in _NAMES:
                notes.warn(
                    "deployment-differs",
                    f"{key} is {first.value} in {first.where}, but {one.value} in {one.where}. "
                    f"The plan takes {first.value}: check that these are one server.",
                )
    return stated


def _drafter(now: Speculation | None, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The server's own drafter, unless the user names another. Its length is searched."""
    if not (now and now.method) or "draft" in given:
        return
    if "method" in given and [str(one) for one in as_list(given["method"])] != [now.method]:
        return
    draft = now.draft if now.draft and (not now.draft.startswith("/") or os.path.lexists(now.draft)) else None
    yield from (("method", now.method), ("draft", draft), ("tree_tokens", now.tree_tokens))
