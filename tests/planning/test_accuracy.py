"""Guards on the figures of reports/accuracy.md, and on the shipped values being those of the fits."""

import numpy as np
import pytest

from benchmarks.fit_engines import ASSUMED, Evidence, Planner, Ranges, shipped_values
from benchmarks.fit_verify_kernels import VerifyTimings
from benchmarks.published_runs import fitted_runs, whole_requests
from benchmarks.serving_accuracy import SPEEDUPS, Points, coverage, length_losses
from specplan.cost.attention import Rereads
from specplan.engines import fitted
from specplan.planning.recommend import recommend_for


@pytest.fixture(scope="module")
def evidence(data):
    return Evidence(fitted_runs(data), shipped_values())


@pytest.fixture(scope="module")
def ranges(evidence):
    return Ranges(evidence)


def test_the_shipped_parameters_are_the_fit(evidence, ranges):
    assert shipped_values() == pytest.approx(evidence.fit(), rel=0.05)
    assert pytest.approx(ranges.fit(), abs=0.03) == fitted.WIDTHS


def test_plans_give_the_ranges_that_were_fitted(ranges):
    for case, ends in zip(ranges.cases, ranges.of(fitted.WIDTHS).T, strict=True):
        if case.run.measure == "decode speedup":
            assert np.array(case.prediction.decode_speedup_range)[:, -1] == pytest.approx(ends)


def test_plans_use_every_value_as_the_fit_does(evidence):
    planner = Planner(shipped_values())
    assert planner.values.items() >= ASSUMED.items()
    for run in {(run.sweep, run.row.get("tree_tokens")): run for run in evidence.runs}.values():
        as_fitted, as_planned = (setup.predict([run.length]) for setup in (planner.setup(run), run.setup))
        assert as_planned.served.request_s == pytest.approx(as_fitted.served.request_s), run.sweep


def test_the_shipped_rereads_are_the_fit(data):
    assert Rereads() == pytest.approx(VerifyTimings(data).fit(), abs=0.02)


def test_errors_on_sources_left_out_of_the_fit(evidence):
    points = Points(evidence.runs, evidence.held_out_predictions(evidence.runs))
    for table, limits in {
        "cases": (0.06, 0.25),
        "decode-dominated": (0.10, 0.30),
        "prefill-heavy": (0.10, 0.38),
        "data-parallel": (0.10, 0.35),
        "amd": (0.30, 0.47),
    }.items():
        assert np.less(points.where(lambda run, table=table: run.table == table).errors, limits).all(), table


def test_ranges_hold_and_little_is_lost_by_taking_our_length(ranges):
    for name, keep in SPEEDUPS.items():
        assert 0.7 <= coverage(ranges, keep)[0] <= 0.93, name
    assert coverage(ranges)[1] < 1.5
    assert np.less(length_losses(ranges.cases), (0.015, 0.2)).all()


def test_prefill_and_a_full_cache_are_foreseen_to_cancel_the_gain(data):
    runs = whole_requests(data)
    points = Points(runs, np.array([recommend_for(run.setup).end_to_end.speedup for run in runs]))
    assert len(runs) > 40
    assert np.less(points.errors, (0.06, 0.12)).all()
    assert (points.predicted[points.measured < 0.9] < 1).all()
