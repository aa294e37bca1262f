"""Check the gains that `specplan design` predicts against real runs. Writes reports/design.md.

Run `python -m benchmarks.design` on an idle machine. It profiles the CPU, and takes about two minutes.
"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

import specplan
from benchmarks.local_runs import table, this_cpu, write_page
from specplan.core.units import times
from specplan.runner.rounds import Rounds
from specplan.runner.tree import DraftTree
from specplan.validation.local.models import LoadedPair, load_models
from specplan.validation.local.validate import prepare
from specplan.validation.settings import ValidationSettings

ALPHA, LENGTH, BATCH = 0.7, 3, 2
DRAFTING = {"gpu": "cpu", "method": "eagle3", "alpha": ALPHA, "draft_length": LENGTH, "batch": BATCH}
SURVIVAL = [ALPHA**position for position in range(1, LENGTH + 1)]
CONTEXTS = (256, 2048, 8192)
ROUNDS = 60
SMALL = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 8192, "dtype": "bfloat16"}
SMALL |= {"max_position_embeddings": 16384}
DENSE = SMALL | {"model_type": "llama", "num_hidden_layers": 8, "intermediate_size": 2816}
DENSE |= {"num_key_value_heads": 16}
MOE = SMALL | {"model_type": "qwen3_moe", "num_hidden_layers": 6, "intermediate_size": 1024}
MOE |= {"num_key_value_heads": 4, "head_dim": 64}
MOE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
PAIRS = {
    "Llama, 16 KV heads to 2": (DENSE, DENSE | {"num_key_value_heads": 2, "intermediate_size": 3456}),
    "MoE, top 8 of 64 to top 2 of 16": (
        MOE,
        MOE | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512},
    ),
    "MoE, top 8 to top 2, and 4 KV heads to 1": (
        MOE,
        MOE | {"num_experts_per_tok": 2, "num_key_value_heads": 1},
    ),
}


def predicted_tokens_per_s(config: dict[str, Any], context: int) -> float:
    """On a CPU the runner keeps its cache in fp32."""
    search = specplan.design(model=config, max_variants=2, context=context, kv_dtype="fp32", **DRAFTING)
    return search.original.tokens_per_s


@cache
def load(config: str) -> LoadedPair:
    """The model and its head, as `validate --random-weights` builds them."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(config)
        run = prepare(ValidationSettings(model=str(path), random_weights=True, **DRAFTING))
        return load_models(run.configs, run.settings, run.device, run.profile, random_weights=True)


def player(config: dict[str, Any], context: int) -> Callable[[], float]:
    """Plays a round at this context and gives its seconds. Noise in the cache stands in for a prefill."""
    pair, tree = load(json.dumps(config)), DraftTree.chain(LENGTH)
    rounds = Rounds(pair.target, pair.drafter, pair.sampling, size=BATCH, longest=context, largest=tree)
    for layer in (*rounds.batch.cache, *rounds.drafter.cache):
        for tensor in (layer.keys, layer.values):
            tensor.copy_(torch.randn(tensor.shape[2:]))

    def play() -> float:
        rounds.batch.tokens[:, context - LENGTH - 1 : context].random_(config["vocab_size"])
        start = time.perf_counter()
        rounds.play(tree, [context] * BATCH, [LENGTH] * BATCH, [LENGTH] * BATCH).tolist()
        return time.perf_counter() - start

    return play


@torch.inference_mode()
def in_turns(title: str, context: int) -> np.ndarray:
    """Seconds, as [round, model]."""
    players = [player(config, context) for config in PAIRS[title]]
    return np.array([[play() for play in players] for _ in range(ROUNDS)])


def confirm(title: str, context: int) -> tuple[str, ...]:
    predicted = [predicted_tokens_per_s(config, context) for config in PAIRS[title]]
    rounds_s = in_turns(title, context)
    low, gain, high = np.percentile(rounds_s[:, 0] / rounds_s[:, 1], [25, 50, 75])
    rates = BATCH * (1 + sum(SURVIVAL)) / np.median(rounds_s, axis=0)
    return (
        title,
        f"{context:,}",
        *(f"{expected:.0f} → {rate:.0f}" for expected, rate in zip(predicted, rates, strict=True)),
        times(predicted[1] / predicted[0]),
        f"{times(gain)} ({low:.2f} to {high:.2f})",
        f"{predicted[1] / predicted[0] / gain - 1:+.1%}",
    )


def main() -> None:
    specplan.profile_gpu("cpu")
    header = ("Pair", "Context", "Original", "Variant", "Predicted gain", "Measured (quartiles)", "Error")
    write_page(
        "design",
        "Design pairs, predicted and run",
        this_cpu(),
        table(header, [confirm(title, context) for title in PAIRS for context in CONTEXTS]),
        "Original and Variant are tokens/s, predicted → measured. The Llama has 120M parameters and the "
        "Qwen3-MoE 184M, as do their variants. `specplan design` scored each "
        f"model from a profile made in the same run: EAGLE-3, length {LENGTH}, alpha {ALPHA}, batch {BATCH}, "
        f"bf16. The two models then played {ROUNDS} rounds in turn, and the gain is the median ratio of "
        "their times. A change in the machine's speed therefore reaches the tokens/s more than the gain.",
        "The weights and the cache are random, tokens spread about evenly over the experts, and "
        "acceptance is assumed. So this confirms costs alone, and on a CPU alone.",
    )


if __name__ == "__main__":
    main()
