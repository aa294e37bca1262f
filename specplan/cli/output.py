"""Where a result goes: one rule for `--format` and `--output`, in every command that has both."""

import sys
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from specplan.core.files import check_writable, keep_inputs
from specplan.core.records import Result
from specplan.render.save import kind_of, page_text, save_json, save_result
from specplan.render.terminal import print_json, printable
from specplan.setup.input_files import input_files

Shown = TypeVar("Shown", bound=Result)


def check_output(output: Path | None, settings: Mapping[str, Any]) -> None:
    """Before any work: refuse an output that cannot be written, or that the settings name as an input."""
    if output is not None:
        check_writable(output)
        keep_inputs(output, input_files(settings))


def takes_page(output: Path | None, output_format: StrEnum) -> bool:
    """Whether `--output` gets the HTML page and not the data. Its suffix decides, or else `--format`."""
    return output is not None and kind_of(output, output_format) == "html"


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
        if output:
            save_result(result, output, output_format, save)
        if page_saved := takes_page(output, output_format):
            print(printable(f"Saved the page as {output}"), file=sys.stderr)
    finally:
        if output_format == "json":
            print_json(result)
        elif output_format == "csv":
            from specplan.render.tables import print_csv

            print_csv(result)
        elif output_format != "html":
            show(result)
        elif not page_saved:
            print(page_text(result), end="")
