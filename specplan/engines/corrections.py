"""Correct a server's placements by timed passes, by a fit to a whole server, and by its time per token."""

from dataclasses import replace
from typing import Protocol, runtime_checkable

from specplan.core import units
from specplan.core.dtypes import bytes_per_value, parse_dtype
from specplan.core.names import Origin
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.correction import UNCORRECTED
from specplan.cost.device import Device
from specplan.cost.layout import Layout, cpu_layers_at
from specplan.cost.memory import layer_bytes, vocabulary_bytes
from specplan.cost.pass_curve import fit_correction
from specplan.cost.placement import Placement
from specplan.engines.spec import ServerSpec, Timed
from specplan.engines.table import get_engine, inner_engine
from specplan.hardware.engine_fit import EngineCosts
from specplan.hardware.pass_curve import PassCurve
from specplan.hardware.reachable import require_reachable
from specplan.models.architecture import Architecture, Role
from specplan.speculation.server import Errors

_SAME_MODEL = 0.08
"""Parameter counts this close are one model's: a file may hold an MTP layer, or a second copy of the head."""
_SAME_TYPE = 0.15
_IN_A_PASS = ("layer_s", "state_token_s")
_OF_DRAFTING = ("round_s", "sync_s", "draft_pass_s", "token_s", "tree_pass_s")
_COST_ERROR = 0.15
"""Assumed: what is left of the error in a round's extra cost, most of it in drafting and on the host."""


@runtime_checkable
class _Rescalable(Protocol):
    def with_arithmetic(self, factor: float) -> Device: ...


def corrected(
    spec: ServerSpec, placement: Placement, draft_placement: Placement, notes: Notes
) -> tuple[Placement, Placement, Errors | None]:
    """The target's placement and the drafter's, and the errors that remain if the timings set those."""
    errors = None
    if curves := [
        one for one in spec.profile.pass_curves or () if one.engine in (None, inner_engine(spec.engine))
    ]:
        placement, draft_placement, errors = _along_curves(spec, placement, draft_placement, curves, notes)
    elif spec.profile.pass_curves:
        notes.warn(
            "pass-curve", "The profile's timings are llama.cpp's, and are not used: add --engine llama.cpp."
        )
    if costs := _fitted_costs(spec, notes):
        placement, draft_placement = with_costs(placement, costs), with_costs(draft_placement, costs)
    if spec.timed:
        placement, draft_placement = _as_timed(placement, spec.timed), _as_timed(draft_placement, spec.timed)
    return placement, draft_placement, errors


def _as_timed(placement: Placement, timed: Timed) -> Placement:
    usual = placement.serving.overheads
    outside = {
        name: time_s * timed.speed * (timed.drafting if name in _OF_DRAFTING else 1)
        for name, time_s in usual
        if name not in _IN_A_PASS
    }
    return replace(
        placement,
        serving=replace(placement.serving, overheads=usual.model_copy(update=outside)),
        correction=(placement.correction or UNCORRECTED).times(timed.speed),
    )


def with_costs(placement: Placement, costs: EngineCosts) -> Placement:
    factor, usual = costs.kernel_factor, placement.serving.overheads
    # These two are inside a pass, all of which the correction scales.
    inside = {"layer_s": costs.layer_s / factor, "state_token_s": usual.state_token_s / factor}
    # The fitted round holds any wait for the accepted tokens.
    times_s = costs.model_dump(exclude={"kernel_factor", "arithmetic_factor"})
    overheads, device = usual.model_copy(update=times_s | inside | {"sync_s": 0}), placement.device
    return replace(
        placement,
        device=device.with_arithmetic(costs.arithmetic_factor) if isinstance(device, _Rescalable) else device,
        serving=replace(placement.serving, overheads=overheads, origin=Origin.MEASURED),
        correction=(placement.correction or UNCORRECTED).times(factor),
    )


def _fitted_costs(spec: ServerSpec, notes: Notes) -> EngineCosts | None:
    fits, name = spec.profile.engine_fits or [], spec.target.name
    fit = next((fit for fit in fits if fit.engine is inner_engine(spec.engine)), None)
    if fit is None:
        if fits:
            remedy = f"add --engine {fits[0].engine}" if fits[0].engine else "leave out --engine"
            notes.warn(
                "fitted-deployment",
                f"The profile's fitted deployment is another engine's, and is not used: {remedy}.",
            )
        return None
    if get_engine(spec.engine).costing and not fit.own_kernels:
        notes.warn(
            "fitted-deployment",
            f"The profile's fitted deployment scales other kernels than {spec.engine}'s, and is not used. "
            "Fit it again with `specplan calibrate --from-validation`.",
        )
        return None
    lengths = ", ".join(map(str, fit.draft_lengths))
    measured = f"with {fit.method} at draft length {lengths}" if lengths else "without speculation"
    notes.assume("fitted-deployment", f"Overheads are fitted to a deployment of {fit.model} {measured}.")
    if fit.model != name:
        notes.warn(
            "fitted-deployment", f"The overheads were fitted to {fit.model}, and may not hold for {name}."
        )
    return fit.costs


def _along_curves(
    spec: ServerSpec, placement: Placement, draft_placement: Placement, curves: list[PassCurve], notes: Notes
) -> tuple[Placement, Placement, Errors | None]:
    scenario, target, draft = spec.scenario, spec.target, spec.draft
    own = _curve_of(target, curves) or next((c for c in curves if c.parameters is None), None)
    curve = own or max(curves, key=lambda one: one.parameters or 0)
    timings, scale = curve.timings, _file_bytes(target) / (curve.weight_bytes or _file_bytes(target))
    if own is None or abs(1 / scale - 1) > _SAME_TYPE:
        timings = [timing.model_copy(update={"time_s": scale * timing.time_s}) for timing in timings]
    if own is None:
        notes.warn(
            "pass-curve",
            f"The profile's timings are of {curve.model}, not of {target.name}. They are scaled by the size "
            "of the weights, which is rough, and wrong for a mixture of experts. Time this model too.",
        )
    else:
        fastest_s, read_bytes = min(timing.time_s for timing in curve.timings), active_bytes(target) / scale
        require_reachable(spec.profile, curve.source, fastest_s, read_bytes, target.name, placement.layout.tp)
        _note_differences(curve, scenario, target, placement, notes)
    notes.assume(
        "kernel-origin",
        f"Passes follow your timings in {curve.source}, which go up to {curve.widest} tokens in a pass.",
    )

    correction = fit_correction(placement, target, timings, spec.context)
    if draft and (drafts := _curve_of(draft, curves)):
        draft_correction = fit_correction(draft_placement, draft, drafts.timings, spec.context)
    else:
        # With the target partly on the CPU, its speed says nothing of the card on which the drafter runs.
        draft_correction = UNCORRECTED if placement.layout.uses_host else correction.flat()

    serving = placement.serving
    if curve.engine is None:  # a plain table times whole steps
        serving = replace(
            serving, overheads=serving.overheads.model_copy(update={"step_s": 0, "sequence_s": 0})
        )
    return (
        replace(placement, serving=serving, correction=correction),
        replace(draft_placement, serving=serving, correction=draft_correction),
        Errors(_COST_ERROR, _COST_ERROR) if own and curve.widest > 1 else None,
    )


def active_bytes(model: Architecture) -> float:
    """Of the weights in the layers, those that every pass reads."""
    return layer_bytes(Layout(), model) * model.active_parameters / model.parameters


def _file_bytes(model: Architecture) -> float:
    whole = Layout()
    roles = (Role.HEAD,) if model.tied_embeddings else (Role.HEAD, Role.EMBEDDING)
    return layer_bytes(whole, model) + sum(vocabulary_bytes(whole, model, role) for role in roles)


def _curve_of(model: Architecture, curves: list[PassCurve]) -> PassCurve | None:
    """The curve with the model's parameter count and, of several types, the nearest size."""
    counts = [model.parameters]
    if model.tied_embeddings:
        counts.append(model.parameters + model.vocab_size * model.hidden_size)
    same = [
        curve
        for curve in curves
        if curve.parameters and any(abs(curve.parameters / count - 1) < _SAME_MODEL for count in counts)
    ]
    size = _file_bytes(model)
    return min(same, key=lambda curve: abs((curve.weight_bytes or size) - size), default=None)


def _note_differences(
    curve: PassCurve, scenario: Scenario, target: Architecture, placement: Placement, notes: Notes
) -> None:
    size, layers = _file_bytes(target), len(target.layers)
    timed = []
    if curve.weight_bytes and abs(curve.weight_bytes / size - 1) > _SAME_TYPE:
        timed.append(f"{units.size(curve.weight_bytes)} of weights, not {units.size(size)} (--weight-dtype)")
    cache = parse_dtype(curve.kv_dtype or "")
    if cache and bytes_per_value(cache) != bytes_per_value(placement.kv_dtype):
        timed.append(f"a cache of {curve.kv_dtype} (--kv-dtype)")
    if (
        curve.gpu_layers is not None
        and cpu_layers_at(target, curve.gpu_layers) != placement.layout.cpu_layers
    ):
        timed.append(f"-ngl {curve.gpu_layers} (--gpu-layers)")
    if (
        curve.cpu_moe_layers is not None
        and min(curve.cpu_moe_layers, layers) != placement.layout.cpu_moe_layers
    ):
        timed.append(f"--n-cpu-moe {curve.cpu_moe_layers} (--cpu-moe-layers)")
    if curve.backend and scenario.backend not in (None, curve.backend):
        timed.append(f"the {curve.backend} backend (--backend)")
    if timed:
        notes.warn(
            "pass-curve",
            f"The timings were taken with {'; '.join(timed)}. The plan scales their times by the size "
            "of the weights, and for nothing else: make the two agree.",
        )
