"""The types of a setting's value, each of which takes it as people type it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, WrapValidator

from specplan.core.dtypes import PLAIN_DTYPES, Dtype, WeightType, parse_dtype, parse_weight_type
from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.gguf_types import MIXES
from specplan.core.inline_config import InlineConfig, inline_config
from specplan.core.records import Record

ALL_LAYERS = 999
"""More than any model has."""
WEIGHT_TYPES = f"{', '.join(PLAIN_DTYPES)}, or a GGUF type such as Q4_K_M, IQ4_XS or UD-Q4_K_XL"


def as_list(value: Any, *, split: bool = False) -> list[Any]:
    """One value, a collection of values or None, as a list.

    With `split`, text is also cut at commas and spaces: use it for numbers and names, never for paths.
    """
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Record)
    items = list(value) if several else [value]
    if not split:
        return items
    return [part for item in items for part in (_split(item) if isinstance(item, str) else [item])]


def _split(text: str) -> list[str]:
    for word in re.findall(r"\d+(?:,\d+)+", text):
        if number := _with_thousands_separator(word):
            raise SpecplanError(
                f"{number} could be one number or two. Write {number.replace(',', '')} for one, "
                f'or "{number.replace(",", ", ")}" for two.'
            )
    return re.findall(r"[^,\s]+", text)


def _with_thousands_separator(word: str) -> str | None:
    """The part of a comma-separated `word` that may be a single number, such as 1,536.

    A pair that ends in a power of two (64,128) is a list, and so is a pair within a rising run (1,8,100).
    """
    parts = word.split(",")
    for index, (left, right) in enumerate(pairwise(parts)):
        if len(left) > 2 or len(right) != 3 or right in ("128", "256", "512"):
            continue
        falls = index > 0 and float(parts[index - 1]) >= float(left)
        if len(parts) == 2 or falls or right.startswith("0"):
            return f"{left},{right}"
    return None


def _count(value: Any) -> Any:
    """Whole numbers as people type them: 32k, 1M, "4096.0", 1e3."""
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?(?:e\+?\d{1,2})?)\s*([km]?)", value.strip().lower())
        if match:
            return float(match[1]) * {"": 1, "k": 1024, "m": 1024**2}[match[2]]
    return value


def _layers(value: Any) -> Any:
    return ALL_LAYERS if value in ("all", "-1", -1) else value


def _text(value: Any) -> Any:
    if type(value) is int:  # YAML reads `gpu: 4090` as a number
        return str(value)
    if isinstance(value, Record):
        raise ValueError(
            "it should be a name or a path. Write its model_dump_json() to a file, and give that"
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _model(value: Any, as_location: Callable[[Any], str]) -> str:
    return inline_config(value) or as_location(value)


class InlineProfile(str):
    """A device's name that carries its profile, so that it can go wherever a GPU's location goes."""

    profile: Record

    def __eq__(self, other: object) -> bool:
        """Two profiles of one name, such as a fitted one and its original, stay apart."""
        return isinstance(other, InlineProfile) and self.profile == other.profile

    __hash__ = str.__hash__


def _gpu(value: Any, as_location: Callable[[Any], str]) -> str:
    if isinstance(value, InlineProfile):
        return value
    if isinstance(value, Record) and "sm_count" in type(value).model_fields:  # core cannot import Profile
        named = InlineProfile(dict(value)["name"])
        named.profile = value
        return named
    return as_location(value)


class ReadLocation(str):
    """A location that carries what was read there, so that a pipe or a server is read only once."""

    content: Any


def _once(value: Any, as_location: Callable[[Any], str]) -> str:
    return value if isinstance(value, ReadLocation) else as_location(value)


def _sources(value: Any, as_locations: Callable[[Any], tuple[str, ...]]) -> tuple[str, ...]:
    return value if hasattr(value, "deployment") else as_locations(as_list(value))


def _model_as_given(location: str) -> Any:
    return location.config if isinstance(location, InlineConfig) else location


def _share(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a share, such as 0.15 or 15%")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?\s*%", value.strip()):
        return float(value.strip().removesuffix("%")) / 100
    return value


def _rates(value: Any) -> Any:
    """Shares as an engine logs them: "0.7, 0.4, 0.2", with or without brackets."""
    return re.findall(r"[^,\s()\[\]]+", value) if isinstance(value, str) else as_list(value)


def _dtype(value: Any) -> Any:
    return (parse_dtype(value) or value) if isinstance(value, str) else value


def _weight_type(value: Any) -> WeightType:
    if parsed := parse_weight_type(str(value)):
        return parsed
    hint = did_you_mean(str(value), map(str, PLAIN_DTYPES)) or did_you_mean(str(value).upper(), MIXES)
    raise ValueError(f"it should be one of {WEIGHT_TYPES}.{hint}")


def one_of(names: type[StrEnum]) -> BeforeValidator:
    """Accept a member of `names` in any case and with any separators, and suggest one for a typo."""

    def bare(text: str) -> str:
        return re.sub(r"[-_. ]", "", text.lower())

    def match(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        for name in names:
            if bare(name) == bare(value):
                return name
        with suppress(ValueError):
            return names(value)  # the enum may know other names for its members
        raise ValueError(f"it should be one of {', '.join(names)}.{did_you_mean(value, map(str, names))}")

    return BeforeValidator(match)


Count = Annotated[int, BeforeValidator(_count)]
LayerCount = Annotated[Count, BeforeValidator(_layers)]
Location = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
ModelLocation = Annotated[Location, WrapValidator(_model), PlainSerializer(_model_as_given)]
"""Where a model's config is. From Python it may also be a dict or a transformers config."""
GpuLocation = Annotated[Location, WrapValidator(_gpu)]
"""A GPU's name or profile file. From Python it may also be a profile."""
ReadOnce = Annotated[Location, WrapValidator(_once)]
Sources = Annotated[tuple[Location, ...], WrapValidator(_sources)]
"""Those of a deployment. Once read they are `ReadSources`."""
Share = Annotated[float, BeforeValidator(_share)]
"""A share of something, written as 0.15 or as 15%."""
Rates = Annotated[tuple[Annotated[Share, Field(ge=0, le=1)], ...], BeforeValidator(_rates)]
DtypeSetting = Annotated[Dtype, one_of(Dtype), BeforeValidator(_dtype)]  # the last validator runs first
WeightTypeSetting = Annotated[WeightType, BeforeValidator(_weight_type)]
