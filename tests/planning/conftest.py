import json

import pytest


@pytest.fixture
def config(tmp_path, examples):
    """Write Llama-3.1-8B's config with some keys changed, and give its path."""

    def write(name="model", **changes):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(json.loads((examples / "llama-3.1-8b.json").read_text()) | changes))
        return path

    return write
