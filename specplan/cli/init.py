"""`specplan init`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from specplan.checks.design_file import DEFAULT_FILE
from specplan.checks.schema import json_schema
from specplan.checks.starter import USUAL_MODEL, write_starter
from specplan.cli.options import with_settings
from specplan.core.settings import ARRIVAL_KEYS, Scenario
from specplan.designs.settings import LISTED
from specplan.render.terminal import Page


@with_settings(Scenario, without=ARRIVAL_KEYS, repeatable=LISTED)
def command(
    file: Annotated[Path, typer.Argument(help="The design file to write.")] = Path(DEFAULT_FILE),
    *,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Only print the file's JSON Schema.")] = False,
    **settings: Any,
) -> None:
    """Write a first design file for `specplan check`.

    Its limits are 10% looser than today's prediction, on today's number of GPUs. The model defaults to
    config.json, and the GPU to h100-sxm. Repeat --gpu, --batch or --context to get a scenario for each.

    \b
    Examples:
      specplan init --model examples/qwen3-32b.json --method eagle3 --gpu h200
      specplan init --gpu h200 --gpu b200 --context 4k --context 32k
      specplan init --schema > specplan.schema.json
    """
    if schema:
        print(json.dumps(json_schema(), indent=2))
        return
    page = Page()
    cases = write_starter(file, settings, replace=force)
    if cases and all(case.memory.fits for case in cases):
        page.text(f"Wrote {file}, with limits that the design meets today. Tighten them, then run:")
    elif cases:
        page.text(f"Wrote {file}. The design does not fit in memory, so fits_memory fails. For fixes, run:")
    else:
        page.text(
            f"Wrote {file}. No {USUAL_MODEL} is here, so set `model` to your config and `tp` to your "
            "GPU count, then run:"
        )
    page.verbatim(
        "  specplan check" if file == Path(DEFAULT_FILE) else f"  specplan check {shlex.quote(str(file))}"
    )
