"""What can be read about a device without timing it: its name, its size and its state."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from specplan.hardware.busy import BusyWatch
from specplan.hardware.local import CPU, profile_key
from specplan.hardware.measurements import NvmlGpu
from specplan.hardware.nvml import gpu_with_uuid

_USUAL_CACHE_BYTES = 32 * 2**20


@dataclass(frozen=True, slots=True)
class Identity:
    name: str
    key: str
    """The key under which its profile is saved."""
    workers: int
    """The number of SMs on a GPU, or of torch's threads on a CPU."""
    memory_bytes: float
    cache_bytes: int
    compute_capability: tuple[int, int] | None = None


def identify(device: torch.device) -> Identity:
    if device.type == "cpu":
        memory_bytes = psutil.virtual_memory().total
        return Identity(_cpu_name(), CPU, torch.get_num_threads(), memory_bytes, _cpu_cache_bytes())
    properties, nvml = torch.cuda.get_device_properties(device), read_nvml(device)
    return Identity(
        name=properties.name,
        key=profile_key(nvml) if nvml else properties.name,
        workers=properties.multi_processor_count,
        memory_bytes=properties.total_memory,  # NVML has none where memory is shared with the CPU
        cache_bytes=properties.L2_cache_size or _USUAL_CACHE_BYTES,
        compute_capability=None if torch.version.hip else (properties.major, properties.minor),
    )


def read_nvml(device: torch.device) -> NvmlGpu | None:
    if device.type != "cuda":
        return None
    return gpu_with_uuid(str(torch.cuda.get_device_properties(device).uuid))


def watch_for_other_work(device: torch.device) -> BusyWatch:
    """Start watching the machine, for a measurement on `device` that is about to begin."""
    return BusyWatch(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)


def _cpu_name() -> str:
    return " ".join(str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).split())


def _cpu_cache_bytes() -> int:
    """The total size of the last-level caches, counting each shared one once."""
    with suppress(OSError, ValueError):
        caches = {
            (index / "shared_cpu_list").read_text(): int((index / "size").read_text().strip("K\n")) * 1024
            for index in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
        }
        return sum(caches.values()) or _USUAL_CACHE_BYTES
    return _USUAL_CACHE_BYTES
