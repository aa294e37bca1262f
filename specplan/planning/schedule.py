"""The best draft length for each range of batch sizes, and how that changes with the context."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from pydantic import Field

from specplan.core.keywords import takes
from specplan.core.methods import Method
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.records import Record, Result
from specplan.core.setting_types import Count
from specplan.core.settings import ARRIVAL_KEYS, Scenario
from specplan.core.traffic import Traffic
from specplan.engines.plan import DraftRange, EngineSettings
from specplan.engines.table import get_engine
from specplan.planning import caveats, explain
from specplan.planning.ceiling import attention_tile
from specplan.planning.dynamic import DynamicGain, dynamic_gain
from specplan.planning.engine_settings import engine_settings
from specplan.planning.ranges import smooth_choices
from specplan.planning.recommendation import Acceptance, Interval
from specplan.setup.inputs import read_inputs, with_deployment
from specplan.setup.resolve import deploy, guess_at
from specplan.setup.setup import DraftingSetup

_MAPPED_CONTEXTS = 8
_LONGEST_MAPPED = 131_072
_DYNAMIC_BATCHES = (1, 8, 32, 128)
_NEVER = 1e-9
"""The merit of a length that the engine does not take."""
_LARGEST_BATCH = 4096


class ScheduleSettings(Scenario):
    takes_arrivals = False

    max_batch: Count = Field(256, ge=1, le=_LARGEST_BATCH, description="The largest batch to plan for.")
    max_time_per_token_ms: float | None = Field(
        None, gt=0, description="A latency goal. Adds the largest batch that meets it."
    )
    dynamic: bool = Field(False, description="Also simulate choosing each sequence's depth every round.")


class Range(Record):
    min_batch: int
    max_batch: int
    draft_length: int


class Point(Record):
    """One batch size, at the schedule's length for it."""

    batch: int
    draft_length: int
    speedup: float
    """With a request's shape, every speed here counts prefill."""
    decode_speedup: float | None = None
    tokens_per_s_per_user: float
    """Of the requests that run. Past a full cache, the others queue."""
    baseline_tokens_per_s_per_user: float
    tokens_per_s: float
    baseline_tokens_per_s: float
    time_to_first_token_s: float | None = None
    fits: bool


class ContextPlan(Record):
    context: int
    ranges: list[Range]
    points: list[Point]
    kv_batch: int
    """The most sequences whose cache fits beside the drafter."""
    baseline_kv_batch: int


class LatencyGoal(Record):
    """The largest batches that meet the goal and fit in memory: 0 where none does."""

    max_time_per_token_s: float
    max_batch: int
    baseline_max_batch: int


class Schedule(ContextPlan, Result):
    """Its own ranges and points are at the scenario's context."""

    contexts: list[ContextPlan]
    latency_goal: LatencyGoal | None
    chat_speedup: float | None = None
    """With no shape: what the last of `points` that drafts and fits would gain on the `chat` workload."""
    speedup_range: Interval | None = None
    """The 80% range of that point's `speedup`."""
    dynamic: list[DynamicGain]
    method: Method
    drafter: str
    p_min: float = 0.0
    """The gate, under which each length is the longest draft."""
    hypothetical: bool = False
    """The method needs layers that the model does not have."""
    acceptance: Acceptance
    engine_settings: EngineSettings | None
    traffic: Traffic | None = None
    model: str
    gpu: str
    gpus: int | None = None
    tp: int
    scenario: ScheduleSettings
    assumptions: list[str]
    warnings: list[str]

    main_table = ("points",)

    @property
    def failure(self) -> str | None:
        if not self.kv_batch:
            return "This setup does not fit in memory."
        goal = self.latency_goal
        return (
            "No batch meets the goal." if goal and not (goal.max_batch or goal.baseline_max_batch) else None
        )


class _Sweep:
    """Every batch size at one context, each at its range's length."""

    def __init__(self, setup: DraftingSetup, max_batch: int, context: int) -> None:
        self.context = context
        if context != setup.context and setup.require_expectation().guessed:
            setup = replace(setup, expectation=guess_at(setup, context))
        setup = setup.with_load(batch=np.arange(1.0, max_batch + 1), context=context)
        self._prediction = setup.predict(setup.lengths())
        merit = self._prediction.merit
        if not self._prediction.fits.all():
            # An engine looks a length up by the batch that runs, and shorter requests let a larger one run.
            merit = np.minimum(merit, setup.with_load(all_run=True).predict(setup.lengths()).merit)
        allowed = self._prediction.taken | np.equal(self._prediction.lengths, 0)
        self._choices = smooth_choices(np.where(allowed, merit, _NEVER))
        self.lengths = [self._prediction.lengths[choice] for choice in self._choices]
        drafted = self._prediction.verified[max(self._choices)] - 1
        self.kv_batch, self.baseline_kv_batch = (
            int(server.memory.sequences(context, extra) / setup.load.streams)
            for server, extra in ((setup.server, drafted), (setup.server.plain, 0))
        )

    def plan(self, batches: list[int]) -> ContextPlan:
        ranges: list[Range] = []
        for length, run in groupby(self.lengths):
            start = ranges[-1].max_batch if ranges else 0
            ranges.append(Range(min_batch=start + 1, max_batch=start + len(list(run)), draft_length=length))
        return ContextPlan(
            context=self.context,
            ranges=ranges,
            points=[self._point(batch) for batch in batches],
            kv_batch=self.kv_batch,
            baseline_kv_batch=self.baseline_kv_batch,
        )

    def _point(self, batch: int) -> Point:
        prediction, served = self._prediction, self._prediction.served
        planned, plain = (batch - 1, self._choices[batch - 1]), (batch - 1, 0)
        return Point(
            batch=batch,
            draft_length=self.lengths[batch - 1],
            speedup=prediction.speedup[planned],
            decode_speedup=prediction.decode_speedup[planned],
            tokens_per_s_per_user=1 / served.time_per_token_s[planned],
            baseline_tokens_per_s_per_user=1 / served.time_per_token_s[plain],
            tokens_per_s=served.tokens_per_s[planned],
            baseline_tokens_per_s=served.tokens_per_s[plain],
            time_to_first_token_s=served.time_to_first_token_s[planned] if served.requests else None,
            fits=bool(prediction.runs[planned] and served.cached[planned] <= self.kv_batch),
        )

    def speedup_range(self, batch: int) -> Interval:
        low, high = (end[batch - 1, self._choices[batch - 1]] for end in self._prediction.speedup_range)
        return low, high

    def goal(self, limit_s: float) -> LatencyGoal:
        prediction, rows = self._prediction, range(len(self.lengths))
        met = prediction.runs & (prediction.served.time_per_token_s <= limit_s)
        planned = (met & (prediction.served.cached <= self.kv_batch))[rows, self._choices]
        # The batch varies under load, so every smaller one must meet the goal too.
        return LatencyGoal(
            max_time_per_token_s=limit_s,
            max_batch=int(planned.cumprod().sum()),
            baseline_max_batch=int(met[:, 0].cumprod().sum()),
        )


@takes(ScheduleSettings, without=ARRIVAL_KEYS)
def schedule(**settings: Any) -> Schedule:
    """The best draft length for each range of batch sizes.

    Example:
        plan = specplan.schedule(model="examples/qwen3-32b.json", method="eagle3", gpu="h200")
        print([(one.max_batch, one.draft_length) for one in plan.ranges])
    """
    given = ScheduleSettings.parse(with_deployment(settings))
    if (
        given.deployed
        and (most := given.deployed.limits.max_requests)
        and "max_batch" not in given.model_fields_set
    ):
        given = given.model_copy(update={"max_batch": min(most, _LARGEST_BATCH)})
    usual_workload = Workload.CHAT if given.max_time_per_token_ms else None
    inputs = replace(read_inputs(given, published=True), usual_workload=usual_workload)
    if inputs.may_drop_tree:
        inputs = inputs.changed(tree_tokens=None)
        inputs.notes.assume("tree", "A chain replaces the server's tree, which cannot follow a schedule.")
    setup = deploy(inputs, needs_method=True)
    expectation = setup.require_expectation()
    doublings = sorted({*(2**power for power in range(given.max_batch.bit_length())), given.max_batch})
    sweep = _Sweep(setup, given.max_batch, setup.context)
    plan, longest = sweep.plan(doublings), max(sweep.lengths)

    notes = setup.notes.copy()
    _note_limits(setup, plan, given.max_batch, notes)
    _note_settings(given, notes)
    caveats.note_plan(setup, longest, notes)
    caveats.note_tile(setup, attention_tile(setup), notes)
    ranges = [DraftRange(one.min_batch, one.max_batch, one.draft_length) for one in plan.ranges]
    drafting = [one for one in plan.points if one.draft_length and one.fits][-1:] or plan.points
    simulated = [batch for batch in _DYNAMIC_BATCHES if given.dynamic and batch <= given.max_batch]
    return Schedule(
        **dict(plan),
        contexts=[_Sweep(setup, given.max_batch, one).plan(doublings) for one in _contexts(setup)],
        latency_goal=sweep.goal(given.max_time_per_token_ms / 1e3) if given.max_time_per_token_ms else None,
        chat_speedup=explain.chat_speedup(setup.with_load(batch=drafting[0].batch), drafting[0].draft_length),
        speedup_range=sweep.speedup_range(drafting[0].batch),
        dynamic=[dynamic_gain(setup, batch) for batch in simulated],
        method=setup.drafter.method,
        drafter=setup.drafter.description,
        p_min=setup.server.p_min if longest else 0,
        hypothetical=bool(setup.drafter.hypothetical),
        acceptance=explain.acceptance(expectation, longest),
        engine_settings=engine_settings(setup, ranges, is_schedule=True),
        traffic=setup.inputs.traffic,
        model=setup.target.name,
        gpu=setup.profile.name,
        gpus=setup.layout.gpus,
        tp=setup.layout.tp,
        scenario=given.model_copy(update=dict(setup.settings())),
        assumptions=caveats.leading_first(notes).assumptions,
        warnings=notes.warnings,
    )


def _contexts(setup: DraftingSetup) -> list[int]:
    """Powers of two up to the model's limit, and the scenario's own context in place of the nearest."""
    longest = max(min(setup.target.max_positions or _LONGEST_MAPPED, _LONGEST_MAPPED), setup.context)
    contexts = [2**power for power in range(5, longest.bit_length())][-_MAPPED_CONTEXTS:] or [longest]
    nearest = min(contexts, key=lambda context: abs(np.log(context / setup.context)))
    return sorted({*contexts} - {nearest} | {setup.context})


def _note_settings(given: ScheduleSettings, notes: Notes) -> None:
    if given.batch > 1:
        notes.warn(
            "unused-setting",
            f"This schedule covers batches 1 to {given.max_batch} (--max-batch). "
            f"batch = {given.batch} only says what the default tp must hold.",
        )


def _note_limits(setup: DraftingSetup, plan: ContextPlan, max_batch: int, notes: Notes) -> None:
    if plan.kv_batch == 0 or setup.layout.uses_host:
        caveats.note_memory(setup, explain.memory(setup, setup.predict([1]), 0), notes)
    engine = get_engine(setup.engine)
    if 0 < plan.kv_batch < max_batch:
        remedy = "--kv-dtype q8_0" if engine.reads_gguf else "A larger --tp or --kv-dtype fp8"
        notes.warn(
            "cache-full",
            f"Above batch {plan.kv_batch:,} ({plan.baseline_kv_batch:,} without the drafter) the KV "
            f"cache is full and requests queue. {remedy} makes room.",
        )
    if (most := setup.server.max_speculative_batch) and max_batch > most:
        notes.warn("engine-batch-limit", f"{engine.title} speculates at batch {most} only.")
    stops = len({one.draft_length > 0 for one in plan.ranges}) > 1
    if stops and engine.drafts_at_zero_length and setup.drafter.held:
        notes.assume(
            "zero-length",
            f"Length 0 is costed as a plain step, but {engine.title} still runs the drafter once in each "
            "such step, to keep its cache up to date.",
        )
