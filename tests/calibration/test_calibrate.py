"""Fitting a profile to timings, and the accuracy of the shipped fits."""

from itertools import product

import numpy as np
import pytest

import specplan
from benchmarks import kernel_accuracy
from benchmarks.fit_gpu_profiles import fitted_profiles
from specplan import SpecplanError
from specplan.calibration.calibrate import any_calibration
from specplan.calibration.timings.fitting import predicted_s
from specplan.hardware.catalogue import load_profile

ROWS = (1, 8, 64, 256, 1024, 4096)


def roofline_us(m, n, k, bytes_per_s=2e12):
    """A GPU that is not built from our formulas: 6 µs, and then the plain roofline."""
    return 6 + 1e6 * max(2 * n * k / bytes_per_s, 2 * m * n * k / 90e12)


def gemm_table(path, gpu="h20", sizes=(4096, 8192, 16384), latency_us=roofline_us):
    rows = [f"{gpu},bf16,{n},{k},{m},{latency_us(m, n, k):.2f}" for n, k, m in product(sizes, sizes, ROWS)]
    path.write_text("\n".join(["gpu,dtype,n,k,m,latency_us", *rows]))
    return path


def worst_unseen_error(profile, tmp_path, latency_us=roofline_us):
    sizes = (6144, 12288)
    predicted = specplan.predict_timings(gemm_table(tmp_path / "unseen.csv", sizes=sizes), profile)
    expected = [latency_us(m, n, k) * 1e-6 for n, k, m in product(sizes, sizes, ROWS)]
    return np.abs(np.array(predicted) / expected - 1).max()


@pytest.fixture
def gemm(tmp_path):
    return gemm_table(tmp_path / "gemm.csv")


@pytest.fixture
def allreduce(tmp_path):
    rows = [f"2,{4**power},{9 + 4**power / 1e5:.2f}" for power in range(5, 15)]
    (tmp_path / "allreduce.csv").write_text("\n".join(["num_gpus,message_bytes,latency_us", *rows]))
    return tmp_path / "allreduce.csv"


def test_the_fit_predicts_shapes_that_it_did_not_see(gemm, tmp_path):
    assert worst_unseen_error("h20", tmp_path) > 0.3
    assert worst_unseen_error(specplan.calibrate("h20", gemm), tmp_path) < 0.08


def test_stray_spikes_hardly_move_the_fit(tmp_path):
    spikes = iter(np.random.default_rng(0).choice([1, 3], 100, p=[0.9, 0.1]))
    path = gemm_table(tmp_path / "gemm.csv", latency_us=lambda *sizes: roofline_us(*sizes) * next(spikes))
    assert worst_unseen_error(specplan.calibrate("h20", [path]), tmp_path) < 0.1


def test_timings_that_beat_the_datasheet_are_refused(tmp_path):
    def fast_us(m, n, k):
        return roofline_us(m, n, k, bytes_per_s=4e12) / 1.6

    path = gemm_table(tmp_path / "gemm.csv", sizes=range(4096, 17000, 2500), latency_us=fast_us)
    with pytest.raises(SpecplanError, match=r"beat the h20's peak rates.*unit"):
        any_calibration("h20", [path], [])


def test_only_the_timed_ops_change(allreduce):
    before, after = load_profile("h100"), specplan.calibrate("h100", [allreduce])
    assert after.kernels.all_reduce["nvlink_2"].link_share == pytest.approx(100 / 450, rel=0.05)
    assert after.kernels.all_reduce["nvlink_8"] == before.kernels.all_reduce["nvlink_8"]
    assert (after.kernels.linear, after.flops_per_s) == (before.kernels.linear, before.flops_per_s)


def test_only_this_gpus_rows_are_fitted(gemm, tmp_path):
    other = gemm_table(tmp_path / "other.csv", "l4", latency_us=lambda *sizes: 10 * roofline_us(*sizes))
    (tmp_path / "notes.csv").write_text("who,when\nme,today\n")
    result = any_calibration("h20", [gemm, other, tmp_path / "notes.csv"], [])
    assert result.profile == specplan.calibrate("h20", [gemm])
    assert len(result.warnings) == 2
    with pytest.raises(SpecplanError, match="no rows for h20, only for l4"):
        specplan.calibrate("h20", [other])


def test_a_single_label_of_the_users_own_is_taken_as_this_gpu(gemm, tmp_path):
    relabelled = gemm_table(tmp_path / "node.csv", "node-7")
    assert (
        specplan.calibrate("h20", relabelled).kernels.linear == specplan.calibrate("h20", gemm).kernels.linear
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype,n,k,m\nbf16,8,8,8\n", "no latency_us column"),
        ("dtype,n,k,m,latency_us\n", "no rows"),
        ("dtype,n,k,m,latency_us\nbf16,8,8,8,-1\n", "line 2: latency_us is '-1'"),
        ("who,when\nme,today\n", "not a kernel table"),
    ],
)
def test_timings_that_cannot_be_fitted_are_refused(tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SpecplanError, match=message):
        specplan.calibrate("h20", [tmp_path / "bad.csv"])


@pytest.mark.parametrize("between", [(), ("--timings",)])
def test_the_command_saves_what_the_function_returns(cli, gemm, allreduce, tmp_path, between):
    arguments = ("calibrate", "--gpu", "h20", "--timings", gemm, *between, allreduce)
    expected = specplan.calibrate("h20", [gemm, allreduce])
    outcome = cli(*arguments, "--output", tmp_path / "mine.yaml")
    assert (outcome.code, outcome.out.split(":")[0]) == (0, "Fitted h20 to 64 timings")
    assert load_profile(tmp_path / "mine.yaml") == expected
    assert cli(*arguments, "--format", "json").json == expected.model_dump(mode="json")


def test_the_command_never_overwrites_its_timings(cli, gemm):
    text = gemm.read_text()
    assert cli("calibrate", "--gpu", "h20", "--timings", gemm, "--output", gemm).code == 2
    assert gemm.read_text() == text


@pytest.fixture(scope="module")
def public_tables(data):
    return kernel_accuracy.read_tables(data, list(kernel_accuracy.SHAPES))


def test_the_shipped_profiles_are_what_the_fit_gives(data, public_tables):
    profiles = fitted_profiles(data)
    assert len(profiles) == 5
    for profile in profiles:
        for table in public_tables[profile.name].values():
            shipped_s = predicted_s(table, load_profile(profile.name))
            differences = np.abs(predicted_s(table, profile) / shipped_s - 1)
            assert differences.max() < 0.02


def test_held_out_errors_meet_their_targets(public_tables):
    results = [*kernel_accuracy.shapes_left_out(public_tables), *kernel_accuracy.gpus_left_out(public_tables)]
    errors = {(result.table, result.left_out): result.errors() for result in results}
    for key, target in kernel_accuracy.TARGETS.items():
        assert np.less(errors[key], target).all(), key


def test_timings_in_nanoseconds_are_doubted_however_well_they_fit(tmp_path):
    table = gemm_table(tmp_path / "ns.csv", latency_us=lambda *shape: 1000 * roofline_us(*shape))
    assert "times what this GPU should take" in any_calibration("h20", table, []).warnings[0]


def test_rows_left_out_for_an_unknown_gpu_are_named(gemm):
    gemm.write_text(gemm.read_text() + "\nh2O,bf16,64,64,1,5\nh200,bf16,64,64,1,5")
    assert any_calibration("h20", gemm, []).warnings == [
        f"{gemm}: the rows whose gpu is 'h2O' were left out."
    ]


def test_types_may_be_spelt_as_torch_prints_them(tmp_path):
    def predicted(*dtypes):
        (tmp_path / "t.csv").write_text("\n".join(["dtype,n,k,m", *(f"{d},4096,4096,8" for d in dtypes)]))
        return specplan.predict_timings(tmp_path / "t.csv", "h200")

    spelt = predicted("torch.bfloat16", "torch.float8_e4m3fn", "fp8_e5m2", "float32")
    assert spelt == predicted("bf16", "fp8", "fp8", "fp32")
