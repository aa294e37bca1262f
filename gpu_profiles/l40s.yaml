schema_version: 1
name: l40s
kind: gpu
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator.
nvml_name: \bL40S\b
compute_capability: [8, 9]
sm_count: {value: 142, origin: datasheet}
memory_bytes: {value: 51539607552, origin: datasheet}
bandwidth_bytes_per_s: {value: 8.64e+11, origin: datasheet}
flops_per_s:
  bf16: {value: 3.62e+14, origin: datasheet}
  fp8: {value: 7.33e+14, origin: datasheet}
l2_bytes: {value: 100663296, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
