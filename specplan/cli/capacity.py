"""`specplan capacity`."""

from functools import partial
from typing import Annotated, Any

from specplan.cli.options import FORMAT, Explain, Output, PlanFormat, with_settings
from specplan.cli.output import check_output
from specplan.cli.plans import emit
from specplan.planning.capacity import LISTED, SEARCHED, CapacitySettings, capacity
from specplan.render.capacity import print_capacity


@with_settings(CapacitySettings, without=SEARCHED, repeatable=LISTED)
def command(
    *,
    output_format: Annotated[PlanFormat, FORMAT] = PlanFormat.TERMINAL,
    output: Output = None,
    explain: Explain = False,
    **settings: Any,
) -> None:
    """Count the GPUs that a load needs, with speculation and without.

    It searches parallelism, replicas and draft length. With no request rate, it gives only the
    trade-off between speed for each user and throughput for each GPU. Repeat --gpu to compare cards.

    \b
    Examples:
      specplan capacity --model examples/qwen3-32b.json --method eagle3 --gpu h200 \\
          --engine vllm --prompt-tokens 2k --output-tokens 1k --requests-per-s 20 \\
          --max-time-per-token-ms 25 --gpu-price 3
      specplan capacity --model examples/qwen3-32b.json --traffic requests.csv
    """
    check_output(output, settings)
    emit(capacity(**settings), output_format, output, partial(print_capacity, explain=explain))
