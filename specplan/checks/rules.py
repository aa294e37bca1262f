"""The rules that a design file can switch on.

To add one, write its function and list it in `RULES`, give it a key in `schema.Checks`, and list the changes
that may fix it in `fixes.LEVERS`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from specplan.checks.case import Case, Speed
from specplan.checks.result import Value
from specplan.core import units
from specplan.core.errors import SpecplanError
from specplan.designs.scoring import tile_fill
from specplan.designs.settings import Axis
from specplan.models.architecture import Attention, Moe, Role
from specplan.planning import explain
from specplan.planning.ceiling import attention_tile, group_size
from specplan.setup.setup import DraftingSetup
from specplan.speculation.lengths import taken_lengths

_WIDTHS = {Role.MLP: "MLP width", Role.SHARED_EXPERT: "shared expert width"}


class RuleResult(NamedTuple):
    passed: bool
    value: Value | None
    text: str
    fault: Axis | None = None
    """The config's size to blame if no fix changes the config. With None, the design file is blamed."""


def min_speedup(case: Case, least: float) -> RuleResult:
    _require_drafter(case, "min_speedup")
    if failure := _no_speed(case):
        return failure
    speedup = _speed(case, "min_speedup").speedup
    passed = speedup >= least
    what = "The speedup of whole requests" if case.with_prefill else "The speedup"
    found = f"{what} is {_unambiguous(speedup, least)}× at D = {case.draft_length}"
    text = f"{found}, {_versus_minimum(passed)} {least:g}×."
    if not passed and case.setup.notes.has("typical-acceptance"):
        text += " It rests on a typical acceptance, which can change when specplan is upgraded."
    return RuleResult(passed, speedup, text)


def min_tile_utilization(case: Case, least: float) -> RuleResult:
    group = group_size(case.setup)
    if group is None:
        raise SpecplanError(
            "min_tile_utilization needs a tile, and this model has no attention. Remove the check."
        )
    if case.scenario.draft_length is None and not case.fault:
        _speed(case, "min_tile_utilization without a draft_length")
    kernel = case.setup.server.placement.kernel
    fill = tile_fill(kernel, group, case.verified_tokens)
    passed = fill.utilization >= least
    text = (
        f"G = {group} fills {fill.rows} of {fill.padded_rows} rows at D = {case.draft_length}: "
        f"a utilization of {_unambiguous(fill.utilization, least, 3)}, {_versus_minimum(passed)} {least:g}."
    )
    if not kernel.packs:
        text += (
            f" {kernel.name} does not pack the query heads that share a KV head into one tile. "
            "Another attention_backend may."
        )
    return RuleResult(passed, fill.utilization, text, Axis.KV_HEADS)


def max_time_per_token_ms(case: Case, most: float) -> RuleResult:
    if failure := _no_speed(case):
        return failure
    time_ms = _speed(case, "max_time_per_token_ms").time_per_token_s * 1e3
    passed = time_ms <= most
    text = (
        f"A token takes {_unambiguous(time_ms, most)} ms {_how(case)}, {_versus_maximum(passed)} {most:g} ms."
    )
    return RuleResult(passed, time_ms, text)


def min_tokens_per_s_per_gpu(case: Case, least: float) -> RuleResult:
    if failure := _no_speed(case, may_queue=True):
        return failure
    rate = _speed(case, "min_tokens_per_s_per_gpu").tokens_per_s_per_gpu
    passed = rate >= least
    found = f"On {_where(case)}, each GPU gives {_unambiguous(rate, least, 0)} tokens/s {_how(case)}"
    return RuleResult(passed, rate, f"{found}, {_versus_minimum(passed)} {least:g}.")


def fits_memory(case: Case, _: bool) -> RuleResult:
    memory, setup = case.memory, case.setup
    if not memory.kv_tokens and not memory.fits:
        weights = units.size(memory.weight_bytes + memory.drafter_bytes)
        found = (
            f"the weights take {weights} of each GPU's {units.size(memory.available_bytes)}: no cache fits"
        )
    else:
        needed = setup.sequences * setup.context
        found = f"the cache has room for {memory.kv_tokens:,} tokens, and the batch needs {needed:,}"
    return RuleResult(memory.fits, memory.fits, f"On {_where(case)}, {found}.")


def min_kv_tokens(case: Case, least: int) -> RuleResult:
    tokens = case.memory.kv_tokens
    passed = tokens >= least
    text = f"On {_where(case)}, the KV cache holds {tokens:,} tokens, {_versus_minimum(passed)} {least:,}."
    return RuleResult(passed, tokens, text)


def max_gpus(case: Case, most: int) -> RuleResult:
    if not case.memory.fits:
        return RuleResult(False, None, f"It needs more GPUs than it has. {fits_memory(case, True).text}")
    for_prefill = math.ceil(case.prefill_gpus) if case.scenario.disaggregated else 0
    count = case.gpus + for_prefill
    passed = count <= most
    found = f"It runs on {count} × {case.setup.profile.name}"
    if for_prefill:
        found += f" ({for_prefill} for prefill)"
    return RuleResult(passed, count, f"{found}, {_versus_maximum(passed)} {most}.")


def min_break_even_batch(case: Case, least: int) -> RuleResult:
    setup = _require_drafter(case, "min_break_even_batch")
    if failure := _no_speed(case, may_queue=True):
        return failure
    _speed(case, "min_break_even_batch")
    length = (
        case.draft_length or taken_lengths(setup.server)[0]
    )  # as `recommend` judges a plan not to speculate
    batch = explain.break_even_batch(setup, length)
    if batch is None and least > explain.SEARCHED_BATCHES:  # that search stopped too early
        batch = explain.break_even_batch(setup.with_load(batch=least), length)
    if batch is None:
        return RuleResult(
            True, None, f"D = {length} is faster than plain decoding at every batch up to {least} and beyond."
        )
    passed = batch >= least
    return RuleResult(
        passed,
        batch,
        f"D = {length} is slower than plain decoding from batch {batch}, {_versus_minimum(passed)} {least}.",
    )


def max_regression_percent(case: Case, most: float) -> RuleResult:
    stored = case.baseline
    assert stored is not None
    assert stored.time_per_token_s is not None
    if stored.gpus and stored.gpus != case.gpus:
        text = (
            f"The GPU count changed from {stored.gpus} in the baseline to {case.gpus}, so the times "
            "cannot be compared. If that is intended, save the baseline again."
        )
        return RuleResult(False, None, text)
    if stored.with_prefill and not case.with_prefill:
        raise SpecplanError(
            "The baseline's time includes prefill, and this scenario gives no request shape. Give "
            "output_tokens again, or save a new baseline."
        )
    if failure := _no_speed(case):
        return failure
    speed, then_s = _speed(case, "max_regression_percent"), stored.time_per_token_s
    time_s = speed.time_per_token_s if stored.with_prefill else speed.decoding_time_per_token_s
    percent = round(100 * (time_s / then_s - 1), 6) + 0.0  # the last bits differ between machines
    passed = percent <= most
    what = "Without prefill, a token" if case.with_prefill and not stored.with_prefill else "A token"
    text = (
        f"{what} takes {units.seconds(time_s)} against the baseline's {units.seconds(then_s)}: "
        f"{'+' if percent >= 0 else ''}{_unambiguous(percent, most, 1)}%, "
        f"{_versus_maximum(passed)} {most:g}%."
    )
    return RuleResult(passed, percent, text)


def _no_speed(case: Case, *, may_queue: bool = False) -> RuleResult | None:
    """The failure of any rule about speed, if the setup cannot run or its batch does not fit.

    With `may_queue`, room for one request is enough: the rest wait, and the throughput counts that.
    """
    if case.fault:
        return RuleResult(False, None, f"It has no speed, because it cannot run. {case.fault}")
    has_room = case.memory.kv_tokens >= case.setup.context * case.setup.load.streams
    if case.memory.fits or (may_queue and has_room):
        return None
    return RuleResult(
        False, None, f"It has no speed, because it does not fit. {fits_memory(case, True).text}"
    )


def _require_drafter(case: Case, rule: str) -> DraftingSetup:
    if not isinstance(case.setup, DraftingSetup):
        raise SpecplanError(f"{rule} needs a drafter to judge: add method or draft.")
    return case.setup


def _speed(case: Case, rule: str) -> Speed:
    if case.speed is None:
        raise SpecplanError(
            f"{rule} needs an acceptance, and none is published for "
            f"{_require_drafter(case, rule).drafter.method}: add alpha, accept_length or acceptance_from."
        )
    return case.speed


def _where(case: Case) -> str:
    return f"{case.gpus} × {case.setup.profile.name}"


def _how(case: Case) -> str:
    how = f"at D = {case.draft_length}" if case.setup.drafter else "without speculation"
    return f"{how}, prefill included" if case.with_prefill else how


def _unambiguous(value: float, limit: float, digits: int = 2) -> str:
    """Format `value` with enough digits that rounding does not move it onto or across the limit."""
    while digits < 9 and value != limit and (round(value, digits) - limit) * (value - limit) <= 0:
        digits += 1
    return f"{value:.{digits}f}"


def _versus_minimum(passed: bool) -> str:
    return "against a minimum of" if passed else "below the minimum of"


def _versus_maximum(passed: bool) -> str:
    return "against a maximum of" if passed else "above the maximum of"


class _Dimension(NamedTuple):
    name: str
    size: int
    gpus: int
    """How many GPUs it is divided among."""
    axis: Axis


def _attention_gpus(case: Case) -> int:
    """The GPUs that share each matrix other than the routed experts'."""
    return max(case.tp // case.scenario.attention_dp, 1)


def _widths(case: Case) -> Iterator[_Dimension]:
    tp, ep = case.tp, case.scenario.ep
    for block in case.target.blocks:
        if isinstance(block, Moe):
            yield _Dimension("expert width", block.expert_width, max(tp // ep, 1), Axis.INTERMEDIATE_SIZE)
        for matrix in block.matrices:
            if matrix.split == "inputs" and matrix.role in _WIDTHS:
                yield _Dimension(
                    _WIDTHS[matrix.role], matrix.inputs, _attention_gpus(case), Axis.INTERMEDIATE_SIZE
                )


def _dimensions(case: Case) -> list[_Dimension]:
    """The dimensions of the layers' matrices. The vocabulary is left out, because engines pad it."""
    model = case.target
    attention = (
        m for b in model.blocks if isinstance(b, Attention) for m in b.matrices if m.split == "inputs"
    )
    found = [
        _Dimension("hidden size", model.hidden_size, 1, Axis.HIDDEN_SIZE),
        *_widths(case),
        *(
            _Dimension("attention width", matrix.inputs, _attention_gpus(case), Axis.QUERY_HEADS)
            for matrix in attention
        ),
    ]
    return list(dict.fromkeys(found))


def dimensions_aligned(case: Case, multiple: int) -> RuleResult:
    ragged = [one for one in _dimensions(case) if one.size % (multiple * one.gpus)]
    if not ragged:
        return RuleResult(True, 0, f"The matrix sizes on each GPU are multiples of {multiple}.")
    sizes = " and the ".join(
        f"{one.name} is {one.size:,}"
        + (f" ({one.size / one.gpus:,g} on each of {one.gpus} GPUs)" if one.gpus > 1 else "")
        for one in ragged
    )
    return RuleResult(False, len(ragged), f"The {sizes}: not a multiple of {multiple}.", ragged[0].axis)


def divisible_by_tp(case: Case, _: bool) -> RuleResult:
    model, tp = case.target, case.tp
    if not case.plannable:
        tp = case.given_attention_tp
        block = next(
            b for b in model.blocks if isinstance(b, Attention) and not shards(b.query_heads, b.kv_heads, tp)
        )
        axis = Axis.QUERY_HEADS if block.query_heads % tp else Axis.KV_HEADS
        name = "tp" if tp == case.tp else "tp / attention_dp"
        text = f"{name} = {tp} does not divide {block.query_heads} query heads and {block.kv_heads} KV heads."
        return RuleResult(False, False, text, axis)
    for one in _widths(case):
        if one.size % one.gpus:
            return RuleResult(
                False, False, f"tp = {tp} does not divide the {one.name} of {one.size:,}.", one.axis
            )
    return RuleResult(True, True, f"The heads and MLP widths divide by tp = {tp}.")


def group_divides_tile(case: Case, _: bool) -> RuleResult:
    group, rows = group_size(case.setup), attention_tile(case.setup).rows
    if group is None:
        return RuleResult(True, None, "The model has no attention, and so no tile to divide.")
    # A group that fills several whole tiles needs no padding either.
    if rows % group == 0 or group % rows == 0:
        return RuleResult(
            True,
            group,
            f"G = {group} {'divides' if group <= rows else 'is a multiple of'} the tile of {rows} rows.",
        )
    return RuleResult(False, group, f"G = {group} does not divide the tile of {rows} rows.", Axis.QUERY_HEADS)


def shards(query_heads: int, kv_heads: int, tp: int) -> bool:
    return query_heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0)


@dataclass(frozen=True, slots=True)
class Rule:
    judge: Callable[[Case, Any], RuleResult]
    """Takes the scenario, and the limit that the design file gives the rule."""
    needs_plan: bool = True
    """False for a rule that reads only the model's sizes, and so can be judged whatever `tp` is."""
    trial_cost: float = 1
    """The work of judging it once, in predictions."""


RULES = {
    "min_speedup": Rule(min_speedup),
    "min_tile_utilization": Rule(min_tile_utilization),
    "max_time_per_token_ms": Rule(max_time_per_token_ms),
    "min_tokens_per_s_per_gpu": Rule(min_tokens_per_s_per_gpu),
    "fits_memory": Rule(fits_memory),
    "min_kv_tokens": Rule(min_kv_tokens),
    "max_gpus": Rule(max_gpus),
    "group_divides_tile": Rule(group_divides_tile),
    "dimensions_aligned": Rule(dimensions_aligned, needs_plan=False, trial_cost=0.2),
    "divisible_by_tp": Rule(divisible_by_tp, needs_plan=False),
    "min_break_even_batch": Rule(min_break_even_batch, trial_cost=3),
    "max_regression_percent": Rule(max_regression_percent),
}
