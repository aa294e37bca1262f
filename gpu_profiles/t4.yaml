schema_version: 1
name: t4
kind: gpu
source: Datasheet figures, recalled and not rechecked. It has no bf16.
nvml_name: \bT4\b
compute_capability: [7, 5]
sm_count: {value: 40, origin: datasheet}
memory_bytes: {value: 17179869184, origin: datasheet}
bandwidth_bytes_per_s: {value: 3.2e+11, origin: datasheet}
flops_per_s:
  fp16: {value: 6.5e+13, origin: datasheet}
l2_bytes: {value: 4194304, origin: datasheet}
pcie_bytes_per_s: {value: 1.6e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
