"""The Pareto set: the variants for which every faster variant gives up more of the original model."""

import numpy as np

from specplan.designs.result import Variant

CHANGE_COST = 0.02
"""The speed that each change must add to be worth making. It keeps pointless changes out of the set."""
_SHARE_STEP = 0.05


def net_gain(variant: Variant) -> float:
    return variant.gain * (1 - CHANGE_COST) ** len(variant.axes)


def objectives(variant: Variant) -> tuple[float, ...]:
    """The figures to maximize: speed, tile utilization, and each retained share, capped at the original's.

    The KV cache counts as something to keep. Otherwise the fewest KV heads would always win.
    """
    shares = (variant.tile_utilization or 0, *(min(share, 1) for _, share in variant.capacity))
    return net_gain(variant), *(round(share / _SHARE_STEP) for share in shares)


def pareto_set(variants: list[Variant]) -> set[str]:
    """The names of the undominated variants and of the fastest, among those that fit in memory if any do.

    A variant with unusual sizes displaces none that someone would build.
    """
    variants = [one for one in variants if one.always_fits] or variants
    buildable = [one for one in variants if not one.unusual]
    return _front(variants) | (_front(buildable) if len(buildable) < len(variants) else set())


def _front(variants: list[Variant]) -> set[str]:
    front = [variants[index] for index in undominated([objectives(one) for one in variants])]
    return {one.name for one in (*front, *sorted(variants, key=lambda one: -one.gain)[:1])}


def undominated(points: list[tuple[float, ...]]) -> list[int]:
    """The indices of the points that no other point dominates. Of equal points, only the first is kept."""
    values = np.array(points)
    front: list[int] = []
    for index in sorted(range(len(points)), key=lambda index: [-value for value in points[index]]):
        if not (values[front] >= values[index]).all(axis=1).any():
            front.append(index)
    return front
