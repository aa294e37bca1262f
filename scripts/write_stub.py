"""Write specplan/__init__.pyi from the public functions' signatures: `python -m scripts.write_stub`."""

import inspect
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import specplan
from specplan.core.settings import Scenario

STUB = Path(specplan.__file__).with_suffix(".pyi")

_HEADER = """\
# Written by `python -m scripts.write_stub`, from the settings models. Do not edit it.

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack

{imports}

__all__ = {names}

__version__: str

class _TransformersConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...

StrPath: TypeAlias = str | PathLike[str]
ModelLike: TypeAlias = StrPath | Mapping[str, Any] | _TransformersConfig
GpuLike: TypeAlias = StrPath | Profile
"""


def _type(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])", "", text)  # the header imports each class by its name


class _Keyword(NamedTuple):
    name: str
    annotation: str
    help: str


def _optional_keywords(function: Callable[..., Any]) -> list[_Keyword]:
    """Those that `takes` gave the function."""
    parameters, listed = (
        inspect.signature(function).parameters,
        str(function.__doc__).partition("Keywords:")[2],
    )
    return [
        _Keyword(name, parameters[name].annotation, text)
        for name, text in re.findall(r"^    (\w+): (.*)$", listed, re.MULTILINE)
        if parameters[name].default is not inspect.Parameter.empty
    ]


def _shared_keywords(functions: list[Callable[..., Any]]) -> list[_Keyword]:
    """Those that are the same in every function that takes most of a scenario's."""
    each = [own for own in map(_optional_keywords, functions) if len(own) > len(Scenario.model_fields) / 2]
    return [keyword for keyword in each[0] if all(keyword in own for own in each)]


def _function(function: Callable[..., Any], shared: list[_Keyword]) -> str:
    signature, parameters, doc = inspect.signature(function), [], inspect.getdoc(function) or ""
    unpacked = (
        {one.name: one.help for one in shared} if set(shared) <= set(_optional_keywords(function)) else {}
    )
    for one in signature.parameters.values():
        if one.name in unpacked:
            doc = doc.replace(f"\n    {one.name}: {unpacked[one.name]}", "")
            continue
        if one.kind is one.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        parameters.append(
            f"{one.name}: {_type(one.annotation)}{'' if one.default is one.empty else ' = ...'}"
        )
    if unpacked:
        parameters.append("**scenario: Unpack[_Scenario]")
        doc += "\n    **scenario: The server, its load and its acceptance. `help` lists these keywords too."
    docstring = textwrap.indent(f'"""{doc}\n"""', "    ")
    head = f"def {function.__name__}({', '.join(parameters)}) -> {_type(signature.return_annotation)}"
    return f"{head}:\n{docstring}\n"


def stub() -> str:
    public = {name: getattr(specplan, name) for name in sorted(specplan.__all__)}
    imports = sorted(
        f"from {one.__module__} import {name}" for name, one in public.items() if inspect.isclass(one)
    )
    header = _HEADER.format(imports="\n".join(imports), names=list(public))
    functions: list[Callable[..., Any]] = [one for one in public.values() if inspect.isfunction(one)]
    shared = _shared_keywords(functions)
    body = "class _Scenario(TypedDict, total=False):\n"
    body += "".join(f'    {one.name}: {one.annotation}\n    """{one.help}"""\n' for one in shared)
    body += "".join(f"\n{_function(one, shared)}" for one in functions)
    # Each list of names is written once, as an alias that is named after the first setting that takes it.
    while found := re.search(r"(\w+): (Literal\[.*?\] \| str)", body):
        alias = f"_{found[1].title().replace('_', '')}Name"
        header += f"{alias}: TypeAlias = {found[2]}\n"
        body = body.replace(found[2], alias)
    text = f"{header}\n{body}"
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(formatter, input=text, capture_output=True, encoding="utf-8", check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
