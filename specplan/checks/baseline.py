"""The stored result that `max_regression_percent` compares with."""

from pathlib import Path

from pydantic import AliasPath, ConfigDict, Field

from specplan.core.errors import SpecplanError
from specplan.core.files import read_mapping
from specplan.core.records import Record, Result
from specplan.planning.recommendation import Recommendation

USUAL_REGRESSION_PERCENT = 5.0
_REMEDY = "Store one with `specplan check --save-baseline FILE`."


class StoredPlan(Record):
    """One scenario of a baseline."""

    model_config = ConfigDict(extra="ignore")
    name: str
    time_per_token_s: float | None = Field(gt=0)
    with_prefill: bool = False
    gpu: str | None = None
    tp: int | None = Field(None, ge=1)
    layer_split: int = Field(1, ge=1)

    @property
    def gpus(self) -> int | None:
        return self.tp and self.tp * self.layer_split


class _Stored(Result):
    """The keys that we need from a saved result: `scenarios` from `check`, the others from `recommend`."""

    model_config = ConfigDict(extra="ignore")
    schema_version: int = Recommendation.model_fields["schema_version"].default
    scenarios: list[StoredPlan] = []
    baseline_step_s: float | None = Field(None, gt=0)
    speedup: float | None = Field(None, gt=0)
    decode_speedup: float | None = Field(None, gt=0)
    """Version 1 of a plan has it as `speedup`."""
    gpu: str | None = None
    tp: int | None = Field(None, ge=1)
    layer_split: int = Field(1, ge=1, validation_alias=AliasPath("scenario", "layer_split"))


def stored_plans(path: Path | None, names: list[str]) -> dict[str, StoredPlan]:
    """The baseline's scenarios by name. Every one of `names` must be in it."""
    if path is None:
        raise SpecplanError(
            f"max_regression_percent needs a baseline: give --baseline, or the key baseline. {_REMEDY}"
        )
    stored = _Stored.parse(read_mapping(path), str(path))
    plans = {one.name: one for one in stored.scenarios if one.time_per_token_s}
    if stored.baseline_step_s and len(names) == 1:
        plans[names[0]] = StoredPlan(
            name=names[0],
            time_per_token_s=stored.baseline_step_s / (stored.decode_speedup or stored.speedup or 1),
            gpu=stored.gpu,
            tp=stored.tp,
            layer_split=stored.layer_split,
        )
    if missing := [name for name in names if name not in plans]:
        raise SpecplanError(
            f"The baseline {path} has no time per token for the scenario {missing[0]}. {_REMEDY}"
        )
    return plans
