"""Which draft length: the best predicted speedup or, for a model alone, the most that the hardware suits."""

from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.inline_config import InlineConfig
from specplan.core.keywords import takes
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.engines.table import get_engine
from specplan.planning import caveats, explain
from specplan.planning.ceiling import ceiling, hardware_reason, ridge_for, tile_for
from specplan.planning.engine_settings import settings_at
from specplan.planning.influence import influence
from specplan.planning.recommendation import Finding, MethodGain, Recommendation
from specplan.planning.roofline import roofline
from specplan.planning.sources import sources
from specplan.setup.inputs import read_inputs, with_deployment
from specplan.setup.resolve import deploy
from specplan.setup.setup import Setup
from specplan.speculation.lengths import taken_lengths
from specplan.speculation.prediction import Prediction

_FEWEST_SHOWN = 16
_LONGEST_TILE_SHOWN = 32


@takes(Scenario)
def recommend(**settings: Any) -> Recommendation:
    """The draft length for one model, GPU and load.

    With a model alone it is the hardware's ceiling. With a drafter, a method or an acceptance, it is the
    length with the best predicted speedup.

    Example:
        plan = specplan.recommend(model="examples/qwen3-32b.json", method="eagle3", gpu="h200", batch=8)
        print(plan.draft_length, plan.speedup, plan.speedup_range)
    """
    return recommend_for(deploy(read_inputs(Scenario.parse(with_deployment(settings)), published=True)))


def recommend_for(setup: Setup) -> Recommendation:
    scenario, drafter = setup.scenario, setup.drafter
    if setup.load.requests_per_s and not drafter:
        setup = explain.settled(setup, setup.predict([]), 0)
    if drafter:
        length, prediction = setup.choose(also=taken_lengths(setup.server, _LONGEST_TILE_SHOWN + 1))
    else:
        length, prediction = _longest_suited(setup)
    setup = explain.settled(setup, prediction, length)
    index, ridge = prediction.lengths.index(length), ridge_for(setup)
    tile, memory = (
        tile_for(setup, round(prediction.verified[index])),
        explain.memory(setup, prediction, length),
    )

    shown = [length]
    if scenario.draft_length is None:
        last = max(length + 4, min((tile.draft_length or 0) + 2, _LONGEST_TILE_SHOWN + 1), _FEWEST_SHOWN)
        shown = [one for one in prediction.lengths if one <= last]
    candidates = explain.candidates(prediction, shown)
    chosen = candidates[shown.index(length)]

    notes = setup.notes.copy()
    caveats.note_memory(setup, memory, notes, chosen.verified_tokens)
    caveats.note_plan(setup, length, notes)
    caveats.note_unknown_load(setup, notes)
    caveats.note_tile(setup, tile, notes)
    if memory.fits:
        caveats.note_slower_requests(chosen, notes)
        caveats.note_arrivals(setup, prediction, length, notes)
    moves = influence(setup, prediction, length, on_speed=not drafter)

    findings: list[Finding] = []
    current = measured = None
    if scenario.deployed or setup.spec.timed:
        from specplan.planning import current as running

        (current, findings, notes), measured = running.assess(setup, notes), running.measured(setup)

    drafting = length or next(iter(prediction.lengths[1:]), 0)
    exported = settings_at(setup, prediction, length) if memory.fits else None
    return Recommendation(
        draft_length=length,
        p_min=setup.server.p_min if length else 0,
        basis="speedup" if drafter else "hardware",
        reason=(
            explain.speedup_reason(setup, prediction, length)
            if drafter
            else hardware_reason(setup, tile, ridge, length)
        ),
        speedup=chosen.speedup,
        speedup_range=chosen.speedup_range,
        decode_speedup=chosen.decode_speedup,
        decode_speedup_range=chosen.decode_speedup_range,
        chat_speedup=explain.chat_speedup(setup, length),
        baseline_step_s=float(prediction.round_s[0]),
        tile=tile,
        ridge=ridge,
        roofline=roofline(setup, round(prediction.verified[prediction.lengths.index(drafting)])),
        candidates=candidates,
        breakdown=explain.breakdown(prediction, length),
        baseline_breakdown=explain.breakdown(prediction, 0),
        break_even_batch=explain.break_even_batch(setup, drafting)
        if setup.expectation and drafting and not prediction.arrivals
        else None,
        memory=memory,
        method=drafter.method if drafter else None,
        draft=draft_location(setup),
        drafter=drafter.description if drafter else None,
        acceptance=explain.acceptance(setup.expectation, length) if setup.expectation else None,
        hypothetical=bool(drafter and drafter.hypothetical),
        obstacle=setup.obstacle,
        methods=[] if drafter else _method_gains(setup, notes),
        end_to_end=explain.end_to_end(setup, prediction, chosen),
        traffic=setup.inputs.traffic,
        current=current,
        findings=findings,
        measured=measured,
        engine_settings=exported,
        diff=exported.diff if exported else None,
        bench_command=_bench_command(setup),
        bench_first=bool(drafter and setup.server.cliffs),
        model=setup.target.name,
        gpu=setup.profile.name,
        gpus=setup.layout.gpus,
        tp=setup.layout.tp,
        scenario=setup.settings(),
        sources=sources(setup),
        assumptions=caveats.leading_first(notes, moves).assumptions,
        warnings=notes.warnings,
    )


def draft_location(setup: Setup) -> str | None:
    """The hub id or the path of the drafter that was costed."""
    draft, drafter = setup.scenario.draft, setup.drafter
    return (
        draft if drafter and drafter.method.traits.weights and not isinstance(draft, InlineConfig) else None
    )


def _bench_command(setup: Setup) -> str | None:
    command = get_engine(setup.engine).bench_command
    if command is None or setup.profile.pass_curves:
        return None
    return command(setup.scenario, setup.server, setup.sequences, setup.context)


def _longest_suited(setup: Setup) -> tuple[int, Prediction]:
    if setup.scenario.tree_tokens:
        raise SpecplanError(
            "A tree's shape comes from its drafter's acceptance: give --method or --draft too."
        )
    length = setup.scenario.draft_length
    prediction = setup.predict([*range(_LONGEST_TILE_SHOWN + 2), length or 0])
    if length is None:
        length = ceiling(setup, prediction)
    return length, prediction if length in prediction.lengths else setup.predict(
        [*prediction.lengths, length]
    )


def _method_gains(setup: Setup, notes: Notes) -> list[MethodGain]:
    """What `recommend` gives with each method, on as many GPUs as that method needs.

    For a listed model these are the methods whose drafter exists, fastest first.
    """
    from specplan.setup.published import available_methods, identity_of, is_from_third_party

    gains, listed = [], identity_of(setup.inputs).target is not None
    for method in available_methods(setup.inputs, setup.engine):
        try:
            drafting = deploy(setup.inputs.changed(method=method, draft_length=None), needs_method=True)
        except SpecplanError:
            continue  # the engine refuses this method with the scenario's other settings
        if drafting.expectation is None or (listed and drafting.assumes_drafter):
            continue
        if setup.load.streams > 1:  # what is typical of text does not hold for such a load
            notes.extend(note for note in drafting.notes if note.key == "image-acceptance")
        length, prediction = drafting.choose()
        index = prediction.lengths.index(length)
        (one,) = explain.candidates(prediction, [length])
        gain = MethodGain(
            method=method,
            draft=draft_location(drafting),
            assumed=drafting.assumes_drafter,
            third_party=is_from_third_party(drafting.inputs),
            draft_length=length,
            p_min=drafting.server.p_min if length else 0,
            accept_length=one.accept_length,
            speedup=one.speedup,
            speedup_range=one.speedup_range,
            decode_speedup=one.decode_speedup,
            decode_speedup_range=one.decode_speedup_range,
            chat_speedup=explain.chat_speedup(drafting, length),
            tp=drafting.layout.tp,
            gpus=drafting.layout.gpus,
            fits=prediction.fits_with_drafter[index],
            max_requests_per_s=explain.most_requests_per_s(prediction, length),
        )
        gains.append(gain)
    return sorted(gains, key=lambda gain: (not gain.fits, -(gain.speedup or 0))) if listed else gains
