"""What a server is doing, as one source of a deployment."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from specplan.core.activity import Activity
from specplan.core.deployment import Reading, Speculation, Stated
from specplan.engines.deployments.arguments import read_arguments
from specplan.engines.flag_table import FlagTable, spelled_alike
from specplan.engines.table import get_engine


def as_reading(activity: Activity) -> Reading:
    """A source that shows only some of the flags says nothing of the rest."""
    source, engine, counted = activity.source, activity.engine, activity.acceptance
    reading = Reading(source=source)
    if engine and (table := get_engine(engine).flags):
        reading = read_arguments(engine, list(_flags(activity.options, table)), source)
    shown = {"engine_version": activity.version, "gpu": activity.gpu}
    settings = {**reading.settings, **{key: Stated(value, source) for key, value in shown.items() if value}}
    now = reading.speculation and reading.speculation._replace(where=source)
    if activity.all_options:
        now = now or Speculation(source)
    elif counted and counted.per_position and not counted.gated_length:
        now = (now or Speculation(source))._replace(draft_length=len(counted.per_position))
    elif now and not activity.states_length:
        now = now._replace(draft_length=None)  # the table gave the engine's default
    return replace(reading, settings=settings, speculation=now, observed=activity)


def _flags(options: Mapping[str, Any], table: FlagTable) -> Iterator[str]:
    """Only what the table knows is passed on, so no key or token that a log printed goes any further."""
    for name, value in options.items():
        flag = spelled_alike(f"--{name}")
        if flag in table.groups and isinstance(value, dict):
            known = {key: one for key, one in value.items() if table.key(spelled_alike(f"{flag}.{key}"))}
            if known := {key: one for key, one in known.items() if one not in (None, "", [], {})}:
                yield f"{flag}={json.dumps(known)}"
        elif not table.key(flag) or table.key(flag) == "config":
            continue
        elif value is True:
            yield flag
        elif value is False and table.key(flag) == "prefix_caching":
            yield f"{flag}=false"
        elif value:
            yield f"{flag}={json.dumps(value) if isinstance(value, dict | list) else value}"
