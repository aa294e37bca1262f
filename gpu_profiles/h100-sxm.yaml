schema_version: 1
name: h100-sxm
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator.
nvml_name: H100 80GB HBM3
compute_capability: [9, 0]
sm_count: {value: 132, origin: datasheet}
memory_bytes: {value: 85899345920, origin: datasheet}
bandwidth_bytes_per_s: {value: 3.35e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 9.89e+14, origin: datasheet}
  fp8: {value: 1.978e+15, origin: datasheet}
l2_bytes: {value: 5.24288e+07, origin: datasheet}
nvlink_bytes_per_s: {value: 4.5e+11, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  origin: fitted
  source: Fitted to the public timings of ai-dynamo/aiconfigurator (Apache-2.0, NVIDIA).
  linear:
    bf16: {launch_s: 2.76e-06, bandwidth_share: 0.893, flops_share: 0.89, overlap: 3.69, l2_sm_bytes_per_s: 1.8e+10,
      depth_s: 2.64e-10, padding_share: 0.245, tail_waves: 0.0939, output_sm_s: 4.96e-11, quantise_sm_s: 3.5e-10,
      ragged_cost: 0.0231}
    fp8: {launch_s: 5.03e-06, bandwidth_share: 0.866, flops_share: 0.766, overlap: 5, l2_sm_bytes_per_s: 2.54e+10,
      depth_s: 3.35e-10, padding_share: 1, tail_waves: 0.32, output_sm_s: 9.16e-11, quantise_sm_s: 2.95e-10,
      ragged_cost: 0.296}
  attention:
    bf16: {launch_s: 1.04e-05, bandwidth_share: 0.929, flops_share: 0.887, overlap: 3.35, l2_sm_bytes_per_s: 5.67e+10,
      sm_bytes_per_s: 1.83e+11, block_s: 2.49e-06, chunk_tokens: 155, merge_s: 7.41e-07}
    fp8: {launch_s: 1.18e-05, bandwidth_share: 0.928, flops_share: 0.843, overlap: 2.7, l2_sm_bytes_per_s: 2.98e+10,
      sm_bytes_per_s: 8.96e+10, block_s: 3.41e-06, chunk_tokens: 320, merge_s: 6.69e-07}
  latent_attention:
    bf16: {launch_s: 9.04e-06, bandwidth_share: 0.934, flops_share: 0.967, overlap: 6.89, l2_sm_bytes_per_s: 2.28e+10,
      sm_bytes_per_s: 2.32e+11, block_s: 6.1e-06, chunk_tokens: 87.1, merge_s: 1.33e-06}
    fp8: {launch_s: 7.15e-06, bandwidth_share: 1, flops_share: 0.909, overlap: 6.21, l2_sm_bytes_per_s: 2.36e+10,
      sm_bytes_per_s: 1.4e+11, block_s: 9.09e-06, chunk_tokens: 204, merge_s: 1.14e-06}
  experts:
    bf16: {launch_s: 2.83e-05, bandwidth_share: 0.938, flops_share: 0.821, overlap: 1.1, l2_sm_bytes_per_s: 4.11e+10,
      depth_s: 1.62e-09, padding_rows: 14.5, row_sm_s: 1.89e-10, activation_sm_s: 1.13e-09}
    fp8: {launch_s: 3.71e-05, bandwidth_share: 0.886, flops_share: 0.392, overlap: 2.02, l2_sm_bytes_per_s: 4.01e+10,
      depth_s: 1.36e-09, padding_rows: 19.5, row_sm_s: 6.62e-10, activation_sm_s: 2.7e-10}
    weight_only: {launch_s: 1.05e-05, bandwidth_share: 1, flops_share: 0.751, overlap: 1.04, l2_sm_bytes_per_s: 3.21e+10,
      depth_s: 9.29e-09, padding_rows: 6.07, row_sm_s: 3.43e-10, activation_sm_s: 4.66e-10}
  all_reduce:
    nvlink_2: {launch_s: 4.23e-06, link_share: 0.654, setup_s: 1.25e-05, setup_bytes: 1.26e+07}
    nvlink_4: {launch_s: 4.6e-06, link_share: 0.737, setup_s: 1.05e-05, setup_bytes: 1.44e+06}
    nvlink_8: {launch_s: 4.91e-06, link_share: 0.922, setup_s: 9.2e-06, setup_bytes: 407000}
