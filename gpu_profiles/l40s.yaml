schema_version: 1
name: l40s
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator. ECC, which
  is on by default, takes a sixteenth of its 48 GiB.
nvml_name: \bL40S\b
compute_capability: [8, 9]
sm_count: {value: 142, origin: datasheet}
memory_bytes: {value: 48318382080, origin: assumed}
bandwidth_bytes_per_s: {value: 8.64e+11, origin: datasheet}
inline_ecc: true
flops_per_s:
  bf16: {value: 3.62e+14, origin: datasheet}
  fp8: {value: 7.33e+14, origin: datasheet}
l2_bytes: {value: 100663296, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  origin: fitted
  source: Fitted to the public timings of ai-dynamo/aiconfigurator (Apache-2.0, NVIDIA).
  linear:
    bf16: {launch_s: 4.18e-06, bandwidth_share: 0.799, flops_share: 0.653, overlap: 3.13, l2_sm_bytes_per_s: 1.68e+10,
      depth_s: 1.31e-10, padding_share: 0.496, tail_waves: 0.0264, output_sm_s: 5.12e-11, quantise_sm_s: 3.5e-10,
      ragged_cost: 0.0316}
    fp8: {launch_s: 4.41e-06, bandwidth_share: 0.749, flops_share: 0.636, overlap: 4.59, l2_sm_bytes_per_s: 3.86e+10,
      depth_s: 7.03e-10, padding_share: 0.804, tail_waves: 0.152, output_sm_s: 6.12e-10, quantise_sm_s: 3.67e-10,
      ragged_cost: 0.0318}
  attention:
    bf16: {launch_s: 7.59e-06, bandwidth_share: 0.802, flops_share: 0.871, overlap: 3.67, l2_sm_bytes_per_s: 3.53e+10,
      sm_bytes_per_s: 1.2e+11, block_s: 2.41e-06, chunk_tokens: 159, merge_s: 1.63e-06}
    fp8: {launch_s: 9.62e-06, bandwidth_share: 0.787, flops_share: 0.508, overlap: 2.79, l2_sm_bytes_per_s: 5.16e+10,
      sm_bytes_per_s: 5.96e+10, block_s: 1.39e-06, chunk_tokens: 237, merge_s: 2.01e-07}
  latent_attention:
    bf16: {launch_s: 4.87e-06, bandwidth_share: 0.795, flops_share: 0.841, overlap: 2.26, l2_sm_bytes_per_s: 6.16e+09,
      sm_bytes_per_s: 9.49e+10, block_s: 1.61e-06, chunk_tokens: 128, merge_s: 5.0e-07}
  experts:
    bf16: {launch_s: 2.05e-05, bandwidth_share: 0.829, flops_share: 1, overlap: 1, l2_sm_bytes_per_s: 4.19e+10,
      depth_s: 8.22e-10, padding_rows: 12.8, row_sm_s: 4.57e-10, activation_sm_s: 2.68e-09}
    fp8: {launch_s: 1.58e-05, bandwidth_share: 0.777, flops_share: 0.758, overlap: 2.11, l2_sm_bytes_per_s: 5.34e+10,
      depth_s: 4.51e-09, padding_rows: 14.7, row_sm_s: 6.86e-10, activation_sm_s: 3.5e-09}
    weight_only: {launch_s: 2.24e-05, bandwidth_share: 0.779, flops_share: 0.817, overlap: 1.69, l2_sm_bytes_per_s: 1.65e+10,
      depth_s: 1.25e-09, padding_rows: 18.7, row_sm_s: 1.37e-09, activation_sm_s: 2.58e-09}
  all_reduce:
    pcie_2: {launch_s: 5.31e-06, link_share: 0.604, setup_s: 8.33e-06, setup_bytes: 3.74e+06}
    pcie_4: {launch_s: 1.24e-05, link_share: 0.119, setup_s: 1.29e-05, setup_bytes: 2.27e+06}
    pcie_8: {launch_s: 2.2e-05, link_share: 0.061, setup_s: 1.25e-05, setup_bytes: 2.51e+06}
