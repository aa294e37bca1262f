"""Base classes for validated inputs and for results."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.rows import Row, flat_rows

_MOST_SHOWN = 10
_PLAINER = {
    "int_parsing": "it should be one whole number, with no separators",
    "float_parsing": "it should be one plain number, such as 0.8",
}


class Record(BaseModel):
    """A frozen model that refuses unknown keys. Its validator is built on first use, for a quick start."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, data: Mapping[str, Any], source: str = "") -> Self:
        """Validate a user's data. A fault is a SpecplanError that names `source`, the key and the value."""
        cls._check_version(data, source)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = " ".join(_explain(cls, problem, bool(source)) for problem in error.errors()[:5])
            raise SpecplanError(f"{source}: {problems}" if source else problems) from None

    @classmethod
    def _check_version(cls, data: Mapping[str, Any], source: str) -> None:
        """Refuse a later release's file by its version, so that its new keys are not reported as typos."""
        field = cls.model_fields.get("schema_version")
        version = str(data.get("schema_version")) if isinstance(data, Mapping) else ""
        if field and re.fullmatch(r"\d{1,9}(\.\d+)?", version):
            newest = field.default if isinstance(field.default, int) else 1
            if float(version) > newest:
                raise SpecplanError(
                    f"{source or 'The data'} has schema_version {version}, and this release of specplan "
                    f"reads up to {newest}. Upgrade specplan."
                )


class Result(Record):
    """What a command prints with `--format json`, and what its Python function returns."""

    schema_version: int = 1

    main_table: ClassVar[tuple[str, ...]] = ()
    """The lists that `rows` may give: the first that is not empty."""
    notebook_page: ClassVar[Callable[["Result"], str] | None] = None
    """The package's public interface sets this, so that no layer depends on `render`."""

    @property
    def failure(self) -> str | None:
        """Why nobody should act on this result's figures, if that is so."""
        return None

    def rows(self) -> list[Row]:
        """The main table, as `--format csv` prints it. `pandas.DataFrame(result.rows())` takes it."""
        return flat_rows(self._table(self.model_dump(mode="json")))

    def _table(self, data: Row) -> list[Row]:
        return next((data[key] for key in self.main_table if data[key]), [])

    def _repr_html_(self) -> str | None:
        return Result.notebook_page(self) if Result.notebook_page else None

    def __repr__(self) -> str:
        """The first few plain values, and the length of each list. `model_dump()` gives the whole result."""
        plain = [(key, value) for key, value in self if isinstance(value, int | float | str)]
        shown = [f"{key}={_brief(value)}" for key, value in plain if key not in ("schema_version", "reason")]
        sizes = [f"{key}=<{len(value)}>" for key, value in self if isinstance(value, list) and value]
        return f"{type(self).__name__}({', '.join([*shown[:_MOST_SHOWN], *sizes, '...'])})"

    __str__ = __repr__


def _brief(value: float | str) -> str:
    if isinstance(value, str):
        return reprlib.repr(str(value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def without_nulls(model: type[BaseModel], data: Any) -> Any:
    """`data` without the known keys whose value is null, so that they take their defaults."""
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value is not None or key not in model.model_fields}


def _explain(model: type[BaseModel], problem: Mapping[str, Any], in_file: bool) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        known = _keys_beside(model, problem["loc"])
        hint = did_you_mean(str(problem["loc"][-1]), known) or f" The keys are {', '.join(known)}."
        return f"Unknown key {key}.{hint}"
    if problem["type"] == "missing":
        return f"{key} is required: add {'it' if in_file else '--' + key.replace('_', '-')}."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    reason = _PLAINER.get(problem["type"], reason)
    sentence = reason if reason.endswith("?") else f"{reason}."
    if not key:
        return sentence
    value = problem["input"]
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:60]
    return f"{key} is {shown}: {sentence}"


def _keys_beside(model: type[BaseModel], location: tuple[str | int, ...]) -> list[str]:
    """The keys that are valid where `location` points."""
    for part in location[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
