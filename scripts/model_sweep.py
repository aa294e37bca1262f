"""Check the reader against every causal LM that transformers builds: python -m scripts.model_sweep

Each type's default config is built on the meta device, and the same config is read by specplan. The result is
written to docs/dev/model-sweep.md, and tests/models/test_sweep.py asserts on it.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from scripts.model_families import CAUSAL_CLASSES, Shapes, quiet, shapes_of
from specplan.core.errors import SpecplanError
from specplan.core.files import write_text
from specplan.models.architecture import Architecture, Attention
from specplan.models.reader import read_config

PAGE = Path(__file__).parent.parent / "docs/dev/model-sweep.md"
TOLERANCE = 0.02


@dataclass(frozen=True)
class Outcome:
    model_type: str
    config: dict[str, object]
    shapes: Shapes
    """Of the text decoder, as transformers built it."""
    model: Architecture | None
    message: str
    """The refusal, or the warnings."""

    @property
    def true_parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def error(self) -> float:
        return self.model.parameters / self.true_parameters - 1 if self.model else math.inf

    @property
    def close(self) -> bool:
        return abs(self.error) <= TOLERANCE

    @property
    def key_widths(self) -> tuple[list[int], list[int]]:
        """Each layer's cached key width as built and as read, where the build names its key projections."""
        pattern = r"(self_attn|attn|mixer)\.(k_proj|kv_a_proj_with_mqa)\.weight"
        recurrent = {name.partition("conv1d")[0] for name in self.shapes if ".conv1d" in name}
        built = [
            shape[0]
            for name, shape in self.shapes.items()
            if re.search(rf"(?<!linear_)(?<!encoder_)(?<!cross_){pattern}", name)
            and name.partition("k_proj")[0] not in recurrent
        ]
        read = [
            block.kv_heads * block.key_dim
            for layer in (self.model.layers if self.model and built else ())
            for block in layer
            if isinstance(block, Attention) and not (block.source_tokens or block.borrows_cache)
        ]
        return built, read


def sweep() -> Iterator[Outcome]:
    for model_type in CAUSAL_CLASSES:
        try:
            config = CONFIG_MAPPING[model_type]()
            saved = json.loads(config.to_json_string())
            with torch.device("meta"):
                shapes = shapes_of(AutoModelForCausalLM.from_config(config))
        except Exception:  # transformers cannot build this type from its own defaults
            continue
        try:
            model = read_config(saved, "The config")
            yield Outcome(model_type, saved, shapes, model, " ".join(model.warnings))
        except SpecplanError as error:
            yield Outcome(model_type, saved, shapes, None, str(error))


def page(outcomes: list[Outcome]) -> str:
    clean = [outcome for outcome in outcomes if outcome.close and not outcome.message]
    warned = [outcome for outcome in outcomes if outcome.model and outcome.message]
    refused = [outcome for outcome in outcomes if not outcome.model]
    silent = [outcome for outcome in outcomes if not outcome.close and not outcome.message]
    encoders = [outcome.model_type for outcome in refused if "an encoder" in outcome.message]
    lines = [
        "# Model types checked against transformers",
        "",
        f"Written by `python -m scripts.model_sweep` with transformers {transformers.__version__},",
        f"which builds {len(outcomes)} causal-LM types from their default configs. Each was built on",
        "PyTorch's meta device, and its text decoder's parameters were counted and compared with specplan's",
        "reading of the same config. [Models](../models.md) describes the reader.",
        "",
        "| Outcome | Types |",
        "|---|---:|",
        f"| Within {TOLERANCE:.0%}, no warning | {len(clean)} |",
        f"| Within {TOLERANCE:.0%}, with a warning | {sum(outcome.close for outcome in warned)} |",
        f"| Further off, with a warning | {sum(not outcome.close for outcome in warned)} |",
        f"| Refused | {len(refused)} |",
        f"| Further off, no warning | {len(silent)} |",
        "",
        "## Read with a warning",
        "",
        "| Type | Error | Warning |",
        "|---|---:|---|",
        *(f"| `{outcome.model_type}` | {outcome.error:+z.1%} | {outcome.message} |" for outcome in warned),
        "",
        "## Refused",
        "",
        f"Encoders, unless the config sets `is_decoder`: {', '.join(f'`{name}`' for name in encoders)}.",
        "",
        "| Type | Message |",
        "|---|---|",
        *(f"| `{o.model_type}` | {o.message} |" for o in refused if o.model_type not in encoders),
        "",
        "## Read with no warning",
        "",
        "| Type | Parameters | Error |",
        "|---|---:|---:|",
        *(f"| `{o.model_type}` | {o.true_parameters:,} | {o.error:+z.2%} |" for o in (*silent, *clean)),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    quiet()
    write_text(PAGE, page(list(sweep())))
