"""The choice of lengths, on given speedups."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specplan.engines.plan import DraftRange
from specplan.validation.launch.tuning import Curve, as_ranges, best_lengths, next_length

LENGTHS = list(range(17))
TOKENS = np.cumsum(0.7 ** np.arange(17))
PREDICTED = TOKENS / np.array([1, *(1.1 + 0.08 * n for n in LENGTHS[1:])])


def curve(errors):
    """The measured speedups are the predicted ones times `errors`."""
    measured = {0: 1.0} | {length: PREDICTED[length] * error for length, error in errors.items()}
    return Curve(LENGTHS, TOKENS, PREDICTED, PREDICTED, measured)


def choice(errors):
    return next_length([curve(errors)], set(LENGTHS[1:]) - set(errors), is_last=False)


def test_a_prediction_that_held_at_its_best_length_needs_no_other():
    assert choice({int(PREDICTED.argmax()): 1.0}) is None


def test_a_poor_first_length_leads_to_the_predicted_best():
    assert PREDICTED[choice({1: 1.0})] > 0.99 * PREDICTED.max()


def test_a_cliff_is_looked_for_between_a_fast_length_and_a_slow_one():
    assert choice({2: 1.0, 7: 0.5}) in (3, 4, 5)


@pytest.mark.parametrize("edge", [1, 2, 3])
def test_two_more_launches_find_any_cliff_below_length_4(edge):
    errors = {4: 0.48}
    for is_last in (False, True):
        length = next_length([curve(errors)], set(LENGTHS[1:]) - set(errors), is_last=is_last)
        errors[length] = 1.0 if length <= edge else 0.48
    assert edge in errors


def test_a_drafter_far_cheaper_than_predicted_leads_to_longer_drafts():
    costly = TOKENS / (1 + 2 * np.arange(17))
    found = Curve(LENGTHS, TOKENS, costly, costly, {0: 1.0, 1: 1.7 / 1.2})
    assert next_length([found], LENGTHS[2:], is_last=False) > 1


def test_a_heavy_loss_at_the_shortest_lengths_ends_the_search():
    assert choice({1: 0.45, 2: 0.35, 5: 0.25}) is None


@given(st.dictionaries(st.integers(1, 16), st.floats(0.2, 2), min_size=1, max_size=5))
def test_no_launch_is_expected_to_lose_the_best_so_far(errors):
    found = curve(errors)
    assert all(found.gain(length) >= -1e-12 for length in LENGTHS)


def test_one_length_serves_every_batch_unless_the_engine_takes_a_schedule():
    measured = {
        1: {0: 1, 2: 1.6, 5: 2.0, 7: 2.01},
        8: {0: 1, 2: 1.4, 5: 1.2, 7: 1.0},
        32: {0: 1, 2: 0.95, 5: 0.7},
    }
    assert best_lengths(measured, can_schedule=False) == {1: 2, 8: 2, 32: 2}
    assert best_lengths(measured, can_schedule=True) == {1: 5, 8: 2, 32: 0}
    assert as_ranges({1: 5, 8: 2, 32: 0}) == [
        DraftRange(1, 2, 5),
        DraftRange(3, 16, 2),
        DraftRange(17, 32, 0),
    ]


@given(st.dictionaries(st.integers(1, 512), st.integers(0, 3), min_size=2))
def test_a_schedule_has_no_gap_and_keeps_each_measured_choice(best):
    ranges = as_ranges(best)
    if len(ranges) > 1:
        at = [one.draft_length for one in ranges for _ in range(one.min_batch, one.max_batch + 1)]
        assert len(at) == max(best)
        assert {batch: at[batch - 1] for batch in best} == best
    else:
        assert set(best.values()) == {ranges[0].draft_length}
