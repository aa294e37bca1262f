"""An attention kernel, described by how it lays the query rows of a verify step out in tiles."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class AttentionKernel:
    name: str
    tiles: tuple[int, ...]
    """The tile heights, in query rows, that the kernel chooses from, smallest first."""
    packs: bool = True
    """Whether the G query heads of one KV head share a tile in a verify step. In a plain step all do."""
    split_kv_tokens: int | None = None
    """The most query tokens for which it still splits the context among idle SMs. None means no limit."""
    token_per_block: bool = False
    """For a kernel that does not pack: a thread block takes one token's heads, not one head's tokens."""
    most_splits: int | None = None
    """The most pieces into which it splits a context. None means as many as there are SMs."""
    portable: bool = False
    """It is written for any GPU and loads 16 or 32 entries at a time, so that each block reads slowly."""
    last_resort: bool = False
    """An engine chooses it only where none of its other backends takes the model."""

    def with_largest_tile(self, rows: int) -> "AttentionKernel":
        return (
            self
            if rows == self.tiles[-1]
            else replace(self, tiles=(*(tile for tile in self.tiles if tile < rows), rows))
        )


PREFILL = AttentionKernel("a prefill kernel", (128,))
