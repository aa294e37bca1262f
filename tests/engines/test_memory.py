"""Each engine's KV capacity, against sums worked from its source and figures that it logged."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan import SpecplanError, recommend
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.budget import GIB, Workspace
from specplan.cost.layout import Layout
from specplan.cost.memory import weight_bytes
from specplan.engines.build import build
from specplan.engines.memory import reported_bytes
from specplan.hardware.catalogue import load_profile
from specplan.setup.resolve import resolve

TOKENS_PER_GIB = 8192  # Llama-3.1-8B caches 128 KiB a token
WEIGHTS_GIB = 14.96
QWEN3_32B = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "head_dim": 128,
    "vocab_size": 151936,
}
HYBRID = {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8,
    "head_dim": 128,
    "num_experts": 0,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.fixture
def tokens(config):
    def capacity(changes=None, **settings):
        model = config(**changes or {})
        return recommend(**{"model": model, "gpu": "h100", "tp": 1} | settings).memory.kv_tokens

    return capacity


@pytest.mark.parametrize(
    ("gpu", "logged_gib"), [("h100", 79.19), ("h200", 139.8), ("l40s", 44.39), ("t4", 14.56)]
)
def test_the_memory_is_what_cuda_reports(gpu, logged_gib):
    assert reported_bytes(load_profile(gpu)) / GIB == pytest.approx(logged_gib, abs=0.06)


def test_vllm_0_19_as_logged(tokens):
    logged = {"engine": "vllm", "engine_version": "0.19.0", "memory_fraction": 0.95}
    assert tokens(**logged) == pytest.approx(476_000, rel=0.005)
    assert tokens(**logged, tp=2) == pytest.approx(1_044_688, rel=0.01)


def test_an_older_vllm_sorts_its_logits(tokens):
    """Qwen3-32B on an H100 of 94 GB logged 69,232 tokens. No value was fitted to that log."""
    older = tokens(QWEN3_32B, gpu="h100-sxm-94gb", engine="vllm", engine_version="0.11.0")
    assert older == pytest.approx(69_232, rel=0.03)


def test_vllm_now_takes_all_but_a_margin(tokens):
    size = Workspace()
    peak = size.logit_bytes * 1024 * 128_256 / GIB
    held = WEIGHTS_GIB + (size.library_bytes + 32 * size.graph_bytes_per_layer) / GIB
    expected = 79.18 - 0.5 - held - 0.75 * peak - peak
    assert tokens(engine="vllm") == pytest.approx(expected * TOKENS_PER_GIB, rel=0.001)


@pytest.mark.parametrize(("gpu", "fraction"), [("h100", 0.83), ("h200", 0.90), ("rtx-4090", 0.70)])
def test_sglang_gives_weights_and_cache_a_static_fraction(tokens, gpu, fraction):
    free_gib = reported_bytes(load_profile(gpu)) / GIB - 0.5
    share = (tokens(engine="sglang", gpu=gpu) / TOKENS_PER_GIB + WEIGHTS_GIB) / free_gib
    assert share == pytest.approx(fraction, abs=0.01)


def test_sglang_runs_a_hybrid_only_as_far_as_its_state_pool_goes(config):
    setup = resolve(Scenario(model=str(config(**HYBRID)), gpu="h100", engine="sglang", tp=1))
    short, medium, long, longer = (
        setup.server.plain.memory.sequences(context) for context in (16, 1024, 2**16, 2**17)
    )
    assert short == medium > long == pytest.approx(2 * longer)


def test_trtllm_takes_a_share_of_what_is_free(tokens):
    assert tokens(engine="trtllm", memory_fraction=0.45) == pytest.approx(tokens(engine="trtllm") / 2, abs=1)


def test_no_engine_is_no_more_hopeful_than_vllm_or_trtllm(tokens):
    assert tokens() <= min(tokens(engine=engine) for engine in ("vllm", "trtllm", "llama.cpp"))


def test_llama_cpp_keeps_a_margin_and_leaves_the_embedding_on_the_cpu(tokens):
    embedding, compute = 128_256 * 4096 * 2 / GIB, 512 * 4 * (5 * 4096 + 3 * 14336) / GIB
    free = 23.54 - 0.5 - 0.5 - compute - (WEIGHTS_GIB - embedding)
    expected = free * GIB / (GIB / TOKENS_PER_GIB + 512 * 2)  # the mask has a column for each token
    assert tokens(engine="llama.cpp", gpu="rtx-4090", weight_dtype="bf16") == pytest.approx(
        expected, rel=0.003
    )


def test_llama_cpp_holds_only_its_share_of_the_layers(config):
    model = config(n_routed_experts=4, num_experts_per_tok=2)
    setup = resolve(Scenario(model=str(model), gpu="h200", engine="llama.cpp"))
    head, experts = 128_256 * 4096 * 2, 4 * 3 * 4096 * 14336 * 2

    def held(**placement):
        return weight_bytes(Layout(**placement), setup.target, with_embedding=False)

    assert held(layer_split=2) == held() / 2
    assert held(cpu_moe_layers=8) == held() - 8 * experts
    assert held(cpu_layers=16) - head == pytest.approx((held() - head) / 2)
    assert held(cpu_layers=16, cpu_moe_layers=20) == held(cpu_layers=16) - 4 * experts
    assert held(cpu_layers=33) == 0
    one, two = (
        build(setup.spec, Layout(layer_split=cards), Notes()).memory.sequences(2048) for cards in (1, 2)
    )
    assert two > 2 * one


def test_attention_groups_each_cache_their_own_sequences(tokens):
    """With one KV head, tensor parallelism copies the cache to both GPUs, and data parallelism does not."""
    moe = {"num_key_value_heads": 1, "n_routed_experts": 4, "num_experts_per_tok": 2}
    settings = {"gpu": "h200", "engine": "trtllm", "tp": 2}
    assert 1.9 < tokens(moe, **settings, attention_dp=2) / tokens(moe, **settings) < 2


@pytest.mark.parametrize("engine", [None, "vllm", "sglang", "trtllm", "llama.cpp"])
def test_a_logged_capacity_beats_the_estimate(config, tokens, engine):
    assert tokens(engine=engine, kv_tokens=69_232) == 69_232
    settings = {"model": config(), "gpu": "h100", "engine": engine, "tp": 1, "method": "eagle3"}
    memory = recommend(**settings, kv_tokens=20_000, batch=10, draft_length=2).memory
    assert memory.kv_tokens == pytest.approx(20_000, rel=0.005)
    assert memory.baseline_kv_tokens > 20_000
    assert not memory.fits


def test_a_logged_capacity_that_the_gpu_cannot_hold_is_doubted(config):
    plan = recommend(model=config(), gpu="h100", tp=1, kv_tokens=2_000_000)
    assert any("those of the logged server" in warning for warning in plan.warnings)


@pytest.mark.parametrize("version", ["v0.19.1", "0.19", " 0.19.0rc2.dev5+gabc", "vllm 0.19.0"])
def test_a_version_as_people_write_it(tokens, version):
    assert tokens(engine="vllm", engine_version=version) == tokens(engine="vllm", engine_version="0.19.0")


def test_a_version_that_names_no_release(config):
    settings = {"model": config(), "gpu": "h100"}
    assert "names no release" in recommend(**settings, engine="vllm", engine_version="0.1.dev5").warnings[0]
    with pytest.raises(SpecplanError, match="add --engine"):
        recommend(**settings, engine_version="0.19.0")
    with pytest.raises(SpecplanError, match=r"0\.20\.0"):  # YAML reads 0.20 as 0.2
        recommend(**settings, engine="vllm", engine_version=0.20)


@given(
    engine=st.sampled_from([None, "vllm", "sglang", "trtllm", "llama.cpp", "transformers"]),
    gpu=st.sampled_from(["h100", "b200", "l40s", "rtx-4090", "mi300x"]),
    fraction=st.sampled_from([None, 0.5, 0.95, 1.0]),
    context=st.integers(1, 100_000),
)
def test_the_cache_and_the_weights_stay_within_the_gpu(examples, engine, gpu, fraction, context):
    model = str(examples / "llama-3.1-8b.json")
    setup = resolve(
        Scenario(model=model, gpu=gpu, engine=engine, memory_fraction=fraction, tp=1, method="mtp")
    )
    plain = setup.server.plain.memory.sequences(context)
    assert 0 <= setup.server.memory.sequences(context, 3) <= plain
    assert plain * context / TOKENS_PER_GIB + WEIGHTS_GIB < setup.profile.memory_bytes.value / GIB


def test_the_shipped_workspace_is_the_fit_and_predicts_unseen_models(data):
    from benchmarks import kv_capacity
    from benchmarks.public_data import quantile

    starts = [one for one in kv_capacity.logged_starts(data) if one.full_attention]
    assert kv_capacity.fit(starts) == pytest.approx(Workspace(), rel=0.05)
    errors = [abs(error) for error in kv_capacity.held_out_errors(starts)]
    assert quantile(errors, 0.5) < 0.02
    assert quantile(errors, 0.9) < 0.10
