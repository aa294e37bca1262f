from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import specplan
from specplan.core import errors
from specplan.core.dtypes import Dtype
from specplan.core.names import Origin
from specplan.hardware import local
from specplan.hardware.catalogue import load_profile, save_profile
from specplan.hardware.measurements import NvmlGpu
from specplan.profiler import measure, synthetic
from specplan.profiler.profile_gpu import current_profile
from specplan.profiler.sizes import TOY_SIZES, gpu_sizes
from specplan.profiler.sweeps import AttentionSweep, LinearSweep
from specplan.profiler.synthetic import fit_costs
from specplan.profiler.timing import Series, sample
from specplan.render.html import page_for
from specplan.render.profile import print_profile
from specplan.runner.kernels.choice import Kernel
from tests.profiler import devices
from tests.profiler.devices import H100


def test_profile_gpu_closes_the_loop_on_a_cpu(cli, monkeypatch, tmp_path, examples):
    monkeypatch.setattr(measure, "sizes_for", lambda device: TOY_SIZES)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("specplan.profiler.cuda_build.first_visible_gpu", lambda: None)
    monkeypatch.setattr("specplan.profiler.profile_gpu.first_visible_gpu", lambda: None)
    monkeypatch.setattr("specplan.hardware.busy.BusyWatch.warnings", lambda watch: ["It was busy."])
    shown = cli("profile-gpu", "--output", tmp_path / "mine.yaml")
    assert (shown.code, "CPU" in shown.err) == (0, True)
    assert ("specplan" in shown.out, "PyTorch  " in shown.out) == (True, False)
    assert max(map(len, shown.out.splitlines())) <= 80

    profile = local.saved_profile("cpu")
    assert "It was busy." in profile.measurements.warnings
    assert profile == load_profile(tmp_path / "mine.yaml") == current_profile(torch.device("cpu"))
    assert (
        set(profile.flops_per_s) == set(profile.measurements.linear) == {Dtype.BF16, Dtype.FP16, Dtype.FP32}
    )
    assert (profile.bandwidth_bytes_per_s.origin, profile.tile_rows.origin) == (
        Origin.MEASURED,
        Origin.ASSUMED,
    )
    plan = specplan.recommend(model=examples / "llama-3.1-8b.json", gpu="cpu")
    assert plan.gpu == profile.name
    ridge_rows = profile.flops_per_s[Dtype.BF16].value / profile.bandwidth_bytes_per_s.value
    assert plan.ridge.rows == pytest.approx(ridge_rows, abs=1)


def test_a_busy_run_replaces_only_a_busy_profile(monkeypatch, specplan_home):
    def profiled(*warnings):
        profile = devices.profile(H100)
        profile = profile.model_copy(
            update={"measurements": profile.measurements.model_copy(update={"warnings": list(warnings)})}
        )
        monkeypatch.setattr(measure, "measure", lambda *_: profile)
        specplan.profile_gpu("cpu")
        return local.saved_profile("cpu").measurements.warnings

    first, second = (f"The machine was busy: {what}" for what in ("a build", "a game"))
    assert [profiled(first), profiled(second), profiled(), profiled(first)] == [[first], [second], [], []]
    assert load_profile(specplan_home / "last-profile.json").measurements.warnings == [first]


def test_a_bare_recommend_uses_the_local_gpus_measurements(monkeypatch, examples):
    monkeypatch.setattr(local, "first_visible_gpu", lambda: NvmlGpu(name=H100.name))

    def plan(**measured):
        if measured:
            save_profile(devices.profile(H100, **measured), local.saved_path(H100.key))
        return specplan.recommend(model=examples / "llama-3.1-70b.json")

    assert plan().tile.rows == 128
    fast = plan(bytes_per_s=2e12, flops_per_s=6e14, tile_rows=64)
    assert (fast.tile.rows, fast.tile.origin, fast.draft_length) == (64, Origin.MEASURED, 64 // 8 - 1)
    assert fast.ridge.rows == pytest.approx(6e14 / 2e12, abs=1)
    slow = plan(bytes_per_s=1e12, flops_per_s=6e14)
    assert slow.baseline_step_s / fast.baseline_step_s == pytest.approx(2, rel=0.2)
    assert (slow.tile.rows, slow.tile.origin) == (128, Origin.ASSUMED)


def test_a_whole_card_keeps_its_shipped_links_and_a_slice_does_not():
    assert devices.profile(H100).nvlink_bytes_per_s == load_profile("h100-sxm").nvlink_bytes_per_s
    assert devices.profile(H100, nvml=NvmlGpu(mig=True)).nvlink_bytes_per_s is None


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"throttling": ["software power cap"], "processes": 1}, ""),
        ({"throttling": ["hardware thermal slowdown"]}, "throttled"),
        ({"processes": 2}, "Another process"),
        ({"peak_bandwidth_bytes_per_s": 1e12}, "came from a cache"),
    ],
)
def test_what_spoils_a_profile_is_said(state, said):
    doubts = measure.doubts_about(devices.profile(H100, nvml=NvmlGpu(**state)).measurements, 2e12)
    assert [said in doubt for doubt in doubts] == [True] * bool(said)


def test_a_profile_of_another_thread_count_is_not_used_for_a_run():
    other = replace(devices.CPU, workers=torch.get_num_threads() + 1)
    save_profile(devices.profile(other), local.saved_path("cpu"))
    assert current_profile(torch.device("cpu")) is None


class FormulaTimer:
    """Charges each product of a trial by `devices.linear_s`."""

    def prepare(self, work):
        calls = [(layer.weight, x) for layer, x in work.args[0]]
        return lambda: sum(devices.linear_s(len(x), weight.numel(), 1e8) for weight, x in calls)


def test_the_linear_sweep_keeps_each_calls_time():
    sizes = replace(TOY_SIZES, linear_rows=tuple(range(1, 20)))
    sweep = LinearSweep(Kernel(torch.device("cpu"), Dtype.FP32), sizes, FormulaTimer(), weight=1)
    sample([sweep.series], 0, lambda share: None)
    result = sweep.result()
    for weights, curve in result.by_weights.items():
        assert curve.time_s == pytest.approx(devices.linear_s(curve.rows, weights, 1e8), rel=1e-3)


def test_series_take_turns():
    order = []
    series = [Series([lambda name=name: order.append(name) or 1.0], weight=1) for name in "ab"]
    sample(series, 0, lambda share: None)
    assert (order[:2], sorted(order)) == (["a", "b"], [*"aaabbb"])


@pytest.mark.parametrize("seed", range(3))
def test_eager_cases_do_not_move_the_costs_of_graphed_ones(seed):
    design = np.random.default_rng(seed).random((14, 5)) * [1, 10, 1e3, 1e8, 1]
    graphed, true = np.arange(14) >= 2, np.array([2, 0, 3e-3, 1e-8, 4])
    design[graphed, -1] = 0  # only the eager cases route to experts
    costs = fit_costs(design, design @ true + 50 * ~graphed, graphed)
    assert costs[:-1] == pytest.approx(fit_costs(design, design @ true, graphed)[:-1])
    assert (design @ costs)[graphed] == pytest.approx((design @ true)[graphed], rel=0.02)
    assert costs[-1] > true[-1] + 50  # routing takes the eager cases' launches
    on_a_cpu = fit_costs(design, design @ true, np.zeros(14, dtype=bool))
    assert design @ on_a_cpu == pytest.approx(design @ true, rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_noise_does_not_inflate_two_costs_that_cancel(seed):
    """The columns are a cost for each layer, and a saving on each of its calls. Both are really 0."""
    random = np.random.default_rng(seed)
    layers = random.uniform(0.2, 1, 14)
    design = np.stack([layers, -layers * random.normal(1, 0.002, 14)], axis=1)
    noise = 0.01 * (design.sum(axis=1) / 0.002)
    assert fit_costs(design, noise, np.zeros(14, dtype=bool)).max() < 0.05


def test_on_a_gpu_activations_cost_the_copy_rate_whatever_the_rounds_took():
    rounds = synthetic.SyntheticRounds(Kernel(torch.device("cpu"), Dtype.BF16), TOY_SIZES, weight=1)
    gpu = devices.profile(H100, bytes_per_s=2.5e12)
    for times_s in np.random.default_rng(0).uniform(0.1, 1, (2, len(rounds.series.trials))):
        rounds.series.sweeps = [times_s.tolist()]
        assert rounds.fit(gpu).activation_s_per_byte == pytest.approx(1 / 2.5e12)


def test_the_synthetic_vocabulary_is_aligned_and_overfills_the_cache():
    llama = synthetic._configs(gpu_sizes(H100, 80e9), "bfloat16")["deep"]
    assert llama["vocab_size"] % 128 == 0
    assert llama["vocab_size"] * llama["hidden_size"] >= H100.cache_bytes


class AttentionTimer:
    """Charges each call of the kernel's `attend` by `devices.attention_s`."""

    def __init__(self, monkeypatch):
        self.calls = []
        monkeypatch.setattr(Kernel, "attend", lambda _, query, cache, *rest: self.charge(query, cache.keys))

    def charge(self, query, keys):
        batch, kv_heads, context, _ = keys.shape
        rows = query.shape[1] * query.shape[2] // kv_heads
        self.time_s += devices.attention_s(rows, batch * kv_heads, context)
        self.calls.append((query.shape[1], keys.data_ptr(), 2 * keys.nbytes))

    def prepare(self, work):
        self.time_s = 0
        work()
        return lambda time_s=self.time_s: time_s


def test_the_attention_sweep_files_each_time_under_its_load(monkeypatch):
    sizes = replace(TOY_SIZES, cache_bytes=2**19)  # so that the loads have unequal numbers of layers
    sweep = AttentionSweep(Kernel(torch.device("cpu"), Dtype.FP32), sizes, AttentionTimer(monkeypatch), 1)
    sample([sweep.series], 0, lambda share: None)
    loads = sweep.result().loads
    assert [load.heads for load in loads] == [2, 8]
    for load in loads:
        for context, curve in load.by_context.items():
            assert curve.time_s == pytest.approx(
                devices.attention_s(curve.rows, load.heads, context), rel=1e-3
            )


def test_the_attention_sweep_times_drafts_on_keys_that_have_left_the_cache(monkeypatch):
    sizes, timer = replace(TOY_SIZES, cache_bytes=2**19), AttentionTimer(monkeypatch)
    AttentionSweep(Kernel(torch.device("cpu"), Dtype.FP32), sizes, timer, 1)
    assert {tokens for tokens, _, _ in timer.calls} == {1, 4, 16, 17}
    for index, (_, start, size) in enumerate(timer.calls):
        read_between = 0
        for _, later, later_size in timer.calls[index + 1 :]:
            if later < start + size and start < later + later_size:
                assert read_between + size >= 2 * sizes.cache_bytes
                break
            read_between += later_size


def test_each_tile_is_named_with_its_kernel(capsys):
    rows = np.array([1, 128, 129])
    full, few = (
        {n: devices.curve(n * 1e-8 * (1 + step * (rows > 128)), rows.tolist()) for n in (8, 64)}
        for step in (0.9, 0)
    )
    attention = {"heads": 432, "by_context": full, "lighter_loads": [{"heads": 8, "by_context": few}]}
    attention |= {"head_dim": 128, "call_s": 1e-8, "kernel": "our kernel", "tile_rows": 128}
    a100 = replace(H100, name="NVIDIA A100-SXM4-80GB", workers=108, compute_capability=(8, 0))
    profile = devices.profile(a100, tile_rows=128, attention=attention, eager_models=["MoE models"])
    print_profile(profile)
    shown = " ".join(capsys.readouterr().out.split())
    assert "specplan 128 rows in our kernel" in shown
    assert "1.00× with 8, 1.90× with 432 KV heads" in shown
    assert "PyTorch 128 rows, measured on flash attention" in shown
    assert "vLLM 64 rows in FlashAttention-2, read from its source. It gives each query head a tile" in shown
    assert "SGLang 128 rows in FlashInfer" in shown
    assert "CUDA graphs not used for MoE models" in shown
    assert "with 432 KV heads" in page_for(profile)


def test_an_unwritable_data_folder_stops_only_a_profile_that_would_be_lost(cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPECPLAN_HOME", str(tmp_path / "file"))  # even root cannot make a folder in it
    monkeypatch.setattr(measure, "measure", lambda *arguments: devices.profile())
    refused = cli("profile-gpu", "--device", "cpu")
    assert (refused.code, "SPECPLAN_HOME" in refused.err) == (2, True)
    shown = cli("profile-gpu", "--device", "cpu", "--output", tmp_path / "mine.yaml")
    assert (shown.code, "will not find this profile" in " ".join(shown.err.split())) == (0, True)
    assert load_profile(tmp_path / "mine.yaml") == devices.profile()


def test_a_profile_of_the_first_release_opens(examples):
    path = Path(__file__).parents[1] / "fixtures/v1/cpu-profile.yaml"
    profile = load_profile(path)
    assert profile.measurements.linear[Dtype.BF16].kernel == "torch-bf16"
    plan = specplan.recommend(model=examples / "llama-3.1-8b.json", gpu=path, context=1)
    assert 1 <= plan.baseline_step_s / (15e9 / profile.bandwidth_bytes_per_s.value) < 1.5
    assert "Run `specplan profile-gpu` again" in plan.model_dump_json()
    fresh = specplan.recommend(model=examples / "llama-3.1-8b.json", gpu=devices.profile(), context=1)
    assert "Run `specplan profile-gpu` again" not in fresh.model_dump_json()


@pytest.mark.parametrize("command", [["profile-gpu"], ["validate"], ["acceptance", "--model", "x"]])
def test_without_the_extra_commands_say_how_to_get_it(cli, monkeypatch, command):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    shown = cli(*command)
    assert (shown.code, "[run]" in shown.err) == (2, True)


def test_a_bad_output_path_is_refused_before_measuring(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "measure", None)
    shown = cli("profile-gpu", "--output", tmp_path)
    assert (shown.code, "is a folder" in shown.err) == (2, True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu(examples):
    profile = specplan.profile_gpu()
    peak = profile.measurements.nvml.peak_bandwidth_bytes_per_s
    assert peak is None or 0.5 * peak < profile.bandwidth_bytes_per_s.value <= peak
    assert profile.measurements.runner.fit_error < 0.25
    assert specplan.recommend(model=examples / "llama-3.1-8b.json").tile.rows == profile.tile_rows.value
