"""Merge the best length at each batch size into a few ranges."""

import numpy as np

from specplan.cost.device import Array
from specplan.speculation.prediction import TIE

# A change of length must gain about 2% over a doubling of the batch, which is more than we can tell.
# One to a longer draft must gain more: most of those follow a step of a GEMM tile that engines smooth over.
_SHORTEN = 0.014
_LENGTHEN = 0.05
_MOST_LOST = 0.08


def smooth_choices(speedup: Array) -> list[int]:
    """For [batch, length] speedups, the index of a length for each batch size.

    It is the path with the least loss against the best length, where each doubling of the batch weighs
    the same and each change has a price (Viterbi). It never loses to plain decoding, nor by much to the best.
    """
    batches, lengths = speedup.shape
    loss = np.log(speedup.max(axis=1, keepdims=True) / speedup)
    barred = (loss > _MOST_LOST) | (speedup < 1)
    loss = loss + TIE / 4 * np.arange(lengths) / np.maximum(speedup.argmax(axis=1, keepdims=True), 1)
    costs = np.where(barred, np.inf, loss / np.arange(1, batches + 1)[:, None])
    change = np.arange(lengths)[:, None] - np.arange(lengths)  # [to, from]
    prices = np.select([change > 0, change < 0], [_LENGTHEN, _SHORTEN], 0.0)

    total, came_from = costs[0], []
    for cost in costs[1:]:
        ways = total + prices
        came_from.append(ways.argmin(axis=1))
        total = ways.min(axis=1) + cost
    path = [int(total.argmin())]
    for step in reversed(came_from):
        path.append(int(step[path[-1]]))
    return path[::-1]
