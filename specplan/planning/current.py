"""How a server that already speculates is doing, and what may be holding it back."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf, log

import numpy as np

from specplan.core import units
from specplan.core.activity import Activity
from specplan.core.errors import SpecplanError
from specplan.core.names import Origin
from specplan.core.notes import Notes, Severity
from specplan.core.settings import MAX_BATCH
from specplan.engines.readers.meter import CLEAR_FALL
from specplan.planning import caveats, explain
from specplan.planning.recommendation import Current, Finding, Measured
from specplan.setup.measured import running_length, with_running_drafter
from specplan.setup.observed import runs_now
from specplan.setup.resolve import WORTH_A_CHAIN, deploy, guess_at, listed_id
from specplan.setup.setup import Setup
from specplan.setup.typical import reach_of
from specplan.speculation.prediction import Prediction, predict
from specplan.speculation.typical import USUAL_TRAINED_CONTEXT

Found = tuple[float, str, str]
"""What it costs, as a log ratio of speeds, then the key and the text."""

_WORTH_SAYING = 1.03
_FAR_BELOW = 0.75
"""Of the published drafts accepted in a round. Runs of one drafter on one task differ by less."""
_USUAL_FALLBACK = log(1.15)
"""Only ranks a fallback whose cost we cannot predict. Public reports put lost graphs near this."""
_ENOUGH_ROUNDS = 100
_FULL_CACHE = 0.9


def measured(setup: Setup) -> Measured | None:
    if (timed := setup.spec.timed) is None:
        return None
    first_token_s = setup.inputs.activity.time_to_first_token_s if setup.inputs.activity else None
    return Measured(
        source=timed.source,
        per=timed.kind,
        time_s=timed.measured_s,
        predicted_s=timed.predicted_s,
        batch=timed.batch,
        draft_length=timed.draft_length,
        gave_load=timed.gave_load,
        explained=not timed.error,
        time_to_first_token_s=first_token_s,
        predicted_time_to_first_token_s=first_token_s and timed.predicted_first_token_s,
    )


def assess(planned: Setup, notes: Notes) -> tuple[Current | None, list[Finding], Notes]:
    """The server's own drafter under the plan's load, and the notes that the findings do not repeat."""
    now = planned.scenario.deployed and planned.scenario.deployed.speculation
    if not (now and now.drafts):
        return None, [], notes
    setup: Setup | None = planned
    differs = (now.tree_tokens and not planned.server.tree_tokens) or (
        planned.server.lookup and not now.stacks_lookup
    )
    is_replaced = not (runs_now(planned.inputs, now) and planned.drafter)
    if differs or is_replaced:
        setup = _with_own_drafter(planned)
    setup = setup and setup.with_gate(now.p_min or (setup.expectation and setup.expectation.p_min) or 0)
    length = running_length(setup, now) if setup else now.draft_length
    named = planned.drafter and (planned.scenario.method or planned.scenario.draft)
    method = now.method or (planned.drafter.method if planned.drafter and named else None)
    p_min = setup.server.p_min if setup else now.p_min or 0
    current = Current(method=method, draft=now.draft, draft_length=length or 0, p_min=p_min, speedup=None)
    if not (setup and setup.expectation and (length or now.schedule)):
        return current, [], notes
    prediction = setup.search(also=[length or 0])
    index, best = prediction.lengths.index(length or 0), int(prediction.best())
    if not prediction.room[index]:
        return current, [], notes
    (chosen,) = explain.candidates(prediction, [prediction.lengths[index]])
    current = current.model_copy(
        update={
            "speedup": chosen.speedup,
            "speedup_range": chosen.speedup_range,
            "is_replaced": is_replaced,
            "best_draft_length": prediction.lengths[best],
            "break_even_batch": explain.break_even_batch(setup, length) if length else None,
        }
    )
    if chosen.speedup is None:  # a server is overloaded, so the findings are weighed at a fixed batch
        setup = setup.with_load(requests_per_s=None)
        prediction = setup.search(also=[length or 0])
    server = _Server(setup, prediction, index, current)
    found = sorted(server.findings(), key=lambda one: -one[0])
    if setup.notes is planned.notes:
        notes = notes.without(*server.repeated_notes)
    return current, [Finding(key=key, text=text) for _, key, text in found], notes


def _with_own_drafter(planned: Setup) -> Setup | None:
    try:
        setup = deploy(with_running_drafter(planned.inputs), needs_method=True)
    except SpecplanError:
        return None
    return replace(setup, load=planned.load)


class _Server:
    """The running server at its own length. A finding costs the speed that its remedy would bring back."""

    def __init__(self, setup: Setup, prediction: Prediction, index: int, current: Current) -> None:
        self.setup, self.prediction, self.index, self.current = setup, prediction, index, current
        self.length, self.speedup = prediction.lengths[index], float(prediction.speedup[index])
        self.activity = setup.inputs.activity or Activity(source="")
        self.repeated_notes: list[str] = []

    def findings(self) -> Iterator[Found]:
        """Until a fault is mended, nothing can be said of the length or the load."""
        if not self.length:
            return
        fault = list(self._setup_fault())
        yield from (*self._context(), *fault, *self._memory(), *self._hits())
        yield from (*self._fallbacks(), *self._graph_size())
        if not fault:  # a chain mends what the tree's load and depth would be blamed for
            yield from (*(list(self._tree()) or (*self._load(), *self._length())), *self._acceptance())

    def _load(self) -> Iterator[Found]:
        edge, batch = self.current.break_even_batch, self.setup.batch
        if self.speedup >= 1 or not edge or edge > batch:
            return
        alone = float(self.setup.predict([self.length], 1).speedup[-1])
        text = (
            f"The load is past break-even: at {batch:,} requests, verifying drafts of {self.length} costs "
            f"more than they give. They pay up to {edge - 1:,} requests ({units.times(alone)} for one): "
            "turn them off above that. `specplan schedule` writes the length for each load."
        )
        if edge == 1:
            steps = self.prediction.round_s[self.index] / self.prediction.round_s[0]
            text = (
                f"Drafts of {self.length} break even at no load: a round takes {steps:.2f} plain steps and "
                f"gives {self.prediction.accept_length[self.index]:.2f} tokens. Turn them off, or use a "
                "cheaper drafter (`specplan compare`)."
            )
        yield log(alone / self.speedup), "past-break-even", text

    def _length(self) -> Iterator[Found]:
        prediction, index = self.prediction, self.index
        best = int(prediction.best())
        gain = float(prediction.speedup[best]) / self.speedup
        if best > index and gain >= _WORTH_SAYING:
            yield (
                -inf,  # a gain forgone, and no cause of a loss
                "drafts-too-short",
                f"The drafts are too short: {prediction.lengths[best]} tokens would give "
                f"{units.times(prediction.speedup[best])}. Draft that many.",
            )
        shorter = int(np.argmax(prediction.speedup[1:index])) + 1 if index > 1 else index
        shorter = best if 0 < best < index else shorter
        if best >= index or prediction.speedup[shorter] < _WORTH_SAYING * self.speedup:
            return
        tokens, round_s = (
            values[index] / values[shorter] - 1 for values in (prediction.accept_length, prediction.round_s)
        )
        other = prediction.lengths[shorter]
        remedy = f"Draft {other}, for" if best else f"Turn speculation off: even {other} gives only"
        yield (
            log(prediction.speedup[shorter] / self.speedup),
            "drafts-too-long",
            f"The drafts are too long: {self.length} tokens in place of {other} give {tokens:.0%} more a "
            f"round, and take {round_s:.0%} longer. {remedy} "
            f"{units.times(prediction.speedup[shorter])}.",
        )

    def _tree(self) -> Iterator[Found]:
        setup, tokens = self.setup, self.setup.server.tree_tokens
        if not tokens:
            return
        chain = replace(setup, server=replace(setup.server, tree_tokens=None)).search()
        speedup = float(chain.speedup[chain.best()])
        if speedup >= WORTH_A_CHAIN * self.prediction.speedup[self.prediction.best()]:
            yield (
                log(speedup / self.speedup),
                "tree-too-wide",
                f"The tree is too wide: verifying its {tokens} tokens costs more than they give here. "
                f"A chain of {chain.best_length} would give {units.times(speedup)}. Set the top-k to 1.",
            )

    def _setup_fault(self) -> Iterator[Found]:
        for note in self.setup.notes:
            if note.key == "broken-setup":
                self.repeated_notes.append(note.key)
                yield inf, "setup-fault", note.text

    def _published(self, context: int) -> Prediction | None:
        """The same server with the acceptance that is typical of its drafter at `context`."""
        setup, usual = self.setup, guess_at(self.setup, context)
        return predict(setup.server, setup.load, [self.length], usual) if usual else None

    def _acceptance(self) -> Iterator[Found]:
        setup = self.setup
        known = setup.expectation and setup.expectation.origin is Origin.MEASURED
        is_few = ((setup.inputs.acceptance and setup.inputs.acceptance.rounds) or inf) < _ENOUGH_ROUNDS
        if not (known and setup.drafter) or is_few or setup.drafter.method.traits.copies_text:
            return
        if not (usual := self._published(setup.context)) or not usual.acceptance:
            return
        yours, theirs = self.prediction.accept_length[self.index], usual.accept_length[-1]
        if yours - 1 < _FAR_BELOW * (theirs - 1):
            yield (
                log(usual.speedup[-1] / self.speedup),
                "low-acceptance",
                f"Acceptance is far below what is published: {yours:.2f} tokens a round, against "
                f"{theirs:.2f} ({usual.acceptance.source}), which would give "
                f"{units.times(usual.speedup[-1])}. Check that the drafter is for this model and your "
                "language, and the temperature. `specplan acceptance` tries another on your prompts.",
            )

    def _context(self) -> Iterator[Found]:
        setup = self.setup
        assert setup.drafter
        reach = reach_of(setup.drafter.method, setup.target, setup.spec.draft, listed_id(setup))
        trained = (reach and reach.trained) or USUAL_TRAINED_CONTEXT
        if not (reach and reach.full_share) or setup.context <= trained:
            return
        usual, here = self._published(trained), self._published(setup.context)
        yours = self.prediction.accept_length[self.index]
        if (
            not (usual and here)
            or (gain := usual.speedup[-1] / max(here.speedup[-1], self.speedup)) < _WORTH_SAYING
        ):
            return
        collapses = here.accept_length[-1] - 1 < (usual.accept_length[-1] - 1) / 2  # as a fault would look
        self.repeated_notes.append("drafter-position-limit")
        yield (
            inf if collapses else log(gain),
            "past-trained-context",
            f"The context of {setup.context:,} tokens is past the {trained:,} that "
            f"{'the drafter was' if reach.trained else 'most heads are'} trained "
            f"on. A round gives {yours:.2f} tokens, and {usual.accept_length[-1]:.2f} is usual within it. "
            "Use a drafter that was trained on long text, or the model's own MTP layers.",
        )

    def _memory(self) -> Iterator[Found]:
        """Requests that wait for a limit on their number, or for prefill, are not the drafter's doing."""
        setup, seen = self.setup, self.activity.running
        room, plain_room = int(self.prediction.room[self.index]), int(self.prediction.room[0])
        waiting = round(seen.waiting * setup.layout.attention_dp) if seen else 0
        is_full = bool(
            seen and (seen.kv_usage or 0) >= _FULL_CACHE and (waiting or self.activity.preemptions)
        )
        if plain_room < _WORTH_SAYING * room or not (is_full or setup.batch + waiting > room):
            return
        evidence = f"{setup.batch + waiting - room:,} of {setup.batch + waiting:,} must wait"
        if is_full and seen:
            preempted = (
                f", with {self.activity.preemptions:,.0f} preempted" if self.activity.preemptions else ""
            )
            evidence = f"it is {seen.kv_usage:.0%} full and {waiting:,} wait{preempted}"
        wanted = min(max(setup.batch + waiting, room + 1), plain_room, MAX_BATCH)
        yield (
            log(wanted / room),
            "drafter-memory",
            f"The drafter's memory makes requests queue: the KV cache holds {room:,} with it and "
            f"{plain_room:,} without, and {evidence}. Give the cache more memory or a smaller type, or use "
            "a smaller drafter.",
        )

    def _fallbacks(self) -> Iterator[Found]:
        for key, evidence, remedy in self.activity.fallbacks:
            yield _USUAL_FALLBACK, f"lost-{key}", f"{evidence} {remedy}"
        deployed, logged = self.setup.scenario.deployed, {one.key for one in self.activity.fallbacks}
        if deployed and deployed.limits.eager:
            yield (
                _USUAL_FALLBACK,
                "lost-graphs",
                f"The server runs without CUDA graphs ({deployed.settings['eager'].where}), so the host "
                "launches every kernel of each draft pass. Leave that out.",
            )
        notes = self.setup.notes.copy()
        caveats.note_plan(self.setup, self.length, notes)
        for note in notes:
            lost = {"graph-mode": "graphs", "attention-backend": "kernel"}.get(note.key)
            if lost and note.severity is Severity.WARNING:
                self.repeated_notes.append(note.key)
                if lost not in logged:
                    yield _USUAL_FALLBACK, f"lost-{lost}", note.text

    def _graph_size(self) -> Iterator[Found]:
        """A verify step has several tokens for each request, and so outgrows graphs that plain steps fit."""
        setup, graphs = self.setup, self.setup.server.graphs
        deployed = setup.scenario.deployed
        if not deployed or deployed.limits.eager or not (deployed.start or self.activity.all_options):
            return
        most = deployed.limits.graph_tokens or graphs.most_tokens
        each = setup.sequences / setup.layout.attention_dp
        if not each <= most < (tokens := each * self.prediction.verified[self.index]):
            return
        speedups = []
        for raised in (False, True):
            serving = replace(
                setup.server.placement.serving, graphs=graphs._replace(most_tokens=most, raised=raised)
            )
            server = replace(setup.server, placement=replace(setup.server.placement, serving=serving))
            speedups.append(predict(server, setup.load, [self.length], setup.expectation).speedup[-1])
        if (cost := log(speedups[1] / speedups[0])) < log(_WORTH_SAYING):
            return
        yield (
            cost,
            "lost-graphs",
            f"A verify step has {tokens:,.0f} tokens and the largest CUDA graph {most:,.0f}, so it runs "
            f"without one, which costs about {cost:.0%}. Draft fewer, or capture graphs up to "
            f"{tokens:,.0f} tokens.",
        )

    def _hits(self) -> Iterator[Found]:
        """`cached_share` and a request log give the hits that are to be had without speculation."""
        setup, hits = self.setup, self.activity.hits
        if hits is None:
            return
        earlier, when = hits.earlier, "before speculation was turned on" if hits.earlier_plain else "earlier"
        if setup.load.cached_share > hits.share + CLEAR_FALL:
            earlier, when = setup.load.cached_share, "that you expect"
        if earlier is None:
            return
        low, high = (
            setup.with_load(cached_share=share).predict([self.length]).served.request_s[-1]
            for share in (earlier, hits.share)
        )
        longer = f", which makes a request {high / low - 1:.0%} longer" if high > _WORTH_SAYING * low else ""
        yield (
            log(high / low),
            "cache-hits-fell",
            f"Prefix-cache hits fell to {hits.share:.0%} from the {earlier:.0%} {when}{longer}. Some "
            "releases lose hits when they speculate, and the drafter leaves less room: upgrade the engine, "
            "or compare a replica that does not speculate.",
        )
