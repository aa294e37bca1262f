"""Run and time the steps of a round: eagerly on a CPU, and as CUDA graphs on a GPU."""

import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from specplan.runner.faults import describe, is_out_of_memory

_CONTEXT_STEP = 128
_TIMED_CALLS = 10  # in one graph, so that the latency of its launch hardly counts
_TIMED_REPLAYS = 7


class Eager:
    """Runs each step directly, and times it by the host's clock."""

    fixed_shapes = False

    def __init__(self) -> None:
        self.cold_runs = 0
        """How often a step was captured, or its graph was launched for the first time, which uploads it."""
        self.why_no_graphs: str | None = "A CPU has no CUDA graphs."
        """A sentence for the report, or None while steps are replayed as graphs."""
        self._marks: list[float] = []

    def bound(self, longest: int) -> int:
        """The context length to prepare a step for, when its longest row has `longest` tokens."""
        return longest

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step`. Steps with equal keys must do the same work on the same buffers."""
        step()

    def mark(self, index: int) -> None:
        """Record, as mark `index`, the time at which the work queued so far finishes."""
        self._marks[index:] = [time.perf_counter()]

    def between(self, first: int, second: int) -> float:
        """Seconds from one mark to another, once the device has passed both."""
        return self._marks[second] - self._marks[first]

    def wait(self) -> None:
        """Wait until the device is idle."""


class Graphs(Eager):
    """Runs a step eagerly the first time, which also warms it up, and from then on replays its capture."""

    fixed_shapes = True

    def __init__(self, device: torch.device, generator: torch.Generator | None, capture: bool) -> None:
        super().__init__()
        self.device, self._generator = device, generator
        self.why_no_graphs = None if capture else "CUDA graphs were turned off."
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._uploaded: set[Hashable] = set()
        self._pool = torch.cuda.graph_pool_handle()  # shared, since steps leave results only in fixed buffers
        self._stream = torch.cuda.Stream(device)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]

    def bound(self, longest: int) -> int:
        return padded_context(longest)

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        if key in self._graphs:
            self.cold_runs += key not in self._uploaded
            self._uploaded.add(key)
            self._graphs[key].replay()
        elif self.why_no_graphs is None:
            with torch.cuda.device(self.device):
                self._warm_up_and_capture(key, step)
        else:
            step()

    def _warm_up_and_capture(self, key: Hashable, step: Callable[[], None]) -> None:
        self.cold_runs += 1
        self.wait()
        with torch.cuda.stream(self._stream), _host_syncs() as syncs:
            step()
        self.wait()
        if syncs:
            self._give_up(
                "CUDA graphs were not used, because the model's code waits for the GPU in the middle of a "
                "step, as experts do without our Triton kernel."
            )
            return
        graph = torch.cuda.CUDAGraph()
        if self._generator is not None and torch.__version__ < "2.14.dev0":  # later ones find it
            graph.register_generator_state(self._generator)
        try:
            # A capture that fails does not switch back to the stream that it found, so the outer block does.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                torch.cuda.graph(graph, pool=self._pool, stream=self._stream),
            ):
                step()
        except RuntimeError as error:  # the warm-up has already done this step's work
            if is_out_of_memory(error):
                raise
            self.wait()  # raises a fault that has left CUDA unusable
            self._give_up(
                f"CUDA graphs were not used, because a step could not be captured ({describe(error)})."
            )
        else:
            self._graphs[key] = graph

    def _give_up(self, why: str) -> None:
        """Run every step eagerly from now on."""
        self.why_no_graphs = why
        self._graphs.clear()

    def mark(self, index: int) -> None:
        self._events[index].record(torch.cuda.current_stream(self.device))

    def between(self, first: int, second: int) -> float:
        return float(self._events[first].elapsed_time(self._events[second])) / 1000

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)


def padded_context(longest: int) -> int:
    """Round a context up to a multiple of 128, or by at most an eighth, so that one graph serves many rounds.

    The Triton attention still reads only each row's own length. The torch path reads all of it.
    """
    step = max(_CONTEXT_STEP, 2 ** longest.bit_length() // 16)
    return longest + -longest % step


def step_time_s(device: torch.device, work: Callable[[], object]) -> float:
    """The median time of `work` when it is run as the runner runs a step: on a GPU, in a graph."""
    steps = Graphs(device, None, capture=True) if device.type == "cuda" else Eager()

    def calls() -> None:
        for _ in range(_TIMED_CALLS):
            work()

    work()  # whatever it sets up on first use stays out of the graph
    steps.run(None, calls)
    if device.type == "cuda" and steps.why_no_graphs:
        raise RuntimeError(steps.why_no_graphs)
    times_s = []
    for _ in range(_TIMED_REPLAYS):
        steps.mark(0)
        steps.run(None, calls)
        steps.mark(1)
        steps.wait()
        times_s.append(steps.between(0, 1) / _TIMED_CALLS)
    return statistics.median(times_s)


@contextmanager
def unwatched_syncs(device: torch.device) -> Iterator[None]:
    """For one-off work in a step's warm-up, whose waits for the GPU will not be part of the capture."""
    is_watching = device.type == "cuda" and torch.cuda.get_sync_debug_mode()
    with _sync_debug_mode("default") if is_watching else nullcontext():
        yield


@contextmanager
def _sync_debug_mode(mode: str) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _host_syncs() -> Iterator[list[str]]:
    """Collects torch's warning for each operation that makes the host wait."""
    syncs: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with _sync_debug_mode("warn"):
            yield syncs
    syncs += [str(warning.message) for warning in caught if "called a synchronizing" in str(warning.message)]
