schema_version: 1
name: a30
source: Datasheet figures, recalled and not rechecked. NVLink needs a bridge.
nvml_name: \bA30$
compute_capability: [8, 0]
sm_count: {value: 56, origin: datasheet}
memory_bytes: {value: 25769803776, origin: datasheet}
bandwidth_bytes_per_s: {value: 9.33e+11, origin: datasheet}
flops_per_s:
  bf16: {value: 1.65e+14, origin: datasheet}
l2_bytes: {value: 25165824, origin: datasheet}
nvlink_bytes_per_s: {value: 1.0e+11, origin: datasheet}
nvlink_gpus: 2
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
