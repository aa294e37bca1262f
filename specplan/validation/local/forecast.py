"""What to run at one batch size, and what the planner expects of it. Nothing here sees a timing."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.planning.ceiling import tile_for
from specplan.planning.dynamic import cost_table
from specplan.planning.recommendation import Tile
from specplan.runner.records import Forced, History, Options
from specplan.runner.tree import DraftTree
from specplan.setup.resolve import resolve
from specplan.setup.setup import DraftingSetup
from specplan.speculation.acceptance import SurvivalCurve, through_accept_length
from specplan.speculation.dynamic import CostTable, DynamicDepth, simulate
from specplan.speculation.lengths import require_length, taken_lengths
from specplan.speculation.tree import best_tree
from specplan.validation.report import EnginePrediction
from specplan.validation.settings import ValidationSettings
from specplan.validation.verdict import Prediction

_SLOWEST_CPU_TILE_RUN_S = 120
"""On a CPU, the tile's length is left out of the defaults if it alone is predicted to take longer."""
_LEAST_DYNAMIC_LIMIT = 8
_SIMULATED_REPLIES = 32
_SERVING_ENGINES = (EngineName.VLLM, EngineName.SGLANG, EngineName.TRTLLM)


@dataclass(frozen=True, slots=True)
class Trial:
    prediction: Prediction
    options: Options
    verify_s: float = math.nan
    """The predicted time of the target's pass. Unknown at dynamic depth."""


@dataclass(frozen=True, slots=True)
class Forecast:
    setup: DraftingSetup
    recommended: int
    step_s: float
    plain: Options
    trials: list[Trial]
    tile: Tile
    tile_length: int | None
    """The longest draft whose rows fit one tile. None if no draft does, or a tree fixes the rows."""
    why_no_tile_step: str | None
    """None if the trials include the lengths on both sides of the tile's edge."""
    engines: list[EnginePrediction]


def forecast(
    setup: DraftingSetup, plain: Options, settings: ValidationSettings, prompts: int, planned: int | None
) -> Forecast:
    """For `prompts` timed prompts. `planned` stands in for the planner's own choice of length."""
    curve = setup.require_expectation().curve
    recommended = setup.search().best_length if planned is None else planned
    if recommended and not settings.lengths:
        require_length(setup.server, recommended)
    row_tokens = math.ceil(prompts / plain.batch) * plain.max_new_tokens * settings.repeats
    lengths = settings.lengths or default_lengths(setup, recommended, row_tokens)
    evaluation = setup.predict(lengths)
    verify_s = np.asarray(evaluation.round.verify.total_s)
    if settings.random_weights:
        plain = replace(plain, forced=Forced(survival=()))

    trials = []
    for index, length in list(enumerate(evaluation.lengths))[1:]:
        speedup, accept_length = (
            float(evaluation.decode_speedup[index]),
            float(evaluation.accept_length[index]),
        )
        low, high = (float(end[index]) for end in evaluation.decode_speedup_range)
        prediction = Prediction(length, speedup, accept_length, float(evaluation.round_s[index]), (low, high))
        options, imposed = replace(plain, draft_length=length), curve
        if tokens := setup.scenario.tree_tokens:
            shape = best_tree(curve, tokens, length)
            tree = DraftTree.of([-1, *(parent + 1 for parent in shape.parents)], [0, *shape.ranks])
            options, imposed = replace(options, tree=tree), through_accept_length(accept_length, tree.depth)
        trials.append(Trial(prediction, _imposing(imposed, options), float(verify_s[index])))
    fastest = max((trial.prediction for trial in trials), key=lambda one: one.speedup)
    if settings.dynamic:
        trials.append(_dynamic_trial(setup, curve, plain, max(recommended + 3, _LEAST_DYNAMIC_LIMIT)))
    return Forecast(
        setup,
        recommended,
        float(evaluation.round_s[0]),
        plain,
        trials,
        tile_for(setup),
        _tile_length(setup),
        _why_no_tile_step(setup, lengths),
        engine_predictions(setup, fastest),
    )


def default_lengths(setup: DraftingSetup, recommended: int, row_tokens: int) -> list[int]:
    """The recommended length and a neighbour on each side, the tile's length, and on a GPU the next one.

    `row_tokens` is how many tokens each row of the batch writes in the whole run.
    """
    allowed = taken_lengths(setup.server)
    shorter = [length for length in allowed if length < recommended]
    longer = [length for length in allowed if length > recommended]
    lengths = {*shorter[-1:], recommended, *longer[:1]} if recommended else set(longer[:2])
    if tile := _tile_length(setup):
        reachable = set(taken_lengths(setup.server, tile + 1))
        if setup.profile.kind != "cpu":
            lengths |= {tile, tile + 1} & reachable
        elif tile in reachable:
            evaluation = setup.predict([tile])
            if row_tokens / evaluation.accept_length[-1] * evaluation.round_s[-1] <= _SLOWEST_CPU_TILE_RUN_S:
                lengths.add(tile)
    return sorted(lengths)


def _tile_length(setup: DraftingSetup) -> int | None:
    if setup.scenario.tree_tokens:
        return None
    return (tile_for(setup).draft_length or 0) // setup.drafter.rows_per_position or None


def _why_no_tile_step(setup: DraftingSetup, lengths: Sequence[int]) -> str | None:
    tile = _tile_length(setup)
    if setup.scenario.tree_tokens:
        return "a tree verifies the same number of tokens at every depth"
    if tile is None:
        return "even the shortest draft takes more than one tile"
    if tile + 1 not in taken_lengths(setup.server, tile + 1):
        return f"it comes after length {tile}, and this drafter cannot draft {tile + 1} tokens"
    if not {tile, tile + 1} <= set(lengths):
        return f"to time both sides of the tile's edge, give --draft-lengths '{tile} {tile + 1}'"
    return None


def engine_predictions(setup: DraftingSetup, runner: Prediction) -> list[EnginePrediction]:
    """The speedup that each serving engine would get on this GPU, with the same load and acceptance."""
    if setup.profile.kind == "cpu":
        return []
    predictions = []
    for engine in _SERVING_ENGINES:
        with suppress(SpecplanError):  # the engine lacks this method, tree or length
            changes = {"engine": engine, "tp": 1, "acceptance_from": None}
            placed = resolve(
                setup.scenario.model_copy(update=changes),
                target=setup.target,
                profile=setup.profile,
                needs_method=True,
            )
            served = replace(placed, expectation=setup.expectation)
            require_length(served.server, runner.draft_length)
            predictions.append(
                EnginePrediction(
                    engine=engine,
                    batch=setup.batch,
                    draft_length=runner.draft_length,
                    kernel=served.server.placement.kernel.name,
                    speedup=float(served.predict([runner.draft_length]).decode_speedup[-1]),
                    runner_speedup=runner.speedup,
                )
            )
    return predictions


def _imposing(curve: SurvivalCurve, options: Options) -> Options:
    """`options` with `curve` as the acceptance to force, if acceptance is forced at all."""
    if options.forced is None:
        return options
    return replace(
        options, forced=Forced(curve.survival(options.draft_length).tolist(), curve.drafting_share)
    )


def _dynamic_trial(setup: DraftingSetup, curve: SurvivalCurve, plain: Options, limit: int) -> Trial:
    table = cost_table(setup, plain.batch, limit)
    limit = table.verify_s.shape[1] - 1
    alpha = through_accept_length(float(curve.accept_lengths(limit)[-1]), limit, curve.fade).first
    alphas = [alpha] * max(_SIMULATED_REPLIES, 8 * plain.batch)
    rates = [
        simulate(table, depth, plain.batch, alphas, plain.max_new_tokens, curve.fade)
        for depth in (0, DynamicDepth(table, alpha, curve.fade))
    ]
    options = replace(plain, draft_length=limit, policy=_Policy(table, alpha, curve.fade))
    return Trial(Prediction(limit, rates[1] / rates[0]), _imposing(curve, options))


class _Policy:
    """Adapts the planner's policy to the runner. A sequence is identified by its history's list object."""

    def __init__(self, table: CostTable, alpha: float, fade: float) -> None:
        self._depth = DynamicDepth(table, alpha, fade)
        self._running: Sequence[History] = ()

    def __call__(self, histories: Sequence[History]) -> list[int]:
        for history in self._running:  # holding them also keeps their ids from being used again
            self._depth.observe(id(history), *history[-1])
        self._running = histories
        return self._depth.depths([id(history) for history in histories])
