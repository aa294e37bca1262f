"""Printing that `recommend`, `schedule` and `capacity` share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from specplan.cli.options import PlanFormat
from specplan.cli.output import deliver
from specplan.core.errors import SpecplanError
from specplan.core.files import keep_inputs, write_text
from specplan.render.engine import print_engine_settings, print_patch, print_warnings
from specplan.render.save import save_json
from specplan.setup.input_files import input_files

if TYPE_CHECKING:
    from specplan.core.settings import Scenario
    from specplan.planning.capacity import Capacity
    from specplan.planning.recommendation import Recommendation
    from specplan.planning.schedule import Schedule

Plan = TypeVar("Plan", "Recommendation", "Schedule", "Capacity")


def emit(plan: Plan, output_format: PlanFormat, output: Path | None, show: Callable[[Plan], None]) -> None:
    _keep_deployment(plan.scenario, output)
    if output_format in (PlanFormat.ENGINE, PlanFormat.DIFF):
        show = partial(_print_for_engine, as_patch=output_format is PlanFormat.DIFF)
    as_patch = output_format is PlanFormat.DIFF and output and output.suffix.lower() != ".json"
    deliver(plan, output_format, output, show, _save_patch if as_patch else save_json)


def _keep_deployment(scenario: "Scenario", output: Path | None) -> None:
    """A deployment's files, and those that it names, are known only once it has been read."""
    if scenario.deployed and scenario.deployed.start:
        keep_inputs(output, [*scenario.deployed.start.paths, *input_files(dict(scenario))])


def _save_patch(plan: Plan, path: Path) -> None:
    if plan.engine_settings and plan.engine_settings.diff is not None:
        write_text(path, plan.engine_settings.diff)


def _print_for_engine(plan: Plan, *, as_patch: bool) -> None:
    print_warnings(plan.warnings)
    if as_patch and not (plan.scenario.deployed and plan.scenario.deployed.start):
        raise SpecplanError(
            "--format diff needs the command or the file that starts your server, as --deployment."
        )
    if plan.engine_settings:
        (print_patch if as_patch else print_engine_settings)(plan.engine_settings)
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
