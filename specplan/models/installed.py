"""The models that Ollama and LM Studio have installed, found by name in their folders. No server is asked."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.files import read_mapping, read_text
from specplan.core.gguf_types import type_in_file_name
from specplan.core.names import EngineName
from specplan.models.architecture import Installed
from specplan.models.gguf import DRAFTER_FILE, model_files, projector_files

_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
"""Where the Linux installer's service keeps them."""
_LIBRARY = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
_OLLAMA_NAME = re.compile(r"(\w[\w.-]*/){0,2}\w[\w.-]*(:\w[\w.-]*)?", re.ASCII)
_LAYER = "application/vnd.ollama.image."
_TUNED = re.compile(r"(-(it|instruct|chat))+$")
_PACKAGING = re.compile(r"(-(gguf|mlx|\dbit))+$")


def find_installed(name: str, engine: EngineName | None) -> Installed | None:
    """None where `name` may still be a hub id, as LM Studio's keys all could be unless it is the engine."""
    name = name.strip()
    if ":" in name or engine is EngineName.OLLAMA:
        return _in_ollama(name) if _OLLAMA_NAME.fullmatch(name) else None
    return _in_lm_studio(name, must=engine is EngineName.LM_STUDIO and "/" not in name)


def _missing(name: str, app: str, folder: Path, names: Collection[str], remedy: str) -> SpecplanError:
    listed = (
        f" It has {', '.join(sorted(names)[:8])}{' and more' if len(names) > 8 else ''}." if names else ""
    )
    return SpecplanError(
        f"{name} is no file, and {app} has no such model in {folder}.{did_you_mean(name, names) or listed} "
        f"{remedy}, or pass the model's hub id or config."
    )


def _ollama_folders() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given)]
    return [Path.home() / ".ollama/models", _SERVICE_FOLDER]


def _in_ollama(name: str) -> Installed | None:
    """A manifest lies at HOST/NAMESPACE/MODEL/TAG, and names its files in blobs/ by their digests."""
    folders = _ollama_folders()
    manifests = {
        _LIBRARY.sub("", f"{'/'.join(path.parts[-4:-1])}:{path.name}"): path
        for folder in reversed(folders)
        for layout in ("manifests", "manifests-v2")  # a later one wins
        if os.access(folder / layout, os.R_OK)
        for path in filter(os.path.isfile, (folder / layout).glob("*/*/*/[!.]*"))
    }
    wanted = _LIBRARY.sub("", name.lower()).removeprefix("library/") + ("" if ":" in name else ":latest")
    found = next((one for one in manifests if one.lower() == wanted), None)
    if found:
        return _from_manifest(found, manifests[found])
    if "/" in name:
        return None
    remedy = f"Run `ollama pull {name}`, set OLLAMA_MODELS if its models are elsewhere"
    raise _missing(name, "Ollama", next(filter(os.path.isdir, folders), folders[0]), manifests, remedy)


def _entries(manifest: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    listed = manifest.get(key)
    return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []


def _blob(blobs: Path, entry: Mapping[str, Any]) -> Path | None:
    name = str(entry.get("digest")).replace(":", "-")
    return (
        blobs / name if re.fullmatch(r"sha256-[0-9a-fA-F]{64}", name) and (blobs / name).is_file() else None
    )


def _from_manifest(name: str, path: Path) -> Installed:
    """Newer releases list a manifest for each runner, of which only some are downloaded."""
    blobs, manifest = path.parents[4] / "blobs", read_mapping(path)
    runners = {
        str(one.get("runner")): child
        for one in _entries(manifest, "manifests")
        if (child := _blob(blobs, one))
    }
    if runners:
        manifest = read_mapping(
            runners.get("llamacpp") or runners.get("ggml") or next(iter(runners.values()))
        )

    def files(kind: str, file: str | None = None) -> list[str]:
        found = [
            _blob(blobs, one)
            for one in _entries(manifest, "layers")
            if one.get("mediaType") == _LAYER + kind and file in (None, one.get("name"))
        ]
        if None in found:
            raise SpecplanError(
                f"Ollama lists {name}, but its {kind} file is missing. Run `ollama pull {name}`."
            )
        return [str(one) for one in found]

    if weights := files("model"):
        projector, draft = (next(iter(files(kind)), None) for kind in ("projector", "draft"))
        tokens = next((read_mapping(Path(file)).get("num_ctx") for file in files("params")), None)
        found = Installed(EngineName.OLLAMA, name, weights[0], projector, draft, also_mlx="mlx" in runners)
        return found._replace(context=tokens if isinstance(tokens, int) and 0 < tokens < 2**31 else None)
    if configs := files("json", "config.json"):
        return Installed(EngineName.OLLAMA, name, configs[0], mlx=True)
    raise SpecplanError(f"Ollama has no weights for {name}, as for a cloud model. Name one that runs here.")


def _lm_studio_folder() -> Path:
    """As its own tools find it: a pointer names its home, whose settings may name another folder."""
    user = Path.home()
    pointer, old = user / ".lmstudio-home-pointer", user / ".cache/lm-studio"
    home = (
        Path(read_text(pointer).strip()) if pointer.is_file() else old if old.is_dir() else user / ".lmstudio"
    )
    settings = home / "settings.json"
    chosen = read_mapping(settings).get("downloadsFolder") if settings.is_file() else None
    return Path(chosen) if chosen and isinstance(chosen, str) else home / "models"


def _in_lm_studio(name: str, *, must: bool) -> Installed | None:
    """Its folder holds PUBLISHER/REPOSITORY/FILE. A key is the repository's name, and may end in @TYPE."""
    folder = _lm_studio_folder()
    given, _, kind = name.lower().partition("@")
    publisher, _, wanted = given.rpartition("/")
    repositories = {path: _PACKAGING.sub("", path.name.lower()) for path in sorted(folder.glob("*/*/"))}
    key = _PACKAGING.sub("", wanted)
    named = [path for path, own in repositories.items() if own == key]
    # A key from its catalogue, such as google/gemma-3-4b, leaves out what the repository adds.
    named = named or [
        path for path, own in repositories.items() if _TUNED.sub("", own).removeprefix("meta-") == key
    ]
    named = [path for path in named if path.parent.name.lower() == publisher] or named
    files = [
        repository / file
        for repository in named
        for file in model_files([path.relative_to(repository).as_posix() for path in repository.rglob("*")])
    ]
    files = [path for path in files if not DRAFTER_FILE.search(path.name)] or files
    matching = [path for path in files if not kind or _is_of_type(path, kind)]
    if len(matching) == 1:
        return _with_projector(name if key == wanted else key + name[len(given) :], matching[0])
    if files:
        choices = [f"{given}@{(type_in_file_name(path.name) or '').lower()}" for path in files]
        shown = choices if len(set(choices)) == len(files) else map(str, files)
        raise SpecplanError(f"{name} is not just one of LM Studio's files. Pass {' or '.join(shown)}.")
    if config := next((path / "config.json" for path in named if (path / "config.json").is_file()), None):
        return Installed(EngineName.LM_STUDIO, name, str(config), mlx=True)
    if must:
        raise _missing(name, "LM Studio", folder, set(repositories.values()), "Give a key from `lms ls`")
    return None


def _is_of_type(file: Path, kind: str) -> bool:
    return (type_in_file_name(file.name) or "").lower().removeprefix("ud-") == kind.removeprefix("ud-")


def _with_projector(key: str, file: Path) -> Installed:
    projectors = projector_files([path.name for path in file.parent.iterdir()])
    return Installed(
        EngineName.LM_STUDIO, key, str(file), str(file.parent / projectors[0]) if projectors else None
    )
