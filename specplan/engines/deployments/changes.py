"""The fewest flags to change so that the user's server is the one that was costed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from specplan.core.deployment import Deployment
from specplan.core.methods import Method
from specplan.engines.deployments.arguments import as_flag, latest, read_values, setting_of
from specplan.engines.deployments.options import Invocation, Option, read_options
from specplan.engines.deployments.start import Start
from specplan.engines.deployments.text import Text, Word, words_of
from specplan.engines.flag_table import Flag, Role
from specplan.engines.flags import Command
from specplan.engines.plan import EnginePlan, Written

_LAYOUT = {"tp", "ep", "attention_dp", "layer_split"}
_MODEL_KEYS = ("model", "repository", "file", "revision")


class Change(NamedTuple):
    key: str
    old: Option | None
    new: Option | None
    """As the exporter writes it. With both, the value changes in its place."""
    reason: str = ""


def changes(start: Start, plan: EnginePlan, written: Written, deployment: Deployment) -> list[Change]:
    command, file, table = written.command, written.file, start.server.table
    assert isinstance(command, Command)
    exported = Invocation(
        engine=start.server.engine,
        program=[],
        arguments=words_of(*command.arguments),
        environment={name: Word(Text.of(value)) for name, value in command.environment.items()},
        read_file=lambda _: Text.of(file.content) if file else None,
    )
    options = read_options(exported)
    ours, theirs, (planned, _) = latest(options.found, table), start.by_key, read_values(exported, options)
    overridden = _overridden(start, deployment)
    is_named_alike = _text(theirs.get("method")) == _text(ours.get("method"))  # there are several lookups
    own = start.values.get("method")
    is_own = own is plan.method or (own is Method.DRAFT_MODEL and "method" not in theirs)
    same_drafter = (
        deployment.keeps_drafter and is_own and (plan.method.traits.weights is not None or is_named_alike)
    )
    found: list[Change] = []
    for key in ours | theirs:
        flag = table.flags[key]
        old, new, setting = theirs.get(key), ours.get(key), setting_of(key, flag)
        is_active = bool(old and (start.values.get(key) or (key == "gpu_layers" and key in start.values)))
        same = bool(
            old
            and new
            and _meaning(flag, old, start.values.get(key)) == _meaning(flag, new, planned.get(key))
        )
        if key in _MODEL_KEYS and "model" in overridden and not same and (old or new):
            found.append(Change(key, old, new, "as the plan is for that checkpoint"))
        elif (
            flag.role is Role.SETTING
            and setting in overridden
            and not same
            and (new or is_active or (flag.unmodelled and old))
        ):
            found.append(Change(key, old, new, f"as {as_flag(overridden[str(setting)])} asks"))
        elif flag.role is Role.LIMIT and new and not same:
            stated = deployment.settings.get(key)
            has = old and start.values.get(key) is not False
            if stated.value != planned.get(key) if stated else has or table.needs(key, plan, start.values):
                found.append(Change(key, old, new, flag.reason))
        elif flag.setting == "cached_share" and start.values.get("prefix_caching") is False:
            if plan.limits.prefix_caching is None:
                found.append(Change(key, old, None, "as --cached-share asks"))
        elif key == "method" and new and plan.stacks_lookup and "stacks_lookup" not in start.values:
            found.append(Change(key, old, new, "as --lookup-share asks"))
        elif flag.role in (Role.DRAFTER, Role.LENGTH) and not same:
            found += _drafting(Change(key, old, new, flag.reason), start, plan, same_drafter, is_active)
    if not plan.draft_length or ("method" in theirs and not is_named_alike and not same_drafter):
        found += _rest_of_group(start, whole=not plan.draft_length)
    return found


def _drafting(
    change: Change, start: Start, plan: EnginePlan, same_drafter: bool, is_active: bool
) -> Iterator[Change]:
    key, old, new, _ = change
    table = start.server.table
    if same_drafter and plan.keeps_schedule and table.flags[key].role is Role.LENGTH:
        return
    if key in ("schedule", "cut_off") and is_active and not plan.is_schedule:
        yield change._replace(reason="as the plan is for one load (`specplan schedule` plans for all)")
    elif not plan.draft_length:
        yield from [change._replace(reason="")] if old else []
    elif same_drafter and table.flags[key].role is Role.DRAFTER:
        yield from [change] if key == "method" and "lacks_method" in start.values else []
    elif same_drafter and key == "draft_length" and not old and start.values.get(key) == plan.draft_length:
        return  # the engine's default
    elif same_drafter:
        yield from (
            [change] if (old and new) or is_active or (new and table.needs(key, plan, start.values)) else []
        )
    elif old and new and old.path != new.path and key == "lookup_length":
        yield from (Change(key, old, None), Change(key, None, new))
    elif new or is_active:
        yield change._replace(reason=change.reason if old else "")


def _rest_of_group(start: Start, *, whole: bool) -> Iterator[Change]:
    """Keys that we do not read belong to the drafter that goes."""
    table = start.server.table
    group = table.path(table.name("method")).rpartition(".")[0]
    for option in start.options.found:
        if (group and option.path.startswith(f"{group}.") and not table.key(option.path)) or (
            whole
            and (option.path == group or re.match("--spec(ulative)?-", option.path))
            and not table.key(option.path)
        ):
            yield Change(option.path, option, None)


def _overridden(start: Start, deployment: Deployment) -> dict[str, str]:
    """The settings whose flags must change, each with the one that the user gave. A setting that only tells
    us what the file has, where we could not read that, changes nothing."""
    told = {one.setting for one in start.unsettled if not one.warning}
    dropped = {str(one.setting) for one in start.unsettled if one.warning} - {"model"}
    changed = (set(deployment.changed) | dropped) - told
    found = {key: key for key in changed}
    if layout := sorted(changed & _LAYOUT):
        found = dict.fromkeys(_LAYOUT, layout[-1]) | found
    return found


def _text(option: Option | None) -> str | None:
    return option and (option.value.value if option.value else "")


def _meaning(flag: Flag, option: Option, interpreted: object) -> object:
    """Equal for two ways of writing one value."""
    if flag.in_file:
        return interpreted
    try:
        return flag.read(option.value.value.strip() if option.value else "true")
    except (ValueError, TypeError, LookupError, AttributeError):
        return _text(option)
