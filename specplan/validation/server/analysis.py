"""The servers' timings beside the prediction."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.notes import Notes
from specplan.engines.readers.runs import one_curve
from specplan.engines.readers.tally import Tally
from specplan.setup.setup import Setup
from specplan.speculation.steady_state import Served
from specplan.validation.deployment_fit import as_timed, timed_round_s
from specplan.validation.report import Baseline, Latency, Run
from specplan.validation.server.experiment import Experiment
from specplan.validation.server.timing import Timing
from specplan.validation.verdict import Prediction, judged_run

ASSUMED_DRIFT = 0.05
"""How far two timings of one server are taken to differ, where that was not measured."""
_SOURCE = "the speculative server"


class Analysis:
    def __init__(
        self,
        experiment: Experiment,
        plain: Sequence[Timing],
        speculative: Sequence[Timing],
        *,
        in_turns: bool = False,
    ) -> None:
        """`in_turns` says that the servers took each wave in turn, so that no drift lies between them."""
        self.experiment, self.speculative, self._in_turns = experiment, speculative, in_turns
        self._plain = {
            batch: timings
            for batch in experiment.batches
            if (timings := [timing for timing in plain if timing.batch == batch])
        }
        self.notes = Notes()
        self.baselines = [self._baseline(timings) for timings in self._plain.values()]
        self.runs = [
            self._run(baseline, timing)
            for baseline in self.baselines
            for timing in sorted(speculative, key=lambda timing: timing.draft_length or 0)
            if timing.batch == baseline.batch
        ]
        if any(timing.tally.drafted for timing in plain):
            self.notes.warn("no-baseline", "The baseline server speculates too. Start it without a drafter.")
        for side, own in (("baseline", plain), ("speculative", speculative)):
            for timing in (one for one in own if one.running and one.running < one.batch):
                self.notes.warn(
                    "queued",
                    f"The {side} server decoded only {timing.running} of {timing.batch} requests at once. "
                    "Check its KV capacity and request limit, or raise --max-new-tokens if prefill is slow.",
                )

    @property
    def drift_is_measured(self) -> bool:
        return all(len(timings) > 1 for timings in self._plain.values())

    def drift(self, batch: int) -> float:
        """The change between the plain server's two timings.

        With only one, it is the change between that one's halves, if that exceeds what we assume.
        """
        if self._in_turns:
            return 0
        first, *later = self._plain[batch]
        if later:
            return _change(first.token_s, later[-1].token_s)
        half = len(first.samples_s) // 2
        if first.shape or not half:  # under load, the samples differ in their requests, not in when they ran
            return ASSUMED_DRIFT
        halves = statistics.median(first.samples_s[:half]), statistics.median(first.samples_s[half:])
        return max(_change(*halves), ASSUMED_DRIFT)

    @cached_property
    def acceptance(self) -> MeasuredAcceptance | None:
        """One curve through every length that was timed."""
        if self.experiment.settings.random_weights:
            return None
        tallies: dict[int | None, Tally] = {}
        for timing in self.speculative:
            tallies[timing.draft_length] = tallies.get(timing.draft_length, Tally()) + timing.tally
        each = (acceptance_of(tally, self.experiment.setup, length) for length, tally in tallies.items())
        found = [acceptance for acceptance in each if acceptance]
        return one_curve(found) if found else None

    def _baseline(self, timings: list[Timing]) -> Baseline:
        """If the plain server was timed twice, each sample is the mean of the two."""
        first = timings[0]
        samples_s = [statistics.fmean(pair) for pair in zip(*(one.samples_s for one in timings), strict=True)]
        step_s = statistics.fmean(samples_s)
        baseline = Baseline(
            batch=first.batch,
            context=first.context,
            tokens_per_s=first.batch / step_s,
            step_s=step_s,
            step_samples_s=samples_s,
            prefill_s=first.prefill_s,
            texts=first.texts,
            reply_hashes=first.reply_hashes,
            shape=first.shape,
        )
        prediction = as_timed(self.experiment.setup, baseline).predict([0])
        predicted = {"predicted_step_s": float(timed_round_s(prediction)[0])}
        return baseline.model_copy(update=predicted | {"latency": _latency(first, prediction.served)})

    def _run(self, baseline: Baseline, timing: Timing) -> Run:
        setup, settings = as_timed(self.experiment.setup, baseline), self.experiment.settings
        acceptance = acceptance_of(timing.tally, setup, timing.draft_length)
        length = drafted_length(acceptance, setup) if timing.draft_length is None else timing.draft_length
        prediction = setup.predict([length])
        columns = (prediction.speedup, prediction.accept_length, timed_round_s(prediction))
        if settings.random_weights and not timing.shows_drafts:
            accept_length: float | None = float(prediction.accept_length[-1])  # it was forced
        else:
            accept_length = self._tokens_per_step(acceptance, timing)
        pairs = zip(baseline.step_samples_s, timing.samples_s, strict=False)  # either may have stopped early
        speedup, tokens, round_s, low, high = (
            float(one[-1]) for one in (*columns, *prediction.speedup_range)
        )
        return judged_run(
            Prediction(length, speedup, tokens, round_s, (low, high)),
            baseline,
            tokens_per_s=timing.batch / timing.token_s,
            accept_length=accept_length,
            speedup_samples=[plain_s / own_s for plain_s, own_s in pairs],
            tolerance=settings.tolerance,
            drift=self.drift(baseline.batch),
            prefill_s=timing.prefill_s,
            acceptance=acceptance,
            divergences=timing.divergences,
            texts=timing.texts,
            latency=_latency(timing, prediction.served),
        )

    def _tokens_per_step(self, acceptance: MeasuredAcceptance | None, timing: Timing) -> float | None:
        """The accept length over all steps, with a draft or without. None if the server does not show it."""
        if acceptance and acceptance.accept_length:
            return 1 + (acceptance.accept_length - 1) * acceptance.drafting_share
        if timing.shows_drafts and acceptance is None:
            self.notes.warn(
                "no-drafts",
                f"The speculative server drafted nothing at batch {timing.batch}. Check how it was started.",
            )
            return 1
        self.notes.warn(
            "unknown-acceptance",
            "The speculative server does not show its acceptance, so a miss cannot be traced to its cause.",
        )
        return None


def acceptance_of(
    tally: Tally, setup: Setup, length: int | None, source: str = _SOURCE
) -> MeasuredAcceptance | None:
    if not tally.drafted:
        return None
    if p_min := setup.server.p_min:
        tally = replace(tally, p_min=p_min, limit=length or 0)
    elif setup.drafter and setup.drafter.method.traits.always_drafts:
        tally = replace(tally, rounds=tally.rounds or tally.steps, steps=0)
    return tally.acceptance(source, length)


def drafted_length(acceptance: MeasuredAcceptance | None, setup: Setup) -> int:
    """The length that a server was seen to draft."""
    if acceptance is None:
        return 0
    if acceptance.p_min and acceptance.gated_length:
        return acceptance.gated_length
    mean = max(round(acceptance.draft_length or 1), 1)
    # A failed lookup or a reply's end cuts some drafts short, so the deepest position shows the length.
    # But a mean far below it means that a schedule chose a shorter length at this batch size.
    lookup = setup.drafter and not setup.drafter.method.traits.always_drafts
    if lookup or 4 * (acceptance.draft_length or 0) > 3 * len(acceptance.per_position):
        return len(acceptance.per_position) or mean
    return mean


def _change(one: float, other: float) -> float:
    return math.expm1(abs(math.log(one / other)))


def _latency(timing: Timing, served: Served) -> Latency | None:
    """`served` ends with the timing's draft length."""
    if timing.time_per_token_s is None:
        return None
    return Latency(
        time_per_token_s=timing.time_per_token_s,
        predicted_time_per_token_s=float(served.time_per_token_s[-1]),
        time_to_first_token_s=timing.prefill_s,
        predicted_time_to_first_token_s=float(served.time_to_first_token_s[-1]),
    )
