"""Configs, tokenizers and safetensors from a folder or the hub. No repository's code is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.utils import logging

from specplan.core.errors import SpecplanError, summary
from specplan.core.files import at_home, read_mapping
from specplan.core.inline_config import InlineConfig
from specplan.models.hub import download_folder
from specplan.models.sketch import transformers_config
from specplan.models.sources import hub_reference, load_config

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# Keys with which a config would choose code or files to load.
_UNTRUSTED_KEYS = {"auto_map", "attn_implementation", "experts_implementation", "transformers_weights"}
# A family's own defaults could limit a sketch's context, or keep it off the fused path with a partial RoPE.
_SKETCH_DEFAULTS: dict[str, Any] = {"max_position_embeddings": 2**20, "partial_rotary_factor": 1.0}


def locate(location: str, *, weights: bool = False) -> Path:
    """The local folder or config file of a model, downloaded first if `location` is a hub id."""
    if isinstance(location, InlineConfig):
        raise SpecplanError(
            "A config from Python has no weights: give a folder or a hub id, or pass random_weights=True."
        )
    reference = hub_reference(location)
    path = download_folder(*reference, weights) if reference else at_home(location)
    folder = path if path.is_dir() else path.parent
    if weights and not (
        any(folder.glob("*.safetensors"))
        and (path.is_dir() or path.name == "config.json")
        and _shards_are_safe(folder)
    ):
        raise SpecplanError(
            f"{location} has no safetensors weights, and specplan never unpickles others. Give a folder "
            "or hub id that has them, or use --random-weights to time the config alone."
        )
    return folder if weights else path


def _shards_are_safe(folder: Path) -> bool:
    """Whether every shard in the index is safetensors. transformers would unpickle any other file there."""
    indexes = (read_mapping(path).get("weight_map") for path in folder.glob("*.safetensors.index.json"))
    return all(
        isinstance(shards, dict) and all(str(name).endswith(".safetensors") for name in shards.values())
        for shards in indexes
    )


def read_config(location: str) -> Any:
    """transformers' config for a config file, a folder or a hub id."""
    data = load_config(location)
    if "model_type" not in data:
        data = _SKETCH_DEFAULTS | transformers_config(data, location)
    return config_from(data, location)


def config_from(data: dict[str, Any], name: str) -> Any:
    kind = data.get("model_type")
    if kind == "mistral" and "layer_types" in data:  # as transformers' AutoConfig reads it
        data, kind = data | {"model_type": "ministral"}, "ministral"
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise SpecplanError(
            f"{name} has model_type {kind!r}, which the installed transformers does not define, and specplan "
            "never runs a repository's own code. Upgrade transformers, or validate against a serving engine."
        )
    with reading(name):
        config = CONFIG_MAPPING[kind].from_dict(_trusted(data))
    config.name_or_path = name
    return config


def _trusted(data: Any) -> Any:
    if isinstance(data, list):
        return [_trusted(item) for item in data]
    if not isinstance(data, dict):
        return data
    if set(data) == {"__float__"}:  # how transformers writes Infinity
        return float(data["__float__"])
    return {
        key: _trusted(value)
        for key, value in data.items()
        if key.strip("_").removesuffix("_internal") not in _UNTRUSTED_KEYS
    }


def load_tokenizer(location: str) -> Any | None:
    """The model's tokenizer, or None if it comes without one, as a bare config does."""
    if isinstance(location, InlineConfig):
        return None
    path = locate(location)
    folder = path.parent if path.name == "config.json" else path
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        return None
    with reading(f"the tokenizer of {location}"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def check_tokenizers(target: str, draft: str) -> None:
    """Refuse a draft model whose ids mean other tokens. Padding, and special tokens, may differ."""
    tokenizers = [load_tokenizer(target), load_tokenizer(draft)]
    if tokenizers[0] is None or tokenizers[1] is None:
        return
    ours, theirs = (
        {index: token for token, index in t.get_vocab().items()} for t in tokenizers if t is not None
    )
    special = {index for t in tokenizers if t is not None for index in t.added_tokens_decoder}
    differing = sorted(i for i in (ours.keys() | theirs.keys()) - special if ours.get(i) != theirs.get(i))
    if differing:
        first = differing[0]
        raise SpecplanError(
            f"{draft} cannot draft for {target}: their tokenizers differ in {len(differing):,} ids "
            f"(id {first} is {theirs.get(first)!r} and {ours.get(first)!r}). Choose a draft model of the "
            "target's family, or --method ngram."
        )


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Silences transformers, and turns whatever it raises over a user's files into our error."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except SpecplanError:
        raise
    except Exception as error:
        raise SpecplanError(
            f"Cannot load {what}: {summary(error)} Check that its files are whole and belong together."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
