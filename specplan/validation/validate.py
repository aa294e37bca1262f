"""Confirm a plan with a real run: with our runner, on two servers, or on servers that we start."""

import os
import re
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError, require_extra
from specplan.core.files import at_home, check_writable, keep_inputs, read_mapping
from specplan.core.records import without_nulls
from specplan.core.secrets import remember_secrets
from specplan.core.setting_types import as_list
from specplan.core.settings import ACCEPTANCE_KEYS
from specplan.engines.readers.sources import as_stored
from specplan.planning.recommendation import Recommendation
from specplan.setup.input_files import input_files
from specplan.setup.inputs import with_deployment
from specplan.validation.report import Validation
from specplan.validation.settings import ENGINE_ONLY_KEYS, LAUNCH_KEYS, ValidationSettings

_SERVER_KEYS = ("baseline_url", "speculative_url", "baseline_from", "launch")
# What a plan says of its deployment, which a run on this machine has no choice in.
_DEPLOYMENT_KEYS = (
    "deployment",
    "gpu",
    "engine",
    "tp",
    "ep",
    "memory_fraction",
    "kv_dtype",
    *ENGINE_ONLY_KEYS,
)
_LOAD_KEYS = ("context", "workload", "prompt_tokens", "output_tokens", "cached_share")


def run_validation(settings: dict[str, Any], output: Path | None) -> Validation:
    """The report, not yet saved. An `output` that cannot be written or is an input is refused first."""
    given = without_nulls(ValidationSettings, settings)
    remember_secrets(word for value in given.values() if isinstance(value, str) for word in ("--", value))
    on_servers = any(given.get(key) for key in _SERVER_KEYS)
    if not on_servers and not any(map(given.get, LAUNCH_KEYS)):  # those are refused for a missing --launch
        require_extra("run", "Validating on this machine")
    plan = read_plan(Path(str(given["plan"]))) if given.get("plan") else None
    is_stored = not as_list(given.get("deployment"))
    if not (is_stored or on_servers):
        raise SpecplanError(
            "A deployment is checked on its own engine: add --launch, or the servers' addresses."
        )
    if plan:
        given = _inherited(plan, given, on_servers) | given
    if as_list(given.get("deployment")):
        given = with_deployment(given, stored=is_stored)
    default_models = not on_servers and not given.keys() & {"model", "draft"}
    parsed = ValidationSettings.parse(given | {"model": "the default"} if default_models else given)
    _check_outputs(parsed, output)
    return _run(parsed, plan, default_models=default_models)


def _check_outputs(settings: ValidationSettings, report: Path | None) -> None:
    if report:
        check_writable(report)
        keep_inputs(report, input_files(dict(settings)))
    if settings.save_profile:
        profile = at_home(settings.save_profile)
        check_writable(profile)
        # It may replace the profile that it was fitted onto, all of which it keeps.
        others = (at_home(path) for path in (*input_files(dict(settings) | {"gpu": None}), report) if path)
        if any(os.path.realpath(path) == os.path.realpath(profile) for path in others):
            raise SpecplanError(
                f"--save-profile {profile} is also an input or --output. Choose another path."
            )


def read_plan(path: Path) -> Recommendation:
    data = read_mapping(path)
    if "basis" not in data:
        raise SpecplanError(f"{path} is not a plan. Save one with `specplan recommend --output FILE`.")
    return Recommendation.parse(data, str(path))


def _inherited(plan: Recommendation, given: dict[str, Any], on_servers: bool) -> dict[str, Any]:
    """The plan's settings that hold for this run. A flag overrides any of them."""
    settings: dict[str, Any] = plan.at_fixed_batch.model_dump(exclude_none=True) | {"method": plan.method}
    # The plan holds what they said, apart from the server's limits, so it also runs where they are not.
    if not all(
        re.search(r"[\s=]|://", one) or os.path.lexists(one.partition("#")[0])
        for one in settings["deployment"]
    ):
        del settings["deployment"]
    settings |= {key: as_stored(settings[key]) for key in ("acceptance_from", "traffic") if key in settings}
    if plan.scenario.accept_length is not None:
        settings.setdefault("accept_length_at", plan.scenario.draft_length)
    if set(plan.scenario.acceptance_keys) - {"acceptance_from"}:
        settings.setdefault("accept_p_min", plan.scenario.p_min or 0)
    dropped = set() if on_servers else {*_DEPLOYMENT_KEYS, *_LOAD_KEYS}
    if given.keys() & set(ACCEPTANCE_KEYS):
        dropped.update(ACCEPTANCE_KEYS, ["accept_length_at", "accept_p_min"])
    if on_servers and not given.keys() & {"draft_length", "draft_lengths"}:
        settings["draft_length"] = plan.draft_length or None
    else:
        dropped.add("draft_length")
    if on_servers:
        settings["p_min"] = plan.p_min
    return {key: value for key, value in settings.items() if key not in dropped}


def _run(settings: ValidationSettings, plan: Recommendation | None, *, default_models: bool) -> Validation:
    if settings.launch:
        from specplan.validation.launch.validate import validate_launches

        return validate_launches(settings)
    if settings.uses_server:
        from specplan.validation.server.validate import validate_servers

        return validate_servers(settings)
    from specplan.validation.local.validate import prepare, validate_text
    from specplan.validation.speech.validate import validate_speech

    local = prepare(settings, default_models=default_models)
    run = validate_speech if settings.audio else validate_text
    if plan is None:
        return run(local)
    # A plan with no drafter gives only a ceiling, and a plan's length does not hold at another batch size.
    holds = plan.basis == "speedup" and settings.batches[0] == plan.at_fixed_batch.batch
    report = run(local, plan.draft_length if holds else None)
    note = (
        f"The plan was for {plan.gpu} at a context of {plan.scenario.context:,}. "
        f"{'Its draft length is checked' if holds else 'Its settings are used'} here, with predictions "
        "made anew for this device and these prompts."
    )
    return report.model_copy(update={"assumptions": [note, *report.assumptions]})
