"""`specplan compare`."""

from functools import partial
from typing import Annotated, Any

from specplan.cli.options import FORMAT, Explain, Format, with_settings
from specplan.cli.output import deliver
from specplan.planning.compare import LISTED, CompareSettings, compare
from specplan.render.compare import print_comparison


@with_settings(CompareSettings, repeatable=LISTED)
def command(
    *, output_format: Annotated[Format, FORMAT] = Format.TERMINAL, explain: Explain = False, **settings: Any
) -> None:
    """Rank drafters and GPUs for one target, and say what each drafter costs to train.

    Repeat --draft, --method or --gpu. With no drafter and no method, it compares every method at its
    typical published acceptance.

    \b
    Examples:
      specplan compare --model examples/qwen3-32b.json
      specplan compare --model examples/llama-3.1-70b.json \\
          --draft examples/llama-3.1-8b.json --gpu h200 --gpu b200
    """
    deliver(compare(**settings), output_format, None, partial(print_comparison, explain=explain))
