schema_version: 1
name: rtx-3090
source: Datasheet figures, recalled and not rechecked. Rates are with fp32 accumulation. NVLink needs
  a bridge.
nvml_name: RTX 3090$
compute_capability: [8, 6]
sm_count: {value: 82, origin: datasheet}
clock_hz: {value: 1.7e+9, origin: assumed}
memory_bytes: {value: 25769803776, origin: datasheet}
bandwidth_bytes_per_s: {value: 9.36e+11, origin: datasheet}
flops_per_s:
  bf16: {value: 7.1e+13, origin: datasheet}
l2_bytes: {value: 6291456, origin: datasheet}
nvlink_bytes_per_s: {value: 5.6e+10, origin: datasheet}
nvlink_gpus: 2
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
peer_to_peer: false
tile_rows: {value: 128, origin: assumed}
