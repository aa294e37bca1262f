import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan.validation.report import Baseline, Verdict
from specplan.validation.verdict import Prediction, conclude, interval, judge, judged_run

BASELINE = Baseline(batch=1, context=100, tokens_per_s=10, step_s=0.1)


def run_at(length, measured, predicted=None, noise=0.01, accept_length=3.0, speedup_range=None):
    predicted = predicted or measured
    return judged_run(
        Prediction(length, predicted, 3.0, 0.3 / predicted, speedup_range),
        BASELINE,
        tokens_per_s=10 * measured,
        accept_length=accept_length,
        speedup_samples=[measured * math.exp(noise * sign) for sign in (-1, 1, -1, 1)],
        tolerance=0.15,
    )


@pytest.mark.parametrize("samples", [2, 5, 12, 40])
def test_the_interval_covers_the_truth_95_times_in_100(samples):
    draws = 2 * np.exp(np.random.default_rng(0).normal(0, 0.1, (1500, samples)))
    bounds = [interval(math.exp(np.log(row).mean()), row.tolist()) for row in draws]
    assert np.mean([low <= 2 <= high for low, high in bounds]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("predicted", "bounds", "verdict"),
    [
        (2.2, (1.95, 2.05), Verdict.CONFIRMED),
        (2.5, (1.95, 2.05), Verdict.REFUTED),
        (1.5, (1.95, 2.05), Verdict.REFUTED),
        (2.35, (1.9, 2.1), Verdict.INCONCLUSIVE),  # a miss that the noise could explain
        (2.0, (1.5, 2.7), Verdict.INCONCLUSIVE),  # a hit that luck could explain
        (2.0, None, Verdict.INCONCLUSIVE),
    ],
)
def test_a_measurement_of_2(predicted, bounds, verdict):
    assert judge(predicted, 2.0, bounds, 0.15) is verdict


@given(st.floats(0.2, 5), st.floats(0.2, 5), st.floats(1, 8))
def test_acceptance_and_cost_make_up_the_whole_miss(measured, predicted, accept_length):
    run = run_at(5, measured, predicted, accept_length=accept_length)
    assert predicted * run.acceptance_factor * run.cost_factor == pytest.approx(measured)
    assert run.cost_factor == pytest.approx(run.predicted_round_s / run.round_s)


def test_a_miss_is_laid_at_the_right_door():
    for accept_length, cause in ((1.5, "acceptance"), (3.0, "cost")):
        verdict, reason = conclude([run_at(5, 1.0, 2.0, accept_length=accept_length)], {1: 5}, True, 0.15)
        assert (verdict, reason.endswith(f"mostly in {cause}.")) == (Verdict.REFUTED, True)


def test_a_changed_output_refutes_a_perfect_prediction():
    assert conclude([run_at(5, 2.0)], {1: 5}, True, 0.15)[0] is Verdict.CONFIRMED
    assert conclude([run_at(5, 2.0)], {1: 5}, False, 0.15)[0] is Verdict.REFUTED


@pytest.mark.parametrize(
    ("recommended", "speedups", "winner"),
    [
        (3, {3: 1.5, 5: 2.0}, "Draft length 5"),
        (0, {1: 1.4}, "Draft length 1"),
        (3, {3: 0.7}, "Plain decoding"),
    ],
)
def test_a_clearly_better_choice_refutes_the_plan(recommended, speedups, winner):
    runs = [run_at(length, speedup) for length, speedup in speedups.items()]
    verdict, reason = conclude(runs, {1: recommended}, True, 0.15)
    assert (verdict, reason.startswith(winner)) == (Verdict.REFUTED, True)


def test_noise_names_the_flag_that_would_steady_it():
    verdict, reason = conclude([run_at(4, 2.0), run_at(5, 2.0, noise=0.3)], {1: 4}, True, 0.15)
    assert verdict is Verdict.INCONCLUSIVE
    assert "draft length 5" in reason
    assert "--repeats" in reason


@pytest.mark.parametrize(("measured", "verdict"), [(1.59, Verdict.INCONCLUSIVE), (1.2, Verdict.REFUTED)])
def test_a_result_inside_the_plans_range_is_refuted_only_by_a_better_length(measured, verdict):
    run = run_at(4, measured, 1.96, speedup_range=(1.33, 2.64))
    found, reason = conclude([run], {1: 4}, True, 0.15)
    assert (run.verdict, found, "inside the plan's range" in reason) == (verdict, verdict, measured > 1.33)
    assert conclude([run], {1: 4}, True, 0.15, [run_at(2, 2.2)])[0] is Verdict.REFUTED


def test_a_guessed_acceptance_excuses_no_miss_in_cost():
    for accept_length, verdict in ((1.5, Verdict.INCONCLUSIVE), (3.0, Verdict.REFUTED)):
        run = run_at(5, 1.1, 2.2, accept_length=accept_length)
        found, reason = conclude([run], {1: 5}, True, 0.15, guess="A guess.")
        assert (found, reason.endswith("A guess.")) == (verdict, accept_length < 3)
