schema_version: 1
name: gh200
source: The 96 GB Grace Hopper module, recalled and not rechecked. The Grace CPU's memory is not
  counted, and several modules are joined by the network.
nvml_name: \bGH200 (120|480)GB\b
compute_capability: [9, 0]
sm_count: {value: 132, origin: datasheet}
memory_bytes: {value: 103079215104, origin: datasheet}
bandwidth_bytes_per_s: {value: 4.0e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 9.89e+14, origin: datasheet}
  fp8: {value: 1.978e+15, origin: datasheet}
l2_bytes: {value: 62914560, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
node_gpus: 1
tile_rows: {value: 128, origin: assumed}
