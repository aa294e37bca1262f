"""`specplan schedule`."""

from typing import Annotated, Any

from specplan.cli.options import FORMAT, Output, PlanFormat, with_settings
from specplan.cli.output import check_output
from specplan.cli.plans import emit
from specplan.core.settings import ARRIVAL_KEYS
from specplan.planning.schedule import ScheduleSettings, schedule
from specplan.render.schedule import print_schedule


@with_settings(ScheduleSettings, without=ARRIVAL_KEYS)
def command(
    *,
    output_format: Annotated[PlanFormat, FORMAT] = PlanFormat.TERMINAL,
    output: Output = None,
    **settings: Any,
) -> None:
    """Give the best draft length for each range of batch sizes.

    \b
    Examples:
      specplan schedule --model examples/qwen3-32b.json --method eagle3 --gpu h200
      specplan schedule --model examples/qwen3-32b.json --method eagle3 \\
          --context 512 --max-time-per-token-ms 25 --engine vllm
    """
    check_output(output, settings)
    emit(schedule(**settings), output_format, output, print_schedule)
