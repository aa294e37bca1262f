"""Find an Apple or AMD GPU, which NVML cannot see, among the shipped devices."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from specplan.hardware.catalogue import datasheets, find_datasheet, load_profile
from specplan.hardware.desktop import Datasheet
from specplan.hardware.profile import Profile

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_GIB = 2**30
_INSTINCTS = {"gfx942": ("mi300x", "mi325x"), "gfx950": ("mi355x", "mi350x")}


def local_gpu() -> Profile | None:
    """This machine's Apple or AMD GPU. Of several, it is the one with the most memory of its own."""
    if sys.platform == "darwin":
        sheet = _apple_gpu()
        return sheet.profile() if sheet else None
    found = _windows_radeons() if sys.platform == "win32" else _linux_gpus()
    return max(found, key=lambda gpu: (not gpu.unified_memory, gpu.memory_bytes.value), default=None)


def nearest_size(sheet: Datasheet, memory_bytes: float) -> Datasheet:
    """Of the devices that report the same name, the one whose memory is nearest to `memory_bytes`."""
    return _nearest([one for one in datasheets() if one.chip == sheet.chip], memory_bytes, sheet.cores)


def _nearest(sheets: list[Datasheet], memory_bytes: float, cores: int) -> Datasheet:
    sizes = [size for sheet in sheets for size in sheet.sizes]
    return min(sizes, key=lambda one: (abs(one.memory_gib - memory_bytes / _GIB), abs(one.cores - cores)))


def _output(*command: str) -> str:
    """What a system tool prints, or nothing if it cannot be run."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _apple_gpu() -> Datasheet | None:
    answer = re.match(r"(.+)\n(\d+)", _output("sysctl", "-n", "machdep.cpu.brand_string", "hw.memsize"))
    if not answer or not (sheet := find_datasheet(answer[1])):
        return None
    cores = re.search(r'"gpu-core-count" = (\d+)', _output("ioreg", "-r", "-d", "1", "-c", "AGXAccelerator"))
    same_chip = [one for one in datasheets() if one.chip == sheet.chip]
    return _nearest(same_chip, int(answer[2]), int(cores[1]) if cores else sheet.cores)


def _linux_gpus() -> Iterator[Profile]:
    """The amdgpu driver lists each GPU's target and compute units, with or without ROCm."""
    with suppress(OSError):
        for node in sorted(KFD_NODES.iterdir()):
            properties = _properties(node / "properties")
            version, simds = properties.get("gfx_target_version", 0), properties.get("simd_count", 0)
            target = f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}"
            cores = simds // max(properties.get("simd_per_cu", 0), 1)
            same = [one for one in datasheets() if (one.row["architecture"], one.cores) == (target, cores)]
            if same:
                # A GPU that shares the CPU's memory can use far more than the part that is set aside for it.
                owner = KFD_NODES / "0" if same[0].row["unified_memory"] else node
                yield _nearest(same, _memory_bytes(owner), cores).profile()
            # A partition of a card has its target, but only some of its compute units.
            cards = [
                gpu for gpu in map(load_profile, _INSTINCTS.get(target, ())) if gpu.sm_count.value == cores
            ]
            if cards:
                yield _nearest_card(cards, _memory_bytes(node), properties.get("max_engine_clk_fcompute", 0))


def _nearest_card(cards: list[Profile], memory_bytes: int, clock_mhz: int) -> Profile:
    """An MI350X and an MI355X differ only in their clocks."""

    def distance(gpu: Profile) -> tuple[float, float]:
        clock = abs(gpu.clock_hz.value / 1e6 - clock_mhz) if gpu.clock_hz and clock_mhz else 0
        return abs(gpu.memory_bytes.value - memory_bytes), clock

    return min(cards, key=distance)


def _memory_bytes(node: Path) -> int:
    return _properties(node / "mem_banks/0/properties").get("size_in_bytes", 0)


def _properties(path: Path) -> dict[str, int]:
    """A file of `name number` lines. It is empty for a GPU that this container may not use."""
    try:
        text = path.read_text(encoding="utf-8")
    except OSError:
        return {}
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d+)$", text)}


def _windows_radeons() -> Iterator[Profile]:
    answer = _output("reg", "query", rf"HKLM\{_DISPLAY_ADAPTERS}", "/s", "/v", "DriverDesc")
    for name in re.findall(r"REG_SZ\s+(.*Radeon.*)", answer):
        if sheet := find_datasheet(name):
            yield sheet.profile()
