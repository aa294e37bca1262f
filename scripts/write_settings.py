"""Write docs/settings.md from the settings models: `python -m scripts.write_settings`."""

from pathlib import Path

from specplan.checks.schema import Checks
from specplan.cli.options import flag_help
from specplan.core.settings import ARRIVAL_KEYS, Scenario, Settings
from specplan.designs.settings import DesignSettings
from specplan.planning.capacity import SEARCHED, CapacitySettings
from specplan.planning.chunk import ChunkSettings
from specplan.planning.compare import CompareSettings
from specplan.planning.schedule import ScheduleSettings
from specplan.validation.settings import AcceptanceSettings, ValidationSettings

PAGE = Path(__file__).parents[1] / "docs/settings.md"

_HEADER = """\
<!-- Written by `python -m scripts.write_settings`. Edit the fields' descriptions. -->
# Settings

One name serves as a flag (`--weight-dtype`), a [Python](library.md) keyword and a key in a
[design file](check.md) (`weight_dtype`). `specplan COMMAND --help` adds the flags for output.
"""

_SECTIONS: dict[str, type[Settings]] = {
    "recommend": Scenario,
    "schedule": ScheduleSettings,
    "compare": CompareSettings,
    "capacity": CapacitySettings,
    "design": DesignSettings,
    "validate": ValidationSettings,
    "acceptance": AcceptanceSettings,
    "chunk": ChunkSettings,
    "Rules of check": Checks,
}


def _names(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    """Each description stands once. A later section only names the settings that it shares."""
    parts, described = [_HEADER], set()
    for title, model in _SECTIONS.items():
        rows = [(name, flag_help(field)) for name, field in model.model_fields.items()]
        parts.append(f"## {title}\n")
        if model is not Scenario and issubclass(model, Scenario):
            lacking = SEARCHED if model is CapacitySettings else () if model.takes_arrivals else ARRIVAL_KEYS
            left_out = f" (less {_names(lacking)})" if lacking else ""
            parts.append(f"Those of `recommend`{left_out}, and:\n")
        elif shared := [name for name, text in rows if (name, text) in described]:
            parts.append(f"{_names(shared)} as above, and:\n")
        parts.append("".join(f"- `{name}`: {text}\n" for name, text in rows if (name, text) not in described))
        described.update(rows)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
