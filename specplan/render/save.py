"""What a saved result holds. The file's suffix decides, or else the format that was asked for."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from specplan.core.files import write_text
from specplan.core.records import Result

Saved = TypeVar("Saved", bound=Result)
Kind = Literal["html", "csv", "data"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".html", ".htm", "html"), "html"),
    **dict.fromkeys((".csv", "csv"), "csv"),
    **dict.fromkeys((".json", ".yaml", ".yml"), "data"),
}


def kind_of(path: Path, output_format: str = "") -> Kind:
    return _KINDS.get(path.suffix.lower()) or _KINDS.get(output_format, "data")


def save_json(result: Result, path: Path) -> None:
    write_text(path, result.model_dump_json(indent=2) + "\n")


def save_result(
    result: Saved, path: Path, output_format: str = "", save_data: Callable[[Saved, Path], None] = save_json
) -> None:
    kind = kind_of(path, output_format)
    if kind == "html":
        write_text(path, page_text(result))
    elif kind == "csv":
        from specplan.render.tables import csv_text

        write_text(path, csv_text(result))
    else:
        save_data(result, path)


def page_text(result: Result) -> str:
    from specplan.render.html import page_for

    # A notebook's shell names a backend that may not be installed here, and matplotlib then fails to import.
    os.environ.pop("MPLBACKEND", None)
    return page_for(result)
