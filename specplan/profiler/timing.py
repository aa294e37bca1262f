"""Time work on a device. This is the only part of profiling in which CUDA and the CPU differ."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from specplan.hardware.measurements import Curve

Work = Callable[[], object]
Trial = Callable[[], float]
"""Runs some work once and gives its seconds."""

_LEAST_SWEEPS = 3
_MOST_SWEEPS = 40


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
    """Replays a captured graph between two events, so that the host's launches are not counted."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def prepare(self, work: Work) -> Trial:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries make their plans and workspaces on first use
            work()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            work()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def trial(_buffers: Work = work) -> float:  # the graph reads the tensors that `work` keeps alive
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return trial


def timer_for(device: torch.device) -> Timer:
    return GraphTimer() if device.type == "cuda" else WallTimer()


def sweep(trials: Sequence[Trial], budget_s: float) -> NDArray[np.float64]:
    """Seconds as [sweep, trial]. Trials take turns, so that a slow spell touches all of them alike."""
    deadline = time.perf_counter() + budget_s
    sweeps: list[list[float]] = []
    while len(sweeps) < _LEAST_SWEEPS or (len(sweeps) < _MOST_SWEEPS and time.perf_counter() < deadline):
        sweeps.append([trial() for trial in trials])
    return np.array(sweeps)


def summarize(rows: Sequence[int], samples_s: NDArray[np.float64]) -> Curve:
    """The median and interquartile range of each column, to four figures."""
    low, median, high = np.percentile(samples_s, [25, 50, 75], axis=0)
    return Curve(
        rows=list(rows),
        time_s=[rounded(value) for value in median],
        spread_s=[rounded(value) for value in high - low],
        samples=len(samples_s),
    )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
