"""The keys of a design file, and the JSON Schema that editors take from them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from specplan.core.setting_types import Count, Location, Share
from specplan.core.settings import ARRIVAL_KEYS, MAX_BATCH, Scenario, Settings
from specplan.designs.buildable import GEMM_TILE


def _alignment(value: Any) -> Any:
    return (GEMM_TILE if value else None) if isinstance(value, bool) else value


def _number(*units: str) -> BeforeValidator:
    """A number that may be written with its unit: 1.5x, 20 ms, 5%."""

    def strip(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("it should be a number")
        return re.sub(rf"\s*({'|'.join(units)})$", "", value) if isinstance(value, str) else value

    return BeforeValidator(strip)


class Checks(Settings):
    """The rules that the design must meet, with their limits. `null` switches one off."""

    min_speedup: Annotated[float, _number("x", "×")] | None = Field(
        None,
        gt=0,
        description="The smallest predicted speedup over plain decoding. It needs a method or a draft.",
    )
    min_tile_utilization: Share | None = Field(
        None,
        gt=0,
        le=1,
        description="Verifying a draft must fill at least this share of its attention tiles, such as 0.9.",
    )
    max_time_per_token_ms: Annotated[float, _number("ms")] | None = Field(
        None, gt=0, description="The most milliseconds that a user may wait for each token, on average."
    )
    min_tokens_per_s_per_gpu: Annotated[float, _number("tokens/s")] | None = Field(
        None, gt=0, description="The fewest output tokens a second that the batch gets from each GPU."
    )
    fits_memory: bool = Field(
        False, description="The weights, the drafter and the batch's KV cache must fit in GPU memory."
    )
    min_kv_tokens: Count | None = Field(
        None, ge=1, description="The fewest tokens that the KV cache must hold beside the drafter."
    )
    max_gpus: Count | None = Field(
        None, ge=1, description="The most GPUs that the model and its batch may need."
    )
    group_divides_tile: bool = Field(
        False,
        description="The number of query heads per KV head (G) must divide the rows of an attention tile.",
    )
    dimensions_aligned: Annotated[
        Annotated[Count, Field(ge=1, le=4096)] | None, BeforeValidator(_alignment)
    ] = Field(
        None,
        description=f"Matrix sizes on each GPU must be multiples of this. true means {GEMM_TILE}.",
    )
    divisible_by_tp: bool = Field(
        False, description="The heads and the MLP widths must divide evenly among the tp GPUs."
    )
    min_break_even_batch: Count | None = Field(
        None,
        ge=1,
        le=MAX_BATCH,
        description="Speculation must be no slower than plain decoding at every batch below this.",
    )
    max_regression_percent: Annotated[float, _number("%")] | None = Field(
        None, ge=0, description="How much the time per token may rise above the baseline's, in percent."
    )


# The keys of a Scenario, all optional. They are checked against each other only after they are merged.
_Overrides: Any = create_model(
    "_Overrides",
    __base__=Settings,
    **{  # type: ignore[call-overload]
        name: (field.annotation, field)
        for name, field in Scenario.model_fields.items()
        if name not in ARRIVAL_KEYS
    }
    | {
        "model": (
            Location | None,
            Field(None, description="A config file, a model folder or a hub id."),
        ),
        "draft": (Location | None, Field(None, description="The drafter's config file, folder or hub id.")),
        "gpu": (Location | None, Field(None, description="A name from `specplan gpus`, or a profile file.")),
        "acceptance_from": (Location | None, Field(None, description="A saved metrics dump, log or report.")),
        "traffic": (
            Location | None,
            Field(None, description="A saved request log, benchmark or metrics dump."),
        ),
    },
)


class NamedScenario(_Overrides):  # type: ignore[misc]
    """Settings and checks that replace the top-level ones. `null` brings back a default."""

    name: str = Field(
        min_length=1, max_length=200, coerce_numbers_to_str=True, description="The name that findings show."
    )
    checks: Checks | None = None


class DesignFile(_Overrides):  # type: ignore[misc]
    """What `specplan check` reads. Paths are relative to this file."""

    schema_version: int = Field(1, ge=1, le=1, description="The version of this file's format.")
    baseline: Location | None = Field(None, description="A stored result, for max_regression_percent.")
    scenarios: list[NamedScenario] = Field(
        [], description="Loads to check one by one. Each overrides the top-level settings."
    )
    checks: Checks | None = None


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = DesignFile.model_json_schema()
    definitions = schema["$defs"]
    for part in (schema, definitions["NamedScenario"], definitions["Checks"]):
        for key, entry in part["properties"].items():
            entry.pop("title", None)
            entry["anyOf"] = _as_typed(key, entry)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "specplan design file",
    }


def _as_typed(key: str, entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Move the types out of `entry`, and add the other forms that we accept, such as 8k or 1.5x."""
    own = {word: entry.pop(word) for word in list(entry) if word not in ("description", "default")}
    choices = [choice for choice in own.get("anyOf", [own]) if choice != {"type": "null"}]
    choices = [{_BOUNDS.get(word, word): value for word, value in choice.items()} for choice in choices]
    if choices[0].get("type") == "integer" and key != "schema_version":
        choices.append({"type": "string", "pattern": r"^\d+(\.\d+)?\s*[kKmM]?$"})
    if key == "deployment":
        choices.append({"type": "string"})
    if key == "accept_rates":
        choices = [{"type": "array", "items": {"type": ["number", "string"]}}, {"type": ["number", "string"]}]
    if key in (*Checks.model_fields, "accepted_share") and choices[0].get("type") == "number":
        choices.append({"type": "string", "pattern": r"^\d+(\.\d+)?\s*(x|×|ms|%|tokens/s)?$"})
    if key == "dimensions_aligned":
        choices.append({"type": "boolean"})
    return choices if key == "name" else [*choices, {"type": "null"}]


_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
"""For a type with a validator, pydantic writes its own names for the bounds. These are JSON Schema's."""
