"""What the engine is to load: checks on real checkpoints, and folders for models that are only a config."""

import json
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.files import at_home
from specplan.core.inline_config import InlineConfig
from specplan.core.methods import Method
from specplan.core.own_files import OwnFiles
from specplan.engines.launcher import Launcher
from specplan.engines.table import get_engine
from specplan.models.architecture import Mlp
from specplan.models.sources import CONFIG_FILES, load_config
from specplan.setup.setup import DraftingSetup
from specplan.validation.settings import ValidationSettings

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "tekken.json")


def configs_to_stage(
    settings: ValidationSettings, setup: DraftingSetup, launcher: Launcher
) -> dict[str, dict[str, Any]]:
    """The configs of the `target` and the `drafter`, of those that an engine cannot load where they are."""
    method = setup.drafter.method
    lacks_drafter = method.traits.needs_checkpoint and not setup.drafter.bundled and settings.draft is None
    given = {"target": settings.model, "drafter": settings.draft}
    bare = {role: place for role, place in given.items() if place and _is_bare_config(place)}
    if not settings.random_weights:
        if lacks_drafter and not settings.dry_run:
            raise SpecplanError(
                f"The engine needs a {method} checkpoint to load: give it as --draft. To time one that is "
                "not yet trained, add --random-weights."
            )
        return {}
    _require_random_weights(settings, setup, launcher)
    configs = {role: load_config(place) for role, place in bare.items()}
    if lacks_drafter and method is not Method.EAGLE3:
        raise SpecplanError(f"The engine builds a {method} drafter from its config: give that as --draft.")
    if lacks_drafter:
        configs["drafter"] = _eagle3_config(setup)
    return configs


def stage(configs: dict[str, dict[str, Any]], files: OwnFiles) -> None:
    for role, config in configs.items():
        files.write(f"{role}/config.json", json.dumps(config, indent=2, default=str) + "\n")


def _is_bare_config(location: str) -> bool:
    if isinstance(location, InlineConfig):
        return True
    path = Path(location)
    return path.suffix.lower() in _CONFIG_SUFFIXES and path.name not in CONFIG_FILES


def _require_random_weights(settings: ValidationSettings, setup: DraftingSetup, launcher: Launcher) -> None:
    support, method = launcher.random_weights, setup.drafter.method
    if support is None:
        title = get_engine(setup.engine).title
        raise SpecplanError(f"specplan cannot start {title} with random weights. Use vLLM or SGLang.")
    if method.traits.copies_text:
        raise SpecplanError(
            f"{method} drafts only where the text repeats, which random weights cannot show. Use the real "
            "weights, or another --method."
        )
    setup.require_expectation()
    words = (*settings.server_command, *settings.server_args)
    if not _has_tokenizer(settings.model) and not any(word.startswith("--tokenizer") for word in words):
        raise SpecplanError(
            f"The engine needs a tokenizer, and {settings.model} is only a config. Name one that is no "
            f'larger than its vocabulary: --server-args "{support.tokenizer_flag} ORG/MODEL".'
        )


def _has_tokenizer(location: str) -> bool:
    """A model on the hub is taken to have one."""
    if _is_bare_config(location):
        return False
    path = at_home(location)
    folder = path.parent if path.name in CONFIG_FILES else path
    return not folder.is_dir() or any((folder / name).exists() for name in _TOKENIZER_FILES)


def _eagle3_config(setup: DraftingSetup) -> dict[str, Any]:
    """A config for the head that was costed, in the layout of the EAGLE authors' checkpoints."""
    head, target = setup.drafter.prefills[-1], setup.target
    attention = head.main_attention
    assert attention is not None
    mlp = [block for block in head.layers[-1] if isinstance(block, Mlp)][-1]
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": head.hidden_size,
        "intermediate_size": mlp.matrices[-1].inputs,
        "num_attention_heads": attention.query_heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.key_dim,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": head.vocab_size,
        "max_position_embeddings": target.max_positions or setup.context,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
