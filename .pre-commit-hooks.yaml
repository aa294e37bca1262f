- id: specplan-check
  name: specplan check
  description: Fail when a model's design misses its targets. Name another design file in `args`.
  entry: specplan check
  language: python
  # A design file points at configs, profiles and logs anywhere, so the whole check runs on every commit.
  always_run: true
  pass_filenames: false
