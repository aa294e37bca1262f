schema_version: 1
name: a800
source: An A100 SXM of 80 GB with slower NVLink, recalled and not rechecked.
nvml_name: A800-SXM4-80GB
compute_capability: [8, 0]
sm_count: {value: 108, origin: datasheet}
memory_bytes: {value: 85899345920, origin: datasheet}
bandwidth_bytes_per_s: {value: 2.039e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 3.12e+14, origin: datasheet}
l2_bytes: {value: 41943040, origin: datasheet}
nvlink_bytes_per_s: {value: 2.0e+11, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
