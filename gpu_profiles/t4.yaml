schema_version: 1
name: t4
source: Datasheet figures, recalled and not rechecked. It has no bf16. ECC, which is on by default, takes
  a sixteenth of its 16 GiB.
nvml_name: \bT4\b
compute_capability: [7, 5]
sm_count: {value: 40, origin: datasheet}
memory_bytes: {value: 16106127360, origin: assumed}
bandwidth_bytes_per_s: {value: 3.2e+11, origin: datasheet}
inline_ecc: true
flops_per_s:
  fp16: {value: 6.5e+13, origin: datasheet}
l2_bytes: {value: 4194304, origin: datasheet}
pcie_bytes_per_s: {value: 1.6e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
