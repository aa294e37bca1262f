"""Plans for llama.cpp: its kernels, its placements, and the defaults that follow from a device."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specplan
from benchmarks.fit_llama_cpp import Runs
from specplan import SpecplanError
from specplan.core.dtypes import Dtype, WeightFormat
from specplan.core.settings import Scenario
from specplan.engines.llama_cpp.costs import KernelCosts
from specplan.engines.llama_cpp.device import LlamaCppDevice
from specplan.engines.llama_cpp.fitted import COSTS
from specplan.engines.llama_cpp.kernels import Build, Dispatch, build_of
from specplan.hardware.catalogue import load_profile, shipped_names
from specplan.hardware.engine_fit import EngineFit
from specplan.setup.resolve import resolve
from specplan.validation.deployment_fit import MeasuredStep, fit_deployment

EXAMPLES = Path(__file__).parent.parent.parent / "examples"
HYBRID = {
    "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64,
    "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320,
    "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 48,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}  # fmt: skip
MOE = {
    "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip


def plan(model=EXAMPLES / "llama-3.1-8b.json", **changes):
    return specplan.recommend(model=model, **{"gpu": "3090", "weight_dtype": "Q4_K_M"} | changes)


def verify_s(result):
    return {one.verified_tokens: one.verify_s for one in result.candidates}


@pytest.mark.parametrize(
    ("model", "method", "first"),
    [
        (HYBRID, "mtp", 9222),
        (MOE | {"model_type": "gemma4_text"}, "mtp", 9549),
        (MOE, "eagle3", 9606),
        (MOE, "dflash", 9831),
        (MOE, "dspark", 10178),
    ],
)
def test_a_command_is_only_for_the_builds_that_load_its_drafter(model, method, first):
    def on(build):
        return plan(model, gpu="5090", method=method, draft_length=2, alpha=0.8, engine_version=build)

    assert on(None).engine_settings.version == f"llama.cpp build {first} and later"
    assert "Check that your release" not in " ".join(on(f"b{first}").engine_settings.notes)
    older = on(f"b{first - 1}")
    if first == 9222:
        assert "Check that your release" in " ".join(older.engine_settings.notes)
    else:
        assert older.engine_settings is None
        assert f"Upgrade to build {first}" in " ".join(older.warnings)


@pytest.mark.parametrize("method", ["mtp", "draft-model"])
def test_no_chosen_length_rests_on_copying_the_hosts_weights(method):
    given = {"gpu": "5080", "gpu_layers": 40, "method": method}
    assert 0 < plan(HYBRID, **given).draft_length <= 8
    wide = plan(HYBRID, **given, draft_length=31, alpha=0.8)
    assert wide.chosen.verify_s > wide.baseline_step_s


@pytest.mark.parametrize("batch", [2, 4, 8])
def test_the_drafts_of_several_requests_do_not_add_up_to_that_copy(batch):
    given = {"gpu": "5080", "gpu_layers": 36, "method": "mtp", "batch": batch, "alpha": 0.8}
    below, at = (plan(HYBRID, **given, draft_length=32 // batch - less) for less in (2, 1))
    assert at.chosen.verify_s > below.chosen.verify_s


def test_a_matrix_costs_a_worked_sum_on_each_side_of_the_limit():
    costs = KernelCosts(
        bandwidth_share=0.5, cache_bandwidth_share=1, launch_cycles=1700, mat_vec_macs=50, k_quant_cost=2,
        tile_weights=10, tile_share=1, unpack_tokens=1, sum_inputs=96, idle_outputs=0, overlap=1,
    )  # fmt: skip
    device = LlamaCppDevice(load_profile("3090"), Dispatch(tiles=(16,), int8_macs_per_cycle=1000), costs)
    times = device.linear(np.array([1.0, 8, 9, 16]), 4000, 1000, WeightFormat("q", 4, Dtype.BF16, "Q4_K"))
    read_s, cycles_per_s = 2e6 / 468e9, 82 * 1.7e9
    token_s, tile_s = 4096e3 * 2 / 50 / cycles_per_s, 4e6 * (1 / 10 + 16 / 1000) / cycles_per_s
    expected = [1e-6 + 2 * token_s, 2e-6 + 9 * token_s, 2e-6 + tile_s, 2e-6 + tile_s]
    assert times.total_s == pytest.approx(read_s + np.array(expected))


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({}, 8),
        ({"gpu": "5090"}, 5),
        ({"gpu": "5090", "weight_dtype": "Q6_K"}, 7),
        ({"gpu": "5090", "weight_dtype": "Q8_0"}, 8),
        ({"gpu": "5090", "engine_version": "b9430"}, 8),
        ({"gpu": "5090", "backend": "vulkan"}, 8),
    ],
)
def test_the_tile_is_the_mat_vec_limit_of_the_card_and_type(changes, rows):
    result = plan(**changes)
    assert (result.tile.rows, result.tile.draft_length, result.draft_length) == (rows, rows - 1, rows - 1)


def test_cost_falls_past_the_edge_on_cuda_and_jumps_on_vulkan():
    cuda, vulkan = verify_s(plan()), verify_s(plan(gpu="7900xtx"))
    assert cuda[9] < cuda[8]
    assert vulkan[9] > 1.2 * vulkan[8]


def test_the_search_finds_a_length_on_either_side_of_the_edge():
    assert plan(method="mtp", alpha=0.6).draft_length < 7 < plan(method="mtp", alpha=0.95).draft_length


def test_k_quants_grow_faster_than_plain_types():
    k_quant, plain = verify_s(plan()), verify_s(plan(weight_dtype="Q4_0"))
    assert k_quant[8] - k_quant[1] > 1.15 * (plain[8] - plain[1])


def test_metal_before_v0_7_unpacks_a_k_quant_again_for_each_token():
    old, new = verify_s(plan(gpu="m4-pro", engine_version="v0.5.0")), verify_s(plan(gpu="m4-pro"))
    assert old[8] / old[1] > 6 > 3 > new[8] / new[1]


@pytest.mark.parametrize(
    ("version", "build"),
    [
        (None, Build.V0_7), ("v0.7.0 620d2225c", Build.V0_7), ("1.0", Build.V0_7), ("0.5.0", Build.V0_5),
        ("b10453", Build.EARLY), ("9222", Build.EARLY), ("b7941", Build.BEFORE_9000), ("b13000", Build.V0_7),
        ("3737e4137", Build.EARLY),
    ],
)  # fmt: skip
def test_a_version_names_a_generation_of_builds(version, build):
    assert build_of(version) is build


def test_a_wider_pass_expands_a_quantised_cache():
    def attention_s(kv_dtype):
        result = plan(kv_dtype=kv_dtype, context="64k", method="mtp", alpha=0.8, draft_length=3)
        return next(share.time_s for share in result.breakdown if share.part == "attention")

    assert attention_s("q8_0") > 2 * attention_s("f16")


def test_a_recurrent_state_is_replayed_only_without_a_trained_head():
    def overhead_steps(**changes):
        result = plan(HYBRID, gpu="5090", draft_length=3, **changes)
        return (
            next(s.time_s for s in result.breakdown if s.part == "engine overhead") / result.baseline_step_s
        )

    rejected, accepted = (overhead_steps(method="draft-model", alpha=alpha) for alpha in (0, 1))
    assert rejected > accepted + 1  # a second pass, and restoring the state
    assert accepted > overhead_steps(method="mtp", alpha=0)


def test_a_layer_split_adds_memory_and_no_speed():
    one, three = plan(HYBRID), plan(HYBRID, layer_split=3)
    assert one.baseline_step_s < three.baseline_step_s < 1.1 * one.baseline_step_s
    assert three.memory.kv_tokens > 3 * one.memory.kv_tokens


def test_a_tensor_split_may_be_uneven():
    result = plan(HYBRID, tp=3, weight_dtype="Q8_0", method="mtp")
    assert result.memory.fits
    assert result.baseline_step_s < plan(HYBRID, layer_split=3, weight_dtype="Q8_0").baseline_step_s
    assert "--split-mode tensor" in result.engine_settings.command


def test_offloaded_layers_are_slower_and_offloaded_experts_less_so():
    steps = [plan(MOE, gpu_layers=layers).baseline_step_s for layers in (99, 49, 25, 1, 0)]
    assert steps[0] == steps[1] < steps[2] < steps[3] < steps[4]
    assert steps[0] < plan(MOE, cpu_moe_layers=24).baseline_step_s < steps[2]
    assert plan(MOE, backend="cpu").baseline_step_s == steps[4]


@pytest.mark.parametrize(
    ("model", "changes", "offered"),
    [
        (HYBRID, {"gpu": "5060ti"}, {"weight-dtype", "gpu-layers", "layer-split"}),
        (HYBRID, {"context": "128k"}, {"context", "kv-dtype", "weight-dtype", "gpu-layers", "layer-split"}),
        (MOE, {"gpu": "3060"}, {"cpu-moe-layers", "gpu-layers", "layer-split"}),
        (HYBRID, {"gpu": "m4", "weight_dtype": "Q8_0"}, {"weight-dtype"}),
    ],
)
def test_each_change_that_is_said_to_fit_does(model, changes, offered):
    changes |= {"method": "mtp", "draft_length": 2}
    (advice,) = (
        text.split("would fit: ")[1] for text in plan(model, **changes).warnings if "would fit" in text
    )
    flags = dict(re.findall(r"(?<!\()--([a-z-]+) (\w+)", advice))
    assert offered <= set(flags)
    for flag, value in flags.items():
        assert plan(model, **changes | {flag.replace("-", "_"): value}).memory.fits, flag
    if "gpu-layers" in flags:
        assert not plan(model, **changes, gpu_layers=int(flags["gpu-layers"]) + 1).memory.fits


@pytest.mark.parametrize(("gpu", "backend"), [("M3 Ultra", "metal"), ("RX 7900 XTX", "vulkan")])
def test_a_mac_or_a_radeon_defaults_to_llama_cpp(gpu, backend):
    result = plan(gpu=gpu, weight_dtype="int4")
    assert result.scenario.engine == "llama.cpp"
    assert any(f"on {backend}" in text and "v0.7.0" in text for text in result.assumptions)


def test_an_instance_type_gives_its_gpus():
    large = EXAMPLES / "llama-3.1-70b.json"
    assert (plan(large, gpu="p5.48xlarge", weight_dtype=None).tp, plan(gpu="g5.12xlarge").tp) == (8, 1)
    assert plan(gpu="g5.12xlarge").scenario.layer_split == 4
    assert not plan(large, gpu="g6e.xlarge", weight_dtype=None).memory.fits
    assert any("needs 2" in text for text in plan(gpu="g6e.xlarge", tp=2).warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": "m4", "backend": "cuda"}, "cpu or metal"),
        ({"backend": "rocm"}, "does not run"),
        ({"tp": 2, "layer_split": 2}, "only one"),
        ({"gpu": "m4", "layer_split": 2}, "only one m4"),
        ({"layer_split": 40}, "32 layers"),
        ({"engine": "vllm", "weight_dtype": None, "gpu_layers": 9}, "setting of llama.cpp"),
    ],
)
def test_an_impossible_placement_is_refused(changes, message):
    with pytest.raises(SpecplanError, match=message):
        plan(**changes)


def test_a_plan_prints_the_command_that_times_it(cli):
    command = " ".join(plan(MOE, cpu_moe_layers=9, kv_dtype="q4_0", context=4096).bench_command.split())
    for flags in ("-p 1-17 -n 0 -d 4096", "-ctk q4_0", "-ncmoe 9"):
        assert flags in command
    assert (
        "llama-bench -m"
        in cli("recommend", "--model", EXAMPLES / "llama-3.1-8b.json", "--gpu", "m4-max", "--explain").out
    )
    assert plan(weight_dtype=None, engine="vllm").bench_command is None


def test_a_fit_to_other_kernels_opens_and_is_not_used():
    costs = dict.fromkeys(("step_s", "sequence_s", "round_s", "draft_pass_s", "token_s", "layer_s"), 1e-7)

    def planned(own_kernels):
        scaled = costs | {"kernel_factor": 2}
        fit = EngineFit(engine="llama.cpp", model="llama-3.1-8b", costs=scaled, own_kernels=own_kernels)
        return plan(gpu=load_profile("3090").model_copy(update={"engine_fits": [fit]}))

    usual = verify_s(plan(gpu="3090"))
    assert verify_s(planned(True))[8] == pytest.approx(2 * usual[8], rel=0.01)
    assert verify_s(planned(False)) == usual
    assert "Fit it again" in " ".join(planned(False).warnings)


def test_one_timed_run_finds_a_rig_whose_arithmetic_is_faster(examples):
    """The rig is our own model with cores of twice the clock, which the fit is not told."""
    scenario = Scenario(
        model=examples / "llama-3.1-8b.json", method="eagle3", engine_version="b10964", weight_dtype="Q4_K_M"
    )
    usual = load_profile("m3-pro")
    faster = usual.model_copy(
        update={"clock_hz": usual.clock_hz.model_copy(update={"value": 2 * usual.clock_hz.value})}
    )
    ours, rig = (resolve(scenario.model_copy(update={"p_min": 0}), profile=one) for one in (usual, faster))
    true_s = rig.predict([3, 6]).round_s
    costs = fit_deployment([MeasuredStep(ours, 0, true_s[0]), MeasuredStep(ours, 3, true_s[1])], None).costs
    assert ours.predict([6]).round_s[1] > 1.6 * true_s[2]
    assert MeasuredStep(ours, 6, 0).predicted_s(costs) == pytest.approx(true_s[2], rel=0.08)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    gpu=st.sampled_from(shipped_names()),
    model=st.sampled_from([HYBRID, MOE]),
    mix=st.sampled_from(["Q2_K", "IQ4_XS", "Q8_0", "f16"]),
    batch=st.sampled_from([1, 3, 40]),
    gpu_layers=st.sampled_from([None, 0, 20]),
)
def test_no_device_verifies_faster_than_it_decodes(gpu, model, mix, batch, gpu_layers):
    result = plan(model, gpu=gpu, engine="llama.cpp", weight_dtype=mix, batch=batch, gpu_layers=gpu_layers)
    times = verify_s(result)
    assert 0 < times[1] <= min(times.values()) <= max(times.values()) < 1e3


def test_the_shipped_costs_still_explain_the_public_runs(data):
    """A change to the forward pass or to a mix's size may call for `python -m benchmarks.fit_llama_cpp`."""
    runs = Runs.read(data)
    speedups = [case.predict(COSTS).speedup[1] / case.speedup for case in runs.cases if case.is_fitted]
    for ratios in (speedups, np.concatenate([sweep.ratios(COSTS) for sweep in runs.passes])):
        assert np.all(np.percentile(np.abs(np.array(ratios) - 1), [50, 90]) < [0.09, 0.28])
