"""The rows of a log that only repeat a request: overlapping exports, a stream's chunks, a call's parents."""

import numpy as np
from numpy.typing import NDArray

from specplan.core.tables import Floats
from specplan.engines.readers.requests.columns import Chunk, Mask
from specplan.engines.readers.requests.dates import Readings
from specplan.engines.readers.requests.names import Kind, named
from specplan.engines.readers.requests.token_counts import Counts

Keys = NDArray[np.int64]
_CALLS, _PARENTS = {"llm", "generation"}, {"chain", "agent", "span", "tool"}


def parents(chunk: Chunk) -> Mask:
    """In a trace, such as LangSmith's, the spans around a model's call have its tokens too."""
    rows = np.zeros(len(chunk.places), bool)
    for name in named(Kind.OUTCOME, chunk.columns):
        if "type" in name.lower() and _CALLS & {cell.lower() for cell in set(map(str, chunk.columns[name]))}:
            rows |= [str(cell).lower() in _PARENTS for cell in chunk.columns[name]]
    return rows


def request_keys(chunk: Chunk, counts: Counts, times: Readings) -> Keys:
    """Equal for the rows of one request, and 0 for a row with no id.

    The calls that one user's request makes may share its id, so the prompt's length counts too. Each worker
    and each restart repeats a counter's ids, so with those the output and the time must be equal as well.
    """
    if not (names := named(Kind.ID, chunk.columns)):
        return np.zeros(len(chunk.places), np.int64)
    ids = list(map(str, chunk.first_of(names)))
    figures = [counts.prompt]
    if not any(map(str.isalpha, "".join(ids[:8]).replace("None", ""))):
        figures += [counts.output, *([np.fmax.reduce(list(times.values()))] if times else [])]
    keys = np.fromiter(map(hash, zip(ids, *(one.tolist() for one in figures), strict=True)), np.int64)
    return np.where([cell in ("", "None") for cell in ids], 0, keys)


def repeats(keys: Keys, outputs: Floats) -> Mask:
    """All of a request's rows but the one with most output. An id that many rows have is a placeholder."""
    rows = np.zeros(len(keys), bool)
    ordered = np.sort(keys[keys != 0])
    if (ordered[1:] == ordered[:-1]).any():
        order = np.argsort(-outputs, kind="stable")
        _, first, group, sizes = np.unique(keys[order], True, True, True)
        rows[order] = sizes[group] <= max(4, len(keys) / 20)
        rows[order[first]] = False
    return np.logical_and(rows, keys)
