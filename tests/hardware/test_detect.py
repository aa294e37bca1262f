"""Finding a Mac or a Radeon, against what their systems print."""

import sys

import pytest

from specplan.hardware import detect, local

GIB = 2**30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(platform, **printed):
        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.setattr(detect, "_output", lambda tool, *_: printed.get(tool, ""))
        monkeypatch.setattr(detect, "KFD_NODES", tmp_path / "nodes")
        monkeypatch.setattr(local, "first_visible_gpu", lambda: None)

    return set_up


def kfd_node(folder, number, version, simds, memory_bytes, per_cu=2):
    node = folder / "nodes" / str(number)
    (node / "mem_banks/0").mkdir(parents=True)
    (node / "properties").write_text(
        f"simd_count {simds}\nsimd_per_cu {per_cu}\ngfx_target_version {version}\n"
    )
    (node / "mem_banks/0/properties").write_text(f"heap_type 1\nsize_in_bytes {memory_bytes}\n")


@pytest.mark.parametrize(
    ("chip", "memory_gib", "cores", "name"),
    [
        ("Apple M4 Max", 128, 40, "m4-max-128gb"),
        ("Apple M4 Max", 36, 32, "m4-max-32c"),
        ("Apple M3 Ultra", 96, 60, "m3-ultra-96gb"),
        ("Apple M1", 8, 7, "m1-8gb"),
        ("Intel(R) Core(TM) i9-9880H CPU @ 2.30GHz", 16, 0, "h100-sxm"),
    ],
)
def test_a_mac_is_found_with_its_memory_and_cores(machine, chip, memory_gib, cores, name):
    machine("darwin", sysctl=f"{chip}\n{memory_gib * GIB}\n", ioreg=f'  |   "gpu-core-count" = {cores}\n')
    assert local.find_gpu(None)[0].name == name


@pytest.mark.parametrize(
    ("version", "simds", "memory_bytes", "name"),
    [
        (110000, 192, 25753026560, "rx-7900-xtx"),
        (110000, 192, 45 * GIB, "radeon-w7900"),
        (120001, 128, 17095983104, "rx-9070-xt"),
        (110501, 80, GIB // 2, "radeon-8060s-64gb"),
        (100306, 4, GIB // 2, "h100-sxm"),
    ],
)
def test_a_radeon_is_found_on_linux(machine, tmp_path, version, simds, memory_bytes, name):
    machine("linux")
    kfd_node(tmp_path, 0, 0, 0, 62 * GIB)
    kfd_node(tmp_path, 1, version, simds, memory_bytes)
    assert local.find_gpu(None)[0].name == name


@pytest.mark.parametrize(
    ("version", "units", "memory_gib", "name"),
    [(90402, 304, 191.98, "mi300x"), (90402, 304, 256, "mi325x"), (90500, 256, 288, "mi355x")],
)
def test_an_instinct_is_found(machine, tmp_path, version, units, memory_gib, name):
    machine("linux")
    kfd_node(tmp_path, 0, 0, 0, 2000 * GIB)
    kfd_node(tmp_path, 1, version, 4 * units, round(memory_gib * GIB), per_cu=4)
    assert local.find_gpu(None)[0].name == name


def test_an_mi350x_is_told_from_an_mi355x_by_its_clock(machine, tmp_path):
    machine("linux")
    kfd_node(tmp_path, 1, 90500, 4 * 256, 288 * GIB, per_cu=4)
    with (tmp_path / "nodes/1/properties").open("a") as file:
        file.write("max_engine_clk_fcompute 2200\n")
    assert local.find_gpu(None)[0].name == "mi350x"


def test_a_radeon_is_found_on_windows(machine):
    names = ("AMD Radeon(TM) Graphics", "AMD Radeon RX 7800 XT")
    machine("win32", reg="".join(f"    DriverDesc    REG_SZ    {name}\n\n" for name in names))
    assert local.find_gpu(None)[0].name == "rx-7800-xt"


def test_an_nvidia_card_sold_in_two_sizes_takes_the_one_that_it_reports():
    assert detect.nearest_size(detect.find_datasheet("5060 Ti"), 7.9 * GIB).name == "rtx-5060-ti-8gb"
    assert detect.nearest_size(detect.find_datasheet("3080"), 11.8 * GIB).name == "rtx-3080-12gb"
