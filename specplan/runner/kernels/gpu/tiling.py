"""How the Triton kernels divide a pass among a GPU's thread blocks. This module does not need Triton."""

from dataclasses import dataclass
from functools import cache
from math import ceil

import torch
from torch import Tensor

from specplan.runner.kernels.attention import LayerCache, Scoring
from specplan.runner.layout import PassLayout

TILES = (16, 32, 64, 128)
"""The numbers of query rows that a thread block can hold."""
MOST_SPLITS = 64
DEFAULT_TILE_ROWS = 128
_LEAST_SPLIT_KEYS = 128  # a shorter split takes longer to merge than to read
_FULL_ENOUGH = 0.85  # of the best use of the SMs that any number of splits would give


@dataclass(frozen=True, slots=True)
class Chip:
    """What the division of the work depends on."""

    sms: int
    capability: tuple[int, int]

    @staticmethod
    @cache
    def of(device: torch.device) -> "Chip":
        """On a CPU, Triton's interpreter divides the work as a small Hopper GPU would."""
        if device.type != "cuda":
            return Chip(4, (9, 0))
        properties = torch.cuda.get_device_properties(device)
        return Chip(properties.multi_processor_count, (properties.major, properties.minor))


@dataclass(frozen=True, slots=True)
class BlockShape:
    """One thread block's share of the work, and the resources that it gets."""

    rows: int
    keys: int
    """The keys that one turn of its loop reads."""
    warps: int
    stages: int
    """The depth of its pipeline of loads."""

    @property
    def per_sm(self) -> int:
        """About how many such blocks an SM runs at once, as registers and shared memory allow."""
        return 2 if self.warps == 4 else 1


@dataclass(frozen=True, slots=True)
class Division:
    """Each KV head of each sequence gets `tiles` times `splits` thread blocks."""

    shape: BlockShape
    tiles: int
    splits: int | None
    """Into how many parts a head's keys are cut. None leaves them whole, with nothing to merge."""


def padded(size: int, least: int = 16) -> int:
    """Triton's arrays have sides that are powers of two, and its products need sides of 16 or more."""
    return max(least, 1 << (size - 1).bit_length())


@cache
def block_shape(packed_rows: int, tile_rows: int, head_dim: int, chip: Chip) -> BlockShape:
    """A pass that is smaller than the tile runs in the smallest block that holds it.

    The limits here keep every block within its GPU's shared memory, and from spilling registers.
    """
    rows, major = min(padded(packed_rows), tile_rows), chip.capability[0]
    # Only Hopper's and the B200's tensor cores read their operands from shared memory, sparing registers.
    is_roomy = major in (9, 10)
    if head_dim > 128:
        rows, stages = (rows, 3) if is_roomy else (min(rows, 64), 2)
        return BlockShape(rows, 32, 8 if rows >= 64 else 4, stages)
    if (rows, head_dim, major) == (128, 128, 9):
        return BlockShape(rows, 128, 8, 3)  # alone on its SM, it needs long turns to keep tensor cores busy
    warps = 8 if rows == 128 else 4
    if rows >= 64 and head_dim > 64 and not is_roomy and (chip.capability, head_dim) != ((8, 0), 128):
        return BlockShape(rows, 32, warps, 4)  # with 64 keys, only an A100 with unpadded heads does not spill
    return BlockShape(rows, 64, warps, 3)


def divide(
    query: Tensor, cache: LayerCache, layout: PassLayout, scoring: Scoring, tile_rows: int
) -> Division:
    sequences, width, heads, key_dim = query.shape
    _, kv_heads, _, value_dim = cache.values.shape
    chip, packed_rows, settled = Chip.of(query.device), width * heads // kv_heads, layout.span - layout.block
    shape = block_shape(packed_rows, tile_rows, max(key_dim, value_dim), chip)
    tiles, keys = ceil(packed_rows / shape.rows), min(settled, scoring.window or settled)
    most = min(keys // _LEAST_SPLIT_KEYS, MOST_SPLITS)
    # Whether to split does not depend on the draft, so that plain and verify steps launch the same kernels.
    if most < 2 or _fewest_that_fill(sequences * kv_heads, 2 * chip.sms, most) == 1:
        return Division(shape, tiles, None)
    return Division(
        shape, tiles, _fewest_that_fill(sequences * kv_heads * tiles, shape.per_sm * chip.sms, most)
    )


@cache
def _fewest_that_fill(blocks: int, slots: int, most: int) -> int:
    """The number of splits. Blocks run in waves of `slots`, and a nearly empty last wave wastes the GPU."""
    used = [blocks * splits / slots / ceil(blocks * splits / slots) for splits in range(1, most + 1)]
    return next(splits for splits, share in enumerate(used, 1) if share >= _FULL_ENOUGH * max(used))


@dataclass(frozen=True, slots=True)
class ExpertBlock:
    """A thread block's tile of one expert's product."""

    rows: int
    columns: int
    depth_bytes: int
    """How much of each row one turn of its loop reads."""


def expert_block(tokens: int) -> ExpertBlock:
    """An expert gets each token at most once, so up to 64 tokens its rows always fit one tile.

    A small pass uses few experts, and needs narrow blocks to give every SM some weights to read.
    """
    return ExpertBlock(16, 64, 256) if tokens <= 16 else ExpertBlock(64, 128, 128)
