"""What a desktop's user would run, where the settings leave it open: llama.cpp, and a GGUF type that fits."""

from typing import Any

from specplan.core.dtypes import Dtype
from specplan.core.gguf_types import GgufType
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.budget import GIB
from specplan.cost.layout import Layout
from specplan.cost.memory import weight_bytes
from specplan.engines.default import choose_engine
from specplan.engines.limits import has_method
from specplan.engines.memory import projector_bytes, reported_bytes
from specplan.engines.table import get_engine
from specplan.hardware.catalogue import find_datasheet
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture, Role
from specplan.models.weight_types import with_weight_dtype

_USUAL_TYPES = ("Q4_K_M", "IQ4_XS", "Q3_K_M")
"""What `llama-server -hf`, Ollama and LM Studio download, and then the smaller types that are still usual."""
_WORKING_BYTES = 2.5 * GIB
"""Workspace, a drafter and some context. The load plays no part, so that every command plans one type."""
_SERVER_SETTINGS = ("tp", "attention_backend", "tree_tokens", "kv_tokens", "engine_version", "deployed")


def is_desktop(profile: Profile) -> bool:
    return not profile.peer_to_peer or profile.unified_memory or find_datasheet(profile.name) is not None


def usual_type(
    scenario: Scenario, target: Architecture, profile: Profile, notes: Notes, *, one_card: bool
) -> dict[str, Any]:
    """The `weight_dtype` to plan with, if the model is no GGUF file and would be run as one.

    With `one_card`, that includes a checkpoint that is too large for the desktop card that is named.
    """
    if scenario.weight_dtype or target.precision.is_gguf or profile.kind == "cpu" or target.encoder_layers:
        return {}
    if not is_desktop(profile):
        return {}
    engine = choose_engine(scenario, target, profile, Notes())
    room = reported_bytes(profile) - _WORKING_BYTES
    remedy = "--weight-dtype"
    if not get_engine(engine).reads_gguf:
        if engine or profile.peer_to_peer or not one_card or _is_for_a_server(scenario):
            return {}
        if weight_bytes(Layout(), target) <= room + GIB:  # tight, but it may start
            kept = target.precision.format_of(Role.MLP).name
            notes.assume(
                "as-checkpoint",
                f"Weights: the checkpoint's {kept}, which fits. For a GGUF file, add --engine llama.cpp.",
            )
            return {}
        remedy += "; --tp or --engine for the checkpoint as it is"
    room -= projector_bytes(scenario, target, get_engine(engine or EngineName.LLAMA_CPP), Notes())

    def fits(name: str) -> bool:
        """The smallest type may be tight, since the next choice is one that does not fit at all."""
        model = with_weight_dtype(target, GgufType(name), Notes())
        return weight_bytes(Layout(), model, with_embedding=False) <= room + GIB * (name == _USUAL_TYPES[-1])

    spread = (
        scenario.layer_split > 1 or scenario.tp or scenario.cpu_moe_layers or scenario.gpu_layers is not None
    )
    if target.main_experts and target.precision.format_of(Role.EXPERT).name == Dtype.MXFP4:
        chosen, why = "MXFP4_MOE", "in which this model is published"
    elif spread or (chosen := next(filter(fits, _USUAL_TYPES), _USUAL_TYPES[0])) == _USUAL_TYPES[0]:
        chosen, why = _USUAL_TYPES[0], "that most people run"
    else:
        why = f"nearest to {_USUAL_TYPES[0]} that fits"
    notes.assume("usual-type", f"Weights: {chosen}, the GGUF type {why} ({remedy}).")
    return {"weight_dtype": GgufType(chosen)}


def _is_for_a_server(scenario: Scenario) -> bool:
    """Whether the settings ask for something that a desktop's engine lacks."""
    limits = get_engine(EngineName.LLAMA_CPP).limits
    return bool(
        any(getattr(scenario, key) for key in _SERVER_SETTINGS)
        or scenario.ep * scenario.attention_dp > 1
        or scenario.disaggregated
        or scenario.kv_dtype not in (None, *limits.kv_dtypes)
        or (scenario.method and not has_method(EngineName.LLAMA_CPP, scenario.method))
    )
