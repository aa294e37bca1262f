# yaml-language-server: $schema=../../specplan.schema.json
schema_version: 1
model: ../qwen3-32b.json
method: dflash
gpu: h200
tp: 2

scenarios:
  - name: interactive
    draft_length: 15
    checks:
      min_tile_utilization: 0.9
  - name: busy
    batch: 32
    context: 8k
    checks:
      min_speedup: 1.2
      min_break_even_batch: 48

checks:
  min_speedup: 2
  max_time_per_token_ms: 20
  fits_memory: true
  group_divides_tile: true
  dimensions_aligned: 128
  divisible_by_tp: true
