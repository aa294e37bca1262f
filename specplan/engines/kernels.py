"""Attention kernels, described by what they do with a verify step's rows."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class AttentionKernel:
    name: str
    tiles: tuple[int, ...]
    """The row tiles that it chooses from, smallest first."""
    packs: bool = True
    """A KV head's G query heads share a tile when several tokens are verified. All pack for one token."""
    split_kv_tokens: int | None = None
    """The longest query for which it still divides the context among idle SMs. None: any."""
