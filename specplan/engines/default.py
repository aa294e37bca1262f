"""The engine that a scenario means: the one that it names, or the one that its files and its device imply."""

import re

from specplan.core.dtypes import GGUF_CACHE_DTYPES, Dtype
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.table import get_engine
from specplan.hardware.profile import APPLE, Profile
from specplan.models.architecture import Architecture

_MLX = re.compile(r"(?i)(?<![a-z])mlx(?![a-z])")
_LLAMA_CPP_SETTINGS = {"backend": None, "layer_split": 1, "gpu_layers": None, "cpu_moe_layers": None}
_LLAMA_CPP_NUMBERS = ("p_min", "lookup_share", "threads", "batch_threads")
"""Every engine takes these at 0."""


def choose_engine(
    scenario: Scenario, target: Architecture, profile: Profile, notes: Notes
) -> EngineName | None:
    """None stands for an ideal, well-tuned engine."""
    types = [
        f"{key} {value}"
        for key in ("weight_dtype", "kv_dtype", "draft_dtype")
        if (value := getattr(scenario, key)) and (value in GGUF_CACHE_DTYPES or not isinstance(value, Dtype))
    ]
    settings = [key for key, default in _LLAMA_CPP_SETTINGS.items() if getattr(scenario, key) != default]
    settings += [key for key in _LLAMA_CPP_NUMBERS if getattr(scenario, key)]
    installed = target.installed
    if _means_mlx(scenario, target, profile):
        notes.warn(
            "mlx",
            f"MLX is not modelled, and its speedups can differ widely. This plan is what the {profile.name} "
            "does with llama.cpp and a GGUF file of the same model.",
        )
    if scenario.engine is EngineName.MLX:
        return EngineName.LLAMA_CPP
    if installed and not scenario.engine:
        notes.assume(
            "engine", f"Engine: {get_engine(installed.app).title}, which has {installed.name} (--engine)."
        )
        return installed.app
    if scenario.engine:
        if not get_engine(scenario.engine).reads_gguf:
            _object(get_engine(scenario.engine).title, types, settings, target, profile, notes)
        return scenario.engine

    if types:
        reason = f"since {types[0]} is a GGUF type"
    elif target.precision.is_gguf:
        reason = f"since {target.name} is in GGUF format"
    elif settings:
        reason = f"since {settings[0]} is one of its settings"
    elif profile.engine_fits and (fitted := profile.engine_fits[0].engine):
        notes.assume("engine", f"Engine: {fitted}, to which this profile was fitted (--engine).")
        return fitted
    elif any(curve.engine is EngineName.LLAMA_CPP for curve in profile.pass_curves or ()):
        reason = "whose timings this profile holds"
    elif profile.architecture == APPLE or profile.is_radeon or profile.is_arc:
        reason = f"the usual one on the {profile.name}"
    else:
        return None
    notes.assume("engine", f"Engine: llama.cpp, {reason} (--engine).")
    return EngineName.LLAMA_CPP


def _means_mlx(scenario: Scenario, target: Architecture, profile: Profile) -> bool:
    installed = target.installed
    if scenario.engine is EngineName.MLX or (installed and installed.mlx):
        return True
    if profile.architecture != APPLE:
        return False
    if installed:
        return installed.also_mlx and scenario.engine in (None, installed.app)
    return scenario.engine is None and not target.precision.is_gguf and bool(_MLX.search(scenario.model))


def _object(
    title: str, types: list[str], settings: list[str], target: Architecture, profile: Profile, notes: Notes
) -> None:
    """Object to what only llama.cpp has, beside another engine."""
    if types:
        raise SpecplanError(
            f"{types[0]} is one of llama.cpp's types, which specplan cannot plan for {title}. "
            "Use --engine llama.cpp, or a type such as fp8 or int4."
        )
    if settings:
        raise SpecplanError(
            f"{settings[0]} is a setting of llama.cpp, which specplan cannot plan for {title}. "
            "Leave it out, or use --engine llama.cpp."
        )
    if target.precision.is_gguf:
        notes.warn(
            "gguf-engine",
            f"{target.name} is in GGUF format, which {title} runs slowly or not at all. The plan is for a "
            "checkpoint of the same size in the engine's own format. For this file, use --engine llama.cpp.",
        )
    if profile.architecture == APPLE:
        notes.warn(
            "engine-device",
            f"specplan knows only llama.cpp's kernels on a Mac. These times are for {title} on a "
            "data-centre GPU with the same rates, and are likely to be too hopeful.",
        )
