"""Size a mixture of experts so that it keeps both its total and its active parameters.

The count times the width sets the total, and top-k times the width sets the active parameters. So when one
of the three is chosen, or the rest of the model changes, the others must follow.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from specplan.cost.device import Array, Numbers
from specplan.designs.buildable import TOP_KS, round_experts, width_step
from specplan.designs.settings import Axis
from specplan.designs.template import Sizes, Template
from specplan.models.architecture import Architecture, Moe

FOLLOWERS = (Axis.INTERMEDIATE_SIZE, Axis.EXPERTS, Axis.TOP_K)
CHOICES = (Axis.EXPERTS, Axis.TOP_K, Axis.SHARED_EXPERTS)
_CHANGE_COST = 0.02
"""A size follows only if that brings the parameter counts at least this much closer."""
_UNASKED_COST = 10.0


@dataclass(frozen=True, slots=True)
class ExpertSizer:
    template: Template
    searched: Collection[Axis]
    fixed: Collection[Axis]
    tolerance: float
    tp: int
    ep: int

    def round_count(self, count: Numbers) -> Array:
        """Routing groups and expert-parallel GPUs each take an equal number of experts."""
        step = math.lcm(self.template.routing_groups[0], self.ep)
        return np.asarray(np.round(round_experts(count) / step) * step)

    def sizes(self, model: Architecture, chosen: Sizes) -> Sizes | None:
        """`chosen` and the sizes that follow, for a `model` that still has the original's experts.

        None if no sizes keep both counts within the tolerance. A choice among the experts may move a size
        that is not searched, as a last resort, since it would otherwise have no variant at all.
        """
        now, original = self.template.shape, self.template.model
        blocks = [(block, count) for block, count in model.blocks.items() if isinstance(block, Moe)]
        per_width = sum(count * block.expert_parameters / block.expert_width for block, count in blocks)
        per_router_row = model.hidden_size * sum(count for _, count in blocks)
        shared_now = self.template.shared_width / now.intermediate_size
        shared = chosen.get(Axis.SHARED_EXPERTS, shared_now)
        routers_now = per_router_row * now.experts
        rest = model.parameters - routers_now - per_width * now.intermediate_size * (now.experts + shared_now)
        reshapes = any(axis in chosen for axis in CHOICES)

        def options(axis: Axis, others: Array, place: int) -> Array:
            """The present size, then `others`, along axis `place` of the grid [width, count, top-k]."""
            kept = np.full_like(others, chosen.get(axis, getattr(now, axis)), shape=_single(others, place))
            held = axis in chosen or axis in self.fixed or axis in self.template.rigid
            if held or not (reshapes or axis in self.searched):
                return kept
            return np.concatenate([kept, others], axis=place)

        reach, step = (4 if reshapes else 1.5), width_step(now.intermediate_size, self.tp)
        steps = np.arange(
            math.ceil(now.intermediate_size / reach / step), now.intermediate_size * reach // step + 1
        )
        width = options(Axis.INTERMEDIATE_SIZE, (steps * float(step))[:, None, None], 0)
        each = per_width * width
        exact_count = (original.parameters - rest - each * shared) / (each + per_router_row)
        count = options(Axis.EXPERTS, self.round_count(exact_count), 1)
        always = rest + per_router_row * count + each * shared
        top_k = options(Axis.TOP_K, np.round((original.active_parameters - always) / each), 2)

        total_gap = np.abs((always + each * count) / original.parameters - 1)
        active_gap = np.abs((always + each * top_k) / original.active_parameters - 1)
        cost = total_gap + active_gap
        grid = dict(zip(FOLLOWERS, np.broadcast_arrays(width, count, top_k), strict=True))
        for axis, values in grid.items():
            price = _CHANGE_COST if axis in self.searched else _UNASKED_COST
            cost = cost + price * (values != chosen.get(axis, getattr(now, axis)))
        groups, picked = self.template.routing_groups
        routable = (top_k >= 1) & (top_k < count) & (top_k <= count * picked / groups) & (count >= 2 * groups)
        usual = [*TOP_KS, *(size - round(shared) for size in TOP_KS), chosen.get(Axis.TOP_K, now.top_k)]
        buildable = (top_k[..., None] == usual).any(axis=-1)
        if not chosen.keys() & {
            Axis.EXPERTS,
            Axis.TOP_K,
        }:  # another change must not hide a collapse of routing
            buildable &= top_k + shared >= (now.top_k + shared_now) / 2
        allowed = buildable & routable & (np.maximum(total_gap, active_gap) <= self.tolerance)
        if not allowed.any():
            return None
        best = np.where(allowed, cost, np.inf).argmin()
        found = {axis: int(values.flat[best]) for axis, values in grid.items()}
        return {axis: size for axis, size in found.items() if size != getattr(now, axis)} | dict(chosen)


def _single(array: Array, place: int) -> tuple[int, ...]:
    return (*array.shape[:place], 1, *array.shape[place + 1 :])
