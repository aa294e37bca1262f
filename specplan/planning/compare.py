"""Rank drafters and GPUs for one target."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field, model_validator

from specplan.core import units
from specplan.core.deployment import ReadSources
from specplan.core.errors import SpecplanError
from specplan.core.keywords import takes
from specplan.core.methods import METHOD_SETTINGS, Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes, Severity
from specplan.core.records import Record, Result
from specplan.core.rows import Row
from specplan.core.setting_types import Count, as_list
from specplan.core.settings import Scenario
from specplan.engines.default import choose_engine
from specplan.engines.limits import has_method
from specplan.engines.plan import EngineSettings
from specplan.hardware.local import find_gpu
from specplan.models.architecture import Architecture
from specplan.models.reader import read_target
from specplan.planning import caveats, explain, training
from specplan.planning.engine_settings import settings_at
from specplan.planning.influence import influence
from specplan.planning.recommendation import (
    Interval,
    Working,
    as_decode_speedup,
    is_version_1,
    without_speeds,
)
from specplan.planning.training import Training
from specplan.setup.desktop import is_desktop
from specplan.setup.drafter import suits
from specplan.setup.inputs import Inputs, read_inputs, with_deployment
from specplan.setup.resolve import deploy, each_drafter
from specplan.setup.setup import DraftingSetup
from specplan.speculation.lengths import taken_lengths
from specplan.speculation.prediction import Prediction
from specplan.speculation.round import at

LISTED = ("draft", "method", "gpu")
_USUAL_LENGTH = 3  # where acceptance is unknown or the plan is 0, the length whose break-even is shown


class CompareSettings(Scenario):
    training_tokens: Count | None = Field(
        None,
        ge=1,
        le=10**15,
        description=(
            "Tokens to train each drafter on, such as 2e9. Default: 3e12 for a draft model, 5e9 for a head."
        ),
    )


class Entry(Record):
    method: Method
    draft: str | None
    """The drafter's hub id or name. None for the method's usual shape."""
    gpu: str
    gpus: int | None = None
    draft_length: int
    p_min: float = 0.0
    accept_length: float | None
    speedup: float | None
    speedup_range: Interval | None
    decode_speedup: float | None
    decode_speedup_range: Interval | None
    chat_speedup: float | None = None
    """All as in `recommend`."""
    tokens_per_s_per_user: float | None
    baseline_tokens_per_s_per_user: float | None
    """Each is None for a server that cannot carry the arrivals. So are the speedups, if either cannot."""
    max_requests_per_s: float | None = None
    baseline_max_requests_per_s: float | None = None
    """Under arrivals, the greatest rate that each carries."""
    overloaded: bool = False
    break_even_accept_length: float
    break_even_at: int
    """The draft length that the break-even is for: the plan's, unless that is 0."""
    fits: bool
    matches: bool
    """False for a drafter that was made for another model, or that the engine would refuse."""
    hypothetical: bool = False
    """The method needs layers that the model does not have."""
    acceptance_guessed: bool = False
    training: Training | None

    @property
    def runs(self) -> bool:
        return self.fits and self.matches and not self.overloaded


class Comparison(Result):
    schema_version: int = 2
    entries: list[Entry]
    """Fastest first. Last come the hypothetical ones, those with no speedup, and those that do not fit."""
    engine_settings: EngineSettings | None = None
    working: Working | None = None
    """Both are for the first entry."""
    model: str
    engine: EngineName | None = None
    tp: int
    batch: int
    requests_per_s: float | None = None
    """In place of `batch`."""
    context: int
    with_prefill: bool
    """The load has a shape, so that speeds are of whole requests."""
    assumptions: list[str]
    warnings: list[str]

    @property
    def failure(self) -> str | None:
        return None if any(one.runs for one in self.entries) else "None of these setups runs."

    def _table(self, data: Row) -> list[Row]:
        return [one if one["fits"] and one["matches"] else without_speeds(one) for one in data["entries"]]

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        """There `speedup` was that of decoding alone, and only an assumption told of a request's shape."""
        if not is_version_1(data) or not isinstance(data.get("entries"), list):
            return data
        loaded = "Speedups are of decoding alone" in str(data.get("assumptions"))
        entries = [as_decode_speedup(entry, keep=not loaded) for entry in data["entries"]]
        return data | {"entries": entries, "with_prefill": loaded, "schema_version": 2}


@takes(CompareSettings, listed=LISTED)
def compare(**settings: Any) -> Comparison:
    """Rank every pairing of `draft` (or else `method`) and `gpu`, each of which may be a list.

    With no drafter and no method, it takes the model's published drafters, or else every method's usual one.

    Example:
        ranking = specplan.compare(model="examples/qwen3-32b.json", gpu=["h100", "h200"])
        print(ranking.entries[0].method, ranking.entries[0].gpu)
    """
    is_open = not any(as_list(settings.get(key)) for key in ("draft", "method", "acceptance_from"))
    settings = with_deployment(settings)
    drafts, methods, gpus = (as_list(settings.pop(key, None)) for key in LISTED)
    if max(len(drafts), len(methods)) != 1 and (own := _guess_running(settings, gpus)) and is_open:
        drafts, methods = as_list(own.scenario.draft), [own.drafter.method]
    shared = CompareSettings.parse(settings)
    if shared.draft_length == 0:
        raise SpecplanError(
            "At draft_length 0 no drafter runs, so there is nothing to compare: leave it out."
        )
    target = read_target(shared.model, shared.engine)
    scenarios = [
        CompareSettings.parse({**settings, "draft": draft, "method": method, "gpu": gpu})
        for gpu in gpus or [None]
        for draft, method in _drafters(
            drafts, methods, CompareSettings.parse(settings | {"gpu": gpu}), target
        )
    ]
    scenarios = _with_own_settings(list(dict.fromkeys(scenarios)))
    inputs = _with_own_acceptance(_in_one_type(scenarios, target))
    if drafts or methods:
        resolved = [deploy(one, needs_method=True) for one in inputs]
        if is_open:
            rivals = [rival for one in inputs for rival in _beside_running(one)]
            resolved += _worth_listing(rivals, shared.draft_length)
    else:
        resolved = _each_that_runs(inputs) or each_drafter(inputs[0])  # which says why none does
    if not resolved:
        raise SpecplanError(
            f"No published drafter for {target.name} runs with these settings. Give --method."
        )

    notes, tp = Notes(), max(setup.layout.tp for setup in resolved)
    if shared.tp is None and any(setup.layout.tp < tp for setup in resolved):
        notes.assume("tp", f"Tensor parallelism: {tp}, the least that serves every entry (--tp).")
        resolved = [
            one if one.layout.gpus >= tp else deploy(one.inputs.changed(tp=tp), needs_method=True)
            for one in resolved
        ]
    if not drafts and not methods:
        resolved = _worth_listing(resolved, shared.draft_length)
    predictions, entries = [], []
    for setup in resolved:
        length, prediction = setup.choose(also=taken_lengths(setup.server, _USUAL_LENGTH))
        predictions.append(prediction)
        entries.append(_entry(setup, prediction, length, shared.training_tokens, notes))
    for key in ("draft", "gpu"):
        entries = _told_apart(entries, key, [getattr(setup.scenario, key) for setup in resolved])
    _note_shared(resolved, entries, shared, notes)
    if any(entry.method is Method.MTP for entry in entries):
        notes = notes.without("eagle-or-mtp")
    # Ranked by the time of a whole request, so that one GPU's entries follow their speedups.
    request_s = [
        at(prediction.served.request_s, prediction.lengths.index(entry.draft_length))
        for entry, prediction in zip(entries, predictions, strict=True)
    ]
    ranked = sorted(
        entries,
        key=lambda one: (
            not one.matches,
            not one.fits,
            one.accept_length is None,
            one.overloaded,
            one.hypothetical,
            -(one.max_requests_per_s or 0) * one.overloaded,
            request_s[entries.index(one)] if one.accept_length else 0,
        ),
    )
    best, length = ranked[0], ranked[0].draft_length
    first, prediction = resolved[entries.index(best)], predictions[entries.index(best)]
    caveats.note_plan(first, length, notes)
    caveats.note_unknown_load(first, notes)
    if best.fits:
        caveats.note_arrivals(first, prediction, length, notes)
    # What is assumed of another entry cannot move this one.
    others = {note for setup in resolved for note in setup.notes} - set(first.notes)
    moves = influence(first, prediction, length, on_speed=False)
    leading = caveats.leading_first(Notes(note for note in notes if note not in others), moves)
    leading.extend(notes.without("drafter-choice"))
    return Comparison(
        entries=ranked,
        engine_settings=settings_at(first, prediction, length) if best.runs else None,
        working=explain.working(first, prediction, length) if best.runs else None,
        model=target.name,
        engine=first.engine,
        tp=tp,
        batch=resolved[0].batch,
        requests_per_s=shared.requests_per_s,
        context=resolved[0].context,
        with_prefill=resolved[0].load.has_shape,
        assumptions=leading.assumptions,
        warnings=notes.warnings,
    )


def _guess_running(settings: dict[str, Any], gpus: list[Any]) -> DraftingSetup | None:
    """Metrics show drafts but not their method. It is settled as `recommend` does, and written in `settings`.

    Otherwise every entry would be taken for the running drafter, and get its acceptance and its times.
    """
    scenario = CompareSettings.parse(settings | {"gpu": next(iter(gpus), None)})
    deployed = scenario.deployed
    if not (deployed and (now := deployed.speculation) and now.drafts and now.method is None):
        return None
    own = deploy(read_inputs(scenario, published=True), needs_method=True)
    guess = [note for note in own.notes if note.key == "method"]
    settings["deployment"] = sources = ReadSources(scenario.deployment)
    sources.deployment = replace(
        deployed, speculation=now._replace(method=own.drafter.method), notes=[*deployed.notes, *guess]
    )
    return own


def _beside_running(own: Inputs) -> list[DraftingSetup]:
    """The other methods, on a server whose deployment names a drafter."""
    deployed = own.scenario.deployed
    assert deployed
    sources = ReadSources(own.scenario.deployment)
    sources.deployment = replace(deployed, keeps_drafter=False)
    unset = dict.fromkeys({"draft", "draft_dtype", "tree_tokens"} - deployed.given)
    shared = own.scenario.model_copy(update={**unset, "deployment": sources})
    others = (
        read_inputs(shared.model_copy(update={"method": method}), target=own.target, published=True)
        for method in _possible_methods(shared, own.target)
        if method is not own.scenario.method
    )
    return _each_that_runs(others)


def _each_that_runs(methods: Iterable[Inputs]) -> list[DraftingSetup]:
    """Nobody named these methods, so one that the engine refuses with the other settings is left out."""
    setups = []
    for inputs in methods:
        with suppress(SpecplanError):
            setups += each_drafter(inputs)
    return setups


def _worth_listing(setups: list[DraftingSetup], length: int | None) -> list[DraftingSetup]:
    """Of methods that nobody named, those that take the length and, on a GPU where any does, that start."""
    setups = [one for one in setups if not length or length in taken_lengths(one.server, length)]
    started = {one.scenario.gpu for one in setups if not one.obstacle}
    return [one for one in setups if not one.obstacle or one.scenario.gpu not in started]


def _in_one_type(scenarios: list[CompareSettings], target: Architecture) -> list[Inputs]:
    """If some desktops would run a GGUF file, all do. Beside a data centre's card, none is made to."""
    inputs = [read_inputs(one, target=target, published=True) for one in scenarios]
    types = [one.scenario.weight_dtype for one in inputs]
    if all(types) or not any(types):
        return inputs
    if all(is_desktop(one.profile) for one in inputs):
        usual = next(filter(None, types))
        return [one if one.scenario.weight_dtype else one.changed(weight_dtype=usual) for one in inputs]
    return [read_inputs(one, target=target, published=True, one_card=False) for one in scenarios]


def _with_own_acceptance(inputs: list[Inputs]) -> list[Inputs]:
    """What was measured with one of the methods says nothing of the others."""
    measured = inputs[0].acceptance
    known = {one.method for one in (measured, *measured.others)} - {None, Method.EAGLE} if measured else set()
    if not any(one.scenario.method in known for one in inputs):
        return inputs
    return [one if one.scenario.method in (None, *known) else replace(one, acceptance=None) for one in inputs]


def _with_own_settings(scenarios: list[CompareSettings]) -> list[CompareSettings]:
    """A setting of one method is kept from the other entries, which would warn that it does nothing."""
    for key, owner in METHOD_SETTINGS.items():
        if any(one.method is owner for one in scenarios):
            scenarios = [
                one if one.method is owner else one.model_copy(update={key: None}) for one in scenarios
            ]
    return scenarios


def _told_apart(entries: list[Entry], key: str, locations: list[str | None]) -> list[Entry]:
    """Where two files share a name, as a fitted profile and its shipped one do, each is named as given."""
    pairs = list(zip(entries, locations, strict=True))
    names = Counter(name for name, _ in {(getattr(entry, key), location) for entry, location in pairs})
    return [
        entry.model_copy(update={key: location}) if names[getattr(entry, key)] > 1 else entry
        for entry, location in pairs
    ]


def _drafters(
    drafts: list[Any], methods: list[Any], shared: Scenario, target: Architecture
) -> list[tuple[Any, Any]]:
    """Pairs of a drafter and a method. One method applies to every drafter; as many are paired in order."""
    if not drafts:
        return [(None, method) for method in methods or _possible_methods(shared, target)]
    if len(methods) not in (0, 1, len(drafts)):
        raise SpecplanError(
            f"There are {len(methods)} methods, and the number of drafters is {len(drafts)}: "
            "give one --method for all of them, one for each, or none."
        )
    return list(zip(drafts, (methods or [None]) * len(drafts), strict=False))


def _possible_methods(shared: Scenario, target: Architecture) -> list[Method]:
    tree, engine = (
        shared.tree_tokens is not None,
        choose_engine(shared, target, find_gpu(shared.gpu)[0], Notes()),
    )
    methods = [
        method
        for method in Method
        if (method.traits.trees or not tree)
        and has_method(engine, method, tree=tree)
        and suits(method, target)
    ]
    if not methods:
        raise SpecplanError(f"{engine} verifies no trees: leave out tree_tokens (--tree-tokens).")
    return methods


def _entry(
    setup: DraftingSetup, prediction: Prediction, length: int, training_tokens: int | None, notes: Notes
) -> Entry:
    even_at = length or min(prediction.lengths[1:], key=lambda one: abs(one - _USUAL_LENGTH), default=0)
    plan, even = explain.candidates(prediction, [length, even_at])
    index, token_s = prediction.lengths.index(length), prediction.served.time_per_token_s
    memory = explain.memory(setup, prediction, length)
    notes.extend(note for note in setup.notes.without("hypothetical") if note.severity is Severity.WARNING)
    if not memory.baseline_kv_tokens or memory.host_bytes:
        plain = setup.without_drafter()
        caveats.note_memory(plain, explain.memory(plain, plain.predict([]), 0), notes)
    # At a given rate both serve the same tokens, so a drafter saves only in the rate that it could carry.
    per_gpu, carried = prediction.tokens_per_s_per_gpu, prediction.carried
    per_gpu = per_gpu / np.minimum(prediction.served.utilization, 1) if prediction.arrivals else per_gpu
    saved_gpu_s = 1 / per_gpu[0] - 1 / per_gpu[index]
    return Entry(
        method=setup.drafter.method,
        draft=setup.spec.draft.name if setup.spec.draft else None,
        gpu=setup.profile.name,
        gpus=setup.layout.gpus,
        draft_length=length,
        p_min=setup.server.p_min if length else 0,
        accept_length=plan.accept_length,
        speedup=plan.speedup,
        speedup_range=plan.speedup_range,
        decode_speedup=plan.decode_speedup,
        decode_speedup_range=plan.decode_speedup_range,
        chat_speedup=explain.chat_speedup(setup, length),
        tokens_per_s_per_user=1 / token_s[index] if plan.accept_length and carried[index] else None,
        baseline_tokens_per_s_per_user=1 / token_s[0] if carried[0] else None,
        max_requests_per_s=explain.most_requests_per_s(prediction, length),
        baseline_max_requests_per_s=explain.most_requests_per_s(prediction, 0),
        overloaded=not carried[index if plan.accept_length else 0],
        break_even_accept_length=even.break_even_accept_length,
        break_even_at=even_at,
        fits=memory.fits,
        matches=setup.obstacle is None,
        hypothetical=bool(setup.drafter.hypothetical),
        acceptance_guessed=bool(setup.expectation and setup.expectation.guessed),
        training=training.training(setup, training_tokens, float(saved_gpu_s)),
    )


def _note_shared(
    setups: list[DraftingSetup], entries: list[Entry], shared: CompareSettings, notes: Notes
) -> None:
    """Every entry's assumptions, with those about acceptance said once."""
    if any(setup.notes.has("typical-acceptance") for setup in setups):
        given = dict.fromkeys(
            one.draft or one.method for one in entries if one.accept_length and not one.acceptance_guessed
        )
        but = f", but for {' and '.join(given)}," if given and shared.acceptance_from else ""
        notes.assume(
            "compared-acceptance",
            f"Acceptance{but} is typical of each method's published results, moved a little by a drafter's "
            "own. `specplan acceptance` measures it on your prompts.",
        )
    for setup in setups:
        notes.extend(setup.notes.without("typical-acceptance", "hypothetical"))
    if any(entry.training for entry in entries):
        usual = (
            f"{units.count(training.DRAFT_MODEL_TOKENS)} tokens for a draft model and "
            f"{units.count(training.HEAD_TOKENS)} for a head"
        )
        tokens = f"{units.count(shared.training_tokens)} tokens" if shared.training_tokens else usual
        notes.assume(
            "training",
            f"Training takes {tokens} (--training-tokens), at {training.UTILIZATION:.0%} of the GPU's "
            "16-bit rate. A head also needs the target's forward pass on each token.",
        )
