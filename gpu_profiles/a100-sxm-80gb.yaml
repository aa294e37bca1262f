schema_version: 1
name: a100-sxm-80gb
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator.
nvml_name: A100-SXM4-80GB
compute_capability: [8, 0]
sm_count: {value: 108, origin: datasheet}
memory_bytes: {value: 85899345920, origin: datasheet}
bandwidth_bytes_per_s: {value: 2.039e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 3.12e+14, origin: datasheet}
l2_bytes: {value: 41943040, origin: datasheet}
nvlink_bytes_per_s: {value: 3.0e+11, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  origin: fitted
  source: Fitted to the public timings of ai-dynamo/aiconfigurator (Apache-2.0, NVIDIA).
  linear:
    bf16: {launch_s: 5.47e-06, bandwidth_share: 0.756, flops_share: 0.794, overlap: 2.64, l2_sm_bytes_per_s: 1.3e+10,
      depth_s: 1.8e-10, padding_share: 0.642, tail_waves: 0.0608, output_sm_s: 7.42e-11, quantise_sm_s: 3.5e-10,
      ragged_cost: 0.0351}
  attention:
    bf16: {launch_s: 1.23e-05, bandwidth_share: 0.866, flops_share: 0.825, overlap: 2.64, l2_sm_bytes_per_s: 1.42e+10,
      sm_bytes_per_s: 6.56e+10, block_s: 1.77e-06, chunk_tokens: 109, merge_s: 1.89e-06}
  latent_attention:
    bf16: {launch_s: 6.71e-06, bandwidth_share: 0.88, flops_share: 0.794, overlap: 1.12, l2_sm_bytes_per_s: 2.49e+10,
      sm_bytes_per_s: 2.06e+10, block_s: 1.7e-06, chunk_tokens: 128, merge_s: 5.0e-07}
  experts:
    bf16: {launch_s: 1.29e-05, bandwidth_share: 0.923, flops_share: 0.483, overlap: 1, l2_sm_bytes_per_s: 3.33e+10,
      depth_s: 9.61e-09, padding_rows: 11, row_sm_s: 6.91e-11, activation_sm_s: 1.63e-09}
  all_reduce:
    nvlink_2: {launch_s: 4.98e-06, link_share: 0.61, setup_s: 5.66e-06, setup_bytes: 8.76e+06}
    nvlink_4: {launch_s: 5.32e-06, link_share: 0.668, setup_s: 1.08e-05, setup_bytes: 767000}
    nvlink_8: {launch_s: 5.79e-06, link_share: 0.682, setup_s: 1.32e-05, setup_bytes: 291000}
