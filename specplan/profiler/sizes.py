"""How large each microbenchmark is, and how much memory they hold together."""

import math
from dataclasses import dataclass, replace

from specplan.profiler.identity import Identity

HEAD_DIM = 128
FLASH_HEADS = 4
_POOL_CACHES = 4
_MIB = 2**20
_WEIGHT_BYTES = (2, 2, 4)
"""The linear layers are measured in bf16, fp16 and fp32."""
_SYNTHETIC_WEIGHTS = 350
"""The layers of the synthetic models together hold about this many times hidden x hidden weights."""
_LINEAR_EDGES = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
_ALLOCATOR_SLACK = 1.15
_CUDA_WORKSPACE_BYTES = 768 * _MIB
"""An allowance for what CUDA itself takes: cuBLAS's workspaces, the loaded kernels and the graphs."""


def _both_sides(*edges: int) -> tuple[int, ...]:
    return tuple(rows for edge in edges for rows in (edge, edge + 1))


@dataclass(frozen=True, slots=True)
class AttentionLoad:
    sequences: int
    kv_heads: int
    contexts: tuple[int, ...]

    @property
    def heads(self) -> int:
        return self.sequences * self.kv_heads


@dataclass(frozen=True, slots=True)
class Sizes:
    budget_s: float
    cache_bytes: int
    """The last-level cache. Weights must not stay in it between two uses."""
    buffer_bytes: int
    """The buffer that is read and copied to measure bandwidth."""
    square: tuple[int, int]
    """The rows, and the side of the matrix, of the product that measures the FLOP rate."""
    matrices: tuple[tuple[int, int], ...]
    linear_rows: tuple[int, ...]
    attention_loads: tuple[AttentionLoad, ...]
    """Lightest first. The last has at least four KV heads for each SM or thread."""
    attention_rows: tuple[int, ...]
    flash_sequences: int = 0
    """One for each SM, each with `FLASH_HEADS` heads. None on a CPU: no plan there uses PyTorch's tile."""
    flash_context: int = 0
    flash_rows: tuple[int, ...] = (1, 8, *_both_sides(16, 32, 64, 128, 192, 256, 384))
    hidden: int = 768
    """The hidden size of the synthetic models."""

    def matrix_pairs(self, shape: tuple[int, int], weight_bytes: float) -> int:
        """How many pairs of matrices of this shape fill the cache twice over."""
        return math.ceil(self.cache_bytes / (math.prod(shape) * weight_bytes))

    def kv_pool_values(self, value_bytes: int) -> int:
        """The keys and values that attention's trials read in turn. They overfill the cache."""
        largest = max(2 * load.heads * max(load.contexts) * HEAD_DIM for load in self.attention_loads)
        return max(largest, _POOL_CACHES * self.cache_bytes // value_bytes)

    def needed_bytes(self, *, on_gpu: bool) -> float:
        """The benchmarks take turns, so all of their tensors exist at once."""
        value_bytes = 2 if on_gpu else 4
        tensors = self.buffer_bytes + self._linear_bytes() + self._attention_bytes(value_bytes)
        rows, side = self.square
        tensors += (sum(_WEIGHT_BYTES) + 1) * (rows + side) * side + 4 * max(rows, side) * side
        tensors += 2 * (_SYNTHETIC_WEIGHTS * self.hidden**2 + 8 * self.cache_bytes)  # and their vocabularies
        return _ALLOCATOR_SLACK * tensors + (_CUDA_WORKSPACE_BYTES if on_gpu else 0)

    def _linear_bytes(self) -> int:
        weights = sum(
            2 * self.matrix_pairs(shape, width) * math.prod(shape) * width
            for shape in self.matrices
            for width in _WEIGHT_BYTES
        )
        return weights + 4 * len(_WEIGHT_BYTES) * max(self.linear_rows) * sum(map(sum, self.matrices))

    def _attention_bytes(self, value_bytes: int) -> int:
        entry_bytes, flash_heads = HEAD_DIM * value_bytes, self.flash_sequences * FLASH_HEADS
        total = 2 * flash_heads * (self.flash_context + max(self.flash_rows)) * entry_bytes
        for load in self.attention_loads:
            total += load.heads * max(self.attention_rows) * entry_bytes
            total += load.sequences * sum(self.attention_rows) * sum(load.contexts) * value_bytes  # masks
        return total + self.kv_pool_values(value_bytes) * value_bytes


TOY_SIZES = Sizes(
    budget_s=0,
    cache_bytes=2**14,
    buffer_bytes=_MIB,
    square=(32, 64),
    matrices=((32, 64), (64, 256)),
    linear_rows=(1, 2, 4, 8, 16),
    attention_loads=(AttentionLoad(1, 2, (32, 64)), AttentionLoad(4, 2, (32, 64))),
    attention_rows=(1, 4, 16, 17),
    flash_sequences=1,
    flash_context=64,
    flash_rows=(1, 16, 32),
    hidden=64,
)
"""These run every benchmark in a moment, to rehearse the code. Their timings mean nothing."""


def cpu_sizes(cpu: Identity) -> Sizes:
    contexts = (96, 1056)  # the last chunk of keys is half full, as it is on average
    return Sizes(
        budget_s=45,
        cache_bytes=min(cpu.cache_bytes, 128 * _MIB),
        buffer_bytes=int(min(max(512 * _MIB, 8 * cpu.cache_bytes), 2048 * _MIB, cpu.memory_bytes / 16)),
        square=(512, 2048),
        matrices=((384, 1024), (1024, 3072), (2048, 8192)),
        linear_rows=(*range(1, 14), 16, 18, 20, 24, 25, 32, 48, 64, 128),
        attention_loads=(AttentionLoad(1, 4, contexts), AttentionLoad(max(cpu.workers, 8), 4, contexts)),
        attention_rows=(1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, *_both_sides(128)),
    )


def gpu_sizes(gpu: Identity, free_bytes: float) -> Sizes:
    """The largest sizes that fit in `free_bytes`, or the smallest if none does."""
    large = Sizes(
        budget_s=30,
        cache_bytes=gpu.cache_bytes,
        buffer_bytes=1024 * _MIB,
        square=(8192, 8192),
        matrices=((512, 1536), (2048, 4096), (4096, 8192), (6144, 16384)),
        # At batch 32 and G = 4, the attention tile's edge falls on 1,024 rows, where products step too.
        linear_rows=(1, 2, 3, 4, 6, *_both_sides(*_LINEAR_EDGES), 512, *_both_sides(1024), 1152),
        attention_loads=_gpu_loads(gpu.workers, 2048),
        attention_rows=(1, 2, 4, 8, *_both_sides(16, 32, 64, 128, 192, 256, 320), 384),
        flash_sequences=gpu.workers,
        flash_context=2048,
    )
    medium = replace(
        large,
        buffer_bytes=max(512 * _MIB, 6 * gpu.cache_bytes),
        square=(4096, 4096),
        matrices=((512, 1536), (2048, 4096), (4096, 12288)),
    )
    small = replace(
        medium,
        buffer_bytes=max(256 * _MIB, 6 * gpu.cache_bytes),
        matrices=((512, 1536), (2048, 2048), (4096, 6144)),
        attention_loads=_gpu_loads(gpu.workers, 1024),
        flash_context=1024,
    )
    return next((one for one in (large, medium) if one.needed_bytes(on_gpu=True) <= free_bytes), small)


def _gpu_loads(sms: int, context: int) -> tuple[AttentionLoad, ...]:
    """One head, one sequence of 8 KV heads, and then half a head, one head and four heads for each SM.

    The lightest loads also get a long context, since they are the ones that a kernel splits among SMs.
    """
    alone = [AttentionLoad(1, kv_heads, (128, context, 16 * context)) for kv_heads in (1, 8)]
    batches = sorted({sms // 16, sms // 8} - {0, 1})  # rounded down, so that one wave holds them
    partly_full = [AttentionLoad(batch, 8, (128, 2 * context)) for batch in batches]
    return (*alone, *partly_full, AttentionLoad(max(math.ceil(sms / 2), 2), 8, (128, context)))
