"""Find the config of a model: in a file, in a folder, or on the Hugging Face hub."""

import os
import re
from collections.abc import Mapping
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.files import at_home, open_binary, parse_mapping, read_mapping, read_text
from specplan.core.inline_config import InlineConfig
from specplan.core.names import EngineName
from specplan.core.syntax import looks_like_json
from specplan.models.architecture import Installed
from specplan.models.config_warnings import UNMODELLED
from specplan.models.fields import as_number
from specplan.models.keys import DECODER_SECTIONS, MEANINGS, flatten, intended, respell, spellings_used

MAX_CONFIG_CHARACTERS = 16 * 2**20

CONFIG_FILES = ("config.json", "params.json", "adapter_config.json")
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
FILE_SUFFIXES = (".json", ".jsonc", ".yaml", ".yml", ".gguf", ".txt", ".safetensors", ".bin")
# Keys of transformers that change no size.
_COPIED_ALONG = re.compile(r"^rope_|_eps$|_token_id$|_bias$|dropout$|^initializer_range$|^use_cache$")
_HUB = r"(?:hf://|(?:https?://)?(?:huggingface\.co|hf\.co)/)?"
_HUB_ID = re.compile(
    rf"{_HUB}(?P<id>\w[\w.-]{{0,95}}(?:/\w[\w.-]{{0,95}})?)"
    r"(?:@(?P<revision>[\w./-]+)|/(?:tree|blob|resolve)/(?P<branch>[\w.-]+)(?:/config\.json)?)?/?",
    re.ASCII,
)
_HUB_GGUF = re.compile(
    rf"{_HUB}(?P<id>\w[\w.-]{{0,95}}/\w[\w.-]{{0,95}})(?:(?:@(?P<revision>[\w./-]+))?:(?P<tag>[\w.-]+)"
    r"|/(?:blob|resolve)/(?P<branch>[\w.-]+)/(?P<file>[\w./-]+\.gguf)(?:\?download=true)?)",
    re.ASCII,
)
_APP_NAME = re.compile(r"(?i)(:[\w.-]+|@((ud-)?[it]?q\d\w*|b?f(16|32)|(mx|nv)fp4\w*|\d-?bit))$")
"""Ollama's MODEL:TAG, and LM Studio's KEY@TYPE."""


class HubGguf(NamedTuple):
    """One GGUF model in a hub repository."""

    repository: str
    revision: str | None
    tag: str
    """A type such as Q4_K_M, or a file's path in the repository."""


def load_config(location: str) -> dict[str, Any]:
    """The config at `location`. YAML, GGUF and params.json come back in transformers' key names."""
    if isinstance(location, InlineConfig):
        config = deepcopy(location.config)
        return config if _is_whole_config(config) else from_sketch(config, location)
    if installed := find_in_apps(location, None):
        return _load_file(Path(installed.path))
    if named := hub_gguf(location):
        from specplan.models.hub import read_gguf_config

        return read_gguf_config(*named)
    if reference := hub_reference(location):
        from specplan.models.hub import download_config

        return _load_file(download_config(*reference, CONFIG_FILES))
    path = at_home(location)
    return _load_folder(path) if _is_folder(path) else _load_file(path)


def find_in_apps(location: str, engine: EngineName | None) -> Installed | None:
    """The model that Ollama or LM Studio has under this name, if it is no path."""
    is_apps = engine in (EngineName.OLLAMA, EngineName.LM_STUDIO) or _APP_NAME.search(location)
    if not is_apps or isinstance(location, InlineConfig) or location.lower().endswith(FILE_SUFFIXES):
        return None
    if os.path.lexists(at_home(location)):
        return None
    from specplan.models.installed import find_installed

    return find_installed(location, engine)


def hub_gguf(location: str) -> HubGguf | None:
    """What `location` names if it is ORG/NAME:TYPE, as llama.cpp's -hf takes it, or a GGUF file's URL."""
    match = _HUB_GGUF.fullmatch(location.strip())
    if not match or os.path.lexists(location) or _is_folder(location.partition("/")[0]):
        return None
    return HubGguf(match["id"], match["revision"] or match["branch"], match["tag"] or match["file"])


def hub_reference(location: str) -> tuple[str, str | None] | None:
    """The repository and revision that `location` names, or None if it is a path that exists."""
    if isinstance(location, InlineConfig):
        raise SpecplanError(
            f"{location} is only a config, and this needs the model's own files. Pass its folder or hub id."
        )
    path = at_home(location)
    if os.path.lexists(path):
        return None
    if hub_gguf(location):
        raise SpecplanError(
            f"{location} is a GGUF file, and this needs safetensors. Pass the original repository."
        )
    match = _HUB_ID.fullmatch(location.strip())
    if not match or match["id"].lower().endswith(FILE_SUFFIXES):
        raise _not_found(
            location, path, "Pass a config file, a model folder, or a hub id such as Qwen/Qwen3-8B."
        )
    if _is_folder(location.partition("/")[0]):  # likely a mistyped path, which should not reach the network
        raise _not_found(location, path, f"If it is a hub id, write hf://{location}.")
    return match["id"], match["revision"] or match["branch"]


def model_name(config: Mapping[str, Any], location: str) -> str:
    """A short name to show: the config's own, else its file's or folder's, else the hub id."""
    if isinstance(config.get("name"), str):
        return str(config["name"])[:80]
    if isinstance(location, InlineConfig):
        return str(location)
    path = Path(location)
    if path.name in CONFIG_FILES or location == ".":
        return (path.absolute().parent if path.name else path.absolute()).name or location
    if path.suffix.lower() in FILE_SUFFIXES:
        return re.sub(r"-00001-of-\d{5}$", "", path.stem)
    return path.name if _is_folder(path) else location


def from_sketch(sketch: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A model as an architect types it, in transformers' key names. A misspelt key is an error.

    A file with a `model_type` may be a whole config saved as YAML, so in it only likely typos are errors.
    """
    flat = flatten(sketch)
    unknown = [key for key in flat if key not in (*MEANINGS, *UNMODELLED, *DECODER_SECTIONS, "variant_of")][
        :200
    ]
    whole_config = _is_whole_config(sketch)
    if whole_config:
        unknown = [key for key in unknown if intended(key) and intended(key) not in flat]
    elif not {"hidden_size", "num_hidden_layers"} & spellings_used(flat).keys():
        return dict(sketch)  # another kind of file, which the reader will name
    for key in unknown:
        if not _COPIED_ALONG.search(key):
            hint = did_you_mean(key[:80], [meant] if (meant := intended(key)) else MEANINGS)
            raise SpecplanError(
                f"{source}: unknown key {key[:80]}.{hint or ' docs/models.md lists the keys.'}"
            )
    if whole_config:
        return dict(sketch)
    _refuse_rivals(flat, source)
    return respell(sketch)


def _is_whole_config(config: Mapping[str, Any]) -> bool:
    return any(key in config for key in ("model_type", "architectures", "speculators_model_type"))


def _refuse_rivals(flat: Mapping[str, Any], source: str) -> None:
    """Two spellings of one size must agree. Otherwise editing the one that is ignored would do nothing."""
    used = spellings_used(flat)
    for key, value in flat.items():
        names = MEANINGS.get(key, ())
        if names and key not in used.values() and (number := as_number(value)) is not None:
            read = used[names[0]]
            if as_number(flat[read]) not in (None, number):
                raise SpecplanError(f"{source}: {key} and {read} mean the same, and differ. Keep one.")


def _is_folder(path: Path | str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises for a name that is too long)


def _load_folder(folder: Path) -> dict[str, Any]:
    snapshots = sorted(folder.glob("snapshots/*/config.json"), key=lambda path: path.lstat().st_mtime)
    for path in (*(folder / name for name in CONFIG_FILES), *snapshots[-1:]):
        if os.path.lexists(path):
            return _load_file(path)
    from specplan.models.gguf import model_files

    weights = [folder / name for name in model_files([path.name for path in folder.glob("*")])]
    if len(weights) == 1:
        return _load_file(weights[0])
    if weights:
        raise SpecplanError(f"{folder} holds {len(weights)} GGUF files. Pass one, such as {weights[0]}.")
    raise SpecplanError(
        f"{folder} has no config.json, params.json or GGUF file. Pass the model's own folder or file."
    )


def _load_file(path: Path) -> dict[str, Any]:
    if path.is_file():  # a pipe can be read only once
        with open_binary(path) as stream:
            if stream.read(4) == b"GGUF":
                from specplan.models.gguf import gguf_config

                return gguf_config(str(path))
    text = read_text(path, MAX_CONFIG_CHARACTERS)
    config = parse_mapping(text, str(path))
    if not looks_like_json(text):
        return from_sketch(config, str(path))
    if "dim" in config and "model_type" not in config:  # params.json
        return respell(config)
    if path.name == "config.json" and not config.get("quantization_config"):
        for beside in (path.with_name(name) for name in QUANTIZATION_FILES):
            if beside.is_file():
                return config | {"quantization_config": read_mapping(beside)}
    return config


def _not_found(location: str, path: Path, remedy: str) -> SpecplanError:
    try:
        neighbours = [entry.name for entry in islice(path.parent.iterdir(), 2000)]
    except (OSError, ValueError):
        neighbours = []
    hint = did_you_mean(path.name[:300], neighbours) or f" {remedy}"
    return SpecplanError(f"No file or folder is at {location[:300]}.{hint}")
