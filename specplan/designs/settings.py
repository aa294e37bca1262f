"""The settings of a search: a scenario under one or more loads, and which sizes may change."""

from enum import StrEnum
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from specplan.core.setting_types import Count, Location, Share, as_list, one_of
from specplan.core.settings import Scenario
from specplan.models.keys import MEANINGS

LISTED = ("gpu", "batch", "context")
USUAL_TOLERANCE = 0.03


class Axis(StrEnum):
    KV_HEADS = "kv_heads"
    QUERY_HEADS = "query_heads"
    HEAD_DIM = "head_dim"
    HIDDEN_SIZE = "hidden_size"
    INTERMEDIATE_SIZE = "intermediate_size"
    LAYERS = "layers"
    SLIDING_LAYERS = "sliding_layers"
    MTP_LAYERS = "mtp_layers"
    EXPERTS = "experts"
    TOP_K = "top_k"
    SHARED_EXPERTS = "shared_experts"
    LINEAR_LAYERS = "linear_layers"
    LATENT_RANK = "latent_rank"


KEYS = {
    Axis.KV_HEADS: "num_key_value_heads",
    Axis.QUERY_HEADS: "num_attention_heads",
    Axis.HEAD_DIM: "head_dim",
    Axis.HIDDEN_SIZE: "hidden_size",
    Axis.INTERMEDIATE_SIZE: "intermediate_size",
    Axis.LAYERS: "num_hidden_layers",
    Axis.SLIDING_LAYERS: "sliding_window_layers",
    Axis.MTP_LAYERS: "num_nextn_predict_layers",
    Axis.EXPERTS: "num_experts",
    Axis.TOP_K: "num_experts_per_tok",
    Axis.SHARED_EXPERTS: "n_shared_experts",
    Axis.LINEAR_LAYERS: "linear_attention_layers",
    Axis.LATENT_RANK: "kv_lora_rank",
}
"""Transformers' name for each size. It has none for windowed or linear layers, which `layer_types` lists."""

_ALIASES = {key: axis for axis, key in KEYS.items()} | {
    "head_size": Axis.HEAD_DIM,
    "hidden": Axis.HIDDEN_SIZE,
    "width": Axis.HIDDEN_SIZE,
    "intermediate": Axis.INTERMEDIATE_SIZE,
    "moe_intermediate_size": Axis.INTERMEDIATE_SIZE,
    "depth": Axis.LAYERS,
    "sliding_window": Axis.SLIDING_LAYERS,
    "layer_types": Axis.SLIDING_LAYERS,
    "topk": Axis.TOP_K,
    "linear_attention": Axis.LINEAR_LAYERS,
    "mtp": Axis.MTP_LAYERS,
}


def _axis_names(value: Any) -> list[Any]:
    """Names may be joined by commas, and any config's key for a size names its axis."""
    spelled = (str(word).lower().replace("-", "_") for word in as_list(value, split=True))
    return [_ALIASES.get(MEANINGS.get(word, [word])[0], word) for word in spelled]


Axes = Annotated[list[Annotated[Axis, one_of(Axis)]], BeforeValidator(_axis_names)]


class DesignSettings(Scenario):
    takes_arrivals = False

    vary: Axes = Field([], description=f"Search only these axes: {', '.join(Axis)}. Default: all.")
    fix: Axes = Field([], description="Keep these axes as they are.")
    parameter_tolerance: Share = Field(
        USUAL_TOLERANCE,
        ge=0,
        description="How far total and active parameters may each be from the original's: 0.03 or 3%.",
    )
    min_kv_heads: Count = Field(1, ge=1, description="The fewest KV heads that a variant may have.")
    max_variants: Count = Field(
        1000,
        ge=1,
        le=100_000,
        description="The most variants to score. Those nearest the original come first.",
    )
    emit: Location | None = Field(None, description="Write the Pareto set's configs in this folder.")

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.deployment:
            raise ValueError("design changes the model, and takes no deployment: give model and gpu")
        if both := [axis for axis in self.vary if axis in self.fix]:
            raise ValueError(f"{both[0]} is in both vary and fix: take it out of one")
        if self.parameter_tolerance >= 1:
            raise ValueError(
                f"parameter_tolerance is a share below 1: write {self.parameter_tolerance:g}% "
                f"or {self.parameter_tolerance / 100:g}"
            )
        return self


def each_load(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings for each combination of `gpu`, `batch` and `context`."""
    values = (as_list(settings.get(key), split=key != "gpu") or [None] for key in LISTED)
    return [settings | dict(zip(LISTED, load, strict=True)) for load in product(*values)]
