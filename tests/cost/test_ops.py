"""The op formulas, against worked sums and against what physics allows."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan.core.dtypes import WEIGHT_FORMATS, Dtype, WeightFormat
from specplan.cost.attention import Rereads
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.device import Heads
from specplan.cost.ops import FittedDevice
from specplan.cost.tiles import padded_rows, tiling
from specplan.engines import kernels
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.catalogue import load_profile, shipped_names
from specplan.hardware.profile import Profile, Quantity

EXAMPLE = load_profile(Path(__file__).parent.parent / "fixtures/v1/fitted-profile.yaml")
BF16, FP8, INT4 = (WEIGHT_FORMATS[dtype] for dtype in (Dtype.BF16, Dtype.FP8, Dtype.INT4))
GROUP_OF_8 = Heads(64, 8, 128, 128, 512)
LATENT = Heads(16, 1, 576, 512, 1152)

gpus = st.sampled_from(shipped_names())
weights = st.sampled_from(list(WEIGHT_FORMATS.values()))
sizes = st.floats(8, 60_000)


def fitted(profile, **options):
    return FittedDevice(profile, resolve_fits(profile), **options)


def device(name):
    return fitted(load_profile(name))


def with_bandwidth(profile, value, origin):
    return profile.model_copy(update={"bandwidth_bytes_per_s": Quantity(value=value, origin=origin)})


def all_ops_s(gpu, weight=BF16, rows=8.0):
    return np.array(
        [
            gpu.linear(rows, 4096, 14336, weight).total_s,
            gpu.attention(kernels.WELL_TUNED, GROUP_OF_8, rows, 4.0, 8192.0).total_s,
            gpu.attention(kernels.FLASHMLA, LATENT, rows, 2.0, 8192.0).total_s,
            gpu.experts(8 * rows, 7.5, 2048, 768, True, weight).total_s,
            gpu.small_ops(2, rows * 1e7),
            gpu.all_reduce(rows * 8192, 4),
        ]
    )


def test_linear_matches_a_worked_sum():
    op = fitted(EXAMPLE).linear(100.0, 4000, 10_000, BF16)
    memory_s = (80e6 + 100 * 14_000 * 2) / 1.6e12
    # 100 rows pay for half of the 28 that pad them, and a quarter wave of 100 SMs is 3,200 more columns.
    compute_s = 114 * 13_200 * (2 * 4000 / 400e12 + 1e-10 / 100)
    assert (op.memory_s, op.compute_s) == pytest.approx((memory_s, compute_s))
    assert op.total_s == pytest.approx(3e-6 + 1e-6 + math.hypot(memory_s, compute_s))


def test_attention_matches_a_worked_sum():
    op = fitted(EXAMPLE).attention(kernels.WELL_TUNED, GROUP_OF_8, 25.0, 6.0, 4096.0)
    memory_s = (25 * 8 * 4096 * 512 * (1 + Rereads().tokens) + 25 * 6 * 64 * 256 * 2) / 1.8e12
    # 48 rows take a tile of 64. 200 blocks are two waves, and the context splits into 32 chunks.
    compute_s = (2 * 4096 + 128) * (4e-9 + 64 * 512 / 6.4e12)
    assert op.total_s == pytest.approx(10e-6 + 2 * 2e-6 + 5 * 1e-6 + math.hypot(memory_s, compute_s))


def test_experts_match_a_worked_sum():
    op = fitted(EXAMPLE).experts(40.0, 10.0, 2000, 1000, True, BF16)
    products_s = 10 * 12e6 / 1.8e12 + (40 + 160) * 12e6 / 400e12 + 3000 * 1e-9
    assert op.total_s == pytest.approx(20e-6 + products_s + 40 * (2000 * 1e-10 + 1000 * 1e-9) / 100)


def test_all_reduce_matches_a_worked_sum():
    gpu = fitted(EXAMPLE)
    assert gpu.all_reduce(1e6, 4) == pytest.approx(5e-6 + 5e-6 + 1.5e6 / 300e9)
    assert gpu.all_reduce(1e6, 1) == 0


def test_the_ridge_is_where_the_two_sides_meet():
    assert fitted(EXAMPLE).ridge_rows(BF16) == pytest.approx(400e12 / 1.6e12)


@pytest.mark.parametrize(
    ("kernel", "group_size", "tokens", "rows"),
    [
        (kernels.FA3, 8, 16, 128),
        (kernels.FA3, 8, 17, 256),
        (kernels.FA3, 7, 18, 128),
        (kernels.FLASHINFER, 4, 4, 128),
        (kernels.FA2_PAGED, 8, 1, 64),
        (kernels.FA2_PAGED, 8, 2, 8 * 64),
        (kernels.FA2_PAGED, 8, 65, 8 * 128),
        (kernels.TRTLLM_GEN_MLA, 16, 3, 3 * 64),
    ],
)
def test_padded_rows(kernel, group_size, tokens, rows):
    assert padded_rows(kernel, group_size, float(tokens)) == rows


def test_a_kernel_multiplies_the_smallest_tile_that_holds_the_rows():
    assert [tuple(tiling(kernels.FLASHINFER, 4, tokens)) for tokens in (4, 5, 33)] == [
        (1, 16),
        (1, 64),
        (2, 128),
    ]


def test_verify_attention_steps_up_past_the_tile():
    tokens = np.array([1.0, 16, 17, 32])
    one, full, past, two = (
        device("h100").attention(kernels.FA3_VLLM, GROUP_OF_8, 32.0, tokens, 8192.0).total_s
    )
    assert one < full < 1.2 * one
    assert 1.2 < past / full < 2
    assert two == pytest.approx(past, rel=0.02)


def test_paged_flash_attention_2_falls_off_a_cliff_that_flashinfer_avoids():
    gpu, heads, tokens = device("rtx-pro-6000-server"), Heads(32, 4, 128, 128, 512), np.array([1.0, 2, 64])
    one, two, many = gpu.attention(kernels.FA2_PAGED, heads, 1.0, tokens, 16384.0).total_s
    assert 6 < two / one < 14  # the published range at 16k tokens
    assert many == pytest.approx(two, rel=0.02)
    assert gpu.attention(kernels.FLASHINFER, heads, 1.0, 2.0, 16384.0).total_s < 1.1 * one


def test_a_model_gets_no_help_from_l2():
    profile = load_profile("l40s")
    in_a_loop = fitted(profile, benchmark=True).linear(1.0, 2048, 2048, BF16).total_s
    assert in_a_loop < 2048 * 2048 * 2 / 864e9 < fitted(profile).linear(1.0, 2048, 2048, BF16).total_s


def test_four_bit_weights_win_at_one_row_and_lose_at_many():
    gpu, rows = device("h100"), np.array([1.0, 2048])
    few, many = gpu.linear(rows, 8192, 28672, INT4).total_s / gpu.linear(rows, 8192, 28672, BF16).total_s
    assert 0.25 < few < 0.4
    assert 1 < many < 1.5
    assert gpu.ridge_rows(INT4) == pytest.approx(gpu.ridge_rows(BF16) * INT4.bits / 16)


def test_a_type_that_the_gpu_lacks_saves_bytes_but_not_arithmetic():
    a100 = device("a100")
    assert a100.ridge_rows(FP8) == pytest.approx(a100.ridge_rows(BF16) / 2)
    assert a100.ridge_rows(WeightFormat("w8a8", 8, Dtype.INT8)) > 0.8 * a100.ridge_rows(BF16)
    assert device("t4").ridge_rows(BF16) == device("t4").ridge_rows(WEIGHT_FORMATS[Dtype.FP16])


def test_an_eight_bit_cache_is_read_faster():
    times = [
        device("b200").attention(kernels.TRTLLM_GEN, Heads(64, 8, 128, 128, size), 32.0, 1.0, 32768.0).total_s
        for size in (256, 512)
    ]
    assert 0.5 <= times[0] / times[1] < 0.6


def test_all_reduce_slows_off_nvlink_and_between_nodes():
    sxm, bridged = device("h100-sxm"), device("h100-pcie")
    assert bridged.all_reduce(1e6, 2) < 1.5 * sxm.all_reduce(1e6, 2)
    assert bridged.all_reduce(1e6, 4) > 4 * sxm.all_reduce(1e6, 4)
    assert sxm.all_reduce(1e6, 32) > sxm.all_reduce(1e6, 16) > 1.5 * sxm.all_reduce(1e6, 8)


@pytest.mark.parametrize("name", ["h100", "rtx-4090"])
def test_measured_rates_are_not_derated_again(name):
    measured = with_bandwidth(load_profile(name), 1e12, "measured").model_copy(
        update={"flops_per_s": {Dtype.BF16: Quantity(value=1e14, origin="measured")}}
    )
    gpu = fitted(measured)
    assert gpu.linear(1.0, 1e5, 1e5, BF16).memory_s == pytest.approx(2e10 / 1e12, rel=1e-3)
    assert gpu.ridge_rows(BF16) == pytest.approx(100)
    assert gpu.attention(kernels.FA3, GROUP_OF_8, 1.0, 1.0, 1e6).memory_s >= 8 * 512e6 / 1e12


def test_the_least_profile_costs_every_op():
    cpu = Profile.parse(
        {
            "name": "cpu",
            "kind": "cpu",
            "sm_count": 2,
            "memory_bytes": 2**33,
            "bandwidth_bytes_per_s": 2e10,
            "flops_per_s": {"fp32": 1e11},
        }
    )
    for weight in WEIGHT_FORMATS.values():
        assert (all_ops_s(fitted(cpu), weight) > all_ops_s(device("h100"), weight)).all()


@given(gpus, weights, sizes, sizes)
def test_more_rows_never_take_less_time(name, weight, inputs, outputs):
    gpu, rows = device(name), np.arange(1.0, 600)
    assert (np.diff(gpu.linear(rows, inputs, outputs, weight).total_s) >= -1e-15).all()
    assert (np.diff(gpu.experts(rows, np.minimum(rows, 64), inputs, outputs, True, weight).total_s) > 0).all()
    assert (np.diff(gpu.small_ops(3, rows * inputs * 100)) > 0).all()
    assert (np.diff(gpu.all_reduce(rows * inputs, 8)) > 0).all()


@given(gpus, st.sampled_from([GROUP_OF_8, LATENT]), st.floats(1, 200_000))
def test_attention_grows_with_batch_query_and_context(name, heads, context):
    steps = np.arange(1.0, 40)
    grid = device(name).attention(
        kernels.WELL_TUNED, heads, steps[:, None, None], steps[:, None], context * np.array([1, 1.1, 3])
    )
    assert grid.total_s.shape == (39, 39, 3)
    assert all((np.diff(grid.total_s, axis=axis) > 0).all() for axis in range(3))


@given(gpus, weights, st.floats(1, 5000), sizes, sizes)
def test_no_linear_layer_beats_the_datasheet(name, weight, rows, inputs, outputs):
    profile = load_profile(name)
    fastest = max(rate.value for rate in profile.flops_per_s.values())
    floor_s = (
        inputs * outputs * max(weight.bits / 8 / profile.bandwidth_bytes_per_s.value, 2 * rows / fastest)
    )
    assert fitted(profile).linear(rows, inputs, outputs, weight).total_s > floor_s


@given(gpus, weights, st.sampled_from(["datasheet", "measured"]), st.floats(1e11, 1e13))
def test_more_bandwidth_is_never_slower(name, weight, origin, bandwidth):
    slow, fast = (fitted(with_bandwidth(load_profile(name), b, origin)) for b in (bandwidth, 2 * bandwidth))
    assert (all_ops_s(fast, weight) <= all_ops_s(slow, weight)).all()


def test_an_all_to_all_slows_to_the_networks_rate_once_it_leaves_the_nvlink_domain():
    sent_bytes = 128 * 8 * 7168 * 2  # DeepSeek-V3's combine, for 128 tokens on each of 32 GPUs
    rack, servers = (load_profile(name) for name in ("gb200", "h800"))
    in_rack_s, across_s = (
        FittedDevice(one, resolve_fits(one)).all_to_all(sent_bytes, 32) for one in (rack, servers)
    )
    assert sent_bytes / 900e9 < in_rack_s < 50e-6
    assert sent_bytes * 24 / 32 / 50e9 < across_s < 400e-6


def test_rows_past_one_tile_read_a_quarter_of_the_cache_again():
    """With G = 8, 16 tokens fill a tile of 128 rows, and the 17th needs a second."""
    profile = load_profile("h200")
    device, kernel = FittedDevice(profile, resolve_fits(profile)), AttentionKernel("one tile size", (128,))
    heads, batch, context = Heads(64, 8, 128, 128, 512), 32, 8192
    cache_bytes, token_bytes = batch * context * 8 * 512, batch * 64 * 256 * 2
    plain, full, spilled = (device.attention(kernel, heads, batch, n, context).memory_s for n in (1, 16, 17))
    added_bytes = 0.25 * cache_bytes + token_bytes
    assert (spilled - full) / plain == pytest.approx(added_bytes / (cache_bytes + token_bytes))


@pytest.mark.parametrize(("tokens", "entries", "loads"), [(1.0, 64_000 / 16, 2), (9.0, 64_000, 1)])
def test_a_portable_kernels_block_waits_for_its_own_loads(tokens, entries, loads):
    gpu = device("a100")
    gpu.portable_bytes_per_s = 20e9
    multiply_s = 16 * 2 * 256 * 108 / (312e12 * resolve_fits(gpu.profile)["attention", "bf16"].flops_share)
    time = gpu.attention(kernels.TRITON, Heads(8, 1, 128, 128, 512), 1.0, tokens, 64_000.0)
    assert time.compute_s == pytest.approx(entries * (loads * 512 / 20e9 + multiply_s))


@pytest.mark.parametrize(("gpus", "latencies", "shares"), [(2, 1, 1), (4, 2, 1.5)])
def test_without_peer_to_peer_a_message_crosses_pcie_twice(gpus, latencies, shares):
    gpu, size = device("rtx-3090"), 1e5
    ring = resolve_fits(gpu.profile)["all_reduce", "pcie_4"]
    latency_s = ring.launch_s + ring.setup_s * size / (size + ring.setup_bytes)
    sending_s = shares * size / (32e9 / 2 * ring.link_share)
    assert gpu.all_reduce(size, gpus) == pytest.approx(latencies * latency_s + sending_s)
    bridged = fitted(gpu.profile.model_copy(update={"peer_to_peer": True}))
    assert bridged.all_reduce(size, gpus) < gpu.all_reduce(size, gpus)


def test_modules_that_are_each_a_machine_reduce_over_the_network():
    gpu = device("gh200")
    assert gpu.all_reduce(4e9, 2) == pytest.approx(4e9 / 40e9, rel=0.001)
