"""Written by `python -m benchmarks.fit_llama_cpp`. See reports/accuracy.md for the sources."""

from functools import partial

from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import Costs, KernelCosts

_kernels = partial(
    KernelCosts,
    i_quant_cost=1.37,
    unpack_tokens=0.541,
    sum_inputs=1.05e03,
    reread_share=0.95,
    popular_share=0.488,
    unfused_launches=0.594,
    sorting_launches=12.3,
    idle_outputs=45.2,
    vector_attention_macs=10,
    small_op_share=0.254,
    overlap=2.17,
)
COSTS = Costs(
    kernels={
        ComputeBackend.CUDA: _kernels(
            bandwidth_share=0.874,
            cache_bandwidth_share=0.774,
            launch_cycles=8.6e03,
            mat_vec_macs=51.3,
            k_quant_cost=1.29,
            tile_weights=6.11,
            tile_share=0.757,
        ),
        ComputeBackend.ROCM: _kernels(
            bandwidth_share=0.883,
            cache_bandwidth_share=0.64,
            launch_cycles=1.7e04,
            mat_vec_macs=21.2,
            k_quant_cost=1.53,
            tile_weights=7.33,
            tile_share=0.677,
        ),
        ComputeBackend.VULKAN: _kernels(
            bandwidth_share=0.916,
            cache_bandwidth_share=0.745,
            launch_cycles=1.89e04,
            mat_vec_macs=24.3,
            k_quant_cost=0.983,
            tile_weights=3.77,
            tile_share=0.587,
        ),
        ComputeBackend.METAL: _kernels(
            bandwidth_share=0.897,
            cache_bandwidth_share=0.776,
            launch_cycles=9.39e03,
            mat_vec_macs=29.7,
            k_quant_cost=1.02,
            tile_weights=9.63,
            tile_share=0.789,
        ),
    },
    overheads=Overheads(
        step_s=0.000179,
        round_s=0.000569,
        draft_pass_s=0.000208,
    ),
    logit_s=1.03e-09,
    routing_novelty=0.823,
    old_launch_factor=1.63,
    handover_s=0.000828,
    host_bytes_per_s=2.53e10,
)
COST_ERROR = 0.43
"""The 80th percentile of the log error in what a round adds to a step, on rigs left out of the fit."""
