"""A gate ends a draft at the first token of which the drafter is unsure. docs/dev/cost-model.md explains."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from specplan.core.methods import Method
from specplan.cost.device import Array
from specplan.speculation.acceptance import Counted, SurvivalCurve

SEARCHED_GATES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9)
LONGEST_GATED = 16
"""No published run or replay of a gate has longer drafts, so no search has."""
_CALIBRATED = 0.5
"""If confidences are true and evenly spread, 1 - (1 - p)² of wrong tokens lie below p, which is about √p."""
_TINY = 1e-9


class Gate(NamedTuple):
    """The defaults are what `python -m benchmarks.fit_llama_cpp` prints."""

    p_min: float = 0.0
    keeps_unsure: bool = False
    """The token that ends a draft is verified too."""
    overconfidence: float = 1.67
    """The gate stops a share of the wrong tokens that is `p_min` to this power."""
    right_stopped: float = 0.83
    """It stops right tokens at that share, times this, times the chance that their position is wrong."""

    def of(self, method: Method, p_min: float) -> "Gate":
        """The fit is to heads. A whole language model's confidence is about its chance of being right."""
        power = _CALIBRATED if method.traits.weights == "model" else self.overconfidence
        return self._replace(p_min=p_min, overconfidence=power)


class Chain(NamedTuple):
    """For positions 1, 2, ...: the chance that a step's draft has it, and that it is accepted."""

    kept: Array
    accepted: Array
    rejected: Array
    """The chance that it is the draft's first wrong token."""


@lru_cache(maxsize=64)
def chain(curve: SurvivalCurve, gate: Gate | None, depth: int) -> Chain:
    """`curve` is that of drafts that no gate cuts short."""
    if not (gate and gate.p_min):
        accepted = curve.survival(depth)
        return Chain(np.ones(depth), accepted, _before(accepted) - accepted)
    passes, right = _counted(curve, gate.p_min, depth) if curve.gates else _modelled(curve, gate, depth)
    kept, accepted = passes.cumprod(), right.cumprod()
    if not gate.keeps_unsure:
        return Chain(kept, accepted, _before(accepted) * (passes - right))
    chances = curve.conditional(depth)
    return Chain(_before(kept), _before(accepted) * chances, _before(accepted) * (1 - chances))


def _before(survival: Array) -> Array:
    return np.append(1.0, survival)[:-1]


def _modelled(curve: SurvivalCurve, gate: Gate, depth: int) -> tuple[Array, Array]:
    """At each position: the chance that a token passes, and that it passes and is right."""
    chances, stopped = curve.conditional(depth), gate.p_min**gate.overconfidence
    right = chances * (1 - gate.right_stopped * stopped * (1 - chances))
    return right + (1 - chances) * (1 - stopped), right


def _counted(curve: SurvivalCurve, p_min: float, depth: int) -> tuple[Array, Array]:
    """The same from a replay's counts, between its two nearest gates. Its last position goes on."""
    lengths = len(curve.gates[0].drafted)
    ungated = Counted(0.0, tuple(range(1, lengths + 1)), tuple(curve.accept_lengths(lengths)[1:] - 1))
    gates = (ungated, *curve.gates, Counted(1.0, (0.0,) * lengths, (0.0,) * lengths))

    def chances(totals: list[tuple[float, ...]]) -> Array:
        at_gate = [np.interp(p_min, [one.p_min for one in gates], column) for column in np.transpose(totals)]
        survival = np.minimum.accumulate(np.diff(at_gate, prepend=0).clip(0, 1))
        each: Array = survival / np.maximum(_before(survival), _TINY)
        return each.take(np.arange(depth), mode="clip")

    right = chances([one.accepted for one in gates])
    return np.maximum(chances([one.drafted for one in gates]), right), right
