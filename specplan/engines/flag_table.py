"""An engine's flags by our names for them. One table reads a deployment, writes a command and patches it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from specplan.core.dtypes import Dtype, parse_dtype
from specplan.core.methods import Method
from specplan.engines.flags import Command, Flags
from specplan.engines.plan import EnginePlan


def count(text: str) -> int:
    """vLLM's way: 32k is 32,000 and 32K is 32,768."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", text):
        return int(float(match[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
    return int(text)


def limit(text: str) -> int | None:
    """None where the engine is left to choose."""
    return None if text.lower() in ("auto", "all", "none", "null", "0", "-1") else count(text)


def switch(text: str) -> bool:
    """As a flag it takes no value. A variable or a config file gives one."""
    return text.lower() not in ("0", "false", "off", "no", "disabled", "none", "null", "")


def switched_off(text: str) -> bool:
    return bool(text) and not switch(text)


def several(text: str) -> bool:
    return count(text) > 1


def method(text: str) -> Method:
    return Method(text.lower())


def backend(text: str) -> str | None:
    """A model with sparse attention has one backend, whatever its name in this release."""
    return None if re.search(r"(?i)sparse|^(auto|nsa|dsa|dsv4)$", text) else text


def cache_type(text: str) -> Dtype | None:
    return None if text == "auto" else Dtype(parse_dtype(text) or text)


def wide_type(text: str) -> Dtype | None:
    """The 16-bit types all cost the same."""
    return Dtype.FP32 if text == "float" or parse_dtype(text) is Dtype.FP32 else None


def conversion(text: str) -> Dtype | None:
    """Only fp8 converts the weights. The other names choose a kernel for what the checkpoint holds."""
    in_checkpoint = (
        r"(?i)none|.*(awq|gptq|marlin|modelopt|compressed|mxfp4|auto.round|wna16|quark|w\da\w*\d).*|inc"
    )
    return None if re.fullmatch(in_checkpoint, text) else Dtype({"fp8": "fp8"}.get(text, ""))


class Role(Enum):
    SETTING = auto()
    """Patched only where the user's other settings change it."""
    LIMIT = auto()
    """Patched only where the plan would not run, or not as it was costed."""
    DRAFTER = auto()
    LENGTH = auto()
    OTHER = auto()
    """Read, and never patched."""


class Flag(NamedTuple):
    names: str
    """Its spellings, ours first. After a dot is a key of a JSON or YAML value, and $NAME is a variable."""
    read: Callable[[str], Any] = str
    role: Role = Role.OTHER
    setting: str | None = None
    """The setting that it stands for or that settles it, if its own key is not one."""
    reason: str = ""
    """Why a patch changes it."""
    unmodelled: str = ""
    """What it turns on, if we have no cost for that. Such a server is refused."""
    approximate: bool = False
    """It moves the speedup less, so the plan goes on, with a warning of what is `unmodelled`."""
    in_file: bool = False
    """Its value names a file, and `read` takes that file's text."""


class Values(dict[str, Any]):
    """What a server's flags say, by the table's keys. An engine's `interpret` makes our settings of them."""

    def __init__(self) -> None:
        self.where: dict[str, str] = {}
        self.spelled: dict[str, str] = {}
        self.refusals: list[tuple[str, str, str | None]] = []
        """A key, what is wrong with it, and the setting that settles it."""
        self.unread: set[str] = set()
        """The keys whose values mean nothing to us."""
        self.remarks: list[str] = []
        self.gpus: int | None = None
        """Those that its container or its environment gives it."""

    def derive(self, key: str, value: Any, origin: str) -> None:
        self[key], self.where[key] = value, self.where.get(origin, origin)


@dataclass(frozen=True, kw_only=True)
class FlagTable:
    flags: Mapping[str, Flag]
    """A key that is one of our settings, or a field of `ServerLimits` or `Speculation`, is taken as that."""
    interpret: Callable[[Values], None]
    program: str
    """A regular expression for the words that start its server, joined by spaces."""
    usual_program: tuple[str, ...]
    first_release: tuple[int, ...] = ()
    """The first that takes speculation as we write it."""
    cpu_image: str = "(?!)"
    config_name: str = ""
    """Of the config file that we write for it."""
    image: str = "(?!)"
    """A pattern for the images that start the server themselves."""
    release: str
    """A pattern for the images whose tag gives the release, which is its first group."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names for the flags that hold JSON."""
    abbreviates: bool = False
    """A flag may be cut short, as argparse allows."""
    takes_operand: bool = False
    """The model may be named without a flag."""
    keys_in_file: bool = False
    """The keys after a dot go in the config file, and not in a flag's JSON."""
    config_signs: str = "(?!)"
    """A pattern for the keys by which its config file is known."""
    keep: Callable[[EnginePlan, Flags], Flags] = lambda _plan, flags: flags
    """The exporter's flags, by our keys, changed so that they keep the limits of the user's server."""
    needs: Callable[[str, EnginePlan, Values], bool] = lambda _key, _plan, _values: True
    """Whether a patch must add a limit or a length flag that the exporter writes and the file lacks."""

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {spelled_alike(name): key for key, flag in self.flags.items() for name in flag.names.split()}

    @cached_property
    def groups(self) -> frozenset[str]:
        """The flags that hold JSON whose keys we read."""
        return frozenset(name.rpartition(".")[0] for name in self._keys if "." in name)

    def path(self, flag: str) -> str:
        """`flag` as the table spells it."""
        head, dot, rest = spelled_alike(flag).partition(".")
        head = self.aliases.get(head, head)
        if self.abbreviates and head.startswith("--") and head not in self._keys and head not in self.groups:
            longer = {self._keys.get(name, name): name for name in self._heads() if name.startswith(head)}
            head = longer.popitem()[1] if len(longer) == 1 else head
        return head + dot + rest

    def _heads(self) -> Iterator[str]:
        return (name.partition(".")[0] for name in self._keys)

    def key(self, path: str) -> str | None:
        return self._keys.get(path)

    def name(self, key: str) -> str:
        return self.flags[key].names.split()[0]

    def spelled(self, values: Flags) -> Flags:
        """Flags by our keys, in the engine's words. One that the table lacks is given as it is."""
        return {self.name(key) if key in self.flags else key: value for key, value in values.items()}

    def command(self, plan: EnginePlan, flags: Flags, **more: Any) -> Command:
        """The command for `flags`, with the limits of the user's server, if there is one."""
        kept = self.keep(plan, flags) if any(one is not None for one in plan.limits) else flags
        return Command(
            self.usual_program, self.spelled(kept), [plan.target] if self.takes_operand else [], **more
        )


def spelled_alike(flag: str) -> str:
    """The engines take - and _ alike."""
    return flag if flag.startswith("$") else flag.replace("_", "-")


HOLDS_BATCH = "so that the server takes the planned batch, and no more than it can hold"
HOLDS_STEP = "so that every running request's drafts fit in one step"
HOLDS_GRAPH = "so that a verify step keeps its CUDA graph"
HOLDS_CONTEXT = "since the drafter leaves no room for a request that long"
NO_OVERLAP = "a scheduler that the GPU waits for between steps"
CACHE_SIZE = "a KV cache of a fixed size (give it as --kv-tokens)"
