schema_version: 1
name: rtx-4090
source: Datasheet figures, recalled and not rechecked. Rates are with fp32 accumulation.
nvml_name: RTX 4090$
compute_capability: [8, 9]
sm_count: {value: 128, origin: datasheet}
clock_hz: {value: 2.52e+9, origin: assumed}
memory_bytes: {value: 25769803776, origin: datasheet}
bandwidth_bytes_per_s: {value: 1.008e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 1.65e+14, origin: datasheet}
  fp8: {value: 3.3e+14, origin: datasheet}
l2_bytes: {value: 75497472, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
peer_to_peer: false
tile_rows: {value: 128, origin: assumed}
