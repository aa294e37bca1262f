"""Fit a deployment's overheads to the steps and rounds that a validation timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.methods import Method
from specplan.cost.device import Array
from specplan.cost.solver import fit_parameters
from specplan.engines.corrections import with_costs
from specplan.engines.table import get_engine, inner_engine
from specplan.hardware.engine_fit import LEAST_OVERHEAD_S, CpuEngineCosts, EngineCosts, EngineFit
from specplan.hardware.profile import Profile
from specplan.setup.setup import Setup
from specplan.speculation.prediction import Prediction
from specplan.validation.report import Baseline, Run

_WEIGHT = 16
"""A report's time is the mean of hundreds of steps, so it counts for this many rows of a kernel table."""
_OTHER_HARDWARE = 20
"""No overhead explains a step this many times slower or faster, so the fit starts by scaling every cost."""


def as_timed(setup: Setup, baseline: Baseline) -> Setup:
    """`setup` under the load that `baseline` had: whole requests of its shape, or decoding alone."""
    shape = dict(baseline.shape) if baseline.shape else {"prompt_tokens": None, "output_tokens": None}
    return setup.with_load(batch=baseline.batch, context=baseline.context, **shape)


def timed_round_s(prediction: Prediction) -> Array:
    """A round as a validation times it. Under load, that is its tokens' share of a whole request."""
    served = prediction.served
    if served.requests is None:
        return prediction.round_s
    return served.request_s / served.requests.output_tokens * prediction.accept_length


def with_engine_costs(setup: Setup, costs: EngineCosts) -> Setup:
    server = setup.server
    target, drafter = (with_costs(one, costs) for one in (server.placement, server.draft_placement))
    return replace(setup, server=replace(server, placement=target, draft_placement=drafter))


@dataclass(frozen=True, slots=True)
class MeasuredStep:
    """A plain step (length 0) or a round, with the setup that predicts it."""

    setup: Setup
    draft_length: int
    measured_s: float

    def predicted_s(self, costs: EngineCosts | None = None) -> float:
        setup = with_engine_costs(self.setup, costs) if costs else self.setup
        return float(timed_round_s(setup.predict([self.draft_length]))[-1])


def measured_steps(
    baselines: Sequence[Baseline],
    runs: Sequence[Run],
    setup_at: Callable[[Baseline, MeasuredAcceptance | None], Setup],
) -> list[MeasuredStep]:
    """Each plain step, and each round of a fixed length whose time is known."""
    steps = []
    for baseline in baselines:
        steps.append(MeasuredStep(as_timed(setup_at(baseline, None), baseline), 0, baseline.step_s))
        for run in runs:
            if run.batch == baseline.batch and run.draft_length and run.round_s and not run.dynamic:
                setup = as_timed(setup_at(baseline, run.acceptance), baseline)
                steps.append(MeasuredStep(setup, run.draft_length, run.round_s))
    return steps


def fit_deployment(timings: Sequence[MeasuredStep], method: Method | None) -> EngineFit:
    """The timings' setups must have their engine's usual costs, and not those of an earlier fit."""

    def predict(costs: EngineCosts) -> Array:
        return np.repeat([timing.predicted_s(costs) for timing in timings], _WEIGHT)

    measured_s = np.repeat([timing.measured_s for timing in timings], _WEIGHT)
    start, gap = starting_costs(timings), timings[0].measured_s / timings[0].predicted_s()
    if not 1 / _OTHER_HARDWARE < gap < _OTHER_HARDWARE:
        start = start.model_copy(
            update={name: gap * value for name, value in start} | {"arithmetic_factor": 1}
        )
    costs = fit_parameters(start, predict, measured_s)
    setup = timings[-1].setup
    return EngineFit(
        engine=inner_engine(setup.engine),
        model=setup.target.name,
        method=method,
        draft_lengths=sorted({timing.draft_length for timing in timings} - {0}),
        costs=EngineCosts(**costs.model_dump()),
        own_kernels=get_engine(setup.engine).costing is not None,
    )


def starting_costs(timings: Sequence[MeasuredStep]) -> EngineCosts:
    """The engine's usual costs. The fit multiplies them, so none may be 0."""
    setup = timings[0].setup
    usual = setup.server.placement.serving.overheads.model_dump(include=set(EngineCosts.model_fields))
    # If the engine has no cost per sequence, start from 1% of a step, which the fit can then raise.
    steps = (one.measured_s / one.setup.batch for one in timings if not one.draft_length)
    usual["sequence_s"] = usual["sequence_s"] or min(steps) / 100
    kind = CpuEngineCosts if setup.profile.kind == "cpu" else EngineCosts
    return kind.parse({name: max(value, LEAST_OVERHEAD_S) for name, value in usual.items()})


def with_fit(profile: Profile, fit: EngineFit) -> Profile:
    """`profile` with `fit` in place of any earlier one for the same engine."""
    others = [other for other in profile.engine_fits or () if other.engine is not fit.engine]
    return profile.model_copy(update={"engine_fits": [fit, *others]})
