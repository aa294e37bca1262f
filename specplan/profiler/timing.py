"""Time work on a device: by the wall clock on a CPU, and by CUDA events on a GPU."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from specplan.hardware.measurements import TimeCurve

Work = Callable[[], object]
Trial = Callable[[], float]
"""Runs some work once and gives its seconds."""

_LEAST_SWEEPS = 3
_OVERTIME_S = 15
MOST_SWEEPS = 100
_PROBE_OPS = 32
_HEAD_START_CYCLES = 300_000
"""The GPU spins for this long, about 0.2 ms, so that the host has queued the graph before timing starts."""


class Timer(Protocol):
    def prepare(self, work: Work) -> Trial:
        """Warm `work` up, and give a way to time it."""


class WallTimer:
    def prepare(self, work: Work) -> Trial:
        def trial() -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        work()
        return trial


class GraphTimer:
    """Times the replay of a CUDA graph between two events, less the latency of launching a graph.

    A decoding step pays that latency once, so it must not be charged to each kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # torch's default capture stream stays on the first GPU used
        cell = torch.zeros(1, device=device)
        works = cell.neg_, lambda: [cell.neg_() for _ in range(1 + _PROBE_OPS)]
        self._probes = [self._replay(work) for work in works]  # kept, as a pool dies with its last graph
        one_s, many_s = np.median([[probe() for probe in self._probes] for _ in range(25)], axis=0)
        self._latency_s = max(float(one_s - (many_s - one_s) / _PROBE_OPS), 0)

    def prepare(self, work: Work) -> Trial:
        replay = self._replay(work)

        def trial() -> float:
            time_s = replay()
            return max(time_s - self._latency_s, time_s / 10)  # noise must not make a time negative

        return trial

    def _replay(self, work: Work) -> Trial:
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # libraries make their plans and workspaces on first use
                work()
            torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                work()
            graph.replay()  # the first replay also uploads the graph
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def trial(_buffers: Work = work) -> float:  # the graph reads the tensors that `work` keeps alive
            with torch.cuda.device(self._device):
                torch.cuda._sleep(_HEAD_START_CYCLES)
                start.record()
                graph.replay()
                end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return trial


def timer_for(device: torch.device) -> Timer:
    return GraphTimer(device) if device.type == "cuda" else WallTimer()


@dataclass
class Series:
    """Trials that are run in turn, again and again."""

    trials: Sequence[Trial]
    weight: float
    """Series share the time budget in proportion to their weights."""
    spent_s: float = 0.0
    sweeps: list[list[float]] = field(default_factory=list)

    @property
    def samples_s(self) -> NDArray[np.float64]:
        """Seconds, as an array of [sweep, trial]."""
        return np.array(self.sweeps)

    @property
    def medians_s(self) -> list[float]:
        return [rounded(value) for value in np.median(self.samples_s, axis=0)]


def sample(series: Sequence[Series], budget_s: float, reached: Callable[[float], None]) -> None:
    """Run the series in short turns, so that a slow period affects all of them equally."""
    start = time.perf_counter()
    while True:
        elapsed_s = time.perf_counter() - start
        enough = MOST_SWEEPS if elapsed_s < budget_s else _LEAST_SWEEPS
        if elapsed_s > budget_s + _OVERTIME_S:  # a crowded machine, on which more samples would not help
            enough = 1
        wanting = [one for one in series if len(one.sweeps) < enough]
        if not wanting:
            return
        reached(elapsed_s / budget_s if elapsed_s < budget_s else 1)
        one = min(wanting, key=lambda one: one.spent_s / one.weight)
        began = time.perf_counter()
        one.sweeps.append([trial() for trial in one.trials])
        one.spent_s += time.perf_counter() - began


def summarize(rows: Sequence[int], samples_s: NDArray[np.float64]) -> TimeCurve:
    """The median and interquartile range of each column, to four figures."""
    low, median, high = np.percentile(samples_s, [25, 50, 75], axis=0)
    return TimeCurve(
        rows=list(rows),
        time_s=[rounded(value) for value in median],
        spread_s=[rounded(value) for value in high - low],
        samples=len(samples_s),
    )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
