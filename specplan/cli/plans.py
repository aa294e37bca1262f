"""Printing that `recommend`, `schedule` and `capacity` share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from specplan.cli.options import PlanFormat
from specplan.cli.output import deliver
from specplan.core.errors import SpecplanError
from specplan.render.engine import print_engine_settings, print_warnings

if TYPE_CHECKING:
    from specplan.planning.capacity import Capacity
    from specplan.planning.recommendation import Recommendation
    from specplan.planning.schedule import Schedule

Plan = TypeVar("Plan", "Recommendation", "Schedule", "Capacity")


def emit(plan: Plan, output_format: PlanFormat, output: Path | None, show: Callable[[Plan], None]) -> None:
    deliver(plan, output_format, output, _print_for_engine if output_format is PlanFormat.ENGINE else show)


def _print_for_engine(plan: Plan) -> None:
    print_warnings(plan.warnings)
    if plan.engine_settings:
        print_engine_settings(plan.engine_settings)
    elif plan.scenario.engine is None:
        raise SpecplanError(
            "--format engine needs an engine to write settings for: add --engine, such as --engine vllm."
        )
    elif plan.method is None:
        raise SpecplanError(
            "With a model alone, the draft length is only an upper limit, and not a setting for an engine: "
            "add --method or --draft."
        )
    elif (
        plan.acceptance is None and plan.scenario.draft_length is None and not getattr(plan, "obstacle", None)
    ):
        raise SpecplanError(
            f"No acceptance is published for {plan.method}, so there is no length to export: "
            "give --alpha, --accept-length, --acceptance-from or --draft-length."
        )
    else:
        raise SpecplanError(
            "There are no settings to export, because this setup does not fit, is overloaded, misses its "
            "goal or would not start. The warnings above say what to change."
        )
