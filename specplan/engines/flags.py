"""A launch command: as a list of arguments to start a process with, and as text to paste into a shell."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from specplan.core.secrets import shell_text

_LINE_WIDTH = 78

Flags = dict[str, str | int | float | bool | None]
"""True is a switch. None and False leave the flag out."""


def above(value: int, default: int) -> int | None:
    """`value` if it exceeds the engine's default. Otherwise None, which leaves the flag out."""
    return value if value > default else None


def rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _words(flags: Flags) -> list[list[str]]:
    return [
        [name] if value is True else [name, str(value)]
        for name, value in flags.items()
        if value is not None and value is not False
    ]


def quoted(flags: Flags) -> str:
    """The flags on one line, safe to paste into a POSIX shell."""
    return " ".join(map(shlex.join, _words(flags)))


@dataclass(frozen=True, slots=True)
class Command:
    program: Sequence[str]
    """The words that start the engine, such as `vllm serve`."""
    flags: Flags
    operands: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that the engine needs beside those that it inherits."""

    @property
    def arguments(self) -> list[str]:
        """Everything after `program`, unquoted."""
        return [*self.operands, *(word for words in _words(self.flags) for word in words)]

    def __str__(self) -> str:
        """For a POSIX shell, continued over several lines where it is long."""
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        lines.append(shell_text([*self.program, *self.operands]))
        for flag in map(shell_text, _words(self.flags)):
            if len(lines[-1]) + len(flag) + len("  \\") > _LINE_WIDTH:
                lines.append(" ")
            lines[-1] += f" {flag}"
        return " \\\n".join(lines)
