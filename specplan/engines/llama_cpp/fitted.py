"""Written by `python -m benchmarks.fit_llama_cpp`. See reports/accuracy.md for the sources."""

from functools import partial

from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import Costs, KernelCosts

_kernels = partial(
    KernelCosts,
    i_quant_cost=1.38,
    unpack_tokens=0.514,
    sum_inputs=868,
    reread_share=0.956,
    popular_share=0.491,
    unfused_launches=0.595,
    sorting_launches=11.9,
    idle_outputs=46,
    vector_attention_macs=10.1,
    small_op_share=0.248,
    overlap=2.23,
)
COSTS = Costs(
    kernels={
        ComputeBackend.CUDA: _kernels(
            bandwidth_share=0.872,
            cache_bandwidth_share=0.773,
            launch_cycles=8.71e03,
            mat_vec_macs=50.1,
            k_quant_cost=1.3,
            tile_weights=6.15,
            tile_share=0.758,
        ),
        ComputeBackend.ROCM: _kernels(
            bandwidth_share=0.883,
            cache_bandwidth_share=0.639,
            launch_cycles=1.74e04,
            mat_vec_macs=21.2,
            k_quant_cost=1.65,
            tile_weights=7.37,
            tile_share=0.678,
        ),
        ComputeBackend.VULKAN: _kernels(
            bandwidth_share=0.914,
            cache_bandwidth_share=0.744,
            launch_cycles=1.94e04,
            mat_vec_macs=28.4,
            k_quant_cost=1.19,
            tile_weights=3.8,
            tile_share=0.588,
        ),
        ComputeBackend.METAL: _kernels(
            bandwidth_share=0.904,
            cache_bandwidth_share=0.762,
            launch_cycles=1.02e04,
            mat_vec_macs=30.7,
            k_quant_cost=1.12,
            tile_weights=9.72,
            tile_share=0.792,
        ),
    },
    overheads=Overheads(
        step_s=0.000183,
        round_s=0.000555,
        draft_pass_s=0.000209,
    ),
    logit_s=1.03e-09,
    routing_novelty=0.826,
    old_launch_factor=1.61,
    handover_s=0.000853,
    host_bytes_per_s=2.53e10,
)
COST_ERROR = 0.42
"""The 80th percentile of the log error in what a round adds to a step, on rigs left out of the fit."""
