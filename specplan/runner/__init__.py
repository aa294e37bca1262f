"""Real, lossless speculative decoding. Needs torch and transformers."""
