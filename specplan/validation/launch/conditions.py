"""All that a launched server's speed depends on and the settings do not show, as one hash."""

import hashlib
import json
import os
import platform
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from specplan.core.files import at_home
from specplan.core.inline_config import InlineConfig
from specplan.core.names import EngineName
from specplan.core.secrets import without_secrets
from specplan.hardware.detect import local_gpu
from specplan.hardware.nvml import first_visible_gpu
from specplan.models.sources import find_in_apps, hub_gguf, hub_reference
from specplan.validation.settings import ValidationSettings

_LOADED = re.compile(
    r"\.(safetensors|gguf|bin|pth?|jinja|py|dylib|so[.\d]*)$|^(.*config|params|tokenizer|tekken)\.(json|model)$"
)
"""The files in a folder that an engine may load. A report that is saved there is not one."""
_OF_THE_TERMINAL = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOW(ID)?|STY|COLORTERM|GPG_TTY"
    r"|(TERM|ITERM|SSH|TMUX|XDG_SESSION|DBUS|VSCODE|WT_|WSL_INTEROP|GNOME|KITTY).*"
)
"""Variables that differ from one login or window to the next."""
_GPU_FACTS = {"name", "uuid", "driver", "memory_bytes", "power_limit_w", "max_sm_clock_hz"}


def digest(*facts: object) -> str:
    return hashlib.sha256(without_secrets(json.dumps(facts, default=str)).encode()).hexdigest()[:12]


def conditions(
    settings: ValidationSettings, program: str, version: str, app: EngineName | None = None, *, drafting: bool
) -> str:
    """Take it once the server is ready, and so has downloaded its models."""
    names = [settings.model, *([settings.draft] if drafting and settings.draft else [])]
    models = [one.path if (one := find_in_apps(name, app)) else name for name in names]
    words = [word.rpartition("=")[2] for word in (*settings.server_command, *settings.server_args)]
    executable = Path(shutil.which(program) or program)
    packages = executable.parent.parent.glob("lib/python*/site-packages/*.dist-info")
    gpu, other_gpu = first_visible_gpu(), local_gpu()
    return digest(
        version,
        sorted(_files([*models, *words, str(executable.resolve())])),
        sorted(package.name for package in packages),
        [sorted(_hub_commits(location)) for location in models],
        sorted(item for item in os.environ.items() if not _OF_THE_TERMINAL.fullmatch(item[0])),
        platform.node(),
        gpu and gpu.model_dump(include=_GPU_FACTS),
        other_gpu and other_gpu.name,
    )


def _files(locations: Iterable[str]) -> Iterator[tuple[str, int, int, int]]:
    """Each file that is named, with what lies beside it: a model's other parts, or a program's libraries."""
    for location in filter(None, locations):
        with suppress(OSError, ValueError):  # most words are not paths
            path = at_home(location).resolve(strict=True)
            named = [] if path.is_dir() else [path]
            folder = at_home(location).parent if named else path
            for file in (*named, *(one for one in folder.iterdir() if _LOADED.search(one.name))):
                stat = file.stat()
                yield str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hub_commits(location: str) -> Iterator[str]:
    """Those that the branches of a hub repository point to, in the cache that the engines download into."""
    if not isinstance(location, InlineConfig) and (
        reference := hub_gguf(location) or hub_reference(location)
    ):
        from huggingface_hub.constants import HF_HUB_CACHE

        refs = Path(HF_HUB_CACHE, f"models--{reference[0].replace('/', '--')}", "refs")
        yield from (f"{ref} {ref.read_text(encoding='utf-8')}" for ref in refs.rglob("*") if ref.is_file())
