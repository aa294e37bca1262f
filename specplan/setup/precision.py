"""The number formats that a scenario asks for, laid over those of the config."""

from dataclasses import replace

from specplan.core.dtypes import UNQUANTIZED, Dtype
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.table import get_engine
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture
from specplan.models.weight_types import as_drafter, with_weight_dtype


def with_types(
    scenario: Scenario,
    engine: EngineName | None,
    target: Architecture,
    draft: Architecture | None,
    notes: Notes,
) -> tuple[Architecture, Architecture | None]:
    """The target and the drafter in the scenario's types."""
    gguf = get_engine(engine).reads_gguf
    target = with_weight_dtype(target, scenario.weight_dtype, notes, gguf=gguf)
    if draft and scenario.draft_dtype:
        draft = with_weight_dtype(draft, scenario.draft_dtype, notes, gguf=gguf)
    elif draft and isinstance(scenario.weight_dtype, Dtype) and scenario.weight_dtype in UNQUANTIZED:
        # An engine has one type for activations and plain weights. It never widens quantised ones.
        draft = replace(draft, precision=replace(draft.precision, dtype=scenario.weight_dtype))
    elif draft and draft.layers and (typed := as_drafter(draft, None, target, gguf=gguf)) is not draft:
        notes.assume("draft-dtype", "The drafter's weights are taken to be Q8_0 (--draft-dtype).")
        draft = typed
    return target, draft


def with_native_rates(model: Architecture, profile: Profile, notes: Notes) -> Architecture:
    """mxfp4 is a weight-only format, but tensor cores that read 4-bit floats multiply it with fp8 inputs."""
    quantized = model.precision.quantized
    if Dtype.NVFP4 not in profile.flops_per_s or all(weight.name != Dtype.MXFP4 for _, weight in quantized):
        return model
    notes.assume(
        "weight-dtype", f"The {profile.name} multiplies mxfp4 weights natively, with fp8 activations."
    )
    native = tuple(
        (role, replace(weight, compute=Dtype.FP8) if weight.name == Dtype.MXFP4 else weight)
        for role, weight in quantized
    )
    return replace(model, precision=replace(model.precision, quantized=native))


def note_missing_rates(model: Architecture, profile: Profile, notes: Notes) -> None:
    computed = {weight.compute for _, weight in model.precision.quantized}
    for dtype in sorted(computed & {Dtype.FP8, Dtype.NVFP4} - set(profile.flops_per_s)):
        notes.warn(
            "missing-rate",
            f"{profile.name} has no {dtype} arithmetic: those weights are costed as stored in {dtype} and "
            "multiplied in 16 bits, which needs a weight-only kernel in the engine.",
        )
