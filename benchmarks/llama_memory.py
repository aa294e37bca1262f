"""llama.cpp's buffers beside ours: from a real llama-server on a CPU, and from public logs of GPUs.

python -m benchmarks.llama_memory writes reports/llama-memory.md.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llama_server import serve, server_version
from benchmarks.public_data import data_folder
from specplan.core.settings import Scenario
from specplan.cost.budget import CONTEXT_BYTES, MIB
from specplan.hardware.profile import usual_cpu
from specplan.setup.resolve import resolve
from specplan.setup.setup import Setup

REPORT = Path(__file__).parent.parent / "reports/llama-memory.md"
LAYERS = 2
SHAPES = {
    # hidden size, heads, KV heads, feed-forward width, experts, experts used
    "Qwen3-0.6B": (1024, 16, 8, 3072, 0, 0),
    "Llama-3.1-8B": (4096, 32, 8, 14336, 0, 0),
    "Qwen3-32B": (5120, 64, 8, 25600, 0, 0),
    "Qwen3-30B-A3B": (2048, 32, 4, 768, 128, 8),
    "Mixtral-8x7B": (4096, 32, 8, 14336, 8, 2),
}
_HEAD = 128
_HYBRID, _GEMMA = "configs/Qwen--Qwen3.5-27B.json", "desktop/models/nvidia--Gemma-4-26B-A4B-NVFP4.json"


def write_empty_model(path: Path, shape: tuple[int, ...]) -> Path:
    """A Llama of that width whose weights are a hole in the file, which takes no disk."""
    hidden, heads, kv_heads, width, experts, used = shape
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(2**18)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [6] * 256)
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    layer = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_q": (heads * _HEAD, hidden)}
    layer |= {f"attn_{name}": (kv_heads * _HEAD, hidden) for name in "kv"}
    layer |= {"attn_output": (hidden, heads * _HEAD), f"ffn_down{suffix}": (*stack, hidden, width)}
    layer |= {f"ffn_{name}{suffix}": (*stack, width, hidden) for name in ("gate", "up")}
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(used)
        layer["ffn_gate_inp"] = (experts, hidden)
    tensors = {"token_embd": (len(tokens), hidden), "output_norm": (hidden,)}
    tensors |= {f"blk.{index}.{name}": size for index in range(LAYERS) for name, size in layer.items()}
    total = 0
    for name, size in tensors.items():
        kind = np.dtype("float16" if size[1:] else "float32")
        writer.add_tensor_info(f"{name}.weight", size, kind, prod(size) * kind.itemsize)
        total += prod(size) * kind.itemsize
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total + 64 * len(tensors))
    return path


def buffer_mib(setup: Setup) -> float:
    buffers = setup.server.memory.buffers
    return (buffers.fixed_bytes + buffers.token_bytes * setup.context) / MIB


def on_cpu(folder: Path) -> Iterator[tuple[str, float, float]]:
    files = {name: write_empty_model(folder / f"{name}.gguf", shape) for name, shape in SHAPES.items()}
    cases = [(name, context, None) for name in SHAPES for context in (4096, 65536)]
    for name, context, draft in [*cases, ("Qwen3-32B", 65536, "Qwen3-0.6B")]:
        drafting = f"-md {files[draft]} --spec-type draft-simple" if draft else ""
        command = f"llama-server -m {files[name]} -c {context} --parallel 1 -fa on {drafting}"
        with serve(command, folder / "log", "--no-warmup", "--fit", "off", "-lv", "4", "-t", "1"):
            log = (folder / "log").read_text(errors="replace")
        sizes = re.findall(r"compute buffer size = +([\d.]+)", log)
        scenario = Scenario(
            model=str(files[name]), draft=draft and str(files[draft]), engine="llama.cpp", context=context
        )
        ours = buffer_mib(resolve(scenario, profile=usual_cpu(1)))
        label = f"{name}{f' with {draft}' if draft else ''}, context {context:,}"
        yield label, sum(map(float, sizes[-2 if draft else -1 :])), ours


def in_public(data: Path) -> Iterator[tuple[str, float, float]]:
    def planned(model: str, **settings: object) -> Setup:
        return resolve(Scenario(model=str(data / model), engine="llama.cpp", method="mtp", **settings))

    long = planned(_HYBRID, gpu="4090", weight_dtype="UD-Q4_K_XL", kv_dtype="q4_0", context=196_608)
    pull = "[llama.cpp's pull request 27489](https://github.com/ggml-org/llama.cpp/pull/27489)"
    yield (
        f"The MTP layer's buffer, Qwen3.8-27B, q4_0 cache of 196,608: {pull}",
        1042,
        buffer_mib(long) - buffer_mib(long.without_drafter()),
    )
    use = long.server.memory
    cache = use.free_bytes() - use.spare_bytes(long.context, 2, 1)
    held = CONTEXT_BYTES + use.weight_bytes + use.drafter_bytes + use.buffers.fixed_bytes
    yield "That whole server's peak, on an RTX 4090", 22_723, (held + cache) / MIB
    study = "[a study of Gemma 4's MTP](https://github.com/mobius-style/gemma4-mtp-quality-study)"
    gemma = planned(_GEMMA, gpu="5070ti", weight_dtype="Q4_0", draft_dtype="Q4_0").server.memory
    yield f"Gemma 4 26B-A4B's weights in Q4_0: {study}", 13_755, gemma.weight_bytes / MIB
    yield "Its assistant's weights", 225, gemma.drafter_bytes / MIB
    seeing = planned(_HYBRID, gpu="4090", weight_dtype="Q4_K_M", workload="image")
    label = "Qwen3.6-27B's projector and its buffer: a public log of May 2026"
    yield label, 888 + 248, seeing.server.placement.budget.projector_bytes / MIB


def _table(rows: Iterator[tuple[str, float, float]]) -> str:
    lines = [
        f"| {label} | {real:,.0f} | {ours:,.0f} | {ours / real - 1:+.0%} |" for label, real, ours in rows
    ]
    return "\n".join(["| | Logged, MiB | specplan | Error |", "|---|---|---|---|", *lines])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        local = _table(on_cpu(Path(folder)))
    REPORT.write_text(
        "# llama.cpp's memory\n\nWritten by `python -m benchmarks.llama_memory`. The formulas come from "
        "llama.cpp's source. One count, of the hidden states in a buffer, was read from the first "
        "table.\n\n## Compute buffers on a CPU\n\n"
        f"llama-server, {server_version()}, with {LAYERS} layers of each model's width.\n\n{local}\n\n"
        "## Public logs of NVIDIA's cards\n\nThese were known when the formulas were written.\n\n"
        f"{_table(in_public(data_folder()))}\n"
    )


if __name__ == "__main__":
    main()
