"""Predict what choosing the depth every round gains over the best fixed length."""

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.records import Record
from specplan.setup.setup import DraftingSetup
from specplan.speculation.dynamic import CostTable, DynamicDepth, simulate

_DEEPEST = 16
_SPREAD = 0.15  # easy and hard prompts lie this far on each side of the first position's chance
_REPLY_TOKENS = 192
_FEWEST_REPLIES = 16


class DynamicGain(Record):
    """Simulated, with the policy of `validate --dynamic`, on equal numbers of easy and hard prompts."""

    batch: int
    easy_alpha: float
    hard_alpha: float
    fixed_draft_length: int
    fixed_speedup: float
    dynamic_speedup: float


def cost_table(setup: DraftingSetup, max_batch: int, max_depth: int = _DEEPEST) -> CostTable:
    """Predicted round times, for the policy."""
    if setup.scenario.tree_tokens:
        raise SpecplanError("Dynamic depth is for chains: leave out --tree-tokens or --dynamic.")
    depth = min(max_depth, setup.drafter.max_draft_length or max_depth)
    prediction = setup.predict(range(depth + 1), np.arange(1.0, max_batch + 1))
    verify_s = np.asarray(prediction.round.verify.total_s)
    return CostTable(prediction.round_s - verify_s, verify_s, setup.server.placement.serving.pads_drafts)


def dynamic_gain(setup: DraftingSetup, batch: int) -> DynamicGain:
    curve = setup.require_expectation().curve
    table = cost_table(setup, batch)
    hard, easy = max(curve.first - _SPREAD, 0), min(curve.first + _SPREAD, (1 + curve.first) / 2)
    alphas = [easy, hard] * max(_FEWEST_REPLIES // 2, 2 * batch)

    def rate(depth: int | DynamicDepth) -> float:
        return simulate(table, depth, batch, alphas, _REPLY_TOKENS, curve.fade)

    usual = setup.with_load(batch=batch).search().best_length
    near = [
        depth
        for depth in range(table.verify_s.shape[1])
        if depth == 0 or abs(depth - min(usual, _DEEPEST)) <= 2
    ]
    fixed = {depth: rate(depth) for depth in near}
    best = max(fixed, key=lambda depth: fixed[depth])
    return DynamicGain(
        batch=batch,
        easy_alpha=easy,
        hard_alpha=hard,
        fixed_draft_length=best,
        fixed_speedup=fixed[best] / fixed[0],
        dynamic_speedup=rate(DynamicDepth(table, curve.first, curve.fade)) / fixed[0],
    )
