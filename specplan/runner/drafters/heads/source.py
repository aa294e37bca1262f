"""Find a head's config and weights, and check that they suit the target before it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.models.sources import load_config
from specplan.runner.drafters.heads.config import HeadConfig
from specplan.runner.drafters.heads.layouts import our_name
from specplan.runner.models.checkpoints import locate, reading


@dataclass(frozen=True, slots=True)
class HeadSource:
    method: Method
    name: str
    config: HeadConfig
    files: dict[str, tuple[Path, str]] | None
    """For each weight, by our name for it: its file, and its name there. None for random weights."""


def find_head(
    method: Method,
    model: str,
    target_config: Any,
    draft: str | None,
    *,
    random_weights: bool = False,
    assumed: Mapping[str, Any] | None = None,
) -> HeadSource:
    """With no `draft`, MTP is the target's own, and any other head has the `assumed` config."""
    target = target_config.get_text_config()
    if draft is not None:
        config = HeadConfig.of(load_config(draft), method, draft)
        _check_fit(config, draft, target, model)
    elif method.traits.part_of_target:
        config = HeadConfig.of({}, method, model)
    elif random_weights and assumed is not None:
        config = HeadConfig.of(assumed, method, f"The assumed {method} head")
    else:
        raise SpecplanError(
            f"{method} needs a head that was trained for {model}. Give it with --draft, or use "
            "--random-weights to time one of the usual shape."
        )
    name = draft or model
    files = None if random_weights else _index(method, name, target.num_hidden_layers)
    return HeadSource(method, name, config, files)


def _check_fit(config: HeadConfig, name: str, target: Any, model: str) -> None:
    width, depth = config.spec.target_hidden_size or config.hidden_size, target.num_hidden_layers
    if width not in (None, target.hidden_size):
        fault = f"reads hidden states {width:,} wide, and {model} has {target.hidden_size:,}"
    elif config.num_target_layers not in (None, depth):
        fault = f"expects {config.num_target_layers} layers, and {model} has {depth}"
    elif max(config.feature_layers, default=0) > depth:
        fault = f"reads the states after {max(config.feature_layers)} layers, and {model} has {depth}"
    else:
        return
    raise SpecplanError(f"{name} {fault}. Give the model that it was trained for.")


def _index(method: Method, location: str, target_layers: int) -> dict[str, tuple[Path, str]]:
    files: dict[str, tuple[Path, str]] = {}
    for path in sorted(locate(location, weights=True).glob("*.safetensors")):
        with reading(str(path)), safe_open(path, "pt") as stored:
            names = {key: our_name(method, key, target_layers) for key in stored.keys()}  # noqa: SIM118
        files |= {name: (path, key) for key, name in names.items() if name}
    if not files:
        raise SpecplanError(
            f"{location} has no {method} weights in a layout that the runner knows. Give a head with "
            "--draft, or use --random-weights to time one."
        )
    return files
