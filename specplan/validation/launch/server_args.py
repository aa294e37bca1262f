"""What `--server-args` means for the prediction."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from specplan.core.dtypes import Dtype, parse_dtype
from specplan.core.errors import SpecplanError
from specplan.core.settings import Scenario
from specplan.engines.launcher import Launcher
from specplan.validation.settings import ValidationSettings

_ADDRESS_FLAGS = ("--host", "--port", "--uds")
_LEFT_TO_THE_ENGINE = ("auto", "all", "-1")


def spelled_alike(flag: str) -> str:
    """The engines take - and _ alike, and vLLM takes a key of a JSON flag after a dot."""
    return flag.replace("_", "-").partition(".")[0]


def flags_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag with its value, which is empty for a switch."""
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if _is_flag(word):
            flag, equals, value = word.partition("=")
            yield spelled_alike(flag), value if equals or _is_flag(following) else following


def _is_flag(word: str) -> bool:
    return bool(re.match(r"-[-a-zA-Z]", word))


def with_server_args(settings: ValidationSettings, launcher: Launcher) -> ValidationSettings:
    """`settings` with those that the user gave in the engine's own words."""
    found: dict[str, Any] = {}
    for flag, value in flags_in(settings.server_args):
        if flag in _ADDRESS_FLAGS:
            raise SpecplanError(
                f"--server-args has {flag}, but specplan puts each server on a free loopback port. "
                "Leave it out."
            )
        if re.fullmatch(launcher.chosen_flags, flag):
            raise SpecplanError(
                f"--server-args has {flag}, which would go to the plain server too, and override what is "
                "being compared. Use --model, --draft, --method and --draft-length instead."
            )
        key = launcher.settings.get(flag)
        if flag == "--dtype" and parse_dtype(value) is Dtype.FP32:  # 16-bit types all cost the same
            found.setdefault("weight_dtype", settings.weight_dtype or Dtype.FP32)
        if key and (parsed := _parsed(key, value)) is not None:
            if key in settings.model_fields_set and getattr(settings, key) != parsed:
                raise SpecplanError(
                    f"--server-args has {flag} {value}, but --{key.replace('_', '-')} is "
                    f"{getattr(settings, key)}. Keep one."
                )
            found[key] = parsed
    return settings.model_copy(update=found)


def uncosted_flags(settings: ValidationSettings, launcher: Launcher) -> list[str]:
    """The user's flags that change the server's speed in a way that no setting describes."""
    return [
        flag
        for flag, value in flags_in(settings.server_args)
        if value not in _LEFT_TO_THE_ENGINE
        and (
            (flag in launcher.uncosted_flags and not (flag.endswith(("size", "p")) and value == "1"))
            or (flag in launcher.settings and _parsed(launcher.settings[flag], value) is None)
        )
    ]


def _parsed(key: str, value: str) -> Any:
    try:
        return (
            None if value in _LEFT_TO_THE_ENGINE else getattr(Scenario.parse({"model": "-", key: value}), key)
        )
    except SpecplanError:  # such as a quantisation that only names a kernel
        return None
