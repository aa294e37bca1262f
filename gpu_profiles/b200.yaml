schema_version: 1
name: b200
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator.
nvml_name: \bB200\b
compute_capability: [10, 0]
sm_count: {value: 148, origin: datasheet}
memory_bytes: {value: 193273528320, origin: datasheet}
bandwidth_bytes_per_s: {value: 7.7e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 2.25e+15, origin: datasheet}
  fp8: {value: 4.5e+15, origin: datasheet}
  nvfp4: {value: 9.0e+15, origin: datasheet}
l2_bytes: {value: 132120576, origin: datasheet}
nvlink_bytes_per_s: {value: 9.0e+11, origin: datasheet}
pcie_bytes_per_s: {value: 1.28e+11, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  origin: fitted
  source: Fitted to the public timings of ai-dynamo/aiconfigurator (Apache-2.0, NVIDIA).
  linear:
    bf16: {launch_s: 2.54e-06, bandwidth_share: 0.894, flops_share: 0.779, overlap: 3.32, l2_sm_bytes_per_s: 3.87e+10,
      depth_s: 3.66e-10, padding_share: 0.532, tail_waves: 0.0804, output_sm_s: 2.03e-11, quantise_sm_s: 3.5e-10,
      ragged_cost: 0.0222}
    fp8: {launch_s: 5.26e-06, bandwidth_share: 0.876, flops_share: 0.877, overlap: 4.03, l2_sm_bytes_per_s: 5.41e+10,
      depth_s: 4.57e-10, padding_share: 1, tail_waves: 0.104, output_sm_s: 1.0e-10, quantise_sm_s: 3.54e-10,
      ragged_cost: 0.0392}
  attention:
    bf16: {launch_s: 8.83e-06, bandwidth_share: 0.945, flops_share: 0.763, overlap: 3.23, l2_sm_bytes_per_s: 8.92e+10,
      sm_bytes_per_s: 4.28e+11, block_s: 9.41e-07, chunk_tokens: 901, merge_s: 9.7e-07}
    fp8: {launch_s: 9.43e-06, bandwidth_share: 0.931, flops_share: 0.779, overlap: 3.05, l2_sm_bytes_per_s: 8.71e+10,
      sm_bytes_per_s: 3.71e+11, block_s: 8.95e-07, chunk_tokens: 1020, merge_s: 9.77e-07}
  latent_attention:
    bf16: {launch_s: 9.01e-06, bandwidth_share: 0.742, flops_share: 0.964, overlap: 8, l2_sm_bytes_per_s: 5.38e+10,
      sm_bytes_per_s: 4.03e+11, block_s: 1.52e-06, chunk_tokens: 270, merge_s: 1.62e-06}
    fp8: {launch_s: 8.32e-06, bandwidth_share: 0.837, flops_share: 1.01, overlap: 8, l2_sm_bytes_per_s: 4.91e+10,
      sm_bytes_per_s: 9.8e+11, block_s: 1.63e-06, chunk_tokens: 309, merge_s: 1.31e-06}
  experts:
    bf16: {launch_s: 1.49e-05, bandwidth_share: 0.97, flops_share: 0.317, overlap: 1.63, l2_sm_bytes_per_s: 6.48e+10,
      depth_s: 6.43e-10, padding_rows: 21.7, row_sm_s: 3.77e-11, activation_sm_s: 1.03e-10}
    fp8: {launch_s: 2.25e-05, bandwidth_share: 0.99, flops_share: 0.25, overlap: 1, l2_sm_bytes_per_s: 4.75e+10,
      depth_s: 1.06e-09, padding_rows: 7.82, row_sm_s: 1.04e-10, activation_sm_s: 6.13e-10}
    weight_only: {launch_s: 1.44e-05, bandwidth_share: 0.991, flops_share: 0.266, overlap: 1.16, l2_sm_bytes_per_s: 3.41e+10,
      depth_s: 4.3e-10, padding_rows: 22, row_sm_s: 1.48e-10, activation_sm_s: 1.72e-10}
  all_reduce:
    nvlink_2: {launch_s: 6.74e-06, link_share: 0.631, setup_s: 4.1e-05, setup_bytes: 5.0e+06}
    nvlink_4: {launch_s: 7.0e-06, link_share: 0.679, setup_s: 1.87e-05, setup_bytes: 1.35e+06}
    nvlink_8: {launch_s: 7.2e-06, link_share: 0.732, setup_s: 1.15e-05, setup_bytes: 160000}
