"""Find the nearest changes that make a failed rule pass, and give them as edits to the user's files.

A lever is one way to change a scenario, such as its heads or its batch. Each lever returns the smallest
change of its kind that passes, or None.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import groupby, islice, product

from specplan.checks.case import Case, Change
from specplan.checks.design_file import MEASURED_AT_A_LENGTH, DeclaredScenario
from specplan.checks.result import Edit, Fix, Value
from specplan.checks.rules import RULES, RuleResult, shards
from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.designs.buildable import unusual_sizes
from specplan.designs.experts import FOLLOWERS, ExpertSizer
from specplan.designs.search import mix_periods
from specplan.designs.settings import USUAL_TOLERANCE, Axis
from specplan.designs.template import MIX_AXES, Sizes, nearest_first, period_of, power_of_two
from specplan.models.fields import Fields

Passes = Callable[[Change], bool]
Lever = Callable[[Case, Passes], Change | None]

_MOST_TRIED = 40
_LONGEST_DRAFT = 128
# The common methods that have weights. Heads come before a whole draft model, which costs far more to train.
_TRAINED_METHODS = sorted(
    (method for method in Method if method.traits.common and method.traits.weights),
    key=lambda method: method.traits.weights == "model",
)
_MOST_FIXES = 2
_MOST_TRIALS = 500
"""Changes that are judged in one run before it stops searching. A count, so that every machine agrees."""


class Fixer:
    """Finds fixes for a run's failures. Once its trials are spent, it tries only a fix that worked before."""

    def __init__(self) -> None:
        self._trials = 0.0
        self._worked: dict[tuple[str, str], Change] = {}
        self.unsearched = 0
        """The failures that got no search of their own."""

    def fixes(
        self, declared: DeclaredScenario, case: Case, rule: str, result: RuleResult, passing: Collection[str]
    ) -> list[Fix]:
        """Prefer changes that keep the `passing` rules, then changes that break one, then a looser limit."""
        if self._trials >= _MOST_TRIALS:
            self.unsearched += 1
            known = self._worked.get((rule, case.source.location))
            if known and self._passes(declared, case, [rule, *passing], known):
                return [_fix(_edits(declared, case, known), _foreign(case, known))]
            return _looser_limit(declared, rule, result.value, "")
        levers = LEVERS[rule]
        if result.value is None and not case.memory.fits:  # the rule failed for lack of memory
            levers = LEVERS["fits_memory"]
        for kept, caveat in ((passing, ""), ((), ", which fails another check")):
            passes = partial(self._passes, declared, case, [rule, *kept])
            if changes := list(islice(filter(None, (lever(case, passes) for lever in levers)), _MOST_FIXES)):
                self._worked[rule, case.source.location] = changes[0]
                return [
                    _fix(_edits(declared, case, change), caveat + _foreign(case, change))
                    for change in changes
                ]
            if not passing:
                break
        return _looser_limit(
            declared, rule, result.value, ", since no nearby design or setting reaches the limit"
        )

    def _passes(self, declared: DeclaredScenario, case: Case, rules: list[str], change: Change) -> bool:
        """Whether all of `rules` pass after the change. The first of them is the one being fixed."""
        self._trials += RULES[rules[0]].trial_cost
        try:
            changed = case.changed(change)
            if not all(RULES[rule].judge(changed, declared.checks[rule]).passed for rule in rules):
                return False
            if not (case.plannable or changed.plannable):
                return True
            after = changed.speed  # planning also shows that the scenario is still a valid one
        except SpecplanError:
            return False
        if not case.plannable:
            return True
        if changed.gpus > case.gpus and "tp" not in change.settings:  # it would take more GPUs unannounced
            return False
        # A slower plain step also raises the speedup, and that is not a fix.
        before = case.usable_speed
        slower = before and after and after.time_per_token_s > before.time_per_token_s
        return not (rules[0] == "min_speedup" and slower)


def _edits(declared: DeclaredScenario, case: Case, change: Change) -> list[Edit]:
    source, edits = case.source, []
    fields = Fields(source.template.config, source.location)
    for name, new in source.template.values(change.sizes).items():
        key, line = source.place(name)
        implied = {source.template.keys[axis]: getattr(source.template.shape, axis) for axis in change.sizes}
        written = fields.given(name)
        if type(new) is int and written is not None:
            written = fields.optional(name)
        old = implied.get(name, written)
        edits.append(Edit(file=str(source.file or source.location), line=line, key=key, old=old, new=new))
    for key, new in change.settings.items():
        old = case.scenario.model_dump(mode="json", exclude_unset=True).get(key)
        edits.append(_in_design(declared, key, old, new))
    return edits


def _foreign(case: Case, change: Change) -> str:
    template = case.source.template
    family = template.model.model_type
    ignored = family and template.foreign & change.sizes.keys()
    return f", which transformers' {family} does not build" if ignored else ""


def _in_design(declared: DeclaredScenario, key: str, old: Value | None, new: Value) -> Edit:
    """The edit is made in the scenario's own section, so that other scenarios are not affected."""
    return Edit(file=str(declared.file), line=declared.line(key), key=declared.prefix + key, old=old, new=new)


def _fix(edits: list[Edit], caveat: str) -> Fix:
    def words(edit: Edit) -> str:
        key = re.sub(r"^scenarios\.\d+\.", "", edit.key)
        old, new = _written(edit.old), _written(edit.new)
        return (
            f"{key} to {new}"
            if edit.old is None or isinstance(edit.old, list)
            else f"{key} from {old} to {new}"
        )

    first = edits[0]
    place = f"{first.file}:{first.line}" if first.line else first.file
    return Fix(description=f"set {' and '.join(map(words, edits))} ({place}){caveat}", edits=edits)


def _written(value: Value | list[str] | None) -> str:
    """A long list is given as the pattern that it repeats."""
    if not isinstance(value, list):
        return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
    period = period_of(value)
    runs = ((len(list(run)), word) for word, run in groupby(value[:period]))
    pattern = ", ".join(f"{count} × {word}" if count > 1 else word for count, word in runs)
    return f"[{pattern}] repeated over {len(value)} layers" if period < len(value) else f"[{pattern}]"


def _looser_limit(declared: DeclaredScenario, rule: str, value: Value | None, why: str) -> list[Fix]:
    if not rule.startswith(("min_", "max_")) or not isinstance(value, int | float):
        return []
    rounded = math.floor if rule.startswith("min_") else math.ceil
    limit = value if isinstance(value, int) else rounded(value * 100) / 100
    edit = _in_design(declared, f"checks.{rule}", declared.checks[rule], limit)
    return [_fix([edit], why)] if limit else []


def _first(changes: Iterable[Change], passes: Passes) -> Change | None:
    return next(filter(passes, changes), None)


def _resized(case: Case, options: Iterable[Sizes], passes: Passes) -> Change | None:
    """The first of the sizes that passes, among those that someone would build."""
    buildable = (sizes for sizes in options if not unusual_sizes(case.source.template, sizes))
    return _first(map(Change, buildable), passes)


def _setting(key: str, values: Iterable[object], passes: Passes) -> Change | None:
    return _first((Change(settings={key: value}) for value in values), passes)


def _try_heads(case: Case, passes: Passes) -> Change | None:
    """Try other numbers of query or KV heads: one of the two before both, and small changes first."""
    template = case.source.template
    now = template.shape
    if Axis.QUERY_HEADS in template.rigid:
        return None
    queries = range((now.query_heads + 1) // 2, 2 * now.query_heads + 1)
    kv_counts = [now.kv_heads] if Axis.KV_HEADS in template.rigid else range(1, min(now.query_heads, 256) + 1)
    options = []
    for kv_heads in kv_counts:
        for query_heads in (
            queries[-queries.start % kv_heads :: kv_heads] if kv_heads != now.kv_heads else queries
        ):
            pairs = {Axis.KV_HEADS: kv_heads, Axis.QUERY_HEADS: query_heads}
            sizes = {axis: size for axis, size in pairs.items() if size != getattr(now, axis)}
            if sizes and template.allows(sizes) and shards(query_heads, kv_heads, case.given_attention_tp):
                options.append(sizes)
    return _resized(case, nearest_first(now, options), passes)


def _try_layer_mix(case: Case, passes: Passes) -> Change | None:
    """More windowed layers, or else more linear ones, the fewest that pass."""
    template = case.source.template
    options = (
        {axis: period}
        for axis in MIX_AXES
        if axis not in template.rigid
        for period in mix_periods(template.shape, axis)
        if period > 1
    )
    return _resized(case, options, passes)


def _try_latent_rank(case: Case, passes: Passes) -> Change | None:
    template = case.source.template
    if Axis.LATENT_RANK in template.rigid:
        return None
    return _resized(case, [{Axis.LATENT_RANK: power_of_two(template.shape.latent_rank - 1)}], passes)


def _try_experts(case: Case, passes: Passes) -> Change | None:
    """Coarser experts or a shared one at the same parameter counts, or else a lower top-k alone."""
    template = case.source.template
    if Axis.TOP_K in template.rigid:
        return None
    now = template.shape
    sizer = ExpertSizer(template, FOLLOWERS, (), USUAL_TOLERANCE, case.tp, case.scenario.ep)
    choices = [{Axis.TOP_K: top_k} for top_k in (now.top_k * 3 // 4, now.top_k // 2) if top_k]
    shared = [] if Axis.SHARED_EXPERTS in template.rigid else [{Axis.SHARED_EXPERTS: now.shared_experts + 1}]
    balanced = filter(None, (sizer.sizes(template.model, chosen) for chosen in (*choices, *shared)))
    return _resized(case, (*balanced, *choices), passes)


def _try_round_sizes(case: Case, passes: Passes) -> Change | None:
    """Round the hidden size and the MLP width to multiples of powers of two, the smallest change first."""
    template = case.source.template
    choices = []
    for axis in (Axis.HIDDEN_SIZE, Axis.INTERMEDIATE_SIZE):
        now: int = getattr(template.shape, axis)
        steps = {2**power * factor for power in range(10) for factor in (1, case.tp)}
        near = {(now // step + up) * step for step in steps for up in (0, 1)} - {0, now}
        choices.append([{}, *({axis: size} for size in near if axis not in template.rigid)])
    options = (hidden | width for hidden, width in product(*choices) if hidden or width)
    return _resized(case, nearest_first(template.shape, options), passes)


def _try_draft_length(case: Case, passes: Passes) -> Change | None:
    now = case.draft_length
    lengths = sorted(set(range(1, _LONGEST_DRAFT)) - {now}, key=lambda length: abs(length - now))
    # An acceptance that was measured at the old length stays a measurement at that length.
    scenario = case.scenario
    measured = any(getattr(scenario, key) for key in MEASURED_AT_A_LENGTH) and not scenario.accept_length_at
    pinned = {"accept_length_at": now} if measured and scenario.draft_length else {}
    return _first((Change(settings={"draft_length": n, **pinned}) for n in lengths[:_MOST_TRIED]), passes)


def _try_given_draft_length(case: Case, passes: Passes) -> Change | None:
    """Only a length that the file sets is worth changing: a recommended one is already the fastest."""
    return (
        _try_draft_length(case, passes)
        if case.scenario.draft_length is not None and case.setup.drafter
        else None
    )


def _try_method(case: Case, passes: Passes) -> Change | None:
    """Skipped if the file gives a drafter or an acceptance, since neither carries over to another method."""
    scenario = case.scenario
    if scenario.draft or scenario.acceptance_keys:
        return None
    return _setting("method", (one.value for one in _TRAINED_METHODS if one is not scenario.method), passes)


def _try_tp(case: Case, passes: Passes) -> Change | None:
    sizes = sorted({1, 2, 4, 8, 16} - {case.tp}, key=lambda size: abs(math.log(size / case.tp)))
    return _setting("tp", sizes, passes)


def _try_kv_dtype(case: Case, passes: Passes) -> Change | None:
    return _setting("kv_dtype", [Dtype.FP8.value], passes)


def _try_weight_dtype(case: Case, passes: Passes) -> Change | None:
    return _setting("weight_dtype", [Dtype.FP8.value, Dtype.INT4.value], passes)


def _try_batch(case: Case, passes: Passes) -> Change | None:
    return _largest("batch", case.setup.batch, passes)


def _try_context(case: Case, passes: Passes) -> Change | None:
    """Skipped if the context follows from the prompt, which a shorter context would only contradict."""
    return None if case.setup.load.prompt_tokens else _largest("context", case.setup.context, passes)


def _try_larger_batch(case: Case, passes: Passes) -> Change | None:
    return _setting("batch", (case.setup.batch * factor for factor in (2, 4, 8)), passes)


def _largest(key: str, failing: int, passes: Passes) -> Change | None:
    """The largest value of `key` that passes: halve until one does, then bisect."""
    passing = failing // 2
    while passing and not passes(Change(settings={key: passing})):
        failing, passing = passing, passing // 2
    while passing and failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (middle, failing) if passes(Change(settings={key: middle})) else (passing, middle)
    return Change(settings={key: passing}) if passing else None


_LIGHTER_LOAD = (_try_batch, _try_context)
_SMALLER_CACHE = (_try_latent_rank, _try_layer_mix, _try_heads)
_CHEAPER = (
    _try_given_draft_length,
    _try_kv_dtype,
    *_SMALLER_CACHE,
    _try_experts,
    _try_method,
    _try_weight_dtype,
)
_FASTER = (*_CHEAPER, _try_tp, *_LIGHTER_LOAD)

LEVERS: dict[str, tuple[Lever, ...]] = {
    "min_speedup": (_try_given_draft_length, _try_heads, _try_experts, _try_method, _try_batch, _try_tp),
    "min_tile_utilization": (_try_heads, _try_draft_length),
    "max_time_per_token_ms": _FASTER,
    "min_tokens_per_s_per_gpu": (*_CHEAPER, _try_tp, _try_larger_batch),
    "min_kv_tokens": (_try_kv_dtype, *_SMALLER_CACHE, _try_weight_dtype, _try_tp),
    "max_gpus": (_try_tp, _try_kv_dtype, *_SMALLER_CACHE, _try_weight_dtype, *_LIGHTER_LOAD),
    "fits_memory": (_try_tp, _try_kv_dtype, *_LIGHTER_LOAD, _try_weight_dtype, *_SMALLER_CACHE),
    "group_divides_tile": (_try_heads, _try_tp),
    "dimensions_aligned": (_try_round_sizes, _try_heads, _try_tp),
    "divisible_by_tp": (_try_heads, _try_round_sizes, _try_tp),
    "min_break_even_batch": (_try_draft_length, _try_method),
    "max_regression_percent": _FASTER,
}
"""What to try when each rule fails, the least drastic first."""
