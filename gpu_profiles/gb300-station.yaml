schema_version: 1
name: gb300-station
source: The GPU of a DGX Station. Name and memory from catid/dgx_station_benchmarks, with the rack
  GB300's rates. The rest is recalled.
nvml_name: \bGB300\b
compute_capability: [10, 3]
sm_count: {value: 152, origin: datasheet}
memory_bytes: {value: 269509197824, origin: datasheet}
bandwidth_bytes_per_s: {value: 7.1e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 2.5e+15, origin: datasheet}
  fp8: {value: 5.0e+15, origin: datasheet}
  nvfp4: {value: 1.5e+16, origin: datasheet}
l2_bytes: {value: 132120576, origin: datasheet}
node_gpus: 1
tile_rows: {value: 128, origin: assumed}
