import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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


@pytest.fixture
def serve_hub(tmp_path, monkeypatch):
    """Put a request handler on loopback in the place of the Hugging Face hub, with an empty cache."""
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), None)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def serve(handler):
        handler.log_message = lambda *arguments: None
        server.RequestHandlerClass = handler

    yield serve
    server.shutdown()
    server.server_close()


@pytest.fixture
def serve_configs(serve_hub):
    """Serve what `answer` gives for a request's path: a config, or a status with the hub's error code."""

    def serve(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                found = answer(self.path)
                status, code = found if isinstance(found, tuple) else (200, "")
                body = json.dumps(found if status == 200 else {}).encode()
                self.send_response(status)
                headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": '"b"'}
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET  # noqa: N815

        serve_hub(Handler)

    return serve
