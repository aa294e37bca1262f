schema_version: 1
name: mi325x
source: Memory, compute units (sm_count) and L2 from AMD's ROCm documentation. Rates and the Infinity
  Fabric link as listed by SemiAnalysis InferenceX. The 256 MB cache behind L2 is not modelled.
architecture: gfx942
sm_count: {value: 304, origin: datasheet}
memory_bytes: {value: 274877906944, origin: datasheet}
bandwidth_bytes_per_s: {value: 6.0e+12, origin: datasheet}
flops_per_s:
  bf16: {value: 1.307e+15, origin: datasheet}
  fp8: {value: 2.615e+15, origin: datasheet}
l2_bytes: {value: 33554432, origin: datasheet}
nvlink_bytes_per_s: {value: 4.48e+11, origin: datasheet}
pcie_bytes_per_s: {value: 6.4e+10, origin: datasheet}
tile_rows: {value: 128, origin: assumed}
kernels:
  source: Fitted to the serving times of ROCm/vllm, ROCm/ATOM and SemiAnalysis InferenceX.
  carried: {launch: 1.41, rate: 0.764}
