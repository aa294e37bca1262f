"""How each engine runs a step: its backend, its graphs, its drafts and the link between its GPUs."""

from dataclasses import replace

import pytest

import specplan
from specplan.core.settings import Scenario
from specplan.cost.graphs import GraphMode
from specplan.hardware.catalogue import load_profile, shipped_names
from specplan.setup.resolve import resolve
from specplan.speculation.acceptance import SurvivalCurve

GEMMA = "serving/models/nvidia--Gemma-4-26B-A4B-NVFP4.json"
GPT_OSS = "configs/openai--gpt-oss-120b.json"


@pytest.fixture
def llama(examples):
    def setup(**settings):
        usual = {"model": str(examples / "llama-3.1-8b.json"), "method": "eagle3", "gpu": "h100"}
        return resolve(Scenario(**usual | settings))

    return setup


@pytest.mark.parametrize(
    ("model", "engine", "gpu", "backend"),
    [
        (GEMMA, "vllm", "a100", "TRITON_ATTN"),
        (GEMMA, "vllm", "h100", "FLASH_ATTN"),
        (GEMMA, "sglang", "h100", "triton"),
        (GEMMA, "sglang", "b200", "trtllm_mha"),
        (GPT_OSS, "vllm", "a100", "TRITON_ATTN"),
        (GPT_OSS, "vllm", "rtx-pro-6000-server", "FLASHINFER"),
        ("configs/Qwen--Qwen3.5-27B.json", "vllm", "mi300x", "ROCM_ATTN"),
        ("configs/microsoft--phi-4.json", "vllm", "a100", "FLASHINFER"),  # ours
        ("configs/facebook--opt-1.3b.json", "vllm", "a100", "FLASH_ATTN"),
        (GPT_OSS, "sglang", "a100", "triton"),
        (GPT_OSS, "sglang", "mi300x", "aiter"),
    ],
)
def test_the_backend_is_the_one_that_the_engines_source_picks_for_the_model(
    data, model, engine, gpu, backend
):
    assert (
        resolve(Scenario(model=str(data / model), engine=engine, gpu=gpu)).server.placement.backend == backend
    )


@pytest.mark.parametrize(("release", "verify"), [("0.26.0", GraphMode.PIECEWISE), (None, GraphMode.FULL)])
def test_an_older_vllm_loses_full_graphs_when_flashinfer_verifies_on_ampere(examples, llama, release, verify):
    settings = {"engine": "vllm", "gpu": "a100", "kv_dtype": "fp8", "engine_version": release}
    graphs = llama(**settings).server.graphs
    assert (graphs.plain, graphs.verify) == (GraphMode.FULL, verify)
    plan = specplan.recommend(model=examples / "llama-3.1-8b.json", method="eagle3", **settings)
    assert any("piecewise" in text for text in plan.warnings) == (verify is GraphMode.PIECEWISE)


@pytest.mark.parametrize(
    ("engine", "before", "since"), [("vllm", "0.13.0", "0.14.0"), ("sglang", "0.5.10", "0.5.11")]
)
def test_a_round_waits_for_the_host_until_the_release_that_overlaps_them(llama, engine, before, since):
    old, new = (llama(engine=engine, engine_version=release) for release in (before, since))
    waited_s = old.predict([3]).round_s - new.predict([3]).round_s
    assert waited_s == pytest.approx([0, new.server.placement.serving.overheads.sync_s])


@pytest.mark.parametrize(
    ("settings", "skips"),
    [
        ({"engine": "vllm"}, False),
        ({"engine": "sglang"}, False),
        ({"engine": "trtllm"}, False),
        ({"engine": "vllm", "engine_version": "0.32.0"}, True),
        ({"engine": "llama.cpp"}, True),
    ],
)
def test_a_lookup_with_no_match_is_a_plain_step_only_where_the_engine_skips_it(llama, settings, skips):
    always = llama(method="ngram", alpha=0.5, **settings)
    curve = SurvivalCurve(0.5, drafting_share=0.3)
    rarely = replace(always, expectation=replace(always.expectation, curve=curve))
    step_s, round_s = always.predict([4]).round_s
    assert rarely.predict([4]).round_s[1] == pytest.approx(0.3 * round_s + 0.7 * step_s if skips else round_s)


def test_tensorrt_llm_gives_pards_target_twice_the_draft_length(llama):
    assert list(llama(method="pard", engine="trtllm").predict([1, 4]).verified) == [1, 2, 8]
    assert list(llama(method="pard").predict([1, 4]).verified) == [1, 2, 5]


def test_gemma_drafts_with_its_small_assistant_which_keeps_no_cache(data):
    setup = resolve(Scenario(model=str(data / GEMMA), method="mtp", gpu="h100"))
    # 16 heads: three layers with heads of 256 and one with 512, each with a query and an output matrix.
    attention = 2 * 1024 * 16 * (3 * 256 + 512)
    projections = 3 * 2816 * 1024  # two states in, and one out
    worked = 262_144 * 1024 + attention + 4 * 3 * 1024 * 8192 + projections
    assert setup.drafter.parameters == pytest.approx(worked, rel=0.001)
    assert setup.drafter.hypothetical is None
    assert setup.drafter.held[0].network.main_attention.borrows_cache


@pytest.mark.parametrize(
    ("gpu", "tp", "said"),
    [
        ("gh200", 2, "a network joins"),
        ("gb10", 2, "a network joins"),
        ("h100", 16, "a network joins"),
        ("rtx-3090", 2, "without peer-to-peer or an NVLink bridge"),
        ("rtx-4070", 2, "without peer-to-peer,"),
        ("rtx-6000-ada", 2, "PCIe at 32 GB/s"),
        ("a30", 2, "have an NVLink bridge"),
        ("a30", 4, "PCIe at 32 GB/s"),
    ],
)
def test_a_plan_says_which_link_it_assumed(llama, gpu, tp, said):
    assert [said in note.text for note in llama(gpu=gpu, tp=tp).notes if note.key == "link"] == [True]


def test_only_gpus_that_are_always_sold_with_nvlink_need_no_such_note(llama):
    for profile in map(load_profile, shipped_names()):
        if profile.architecture != "apple" and not llama(gpu=profile.name, tp=2).notes.has("link"):
            assert profile.nvlink_bytes_per_s.value >= 150e9
            assert profile.nvlink_gpus >= 8
