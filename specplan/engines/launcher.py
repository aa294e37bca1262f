"""What an engine declares so that `validate --launch` can start its server and follow its log."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module

from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.flags import Command, Flags
from specplan.engines.plan import SettingsFile
from specplan.engines.table import all_engines, get_engine


@dataclass(frozen=True, slots=True, kw_only=True)
class RandomWeights:
    """How to start an engine from a config alone."""

    flags: Flags
    """These make it load dummy weights, for the target and for the drafter."""
    tokenizer_flag: str
    force_acceptance: Callable[[Command, float], Command]
    """Takes the mean tokens that a round is to give, the bonus token included."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Launcher:
    """Every engine here takes --host and --port, and answers at /health once it is ready."""

    metrics_flags: Flags = field(default_factory=dict)
    """These turn on the metrics that show acceptance."""
    metrics_file: SettingsFile | None = None
    """Lines to add to the settings file, where the switch for metrics is one of its keys."""
    stages: Mapping[str, str]
    """In order: what the server is doing, and a regular expression for the log's line that says so."""
    cache_size: str | None = None
    """A regular expression for the tokens in a cache that is sized by a flag, and not by the free memory."""
    random_weights: RandomWeights | None = None


def get_launcher(name: EngineName | None) -> Launcher:
    module = get_engine(name).launch_module
    if module is None:
        known = ", ".join(other for other, engine in all_engines().items() if engine.launch_module)
        fault = f"cannot start {name}" if name else "needs to know which engine to start"
        raise SpecplanError(f"--launch {fault}. Give --engine as one of {known}.")
    launcher: Launcher = import_module(module).LAUNCHER
    return launcher
