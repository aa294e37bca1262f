"""The acceptance to plan with: given, measured, or typical of the method."""

import math
from dataclasses import replace

import numpy as np

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import Origin
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.table import get_engine
from specplan.models.architecture import Architecture
from specplan.setup.typical import context_text, guess, reach_of, typical_for
from specplan.speculation.acceptance import (
    Expectation,
    Spread,
    SurvivalCurve,
    shifted,
    solve_first,
    through_accept_length,
    through_points,
    through_positions,
)
from specplan.speculation.tree import best_tree
from specplan.speculation.typical import Typical

_SUSPECT_ACCEPT_LENGTH = 1.2
_FAR_BELOW = 3
"""The power of the typical range's low end below which no published drafter lies."""
_DEAD_POSITION = 0.1
_SURE_COUNT = 5
_SUSPECT_SHARE = 0.95
_NEARLY_EVERY_STEP = 0.8
"""A log's count of steps includes the prefills, so it gives even a constant drafter a share below 1."""
_LOW_DRAFTING_SHARE = 0.1
"""The share of steps with a draft at the low end of the range, where the source does not give it."""
_MANY_ROUNDS = 1000
"""From here on, the sampling error is small beside the other errors of a prediction."""
_STANDARD_ERRORS = 1.28 * math.sqrt(2)
"""For an 80% range. The rounds of one reply are alike, so we count two of them as one."""


def expect(
    scenario: Scenario,
    method: Method,
    measured: MeasuredAcceptance | None,
    notes: Notes,
    *,
    target: Architecture | None = None,
    draft: Architecture | None = None,
    listed: str | None = None,
    context: int = 0,
) -> Expectation | None:
    """None when nothing was given and nothing is published."""
    if scenario.tree_tokens and not (measured and measured.rank_shares):
        notes.assume(
            "tree-acceptance",
            "How often a drafter's second and later choices are right is assumed from its first. "
            "`specplan acceptance` measures this.",
        )
    measured = _given(scenario) or measured
    if measured and not _is_real(measured := _of_method(measured, method, notes), notes):
        measured = None
    if scenario.task and (measured or scenario.alpha is not None):
        notes.warn("unused-setting", "task selects a typical acceptance, so it does nothing beside your own.")
    if scenario.alpha is not None:
        return Expectation(
            SurvivalCurve(scenario.alpha), Origin.ASSUMED, f"alpha = {scenario.alpha:g}, as given"
        )
    typical = typical_for(scenario, method, target, draft, listed, context)
    past_training = context_text(reach_of(method, target, draft, listed), context)
    if measured:
        found = _from_measurement(scenario, method, measured, typical, past_training, notes)
        return replace(found, looks_broken=notes.has("broken-setup"))
    if typical and past_training:
        notes.assume("acceptance-context", past_training)
    return guess(scenario, method, typical, target, listed, notes) if typical else None


def _given(scenario: Scenario) -> MeasuredAcceptance | None:
    """The user's own figure. Engines count theirs over the steps that had a draft, so its share is open."""
    if scenario.accept_length is not None:
        given = MeasuredAcceptance(source="the given accept length", accept_length=scenario.accept_length)
    elif scenario.accept_rates is not None:
        given = MeasuredAcceptance(source="the given accept rates", per_position=list(scenario.accept_rates))
    elif scenario.accepted_share is not None:
        given = MeasuredAcceptance(
            source="the given accepted share", accepted_per_drafted=scenario.accepted_share
        )
    else:
        return None
    return given.model_copy(update={"drafting_share_known": False})


def _is_real(measured: MeasuredAcceptance, notes: Notes) -> bool:
    if measured.on_random_tokens:
        figure = f" of {measured.accept_length:.2f}" if measured.accept_length else ""
        notes.warn(
            "random-tokens",
            f"The accept length{figure} was measured on random tokens, so it is not used. It says nothing of "
            "real text: measure on your own prompts, and keep only that run in the file.",
        )
    return not measured.on_random_tokens


def _setup_fault(
    curve: SurvivalCurve, depth: float, rounds: int | None, typical: Typical | None
) -> str | None:
    """The sign, if there is one, that a trained drafter is not running as it was trained to."""
    first, second = curve.survival(2)
    accept_length = curve.accept_lengths(math.ceil(depth))[-1]
    counted = first**3 * (rounds or math.inf) > _SURE_COUNT  # even a weak drafter gets so many second tokens
    if depth >= 2 and len(curve.measured) >= 2 and counted and second < _DEAD_POSITION * first**2:
        return f"{first:.0%} of first tokens are accepted, and {'almost ' * bool(second)}none after them"
    if accept_length < _SUSPECT_ACCEPT_LENGTH:
        return f"An accept length of {accept_length:.2f} is near 1"
    if typical and first < typical.low**_FAR_BELOW:
        return f"Only {first:.0%} of first tokens are accepted, where {typical.median:.0%} is typical"
    return None


def _note_fault(
    sign: str, typical: Typical | None, depth: float, past_training: str | None, notes: Notes
) -> None:
    cause = (
        "Check that it was trained for this target, the chat template, and that the engine loads it whole."
    )
    if past_training:
        cause = f"{past_training} If it fails on short prompts too, {cause[0].lower()}{cause[1:]}"
    elif typical:
        usual = SurvivalCurve(typical.median, typical.fade).accept_lengths(math.ceil(depth))[-1]
        cause += f" A working one gives about {usual:.1f} tokens a round here."
    notes.warn("broken-setup", f"{sign}: that points to a setup fault, not a weak drafter. {cause}")


def _of_method(measured: MeasuredAcceptance, method: Method, notes: Notes) -> MeasuredAcceptance:
    """The figures of the planned method, where the source names its drafters."""
    logged = {one.method: one for one in (*measured.others, measured)}
    if method in logged:
        return logged[method]
    # SGLang runs MTP under the name EAGLE, and older releases of vLLM run EAGLE-3 under it.
    if (other := measured.method) and other is not Method.EAGLE:
        notes.warn(
            "acceptance-method",
            f"The acceptance was measured with {other}, but this plan is for {method}: check --method.",
        )
    return measured


def _from_measurement(
    scenario: Scenario,
    method: Method,
    measured: MeasuredAcceptance,
    typical: Typical | None,
    past_training: str | None,
    notes: Notes,
) -> Expectation:
    if measured.rounds_assumed and not method.traits.always_drafts:
        raise SpecplanError(
            f"{measured.source} shows {measured.accept_length:.2f} tokens a step, but not how long the "
            f"{method} drafts were, so no other length can be predicted. Give the length that the server "
            "ran with as accept_length_at (--accept-length-at)."
        )
    notes.warn("acceptance-source", *measured.warnings)
    if measured.lookup_of and scenario.engine not in (None, measured.lookup_of):
        notes.warn(
            "acceptance-engine",
            f"The replies were replayed as {get_engine(measured.lookup_of).title} matches text, and each "
            f"engine has its own rule. Run `specplan acceptance` again with --engine {scenario.engine}.",
        )
    fade = typical.fade if typical else 1.0
    curve, depth, accept_length = _measured_curve(scenario, measured, fade, notes)
    if not method.traits.copies_text and (sign := _setup_fault(curve, depth, measured.rounds, typical)):
        _note_fault(sign, typical, depth, past_training, notes)
    share = measured.drafting_share
    if method.traits.always_drafts and measured.gated_length:
        return _from_gated(measured, measured.gated_length, accept_length, fade)
    if measured.rounds and depth >= 2 and accept_length - 1 > _SUSPECT_SHARE * depth:
        notes.warn(
            "high-acceptance",
            f"An accept length of {accept_length:.2f} at draft length {depth:.3g} means that nearly every "
            "draft was accepted. Check that the replies did not repeat themselves, as they do with random "
            "prompts or ignore_eos.",
        )
    if method.traits.always_drafts and share < _NEARLY_EVERY_STEP:
        notes.warn(
            "drafting-share",
            f"Only {share:.0%} of the source's steps had a draft, but {method} is planned to draft in every "
            "step. If the server ran an n-gram lookup, give --method ngram.",
        )
    if not method.traits.always_drafts and share < 1:
        notes.assume(
            "drafting-share",
            f"{share:.0%} of the source's steps had a draft. The acceptance is that of those steps, and the "
            "others are plain steps.",
        )
    curve = replace(
        curve,
        drafting_share=1.0 if method.traits.always_drafts else share,
        rank_shares=tuple(measured.rank_shares),
    )
    spread = _sampling_spread(curve, depth, measured.rounds)
    found = Expectation(curve, Origin.MEASURED, measured.source, depth, spread)
    if method.traits.always_drafts or measured.drafting_share_known:
        return found
    usual = None
    if typical and not _given(scenario):
        usual = float(SurvivalCurve(typical.median, fade).accept_lengths(math.ceil(depth))[-1])
    return _with_unknown_share(found, method, usual, accept_length, notes)


def _with_unknown_share(
    found: Expectation, method: Method, usual_length: float | None, accept_length: float, notes: Notes
) -> Expectation:
    """For a lookup's accept length, where nothing says how many steps had a draft.

    An engine's figure leaves out the other steps, so it gets the share at which a step yields the method's
    `usual_length`. A user's own figure, for which that is None, is taken at its word.
    """
    share, source = 1.0, f"{found.source}, if every step has a draft"
    taken = "The speedup takes the accept length to be a mean over all steps, so it may be far too high."
    if usual_length and accept_length > usual_length:
        share = max((usual_length - 1) / (accept_length - 1), _LOW_DRAFTING_SHARE)
        source = f"{found.source}, with a guess at the steps that have a draft"
        taken = f"The speedup assumes {share:.0%}, which gives the tokens a step that are typical of it."
    notes.warn(
        "drafting-share",
        f"The share of steps that had a draft is unknown, and {method} drafts only when it finds a match. "
        f"{taken} The range runs from a draft in {_LOW_DRAFTING_SHARE:.0%} of steps to one in each. The "
        "server's whole log or /metrics gives the share.",
    )
    low, high = found.spread or (found.curve, found.curve)
    return replace(
        found,
        drafting_share_known=False,
        curve=replace(found.curve, drafting_share=share),
        source=source,
        spread=(replace(low, drafting_share=_LOW_DRAFTING_SHARE), high),
    )


def _measured_curve(
    scenario: Scenario, measured: MeasuredAcceptance, fade: float, notes: Notes
) -> tuple[SurvivalCurve, float, float]:
    """The curve of the rounds that had a draft, with the measured draft length and accept length."""
    if measured.by_draft_length:
        runs = ", ".join(f"{length:.2f} at {depth:g}" for depth, length in measured.by_draft_length)
        notes.assume(
            "acceptance-runs", f"The source's runs are points on one curve of accept length: {runs}."
        )
    if measured.per_position:
        curve = through_positions(measured.per_position, fade)
    elif measured.by_draft_length:
        curve = through_points(measured.by_draft_length, fade)
    else:
        depth, accept_length = _depth_and_length(scenario, measured)
        now = scenario.deployed.speculation if scenario.deployed and scenario.deployed.keeps_drafter else None
        tree = scenario.tree_tokens or (now and now.tree_tokens)
        if tree := measured.tree_tokens if scenario.accept_length is None else tree:
            curve = _through_tree(accept_length, tree, round(depth), fade, notes)
        else:
            curve = through_accept_length(accept_length, depth, fade)
        return curve, depth, accept_length
    return curve, len(curve.measured), 1 + sum(curve.measured)


def _from_gated(measured: MeasuredAcceptance, depth: int, accept_length: float, fade: float) -> Expectation:
    """The tokens of every step, with a draft or without. `setup.gates` adds those that the gate cut."""
    curve = through_accept_length(1 + measured.drafting_share * (accept_length - 1), depth, fade)
    spread = _sampling_spread(curve, depth, measured.rounds)
    return Expectation(curve, Origin.MEASURED, measured.source, depth, spread)


def _sampling_spread(curve: SurvivalCurve, depth: float, rounds: int | None) -> Spread | None:
    """The curves between which the truth may lie, when few rounds were counted."""
    if not rounds or rounds >= _MANY_ROUNDS:
        return None
    # One imagined round on each side keeps a run that accepted everything from looking certain.
    survival = (rounds * curve.survival(math.ceil(depth)) + 1) / (rounds + 2)
    variance = survival @ np.arange(1, 2 * len(survival), 2) - survival.sum() ** 2  # of the tokens accepted
    error = _STANDARD_ERRORS * math.sqrt(variance / rounds)
    return shifted(curve, depth, -error), shifted(curve, depth, error)


def _depth_and_length(scenario: Scenario, measured: MeasuredAcceptance) -> tuple[float, float]:
    depth = measured.draft_length or scenario.accept_length_at or scenario.draft_length
    if not depth:
        raise SpecplanError(
            f"{measured.source} does not say how many tokens were drafted: give accept_length_at "
            "(--accept-length-at), the draft length that the engine ran with."
        )
    accept_length = measured.accept_length or 1 + depth * (measured.accepted_per_drafted or 0)
    if accept_length > depth + 1 + 1e-6:
        raise SpecplanError(
            f"{measured.source} gives an accept length of {accept_length:.2f}, which drafts of {depth:g} "
            "cannot reach: check accept_length_at (--accept-length-at)."
        )
    return depth, accept_length


def _through_tree(accept_length: float, tokens: int, depth: int, fade: float, notes: Notes) -> SurvivalCurve:
    if accept_length > tokens:
        raise SpecplanError(
            f"accept_length {accept_length:g} cannot come from a tree of {tokens} tokens: check tree_tokens."
        )
    notes.assume(
        "tree-acceptance",
        f"The accept length is taken to be that of a tree of {tokens} tokens and depth {depth}.",
    )
    return solve_first(
        SurvivalCurve(0, fade), lambda curve: best_tree(curve, tokens, depth).accept_length, accept_length
    )
