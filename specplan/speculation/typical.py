"""Each method's acceptance as people have published it.

`python -m benchmarks.fit_acceptance` fits these tables, and reports/acceptance.md gives the method, the
sources and how well the ranges hold.
"""

from dataclasses import dataclass, replace

from specplan.core.methods import Method
from specplan.core.names import Task


@dataclass(frozen=True, slots=True)
class Typical:
    """The first position's chance at the 10th, 50th and 90th percentile, and the fade of `SurvivalCurve`."""

    low: float
    median: float
    high: float
    fade: float
    sources: int
    """The independent publications behind it."""

    def to_power(self, power: float) -> "Typical":
        """Every position's chance raised to `power`: below 1 for text that is easier to draft."""
        return replace(self, low=self.low**power, median=self.median**power, high=self.high**power)


@dataclass(frozen=True, slots=True)
class Tables:
    """The figures are for chat."""

    by_method: dict[Method, Typical]
    by_family: dict[tuple[Method, str], Typical]
    task_powers: dict[Task, float]

    def lookup(self, method: Method, task: Task, family: str | None = None) -> Typical | None:
        typical = self.by_family.get((method, family or "")) or self.by_method.get(method)
        return typical.to_power(self.task_powers[task]) if typical else None


STAND_INS = {Method.SUFFIX: Method.NGRAM, Method.PARD: Method.PEAGLE}
"""For a method with no published figures, the one that drafts most like it."""

TYPICAL = Tables(
    by_method={
        Method.DRAFT_MODEL: Typical(0.514, 0.666, 0.806, fade=0.95, sources=6),
        Method.EAGLE3: Typical(0.522, 0.702, 0.851, fade=1.2, sources=9),
        Method.DFLASH: Typical(0.638, 0.828, 0.94, fade=1.25, sources=10),
        Method.MTP: Typical(0.704, 0.819, 0.907, fade=1.35, sources=17),
        Method.NGRAM: Typical(0.11, 0.317, 0.607, fade=0.7, sources=2),
        Method.EAGLE: Typical(0.274, 0.578, 0.834, fade=1.35, sources=1),
        Method.PEAGLE: Typical(0.612, 0.812, 0.933, fade=1.35, sources=1),
        Method.DSPARK: Typical(0.547, 0.738, 0.882, fade=1.25, sources=3),
        Method.MEDUSA: Typical(0.141, 0.437, 0.76, fade=1.35, sources=1),
    },
    by_family={
        (Method.DRAFT_MODEL, "llama"): Typical(0.514, 0.666, 0.806, fade=0.95, sources=1),
        (Method.DRAFT_MODEL, "qwen2"): Typical(0.541, 0.687, 0.819, fade=0.95, sources=2),
        (Method.DRAFT_MODEL, "qwen3"): Typical(0.555, 0.697, 0.826, fade=1.0, sources=1),
        (Method.EAGLE3, "gptoss"): Typical(0.481, 0.671, 0.833, fade=1.2, sources=1),
        (Method.EAGLE3, "kimik2"): Typical(0.568, 0.735, 0.869, fade=1.2, sources=3),
        (Method.EAGLE3, "llama"): Typical(0.562, 0.731, 0.866, fade=1.15, sources=3),
        (Method.EAGLE3, "minimaxm3"): Typical(0.635, 0.781, 0.893, fade=1.3, sources=2),
        (Method.EAGLE3, "qwen3"): Typical(0.452, 0.649, 0.821, fade=1.25, sources=4),
        (Method.DFLASH, "qwen35"): Typical(0.624, 0.82, 0.937, fade=1.3, sources=7),
        (Method.MTP, "deepseekv3"): Typical(0.796, 0.878, 0.939, fade=1.8, sources=2),
        (Method.MTP, "qwen35"): Typical(0.731, 0.836, 0.917, fade=1.3, sources=10),
        (Method.NGRAM, "llama4"): Typical(0.096, 0.295, 0.589, fade=0.7, sources=1),
        (Method.EAGLE, "llama"): Typical(0.39, 0.671, 0.876, fade=1.35, sources=1),
        (Method.PEAGLE, "gptoss"): Typical(0.584, 0.796, 0.927, fade=1.35, sources=1),
    },
    task_powers={Task.CHAT: 1.0, Task.CODE: 0.6, Task.MATH: 0.52},
)
