schema_version: 1
name: a10g
source: Datasheet figures, recalled and not rechecked. ECC, which is on by default, takes a sixteenth
  of its 24 GiB.
nvml_name: \bA10G\b
compute_capability: [8, 6]
sm_count: {value: 80, origin: datasheet}
memory_bytes: {value: 24159191040, origin: assumed}
bandwidth_bytes_per_s: {value: 6.0e+11, origin: datasheet}
inline_ecc: true
flops_per_s:
  bf16: {value: 7.0e+13, origin: datasheet}
l2_bytes: {value: 6291456, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
