import json
import re
import threading
from http.server import BaseHTTPRequestHandler

import pytest
import yaml

import specplan
from specplan import SpecplanError
from specplan.models.architecture import Role
from specplan.models.reader import read_model
from specplan.models.sources import load_config

SKETCH = "layers: 4\nhidden_size: 256\nquery_heads: 8\nkv_heads: 2\nmlp_width: 512\nvocab_size: 1e3\n"


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(tmp_path / name)

    return save


def test_every_source_gives_the_same_model(saved, small, read, tmp_path):
    params = {"dim": 256, "n_layers": 4, "n_heads": 8, "n_kv_heads": 2, "hidden_dim": 512, "vocab_size": 1000}
    files = {"a.yaml": SKETCH, "b.yaml": yaml.dump(small), "params.json": params, "config.json": small}
    for location in (*(saved(name, content) for name, content in files.items()), str(tmp_path)):
        model = read_model(location)
        assert (model.layers, model.parameters, model.warnings) == (read().layers, read().parameters, ())
        assert load_config(location)["num_key_value_heads"] == 2


def test_the_params_json_of_llama_3_8b(saved):
    sizes = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
    path = saved("params.json", sizes | {"multiple_of": 1024, "ffn_dim_multiplier": 1.3})
    assert read_model(path).parameters == 8_030_261_248


def test_a_quantisation_file_beside_the_config(saved, small, tmp_path):
    saved("config.json", small)
    saved("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    assert read_model(str(tmp_path)).precision.format_of(Role.MLP).name == "fp8"


@pytest.mark.parametrize("opening", ["", "model_type: novel\n"])
def test_a_misspelt_key_in_yaml_is_an_error(saved, opening):
    with pytest.raises(SpecplanError, match=r"unknown key kv_head\. Did you mean kv_heads"):
        read_model(saved("model.yaml", opening + SKETCH.replace("kv_heads", "kv_head")))


def test_paths_that_hold_no_model(saved, small, tmp_path):
    with pytest.raises(SpecplanError, match=r"has no config\.json"):
        read_model(str(tmp_path))
    with pytest.raises(SpecplanError, match=r"Did you mean .*llama\.json"):
        read_model(saved("llama.json", small).replace("llama.json", "lama.json"))
    with pytest.raises(SpecplanError, match="No file or folder"):
        read_model("x/" * 3000)


@pytest.fixture
def hub(small, serve_configs):
    """A local stand-in for the hub. Returns the paths that it was asked for."""
    asked = []

    errors = {
        "gated": (403, "GatedRepo"),
        "absent": (404, "RepoNotFound"),
        "busy": (429, ""),
        "spent": (402, ""),
        "bare": (404, "EntryNotFound"),
    }

    def answer(path):
        asked.append(path)
        return errors.get(path.split("/")[2], small)

    serve_configs(answer)
    return asked


def test_a_hub_id_fetches_only_the_config_and_only_once(hub, read):
    assert read_model("org/open").layers == read().layers
    assert {path for path in hub if "org/open" in path} == {"/org/open/resolve/main/config.json"}
    hub.clear()
    assert read_model("https://huggingface.co/org/open/blob/main/config.json").layers == read().layers
    assert hub == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "is gated. Accept"),
        ("absent", "no such model"),
        ("bare", "has no config.json"),
        ("busy", "rate limit"),
        ("spent", "quota"),
    ],
)
def test_hub_failures_are_explained(hub, name, message):
    with pytest.raises(SpecplanError, match=message):
        read_model(f"org/{name}")


@pytest.mark.parametrize("model", ["org/silent", "org/silent:Q4_K_M"])
def test_a_silent_hub_is_waited_for_aloud_and_not_for_ever(model, serve_hub, cli, monkeypatch):
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            done.wait(30)

    serve_hub(Handler)
    monkeypatch.setattr("specplan.models.hub._QUIET_S", 0.01)
    monkeypatch.setattr("specplan.models.hub._ANSWER_S", 0.2)
    run = cli("inspect", "--model", model)
    done.set()
    assert run.err.startswith("Waiting for the hub to send org/silent")
    assert (run.code, "did not send org/silent within 0.2 s" in run.err) == (2, True)


def test_offline(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SpecplanError, match="HF_HUB_OFFLINE is set"):
        read_model("org/open")
    assert hub == []


@pytest.mark.hub
def test_the_real_hub():
    try:
        model = read_model("google/flan-t5-small")
    except SpecplanError as error:
        if re.search("could not be reached|HF_HUB_OFFLINE", str(error)):
            pytest.skip(str(error))
        raise
    assert (model.kind, len(model.layers), model.main_attention.query_heads) == ("encoder-decoder", 8, 6)
    assert model.layers[0][-1].matrices[0].outputs == 2 * 1024


def test_inspect_prints_what_the_function_returns(cli, examples):
    path = examples / "qwen3-32b.json"
    assert cli("inspect", "--model", path, "--format", "json").json == specplan.inspect_model(
        path
    ).model_dump(mode="json")
    page = cli("inspect", "--model", path).out
    assert page.startswith("qwen3-32b: a decoder of 32.8B parameters, with G = 8\n")
    assert "256 KiB for each token" in page
    assert max(map(len, page.splitlines())) <= 80
