"""The tile rule, and how a verify step's rows fall into an attention kernel's tiles."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Numbers


def longest_draft_in_tile(tile_rows: int, group_size: int) -> int:
    """The tile rule, floor(T / G) − 1: 128/8 − 1 = 15.

    Verifying D drafted tokens gives each KV head G × (1 + D) query rows. While they fit in one tile of T
    rows, the kernel walks the cache once, as it does for a plain step.
    """
    return max(tile_rows // group_size - 1, 0)


class Tiling(NamedTuple):
    """The blocks that serve one KV head of one sequence. Each walks the whole context."""

    blocks: Numbers
    tile_rows: Numbers


def tiling(kernel: AttentionKernel, group_size: float, query_tokens: Numbers) -> Tiling:
    """The smallest tile that holds the rows, or as many of the largest as they need."""
    rows: Numbers
    separate: Numbers
    if kernel.packs:
        rows, separate = group_size * query_tokens, 1.0
    elif kernel.token_per_block:
        rows, separate = group_size, query_tokens
    else:
        single = np.less_equal(query_tokens, 1)
        rows, separate = np.where(single, group_size, query_tokens), np.where(single, 1.0, group_size)
    tiles = np.array(kernel.tiles, dtype=float)
    tile = tiles[np.searchsorted(tiles[:-1], rows)]
    return Tiling(separate * np.ceil(rows / tile), tile)


def padded_rows(kernel: AttentionKernel, group_size: float, query_tokens: Numbers) -> Numbers:
    """One KV head's rows, padded to whole tiles of the kernel's largest: the measure of utilization.

    A smaller tile saves time, which `tiling` counts, but leaves the rest of the hardware's tile unused.
    """
    blocks, tile_rows = tiling(replace(kernel, tiles=kernel.tiles[-1:]), group_size, query_tokens)
    return blocks * tile_rows
