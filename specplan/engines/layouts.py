"""The layouts that an engine can give a model: the smallest that serves a load, or all worth trying."""

import math
from collections.abc import Callable
from dataclasses import replace

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.cost.layout import Layout, divides
from specplan.engines.build import memory_use
from specplan.engines.costing import usual_costing
from specplan.engines.spec import ServerSpec
from specplan.engines.table import get_engine
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture, Moe

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_DATA_PARALLEL_SIZES = (2, 4, 8, 16, 32, 64)
_NODE_SIZES = (1, 2, 4, 8)
# A server whose cache holds less than this queues as soon as a long request or a few short ones arrive.
_USABLE_CACHE_TOKENS = 32_768
_USABLE_SMALL_CARD_TOKENS = 8192
"""Cards under `_SMALL_CARD_BYTES` mostly stand alone and serve a few users, who make do with less."""
_SMALL_CARD_BYTES = 36 * 2**30
_USABLE_REQUESTS = 4
"""For a model with a short position limit, this many requests of the greatest length are enough."""


def smallest_layout(spec: ServerSpec, sequences: int, context: int, notes: Notes) -> Layout:
    """The layout that the settings give, or else that of the least `tp` whose KV cache is large enough."""
    engine, target = get_engine(spec.engine), spec.target
    if engine.layout:
        return engine.layout(spec, notes)
    one = _as_given(spec, notes)
    if tp := _fixed_tp(spec, notes):
        _check_tp(tp, one, target)
        return replace(one, tp=tp)

    sizes = _NODE_SIZES if _spans_gpus(spec) else (1,)
    least = math.lcm(one.ep, one.attention_dp)
    valid = [tp for tp in sizes if tp % least == 0 and divides(target, tp // one.attention_dp)] or [least]
    if not divides(target, valid[0] // one.attention_dp):
        raise SpecplanError(
            f"ep = {one.ep} needs a multiple of {least} GPUs, which cannot share {target.name}'s heads "
            "equally. Choose another --ep."
        )
    if len(sizes) == 1:
        return replace(one, tp=valid[0])
    held = memory_use(spec, usual_costing(spec, one, Notes()))

    def cache_tokens(tp: int) -> float:
        memory = held(Layout(tp, one.ep, one.attention_dp, disaggregated=one.disaggregated))
        too_large = memory.weight_bytes > memory.placement.budget.total_bytes
        return 0.0 if too_large else context * float(memory.sequences(context, 0, sequences))

    needed = sequences * context
    tp, why = _least_tp(valid, cache_tokens, needed, max(needed, _usable_tokens(target, spec.profile)))
    notes.assume("tp", f"Tensor parallelism: {tp}, {why} (--tp).")
    return replace(one, tp=tp)


def layouts(spec: ServerSpec, notes: Notes) -> list[Layout]:
    """The layouts worth trying for a fleet. What the user set stays as it is."""
    engine, target, given = get_engine(spec.engine), spec.target, spec.scenario.model_fields_set
    if engine.layout or not _spans_gpus(spec):
        return [smallest_layout(spec, 1, spec.context, notes)]
    one, fixed = _as_given(spec, notes), _fixed_tp(spec, notes)
    if fixed:
        _check_tp(fixed, one, target)

    def spread(key: str, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (getattr(one, key),) if key in given or not _fewest_experts(target) else sizes

    tried = [
        replace(one, tp=tp, ep=ep)
        for tp in ((fixed,) if fixed else _TENSOR_PARALLEL_SIZES)
        for ep in spread("ep", (1, tp))
    ]
    tried += [
        replace(one, tp=tp, ep=spread("ep", (tp,))[0], attention_dp=spread("attention_dp", (tp,))[0])
        for tp in ((fixed,) if fixed else _DATA_PARALLEL_SIZES)
        if _fewest_experts(target)
    ]
    valid = [
        layout
        for layout in dict.fromkeys(tried)
        if layout.tp % math.lcm(layout.ep, layout.attention_dp) == 0
        and divides(target, layout.attention_tp)
        and layout.ep <= max(_fewest_experts(target), 1)
    ]
    return valid or [smallest_layout(spec, 1, spec.context, notes)]


def _spans_gpus(spec: ServerSpec) -> bool:
    return get_engine(spec.engine).serving.tensor_parallel and spec.profile.kind == "gpu"


def _fixed_tp(spec: ServerSpec, notes: Notes) -> int | None:
    """An instance type stands for all of its GPUs, unless the scenario says how many to use."""
    if spec.tp or not spec.instance_gpus:
        return spec.tp
    most = spec.instance_gpus if _spans_gpus(spec) else 1
    tp = max(tp for tp in range(1, most + 1) if divides(spec.target, tp))
    notes.assume("tp", f"{spec.instance}, and one copy of the model uses {tp} (--tp).")
    return tp


def _as_given(spec: ServerSpec, notes: Notes) -> Layout:
    """All of the layout but its `tp`."""
    scenario, target = spec.scenario, spec.target
    ep, groups, experts = scenario.ep, scenario.attention_dp, _fewest_experts(target)
    if ep > 1 and not experts:
        notes.warn("unused-setting", f"ep = {ep} does nothing: {target.name} has no experts.")
    elif ep > max(experts, 1):
        raise SpecplanError(f"ep = {ep} is more than the model's {experts} experts: lower --ep.")
    if groups > 1 and not experts:
        notes.warn(
            "unused-setting",
            f"attention_dp = {groups} is not used: {target.name} has no experts, so its "
            "groups would only be replicas that wait for each other. `specplan capacity` plans replicas.",
        )
    return Layout(
        ep=ep if experts else 1, attention_dp=groups if experts else 1, disaggregated=scenario.disaggregated
    )


def _fewest_experts(target: Architecture) -> int:
    return min((block.experts for block in target.blocks if isinstance(block, Moe)), default=0)


def _usable_tokens(target: Architecture, profile: Profile) -> int:
    small = profile.memory_bytes.value < _SMALL_CARD_BYTES
    usual = _USABLE_SMALL_CARD_TOKENS if small else _USABLE_CACHE_TOKENS
    return min(usual, _USABLE_REQUESTS * (target.max_positions or usual))


def _least_tp(
    sizes: list[int], cache_tokens: Callable[[int], float], needed: int, usable: int
) -> tuple[int, str]:
    """The fewest GPUs that leave a usable cache, or else that hold the batch, and the reason in words."""
    tight = None
    for tp in sizes:
        tokens = cache_tokens(tp)
        if tokens >= usable and tight:
            return (
                tp,
                f"the least that leaves a usable KV cache; at {tight[0]} it holds only {tight[1]:,} tokens",
            )
        if tokens >= usable:
            return tp, "the least that fits"
        if tokens >= needed and not tight:
            tight = tp, int(tokens)
    return (
        (tight[0], "the least that fits")
        if tight
        else (sizes[-1], "the most on one node that divides the heads")
    )


def _check_tp(tp: int, layout: Layout, target: Architecture) -> None:
    ep, groups = layout.ep, layout.attention_dp
    if tp % groups:
        raise SpecplanError(
            f"attention_dp = {groups} does not divide tp = {tp}. Set --tp to the number of GPUs, and "
            "--attention-dp to a divisor of it."
        )
    if tp % ep:
        raise SpecplanError(
            f"ep = {ep} does not divide tp = {tp}. The experts are spread over the same GPUs as the other "
            "layers: set --tp to the number of GPUs, and --ep to a divisor of it."
        )
    if not divides(target, tp // groups):
        valid = ", ".join(str(size * groups) for size in range(1, 65) if divides(target, size))
        main = target.main_attention
        heads = f"{main.query_heads} query heads and {main.kv_heads} KV heads" if main else "heads"
        raise SpecplanError(f"tp = {tp} does not divide {target.name}'s {heads}. Set --tp to one of {valid}.")
