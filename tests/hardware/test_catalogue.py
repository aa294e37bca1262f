"""The shipped profiles, their names, and profiles as files."""

import csv
from pathlib import Path

import pytest

from specplan import SpecplanError
from specplan.core.dtypes import Dtype
from specplan.hardware.catalogue import load_profile, match_nvml_name, save_profile, shipped_names
from specplan.hardware.rates import flop_rate

STORED = Path(__file__).parent.parent / "fixtures/v1/fitted-profile.yaml"
LEAST = """
name: 6090
compute_capability: 12.0
sm_count: 192
memory_bytes: 34359738368
bandwidth_bytes_per_s: 2e12
flops_per_s: {bf16: 3e14}
"""


def test_the_catalogue_agrees_with_the_reference_table(data):
    with (data / "reference/gpus.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert shipped_names() == sorted(row["name"] for row in rows)
    for row in rows:
        profile = load_profile(row["name"])
        rates = {"bf16": flop_rate(profile, Dtype.BF16), **profile.flops_per_s}
        for column, quantity, unit in [
            ("sm_count", profile.sm_count, 1),
            ("memory_gb", profile.memory_bytes, 2**30 * (15 / 16 if profile.inline_ecc else 1)),
            ("memory_bandwidth_gb_s", profile.bandwidth_bytes_per_s, 1e9),
            ("bf16_tflops", rates["bf16"], 1e12),
            ("fp8_tflops", rates.get("fp8"), 1e12),
            ("fp4_tflops", rates.get("nvfp4"), 1e12),
            ("l2_mb", profile.l2_bytes, 2**20),
            ("nvlink_gb_s_one_way", profile.nvlink_bytes_per_s, 1e9),
            ("pcie_gb_s_one_way", profile.pcie_bytes_per_s, 1e9),
        ]:
            assert (f"{quantity.value / unit:g}" if quantity else "") == row[column], (row["name"], column)


def test_each_file_is_named_for_its_profile():
    assert [load_profile(name).name for name in shipped_names()] == shipped_names()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a100_sxm", "a100-sxm-80gb"),
        ("A100-SXM4-40GB", "a100-sxm-40gb"),
        ("H100", "h100-sxm"),
        ("h100 sxm5", "h100-sxm"),
        ("h100_sxm_94gb", "h100-sxm-94gb"),
        ("h200_sxm", "h200"),
        ("H20", "h20"),
        ("4090", "rtx-4090"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("rtx_pro_6000_server", "rtx-pro-6000-server"),
        ("Tesla T4", "t4"),
    ],
)
def test_names_are_forgiving(typed, name):
    assert load_profile(typed).name == name


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("h100-smx", "h100-sxm"), ("l40", "l40s"), ("rtx4900", "rtx-4090"), ("a10", "a10g"), ("h10O", "h100")],
)
def test_a_mistyped_name_gets_suggestions(typed, offered):
    with pytest.raises(SpecplanError, match=f"Did you mean [^?]*{offered}"):
        load_profile(typed)


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100", "h100-sxm-94gb"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA L40", None),
        ("NVIDIA A40-8Q", None),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_nvml_names_match_the_card_and_not_its_cousins(reported, name):
    assert getattr(match_nvml_name(reported), "name", None) == name


@pytest.mark.parametrize("file_name", ["copy.yaml", "copy.json", "copy"])
def test_a_stored_profile_opens_and_survives_saving(tmp_path, file_name):
    stored = load_profile(STORED)
    assert stored.kernels.linear["bf16"].bandwidth_share == 0.8
    for profile in (stored, load_profile("b200"), load_profile("a40")):
        save_profile(profile, tmp_path / file_name)
        assert load_profile(tmp_path / file_name) == profile


def test_a_profile_may_be_typed_as_bare_numbers(tmp_path):
    (tmp_path / "gpu.yaml").write_text(LEAST)
    profile = load_profile(tmp_path / "gpu.yaml")
    assert (profile.name, profile.compute_capability) == ("6090", (12, 0))
    assert (profile.bandwidth_bytes_per_s.value, profile.bandwidth_bytes_per_s.origin) == (2e12, "assumed")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2e12", "2000", "bandwidth_bytes_per_s .* bytes a second"),
        ("34359738368", "32", "memory_bytes .* in bytes"),
        ("3e14", "300", "flops_per_s.bf16 .* FLOPs a second"),
        ("{bf16: 3e14}", "{}", "flops_per_s"),
        ("sm_count", "sm_cuont", "Did you mean sm_count"),
        ("name:", "schema_version: 2\nname:", "Upgrade specplan"),
    ],
)
def test_a_faulty_profile_names_its_fault(tmp_path, old, new, message):
    (tmp_path / "gpu.yaml").write_text(LEAST.replace(old, new))
    with pytest.raises(SpecplanError, match=message):
        load_profile(tmp_path / "gpu.yaml")


def test_gpus_lists_every_profile_in_80_columns(cli):
    lines = cli("gpus").out.splitlines()
    assert [line.split()[0] for line in lines[1 : 1 + len(shipped_names())]] == shipped_names()
    assert max(map(len, lines)) <= 80
    assert [gpu["name"] for gpu in cli("gpus", "--format", "json").json["gpus"]] == shipped_names()


def test_gpus_shows_one_profile_with_its_origins(cli, tmp_path):
    lines = [" ".join(line.split()) for line in cli("gpus", "gb10").out.splitlines()]
    assert {"bandwidth 273 GB/s datasheet", "bf16 rate 125 TFLOP/s assumed", "linear carried over"} <= set(
        lines
    )
    (tmp_path / "gpu.json").write_text(cli("gpus", "h200", "--format", "json").out)
    assert load_profile(tmp_path / "gpu.json") == load_profile("h200")
    assert cli("gpus", "h1000").code == 2


@pytest.mark.parametrize("typed", ["8 x B200", "2xH100", "L4 x2", "L4:4", "L4,T4"])
def test_several_gpus_are_not_read_as_one(typed):
    with pytest.raises(SpecplanError, match="--tp"):
        load_profile(typed)


def test_a_typed_profile_may_leave_keys_null_and_spell_types_freely(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "name: mine\nsm_count: 80\nmemory_bytes: 3e10\nbandwidth_bytes_per_s: 9e11\n"
        "flops_per_s: {bfloat16: 1e14, FP8: 2e14, nvfp4: null}\ninline_ecc:\ntile_rows: null\nsource:\n"
    )
    profile = load_profile(tmp_path / "mine.yaml")
    assert {str(key): rate.value for key, rate in profile.flops_per_s.items()} == {"bf16": 1e14, "fp8": 2e14}
    assert (profile.inline_ecc, profile.tile_rows.value) == (False, 128)
