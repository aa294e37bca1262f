from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import specplan
from specplan.core.dtypes import WEIGHT_FORMATS, Dtype
from specplan.core.errors import SpecplanError
from specplan.cost.device import Heads
from specplan.cost.measured import MeasuredDevice, Surface, runner_overheads
from specplan.engines.kernels import RUNNER
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.catalogue import save_profile
from specplan.hardware.measurements import AttentionTimes, RunnerCosts, TimeCurve
from specplan.profiler.experts import ExpertSweep
from specplan.profiler.sizes import TOY_SIZES, gpu_sizes
from tests.profiler import devices

DEVICE = MeasuredDevice(devices.profile(), resolve_fits(devices.profile()))
BF16 = WEIGHT_FORMATS[Dtype.BF16]


@given(st.integers(1, 33), st.integers(16, 8192), st.integers(16, 150_000))
def test_any_matrix_is_costed_from_the_three_that_were_measured(rows, inputs, outputs):
    expected_s = devices.linear_s(rows, inputs * outputs)
    assert DEVICE.linear(rows, inputs, outputs, BF16).total_s == pytest.approx(expected_s)


@given(st.integers(0, 1000))
def test_noisy_curves_never_make_more_work_take_less_time(seed):
    noise, rows = np.random.default_rng(seed), [1, 2, 4, 8, 16]
    curves = {
        size: TimeCurve(rows=rows, time_s=noise.uniform(1e-6, 1e-4, 5).tolist(), spread_s=[0] * 5, samples=3)
        for size in (1000, 5000, 20_000)
    }
    times_s = Surface(curves).time_s(np.arange(1.0, 40)[:, None], np.geomspace(10, 1e8, 30))
    assert times_s.min() > 0
    assert min(np.diff(times_s, axis=0).min(), np.diff(times_s, axis=1).min()) > -1e-12


def test_past_the_curve_time_grows_with_rows():
    at_128, at_1024 = DEVICE.linear(np.array([128.0, 1024.0]), 4096, 4096, BF16).total_s
    assert at_1024 == pytest.approx(8 * at_128)


def test_a_narrower_weight_that_was_not_measured_reads_fewer_bytes():
    time_s = DEVICE.linear(1, 4096, 4096, WEIGHT_FORMATS[Dtype.INT8]).total_s
    assert time_s == pytest.approx(10e-6 + 4096**2 / 20e9)


@given(st.integers(1, 64), st.integers(1, 8), st.integers(1, 100_000))
def test_attention_scales_with_heads_and_context(batch, tokens, context):
    heads = Heads(query_heads=32, kv_heads=8, key_dim=64, value_dim=64, entry_bytes=512)
    expected_s = devices.attention_s(4 * tokens, batch * 8, context / 2)  # half as wide as those measured
    assert DEVICE.attention(RUNNER, heads, batch, tokens, context).total_s == pytest.approx(expected_s)


def staircase_s(heads, rows, context, tile):
    """A GPU of 132 SMs with no split-KV: each tile of each head is a block, and blocks run in waves."""
    return 3e-6 + np.maximum(heads * np.ceil(np.asarray(rows) / tile) / 132, 1) * context * 2e-8


def staircase_device(tile, run_with=None):
    """Sampled at the rows and loads that `profile-gpu` uses on an H100."""
    sizes = gpu_sizes(devices.H100, free_bytes=80e9)
    rows = sizes.attention_rows
    *lighter, full = (
        {
            "heads": load.heads,
            "by_context": {
                context: devices.curve(staircase_s(load.heads, rows, context, tile), rows)
                for context in load.contexts
            },
        }
        for load in sizes.attention_loads
    )
    attention = AttentionTimes(**full, lighter_loads=lighter, head_dim=128, call_s=3e-6, tile_rows=tile)
    attention = attention.with_smaller_tile(run_with) if run_with else attention
    profile = devices.profile(devices.H100, attention=attention)
    return MeasuredDevice(profile, resolve_fits(profile))


LLAMA_8B = Heads(query_heads=32, kv_heads=8, key_dim=128, value_dim=128, entry_bytes=512)


@pytest.mark.parametrize("tile", [64, 128])
@pytest.mark.parametrize(("batch", "context"), [(1, 32768), (8, 1000), (66, 2048), (256, 8192)])
def test_a_perfect_staircase_comes_back(tile, batch, context):
    tokens = np.arange(1.0, 97 if batch < 66 else 257)  # on a full GPU, to well past the last measured row
    predicted_s = staircase_device(tile).attention(RUNNER, LLAMA_8B, batch, tokens, context).total_s
    assert predicted_s == pytest.approx(staircase_s(8 * batch, 4 * tokens, context, tile))


@pytest.mark.parametrize(("batch", "step"), [(1, 1), (32, 2)])
def test_a_second_tile_costs_nothing_while_sms_are_idle(batch, step):
    tokens = np.array([16.0, 17.0])  # 64 and 68 rows
    before_s, after_s = staircase_device(64).attention(RUNNER, LLAMA_8B, batch, tokens, 8192).total_s
    assert after_s / before_s == pytest.approx(step, rel=0.04)


def test_curves_of_a_large_tile_give_the_staircase_of_a_smaller_one():
    tokens = np.arange(1.0, 97)
    predicted_s = staircase_device(128, run_with=64).attention(RUNNER, LLAMA_8B, 66, tokens, 2048).total_s
    assert predicted_s == pytest.approx(staircase_s(8 * 66, 4 * tokens, 2048, 64))


def test_loads_out_of_order_are_refused():
    attention = devices.profile().measurements.attention.model_dump()
    with pytest.raises(SpecplanError, match="lighter_loads should rise"):
        AttentionTimes.parse(
            attention | {"lighter_loads": [{"heads": 32, "by_context": attention["by_context"]}]}
        )


def test_only_unfused_models_pay_for_transformers_modules():
    profile = devices.profile(runner=RunnerCosts(layer_s=1e-5, unfused_layer_s=3e-4, round_s=1e-3))
    assert (runner_overheads(profile).layer_s, runner_overheads(profile).round_s) == (1e-5, 1e-3)
    assert runner_overheads(profile, fused=False).layer_s == pytest.approx(3.1e-4)


def test_the_plan_stops_at_the_linear_kernels_step(tmp_path, examples):
    save_profile(devices.profile(), tmp_path / "cpu.yaml")
    model = examples / "llama-3.1-8b.json"
    plan = specplan.recommend(model=model, gpu=tmp_path / "cpu.yaml", method="eagle3", alpha=0.85)
    assert plan.draft_length == 5  # six rows


@pytest.mark.parametrize(("rows", "message"), [([1, 2, 3], "one length"), ([2, 1], "rise")])
def test_a_damaged_curve_is_refused(rows, message):
    with pytest.raises(SpecplanError, match=message):
        TimeCurve.parse({"rows": rows, "time_s": [1, 2], "spread_s": [0, 0], "samples": 3})


def test_a_layer_of_experts_costs_what_its_kernel_was_timed_at():
    """A made-up kernel takes 5 µs a call, reads each expert in use at 1 TB/s, and 1 ns for each pair."""
    hidden, width, calls_s = 64, 24, []  # those of the toy sweep
    expert_bytes = 2 * 3 * hidden * width

    def mixture(x, routes, shares):
        assert all(len(set(row)) == len(row) for row in routes.tolist())
        calls_s.append(5e-6 + len(routes.unique()) * expert_bytes / 1e12 + routes.numel() * 1e-9)

    def prepare(work):
        calls_s.clear()
        work()
        return partial(float, sum(calls_s))

    kernel = SimpleNamespace(device=torch.device("cpu"), activation_dtype=torch.float32, gate=None)
    vars(kernel).update(experts=lambda layer: mixture, experts_name="made up", groups_experts=True)
    sweep = ExpertSweep(kernel, TOY_SIZES, SimpleNamespace(prepare=prepare), weight=1)
    sweep.series.sweeps.append([trial() for trial in sweep.series.trials])
    profile = devices.profile(devices.H100, experts=sweep.result())
    priced = MeasuredDevice(profile, resolve_fits(profile)).experts(
        60, 20, hidden, width, True, BF16, routing=None
    )
    assert priced.total_s == pytest.approx(5e-6 + 20 * expert_bytes / 1e12 + 60e-9, rel=2e-3)
