"""Use a Triton kernel only where it has matched the torch path on this device, and say where it has not."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from specplan.runner.faults import describe, is_out_of_memory
from specplan.runner.graphs import step_time_s, unwatched_syncs
from specplan.runner.kernels.gpu.trials import Trial

_TIMING_NOISE = 1.1  # a kernel has lost only if it is slower than torch's by more than this factor
# The largest error in any vector, as a share of that vector's length. A wrong key or mask gives far more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}

Result = TypeVar("Result")


@dataclass
class Guarded(Generic[Result]):
    """One operation, with our implementation and torch's."""

    name: str
    ours: Callable[..., Result]
    torchs: Callable[..., Result]
    device: torch.device
    torchs_is_graphed: bool = True
    """False where torch's makes the host wait. That ends all graphs, so the two need no timing."""
    admitted: bool = True
    """False once ours has failed the trial at load, after which it never runs."""
    fallbacks: list[str] = field(default_factory=list)
    _passed: dict[str, bool] = field(default_factory=dict)

    def admit(self, make_trial: Callable[[], Trial]) -> None:
        """Compare the two on typical inputs, for their results and for their speed in a captured graph."""
        with self._on_device():
            problem = self._problem(lambda: self._mismatch(make_trial()) or self._loss(make_trial()))
        if problem:
            self.admitted = False
            self.fallbacks.append(
                f"PyTorch's {self.name} ran in place of our Triton kernel, which {problem}."
            )

    def run(self, variant: str, trials: Callable[[], Iterable[Trial]], *arguments: Any) -> Result:
        """`variant` describes the sizes that Triton compiles for. Each must pass `trials` on first use."""
        if not self.admitted:
            return self.torchs(*arguments)
        with self._on_device():
            if variant not in self._passed:
                with unwatched_syncs(self.device):
                    problem = self._problem(lambda: next(filter(None, map(self._mismatch, trials())), None))
                self._record(variant, problem)
            if self._passed[variant]:
                try:
                    return self.ours(*arguments)
                except Exception as error:  # Triton's compiler and launcher raise many unrelated types
                    self._record(variant, self._failure(error))
        return self.torchs(*arguments)

    def describe(self, torchs_name: str) -> str:
        """What has run, as a report names it."""
        if not self.admitted:
            return torchs_name
        return f"specplan's Triton {self.name}" + (
            f", and for some shapes {torchs_name}" if self.fallbacks else ""
        )

    def _record(self, variant: str, problem: str | None) -> None:
        self._passed[variant] = problem is None
        if problem:
            self.fallbacks.append(
                f"For {variant}, PyTorch's {self.name} ran in place of our Triton kernel, which {problem}."
            )

    def _problem(self, find: Callable[[], str | None]) -> str | None:
        try:
            with torch.no_grad():
                return find()
        except Exception as error:
            return self._failure(error)

    def _mismatch(self, trial: Trial) -> str | None:
        for found, expected in zip(trial(self.ours)(), trial(self.torchs)(), strict=True):
            error = _relative_error(found, expected)
            if not error <= _TOLERANCE[expected.dtype]:
                return f"gave results that differ from PyTorch's by {error:.1%}"
        return None

    def _loss(self, trial: Trial) -> str | None:
        if not self.torchs_is_graphed:
            return None
        ours_s, torchs_s = (step_time_s(self.device, trial(one)) for one in (self.ours, self.torchs))
        if ours_s > _TIMING_NOISE * torchs_s:
            return f"was slower on this GPU ({ours_s * 1e6:,.1f} µs against {torchs_s * 1e6:,.1f} µs)"
        return None

    def _failure(self, error: Exception) -> str:
        """torch cannot take over after a lack of memory, or after a fault that leaves CUDA unusable."""
        if is_out_of_memory(error):
            raise error
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # raises such a fault again
        return f"failed ({describe(error)})"

    def _on_device(self) -> Any:
        """Triton launches on the current GPU, wherever its tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Short vectors are judged against the average length, since rounding can be most of what they hold."""
    lengths = expected.float().norm(dim=-1)
    return float(((found.float() - expected.float()).norm(dim=-1) / lengths.maximum(lengths.mean())).max())
