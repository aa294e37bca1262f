"""specplan inspect"""

from typing import Annotated

import typer

from specplan.cli.options import FORMAT, Format
from specplan.planning.inspect_model import inspect_model
from specplan.render.inspect import print_inspection
from specplan.render.terminal import print_json


def command(
    model: Annotated[
        str,
        typer.Option(
            "--model", metavar="MODEL", help="A config file, a GGUF file, a model folder or a hub id."
        ),
    ],
    output_format: Annotated[Format, FORMAT] = Format.TERMINAL,
) -> None:
    """Show what specplan understands of a model or a drafter.

    \b
    Examples:
      specplan inspect --model examples/qwen3-32b.json
      specplan inspect --model examples/new-model.yaml --format json
      specplan inspect --model Qwen/Qwen3-8B
    """
    inspection = inspect_model(model)
    if output_format is Format.JSON:
        print_json(inspection)
    else:
        print_inspection(inspection)
