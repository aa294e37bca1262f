schema_version: 1
name: a40
source: Datasheet figures, recalled and not rechecked. NVLink needs a bridge. ECC, which is on by default,
  takes a sixteenth of its 48 GiB.
nvml_name: \bA40\b
compute_capability: [8, 6]
sm_count: {value: 84, origin: datasheet}
memory_bytes: {value: 48318382080, origin: assumed}
bandwidth_bytes_per_s: {value: 6.96e+11, origin: datasheet}
inline_ecc: true
flops_per_s:
  bf16: {value: 1.5e+14, origin: datasheet}
l2_bytes: {value: 6291456, origin: datasheet}
nvlink_bytes_per_s: {value: 5.6e+10, origin: datasheet}
nvlink_gpus: 2
pcie_bytes_per_s: {value: 3.2e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
