schema_version: 1
name: rtx-5090
source: Datasheet figures, recalled and not rechecked. Rates are with fp32 accumulation.
nvml_name: RTX 5090$
compute_capability: [12, 0]
sm_count: {value: 170, origin: datasheet}
clock_hz: {value: 2.41e+9, origin: assumed}
memory_bytes: {value: 34359738368, origin: datasheet}
bandwidth_bytes_per_s: {value: 1.792e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 2.1e+14, origin: datasheet}
  fp8: {value: 4.19e+14, origin: datasheet}
  nvfp4: {value: 1.676e+15, origin: datasheet}
l2_bytes: {value: 100663296, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
peer_to_peer: false
tile_rows: {value: 128, origin: assumed}
