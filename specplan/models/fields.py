"""Typed, checked access to the values of one config, under any spelling and with its type's defaults."""

import math
import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Self

from specplan.core.errors import SpecplanError
from specplan.models.families import Family, family_of
from specplan.models.keys import MEANINGS, decoder_section, flatten, intended, spellings_used

MAX_LAYERS = 4096
MAX_HEADS = 2**16
MAX_SIZE = 2**26
MAX_POSITIONS = 2**40

_LIMITS = {
    "num_hidden_layers": MAX_LAYERS,
    "encoder_layers": MAX_LAYERS,
    "num_nextn_predict_layers": MAX_LAYERS,
    "dspark_block_size": MAX_LAYERS,
    "num_attention_heads": MAX_HEADS,
    "max_position_embeddings": MAX_POSITIONS,
    "sliding_window": MAX_POSITIONS,
    "attention_chunk_size": MAX_POSITIONS,
}
# Values that a nested decoder inherits from the config that wraps it.
_INHERITED = {
    "dtype",
    "quantization_config",
    "expert_dtype",
    "tie_word_embeddings",
    "is_encoder_decoder",
    "encoder_layers",
    "num_nextn_predict_layers",
    *(name for name in MEANINGS if name.startswith("dspark_")),
}
_FLAGS = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}


def as_number(value: Any) -> float | None:
    """A number however it was saved (4096, 4096.0, "4096", "4,096", "32k"), or None if it is not one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    scale = 1
    if isinstance(value, str):
        value = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", value.strip().lower())
        if value.endswith("k"):
            value, scale = value[:-1], 1024
    try:
        return float(value) * scale
    except ValueError:
        return None
    except OverflowError:
        return math.inf


def as_flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def brief(value: Any) -> str:
    """A value from a file, short enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = "null" if value is None else repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


class Fields:
    """The text decoder's values, by the names in keys.py.

    A key that is left out takes its family's default. A size that is null takes none, because configs
    use null for "no window" and "as many as the query heads".
    """

    def __init__(self, config: Mapping[str, Any], source: str) -> None:
        self.config, self.source = config, source
        self.section_path, section = decoder_section(config)
        self.flat = flatten(section)
        self._given = {
            name: (self.dotted(key), self.flat[key]) for name, key in spellings_used(self.flat).items()
        }
        if not self.has("head_dim"):  # a type that declares one has no other to fall back on
            self._given.pop("head_dim", None)
        self.family: Family = family_of(config, section)
        self.defaults: dict[str, str] = {}
        self.warnings: dict[str, None] = {}
        if self.section_path:
            self._inherit(flatten(config))

    def _inherit(self, outer: Mapping[str, Any]) -> None:
        for name, key in spellings_used(outer).items():
            if name in _INHERITED and not self.has(name):
                self._given[name] = (key, outer[key])
        name = "tie_word_embeddings"
        if as_flag(outer.get(name)) not in (None, self.flag(name)):
            self.warn(
                f"{name} and {self.path(name)} disagree. The second is used: check the parameter count."
            )

    def dotted(self, key: str) -> str:
        return ".".join((*self.section_path, key))

    def path(self, name: str) -> str:
        """The key that holds `name`, or that would."""
        return self._given[name][0] if name in self._given else self.dotted(name)

    def has(self, name: str) -> bool:
        """Whether the config itself gives a value."""
        return self.given(name) is not None

    def given(self, name: str) -> Any:
        return self._given[name][1] if name in self._given else None

    def peek(self, name: str) -> Any:
        """The value or its default, unchecked, and without noting that a default was used."""
        return self._given[name][1] if name in self._given else self.family.defaults.get(name)

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """A copy in which `values`, one layer's own sizes, override. It shares this one's warnings."""
        view = copy(self)
        view._given = self._given | {name: (self.path(name), value) for name, value in values.items()}
        return view

    def assume(self, name: str, value: Any, reason: str = "") -> None:
        shown = str(value).lower() if isinstance(value, bool) else value
        self.defaults.setdefault(name, f"{name} = {shown}" + (f" ({reason})" if reason else ""))

    def warn(self, message: str) -> None:
        self.warnings[message] = None

    def fault(self, name: str, remedy: str) -> SpecplanError:
        return SpecplanError(f"{self.source}: {self.path(name)} is {brief(self.peek(name))}: {remedy}.")

    def missing(self, name: str, remedy: str = "Give it a value.") -> SpecplanError:
        misspelt = [key for key in list(self.flat)[:500] if name in MEANINGS.get(intended(key) or "", ())]
        remedy = f"Is {misspelt[0]} a misspelling of it?" if misspelt else remedy
        state = "null" if name in self._given else "missing, and has no default"
        return SpecplanError(f"{self.source}: {self.path(name)} is {state}. {remedy}")

    def optional(self, name: str, least: int = 0) -> int | None:
        """A whole number, or None where neither the config nor its family has one."""
        value = self.peek(name)
        if value is None:
            return None
        if value and name not in self._given:
            self.assume(name, value)
        return self.whole(name, value, least)

    def size(self, name: str, fallback: int | None = None, reason: str = "") -> int:
        """A positive whole number. If it is absent, `fallback` is used, and listed if it has a `reason`."""
        value = self.optional(name, least=1)
        if value is not None:
            return value
        if fallback is None:
            raise self.missing(name)
        if reason:
            self.assume(name, fallback, reason)
        return fallback

    def whole(self, name: str, value: Any, least: int = 0) -> int:
        number, most = as_number(value), _LIMITS.get(name, MAX_SIZE)
        if number is not None and number > most:
            remedy = f"the limit is {most:,}, far above any real model. Check the value"
        elif number is None or not number >= least or number % 1:
            remedy = f"it should be a whole number of at least {least}. Correct it"
        else:
            return int(number)
        verb = "is" if value is self.peek(name) else "has"
        raise SpecplanError(f"{self.source}: {self.path(name)} {verb} {brief(value)}: {remedy}.")

    def factor(self, name: str, fallback: float) -> float:
        if self.peek(name) is None:
            return fallback
        number = as_number(self.peek(name))
        if number is None or not 0 < number <= 1024:
            raise self.fault(name, "it should be a number above 0 and at most 1024. Correct it")
        return number

    def flag(self, name: str, fallback: bool = False) -> bool:
        value = self.given(name)
        if value is None:
            return bool(self.family.defaults.get(name, fallback))
        flag = as_flag(value)
        if flag is None:
            raise self.fault(name, "it should be true or false. Correct it")
        return flag

    def items(self, name: str) -> Sequence[Any]:
        """A list with at most one entry for each layer. Text is split at commas, or else into letters."""
        value = self.given(name)
        if isinstance(value, str):
            value = value.split(",") if "," in value or value.isdecimal() else list(value)
        if value is not None and (not isinstance(value, list | tuple) or len(value) > 2 * MAX_LAYERS):
            raise self.fault(name, "it should be a list with at most one entry for each layer. Correct it")
        return value or ()

    def numbers(self, name: str) -> list[int]:
        return [self.whole(name, int(item) if isinstance(item, bool) else item) for item in self.items(name)]
