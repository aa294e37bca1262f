"""What `--server-args` means for the prediction."""

from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.core.settings import Scenario
from specplan.engines.deployments.arguments import as_flag, given_flags, read_arguments
from specplan.validation.settings import ValidationSettings

_ADDRESS_FLAGS = ("--host", "--port", "--uds")


def with_server_args(settings: ValidationSettings, engine: EngineName) -> ValidationSettings:
    """`settings` with those that the user gave in the engine's own words."""
    flags = given_flags(engine, settings.server_args)
    for one in flags:
        if one.path in _ADDRESS_FLAGS:
            raise SpecplanError(
                f"--server-args has {one.path}, but specplan puts each server on a free loopback port. "
                "Leave it out."
            )
        if one.is_chosen:
            raise SpecplanError(
                f"--server-args has {one.path}, which would go to the plain server too, and override what is "
                "being compared. Use --model, --draft, --method and --draft-length instead."
            )
    stated = read_arguments(engine, settings.server_args, "--server-args has").settings
    found: dict[str, Any] = {key: one.value for key, one in stated.items() if key in Scenario.model_fields}
    if any(one.key == "spreads_experts" for one in flags):
        found.pop("ep", None)  # over all of the GPUs, which other settings may count
    for key in found.keys() & settings.model_fields_set - {"engine"}:
        if getattr(settings, key) not in (None, found[key]):
            raise SpecplanError(
                f"{stated[key].where} {found[key]}, but {as_flag(key)} is {getattr(settings, key)}. Keep one."
            )
    return settings.model_copy(update=found)


def uncosted_flags(settings: ValidationSettings, engine: EngineName) -> list[str]:
    """The user's flags that change the server's speed in a way that no setting describes."""
    return [one.path for one in given_flags(engine, settings.server_args) if one.is_uncosted]
