"""Each engine's choice of attention kernel, and the kernels' tiles, against public measurements."""

import csv

import pytest

from specplan import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.backends import attention_kernel, backend_name, packing_backend

VLLM, SGLANG = EngineName.VLLM, EngineName.SGLANG
CAPABILITIES = [None, (7, 5), (8, 0), (8, 9), (9, 0), (10, 3), (12, 1)]


def rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def capability_of(gpu, data):
    (row,) = (row for row in rows(data / "measured/gpus.csv") if row["gpu"] == gpu)
    return tuple(map(int, row["compute_capability"].split(".")))


def test_vllms_default_is_the_kernel_that_it_ran_in_public_timings(data):
    names = {
        "fa2": "FlashAttention-2",
        "fa3": "FlashAttention-3",
        "flashinfer": "FlashInfer",
        "trtllm_gen": "trtllm-gen",
    }
    timed = {(r["gpu"], r["kv_dtype"], r["kernel"]) for r in rows(data / "measured/decode_attention.csv")}
    assert {kernel for _, _, kernel in timed} == names.keys()
    for gpu, kv_dtype, kernel in timed:
        chosen = attention_kernel(
            VLLM, None, capability_of(gpu, data), fp8_cache=kv_dtype == "fp8", tile_rows=128
        )
        assert chosen.name == names[kernel], (gpu, kv_dtype)


def test_flashmlas_time_steps_up_where_its_tile_ends(data):
    sweep = [r for r in rows(data / "serving/verify_kernels.csv") if r["sweep"] == "flashmla-h20"]
    times_us = {int(r["rows"]): float(r["latency_us"]) for r in sweep if r["context"] == "4096"}
    flat = [count for count, time_us in times_us.items() if time_us < 1.2 * min(times_us.values())]
    kernel = attention_kernel(SGLANG, "flashmla", (9, 0), latent=True, tile_rows=128)
    assert kernel.packs
    assert max(flat) <= kernel.tiles[-1] < min(times_us.keys() - flat)


def test_the_kernel_whose_verify_step_measures_a_cliff_gives_up_packing_and_splitting(data):
    sweep = [r for r in rows(data / "measured/verify_attention.csv") if r["cached_tokens"] == "16384"]
    times_us = {
        r["query_len"]: float(r["latency_us"]) for r in sweep if (r["q_heads"], r["kv_heads"]) == ("32", "4")
    }
    # 16 tokens of 8 heads would fill one packed tile of 128 rows, and cost little more than a plain step.
    has_cliff = times_us["16"] > 4 * times_us["1"]
    kernel = attention_kernel(VLLM, None, capability_of(sweep[0]["gpu"], data), tile_rows=128)
    assert (not kernel.packs, kernel.split_kv_tokens == 1) == (has_cliff, has_cliff)


@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (10, 3)])
def test_sglang_verifies_a_tree_with_the_backend_that_takes_a_custom_mask(capability):
    asked_for = attention_kernel(SGLANG, "flashinfer", capability, tile_rows=128)
    assert attention_kernel(SGLANG, None, capability, tree=True, tile_rows=128) == asked_for


@pytest.mark.parametrize("engine", [None, *EngineName])
def test_every_engine_has_a_kernel_on_every_gpu(engine):
    for capability in CAPABILITIES:
        for latent in (False, True):
            tiles = attention_kernel(engine, None, capability, latent=latent, tile_rows=128).tiles
            assert list(tiles) == sorted(set(tiles))


@pytest.mark.parametrize("engine", [None, EngineName.SPECPLAN])
@pytest.mark.parametrize("tile_rows", [6, 64, 192])
def test_without_a_named_kernel_the_tile_is_the_profiles(engine, tile_rows):
    kernel = attention_kernel(engine, None, (8, 0), tile_rows=tile_rows)
    assert (max(kernel.tiles), kernel.tiles[-1], kernel.packs) == (tile_rows, tile_rows, True)


def test_the_backend_that_avoids_the_cliff_is_one_that_the_flag_takes():
    name = packing_backend(VLLM, (8, 9))
    assert name == "FLASHINFER"
    assert attention_kernel(VLLM, name, (8, 9), tile_rows=128).packs
    assert packing_backend(EngineName.TRANSFORMERS, (8, 9)) is None


def test_backend_names_are_forgiving():
    assert backend_name(VLLM, "triton", (9, 0)) == "TRITON_ATTN"
    assert backend_name(VLLM, "flash-attn", (9, 0)) == "FLASH_ATTN"
    assert backend_name(VLLM, "flashinfer", (10, 0), latent=True) == "FLASHINFER_MLA"
    assert backend_name(SGLANG, "FlashInfer", (9, 0)) == "flashinfer"


@pytest.mark.parametrize(
    ("engine", "backend", "message"),
    [
        (VLLM, "flashinfr", r"Did you mean flashinfer.* Choose from FLASH_ATTN, FLASHINFER, TRITON_ATTN"),
        (SGLANG, "fa4", "Choose from flashinfer, fa3, triton"),
        (None, "flashinfer", "add --engine"),
    ],
)
def test_a_backend_that_is_not_there_is_refused(engine, backend, message):
    with pytest.raises(SpecplanError, match=message):
        attention_kernel(engine, backend, (8, 0), tile_rows=128)
