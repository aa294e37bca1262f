"""Where a result goes: one rule for `--format` and `--output`, in every command that has both."""

import os
import sys
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from specplan.core.files import check_writable, keep_inputs, write_text
from specplan.core.records import Result
from specplan.render.terminal import print_json, printable
from specplan.setup.input_files import input_files

Shown = TypeVar("Shown", bound=Result)

_PAGE_SUFFIXES = (".html", ".htm")
_DATA_SUFFIXES = (".json", ".yaml", ".yml")


def check_output(output: Path | None, settings: Mapping[str, Any]) -> None:
    """Before any work: refuse an output that cannot be written, or that the settings name as an input."""
    if output is not None:
        check_writable(output)
        keep_inputs(output, input_files(settings))


def takes_page(output: Path | None, output_format: StrEnum) -> bool:
    """Whether `--output` gets the HTML page and not the data. Its suffix decides, or else `--format`."""
    if output is None:
        return False
    suffix = output.suffix.lower()
    return suffix in _PAGE_SUFFIXES or (output_format == "html" and suffix not in _DATA_SUFFIXES)


def _takes_table(output: Path, output_format: StrEnum) -> bool:
    suffix = output.suffix.lower()
    return suffix == ".csv" or (output_format == "csv" and suffix not in _DATA_SUFFIXES)


def save_json(result: Result, path: Path) -> None:
    write_text(path, result.model_dump_json(indent=2) + "\n")


def deliver(
    result: Shown,
    output_format: StrEnum,
    output: Path | None,
    show: Callable[[Shown], None],
    save: Callable[[Shown, Path], None] = save_json,
) -> None:
    """Save `result` and print it. If either fails, the other is still done.

    `show` prints the formats other than JSON, CSV and HTML.
    """
    page_saved = False
    try:
        if output and takes_page(output, output_format):
            write_text(output, _page(result))
            page_saved = True
            print(printable(f"Saved the page as {output}"), file=sys.stderr)
        elif output and _takes_table(output, output_format):
            from specplan.render.tables import csv_text

            write_text(output, csv_text(result))
        elif output:
            save(result, output)
    finally:
        if output_format == "json":
            print_json(result)
        elif output_format == "csv":
            from specplan.render.tables import print_csv

            print_csv(result)
        elif output_format != "html":
            show(result)
        elif not page_saved:
            print(_page(result), end="")


def _page(result: Result) -> str:
    from specplan.render.html import page_for

    # A notebook's shell names a backend that may not be installed here, and matplotlib then fails to import.
    os.environ.pop("MPLBACKEND", None)
    return page_for(result)
