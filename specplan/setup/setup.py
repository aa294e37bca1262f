"""What a scenario comes to: one server, its load and its acceptance."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.device import Numbers
from specplan.cost.layout import Layout
from specplan.engines.spec import ServerSpec
from specplan.engines.table import get_engine
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture
from specplan.setup.inputs import Inputs
from specplan.setup.workloads import PRESETS, workload_of
from specplan.speculation.acceptance import Expectation
from specplan.speculation.drafter import Drafter
from specplan.speculation.lengths import require_length, searched_lengths
from specplan.speculation.load import Load
from specplan.speculation.prediction import Prediction, predict
from specplan.speculation.server import Server


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One with a drafter is always a `DraftingSetup`."""

    inputs: Inputs
    spec: ServerSpec
    server: Server
    load: Load
    expectation: Expectation | None
    """None with no drafter, with an obstacle, and for a method whose acceptance nobody has published."""
    notes: Notes

    @property
    def scenario(self) -> Scenario:
        """As the user gave it. What was settled is in `server` and `load`."""
        return self.inputs.scenario

    @property
    def profile(self) -> Profile:
        return self.spec.profile

    @property
    def engine(self) -> EngineName | None:
        return self.server.engine

    @property
    def target(self) -> Architecture:
        return self.server.target

    @property
    def drafter(self) -> Drafter | None:
        return self.server.drafter

    @property
    def assumes_drafter(self) -> bool:
        """The drafter needs weights, and no checkpoint is known to hold them."""
        drafter = self.drafter
        return bool(drafter and drafter.held and not drafter.bundled and self.spec.draft is None)

    @property
    def layout(self) -> Layout:
        return self.server.layout

    @property
    def batch(self) -> int:
        return int(self.load.batch)

    @property
    def context(self) -> int:
        return int(self.load.context)

    @property
    def sequences(self) -> int:
        return self.batch * self.load.streams

    @property
    def batch_refusal(self) -> str | None:
        """Why the engine does not take this load's batch."""
        server, title = self.server, get_engine(self.engine).title
        if server.max_batch and self.batch > server.max_batch:
            if self.spec.limits.max_requests:
                return (
                    f"The deployment runs at most {server.max_batch} requests at once, and not {self.batch}."
                )
            return f"{title} runs at most {server.max_batch} requests at once: lower --batch."
        if server.drafter and (most := server.max_speculative_batch) and self.batch > most:
            return f"{title} speculates at batch {most} only, so it cannot run this plan at {self.batch}."
        return None

    @property
    def request_refusal(self) -> str | None:
        """Why a server refuses the load's requests, if their shape passes the model's position limit."""
        load, limit = self.load, self.target.max_positions
        if not (limit and load.has_shape):
            return None
        # A preset is cut to the model's own limit, but not to one that a deployment sets.
        own = self.scenario.prompt_tokens or self.inputs.traffic
        tokens = (load.prompt_tokens or 0) + (load.output_tokens or 0) if own else 0
        if not own and self.spec.limits.max_context and (workload := self.scenario.workload):
            tokens = PRESETS[workload].prompt_tokens + (load.output_tokens or 0)
        if (tokens := max(tokens, self.scenario.context or 0)) <= limit:
            return None
        if self.spec.limits.max_context:
            return (
                f"A request of {tokens:,} tokens passes the deployment's limit of {limit:,}, so it is "
                "refused."
            )
        return (
            f"A request of {tokens:,} tokens passes {self.target.name}'s limit of {limit:,} positions, so a "
            "server would refuse it. Shorten it, or give a config whose RoPE scaling extends the limit."
        )

    @property
    def obstacle(self) -> str | None:
        """Why this could not run in any amount of memory. There is then no speedup and no command."""
        return self.server.obstacle or self.batch_refusal

    def settings(self) -> Scenario:
        """For a result: the scenario with the engine, the load and any GPUs that other inputs set."""
        load, spec, layout = self.load, self.spec, self.layout
        settled: dict[str, Any] = {"engine": self.engine, "context": self.context}
        settled["batch"] = 1 if load.requests_per_s else self.batch
        settled |= {"prompt_tokens": load.prompt_tokens, "output_tokens": load.output_tokens}
        settled["cached_share"] = load.cached_share or self.scenario.cached_share
        settled |= {"workload": workload_of(self.inputs), "layer_split": layout.layer_split}
        if (spec.tp or spec.instance_gpus) and layout.layer_split == 1:
            settled["tp"] = layout.tp
        return self.scenario.model_copy(update=settled)

    def with_load(self, **changes: Any) -> Self:
        return replace(self, load=replace(self.load, **changes))

    def with_gate(self, p_min: float) -> Self:
        gate = self.server.gate
        if gate is None or gate.p_min == p_min:
            return self
        server = replace(self.server, gate=gate._replace(p_min=p_min))
        return replace(self, spec=replace(self.spec, p_min=p_min), server=server)

    def without_drafter(self) -> "Setup":
        """Plain decoding on the same layout."""
        spec, server = replace(self.spec, drafter=None), self.server.plain
        return Setup(
            inputs=self.inputs, spec=spec, server=server, load=self.load, expectation=None, notes=self.notes
        )

    def lengths(self) -> list[int]:
        """The lengths to choose from: the given one, or those that could be the best."""
        if (given := self.scenario.draft_length) is None:
            return searched_lengths(self.server, self.expectation)
        require_length(self.server, given)
        return [given]

    def predict(
        self, lengths: Iterable[int], batch: Numbers | None = None, context: Numbers | None = None
    ) -> Prediction:
        """`batch` and `context` default to the load's. Arrays of them give the result's first axes."""
        load = self.load if batch is None else replace(self.load, batch=batch, requests_per_s=None)
        load = load if context is None else replace(load, context=context)
        return predict(self.server, load, lengths, self.expectation)

    def search(self, also: Iterable[int] = ()) -> Prediction:
        """Every length that could be the best, and `also`."""
        return self.predict([*searched_lengths(self.server, self.expectation), *also])

    def choose(self, also: Iterable[int] = ()) -> tuple[int, Prediction]:
        """The given draft length or else the best, with the search."""
        given = self.scenario.draft_length
        require_length(self.server, given or 0)
        prediction = self.search([*also, given or 0])
        return prediction.best_length if given is None else given, prediction


@dataclass(frozen=True, kw_only=True)
class DraftingSetup(Setup):
    @property
    def drafter(self) -> Drafter:
        assert self.server.drafter
        return self.server.drafter

    def require_expectation(self) -> Expectation:
        """The acceptance, for a command that has no answer without one."""
        if self.obstacle:
            raise SpecplanError(self.obstacle)
        if self.expectation is None:
            raise SpecplanError(
                f"No acceptance is published for {self.drafter.method}, and this command needs one: give "
                "--alpha, --accept-length or --acceptance-from. `specplan recommend` shows what it needs to "
                "break even."
            )
        return self.expectation
