"""One scenario with its model and profile loaded, so that it can be judged again after a change."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from specplan.checks.baseline import StoredPlan
from specplan.checks.lines import key_lines
from specplan.core.errors import SpecplanError
from specplan.core.files import parse_mapping, read_text
from specplan.core.settings import Scenario
from specplan.cost.layout import divides
from specplan.designs.settings import Axis
from specplan.designs.template import Template
from specplan.models.architecture import Architecture
from specplan.models.reader import key_path, read_target
from specplan.models.sources import CONFIG_FILES, load_config
from specplan.planning import explain
from specplan.planning.recommend import recommend_for
from specplan.planning.recommendation import Memory, Recommendation
from specplan.setup.inputs import Inputs
from specplan.setup.resolve import deploy
from specplan.setup.setup import Setup
from specplan.speculation.prediction import Prediction
from specplan.speculation.round import at


@dataclass(frozen=True)
class ModelSource:
    """A target's config, and where its keys are written."""

    location: str

    @cached_property
    def template(self) -> Template:
        return Template(load_config(self.location), read_target(self.location))

    @cached_property
    def file(self) -> Path | None:
        """None for a model on the hub."""
        path = Path(self.location)
        return next((one for one in (*(path / name for name in CONFIG_FILES), path) if one.is_file()), None)

    def place(self, name: str) -> tuple[str, int | None]:
        """The key that holds a size, as this file spells it, and its line."""
        written, lines = self._written
        key = key_path(written, name)
        return key, lines.get(key)

    @cached_property
    def _written(self) -> tuple[dict[str, Any], dict[str, int]]:
        if self.file is None or self.file.suffix.lower() == ".gguf":
            return dict(self.template.config), {}
        text = read_text(self.file)
        return parse_mapping(text, self.location), key_lines(text)


@dataclass(frozen=True, slots=True)
class Change:
    sizes: Mapping[Axis, int] = field(default_factory=dict)
    """New sizes for the model's config."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """New settings for the design file."""


class Speed(NamedTuple):
    """A scenario's speed at its draft length: on a loaded server if it gives a request's shape."""

    speedup: float
    decode_speedup: float
    time_per_token_s: float
    tokens_per_s_per_gpu: float
    decoding_time_per_token_s: float
    """Without the prefill of other requests."""


@dataclass(frozen=True)
class Case:
    """The rules read only the figures that they need, because a search for fixes judges many cases."""

    name: str
    scenario: Scenario
    """As the design file gives it."""
    source: ModelSource
    inputs: Inputs
    baseline: StoredPlan | None
    _changed: dict[str, "Case"] = field(default_factory=dict, init=False, repr=False)

    @property
    def target(self) -> Architecture:
        return self.inputs.target

    @cached_property
    def setup(self) -> Setup:
        return deploy(self.inputs)

    @cached_property
    def plan(self) -> Recommendation:
        return recommend_for(self.setup)

    @property
    def plannable(self) -> bool:
        return divides(self.target, self.given_attention_tp)

    @property
    def given_attention_tp(self) -> int:
        return max((self.scenario.tp or 1) // self.scenario.attention_dp, 1)

    @property
    def tp(self) -> int:
        """Available even when the given tp does not divide the heads, and `setup` would raise."""
        return self.scenario.tp or self.setup.layout.tp

    @property
    def gpus(self) -> int:
        """Those that decode."""
        return self.setup.layout.gpus

    @cached_property
    def _chosen(self) -> tuple[Prediction, int]:
        """The prediction, and the index of the planned length in it. With no drafter, of the plain step."""
        if self.setup.drafter is None:
            return self.setup.predict([]), 0
        length, prediction = self.setup.choose()
        return prediction, prediction.lengths.index(length)

    @property
    def draft_length(self) -> int:
        if self.scenario.draft_length is not None and self.setup.drafter is None:
            return self.scenario.draft_length
        prediction, index = self._chosen
        return prediction.lengths[index] if self.setup.drafter else self.plan.draft_length

    @property
    def verified_tokens(self) -> int:
        prediction, index = self._chosen
        return round(prediction.verified[index]) if self.setup.drafter else 1 + self.draft_length

    @property
    def with_prefill(self) -> bool:
        return self.setup.load.has_shape

    @property
    def prefill_gpus(self) -> float:
        prediction, index = self._chosen
        return at(prediction.served.prefill_gpus, index)

    @cached_property
    def memory(self) -> Memory:
        prediction, index = self._chosen
        return explain.memory(self.setup, prediction, prediction.lengths[index])

    @property
    def fault(self) -> str | None:
        """Why this setup could not run in any amount of memory. A design must have the layers that draft."""
        lack = self.setup.drafter and self.setup.drafter.hypothetical
        return (
            self.setup.obstacle
            or self.setup.request_refusal
            or (lack and f"{lack} Add them to its config, or choose another method.")
            or None
        )

    @cached_property
    def speed(self) -> Speed | None:
        """None for a method whose acceptance is unknown. It holds only for a setup that runs and fits."""
        if self.setup.drafter and self.setup.expectation is None:
            return None
        prediction, index = self._chosen
        return Speed(
            speedup=at(prediction.speedup, index),
            decode_speedup=at(prediction.decode_speedup, index),
            time_per_token_s=at(prediction.served.time_per_token_s, index),
            tokens_per_s_per_gpu=at(prediction.tokens_per_s_per_gpu, index),
            decoding_time_per_token_s=at(prediction.round_s / prediction.accept_length, index),
        )

    @property
    def usable_speed(self) -> Speed | None:
        return self.speed if self.memory.fits and not self.fault else None

    def changed(self, change: Change) -> "Case":
        key = repr(change)
        if key not in self._changed:
            target = self.source.template.build(change.sizes) if change.sizes else self.target
            if target is None:
                raise SpecplanError("These sizes do not make a valid model.")
            stated = {name: getattr(self.scenario, name) for name in self.scenario.model_fields_set}
            scenario = Scenario.parse(stated | dict(change.settings))
            inputs = self.inputs.changed(**{name: getattr(scenario, name) for name in change.settings})
            self._changed[key] = replace(self, scenario=scenario, inputs=replace(inputs, target=target))
        return self._changed[key]
