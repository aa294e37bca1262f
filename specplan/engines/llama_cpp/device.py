"""A device that runs llama.cpp's kernels, whose cost follows the tokens in a pass and not the roofline.

The mat-vec kernel reads each weight once, but has no tensor cores, so its arithmetic grows with every token.
Past a limit a matrix kernel takes over, whose cost is flat inside a tile. The cost may fall or jump there.
"""

from copy import copy

import numpy as np

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.core.names import Origin
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads, Numbers, OpTime, Routing
from specplan.cost.roofline import ACTIVATION_BYTES
from specplan.cost.tiles import tiling
from specplan.engines.llama_cpp.costs import KernelCosts
from specplan.engines.llama_cpp.kernels import FLOAT_TYPES, Dispatch
from specplan.hardware.profile import Profile
from specplan.hardware.rates import flop_rate, link

_GPU_CLOCK_HZ = 1.75e9
_CPU_CLOCK_HZ = 3e9
"""Both are assumed for a profile that states no clock."""
_PROFILED_SHARE = 0.9
"""Assumed: the share of the peak bandwidth that `profile-gpu` measures."""
_ALL_REDUCE_S = 20e-6
"""Assumed: the latency of one all-reduce between two cards, over PCIe."""
_FINE_SCALES = ("Q2_K", "Q3_K", "Q6_K")
_ATTENTION_LAUNCHES = 2  # the kernel, and merging its splits of the context
_EXPERT_LAUNCHES = 4  # choosing the experts, their two products, and the weighted sum


def tensor_type(weight: WeightFormat) -> str:
    """A format that GGUF lacks (AWQ, fp8) is costed as the GGUF type of about its size."""
    return weight.tensor_type or ("F16" if weight.bits >= 16 else "Q8_0" if weight.bits >= 8 else "Q4_K")


class LlamaCppDevice:
    def __init__(self, profile: Profile, dispatch: Dispatch, costs: KernelCosts) -> None:
        self._profile, self._dispatch, self._costs = profile, dispatch, costs
        self._bytes_per_s, self._cores = profile.bandwidth_bytes_per_s.value, profile.sm_count.value
        if profile.bandwidth_bytes_per_s.origin is Origin.MEASURED:
            self._bytes_per_s /= _PROFILED_SHARE
        usual_hz = _CPU_CLOCK_HZ if profile.kind == "cpu" else _GPU_CLOCK_HZ
        clock_hz = profile.clock_hz.value if profile.clock_hz else usual_hz
        self._cycles_per_s, self._launch_s = self._cores * clock_hz, costs.launch_cycles / clock_hz

        self._lane_cycles_per_s = self._cycles_per_s * dispatch.lanes
        self._mat_vec_macs_per_s = costs.mat_vec_macs * self._lane_cycles_per_s
        self._matrix_macs_per_s = costs.tile_share * flop_rate(profile, Dtype.BF16).value / 2
        self._tile_macs_per_s = self._matrix_macs_per_s
        if dispatch.int8_macs_per_cycle:
            self._tile_macs_per_s = costs.tile_share * dispatch.int8_macs_per_cycle * self._cycles_per_s
        self._tiles, self._arithmetic_factor = np.array(dispatch.tiles, dtype=float), 1.0

    def with_arithmetic(self, factor: float) -> "LlamaCppDevice":
        device = copy(self)
        device._arithmetic_factor = factor
        return device

    def linear(self, rows: Numbers, inputs: float, outputs: float, weight: WeightFormat) -> OpTime:
        costs, kind = self._costs, tensor_type(weight)
        tiled = np.greater(rows, self._dispatch.dense.of(kind))
        memory_s = self._read_s(inputs * outputs, weight)
        idle_outputs = costs.idle_outputs * self._cores * np.minimum(self._tile(rows) / 32, 1)
        compute_s = np.where(
            tiled,
            inputs * (outputs + idle_outputs) * self._tiled_s(rows, kind),
            (inputs + costs.sum_inputs) * outputs * self._mat_vec_s(rows, kind),
        )
        if few := self._dispatch.few_token_tile:
            # It takes over where it beats the mat-vec kernel, so a tile costs no more than that does there.
            at_limit_s = self._mat_vec_s(self._dispatch.dense.of(kind) + 1, kind) * inputs * outputs
            compute_s = np.minimum(
                compute_s, np.where(np.less_equal(rows, 2 * few), np.ceil(rows / few) * at_limit_s, np.inf)
            )
        launches = 1 + costs.unfused_launches * np.greater(rows, 1)
        return self._op(launches, memory_s, compute_s)

    def experts(
        self,
        rows: Numbers,
        active: Numbers,
        inputs: float,
        width: float,
        gated: bool,
        weight: WeightFormat,
        *,
        routing: Routing,
    ) -> OpTime:
        """The mat-vec kernel runs once for each token and expert. The matrix kernel runs once an expert."""
        costs, kind, tokens = self._costs, tensor_type(weight), rows / routing.top_k
        active = self._popular(active, routing)
        weights = (3 if gated else 2) * inputs * width
        tiled = np.greater(tokens, self._dispatch.experts.of(kind))
        outputs = (2 if gated else 1) * width + inputs
        compute_s = np.where(
            tiled,
            active * weights * self._tiled_s(rows / active, kind),
            rows * (weights + costs.sum_inputs * outputs) * self._mat_vec_s(1.0, kind),
        )
        launches = _EXPERT_LAUNCHES * (1 + costs.unfused_launches * np.greater(tokens, 1))
        return self._op(
            launches + costs.sorting_launches * tiled, self._read_s(active * weights, weight), compute_s
        )

    def attention(
        self, kernel: AttentionKernel, heads: Heads, batch: Numbers, query_tokens: Numbers, context: Numbers
    ) -> OpTime:
        costs, dispatch, width = self._costs, self._dispatch, heads.key_dim + heads.value_dim
        entries = batch * context * heads.kv_heads
        group_size = heads.query_heads / heads.kv_heads
        vector = np.less_equal(query_tokens, dispatch.vector_attention_tokens)

        entry_bytes: Numbers = heads.entry_bytes
        expand_s: Numbers = 0.0
        plain_bytes = ACTIVATION_BYTES * (width if heads.kv_heads > 1 else heads.key_dim)
        if heads.entry_bytes < plain_bytes and dispatch.quantised_cache_tokens < np.inf:
            expands = np.greater(query_tokens, dispatch.quantised_cache_tokens)
            moved_bytes = expands * entries * (heads.entry_bytes + ACTIVATION_BYTES * width)
            expand_s = moved_bytes / (costs.bandwidth_share * self._bytes_per_s)
            entry_bytes = np.where(expands, ACTIVATION_BYTES * width, entry_bytes)
            vector = vector | ~expands  # only the vector kernel reads a quantised cache

        blocks, tile_rows = tiling(kernel, group_size, query_tokens)
        compute_s = (entries * width) * np.where(
            vector,
            group_size * query_tokens / (costs.vector_attention_macs * self._cycles_per_s),
            blocks * tile_rows / self._matrix_macs_per_s,
        )
        memory_s = entries * entry_bytes / (costs.cache_bandwidth_share * self._bytes_per_s)
        time = self._op(_ATTENTION_LAUNCHES, memory_s, compute_s)
        return OpTime(time.total_s + expand_s, memory_s + expand_s, compute_s)

    def all_reduce(self, message_bytes: Numbers, gpus: int) -> Numbers:
        return (gpus - 1) * (_ALL_REDUCE_S + 2 * message_bytes / gpus / link(self._profile, gpus)[1])

    def all_to_all(self, sent_bytes: Numbers, gpus: int) -> Numbers:
        return _ALL_REDUCE_S + sent_bytes / link(self._profile, gpus)[1]

    def small_ops(self, count: float, moved_bytes: Numbers) -> Numbers:
        return count * self._launch_s + moved_bytes / (self._costs.small_op_share * self._bytes_per_s)

    def ridge_rows(self, weight: WeightFormat) -> float:
        """The matrix kernel's ridge. The mat-vec kernel has its limit in place of one."""
        rate = self._matrix_macs_per_s if tensor_type(weight) in FLOAT_TYPES else self._tile_macs_per_s
        return max(float(self._read_s(1, weight) * rate), self._dispatch.tiles[0])

    def _popular(self, active: Numbers, moe: Routing) -> Numbers:
        """The experts that a pass reads, where uniform routing over all of them would read `active`."""
        if moe.top_k == moe.experts:
            return active
        tokens = np.log(np.maximum(1 - active / moe.experts, 1e-12)) / np.log(1 - moe.top_k / moe.experts)
        pool = moe.top_k + self._costs.popular_share * (moe.experts - moe.top_k)
        read: Numbers = pool * (1 - (1 - moe.top_k / pool) ** tokens)
        return read

    def _read_s(self, weights: Numbers, weight: WeightFormat) -> Numbers:
        return weights * weight.bytes_per_weight / (self._costs.bandwidth_share * self._bytes_per_s)

    def _mat_vec_s(self, rows: Numbers, kind: str) -> Numbers:
        """Seconds of arithmetic for each weight."""
        costs = self._costs
        cost = costs.k_quant_cost if kind.endswith("_K") else costs.i_quant_cost if "IQ" in kind else 1.0
        cost = cost * (costs.fine_scale_cost if kind in _FINE_SCALES else 1)
        unpacks = np.maximum(np.ceil(rows / self._dispatch.tokens_a_read.of(kind)), 1)
        return (costs.unpack_tokens * unpacks + rows) * (cost / self._mat_vec_macs_per_s)

    def _tile(self, rows: Numbers) -> Numbers:
        """The smallest tile that holds the rows, or else the largest."""
        return self._tiles[self._tiles[:-1].searchsorted(rows)]

    def _tiled_s(self, rows: Numbers, kind: str) -> Numbers:
        """Seconds of arithmetic for each weight, which is unpacked again for every tile of tokens."""
        tile = self._tile(rows)
        if kind in FLOAT_TYPES:
            tile_s = tile / self._matrix_macs_per_s
        else:
            tile_s = 1 / (self._costs.tile_weights * self._lane_cycles_per_s) + tile / self._tile_macs_per_s
        seconds: Numbers = np.ceil(rows / tile) * tile_s
        return seconds

    def _op(self, launches: Numbers, memory_s: Numbers, compute_s: Numbers) -> OpTime:
        power, compute_s = self._costs.overlap, self._arithmetic_factor * compute_s
        busy_s = (memory_s**power + compute_s**power) ** (1 / power)
        return OpTime(launches * self._launch_s + busy_s, memory_s, compute_s)
