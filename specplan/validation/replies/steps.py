"""From what a draft would do at each token, to the steps that an engine would take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from specplan.validation.acceptance_report import SURVEY_DEPTH

Table = NDArray[np.int8]
Mask = NDArray[np.bool_]
LENGTHS = np.arange(1, SURVEY_DEPTH + 1, dtype=np.int8)[:, None]


class Drafts(NamedTuple):
    """[length, token], for each token of a reply but its first, which the prefill gives."""

    drafted: Table
    accepted: Table


class Steps(NamedTuple):
    """As `Drafts`, for several replies end to end. The counts are 0 where no step starts."""

    starts: Mask
    drafted: Table
    accepted: Table

    def where(self, tokens: Mask) -> "Steps":
        return Steps(self.starts[:, tokens], self.drafted[:, tokens], self.accepted[:, tokens])


def ahead(values: NDArray[Any], fill: int) -> NDArray[Any]:
    """[place, depth]: the values from each place on, with one more place for the end."""
    return sliding_window_view(np.append(values, np.full(SURVEY_DEPTH, fill, values.dtype)), SURVEY_DEPTH)


def leading(right: Mask) -> Table:
    """How many entries at the start of each row are true."""
    return np.logical_and.accumulate(right, axis=-1).sum(-1, dtype=np.int8)  # type: ignore[no-any-return]


def chain(drafted: Table | int, run: Table) -> Drafts:
    """For a drafter whose shorter drafts are the starts of its longer ones."""
    return Drafts(np.minimum(np.broadcast_to(drafted, run.shape), LENGTHS), np.minimum(run, LENGTHS))


def walk(replies: Sequence[Drafts]) -> Steps:
    """Each step starts where the last one ended, and gives one token more than it accepts."""
    left = np.concatenate([np.arange(one.accepted.shape[1])[::-1] for one in replies])
    drafted, accepted = (np.concatenate(tables, axis=1) for tables in zip(*replies, strict=True))
    accepted = np.minimum(accepted, left.clip(max=SURVEY_DEPTH).astype(np.int8))
    starts = np.zeros(accepted.shape, bool)
    for row, jumps in zip(starts, accepted + 1, strict=True):
        places, place, jump, end = [], 0, jumps.tobytes(), len(jumps)
        while place < end:
            places.append(place)
            place += jump[place]
        row[places] = True
    return Steps(starts, drafted * starts, accepted * starts)
