"""The 80% range of a predicted speedup.

Each error below is a log ratio that one run in ten exceeds on its side. Independent errors add as squares.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specplan.cost.device import Array, Numbers
from specplan.speculation.acceptance import Expectation
from specplan.speculation.lengths import drafts
from specplan.speculation.server import Errors, Server

_DEPTH_ERROR = 0.05
"""Of an accept length, for each doubling or halving of the depth at which it was measured."""


class Doubt(NamedTuple):
    """The errors at each draft length."""

    slower: Array
    faster: Array
    """How much longer, and how much shorter, a round may be."""
    fewer: Array
    more: Array
    """The same for the tokens that it gives."""
    most_tokens: Array
    step: Numbers
    drafts: NDArray[np.bool_]

    def around(self, speedup: Array, decoding_share: Numbers) -> tuple[Array, Array]:
        """The range of `speedup`, if only `decoding_share` of the time depends on the rounds."""
        longer = np.log1p(decoding_share * np.expm1(np.hypot(self.slower, self.fewer)))
        shorter = -np.log1p(decoding_share * np.expm1(-np.hypot(self.faster, self.more)))
        low, high = (
            speedup / np.exp(np.hypot(longer, self.step)),
            speedup * np.exp(np.hypot(shorter, self.step)),
        )
        # A round never costs less than a plain step, so the speedup cannot pass the tokens that it gives.
        high = np.minimum(high, np.maximum(self.most_tokens, speedup))
        return np.where(self.drafts, low, 1.0), np.where(self.drafts, high, 1.0)


def round_doubt(
    errors: Errors, added_share: Array, attention_share: Numbers, host_share: Numbers
) -> tuple[Array, Array]:
    """The shares are of a round: what speculation adds to a plain step, attention's, and the host's."""
    slower, faster = np.hypot(errors.slower, errors.unfitted), np.hypot(errors.faster, errors.unfitted)
    longer = np.hypot(np.log1p(added_share * np.expm1(slower)), errors.attention * attention_share)
    longer = np.hypot(longer, np.log1p(host_share * np.expm1(errors.host)))
    return longer, -np.log1p(added_share * np.expm1(-faster))


def acceptance_doubt(
    server: Server, acceptance: Expectation | None, lengths: list[int], accept_length: Array
) -> tuple[Array, Array, Array]:
    """The errors of the accept length downwards and upwards, and the accept length at the upper one."""
    fewer = more = np.zeros(len(lengths))
    if acceptance and acceptance.spread:
        low, high = (drafts(server, lengths, curve)[1] for curve in acceptance.spread)
        fewer, more = np.log(accept_length / low), np.log(high / accept_length)
    if acceptance and acceptance.depth is not None:
        depth = np.maximum(lengths, 1)
        unmeasured = depth > len(acceptance.curve.measured)
        error = _DEPTH_ERROR * np.abs(np.log2(depth / acceptance.depth))
        fewer = np.where(unmeasured, np.minimum(np.hypot(fewer, error), np.log(accept_length)), fewer)
        more = np.where(
            unmeasured, np.minimum(np.hypot(more, error), np.log((1 + depth) / accept_length)), more
        )
    return fewer, more, accept_length * np.exp(more)
