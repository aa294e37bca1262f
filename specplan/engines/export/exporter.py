"""What each engine's module declares, and the pieces that they share."""

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from specplan.core.dtypes import Dtype
from specplan.core.names import Method
from specplan.engines.export.plan import EnginePlan, SettingsFile

_LINE_WIDTH = 78

Flags = dict[str, str | int | float | bool | None]
"""True is a switch. None and False leave the flag out."""


@dataclass(frozen=True, slots=True)
class Written:
    command: str
    text: str
    file: SettingsFile | None = None
    notes: Sequence[str] = ()


def _any_length(method: Method, length: int, mtp_modules: int, depth_limit: int | None) -> str | None:
    return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Exporter:
    title: str
    version: str
    methods: Collection[Method]
    write: Callable[[EnginePlan], Written]
    """Gets only plans that the other fields allow, with checkpoints for locations."""
    schedule_methods: Collection[Method] = ()
    """Those whose length can follow the batch size."""
    tree_methods: Collection[Method] = ()
    kv_dtypes: Mapping[Dtype, str] = field(default_factory=dict)
    """Its names for the KV cache types that it can be asked for."""
    broken_rule: Callable[[Method, int, int, int | None], str | None] = _any_length
    """Given a method, a length, the MTP modules and the depth limit: why it refuses that length, or None."""


def above(value: int, default: int) -> int | None:
    """`value` where it calls for a flag."""
    return value if value > default else None


def quoted(flags: Flags) -> list[str]:
    """Each flag with its value, safe to paste into a POSIX shell."""
    return [
        name if value is True else f"{name} {shlex.quote(str(value))}"
        for name, value in flags.items()
        if value is not None and value is not False
    ]


def shell_command(start: Sequence[str], flags: Flags) -> str:
    """A command, continued over several lines where it is long."""
    lines = [shlex.join(start)]
    for flag in quoted(flags):
        if len(lines[-1]) + len(flag) + len("  \\") > _LINE_WIDTH:
            lines.append(" ")
        lines[-1] += f" {flag}"
    return " \\\n".join(lines)
