"""Notice other work on the machine during a measurement, since it makes the timings wrong."""

import time
from typing import NamedTuple

import psutil

from specplan.hardware.nvml import gpu_utilization
from specplan.hardware.profile import Profile

_BUSY = "The machine was busy"
"""How each warning starts, also where a profile has stored it."""
_SHORTEST_WATCH_S = 1.0
"""The kernel counts CPU time in ticks of 10 ms, so a shorter watch is mostly rounding."""
_BUSY_SHARE = 0.1
"""Other work matters once it takes this share of the device that is being timed."""
_WORKING = ("user", "nice", "system", "irq", "softirq", "steal")
_GPU_WINDOW_S, _GPU_POLL_S = 1.2, 0.1
"""NVML averages utilization over as much as the last second."""


def was_busy(profile: Profile) -> bool:
    return bool(profile.measurements and any(one.startswith(_BUSY) for one in profile.measurements.warnings))


class BusyWatch:
    """Create one just before timing starts, and ask for its `warnings` just after timing ends.

    At both moments this process must have nothing running on the GPU.
    """

    def __init__(self, gpu_uuid: str | None = None) -> None:
        """`gpu_uuid` is torch's UUID of the GPU that is timed, or None when the CPU is timed."""
        self._gpu_uuid = gpu_uuid
        self._gpu_at_start = self._gpu_warning()
        self._start = _cpu_times()

    def warnings(self) -> list[str]:
        """One warning for each of the CPU and the GPU that was busy. Empty on an idle machine."""
        found = (self._cpu_warning(), self._gpu_at_start or self._gpu_warning())
        return [
            f"{_BUSY}: {what}, so the timings may be wrong. Stop the other work and run again."
            for what in found
            if what
        ]

    def _cpu_warning(self) -> str | None:
        start, end = self._start, _cpu_times()
        if end.wall_s - start.wall_s < _SHORTEST_WATCH_S:
            return None
        others = ((end.all_s - start.all_s) - (end.own_s - start.own_s)) / (end.wall_s - start.wall_s)
        # A GPU needs only one free core, for the thread that launches its work.
        harmless = max(_BUSY_SHARE * end.cores, end.cores - 1 if self._gpu_uuid else 0)
        if others <= harmless:
            return None
        return f"other programs used {min(others, end.cores):.1f} of its {end.cores} CPU cores"

    def _gpu_warning(self) -> str | None:
        """Our own work leaves NVML's average within its window. Any utilization that stays is another's."""
        if self._gpu_uuid is None:
            return None
        deadline = time.monotonic() + _GPU_WINDOW_S
        while (utilization := gpu_utilization(self._gpu_uuid)) is not None and utilization > _BUSY_SHARE:
            if time.monotonic() > deadline:
                return f"another program kept the GPU {utilization:.0%} busy"
            time.sleep(_GPU_POLL_S)
        return None


class _CpuTimes(NamedTuple):
    cores: int
    """Those that this process may run on."""
    wall_s: float
    all_s: float
    """The time for which those cores have worked, or have been taken away by a hypervisor."""
    own_s: float


def _cpu_times() -> _CpuTimes:
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    if hasattr(process, "cpu_affinity"):  # macOS has none, and a container may number its cores anew
        cores = [cores[core] for core in process.cpu_affinity() if core < len(cores)] or cores
    all_s = sum(getattr(core, kind, 0) for core in cores for kind in _WORKING)
    return _CpuTimes(len(cores), time.monotonic(), all_s, sum(process.cpu_times()[:4]))
