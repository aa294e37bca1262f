schema_version: 1
name: mi350x
source: An air-cooled MI355X at a lower clock. Its rates are recalled and not rechecked. The 4-bit rate
  is that of mxfp4.
architecture: gfx950
sm_count: {value: 256, origin: datasheet}
clock_hz: {value: 2.2e+09, origin: assumed}
memory_bytes: {value: 309237645312, origin: datasheet}
bandwidth_bytes_per_s: {value: 8.0e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 2.307e+15, origin: datasheet}
  fp8: {value: 4.614e+15, origin: datasheet}
  nvfp4: {value: 9.228e+15, origin: datasheet}
l2_bytes: {value: 33554432, origin: datasheet}
nvlink_bytes_per_s: {value: 5.38e+11, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  source: Fitted to the serving times of ROCm/vllm, ROCm/ATOM and SemiAnalysis InferenceX.
  carried: {launch: 1.41, rate: 1}
