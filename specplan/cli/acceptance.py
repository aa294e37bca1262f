"""`specplan acceptance`."""

from typing import Annotated, Any

from specplan.cli.options import FORMAT, Format, Output, with_settings
from specplan.cli.output import check_output, deliver, takes_page
from specplan.core.errors import SpecplanError
from specplan.validation.settings import AcceptanceSettings


@with_settings(AcceptanceSettings)
def command(
    *, output_format: Annotated[Format, FORMAT] = Format.TERMINAL, output: Output = None, **settings: Any
) -> None:
    """Measure a drafter's acceptance on your prompts, at every draft length.

    Nothing is timed, so any machine that holds the models will do. Prompts with a "category" are also
    reported by category. With --replies, a server's logged replies stand in for the target: ngram and
    suffix then need no weights, and a draft model only its own.

    \b
    Examples:
      specplan acceptance --model Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B \\
          --prompts mine.jsonl --output acceptance.json
      specplan acceptance --model Qwen/Qwen3-8B --method ngram \\
          --replies gateway-log.jsonl --output acceptance.json
      specplan recommend --model Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B \\
          --acceptance-from acceptance.json
    """
    from specplan.render.acceptance import print_acceptance
    from specplan.render.progress import showing_progress
    from specplan.validation.acceptance import acceptance

    if takes_page(output, output_format):
        raise SpecplanError("specplan acceptance has no HTML page. Give --output a .json file.")
    check_output(output, settings)
    with showing_progress():
        report = acceptance(**settings)
    deliver(report, output_format, output, print_acceptance)
