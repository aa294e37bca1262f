"""A variant's gain over the original, and its 80% range.

The two run the same kernels, so an error in time that both spend cancels. What remains is the error in the
time that each part gains or loses. docs/design.md works through it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from specplan.cost.device import Array
from specplan.cost.passes import Part
from specplan.speculation.prediction import Prediction
from specplan.speculation.server import Errors


def gpu_s_by_part(prediction: Prediction, chosen: NDArray[np.intp]) -> Array:
    """[part, load]: the GPU-seconds of one output token, at each load's `chosen` length.

    The parts are those of the verify pass, then drafting, the engine's overhead and prefill.
    """
    one, loads = prediction.round, np.arange(len(chosen))
    times_s = [*map(one.verify.part_s, Part), one.draft_s, one.overhead_s]
    figures = [*times_s, prediction.served.decoding_share, prediction.tokens_per_s_per_gpu]
    table = np.empty((len(figures), *prediction.round_s.shape))
    for row, figure in enumerate(figures):
        table[row] = figure
    picked = table[:, loads, chosen]
    round_s, decoding, rate = picked[:-2], picked[-2], picked[-1]
    return np.asarray(np.vstack([decoding * round_s / round_s.sum(axis=0), 1 - decoding]) / rate)


def gain_with_range(before_s: Array, after_s: Array, errors: Errors) -> tuple[float, float, float]:
    """The gain, its low end and its high end, as geometric means over the loads. Times are [part, load]."""
    slower, faster = math.hypot(errors.slower, errors.unfitted), math.hypot(errors.faster, errors.unfitted)
    total_s = after_s.sum(axis=0)
    added = (after_s - before_s) / total_s
    # On the slow side a part adds more than predicted or saves less, and on the fast side the reverse.
    worse = added * np.where(added > 0, math.expm1(slower), math.expm1(-slower))
    better = added * np.where(added > 0, math.expm1(-faster), math.expm1(faster))
    gain = before_s.sum(axis=0) / total_s
    ends = (gain, gain / (1 + np.hypot.reduce(worse)), gain * (1 + np.hypot.reduce(better)))
    middle, low, high = np.prod(ends, axis=1) ** (1 / len(gain))
    return float(middle), float(low), float(high)
