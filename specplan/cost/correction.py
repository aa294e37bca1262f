"""How measurements correct a predicted pass, whether they timed single passes or a whole server."""

from dataclasses import dataclass, replace

import numpy as np

from specplan.cost.device import Array, Numbers, OpTime
from specplan.cost.passes import Part, PassSize, PassTime


@dataclass(frozen=True, slots=True)
class Correction:
    """Measured over predicted time: for attention, and for the rest of a pass by its rows."""

    rows: Array
    rest: Array
    attention: float

    def flat(self) -> "Correction":
        """The machine's speed alone, for a network that was not timed."""
        return Correction(self.rows[:1], self.rest[:1], self.attention)

    def times(self, factor: float) -> "Correction":
        return replace(self, rest=factor * self.rest, attention=factor * self.attention)

    def apply(self, size: PassSize, time: PassTime) -> PassTime:
        rest = np.interp(size.rows, self.rows, self.rest)
        return PassTime(
            {
                part: _scaled(op, self.attention if part is Part.ATTENTION else rest)
                for part, op in time.parts.items()
            }
        )


UNCORRECTED = Correction(np.ones(1), np.ones(1), 1.0)


def _scaled(op: OpTime, factor: Numbers) -> OpTime:
    return OpTime(factor * op.total_s, factor * op.memory_s, factor * op.compute_s)
