"""GGUF files written by llama.cpp's own package."""

import json
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

import specplan
from specplan import SpecplanError
from specplan.core.gguf_types import TENSOR_TYPES
from specplan.models.architecture import Moe, Role
from specplan.models.reader import read_model

gguf = pytest.importorskip("gguf")
Kind = gguf.GGMLQuantizationType


def write_header(path, family="llama", experts=0, extra=(), **options):
    """The small Llama's header alone: tied, in Q4_K with Q6_K embeddings and down projections."""
    writer = gguf.GGUFWriter(path, family, **options)
    writer.add_block_count(4)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(8)
    writer.add_head_count_kv(2)
    writer.add_token_list([f"token{index}" for index in range(1000)])
    writer.add_token_scores([0.0] * 5000)
    stacked, suffix = ((experts,), "_exps") if experts else ((), "")
    layer = {"attn_q": (256, 256), "attn_k": (64, 256), "attn_v": (64, 256), "attn_output": (256, 256)}
    layer |= {f"ffn_{name}{suffix}": (*stacked, 512, 256) for name in ("gate", "up")}
    layer |= {f"ffn_down{suffix}": (*stacked, 256, 512)}
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    tensors = {f"blk.{index}.{name}": shape for index in range(4) for name, shape in layer.items()}
    for name, shape in {"token_embd": (1000, 256), **tensors, **dict(extra)}.items():
        kind = Kind.Q6_K if "embd" in name or "down" in name else Kind.Q4_K
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("float32"), 0, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return str(path)


@pytest.mark.parametrize("order", [gguf.GGUFEndian.LITTLE, gguf.GGUFEndian.BIG])
def test_sizes_and_bits(tmp_path, read, order):
    write_header(tmp_path / "small.gguf", endianess=order)
    model, same = read_model(str(tmp_path)), read(tie_word_embeddings=True)
    assert (model.layers, model.parameters, model.warnings) == (same.layers, same.parameters, ())
    bits = {role: form.bits for role, form in model.precision.quantized}
    wanted = {
        Role.ATTENTION: 4.5,
        Role.MLP: (2 * 4.5 + 6.5625) / 3,
        Role.HEAD: 6.5625,
        Role.EMBEDDING: 6.5625,
    }
    assert bits == pytest.approx(wanted)


def test_experts(tmp_path, read):
    model = read_model(write_header(tmp_path / "moe.gguf", experts=8))
    assert model.layers == read(num_experts=8, num_experts_per_tok=2).layers


def test_experts_of_a_type_that_keeps_them_behind_a_switch(tmp_path):
    model = read_model(write_header(tmp_path / "moe.gguf", "gemma4", experts=8))
    assert sum(count for block, count in model.blocks.items() if isinstance(block, Moe)) == 4


def test_tensors_that_the_sizes_do_not_explain(tmp_path):
    model = read_model(write_header(tmp_path / "odd.gguf", extra={"blk.0.novel": (1024, 1024)}))
    assert "not understood" in model.warnings[0]


def test_block_sizes_are_ggmls():
    known = {name: sizes for name, sizes in TENSOR_TYPES.items() if name in Kind.__members__}
    assert len(known) > 30
    for name, (number, *sizes) in known.items():
        assert (Kind(number).name, *gguf.GGML_QUANT_SIZES[Kind(number)]) == (name, *sizes)


def test_a_cut_header_is_refused(tmp_path):
    path = tmp_path / "small.gguf"
    write_header(path)
    whole = path.read_bytes()
    for length in (4, 10, 30, 200, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(SpecplanError, match="cut short or damaged"):
            read_model(str(path))


def test_types_that_are_newer_than_the_gguf_package(tmp_path):
    path = Path(write_header(tmp_path / "new.gguf"))
    header = path.read_bytes()
    for number, name, bits in ((42, "Q2_0", 2.25), (43, "F8_E4M3", 8)):
        offset_follows = bytes(8)
        as_q4_k = Kind.Q4_K.to_bytes(4, "little") + offset_follows
        path.write_bytes(header.replace(as_q4_k, number.to_bytes(4, "little") + offset_follows))
        weight = read_model(str(path)).precision.format_of(Role.ATTENTION)
        assert (weight.tensor_type, weight.bits) == (name, bits)


def test_a_files_tensors_beat_its_name_and_the_setting(tmp_path):
    path = write_header(tmp_path / "small-Q8_0.gguf")
    plan = specplan.recommend(model=path, weight_dtype="Q2_K", gpu="4090", method="ngram")
    alone = specplan.recommend(model=path, gpu="4090", method="ngram")
    assert plan.speedup == alone.speedup
    assert any("Q2_K is ignored" in warning for warning in plan.warnings)
    assert read_model(path).precision.format_of(Role.ATTENTION).tensor_type == "Q4_K"


def test_a_block_drafter_keeps_its_block_size(tmp_path, monkeypatch):
    add_sizes = gguf.GGUFWriter.add_block_count

    def with_block(writer, count):
        add_sizes(writer, count)
        writer.add_uint32("dflash.block_size", 8)

    monkeypatch.setattr(gguf.GGUFWriter, "add_block_count", with_block)
    spec = read_model(write_header(tmp_path / "head.gguf", "dflash")).drafter
    assert (spec.method, spec.max_draft_length) == ("dflash", 7)


def write_split(folder, name):
    """The small Llama in three parts, of which the first has no tensors."""
    folder.mkdir(exist_ok=True)
    write_header(folder / f"{name}.gguf", split_max_tensors=15, small_first_shard=True)
    return sorted(folder.glob(f"{name}-*.gguf"))


def test_every_part_of_a_split_model_is_read(tmp_path):
    first, _, _ = write_split(tmp_path / "split", "small")
    whole = read_model(write_header(tmp_path / "small.gguf"))
    assert read_model(str(first)) == whole
    assert read_model(str(first.parent)).precision == whole.precision


@pytest.mark.parametrize(("number", "bits"), [(39, 4.5), (42, 8)])
def test_a_first_part_alone_may_state_a_float_type(tmp_path, monkeypatch, number, bits):
    write = gguf.GGUFWriter.write_header_to_file

    def with_type(writer):
        writer.add_file_type(number)
        write(writer)

    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", with_type)
    first, *later = write_split(tmp_path, "small")
    for path in later:
        path.unlink()
    assert read_model(str(first)).precision.format_of(Role.MLP).bits == pytest.approx(bits, abs=0.01)


def test_a_first_part_alone_takes_its_type_from_its_name_and_says_so(tmp_path):
    first, *later = write_split(tmp_path, "small-Q5_K_S")
    for path in later:
        path.unlink()
    model = read_model(str(first))
    assert model.precision.format_of(Role.MLP).tensor_type == "Q5_K"
    assert "Only 1 of 3 parts" in model.warnings[0]
    with pytest.raises(SpecplanError, match="Put the other parts beside it"):
        read_model(str(first.rename(tmp_path / "small-00001-of-00003.gguf")))


@pytest.fixture
def gguf_hub(tmp_path, serve_hub):
    """A stand-in for the hub with one repository, whose files claim 5 GB each. Returns the ranges sent."""
    folder, sent = tmp_path / "repository", []
    write_split(folder, "small-Q6_K")
    for name, experts in (("small-Q4_K_M", 0), ("small-UD-Q4_K_M", 4), ("small-UD-Q4_K_XL", 8)):
        write_header(folder / f"{name}.gguf", experts=experts)
    write_header(folder / "mmproj-Q4_K_M.gguf", "clip")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    listing = [{"type": "file", "path": name, "size": 5 * 10**9, "oid": "b" * 40} for name in files]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = unquote(self.path.partition("?")[0]), 200
            if "org/small-GGUF" not in path:
                status, body = 404, b"{}"
            elif "/resolve/" in path:
                start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                sent.append(end + 1 - start)
                status, body = 206, files[path.rpartition("/")[2]].ljust(end + 1, b"\0")[start : end + 1]
            else:
                body = json.dumps(listing if "/tree/" in path else {"id": "org/small-GGUF"}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(body)

    serve_hub(Handler)
    return sent


@pytest.mark.parametrize(
    ("ending", "experts", "parts"),
    [
        (":q4_k_m", 0, 1),
        (":UD-Q4_K_M", 4, 1),
        ("@main:Q4_K_XL", 8, 1),
        (":Q6_K", 0, 3),
        ("/blob/main/small-UD-Q4_K_XL.gguf", 8, 1),
    ],
)
def test_a_hub_file_is_read_from_its_header_alone(gguf_hub, tmp_path, ending, experts, parts):
    model = read_model(f"hf://org/small-GGUF{ending}")
    local = read_model(write_header(tmp_path / "local.gguf", experts=experts))
    assert (model.layers, model.precision, model.warnings) == (local.layers, local.precision, ())
    assert len(gguf_hub) == parts
    assert max(gguf_hub) < 3e6


def test_hub_files_that_cannot_be_had(gguf_hub, monkeypatch):
    with pytest.raises(
        SpecplanError, match=r"no GGUF file of Q4_K. It has Q4_K_M, Q6_K, UD-Q4_K_M, UD-Q4_K_XL"
    ):
        read_model("org/small-GGUF:Q4_K")
    with pytest.raises(SpecplanError, match="no such model"):
        read_model("org/absent:Q4_K_M")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SpecplanError, match="HF_HUB_OFFLINE is set"):
        read_model("org/small-GGUF:Q4_K_M")


def test_a_cached_hub_file_needs_no_request(gguf_hub, tmp_path):
    cached = tmp_path / "cache" / "models--org--small-GGUF"
    for folder in ("refs", "snapshots/abc"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("abc")
    write_header(cached / "snapshots/abc/small-Q4_K_M.gguf")
    assert read_model("org/small-GGUF:Q4_K_M").precision.from_gguf_file
    assert gguf_hub == []
