"""Read files as people save them, and write files atomically."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from specplan.core.errors import SpecplanError


def read_text(path: Path) -> str:
    """The text of a file, with newlines as \\n."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SpecplanError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """The object in a JSON or YAML file."""
    text = read_text(path)
    return dict(json.loads(text) if text.lstrip().startswith("{") else yaml.safe_load(text))


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that an interruption leaves the old file or the new one."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_text(text, encoding="utf-8")
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise SpecplanError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
