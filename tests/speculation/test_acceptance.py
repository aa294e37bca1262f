import csv
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.acceptance_accuracy import held_out_weights, leave_sources_out
from benchmarks.acceptance_data import read_series
from benchmarks.fit_acceptance import shipped_tables, short_series
from specplan.core.methods import Method
from specplan.speculation.acceptance import (
    SurvivalCurve,
    through_accept_length,
    through_points,
    through_positions,
)
from specplan.speculation.tree import best_tree
from specplan.speculation.typical import TYPICAL


def test_table_1_of_leviathan_et_al(data):
    rows = [row for row in csv.DictReader((data / "published/leviathan.csv").open()) if row["table"] == "1"]
    assert len(rows) == 6
    for row in rows:
        length = int(row["gamma"])
        tokens = SurvivalCurve(float(row["alpha"])).accept_lengths(length)[-1]
        assert tokens == pytest.approx(float(row["expected_speedup"]), abs=0.005)  # drafts are free there
        assert (length + 1) / tokens == pytest.approx(float(row["operations_factor"]), abs=0.005)


@pytest.mark.parametrize("alpha", [0.0, 0.3, 0.8, 1.0])
def test_expected_tokens_agree_with_the_accept_loop(alpha):
    random = np.random.default_rng(0)
    emitted = 0
    for draws in random.random((20_000, 6)):
        emitted += 1 + len(list(itertools.takewhile(lambda draw: draw < alpha, draws)))
    assert SurvivalCurve(alpha).accept_lengths(6)[-1] == pytest.approx(emitted / 20_000, rel=0.015)


@given(st.floats(0, 1), st.integers(1, 64), st.floats(0.5, 2))
def test_a_curve_passes_through_the_accept_length_that_made_it(share, depth, fade):
    wanted = 1 + share * depth
    curve = through_accept_length(wanted, depth, fade)
    assert curve.accept_lengths(depth)[-1] == pytest.approx(wanted, abs=1e-5)
    assert np.all(np.diff(curve.survival(100)) <= 0)


def test_measured_positions_stay_and_the_tail_follows_the_fade():
    assert through_positions([0.8, 0.64]).survival(4) == pytest.approx([0.8, 0.64, 0.512, 0.4096])
    assert through_positions([0.9, 0.2, 0.1]).survival(2) == pytest.approx([0.9, 0.2])
    assert through_positions([0.8, 0.64], fade=1.5).survival(4)[-1] < 0.4096


def test_mtp_acceptance_carries_to_another_depth_better_than_a_constant_alpha():
    # DeepSeek-R1 in TensorRT-LLM, as NVIDIA published it: 2.58 tokens at length 2, and 3.01 at length 5.
    faded, constant = (
        through_accept_length(2.58, 2, fade) for fade in (TYPICAL.by_method[Method.MTP].fade, 1)
    )
    assert abs(faded.accept_lengths(5)[-1] - 3.01) < abs(constant.accept_lengths(5)[-1] - 3.01)


def test_the_typical_table_is_the_fit_to_the_published_figures(data):
    assert shipped_tables(data) == TYPICAL


def test_the_typical_range_holds_sources_that_were_left_out(data):
    results = leave_sources_out(data, short_series(read_series(data)))
    assert len({result.series.of.source for result in results}) > 30
    assert 0.7 <= held_out_weights(results) @ [result.inside for result in results] <= 0.9


@given(st.dictionaries(st.integers(1, 15), st.floats(0, 1), min_size=1, max_size=5))
def test_runs_at_several_lengths_always_give_a_falling_curve(shares):
    survival = through_points([(depth, 1 + share * depth) for depth, share in shares.items()]).survival(20)
    assert (survival[1:] <= survival[:-1] + 1e-12).all()
    assert 0 <= survival.min() <= survival.max() <= 1


def test_the_best_tree_beats_every_other_of_its_size():
    curve = SurvivalCurve(0.55, 1.2)
    chances = curve.choices(4, 4)
    paths = [path for depth in range(1, 4) for path in itertools.product(range(3), repeat=depth)]
    best = max(
        sum(np.prod([chances[level, rank] for level, rank in enumerate(path)]) for path in nodes)
        for nodes in itertools.combinations(paths, 4)
        if all(len(path) == 1 or path[:-1] in nodes for path in nodes)
    )
    assert best_tree(curve, 5, 3).accept_length == pytest.approx(1 + best)


def test_a_trees_accept_length_agrees_with_walking_it():
    curve = SurvivalCurve(0.6, rank_shares=(0.6, 0.2, 0.1))
    tree = best_tree(curve, 12, 4)
    assert curve.choices(1, 3)[0] == pytest.approx([0.6, 0.2, 0.1])
    children = {pair: node for node, pair in enumerate(zip(tree.parents, tree.ranks, strict=True))}
    emitted = 0
    for ranks in np.random.default_rng(0).choice(4, (20_000, 5), p=[0.6, 0.2, 0.1, 0.1]):
        node, depth = -1, 0
        while (node := children.get((node, ranks[depth]))) is not None:
            depth += 1
        emitted += 1 + depth
    assert max(tree.ranks) <= 2
    assert tree.accept_length == pytest.approx(emitted / 20_000, rel=0.015)


@given(st.floats(0, 1), st.integers(2, 80), st.integers(1, 8))
def test_a_tree_is_well_formed_and_no_worse_than_a_chain(alpha, tokens, depth):
    tree = best_tree(SurvivalCurve(alpha), tokens, depth)
    assert len(tree.parents) < tokens
    assert all(parent < node for node, parent in enumerate(tree.parents))
    assert max(tree.depths) <= depth
    chain = SurvivalCurve(alpha).accept_lengths(min(depth, tokens - 1))[-1]
    assert chain - 1e-9 <= tree.accept_length <= depth + 1 + 1e-9
