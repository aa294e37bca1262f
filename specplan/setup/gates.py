"""Acceptance that was measured under a gate, and the gate to plan with."""

from dataclasses import replace
from math import ceil, log
from typing import TypeVar

import numpy as np

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.names import Origin, Task, Workload
from specplan.core.notes import Notes
from specplan.setup.setup import Setup
from specplan.setup.typical import typical_for
from specplan.speculation.acceptance import Counted, Expectation, SurvivalCurve, solve_first
from specplan.speculation.gate import LONGEST_GATED, SEARCHED_GATES, Gate, chain
from specplan.speculation.lengths import taken_lengths
from specplan.speculation.load import Load
from specplan.speculation.prediction import predict

_Setup = TypeVar("_Setup", bound=Setup)
_OLD_DEFAULT = 0.75
WORTH_A_CHANGE = 1.05
"""A gate's effect is known less well than a length's, so another gate must gain this much."""
_SHARE_ERROR = 0.08
"""About the error of a predicted accepted share under a gate. Its tails are those of Student's t."""
_DEVIATIONS, _TENTH = np.linspace(-3, 3, 25), 1.28


def as_drafted(setup: Setup, found: Expectation, notes: Notes) -> Expectation:
    """`found` takes a measurement at its word. This is the drafter's own acceptance behind it."""
    assert setup.drafter
    scenario, traits = setup.scenario, setup.drafter.method.traits
    if not traits.always_drafts:
        chance = setup.server.placement.serving.found_chance
        return _when_found(found, chance) if chance else found
    if found.origin is not Origin.MEASURED or not found.depth:
        return found
    measured = setup.inputs.acceptance
    if measured and measured.gates:
        return replace(found, curve=replace(found.curve, gates=_counts(measured)))
    if not (p_min := _measured_gate(setup)):
        return found

    gate, depth = (setup.server.gate or Gate()).of(setup.drafter.method, p_min), ceil(found.depth)
    replays, fade = bool(setup.server.gate and setup.drafter.replay_s), found.curve.fade

    def totals(curve: SurvivalCurve) -> list[float]:
        return [float(one.sum()) for one in chain(curve, gate, depth)]

    def behind(curve: SurvivalCurve) -> SurvivalCurve:
        def a_step(trial: SurvivalCurve) -> float:
            """The engine counts a replay as one more step, with one more token."""
            _, accepted, rejected = totals(trial)
            return accepted / (1 + replays * rejected)

        return solve_first(SurvivalCurve(0, fade), a_step, float(curve.survival(depth).sum()))

    text = f"The acceptance is taken to be measured with p-min {p_min:g} (--accept-p-min)."
    has_length = scenario.accept_length or scenario.accept_rates or (measured and measured.accept_length)
    usual = typical_for(scenario, setup.drafter.method, setup.target, setup.spec.draft, None, setup.context)
    if has_length or not usual:
        curve = behind(found.curve)
        spread = found.spread and (behind(found.spread[0]), behind(found.spread[1]))
    else:
        # A gate passes only likely tokens, whatever the drafter, so their share only shifts what is typical.
        firsts = usual.median ** (log(usual.low) / log(usual.high)) ** (-_DEVIATIONS / 2 / _TENTH)
        shares = np.array(
            [accepted / kept for kept, accepted, _ in (totals(SurvivalCurve(one, fade)) for one in firsts)]
        )
        misses = (shares - found.curve.survival(depth).mean()) / _SHARE_ERROR
        weights = np.exp(-(_DEVIATIONS**2) / 2) / (1 + misses**2 / 4) ** 2.5
        below = (weights.cumsum() - weights / 2) / weights.sum()
        low, curve, high = (
            SurvivalCurve(float(one), fade) for one in np.interp((0.1, 0.5, 0.9), below, firsts)
        )
        spread = (low, high)
        text += " An accepted share says little under a gate: --accept-length or the server's log says more."
    notes.assume("gated-acceptance", text)
    return replace(found, curve=curve, spread=spread, p_min=p_min)


def _counts(measured: MeasuredAcceptance) -> tuple[Counted, ...]:
    def a_step(counts: list[int], steps: list[int]) -> tuple[float, ...]:
        return tuple(count / max(taken, 1) for count, taken in zip(counts, steps, strict=True))

    return tuple(
        sorted(
            Counted(one.p_min, a_step(one.drafted, one.steps), a_step(one.accepted, one.steps))
            for one in measured.gates
        )
    )


def _measured_gate(setup: Setup) -> float:
    """The source's own, the given one, the running server's, or for the user's own figure the plan's."""
    scenario, measured = setup.scenario, setup.inputs.acceptance
    now = scenario.deployed and scenario.deployed.speculation
    if measured and not measured.gated_length and scenario.accept_p_min is None and not (now and now.p_min):
        return 0
    stated = (measured and measured.p_min, scenario.accept_p_min, now and now.p_min, scenario.p_min)
    if (p_min := next((one for one in stated if isinstance(one, int | float)), None)) is not None:
        return p_min
    return _OLD_DEFAULT if measured else 0


def _when_found(found: Expectation, chance: float) -> Expectation:
    """The same tokens a step, from fewer and better drafts: a step with no match verifies nothing."""

    def in_fewer_steps(curve: SurvivalCurve) -> SurvivalCurve:
        if curve.drafting_share < 1 or not 0 < curve.survival(1)[0] < chance:
            return curve
        depth, drafts = ceil(found.depth or LONGEST_GATED), SurvivalCurve(chance, curve.fade)
        share = float(curve.survival(depth).sum() / drafts.survival(depth).sum())
        return replace(drafts, drafting_share=share) if share < 1 else curve

    if found.drafting_share_known and (found.origin is Origin.MEASURED or not found.spread):
        return found  # a counted share, or an alpha
    spread = found.spread and (in_fewer_steps(found.spread[0]), in_fewer_steps(found.spread[1]))
    return replace(found, curve=in_fewer_steps(found.curve), spread=spread)


def with_best_gate(setup: _Setup) -> _Setup:
    """A server has one gate for every load and length, so it is that of one request's best plan.

    The measured length, if it is given, keeps the measured gate. An alpha says nothing of confidence.
    """
    scenario, expectation = setup.scenario, setup.expectation
    if not (setup.server.gate and expectation):
        return setup
    if not scenario.lookup_share and (scenario.workload is Workload.AGENT or scenario.task is Task.CODE):
        setup.notes.assume(
            "lookup",
            "If replies repeat their context, as edits do, a stacked lookup gains more (--lookup-share).",
        )
    if scenario.p_min is not None or scenario.alpha is not None:
        return setup
    now = scenario.deployed.speculation if scenario.deployed and scenario.deployed.keeps_drafter else None
    chosen = held = (now and now.p_min) or expectation.p_min
    if scenario.draft_length is None or scenario.draft_length != expectation.depth:
        load, lengths = Load(batch=1, context=setup.context), taken_lengths(setup.server, LONGEST_GATED)

        def gain(p_min: float) -> float:
            prediction = predict(setup.with_gate(p_min).server, load, lengths, expectation)
            speedup = float(prediction.decode_speedup[prediction.best()])
            return speedup * (WORTH_A_CHANGE if p_min == held else 1)

        chosen = max(dict.fromkeys((chosen, 0.0, *SEARCHED_GATES)), key=gain)
    if chosen and not expectation.curve.gates and chosen != expectation.p_min:
        setup.notes.assume(
            "gate",
            f"What p-min {chosen:g} cuts follows published runs, and drafters differ (--p-min). "
            "`specplan acceptance --replies` counts a draft model's own.",
        )
    return setup.with_gate(chosen)
