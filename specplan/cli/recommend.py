"""`specplan recommend`."""

from functools import partial
from typing import Annotated, Any

from specplan.cli.options import FORMAT, Explain, Output, PlanFormat, with_settings
from specplan.cli.output import check_output
from specplan.cli.plans import emit
from specplan.core.settings import Scenario
from specplan.planning.recommend import recommend
from specplan.render.recommend import print_recommendation


@with_settings(Scenario)
def command(
    *,
    output_format: Annotated[PlanFormat, FORMAT] = PlanFormat.TERMINAL,
    output: Output = None,
    explain: Explain = False,
    **settings: Any,
) -> None:
    """Recommend a draft length for a model, a GPU and a load.

    With a model alone, this is the longest draft that the GPU can verify for little more than a plain step.
    With a drafter, a method or an acceptance, it is the length with the best predicted speedup.

    \b
    Examples:
      specplan recommend --model examples/llama-3.1-70b.json
      specplan recommend --model examples/qwen3-32b.json --method eagle3 --batch 32
      specplan recommend --model examples/qwen3-32b.json --method eagle3 \\
          --accept-length 2.3 --accept-length-at 4 --gpu h200 --engine vllm
    """
    check_output(output, settings)
    emit(recommend(**settings), output_format, output, partial(print_recommendation, explain=explain))
