"""Give a public function one keyword for each field of its settings model, for `help` and for notebooks.

`scripts/write_stub.py` writes the same signatures into `specplan/__init__.pyi`, for editors and mypy.
"""

import inspect
from collections.abc import Callable, Collection
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, TypeVar, Union, get_args, get_origin

from specplan.core.setting_types import Location
from specplan.core.settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])

_BY_NAME = {"model": "ModelLike", "draft": "ModelLike", "gpu": "GpuLike"}


def takes(
    model: type[Settings],
    *,
    listed: Collection[str] = (),
    without: Collection[str] = (),
    optional: Collection[str] = (),
) -> Callable[[Function], Function]:
    """Describe a function's `**settings` by the fields of `model`.

    Those in `listed` may also be lists, and the function has defaults of its own for those in `optional`.
    """

    def describe(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Keywords:"]
        for name, field in model.model_fields.items():
            if name in without:
                continue
            kind = _BY_NAME.get(name) or _input_type(name, field.annotation)
            if name in listed:
                kind = f"{kind} | Iterable[{kind}]"
            default, annotation = (None if name in optional else field.default), f"{kind} | None"
            if field.is_required() and name not in optional:
                default, annotation = inspect.Parameter.empty, kind
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
                )
            )
            lines.append(f"    {name}: {field.description}")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return describe


def _input_type(name: str, annotation: Any) -> str:
    """What a field accepts, which is more than it holds: a path for text, or "32k" for a count of tokens."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        if get_args(Location)[1] in arguments:
            return "StrPath"
        return _input_type(name, arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(_input_type(name, one) for one in arguments if one is not NoneType)
    if origin in (list, tuple):
        item = _input_type(name, arguments[0])
        return f"{item} | Iterable[{item}] | str"
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if isinstance(annotation, NewType):
        return _input_type(name, annotation.__supertype__)
    if issubclass(annotation, Enum):
        return f"Literal{[member.value for member in annotation]} | str"  # str, for the other spellings
    if annotation is int and ("tokens" in name or name == "context"):
        return "int | str"
    return str(annotation.__name__)
