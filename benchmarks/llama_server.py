"""A real llama-server on loopback, and GGUF files for it. Shared by benchmarks and tests."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from specplan import SpecplanError
from specplan.validation.launch.commands import LOOPBACK, ServerCommand, free_port
from specplan.validation.launch.process import running

TOOLS = Path(__file__).parent.parent / ".tools"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START_S = 120


def find_server() -> str | None:
    """$LLAMA_SERVER, else the one that scripts/test-server installs, else one on PATH."""
    places = (os.environ.get("LLAMA_SERVER"), str(TOOLS / "llama.cpp/bin/llama-server"), "llama-server")
    return next((found for place in places if place and (found := shutil.which(place))), None)


def server_version() -> str:
    said = subprocess.run([find_server(), "--version"], capture_output=True, text=True, check=True)
    return next(line for line in (said.stdout + said.stderr).splitlines() if line.startswith("version"))


def download(model: str) -> Path:
    configs = ("config", "generation_config", "tokenizer", "tokenizer_config")
    for name in configs:
        hf_hub_download(model, f"{name}.json")
    return Path(hf_hub_download(model, "model.safetensors")).parent


def convert(model: str, kind: str) -> Path:
    """A SmolLM2 checkpoint as GGUF, with matrices of the ggml type `kind`. It is kept under .tools/."""
    path = TOOLS / "models" / f"{model.split('/')[-1]}-{kind}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, scratch = download(model), path.with_suffix(".part")
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(scratch, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    _add_weights(writer, folder, config, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return scratch.replace(path)


def _add_shape(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template"):
        writer.add_chat_template(template)


def _add_weights(
    writer: gguf.GGUFWriter, folder: Path, config: dict, kind: gguf.GGMLQuantizationType
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        weight = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates a head's two halves against each other, and llama.cpp its adjacent pairs.
            halves = weight.reshape(-1, 2, half_head, weight.shape[1])
            weight = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight, stored), raw_dtype=stored)


@contextmanager
def serve(command: str, log: Path, *extra: str) -> Iterator[str]:
    """Run an exported `llama-server ...` command on a free loopback port, and give its address."""
    port = free_port()
    arguments = [find_server(), *shlex.split(command.replace("\\\n", ""))[1:], *extra]
    arguments += ["--host", LOOPBACK, "--port", str(port)]
    log.unlink(missing_ok=True)
    with running(ServerCommand(arguments, {}, port, None), log) as server:
        try:
            server.wait_until_ready("llama-server", {}, _START_S)
        except SpecplanError as error:
            raise RuntimeError(server.explain(error)) from None
        yield server.url
