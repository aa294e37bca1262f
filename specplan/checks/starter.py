"""A first design file, whose limits are a little looser than what the design achieves today."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from specplan.checks.case import Case, Change
from specplan.checks.design_file import UNNAMED, CaseReader, with_saved_deployment
from specplan.checks.rules import RULES
from specplan.checks.schema import Checks
from specplan.core.errors import SpecplanError
from specplan.core.files import at_home, check_writable, keep_inputs, write_text
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.designs.buildable import GEMM_TILE
from specplan.designs.settings import LISTED, each_load
from specplan.engines.default import choose_engine
from specplan.hardware.catalogue import shipped_name
from specplan.hardware.local import FALLBACK_GPU
from specplan.setup.drafter import choose_method
from specplan.setup.input_files import SCENARIO_FILE_KEYS, input_files

USUAL_MODEL = "config.json"
_MARGIN = 0.1
_EXAMPLES: dict[str, Any] = {
    "min_speedup": 1.5,
    "min_tile_utilization": 0.9,
    "max_time_per_token_ms": 20,
    "min_tokens_per_s_per_gpu": 1000,
    "min_kv_tokens": "128k",
    "max_gpus": 8,
    "dimensions_aligned": GEMM_TILE,
    "min_break_even_batch": 32,
    "max_regression_percent": 5,
}
_SCENARIOS = """
# To check several loads, list them. Each overrides the settings above.
# scenarios:
#   - name: interactive
#   - name: busy
#     batch: 32
#     context: 8k
"""


def write_starter(file: Path, settings: dict[str, Any], *, replace: bool) -> list[Case]:
    """Write a design file, and return its scenarios, or none if there is no model to plan yet.

    Each combination of the `LISTED` settings is a scenario. Paths in `settings` are relative to the working
    folder, and are rewritten relative to `file`.
    """
    file = at_home(file)
    check_writable(file)
    given = {key: value for key, value in settings.items() if value is not None}
    has_model = "model" in given or bool(given.get("deployment")) or Path(USUAL_MODEL).exists()
    if not given.get("deployment"):
        given = {"model": USUAL_MODEL, "gpu": FALLBACK_GPU} | given
    keep_inputs(file, input_files(given))
    if os.path.lexists(file) and not replace:
        raise SpecplanError(f"{file} exists already. Name another file, or replace it with --force.")

    loads = (with_saved_deployment(load, Path(file.name)) for load in each_load(given))
    scenarios = list(dict.fromkeys(map(Scenario.parse, loads)))
    if has_model:
        reader = CaseReader(Path(file.name))
        cases = [_pinned(reader.read(UNNAMED, scenario)) for scenario in scenarios]
        stated, limits = [_stated(case.scenario, file) for case in cases], [_limits(case) for case in cases]
    else:
        cases, stated = [], [{"method": "eagle3"} | _stated(scenario, file) for scenario in scenarios]
        limits = [{"min_speedup": _EXAMPLES["min_speedup"], "fits_memory": True}] * len(scenarios)
    write_text(file, _text(stated, limits))
    return cases


def _pinned(case: Case) -> Case:
    """State the workload, the method and `tp`, which would else be chosen afresh as the design changes."""
    if not case.setup.load.has_shape:  # which the limit on the time per token needs
        case = case.changed(Change(settings={"workload": Workload.CHAT}))
    scenario = case.inputs.scenario
    engine = choose_engine(scenario, case.target, case.inputs.profile, Notes())
    method = choose_method(scenario, engine, case.target, case.inputs.draft, not scenario.deployed, Notes())
    case = case.changed(Change(settings={"method": method}))
    if case.fault:
        raise SpecplanError(f"This setup cannot run, so there are no limits to write. {case.fault}")
    return case.changed(Change(settings={"tp": case.tp}))


def _stated(scenario: Scenario, file: Path) -> dict[str, Any]:
    stated = scenario.model_dump(mode="json", exclude_unset=True)
    if deployed := scenario.deployed:  # what it says stays in it, so that a change there is checked
        stated = {key: value for key, value in stated.items() if key in (*deployed.given, "workload")}
        folder = file.absolute().parent.resolve()
        stated["deployment"] = [
            Path(os.path.relpath(one, folder)).as_posix() if os.path.lexists(one.partition("#")[0]) else one
            for one in stated["deployment"]
        ]
    for key in stated.keys() & SCENARIO_FILE_KEYS:
        if os.path.lexists(stated[key]) and not (key == "gpu" and shipped_name(stated[key])):
            stated[key] = Path(os.path.relpath(stated[key], file.absolute().parent.resolve())).as_posix()
    return stated


def _limits(case: Case) -> dict[str, Any]:
    """Limits for the rules that the design meets today. fits_memory is always switched on."""
    limits: dict[str, Any] = {"fits_memory": True}
    if speed := case.usable_speed:
        if case.setup.drafter:
            limits["min_speedup"] = math.floor(speed.speedup * (1 - _MARGIN) * 100) / 100
        limits["max_time_per_token_ms"] = math.ceil(speed.time_per_token_s * (1 + _MARGIN) * 1e4) / 10
        limits["min_tokens_per_s_per_gpu"] = math.floor(speed.tokens_per_s_per_gpu * (1 - _MARGIN))
    for rule, limit in (
        ("group_divides_tile", True),
        ("dimensions_aligned", GEMM_TILE),
        ("divisible_by_tp", True),
    ):
        if RULES[rule].judge(case, limit).passed:
            limits[rule] = limit
    return {rule: limit for rule, limit in limits.items() if limit}


def _split(each: list[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The entries that all have in common, and what is left of each."""
    common = {key: value for key, value in each[0].items() if all(one.get(key) == value for one in each)}
    return common, [{key: value for key, value in one.items() if key not in common} for one in each]


def _name(own: dict[str, Any]) -> str:
    return "-".join(own[key] if key == "gpu" else f"{key}{own[key]}" for key in LISTED if key in own)


def _text(stated: list[dict[str, Any]], limits: list[dict[str, Any]]) -> str:
    (settings, own_settings), (checks, own_checks) = _split(stated), _split(limits)
    top = {"schema_version": 1, **settings}
    if len(stated) > 1:
        top["scenarios"] = [
            {"name": _name(own), **own} | ({"checks": rules} if rules else {})
            for own, rules in zip(own_settings, own_checks, strict=True)
        ]
    lines = [
        "# `specplan check` reads this file. The settings are those of `specplan recommend`,",
        "# and paths are relative to this file. tp keeps a larger design from taking more GPUs.",
        yaml.safe_dump(top, sort_keys=False, allow_unicode=True) + (_SCENARIOS if len(stated) == 1 else ""),
        "checks:",
    ]
    for rule, field in Checks.model_fields.items():
        limit = checks.get(rule) or _EXAMPLES.get(rule, True)
        lines += [
            f"  # {field.description}",
            f"  {'' if rule in checks else '# '}{rule}: {str(limit).lower()}",
        ]
    return "\n".join(lines) + "\n"
