"""The deployment fitted to the launches, and the speedups that it gives to other lengths."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.settings import ACCEPTANCE_KEYS
from specplan.hardware.profile import Profile
from specplan.setup.resolve import deploy
from specplan.setup.setup import Setup
from specplan.validation.deployment_fit import (
    as_timed,
    fit_deployment,
    measured_steps,
    with_fit,
)
from specplan.validation.launch.journal import Entry
from specplan.validation.launch.plan import LaunchPlan
from specplan.validation.launch.tuning import Curve
from specplan.validation.server.analysis import Analysis


class FittedAnalysis(Analysis):
    def __init__(self, plan: LaunchPlan, entries: Sequence[Entry]) -> None:
        plain = [timing for entry in entries if not entry.length for timing in entry.timings]
        super().__init__(
            plan, plain, [timing for entry in entries if entry.length for timing in entry.timings]
        )
        self._plan = plan
        logged = (entry.launch.kv_tokens for entry in entries if entry.length and entry.timings)
        # The least KV capacity beside the drafter. None where a flag of ours set it, and not the memory.
        self.kv_tokens = (
            None if plan.commands.launcher.cache_size else min(filter(None, logged), default=None)
        )

    @cached_property
    def fitted_profile(self) -> Profile:
        profile = self._plan.setup.profile
        unfitted = profile.model_copy(update={"engine_fits": None})
        steps = measured_steps(
            self.baselines, self.runs, lambda _, acceptance: self._corrected(unfitted, acceptance)
        )
        return with_fit(profile, fit_deployment(steps, self._plan.setup.drafter.method))

    @cached_property
    def curves(self) -> dict[int, Curve]:
        """For each batch size at which some draft length was measured."""
        unfitted, fitted = (
            self._corrected(profile, self.acceptance)
            for profile in (self._plan.setup.profile, self.fitted_profile)
        )
        lengths, curves = [0, *self._plan.lengths], {}
        for baseline in self.baselines:
            runs = [run for run in self.runs if run.batch == baseline.batch]
            measured = {0: 1.0} | {run.draft_length: run.measured_speedup for run in runs}
            before, after = (as_timed(setup, baseline).predict(lengths) for setup in (unfitted, fitted))
            if runs:
                speedups = before.speedup, after.speedup
                curves[baseline.batch] = Curve(lengths, before.accept_length, *speedups, measured)
        return curves

    def _corrected(self, profile: Profile, acceptance: MeasuredAcceptance | None) -> Setup:
        """The plan's setup on `profile`, with the acceptance and the KV capacity that the servers showed."""
        setup = self._plan.setup
        inputs = replace(setup.inputs, profile=profile).changed(tp=setup.layout.tp)
        if acceptance and not self._plan.settings.random_weights:
            inputs = replace(inputs, acceptance=acceptance).changed(**dict.fromkeys(ACCEPTANCE_KEYS))
            inputs = inputs.changed(p_min=setup.server.p_min, accept_p_min=None)
        if self.kv_tokens:
            inputs = inputs.changed(kv_tokens=self.kv_tokens)
        return deploy(inputs, needs_method=True)
