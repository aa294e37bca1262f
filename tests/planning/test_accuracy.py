"""Guards on the figures of reports/accuracy.md."""

import numpy as np
import pytest

from benchmarks.fit_engines import ENGINES, Evidence
from benchmarks.published_runs import decode_steps, speedup_cases, whole_requests
from benchmarks.serving_accuracy import HeldOutCases, Points, speedup_points
from specplan.engines.fitted import OVERHEADS
from specplan.planning.evaluate import evaluate
from specplan.planning.recommend import recommend_for


@pytest.fixture(scope="module")
def steps(data):
    return decode_steps(data)


@pytest.fixture(scope="module")
def evidence(data, steps):
    return Evidence(steps[::5], speedup_cases(data))  # a fifth of the steps, for speed


def test_speedups_on_setups_left_out_of_the_fit(evidence):
    held = HeldOutCases(evidence)
    assert np.less(held.points.errors, (0.08, 0.21)).all()
    assert np.less(held.losses(), (0.01, 0.05)).all()
    assert 0.7 <= held.coverage() <= 0.9


def test_the_shipped_parameters_are_the_fit(evidence):
    for engine in ENGINES:
        assert OVERHEADS[engine].round_s == pytest.approx(evidence.fit().overheads(engine).round_s, rel=0.15)
    shipped = [evaluate(run.setup, [run.length]).speedup[-1] for run in evidence.cases]
    assert np.less(speedup_points(evidence.cases, shipped).errors, (0.06, 0.16)).all()


def test_time_per_token_with_the_shipped_parameters(steps):
    predicted = np.array([evaluate(run.setup, [0]).round_s[0] for run in steps])
    points = Points(steps, predicted, np.array([run.step_s for run in steps]), by_sweep=False)
    assert np.less(points.errors, (0.105, 0.32)).all()


def test_prefill_is_foreseen_to_cancel_the_gain(data):
    runs = [run for run in whole_requests(data) if "kv_limited" not in run.row["notes"]]
    points = speedup_points(runs, [recommend_for(run.setup).end_to_end.speedup for run in runs])
    assert len(runs) > 10
    assert points.errors[0] < 0.05
    assert (points.predicted[points.measured < 1] < 1.01).all()
