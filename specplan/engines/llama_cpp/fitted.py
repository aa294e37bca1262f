"""Written by `python -m benchmarks.fit_llama_cpp`. See reports/accuracy.md for the sources."""

from functools import partial

from specplan.core.names import ComputeBackend
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import Costs, KernelCosts

_kernels = partial(
    KernelCosts,
    i_quant_cost=1.22,
    unpack_tokens=1.14,
    sum_inputs=810,
    fine_scale_cost=1.38,
    popular_share=0.482,
    unfused_launches=0.587,
    sorting_launches=9.73,
    idle_outputs=47.4,
    vector_attention_macs=9.43,
    small_op_share=0.234,
    overlap=2.97,
)
COSTS = Costs(
    kernels={
        ComputeBackend.CUDA: _kernels(
            bandwidth_share=0.877,
            cache_bandwidth_share=0.755,
            launch_cycles=9.58e03,
            mat_vec_macs=51.5,
            k_quant_cost=1.3,
            tile_weights=6.73,
            tile_share=0.738,
        ),
        ComputeBackend.ROCM: _kernels(
            bandwidth_share=0.873,
            cache_bandwidth_share=0.633,
            launch_cycles=1.35e04,
            mat_vec_macs=16.9,
            k_quant_cost=1.32,
            tile_weights=3.17,
            tile_share=0.393,
        ),
        ComputeBackend.VULKAN: _kernels(
            bandwidth_share=0.915,
            cache_bandwidth_share=0.738,
            launch_cycles=1.78e04,
            mat_vec_macs=19.3,
            k_quant_cost=0.796,
            tile_weights=3.61,
            tile_share=0.528,
        ),
        ComputeBackend.SYCL: _kernels(
            bandwidth_share=0.87,
            cache_bandwidth_share=0.739,
            launch_cycles=1.26e04,
            mat_vec_macs=22.6,
            k_quant_cost=1.15,
            tile_weights=6.43,
            tile_share=0.593,
        ),
        ComputeBackend.METAL: _kernels(
            bandwidth_share=0.853,
            cache_bandwidth_share=0.768,
            launch_cycles=8.49e03,
            mat_vec_macs=29.1,
            k_quant_cost=0.743,
            tile_weights=11.4,
            tile_share=0.792,
        ),
    },
    overheads=Overheads(
        step_s=0.000261,
        round_s=0.000403,
        draft_pass_s=0.000153,
    ),
    logit_s=6.35e-10,
    routing_novelty=0.732,
    old_launch_factor=1.64,
    handover_s=0.000283,
    host_bytes_per_s=2.57e10,
    host_macs=8.06,
    reshape_layer_s=2.97e-05,
    errors={
        ComputeBackend.CUDA: 0.50,
        ComputeBackend.ROCM: 0.47,
        ComputeBackend.VULKAN: 0.42,
        ComputeBackend.SYCL: 0.59,
        ComputeBackend.METAL: 0.47,
    },
)
