"""A quick read of memory, made alike by the profile and by `validate`, to notice a change of speed."""

import time

import torch

from specplan.profiler.identity import identify
from specplan.profiler.timing import rounded, timer_for

_CACHES = 6  # so that next to nothing of the buffer stays in the cache
_MOST_BYTES = 2**30
_READS = 3
_PAUSE_S = 0.5
"""A probe empties the caches. The round that refills them must be a small part of what is timed."""


def probe_bytes(device: torch.device) -> int:
    return min(_CACHES * identify(device).cache_bytes, _MOST_BYTES)


class BandwidthProbe:
    def __init__(self, device: torch.device) -> None:
        self._bytes, self._due = probe_bytes(device), 0.0
        self._read = timer_for(device).prepare(torch.ones(self._bytes // 4, device=device).sum)
        self.samples_bytes_per_s: list[float] = []

    def sample_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.samples_bytes_per_s.append(rounded(self._bytes / min(self._read() for _ in range(_READS))))
            self._due = time.monotonic() + _PAUSE_S
