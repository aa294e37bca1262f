import pytest

from specplan.models.reader import read_config


@pytest.fixture(scope="session")
def small():
    """A small Llama: 4 layers, 8 query and 2 KV heads of 32."""
    return {
        "model_type": "llama",
        "num_hidden_layers": 4,
        "hidden_size": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "intermediate_size": 512,
        "vocab_size": 1000,
    }


@pytest.fixture(scope="session")
def read(small):
    """Read the small Llama with some keys changed."""
    return lambda **changes: read_config(small | changes, "small.json")
