"""How many GPUs a load needs, with speculation and without."""

import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from specplan.core import units
from specplan.core.errors import SpecplanError
from specplan.core.inline_config import InlineConfig
from specplan.core.keywords import takes
from specplan.core.methods import Method
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.records import Record, Result
from specplan.core.setting_types import InlineProfile, Share, as_list
from specplan.core.settings import Scenario
from specplan.core.traffic import Traffic
from specplan.engines.plan import EngineSettings
from specplan.planning import caveats, explain
from specplan.planning.engine_settings import settings_at
from specplan.planning.fleets import Fleet, Goals, Search
from specplan.planning.influence import influence
from specplan.planning.recommendation import Acceptance, Working
from specplan.planning.savings import Saving, savings
from specplan.setup.inputs import Inputs, read_inputs, with_deployment
from specplan.setup.resolve import each_layout
from specplan.setup.setup import DraftingSetup
from specplan.speculation.arrivals import USUAL_HEADROOM
from specplan.speculation.prediction import TIE

LISTED = ("gpu", "gpu_price")
"""The settings that may be given once for each card."""

SEARCHED = ("batch", "kv_tokens")
"""The settings that follow from the search, and cannot be given."""
_SETTLED = ("context", "prompt_tokens", "output_tokens", "cached_share", "engine")


def _percentile(value: Any) -> float:
    """As people write it: 99, p99 or 99%."""
    text = str(value).strip().lower().removeprefix("p").removesuffix("%")
    if not (re.fullmatch(r"\d+(\.\d+)?", text) and 50 <= float(text) <= 99.9):
        raise ValueError("it should be from 50 to 99.9, such as 99")
    return float(text)


class CapacitySettings(Scenario):
    requests_per_s: float | None = Field(
        None, gt=0, le=1e9, description="The request rate to serve. Default: the peak of --traffic, if any."
    )
    max_time_per_token_ms: float | None = Field(
        None, gt=0, description="A goal for the time between a request's tokens."
    )
    max_time_to_first_token_ms: float | None = Field(
        None, gt=0, description="A goal for the time to a request's first token."
    )
    percentile: Annotated[float, BeforeValidator(_percentile)] | None = Field(
        None, description="The percentile of the requests that the goals are for, as 99. Default: the mean."
    )
    headroom: Share = Field(
        USUAL_HEADROOM, ge=0, le=0.95, description="Share of a replica's greatest rate that is kept spare."
    )
    gpu_price: float | None = Field(
        None, gt=0, le=1e6, description="Dollars an hour for one GPU. Give one price, or one for each --gpu."
    )


class CardAnswer(Record):
    """The fewest GPUs of one type that serve the rate within the goals. None where no layout does."""

    gpu: str
    gpu_price: float | None = None
    best: Fleet | None
    baseline: Fleet | None
    tied: bool = False
    """It costs the same as the cheapest card, as far as we can tell. That card is then tied too."""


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
    savings: list[Saving] = []
    """Changes that need fewer GPUs than `best`, or that meet a goal which is missed. The best comes first."""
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
    command: str | None = None
    """The specplan command that gives this result. None where a model or a GPU was a Python object."""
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
    notes, goals = Notes(), _goals(given[0])
    cards = [card for one, read in zip(given, inputs, strict=True) if (card := _search(one, read, notes))]
    if not cards:
        raise SpecplanError(" ".join(notes.warnings))
    traffic = inputs[0].traffic
    rate = _request_rate(given[0], traffic, notes)

    answers = _with_ties([card.answer(rate, goals) for card in cards])
    best = _cheapest_of(answer.best for answer in answers)
    baseline = _cheapest_of(answer.baseline for answer in answers)
    searches = [search for card in cards for search in (card.drafting, card.plain)]
    frontier = [one for search in searches for one in search.frontier(goals)]
    nearest = None if best else _nearest(searches, rate, goals)

    shown = best or nearest or frontier[0]
    card = next(one for one in cards if one.usual.profile.name == shown.gpu)
    replica = (card.drafting if shown.draft_length or not card.plain.replicas else card.plain).setup_of(shown)
    prediction = replica.predict([shown.draft_length])
    replica = explain.settled(replica, prediction, shown.draft_length)
    if isinstance(replica, DraftingSetup):
        setup = replica
    else:  # the plan names the method that it passed over
        setup = replace(
            card.usual, server=replace(replica.server, drafter=card.usual.drafter), load=replica.load
        )
    notes.extend(setup.notes.without("tp"))
    working = explain.working(replica, prediction, shown.draft_length)
    moves = influence(replica, prediction, shown.draft_length, on_speed=True)
    caveats.note_memory(replica, working.memory, notes)
    caveats.note_plan(setup, shown.draft_length, notes)
    tail_goal = given[0].percentile and given[0].max_time_to_first_token_ms
    caveats.note_spread(setup, notes, has_goal=bool(tail_goal))
    caveats.note_request_limit(replica, prediction, shown.draft_length, notes)
    _note_method(given, setup, notes)
    if shown.draft_length and card.usual.server.tree_tokens and not shown.tree_tokens:
        notes.warn("tree", "The fleet drafts a chain in place of your tree. To keep it, give --tree-tokens.")
    settled = {key: getattr(setup.settings(), key) for key in _SETTLED}
    expectation = (setup if shown.draft_length else card.usual).require_expectation()
    return Capacity(
        best=best,
        baseline=baseline,
        nearest=nearest,
        baseline_nearest=None if baseline else _nearest([one.plain for one in cards], rate, goals),
        gpus_at_low_acceptance=card.count_at_low_acceptance(rate, goals) if best and rate else None,
        cards=answers,
        savings=savings(card.inputs, card.usual, rate, goals, best.gpus if best else None) if rate else [],
        frontier=frontier,
        requests_per_s=rate,
        traffic=traffic,
        method=setup.drafter.method,
        drafter=setup.drafter.description,
        hypothetical=bool(setup.drafter.hypothetical),
        acceptance=explain.acceptance(expectation, shown.draft_length),
        engine_settings=settings_at(setup, prediction, shown.draft_length) if best else None,
        working=working,
        model=setup.target.name,
        scenario=card.given.model_copy(update=settled),
        command=_command(given),
        assumptions=caveats.leading_first(notes, moves).assumptions,
        warnings=notes.warnings,
    )


@dataclass(frozen=True)
class _Card:
    given: CapacitySettings
    inputs: Inputs
    usual: DraftingSetup
    """The first layout that starts with the drafter."""
    drafting: Search
    plain: Search

    @cached_property
    def _accepting_less(self) -> Search:
        return self.drafting.accepting_less()

    def count_at_low_acceptance(self, rate: float, goals: Goals) -> int | None:
        plain = self.plain.count(rate, goals)
        return self._accepting_less.count(rate, goals, most=plain or math.inf) or plain

    def answer(self, rate: float | None, goals: Goals) -> CardAnswer:
        best = baseline = None
        if rate and (baseline := self.plain.cheapest(rate, goals)):
            baseline = self._with_range(baseline, rate, goals)
        if rate and (best := self.drafting.cheapest(rate, goals)):
            ahead = baseline is None or (best.draft_length and best.gpus <= baseline.gpus)
            best = self._with_range(best, rate, goals) if ahead else None
        return CardAnswer(
            gpu=self.usual.profile.name,
            gpu_price=self.given.gpu_price,
            best=best or baseline,
            baseline=baseline,
        )

    def _with_range(self, fleet: Fleet, rate: float, goals: Goals) -> Fleet:
        """The search again with every time shorter and longer by our error, and at low acceptance."""
        searches = [self.drafting, self.plain] if fleet.draft_length else [self.plain]

        def count(slower: float) -> int | None:
            return min(
                filter(None, (one.count(rate, goals, slower=slower) for one in searches)), default=None
            )

        error = math.exp(self.usual.server.errors.time)
        slow, rejected = (
            count(error),
            self.count_at_low_acceptance(rate, goals) if fleet.draft_length else fleet.gpus,
        )
        high = None
        if slow and rejected:  # independent errors add as squares
            both = math.hypot(math.log(slow / fleet.gpus), math.log(rejected / fleet.gpus))
            high = round(fleet.gpus * math.exp(both))
        return fleet.model_copy(
            update={"gpus_range": (min(count(1 / error) or fleet.gpus, fleet.gpus), high)}
        )


def _search(given: CapacitySettings, inputs: Inputs, notes: Notes) -> _Card | None:
    """None, with a warning, where no layout holds one request."""
    setups, plain = each_layout(inputs)
    setups[0].require_expectation()
    if refusal := setups[0].request_refusal:
        raise SpecplanError(refusal)
    card = _Card(
        given, inputs, setups[0], Search.of(setups, given.gpu_price), Search.of(plain, given.gpu_price)
    )
    if card.drafting.replicas or card.plain.replicas:
        return card
    largest = max(plain, key=lambda one: one.layout.gpus)
    notes.warn(
        "weights-too-large",
        f"{largest.target.name} and one request of {largest.context:,} tokens do not fit on "
        f"{largest.layout.gpus} × {largest.profile.name}. Quantise it (--weight-dtype), raise "
        "--tp or choose a larger GPU.",
    )
    return None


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
        cards.append(read_inputs(given[-1], published=True, one_card=False, **read))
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


def _goals(given: CapacitySettings) -> Goals:
    token_ms, first_token_ms = given.max_time_per_token_ms, given.max_time_to_first_token_ms
    return Goals(
        (token_ms or math.inf) / 1e3, (first_token_ms or math.inf) / 1e3, given.percentile, given.headroom
    )


def _cost(fleet: Fleet) -> float:
    return fleet.cost_per_month or fleet.gpus


def _cheapest_of(fleets: Iterable[Fleet | None]) -> Fleet | None:
    return min(filter(None, fleets), key=lambda one: (_cost(one), one.time_per_token_s), default=None)


def _with_ties(answers: list[CardAnswer]) -> list[CardAnswer]:
    """Two cards tie if the cost of either lies in the range of the other's."""
    best = _cheapest_of(answer.best for answer in answers)

    def holds(fleet: Fleet, other: Fleet) -> bool:
        low, high = fleet.gpus_range or (fleet.gpus, fleet.gpus)
        return low <= round(_cost(other) / _cost(fleet) * fleet.gpus, 6) <= (high or math.inf)

    tied = [bool(best and one.best and (holds(best, one.best) or holds(one.best, best))) for one in answers]
    return [
        one.model_copy(update={"tied": it and sum(tied) > 1}) for one, it in zip(answers, tied, strict=True)
    ]


def _nearest(searches: list[Search], rate: float | None, goals: Goals) -> Fleet | None:
    """The fleet that misses the goals by the least. None where some fleet meets them."""
    misses = (search.least_overshoot(rate, goals) for search in searches)
    least, replica = min(misses, key=lambda pair: pair[0])
    if least <= 1 or replica is None:
        return None
    eased = goals.eased(least * (1 + TIE))
    return _cheapest_of(search.cheapest(rate, eased) for search in searches) if rate else replica


def _command(given: list[CapacitySettings]) -> str | None:
    if any(isinstance(value, InlineConfig | InlineProfile) for one in given for _, value in one):
        return None
    cards = [one.model_dump(mode="json", exclude_defaults=True, exclude_none=True) for one in given]
    words = ["specplan", "capacity"]
    for key, value in cards[0].items():
        values = [card[key] for card in cards] if key in LISTED else value if key == "deployment" else [value]
        for one in values:
            text = ",".join(map(str, one)) if isinstance(one, list) else str(one)
            words += [
                f"--{key.replace('_', '-')}",
                *([] if one is True else [text.removesuffix(".0") if isinstance(one, float) else text]),
            ]
    return shlex.join(words)


def _note_method(given: list[CapacitySettings], setup: DraftingSetup, notes: Notes) -> None:
    goals, cached = given[0], setup.load.cached_share
    routing = ", each to the replica that holds its prefix" if cached else ""
    notes.assume(
        "headroom",
        f"Requests arrive at random{routing}. No replica is above {1 - goals.headroom:.0%} of what it can "
        "carry (--headroom), and none is spare for a failure.",
    )
    traffic = setup.inputs.traffic
    if (
        goals.cached_share is None
        and not setup.notes.has("workload")
        and not (traffic and traffic.cached_share is not None)
    ):
        notes.assume(
            "no-hits", "No prompt hits the prefix cache. Hits can save most of the GPUs (--cached-share)."
        )
    if goals.percentile and not (goals.max_time_per_token_ms or goals.max_time_to_first_token_ms):
        notes.warn(
            "unused-setting", "percentile changes no count without a goal, such as --max-time-per-token-ms."
        )
    if len(given) > 1 and goals.gpu_price is None:
        notes.warn("gpu-price", "With no --gpu-price, the cards are ranked by their count alone.")
