# Seven query heads to a KV head leave part of the attention tile empty, so this fails.
model: config.json
method: dflash
draft_length: 15
gpu: h200
checks:
  min_speedup: 1.5
  min_tile_utilization: 0.9
  max_time_per_token_ms: 20
  fits_memory: true
