# A model that exists only on paper. docs/models.md lists the keys.
layers: 48
hidden_size: 6144
query_heads: 48
kv_heads: 4
head_dim: 128
mlp_width: 16384
vocab_size: 128000
max_positions: 128k
