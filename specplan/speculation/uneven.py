"""Rounds whose drafts differ in length: cut short by a gate, or taken from a lookup before the drafter.

A pass's cost is not a straight line in its tokens, so a round is the mean over the drafts that occur.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specplan.cost.device import Array, Numbers, OpTime
from specplan.cost.passes import PassTime
from specplan.speculation.acceptance import SurvivalCurve
from specplan.speculation.drafter import Draft, Rejections, Replay
from specplan.speculation.gate import Chain, chain
from specplan.speculation.round import Round, speculative_round
from specplan.speculation.server import Server

_GROUPS = np.array([*range(9), 16, 32])
"""Drafts are costed by their length up to 7. Longer ones are grouped from each tile's edge."""
_COPYING = SurvivalCurve(0.95)
"""Assumed: a drafter's acceptance in text that repeats the context."""


class Mix(NamedTuple):
    """[kind of draft, length], but for `accept_length`."""

    share: Array
    """Of the steps."""
    depth: Array
    """The positions that the drafter computes."""
    verified: Array
    accept_length: Array
    looked_up: Numbers = 0.0
    """The share of steps whose draft is the lookup's, which is the last kind."""


def mix(server: Server, lengths: Sequence[int], curve: SurvivalCurve) -> Mix:
    gate, limits = server.gate, np.array(lengths)
    steps, counts = chain(curve, gate, max(lengths)), np.arange(max(lengths) + 1)
    at_least = np.append(1.0, steps.kept)[:, None] * (counts[:, None] <= limits)
    exactly, groups = -np.diff(at_least, axis=0, append=0), _GROUPS[counts[-1] >= _GROUPS]
    share = np.add.reduceat(exactly, groups)
    kept = np.add.reduceat(exactly * counts[:, None], groups) / np.where(share > 0, share, 1)
    # The pass that gave the unsure token is paid for, and a block is drafted whole.
    depth = np.minimum(np.maximum(kept + (not (gate and gate.keeps_unsure)), 1), limits)
    if server.drafter and server.drafter.method.traits.block:
        depth = limits + 0 * depth
    found = Mix(share, depth, 1 + kept, np.append(1.0, steps.accepted).cumsum()[limits])
    return _with_lookup(found, server, limits) if server.lookup else found


def _with_lookup(own: Mix, server: Server, limits: NDArray[np.intp]) -> Mix:
    """The lookup takes over the text in which the drafter did best, so the drafter's other steps remain."""
    assert server.lookup
    copied, length, curve, _ = server.lookup
    copying = np.maximum(_COPYING.accept_lengths(int(limits.max()))[limits], own.accept_length)
    # Both are steps for each token of the reply.
    own_steps = 1 / own.accept_length - copied / copying
    lookups = copied / curve.accept_lengths(length)[-1]
    looked_up = (limits > 0) * lookups / (own_steps + lookups)
    return Mix(
        np.vstack([own.share * (1 - looked_up), looked_up]),
        np.vstack([own.depth, limits > 0]),
        np.vstack([own.verified, 1 + length * (limits > 0)]),
        np.where(limits > 0, 1 / (own_steps + lookups), 1),
        looked_up,
    )


def mean_round(server: Server, drafts: Mix, sequences: Array, context: Array) -> Round:
    """Over several sequences the drafts' sum varies less, and the drafter runs until the longest ends."""
    owner, kind = np.nonzero(drafts.share.T > 0)
    share, depth, verified = (table[kind, owner] for table in drafts[:3])
    starts, mean_verified = (
        np.flatnonzero(np.diff(owner, prepend=-1)),
        (drafts.share * drafts.verified).sum(0),
    )
    batch = sequences[..., owner] if sequences.shape[-1] > 1 else sequences
    evened = 1 - np.maximum(batch, 1) ** -0.5
    depth = depth + evened * (drafts.depth.max(0)[owner] - depth)
    verified = verified + evened * (mean_verified[owner] - verified)
    each = speculative_round(server, Draft(depth, verified), batch, context)

    def mean(values: Numbers) -> Array:
        return np.asarray(np.add.reduceat(share * values, starts, axis=-1))

    # A graph is built for one shape of pass, and again whenever the shape changes.
    reshapes = 1 - (drafts.share**2).sum(0)
    reshape_s = reshapes * len(server.target.layers) * server.placement.serving.reshape_layer_s
    verify = PassTime({part: OpTime(*map(mean, op)) for part, op in each.verify.parts.items()})
    size = replace(each.size, batch=sequences, tokens=mean_verified, logits=mean_verified)
    return Round(mean(each.draft_s), verify, mean(each.overhead_s) + reshape_s, size)


def replays(
    server: Server, lengths: Sequence[int], curve: SurvivalCurve
) -> Iterator[tuple[Numbers, Replay, Rejections]]:
    """For each source of drafts whose rejections take a second pass: its share of the rounds, and those."""
    own, lookup = server.drafter and server.drafter.replay_s, server.lookup
    looked_up = mix(server, lengths, curve).looked_up if lookup else 0.0
    if own:
        yield 1 - looked_up, own, _rejections(chain(curve, server.gate, max(lengths)), lengths)
    if lookup and lookup.replay_s:
        steps = chain(lookup.curve, None, lookup.length)
        yield looked_up, lookup.replay_s, _rejections(steps, [lookup.length])


def _rejections(steps: Chain, lengths: Sequence[int]) -> Rejections:
    """A rejection at position i replays the step's first token, i - 1 accepted ones and the correction."""
    limits = np.array(lengths)
    rejected = np.append(0.0, steps.rejected).cumsum()[limits]
    tokens = np.append(0.0, steps.rejected * np.arange(2, len(steps.kept) + 2)).cumsum()[limits]
    drafted = np.append(0.0, steps.kept)[limits.clip(max=1)]
    return Rejections(drafted, rejected, np.maximum(tokens / np.maximum(rejected, 1e-9), 1))
