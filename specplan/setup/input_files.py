"""The files that a command's settings name, which no output may replace."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from specplan.core.setting_types import as_list
from specplan.models.sources import CONFIG_FILES

SCENARIO_FILE_KEYS = ("model", "draft", "gpu", "acceptance_from", "traffic")
_FILE_KEYS = (*SCENARIO_FILE_KEYS, "deployment", "prompts", "replies", "plan", "audio", "baseline_from")


def input_files(settings: Mapping[str, Any], folder: Path = Path()) -> Iterator[Path]:
    """Every path that may be read, with the configs in a model's folder. Relative ones start at `folder`."""
    for key in _FILE_KEYS:
        for location in map(str, as_list(settings.get(key))):
            if key == "deployment" and not os.path.lexists(folder / location):
                location = location.partition("#")[0]
            path = Path(location) if location.startswith("~") else folder / location
            yield from (path, *(path / name for name in CONFIG_FILES))
