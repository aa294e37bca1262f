"""The changes to a deployment that would let a smaller fleet meet its goals."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from specplan.core.dtypes import UNQUANTIZED, Dtype
from specplan.core.errors import SpecplanError
from specplan.core.records import Record
from specplan.core.settings import ACCEPTANCE_KEYS
from specplan.engines.table import get_engine
from specplan.planning.fleets import Goals, Search
from specplan.setup.inputs import Inputs
from specplan.setup.published import available_methods
from specplan.setup.resolve import each_layout
from specplan.setup.setup import DraftingSetup

_OF_THE_DRAFTER = ("draft", "draft_length", "tree_tokens", "accept_length_at", *ACCEPTANCE_KEYS)


class Saving(Record):
    change: str
    """The flags to give, and any that they replace."""
    gpus: int
    """What `capacity` answers with them, on the same card."""
    changes_output: bool = False
    """It can change the model's answers, so check their quality first."""


def savings(
    inputs: Inputs, setup: DraftingSetup, rate: float, goals: Goals, gpus: int | None
) -> list[Saving]:
    """The fewest GPUs first. With no `gpus` the goals are missed, and any change that meets them counts."""
    counts: dict[tuple[str, ...], int] = {}
    for flags, changed in _changes(inputs, setup):
        try:
            setups, _ = each_layout(changed, with_plain=False)
        except SpecplanError:
            continue  # the engine refuses it
        # Several changes are worth naming only if they save more than each alone.
        most = min([gpus or float("inf"), *(counts[one,] for one in flags if (one,) in counts)]) - 1
        usable = setups[0].expectation and not setups[0].drafter.hypothetical
        if usable and (count := Search.of(setups).count(rate, goals, most=most)):
            counts[flags] = count
    found = [
        Saving(change=" ".join(flags), gpus=count, changes_output=any("dtype" in flag for flag in flags))
        for flags, count in counts.items()
    ]
    return sorted(found, key=lambda one: (one.gpus, one.changes_output))


def _changes(inputs: Inputs, setup: DraftingSetup) -> Iterator[tuple[tuple[str, ...], Inputs]]:
    scenario, engine = inputs.scenario, get_engine(setup.engine)
    serving: dict[str, dict[str, Any]] = {}
    takes = engine.limits.kv_dtypes if setup.engine else [Dtype.FP8]
    small = next((one for one in (Dtype.FP8, Dtype.Q8_0) if one in takes), None)
    if small and setup.server.placement.kv_dtype in UNQUANTIZED:
        serving[f"--kv-dtype {small}"] = {"kv_dtype": small}
    if not scenario.disaggregated and engine.serving.tensor_parallel:
        serving["--disaggregated"] = {"disaggregated": True}
    yield from (((flag,), inputs.changed(**settings)) for flag, settings in serving.items())
    if len(serving) > 1:
        yield tuple(serving), inputs.changed(**{key: one[key] for one in serving.values() for key in one})
    if small is Dtype.FP8 and not setup.target.precision.quantized:
        yield ("--weight-dtype fp8",), inputs.changed(weight_dtype=Dtype.FP8)
    typical = replace(inputs, draft=None, acceptance=None, published=True)
    typical = typical.changed(**dict.fromkeys(_OF_THE_DRAFTER))
    keys = [key for key in _OF_THE_DRAFTER if not scenario.deployed or key in scenario.deployed.given]
    given = [f"--{key.replace('_', '-')}" for key in keys if getattr(scenario, key) is not None]
    dropped = f" in place of {' and '.join(given)}" if given else ""
    for method in available_methods(typical, setup.engine):
        if method is not setup.drafter.method:
            yield (f"--method {method}{dropped}",), typical.changed(method=method)
