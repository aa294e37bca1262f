"""`specplan design`."""

from functools import partial
from typing import Annotated, Any

import typer

from specplan.cli.options import FORMAT, Output, PageFormat, with_settings
from specplan.cli.output import check_output, deliver
from specplan.core.settings import ARRIVAL_KEYS
from specplan.designs.design import design
from specplan.designs.settings import LISTED, DesignSettings
from specplan.render.design import print_design


@with_settings(DesignSettings, without=(*ARRIVAL_KEYS, "deployment"), repeatable=(*LISTED, "vary", "fix"))
def command(
    *,
    show_all: Annotated[
        bool, typer.Option("--all", help="List every variant in the Pareto set, not only a selection.")
    ] = False,
    output_format: Annotated[PageFormat, FORMAT] = PageFormat.TERMINAL,
    output: Output = None,
    **settings: Any,
) -> None:
    """Search nearby architectures for those that speculate well.

    Variants keep about the same total and active parameters. Repeat --gpu, --batch or --context to score them
    under several loads. With --prompt-tokens and --output-tokens they are scored on a loaded server.
    Model quality is not predicted: the table shows what each variant gives up.

    \b
    Examples:
      specplan design --model examples/qwen3-32b.json
      specplan design --model examples/new-model.yaml --method dflash \\
          --draft-length 15 --vary kv_heads,query_heads,intermediate_size
      specplan design --model examples/llama-3.1-8b.json --batch 1 --batch 64 \\
          --context 8k --min-kv-heads 4 --emit variants
    """
    check_output(output, settings)
    deliver(design(**settings), output_format, output, partial(print_design, show_all=show_all))
