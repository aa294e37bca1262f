"""How llama.cpp divides a model: layers or tensors over cards, and offload to the CPU."""

from specplan.core.errors import SpecplanError
from specplan.core.names import ComputeBackend
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.layout import Layout, cpu_layers_at, divides
from specplan.engines.spec import ServerSpec
from specplan.hardware.profile import APPLE, Profile
from specplan.models.architecture import Architecture


def layout(spec: ServerSpec, notes: Notes) -> Layout:
    scenario, target, profile = spec.scenario, spec.target, spec.profile
    cards = scenario.layer_split
    if spec.instance_gpus and cards == 1 and not spec.tp:
        cards = spec.instance_gpus
        notes.assume("tp", f"{spec.instance}, and one copy of the model uses {cards} (--layer-split).")
    given = Layout(
        tp=spec.tp or 1,
        layer_split=cards,
        cpu_layers=_cpu_layers(scenario, target, profile),
        cpu_moe_layers=0 if profile.kind == "cpu" else min(scenario.cpu_moe_layers or 0, len(target.layers)),
        disaggregated=scenario.disaggregated,
    )
    _check(given, scenario, target, profile, notes)
    return given


def _check(given: Layout, scenario: Scenario, target: Architecture, profile: Profile, notes: Notes) -> None:
    tp, cards = given.tp, given.gpus
    if tp > 1 and given.layer_split > 1:
        raise SpecplanError(
            "llama.cpp splits a model either by layer (--layer-split) or by tensor (--tp): give only one."
        )
    if cards > 1 and (profile.kind == "cpu" or profile.architecture == APPLE):
        raise SpecplanError(
            f"A machine has only one {profile.name}, so the model cannot be split over {cards}. "
            "Leave out --tp and --layer-split."
        )
    if given.layer_split > len(target.layers):
        raise SpecplanError(
            f"{target.name} has {len(target.layers)} layers, too few for {cards} cards. Lower --layer-split."
        )
    if tp > 1:
        uneven = (
            "" if divides(target, tp) else " The heads divide unevenly, and the fullest card sets the time."
        )
        notes.assume(
            "tp", f"--tp is llama.cpp's -sm tensor. For its default split, use --layer-split {tp}.{uneven}"
        )
    if scenario.ep > 1 or scenario.attention_dp > 1:
        notes.warn("unused-setting", "ep and attention_dp do nothing: llama.cpp has neither.")
    if scenario.cpu_moe_layers and not target.main_experts:
        notes.warn("unused-setting", f"cpu_moe_layers does nothing: {target.name} has no experts.")


def _cpu_layers(scenario: Scenario, target: Architecture, profile: Profile) -> int:
    gpu_layers = 0 if scenario.backend is ComputeBackend.CPU else scenario.gpu_layers
    if profile.kind == "cpu" or gpu_layers is None:
        return 0
    return cpu_layers_at(target, gpu_layers)
