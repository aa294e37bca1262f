schema_version: 1
name: a40
kind: gpu
source: Datasheet figures, recalled and not rechecked. NVLink needs a bridge.
nvml_name: \bA40\b
compute_capability: [8, 6]
sm_count: {value: 84, origin: datasheet}
memory_bytes: {value: 51539607552, origin: datasheet}
bandwidth_bytes_per_s: {value: 6.96e+11, origin: datasheet}
flops_per_s:
  bf16: {value: 1.5e+14, origin: datasheet}
l2_bytes: {value: 6291456, origin: datasheet}
nvlink_bytes_per_s: {value: 5.6e+10, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
