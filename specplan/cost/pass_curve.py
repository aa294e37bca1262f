"""Make predicted passes follow a user's own timings, bumps included.

A timing gives a factor, measured over predicted, at its number of tokens. Correction are interpolated, so the
model still supplies what was not timed: other contexts, the output head for every token, and kernel edges.
"""

from collections.abc import Sequence

import numpy as np

from specplan.cost.correction import Correction
from specplan.cost.device import Array
from specplan.cost.forward import forward
from specplan.cost.passes import Part, PassSize
from specplan.cost.placement import Placement
from specplan.hardware.pass_curve import PassTiming
from specplan.models.architecture import Architecture

_EXTENDED_ROWS = 32
_PROMPT_ROWS = 256
_TELLING_SHARE = 0.1
"""Timings at two contexts fix attention's speed only if it should differ by this share of a pass."""


def fit_correction(
    placement: Placement, model: Architecture, timings: Sequence[PassTiming], context: int
) -> Correction:
    """`context` stands in where a timing states none."""
    sizes = [(t.sequences, t.tokens, context if t.context is None else t.context, t.logits) for t in timings]
    load = PassSize(*np.array(sizes, dtype=float).T)
    rows, measured_s = np.asarray(load.rows), np.array([timing.time_s for timing in timings])
    time = forward(placement, model, load)
    attention_s = time.part_s(Part.ATTENTION) + np.zeros(len(rows))
    rest_s = time.total_s - attention_s - np.equal(load.logits, 0) * time.part_s(Part.HEAD)

    attention = _attention_factor(rows, measured_s, attention_s, rest_s)
    # Attention is never taken to explain more than nine tenths of a timing.
    factors = np.maximum(measured_s - attention * attention_s, measured_s / 10) / rest_s
    timed = np.unique(rows)
    rest = np.array([np.median(factors[rows == count]) for count in timed])
    return _extended(placement, model, Correction(timed, rest, attention), context)


def _attention_factor(rows: Array, measured_s: Array, attention_s: Array, rest_s: Array) -> float:
    """From the narrowest passes: the slope over contexts if several were timed, or else their whole speed."""
    narrowest = rows == rows.min()
    measured_s, attention_s, rest_s = measured_s[narrowest], attention_s[narrowest], rest_s[narrowest]
    if np.ptp(attention_s) > _TELLING_SHARE * rest_s.mean():
        slope = float(np.polyfit(attention_s, measured_s, 1)[0])
        if slope > 0:
            return slope
    return float(np.median(measured_s / (attention_s + rest_s)))


def _extended(placement: Placement, model: Architecture, factors: Correction, context: int) -> Correction:
    """Past the widest timed draft, cost grows at least as fast as it did over the upper half of the timings.

    A prompt that was not timed takes the machine's speed at the narrowest pass.
    """
    points = dict(zip(factors.rows.tolist(), factors.rest.tolist(), strict=True))
    last = factors.rows[-1]
    if last < _PROMPT_ROWS / 2:
        points[_PROMPT_ROWS] = factors.rest[0]
    short = factors.rows[factors.rows < _EXTENDED_ROWS]
    if len(short) > 1 and not np.any((factors.rows >= _EXTENDED_ROWS) & (factors.rows < _PROMPT_ROWS / 2)):
        rows = np.array([short[(len(short) - 1) // 2], short[-1], _EXTENDED_ROWS, 2 * _EXTENDED_ROWS])
        time = forward(placement, model, PassSize(1.0, rows, context, rows))
        rest_s = time.total_s - time.part_s(Part.ATTENTION) + np.zeros(len(rows))
        middle_s, last_s = rest_s[:2] * [points[rows[0]], points[rows[1]]]
        straight_s = last_s + (last_s - middle_s) * (rows[2:] - rows[1]) / (rows[1] - rows[0])
        points |= zip(rows[2:], np.maximum(straight_s / rest_s[2:], points[rows[1]]), strict=True)
    ordered = sorted(points)
    return Correction(np.array(ordered), np.array([points[count] for count in ordered]), factors.attention)
