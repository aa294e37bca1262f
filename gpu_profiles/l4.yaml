schema_version: 1
name: l4
source: Rates and memory from ai-dynamo/aisimulate; the rest recalled and not rechecked. ECC, which is
  on by default, takes a sixteenth of its 24 GiB.
nvml_name: \bL4\b
compute_capability: [8, 9]
sm_count: {value: 58, origin: datasheet}
memory_bytes: {value: 24159191040, origin: assumed}
bandwidth_bytes_per_s: {value: 3.0e+11, origin: datasheet}
inline_ecc: true
flops_per_s:
  bf16: {value: 1.21e+14, origin: datasheet}
  fp8: {value: 2.42e+14, origin: datasheet}
l2_bytes: {value: 50331648, origin: datasheet}
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
