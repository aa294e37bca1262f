"""Check that a device has enough free memory before allocating it."""

import gc
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from specplan.core import units
from specplan.core.errors import SpecplanError

_CGROUP = Path("/sys/fs/cgroup")


def require_memory(device: torch.device, needed_bytes: float, what: str, remedy: str) -> None:
    free = free_bytes(device)
    if needed_bytes > free:
        raise SpecplanError(
            f"{what} would take {units.size(needed_bytes)}, and {device} has {units.size(free)} free. "
            + remedy
        )


def release_unused(device: torch.device) -> None:
    """Give a GPU's driver back what torch has cached, since Triton's modules and CUDA graphs need it too."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def free_bytes(device: torch.device) -> float:
    """The memory that can still be allocated."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    if device.type != "cpu":
        return torch.inf
    return min(psutil.virtual_memory().available, _container_bytes(), _process_bytes())


def _container_bytes() -> float:
    with suppress(OSError, KeyError, ValueError):  # no cgroup, or a limit of "max"
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        return int((_CGROUP / "memory.max").read_text()) - int(used)
    return torch.inf


def _process_bytes() -> float:
    """What `ulimit -v` leaves."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if sys.platform == "linux" else -1
    return limit - process.memory_info().vms if limit >= 0 else torch.inf
