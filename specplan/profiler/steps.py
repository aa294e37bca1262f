"""Find a kernel's tile from the steps in its time against rows."""

import math

from specplan.hardware.measurements import TimeCurve

_LEAST_STEP = 0.04
"""The smallest jump that counts, as a share of the time. A smaller one would not change a plan."""
_NOISE_MARGIN = 3.0
"""A jump must be larger than this many standard errors."""
_LEAST_SAMPLES = 3
_LEAST_TILE = 3
_MULTIPLES = 3


def find_tile(curve: TimeCurve) -> int | None:
    """The fewest rows T after which time jumps, and jumps again after 2T. None: no clear step.

    It must jump after 3T too, where that was measured. A kernel with several tile sizes thus gives its
    largest, since only that one's step repeats.
    """
    if curve.samples < _LEAST_SAMPLES:
        return None
    measured = set(curve.rows)
    edges = [rows for rows in curve.rows if rows + 1 in measured]
    for tile in edges:
        multiples = [n * tile for n in range(1, _MULTIPLES + 1) if n * tile in edges]
        if tile >= _LEAST_TILE and 2 * tile in multiples and all(_jumps(curve, e, tile) for e in multiples):
            return tile
    return None


def _jumps(curve: TimeCurve, edge: int, tile: int) -> bool:
    """Whether every time in the tile after `edge` lies clearly above every time in the tile before it.

    One slow point is therefore not a step. A steady ramp is not one either, as its slope is subtracted.
    """
    points = list(zip(curve.rows, curve.time_s, strict=True))
    at = curve.rows.index(edge)
    before = [(rows, time_s) for rows, time_s in points if edge - tile < rows <= edge]
    after_s = min(time_s for rows, time_s in points if edge < rows <= edge + tile)
    level_s = max(time_s for _, time_s in before)
    slope_s = (level_s - before[0][1]) / max(edge - before[0][0], 1)
    # For normal noise, a median's standard error is 0.93 of the interquartile range over root n.
    noise_s = 0.93 * math.hypot(curve.spread_s[at], curve.spread_s[at + 1]) / math.sqrt(curve.samples)
    return after_s - level_s - 2 * slope_s > max(_NOISE_MARGIN * noise_s, _LEAST_STEP * level_s)
