schema_version: 1
name: rtx-pro-6000-server
kind: gpu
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
