"""Flags that commands share. A settings model gives its flags their names, help and validation."""

import inspect
from collections.abc import Callable, Collection
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic.fields import FieldInfo

from specplan.core.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])


class Format(StrEnum):
    """The formats that every command has."""

    TERMINAL = "terminal"
    JSON = "json"
    CSV = "csv"


class PageFormat(StrEnum):
    """For a result that can be drawn."""

    TERMINAL = "terminal"
    JSON = "json"
    CSV = "csv"
    HTML = "html"


class PlanFormat(StrEnum):
    """For a plan, which an engine can also take."""

    TERMINAL = "terminal"
    JSON = "json"
    CSV = "csv"
    HTML = "html"
    ENGINE = "engine"
    DIFF = "diff"


FORMAT = typer.Option("--format", help="How to print the result.")
Explain = Annotated[
    bool,
    typer.Option("--explain", help="Print the whole page: the sums, the parts of a round and every source."),
]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        help="Save the result in this file: as a page or a table if it ends in .html or .csv, else as data.",
    ),
]


def flag_help(field: FieldInfo) -> str:
    """A setting's description, with its default where that is a value."""
    unstated = field.annotation is bool or field.is_required() or field.default_factory
    default = "" if unstated or field.default in (None, [], ()) else f" Default: {field.default}."
    return f"{field.description}{default}"


def with_settings(
    model: type[Settings], *, without: Collection[str] = (), repeatable: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command one flag for each field of `model`. Their values arrive in its `**settings`.

    Values stay text, or None where the flag is absent, so that the model alone parses them.
    """

    def add_flags(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = []
        for name, field in model.model_fields.items():
            if name in without:
                continue
            kind: Any = list[str] | None if name in (*repeatable, "deployment") else str | None
            metavar: str | None = name.rsplit("_", 1)[-1].upper()
            if field.annotation is bool:
                kind, metavar = bool | None, None
            option = typer.Option(f"--{name.replace('_', '-')}", help=flag_help(field), metavar=metavar)
            annotation = Annotated[kind, option]
            flags.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        positional = [p for p in own if p.kind is not p.KEYWORD_ONLY]
        parameters = [*positional, *flags, *(p for p in own if p.kind is p.KEYWORD_ONLY)]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return add_flags
