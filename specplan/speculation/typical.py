"""Each method's acceptance as people have published it.

`python -m benchmarks.fit_acceptance` writes the tables that end this file. reports/acceptance.md gives the
method, the sources and how well the ranges hold.
"""

from dataclasses import dataclass, replace
from math import exp, hypot, log
from typing import NamedTuple

from specplan.core.methods import Method
from specplan.core.names import Task

USUAL_TRAINED_CONTEXT = 4096
"""What most publishers who say so train a head on, whatever position limit its config declares."""
_STEEPEST = 1.5
"""The low end of the range falls this much faster with the context than the fit does."""
_WINDOWED_SLOPE = 0.1
"""At the low end, even a head that sees only a window finds the target's states less familiar."""


class Reach(NamedTuple):
    """How much of a long context a drafter knows how to read."""

    trained: int | None = None
    """The longest sequence that it was trained on, where that is known."""
    full_share: float = 1
    """Of its layers, those that attend further than that."""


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

    def widened(self, harder: float, easier: float) -> "Typical":
        """With a further doubt on each side, as the log of a power. Independent doubts add as squares."""
        low, high = (log(log(end) / log(self.median)) for end in (self.low, self.high))
        return replace(
            self, low=self.median ** exp(hypot(low, harder)), high=self.median ** exp(-hypot(high, easier))
        )


@dataclass(frozen=True, slots=True)
class Tables:
    """The figures are for greedy replies to short chat prompts. Every other effect is a power of them."""

    by_method: dict[Method, Typical]
    by_family: dict[tuple[Method, str], Typical]
    drafter_powers: dict[str, float]
    """By a drafter's hub id or, for the layers in a target's checkpoint, by the target's."""
    task_powers: dict[Task, float]
    temperature_power: float
    """At temperature 1."""
    serial_slope: float
    block_slope: float
    """Past its training, a drafter's power is (context / trained context) to this exponent."""

    def lookup(
        self,
        method: Method,
        task: Task,
        family: str | None = None,
        drafter: str | None = None,
        temperature: float = 0,
    ) -> Typical | None:
        typical = self.by_family.get((method, family or "")) or self.by_method.get(method)
        power = self.task_powers[task] * self.drafter_powers.get(drafter or "", 1)
        return typical.to_power(power * self.temperature_power**temperature) if typical else None

    def at_context(self, typical: Typical, method: Method, reach: Reach, context: int) -> Typical:
        """A drafter fails on distances that it never saw, unless its windows keep them out of sight."""
        past = log(max(context, 1) / (reach.trained or USUAL_TRAINED_CONTEXT))
        if past <= 0:
            return typical
        slope = self.block_slope if method.traits.block else self.serial_slope
        shift = slope * reach.full_share * past
        # Some engines ignore a head's windows where it also has full layers.
        worst = (_STEEPEST * slope if reach.full_share else _WINDOWED_SLOPE) * past
        # One whose training is not known may have had long text.
        best = shift / 2 if reach.trained else 0
        return typical.widened(worst - shift, shift - best).to_power(exp(shift))


STAND_INS = {Method.SUFFIX: Method.NGRAM, Method.PARD: Method.PEAGLE}
"""For a method with no published figures, the one that drafts most like it."""

TYPICAL = Tables(
    by_method={
        Method.DRAFT_MODEL: Typical(0.633, 0.747, 0.871, fade=0.95, sources=7),
        Method.EAGLE3: Typical(0.558, 0.686, 0.833, fade=1.2, sources=18),
        Method.DFLASH: Typical(0.718, 0.822, 0.921, fade=1.25, sources=19),
        Method.MTP: Typical(0.685, 0.813, 0.927, fade=1.35, sources=22),
        Method.NGRAM: Typical(0.163, 0.302, 0.549, fade=0.7, sources=2),
        Method.EAGLE: Typical(0.411, 0.576, 0.78, fade=1.3, sources=2),
        Method.PEAGLE: Typical(0.621, 0.795, 0.934, fade=1.35, sources=1),
        Method.DSPARK: Typical(0.812, 0.87, 0.932, fade=1.55, sources=6),
        Method.MEDUSA: Typical(0.251, 0.425, 0.68, fade=1.3, sources=1),
    },
    by_family={
        (Method.DFLASH, "gemma4"): Typical(0.739, 0.836, 0.928, fade=1.3, sources=3),
        (Method.DFLASH, "glmdsa"): Typical(0.688, 0.801, 0.912, fade=1.15, sources=1),
        (Method.DFLASH, "kimik2"): Typical(0.747, 0.841, 0.93, fade=1.4, sources=1),
        (Method.DFLASH, "llama"): Typical(0.702, 0.811, 0.916, fade=1.25, sources=1),
        (Method.DFLASH, "qwen3"): Typical(0.741, 0.837, 0.929, fade=1.25, sources=4),
        (Method.DFLASH, "qwen35"): Typical(0.763, 0.852, 0.936, fade=1.3, sources=12),
        (Method.DRAFT_MODEL, "llama"): Typical(0.63, 0.745, 0.87, fade=0.95, sources=1),
        (Method.DRAFT_MODEL, "qwen2"): Typical(0.647, 0.758, 0.877, fade=0.95, sources=3),
        (Method.DRAFT_MODEL, "qwen3"): Typical(0.643, 0.754, 0.875, fade=1.0, sources=1),
        (Method.DRAFT_MODEL, "qwen35"): Typical(0.629, 0.744, 0.87, fade=0.95, sources=1),
        (Method.DSPARK, "deepseekv4"): Typical(0.82, 0.876, 0.935, fade=1.6, sources=1),
        (Method.DSPARK, "gemma4"): Typical(0.795, 0.858, 0.925, fade=1.5, sources=2),
        (Method.DSPARK, "kimilinear"): Typical(0.781, 0.848, 0.92, fade=1.4, sources=3),
        (Method.DSPARK, "qwen3"): Typical(0.869, 0.911, 0.954, fade=1.85, sources=2),
        (Method.DSPARK, "qwen35"): Typical(0.806, 0.866, 0.929, fade=1.55, sources=1),
        (Method.EAGLE, "llama"): Typical(0.411, 0.576, 0.78, fade=1.3, sources=2),
        (Method.EAGLE3, "gemma4"): Typical(0.57, 0.695, 0.839, fade=1.25, sources=2),
        (Method.EAGLE3, "gptoss"): Typical(0.559, 0.687, 0.834, fade=1.2, sources=2),
        (Method.EAGLE3, "kimik2"): Typical(0.607, 0.724, 0.856, fade=1.25, sources=4),
        (Method.EAGLE3, "llama"): Typical(0.506, 0.644, 0.808, fade=1.1, sources=7),
        (Method.EAGLE3, "llama4"): Typical(0.515, 0.651, 0.813, fade=1.15, sources=1),
        (Method.EAGLE3, "minimaxm3"): Typical(0.616, 0.731, 0.859, fade=1.25, sources=3),
        (Method.EAGLE3, "qwen2"): Typical(0.548, 0.678, 0.829, fade=1.2, sources=1),
        (Method.EAGLE3, "qwen3"): Typical(0.528, 0.662, 0.819, fade=1.25, sources=7),
        (Method.EAGLE3, "qwen3next"): Typical(0.575, 0.699, 0.841, fade=1.2, sources=1),
        (Method.EAGLE3, "qwen3vl"): Typical(0.559, 0.687, 0.834, fade=1.2, sources=1),
        (Method.MTP, "deepseekv3"): Typical(0.762, 0.862, 0.947, fade=1.7, sources=2),
        (Method.MTP, "deepseekv4"): Typical(0.748, 0.853, 0.944, fade=1.7, sources=1),
        (Method.MTP, "gemma4"): Typical(0.648, 0.789, 0.917, fade=1.15, sources=5),
        (Method.MTP, "glmdsa"): Typical(0.668, 0.802, 0.923, fade=1.25, sources=2),
        (Method.MTP, "qwen2"): Typical(0.652, 0.792, 0.918, fade=1.35, sources=1),
        (Method.MTP, "qwen35"): Typical(0.697, 0.821, 0.93, fade=1.35, sources=14),
        (Method.NGRAM, "llama4"): Typical(0.161, 0.3, 0.547, fade=0.7, sources=1),
        (Method.PEAGLE, "gptoss"): Typical(0.621, 0.795, 0.934, fade=1.35, sources=1),
    },
    drafter_powers={
        "AQ-MedAI/Kimi-K2-Instruct-eagle3": 0.84,
        "AQ-MedAI/Ling-Flash-2.0-eagle3": 0.94,
        "AngelSlim/Qwen3-1.7B_eagle3": 0.86,
        "AngelSlim/Qwen3-14B_eagle3": 1.25,
        "AngelSlim/Qwen3-32B_eagle3": 1.11,
        "AngelSlim/Qwen3-4B_eagle3": 0.94,
        "AngelSlim/Qwen3-8B_eagle3": 1.03,
        "AngelSlim/Qwen3-VL-2B-Instruct_eagle3": 1.0,
        "AngelSlim/Qwen3-VL-30B-A3B-Instruct_eagle3": 1.01,
        "AngelSlim/Qwen3-VL-4B-Instruct_eagle3": 0.99,
        "AngelSlim/Qwen3-a3B_eagle3": 0.98,
        "DaoCloud/Muse-Glimmer-30B-DSpark": 0.99,
        "Inferact/Kimi-K3-DSpark": 1.0,
        "Inferact/Kimi-K3.1-Pro-DSpark-preview": 1.06,
        "Inferact/MiniMax-M3-EAGLE3": 0.85,
        "Inferact/MiniMax-M3-EAGLE3-GQA": 0.91,
        "LithosAI/Kimi-K3.1-Pro-DSpark": 1.02,
        "Qwen/Qwen3.5-122B-A10B": 0.85,
        "Qwen/Qwen3.5-27B": 0.91,
        "Qwen/Qwen3.5-397B-A17B": 0.78,
        "Qwen/Qwen3.5-9B": 1.04,
        "Qwen/Qwen3.6-27B": 1.0,
        "Qwen/Qwen3.6-35B-A3B": 1.07,
        "Qwen/Qwen3.8-27B": 1.04,
        "Qwen/Qwen3.8-Flash-Next": 1.21,
        "RadixArk/Qwen3.8-27B-DSpark": 1.09,
        "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3": 0.93,
        "RedHatAI/Qwen3-32B-speculator.eagle3": 1.03,
        "RedHatAI/Qwen3-8B-Thinking-speculator.eagle3": 0.99,
        "RedHatAI/Qwen3-8B-speculator.eagle3": 1.07,
        "RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3": 1.24,
        "RedHatAI/gemma-4-31B-it-speculator.dspark": 1.16,
        "RedHatAI/gemma-4-31B-it-speculator.eagle3": 0.97,
        "RedHatAI/gpt-oss-20b-speculator.eagle3": 0.99,
        "amd/MiniMax-M3-EAGLE3.1": 0.95,
        "asherszhang/MiniMax-M2.7-EAGLE3-draft-vocab32k": 1.03,
        "canada-quant/GLM-5.3-Flash-DFlash2-G": 1.03,
        "deepseek-ai/DeepSeek-R1": 0.97,
        "deepseek-ai/DeepSeek-V4-Pro": 1.13,
        "deepseek-ai/DeepSeek-V4-Pro-0813": 1.0,
        "deepseek-ai/dflash_gemma4_12b_block7": 1.01,
        "deepseek-ai/dflash_qwen3_14b_block7": 1.05,
        "deepseek-ai/dflash_qwen3_4b_block7": 1.05,
        "deepseek-ai/dflash_qwen3_8b_block7": 1.04,
        "deepseek-ai/dspark_gemma4_12b_block7": 0.98,
        "deepseek-ai/dspark_qwen3_14b_block7": 0.93,
        "deepseek-ai/dspark_qwen3_4b_block7": 0.95,
        "deepseek-ai/dspark_qwen3_8b_block7": 0.86,
        "deepseek-ai/eagle3_gemma4_12b_ttt7": 0.85,
        "deepseek-ai/eagle3_qwen3_14b_ttt7": 1.0,
        "deepseek-ai/eagle3_qwen3_4b_ttt7": 1.03,
        "deepseek-ai/eagle3_qwen3_8b_ttt7": 0.96,
        "google/gemma-4-26B-A4B-it-assistant": 0.92,
        "google/gemma-4-31B-it-assistant": 0.82,
        "incoai/GLM-5.3-Flash-DFlash2": 1.03,
        "incoai/Muse-Glimmer-30B-DFlash2": 0.91,
        "incoai/Qwen3.8-27B-DFlash2": 0.9,
        "lightseekorg/kimi-k2.5-eagle3-mla": 0.89,
        "lmsys/Qwen3-235B-A22B-EAGLE3": 1.53,
        "lmsys/SGLang-EAGLE3-Llama-3.1-8B-Instruct-SpecForge": 0.73,
        "lmsys/SGLang-EAGLE3-Llama-3.3-70B-Instruct-SpecForge": 1.1,
        "lmsys/SGLang-EAGLE3-Llama-4-Scout-17B-16E-Instruct-SpecForge": 0.89,
        "lmsys/SGLang-EAGLE3-Qwen3-235B-A22B-Instruct-2507-SpecForge-Meituan": 0.98,
        "lmsys/SGLang-EAGLE3-Qwen3-30B-A3B-Instruct-2507-SpecForge-Nex": 0.77,
        "lmsys/SGLang-EAGLE3-Qwen3-Coder-30B-A3B-Instruct-SpecForge": 0.76,
        "lmsys/SGLang-EAGLE3-Qwen3-Coder-480B-A35B-Instruct-SpecForge-EigenAI": 0.74,
        "lmsys/SGLang-EAGLE3-Qwen3-Next-80B-A3B-Instruct-FP8-perfect-blend-regenerated": 0.89,
        "lmsys/sglang-EAGLE3-LLaMA3.1-Instruct-8B": 1.05,
        "lmsys/sglang-EAGLE3-LLaMA3.3-Instruct-70B": 1.45,
        "lmsys/sglang-EAGLE3-Llama-4-Scout-17B-16E-Instruct-v1": 1.35,
        "meta-models/Muse-Glimmer-30B-assistant": 1.17,
        "nvidia/Kimi-K2.6-Eagle3": 0.97,
        "yuhuili/EAGLE-LLaMA3.1-Instruct-8B": 0.97,
        "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B": 0.88,
        "z-lab/Kimi-K2.5-DFlash": 1.02,
        "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat": 1.15,
        "z-lab/Qwen3-4B-DFlash-b16": 1.01,
        "z-lab/Qwen3-8B-DFlash-b16": 1.05,
        "z-lab/Qwen3.5-122B-A10B-DFlash": 1.46,
        "z-lab/Qwen3.5-27B-DFlash": 0.9,
        "z-lab/Qwen3.6-27B-DFlash": 0.99,
        "z-lab/Qwen3.6-35B-A3B-DFlash": 0.96,
        "z-lab/Qwen3.8-27B-DFlash2": 0.97,
        "z-lab/gemma-4-26B-A4B-it-DFlash": 1.05,
        "z-lab/gemma-4-31B-it-DFlash": 0.87,
        "zai-org/GLM-5.2": 0.86,
        "zhuyksir/EAGLE3-Qwen3-30B-A3B-DenseHead": 1.42,
    },
    task_powers={Task.CHAT: 1.0, Task.CODE: 0.64, Task.MATH: 0.53},
    temperature_power=1.19,
    serial_slope=1.24,
    block_slope=0.57,
)
