schema_version: 1
name: rtx-pro-6000-server
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator.
nvml_name: RTX PRO 6000 Blackwell Server
compute_capability: [12, 0]
sm_count: {value: 188, origin: datasheet}
memory_bytes: {value: 103079215104, origin: datasheet}
bandwidth_bytes_per_s: {value: 1.597e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 4.68e+14, origin: datasheet}
  fp8: {value: 9.36e+14, origin: datasheet}
  nvfp4: {value: 1.871e+15, origin: datasheet}
l2_bytes: {value: 134217728, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  origin: fitted
  source: Fitted to the public timings of ai-dynamo/aiconfigurator (Apache-2.0, NVIDIA) and casys-kaist/LLMServingSim
    (MIT, CASYS Lab at KAIST).
  linear:
    bf16: {launch_s: 4.18e-06, bandwidth_share: 0.953, flops_share: 0.841, overlap: 2.86, l2_sm_bytes_per_s: 2.36e+10,
      depth_s: 7.25e-11, padding_share: 0.55, tail_waves: 0.041, output_sm_s: 1.21e-10, quantise_sm_s: 3.5e-10,
      ragged_cost: 0.0301}
    fp8: {launch_s: 5.09e-06, bandwidth_share: 1, flops_share: 0.948, overlap: 2.48, l2_sm_bytes_per_s: 2.39e+10,
      depth_s: 5.95e-10, padding_share: 0.873, tail_waves: 0.098, output_sm_s: 1.41e-10, quantise_sm_s: 4.89e-10,
      ragged_cost: 0.0279}
  attention:
    bf16: {launch_s: 7.4e-06, bandwidth_share: 0.966, flops_share: 0.849, overlap: 5.53, l2_sm_bytes_per_s: 9.14e+10,
      sm_bytes_per_s: 9.92e+10, block_s: 3.05e-06, chunk_tokens: 211, merge_s: 2.09e-06}
    fp8: {launch_s: 1.02e-05, bandwidth_share: 0.966, flops_share: 0.633, overlap: 6.03, l2_sm_bytes_per_s: 1.39e+11,
      sm_bytes_per_s: 4.32e+10, block_s: 1.55e-06, chunk_tokens: 200, merge_s: 1.41e-07}
  latent_attention:
    bf16: {launch_s: 5.96e-06, bandwidth_share: 1, flops_share: 0.797, overlap: 1.36, l2_sm_bytes_per_s: 9.39e+09,
      sm_bytes_per_s: 6.75e+10, block_s: 1.48e-06, chunk_tokens: 128, merge_s: 5.0e-07}
    fp8: {launch_s: 5.14e-06, bandwidth_share: 0.498, flops_share: 1.01, overlap: 2.46, l2_sm_bytes_per_s: 6.05e+09,
      sm_bytes_per_s: 2.94e+11, block_s: 1.5e-06, chunk_tokens: 128, merge_s: 5.0e-07}
  experts:
    bf16: {launch_s: 2.04e-05, bandwidth_share: 0.956, flops_share: 0.382, overlap: 1.49, l2_sm_bytes_per_s: 2.97e+10,
      depth_s: 6.3e-09, padding_rows: 10.5, row_sm_s: 8.93e-11, activation_sm_s: 2.15e-10}
    fp8: {launch_s: 1.95e-05, bandwidth_share: 0.921, flops_share: 0.347, overlap: 1.5, l2_sm_bytes_per_s: 4.71e+10,
      depth_s: 6.55e-09, padding_rows: 7, row_sm_s: 5.5e-10, activation_sm_s: 1.55e-10}
    weight_only: {launch_s: 1.02e-05, bandwidth_share: 0.963, flops_share: 0.708, overlap: 1.34, l2_sm_bytes_per_s: 5.28e+10,
      depth_s: 6.31e-09, padding_rows: 8.56, row_sm_s: 1.24e-09, activation_sm_s: 1.59e-09}
  all_reduce:
    pcie_2: {launch_s: 4.36e-06, link_share: 0.6, setup_s: 5.43e-06, setup_bytes: 5.14e+06}
    pcie_4: {launch_s: 1.17e-05, link_share: 0.482, setup_s: 5.67e-05, setup_bytes: 328000}
    pcie_8: {launch_s: 2.37e-05, link_share: 0.392, setup_s: 8.47e-05, setup_bytes: 325000}
  small_ops:
    bf16: {launch_s: 2.27e-06, sm_bytes_per_s: 1.99e+10}
