"""How many GPUs a load needs, with speculation and without."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from specplan.core import units
from specplan.core.errors import SpecplanError
from specplan.core.keywords import takes
from specplan.core.methods import Method
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.records import Record, Result
from specplan.core.settings import Scenario, as_list
from specplan.core.traffic import Traffic
from specplan.cost.device import Array
from specplan.engines.plan import DraftRange, EngineSettings
from specplan.planning import caveats, explain
from specplan.planning.engine_settings import engine_settings
from specplan.planning.fleets import Fleet, OperatingPoints, operating_points
from specplan.planning.influence import influence
from specplan.planning.recommendation import Acceptance, Working
from specplan.setup.inputs import Inputs, read_inputs, with_deployment
from specplan.setup.resolve import each_layout
from specplan.setup.setup import DraftingSetup
from specplan.speculation.prediction import TIE

LISTED = ("gpu", "gpu_price")
"""The settings that may be given once for each card."""

SEARCHED = ("batch", "kv_tokens")
"""The settings that follow from the search, and cannot be given."""


class CapacitySettings(Scenario):
    requests_per_s: float | None = Field(
        None, gt=0, le=1e9, description="The request rate to serve. Default: the peak of --traffic, if any."
    )
    max_time_per_token_ms: float | None = Field(
        None, gt=0, description="A goal for the mean time between a request's tokens."
    )
    max_time_to_first_token_ms: float | None = Field(
        None, gt=0, description="A goal for the mean time to a request's first token."
    )
    gpu_price: float | None = Field(
        None, gt=0, le=1e6, description="Dollars an hour for one GPU. Give one price, or one for each --gpu."
    )


class CardAnswer(Record):
    """The fewest GPUs of one type that serve the rate within the goals. None where no layout does."""

    gpu: str
    best: Fleet | None
    baseline: Fleet | None


class Capacity(Result):
    best: Fleet | None
    """The cheapest fleet that meets the goals. Its draft length is 0 where speculation does not help."""
    baseline: Fleet | None
    """The same without speculation. Both are None with no request rate, and where a goal cannot be met."""
    nearest: Fleet | None
    baseline_nearest: Fleet | None
    """Where a goal cannot be met, these miss it by the least."""
    gpus_at_low_acceptance: int | None
    """What `best`'s card needs if acceptance is at the low end of its range. None if that misses a goal."""
    cards: list[CardAnswer]
    frontier: list[Fleet]
    """Single replicas that no other beats in both speeds: for each card, with speculation and without."""
    requests_per_s: float | None
    traffic: Traffic | None
    method: Method
    drafter: str
    hypothetical: bool
    """The method needs layers that the model does not have."""
    acceptance: Acceptance
    engine_settings: EngineSettings | None
    """For one replica of `best`."""
    working: Working | None = None
    """For one replica of `best`, or else of `nearest`, or else of the frontier's first point."""
    model: str
    scenario: CapacitySettings
    assumptions: list[str]
    warnings: list[str]

    main_table = ("frontier",)

    @property
    def failure(self) -> str | None:
        return "No fleet meets the goal." if self.nearest else None


@takes(CapacitySettings, listed=LISTED, without=SEARCHED)
def capacity(**settings: Any) -> Capacity:
    """The GPUs that a request rate needs within latency goals, with speculation and without.

    Example:
        need = specplan.capacity(
            model="examples/qwen3-32b.json", gpu="h200", prompt_tokens="2k", output_tokens=512,
            requests_per_s=50, max_time_per_token_ms=25,
        )
        print(need.best.gpus, need.baseline.gpus)
    """
    given, inputs = _read_cards(with_deployment(settings))
    notes, cards, drafting = Notes(), [], {}
    for one, card in zip(inputs, given, strict=True):
        setups, plain = each_layout(one)
        setups[0].require_expectation()
        if refusal := setups[0].request_refusal:
            raise SpecplanError(refusal)
        if points := operating_points([*setups, *plain], card.gpu_price, notes):
            cards.append(points)
            drafting[one.profile.name] = setups[0]
    if not cards:
        raise SpecplanError(" ".join(notes.warnings))
    goals, traffic = given[0], inputs[0].traffic
    rate = _request_rate(goals, traffic, notes)
    demand = rate and rate * (cards[0].setups[0].load.output_tokens or 1)

    answers = [_answer(points, goals, demand) for points in cards]
    best = _cheapest_of([answer.best for answer in answers])
    baseline = _cheapest_of([answer.baseline for answer in answers])
    frontier = [
        one
        for points in cards
        for kind in (points.length > 0, points.length == 0)
        for one in points.frontier(kind)
    ]
    nearest = _nearest(cards, goals, demand, plain=False)

    shown = best or nearest or frontier[0]
    points = next(one for one in cards if one.setups[0].profile.name == shown.gpu)
    replica, setup = points.setup_of(shown), drafting[shown.gpu]
    if isinstance(replica, DraftingSetup):
        setup = replica
    else:  # the plan names the method that it passed over
        setup = replace(setup, server=replace(replica.server, drafter=setup.drafter), load=replica.load)
    notes.extend(setup.notes.without("tp"))
    prediction = replica.predict([shown.draft_length])
    working = explain.working(replica, prediction, shown.draft_length)
    moves = influence(replica, prediction, shown.draft_length, on_speed=True)
    caveats.note_memory(replica, working.memory, notes)
    caveats.note_plan(setup, shown.draft_length, notes)
    _note_method(given, notes)
    ranges = [DraftRange(shown.batch, shown.batch, shown.draft_length)]
    lengths = {
        key: getattr(setup.settings(), key) for key in ("context", "prompt_tokens", "output_tokens", "engine")
    }
    return Capacity(
        best=best,
        baseline=baseline,
        nearest=nearest,
        baseline_nearest=_nearest(cards, goals, demand, plain=True),
        gpus_at_low_acceptance=_at_low_acceptance(points, goals, demand) if best else None,
        cards=answers,
        frontier=frontier,
        requests_per_s=rate,
        traffic=traffic,
        method=setup.drafter.method,
        drafter=setup.drafter.description,
        hypothetical=bool(setup.drafter.hypothetical),
        acceptance=explain.acceptance(drafting[shown.gpu].require_expectation(), shown.draft_length),
        engine_settings=engine_settings(setup, ranges, is_schedule=False) if best else None,
        working=working,
        model=setup.target.name,
        scenario=next(
            one for one, read in zip(given, inputs, strict=True) if read.profile.name == shown.gpu
        ).model_copy(update=lengths),
        assumptions=caveats.leading_first(notes, moves).assumptions,
        warnings=notes.warnings,
    )


def _read_cards(settings: dict[str, Any]) -> tuple[list[CapacitySettings], list[Inputs]]:
    """The settings and the inputs for each card. The models and the traffic are read once."""
    gpus, prices = (as_list(settings.pop(key, None)) or [None] for key in LISTED)
    if len(prices) not in (1, len(gpus)):
        raise SpecplanError(
            f"There are {len(prices)} prices, and the number of GPU types is {len(gpus)}: give one "
            "--gpu-price for all of them, or one for each --gpu in the same order."
        )
    for key in SEARCHED:
        if settings.get(key) is not None:
            raise SpecplanError(f"capacity searches the layout and the batch itself: leave out {key}.")
    given: list[CapacitySettings] = []
    cards: list[Inputs] = []
    for gpu, price in zip(gpus, prices * len(gpus), strict=False):
        given.append(CapacitySettings.parse(settings | {"gpu": gpu, "gpu_price": price}))
        read = {key: getattr(cards[0], key) for key in ("target", "draft", "acceptance", "traffic") if cards}
        cards.append(read_inputs(given[-1], published=True, **read))
    if len({card.profile.name for card in cards}) < len(cards):
        raise SpecplanError("Two of the GPUs have the same name: give each --gpu once.")
    scenario = cards[0].scenario
    if scenario.prompt_tokens and not (scenario.output_tokens or scenario.workload or scenario.traffic):
        raise SpecplanError("The number of GPUs depends on the length of a reply: give --output-tokens too.")
    return given, [replace(card, usual_workload=Workload.CHAT) for card in cards]


def _request_rate(goals: CapacitySettings, traffic: Traffic | None, notes: Notes) -> float | None:
    if goals.requests_per_s or traffic is None:
        return goals.requests_per_s
    if traffic.rate_problem:
        raise SpecplanError(f"{traffic.rate_problem} Or give the rate as --requests-per-s.")
    if traffic.peak_requests_per_s and traffic.peak_window_s:
        window = units.seconds(traffic.peak_window_s)
        notes.assume(
            "request-rate", f"Request rate: the traffic's peak, over its busiest {window} (--requests-per-s)."
        )
        return traffic.peak_requests_per_s
    if traffic.requests_per_s:
        notes.warn(
            "request-rate", "The traffic gives only a mean request rate. Give the peak as --requests-per-s."
        )
    return traffic.requests_per_s


def _overshoot(points: OperatingPoints, goals: CapacitySettings) -> Array:
    """Each point's time over the goal that it is furthest from meeting. At most 1 where all are met."""
    return np.maximum(
        1e3 * points.token_s / (goals.max_time_per_token_ms or np.inf),
        1e3 * points.first_token_s / (goals.max_time_to_first_token_ms or np.inf),
    )


def _answer(points: OperatingPoints, goals: CapacitySettings, demand: float | None) -> CardAnswer:
    met = (_overshoot(points, goals) <= 1) & (demand is not None)
    return CardAnswer(
        gpu=points.setups[0].profile.name,
        best=points.cheapest(met, demand),
        baseline=points.cheapest(met & (points.length == 0), demand),
    )


def _cheapest_of(fleets: list[Fleet | None]) -> Fleet | None:
    found = [fleet for fleet in fleets if fleet]
    return min(
        found, key=lambda one: (one.cost_per_million_tokens or one.gpus, one.time_per_token_s), default=None
    )


def _nearest(
    cards: list[OperatingPoints], goals: CapacitySettings, demand: float | None, *, plain: bool
) -> Fleet | None:
    """The fleet that misses the goals by the least. None where some fleet meets them."""
    misses = [np.where(plain & (points.length > 0), np.inf, _overshoot(points, goals)) for points in cards]
    least = min(miss.min() for miss in misses)
    if least <= 1:
        return None
    return _cheapest_of(
        [
            points.cheapest(miss <= least * (1 + TIE), demand)
            for points, miss in zip(cards, misses, strict=True)
        ]
    )


def _at_low_acceptance(points: OperatingPoints, goals: CapacitySettings, demand: float | None) -> int | None:
    expectation = points.setups[0].expectation
    if expectation and expectation.spread:
        low = replace(expectation, curve=expectation.spread[0])
        setups = [replace(one, expectation=low) if one.drafter else one for one in points.setups]
        points = operating_points(setups, points.price, Notes()) or points
    best = _answer(points, goals, demand).best
    return best.gpus if best else None


def _note_method(given: list[CapacitySettings], notes: Notes) -> None:
    notes.assume(
        "headroom",
        "Times are means under a steady load that is spread evenly over the replicas. The count "
        "leaves no spare GPUs for bursts, slow tails or failures: add yours.",
    )
    if len(given) > 1 and given[0].gpu_price is None:
        notes.warn("gpu-price", "With no --gpu-price, the cards are ranked by their count alone.")
