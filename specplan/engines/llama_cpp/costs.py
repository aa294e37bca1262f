"""What llama.cpp's kernels reach on a device. docs/dev/kernels.md gives the formulas that use these."""

from dataclasses import dataclass, field

from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.speculation.gate import Gate


@dataclass(frozen=True, slots=True)
class KernelCosts:
    """One backend's values. A rate "a cycle" is that of one SM, compute unit, GPU core or CPU thread."""

    bandwidth_share: float
    """The share of the peak bandwidth at which weights are read."""
    cache_bandwidth_share: float
    """The same for attention's cache."""
    launch_cycles: float
    """One kernel's start and finish."""
    mat_vec_macs: float
    """Multiply-adds a cycle in the mat-vec kernel, for a plain type such as Q4_0 or Q8_0."""
    k_quant_cost: float
    """How many times as much each token costs there in a K-quant, whose blocks have many scales."""
    tile_weights: float
    """Weights a cycle that the matrix kernel unpacks into a tile."""
    tile_share: float
    """The share of the peak matrix rate at which tiles are multiplied."""
    i_quant_cost: float = 1.5
    """As `k_quant_cost`, for the IQ types."""
    unpack_tokens: float = 0.5
    """Unpacking a weight in the mat-vec kernel takes as long as multiplying it for this many tokens."""
    sum_inputs: float = 256.0
    """Summing one output over its threads takes as long as multiplying this many more inputs."""
    fine_scale_cost: float = 1.0
    """A further factor for the K-quants that have a scale for every 16 weights, not every 32."""
    popular_share: float = 0.7
    """The share of a layer's experts among which the tokens of one pass choose."""
    unfused_launches: float = 1.0
    """The kernels added to each product in a pass of several tokens, for which nothing is fused."""
    sorting_launches: float = 5.0
    """The kernels that sort a layer's tokens by expert, for the matrix kernel."""
    idle_outputs: float = 32.0
    """The outputs' worth of time that each core idles in the last wave of a kernel of 32-token tiles."""
    vector_attention_macs: float = 12.0
    """Multiply-adds a cycle in the vector attention kernel."""
    small_op_share: float = 0.4
    """The share of the peak bandwidth that element-wise ops and recurrent states reach."""
    overlap: float = 2.5
    """The power of the smooth maximum of memory time and compute time. At 1 they add."""


@dataclass(frozen=True, slots=True)
class Costs:
    """Everything that is fitted to public runs of llama.cpp."""

    kernels: dict[ComputeBackend, KernelCosts]
    overheads: Overheads
    """The server's time on the host, which `llama-bench` does not pay."""
    logit_s: float
    """The host's time for each logit of a position that it samples."""
    routing_novelty: float
    """How independently a drafted token chooses its experts."""
    old_launch_factor: float
    """How many times `launch_cycles` a build from before b9000 took, which fused fewer kernels."""
    handover_s: float
    """Handing a pass from one card to the next, or from the CPU to a card."""
    host_bytes_per_s: float
    """The rate at which a usual desktop's or laptop's CPU reads offloaded weights."""
    host_macs: float = 8
    """Multiply-adds a cycle on one of its threads."""
    reshape_layer_s: float = 3e-5
    errors: dict[ComputeBackend, float] = field(default_factory=dict)
    """The log error in what a round adds to a step, with which ranges hold on rigs left out of the fit."""
    gate: Gate = Gate()  # noqa: RUF009 (a tuple cannot change)


CPU_COSTS = KernelCosts(
    bandwidth_share=0.7,
    cache_bandwidth_share=0.7,
    launch_cycles=6000,
    mat_vec_macs=8,
    k_quant_cost=1,
    tile_weights=8,
    tile_share=1,
    unfused_launches=0,
    vector_attention_macs=4,
)
"""Assumed, for cores with AVX2 or NEON. `calibrate` replaces them with a machine's own timings."""
