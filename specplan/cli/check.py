"""`specplan check`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from specplan.checks.check import judge
from specplan.checks.design_file import DEFAULT_FILE
from specplan.cli.options import FORMAT
from specplan.core.errors import SpecplanError
from specplan.render import check_ci
from specplan.render.check import print_check
from specplan.render.progress import showing_progress
from specplan.render.save import save_json
from specplan.render.tables import print_csv
from specplan.render.terminal import print_json


class CheckFormat(StrEnum):
    TERMINAL = "terminal"
    JSON = "json"
    CSV = "csv"
    GITHUB = "github"
    JUNIT = "junit"
    MARKDOWN = "markdown"


_PRINTERS = {
    CheckFormat.TERMINAL: print_check,
    CheckFormat.JSON: print_json,
    CheckFormat.CSV: print_csv,
    CheckFormat.GITHUB: check_ci.print_annotations,
    CheckFormat.JUNIT: check_ci.print_junit,
    CheckFormat.MARKDOWN: check_ci.print_markdown,
}


def command(
    file: Annotated[Path, typer.Argument(help="The design file.")] = Path(DEFAULT_FILE),
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A saved result. The check fails if the design is slower, or its GPU count differs.",
        ),
    ] = None,
    save_baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Store this result as the baseline.")
    ] = None,
    deployment: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="What starts the server to judge, in place of the design file's."),
    ] = None,
    output_format: Annotated[CheckFormat, FORMAT] = CheckFormat.TERMINAL,
) -> None:
    """Fail when a design misses its targets: a guard for CI.

    Exits with 0 if every check passed, 1 if one failed, and 2 if the design could not be judged.
    `specplan init` writes a first design file.

    \b
    Examples:
      specplan check examples/check/passing.yaml
      specplan check examples/check/failing.yaml --format github
      specplan check --save-baseline baseline.json
      specplan check --baseline baseline.json
    """
    try:
        with showing_progress():
            report = judge(file, baseline, save_baseline, deployment or [])
    except SpecplanError as error:
        if output_format is CheckFormat.GITHUB:
            check_ci.print_error_annotation(str(file), str(error))
        raise
    try:
        if save_baseline:
            save_json(report, save_baseline)
    finally:
        _PRINTERS[output_format](report)
    raise typer.Exit(0 if report.passed else 1)
