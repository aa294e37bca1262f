"""How well whole plans predict published serving runs that their fit did not see."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.fit_engines import HeldOutCase, Ranges
from benchmarks.public_data import equal_weights, quantile
from benchmarks.published_runs import Run, notes_of
from specplan.core.dtypes import WeightFormat
from specplan.core.methods import Method
from specplan.cost.device import Heads, OpTime
from specplan.cost.serving import Overheads
from specplan.hardware.profile import Profile
from specplan.hardware.rates import flop_rate, gpus_in_node, link
from specplan.speculation.prediction import TIE

SPEEDUPS: dict[str, Callable[[Run], bool]] = {
    "All": lambda _run: True,
    "One GPU": lambda run: run.setup.layout.gpus == 1,
    "Several GPUs": lambda run: run.setup.layout.gpus > 1,
    "Dense models on NVIDIA": lambda run: not (run.has_experts or run.is_recurrent or run.on_amd),
    "Mixtures of experts on NVIDIA": lambda run: run.has_experts and not run.on_amd,
    "Recurrent hybrids on NVIDIA": lambda run: run.is_recurrent and not run.on_amd,
    "AMD": lambda run: run.on_amd,
    "Loaded servers": lambda run: run.measure != "decode speedup",
    "Draft length 15": lambda run: run.length == 15,
    "Batch 1": lambda run: run.setup.batch == 1,
    "Batch 32 and above": lambda run: run.setup.batch >= 32,
    "Context 16k and above": lambda run: run.setup.context >= 16_000,
}


@dataclass(frozen=True)
class Points:
    """Predictions beside their runs. For speedups each sweep weighs the same, and for times each run."""

    runs: list[Run]
    predicted: np.ndarray

    def where(self, keep: Callable[[Run], bool]) -> "Points":
        kept = [index for index, run in enumerate(self.runs) if keep(run)]
        return Points([self.runs[index] for index in kept], np.asarray(self.predicted)[kept])

    @property
    def measured(self) -> np.ndarray:
        return np.array([run.value for run in self.runs])

    @property
    def signed(self) -> np.ndarray:
        return self.predicted / self.measured - 1

    @property
    def weights(self) -> np.ndarray:
        return equal_weights([run.sweep if run.is_speedup else "" for run in self.runs])

    @property
    def errors(self) -> tuple[float, float]:
        """The median and 90th percentile of absolute error."""
        return quantile(abs(self.signed), 0.5, self.weights), quantile(abs(self.signed), 0.9, self.weights)

    @property
    def bias(self) -> float:
        """The median signed error."""
        return quantile(self.signed, 0.5, self.weights)


def coverage(ranges: Ranges, keep: Callable[[Run], bool] = lambda _run: True) -> tuple[float, float]:
    """The share of speedups inside their range, and its median width. No range has seen its case's source."""
    runs = list(filter(keep, ranges.runs))
    low, high = ranges.held_out[:, list(map(keep, ranges.runs))]
    measured, weights = np.array([run.value for run in runs]), equal_weights([run.sweep for run in runs])
    return float(weights @ ((low <= measured) & (measured <= high))), quantile(high / low, 0.5, weights)


def length_losses(cases: list[HeldOutCase], *, from_one_length: bool = False) -> tuple[float, float]:
    """The mean and worst speedup lost by taking our length, among chains that differ in nothing else.

    We are told the accept length at every length, or else only at the middle one.
    """
    sweeps = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.run.length):
        run, scenario = case.run, case.setup.scenario
        dataset = notes_of(run.row).get("dataset") if "notes" in run.row else None
        if not scenario.tree_tokens:
            sweeps[run.sweep, dataset, scenario.batch, round(np.log2(case.setup.context))].append(case)
    lost = {}
    for key, sweep in sweeps.items():
        lengths = [case.run.length for case in sweep]
        if len(lengths) < 2:
            continue
        predicted = np.array([case.predicted for case in sweep])
        if from_one_length:
            middle = sweep[(len(sweep) - 1) // 2]
            predicted = replace(middle, prediction=middle.setup.predict(lengths)).speedups[1:]
        ours = sweep[int(np.argmax(predicted >= (1 - TIE) * predicted.max()))]
        lost[key] = 1 - ours.run.value / max(case.run.value for case in sweep)
    return float(equal_weights([key[0] for key in lost]) @ list(lost.values())), max(lost.values())


def formula_speedup(run: Run) -> float:
    """Leviathan et al.'s accept length / (1 + passes × c), with c the ratio of parameters."""
    drafter = run.setup.drafter
    passes = 1 if drafter.method is Method.DFLASH else run.length
    idle = sum(held.network.parameters - held.network.active_parameters for held in drafter.held)
    ratio = (drafter.parameters - idle) / run.setup.target.active_parameters
    return run.setup.scenario.accept_length / (1 + passes * ratio)


class _Datasheet:
    """A device at its peak rates, on which an op takes the larger of its two times and nothing else."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile

    def _op(self, moved_bytes, flops, weight: WeightFormat | None = None) -> OpTime:
        memory_s = moved_bytes / self._profile.bandwidth_bytes_per_s.value
        compute_s = flops / flop_rate(self._profile, weight.compute if weight else "bf16").value
        return OpTime(np.maximum(memory_s, compute_s), memory_s, compute_s)

    def linear(self, rows, inputs, outputs, weight) -> OpTime:
        return self._op(inputs * outputs * weight.bytes_per_weight, 2 * rows * inputs * outputs, weight)

    def attention(self, _kernel, heads: Heads, batch, query_tokens, context) -> OpTime:
        flops = 2 * query_tokens * heads.query_heads * (heads.key_dim + heads.value_dim)
        return self._op(batch * context * heads.kv_heads * heads.entry_bytes, batch * context * flops)

    def experts(self, rows, active, inputs, width, gated, weight, **_) -> OpTime:
        weights = (3 if gated else 2) * inputs * width
        return self._op(active * weights * weight.bytes_per_weight, 2 * rows * weights, weight)

    def all_reduce(self, message_bytes, gpus):
        return 2 * self.all_to_all(message_bytes, gpus)

    def all_to_all(self, sent_bytes, gpus):
        return sent_bytes / link(self._profile, min(gpus, gpus_in_node(self._profile)))[1]

    def small_ops(self, _count, _moved_bytes):
        return 0.0


def datasheet_speedup(run: Run) -> float:
    serving = replace(run.setup.server.placement.serving, overheads=Overheads(), routing_novelty=1)
    ideal = run.costed(_Datasheet(run.setup.profile), serving)
    return HeldOutCase(run, ideal, ideal.predict([run.length])).predicted
