schema_version: 1
name: b200
kind: gpu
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
