"""Confirm pairs of `specplan design`'s variants with real runs. Writes reports/design.md.

Run `python -m benchmarks.design` on an idle machine. It profiles the CPU, and takes about four minutes.
"""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import specplan
from benchmarks.local_runs import table, this_cpu, write_page
from specplan.core.units import times
from specplan.designs.result import Variant
from specplan.runner.records import Forced, Options
from specplan.runner.turns import Turns
from specplan.validation.local.models import load_models
from specplan.validation.local.validate import prepare
from specplan.validation.settings import ValidationSettings

ALPHA, LENGTH, BATCH = 0.7, 3, 2
DRAFTING = {"gpu": "cpu", "method": "eagle3", "alpha": ALPHA, "draft_length": LENGTH, "batch": BATCH}
SURVIVAL = [ALPHA**position for position in range(1, LENGTH + 1)]
CONTEXTS = (256, 2048, 8192)
NEW_TOKENS, ROUNDS = 128, 150
SMALL = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 8192, "dtype": "bfloat16"}
SMALL |= {"max_position_embeddings": 16384}


@dataclass(frozen=True)
class Pair:
    title: str
    config: dict[str, Any]
    axis: str
    size: int
    """The variant is the one with this size on `axis`."""


PAIRS = (
    Pair(
        "Llama of 120M: 16 KV heads to 2",
        SMALL
        | {"model_type": "llama", "num_hidden_layers": 8}
        | {"num_key_value_heads": 16, "intermediate_size": 2816},
        axis="kv_heads",
        size=2,
    ),
    Pair(
        "Qwen3-MoE of 184M: top 8 of 64 experts to top 2 of 16",
        SMALL
        | {"model_type": "qwen3_moe", "num_hidden_layers": 6, "intermediate_size": 1024}
        | {"num_key_value_heads": 4, "head_dim": 64}
        | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 128},
        axis="experts",
        size=16,
    ),
)


def designed(pair: Pair, context: int) -> list[Variant]:
    """The original and the variant. On a CPU the runner keeps its cache in fp32."""
    search = specplan.design(
        model=pair.config, vary=[pair.axis, "intermediate_size"], context=context, kv_dtype="fp32", **DRAFTING
    )
    variant = next(one for one in search.variants if getattr(one.shape, pair.axis) == pair.size)
    return [search.original, variant]


def prefilled(config: dict[str, Any], context: int) -> Turns:
    """The model and its head as `validate --random-weights` builds them, ready to play rounds."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        run = prepare(ValidationSettings(model=str(path), random_weights=True, **DRAFTING))
        pair = load_models(run.configs, run.settings, run.device, run.profile, random_weights=True)
    draw, length = random.Random(0), context - NEW_TOKENS // 2
    distinct = BATCH if pair.target.experts_per_token else 1  # equal rows would share their experts
    prompts = [draw.choices(range(config["vocab_size"]), k=length) for _ in range(distinct)]
    options = Options(NEW_TOKENS, LENGTH, batch=BATCH, forced=Forced(SURVIVAL))
    turns = Turns(pair.target, pair.drafter, prompts, [options])
    turns.load(0)
    return turns


def in_turns(models: list[Turns]) -> np.ndarray:
    """Seconds, as [round, model]."""
    return np.array([[turns.step(turns.lanes[0]).time_s for turns in models] for _ in range(ROUNDS)])


def confirm(pair: Pair, context: int) -> tuple[str, ...]:
    variants = designed(pair, context)
    rounds_s = in_turns([prefilled(pair.config | one.changes, context) for one in variants])
    low, gain, high = np.percentile(rounds_s[:, 0] / rounds_s[:, 1], [25, 50, 75])
    rates = BATCH * (1 + sum(SURVIVAL)) / np.median(rounds_s, axis=0)
    return (
        pair.title,
        f"{context:,}",
        *(f"{one.tokens_per_s:.0f} → {rate:.0f}" for one, rate in zip(variants, rates, strict=True)),
        times(variants[1].gain),
        f"{times(gain)} ({low:.2f} to {high:.2f})",
        f"{variants[1].gain / gain - 1:+.1%}",
    )


def main() -> None:
    specplan.profile_gpu("cpu")
    header = ("Pair", "Context", "Original", "Variant", "Predicted gain", "Measured (quartiles)", "Error")
    write_page(
        "design",
        "Design pairs, predicted and run",
        this_cpu(),
        table(header, [confirm(pair, context) for pair in PAIRS for context in CONTEXTS]),
        "Original and Variant are tokens/s, predicted → measured. `specplan design` sized and scored each "
        f"variant, from a profile made just before: EAGLE-3, length {LENGTH}, alpha {ALPHA}, batch {BATCH}, "
        f"bf16. The two models then played {ROUNDS} rounds in turn, and the gain is the median ratio of "
        "their times. A change in the machine's speed therefore reaches the tokens/s more than the gain.",
        "Acceptance is forced and random weights route about evenly, so this confirms costs alone, and on a "
        "CPU alone.",
    )


if __name__ == "__main__":
    main()
