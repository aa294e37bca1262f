schema_version: 1
name: h200
source: NVIDIA's published figures, with dense rates as listed by ai-dynamo/aiconfigurator.
nvml_name: \bH200$
compute_capability: [9, 0]
sm_count: {value: 132, origin: datasheet}
memory_bytes: {value: 151397597184, origin: datasheet}
bandwidth_bytes_per_s: {value: 4.8e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 9.89e+14, origin: datasheet}
  fp8: {value: 1.978e+15, origin: datasheet}
l2_bytes: {value: 5.24288e+07, origin: datasheet}
nvlink_bytes_per_s: {value: 4.5e+11, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels: h100-sxm
