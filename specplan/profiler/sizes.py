"""How large each microbenchmark is. A GPU needs far more work than a CPU to show its rates."""

from dataclasses import dataclass

_MIB = 2**20


def _pairs(*edges: int) -> tuple[int, ...]:
    return tuple(rows for edge in edges for rows in (edge, edge + 1))


@dataclass(frozen=True, slots=True)
class Sizes:
    budget_s: float
    cache_bytes: int
    """The last-level cache, which weights must not stay in between two uses."""
    buffer_bytes: int
    """For bandwidth."""
    square: tuple[int, int]
    """Rows, and the side of the matrix, for the FLOP rate."""
    matrices: tuple[tuple[int, int], ...]
    linear_rows: tuple[int, ...]
    contexts: tuple[int, ...]
    tile_context: int
    hidden: int = 768
    """Of the synthetic models."""
    attention_rows: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
    tile_rows: tuple[int, ...] = (1, 8, *_pairs(16, 32, 64, 128, 192, 256, 384))


def cpu_sizes(cache_bytes: int, memory_bytes: float) -> Sizes:
    return Sizes(
        budget_s=45,
        cache_bytes=min(cache_bytes, 128 * _MIB),
        buffer_bytes=int(min(max(512 * _MIB, 8 * cache_bytes), 2048 * _MIB, memory_bytes / 16)),
        square=(512, 2048),
        matrices=((384, 1024), (1024, 3072), (2048, 8192)),
        linear_rows=(*range(1, 20), *_pairs(24, 28, 32), 48, 64, 128),
        contexts=(64, 512),
        tile_context=1024,
    )


def gpu_sizes(cache_bytes: int, memory_bytes: float) -> Sizes:
    return Sizes(
        budget_s=30,
        cache_bytes=cache_bytes,
        buffer_bytes=int(min(1024 * _MIB, memory_bytes / 16)),
        square=(8192, 8192),
        matrices=((512, 1536), (2048, 4096), (4096, 8192), (6144, 16384)),
        linear_rows=(1, 2, 3, 4, 6, *_pairs(8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384), 512, 1024),
        contexts=(128, 2048),
        tile_context=2048,
    )
