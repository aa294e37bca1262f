"""The draft lengths that a server takes, and what a round of each verifies and gives."""

from collections.abc import Sequence

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.cost.device import Array
from specplan.speculation.acceptance import Expectation, SurvivalCurve
from specplan.speculation.drafter import Draft
from specplan.speculation.gate import LONGEST_GATED
from specplan.speculation.round import at
from specplan.speculation.server import Server
from specplan.speculation.tree import best_tree
from specplan.speculation.uneven import mix, replays

_LONGEST_CHAIN = 64
_DEEPEST_TREE = 16
_LONGEST_OFFLOADED = 16
"""A pass of 32 tokens copies the host's weights to the GPU. That may be cheaper, but no run has timed it."""
_NEARLY_ALL_TOKENS = 0.999


def taken_lengths(server: Server, longest: int = _LONGEST_CHAIN) -> list[int]:
    """The lengths that the drafter and the engine take, from 1 to `longest`."""
    if server.tree_tokens:
        longest = min(longest, server.tree_tokens - 1, _DEEPEST_TREE)
    return [length for length in range(1, longest + 1) if not server.length_refusal(length)]


def longest_useful(server: Server, acceptance: Expectation | None) -> int:
    """The length past which a draft gives no more tokens, and so can only cost more.

    There is none where a wider pass may cost less: past a kernel's edge, or along timed passes.
    """
    placement = server.placement
    if server.p_min:
        return LONGEST_GATED
    if placement.layout.uses_host:
        return _LONGEST_OFFLOADED
    if acceptance is None or server.tree_tokens or server.kernel_edge or placement.correction:
        return _LONGEST_CHAIN
    tokens = acceptance.curve.accept_lengths(_LONGEST_CHAIN)
    return max(int((tokens >= _NEARLY_ALL_TOKENS * tokens[-1]).argmax()), 1)


def searched_lengths(server: Server, acceptance: Expectation | None) -> list[int]:
    """The lengths that could be the best at some load. Every command searches these."""
    if server.drafter is None:
        return []
    useful = longest_useful(server, acceptance)
    lengths = taken_lengths(server, useful)
    if useful in lengths:
        return lengths
    return taken_lengths(server)[: len(lengths) + 1]  # the next one that the engine takes stands in for it


def require_length(server: Server, length: int) -> None:
    """Refuse a length that the drafter cannot make, or that the engine does not take."""
    if server.drafter is None or not (reason := server.length_refusal(length)):
        return
    method, limit = server.drafter.method, server.drafter.max_draft_length
    if limit and length > limit:
        raise SpecplanError(
            f"draft_length {length} is past this {method} drafter's depth limit: it was "
            f"trained to draft at most {limit} tokens. Give {limit} or fewer, or leave it out to search."
        )
    taken = ", ".join(map(str, taken_lengths(server)[:8]))
    raise SpecplanError(
        f"{server.engine} cannot draft {length} tokens with this {method} drafter: {reason}. "
        f"The lengths that it takes start with {taken}: give one, or leave draft_length out to search."
    )


def drafts(server: Server, lengths: Sequence[int], curve: SurvivalCurve | None) -> tuple[Draft, Array]:
    """The most that is drafted at each length, and the tokens that a round then gives: 1 with no `curve`."""
    curve, depth = curve or SurvivalCurve(0), np.array(lengths, dtype=float)
    if server.tree_tokens is None:
        drafter = server.drafter
        rows = np.maximum(drafter.root_rows + drafter.rows_per_position * depth, 1) if drafter else 1 + depth
        if server.drafts_unevenly:
            tokens = mix(server, lengths, curve).accept_length
        else:
            tokens = curve.accept_lengths(max(lengths))[list(lengths)]
        for share, _, undone in replays(server, lengths, curve):  # a second pass gives one more token
            tokens = tokens + curve.drafting_share * share * undone.rejected
        return Draft(depth, rows), tokens
    trees = [best_tree(curve, server.tree_tokens if length else 1, max(length, 1)) for length in lengths]
    verified = np.array([1.0 + len(tree.parents) for tree in trees])
    draft = Draft(depth, verified, np.array([tree.mean_width for tree in trees]), tree=True)
    return draft, np.array([tree.accept_length for tree in trees])


def verified_tokens(server: Server, length: int, acceptance: Expectation | None) -> int:
    """The tokens that the target is given for each sequence."""
    return round(at(drafts(server, [length], acceptance.curve if acceptance else None)[0].verified, 0))
