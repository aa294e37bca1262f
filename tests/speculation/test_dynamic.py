import numpy as np
import pytest

from specplan.speculation.dynamic import CostTable, DynamicDepth, choose_depths, simulate

DEPTHS = np.arange(9.0)


def table(draft=0.08, row=0.01, batches=8, padded=False):
    """A plain step takes 1. Each draft pass and each verified row adds its share."""
    rows = np.arange(1, batches + 1)[:, None] * DEPTHS
    return CostTable(np.tile(draft * DEPTHS, (batches, 1)), 1 + row * rows, padded)


@pytest.mark.parametrize("alpha", [0.05, 0.5, 0.8, 0.95])
@pytest.mark.parametrize("padded", [False, True])
def test_one_sequence_gets_the_optimum_of_leviathans_formula(alpha, padded):
    speedups = [(1 - alpha ** (depth + 1)) / (1 - alpha) / (1 + 0.09 * depth) for depth in range(9)]
    assert choose_depths([alpha], table(padded=padded)) == [np.argmax(speedups)]


def test_spare_compute_goes_to_the_easier_sequence():
    easy, hard = choose_depths([0.9, 0.2], table(draft=0.01, row=0.05))
    assert easy > hard + 2


def test_a_fuller_batch_drafts_less_and_then_not_at_all():
    depths = [max(choose_depths([0.6] * batch, table(row=0.1))) for batch in (1, 3, 8)]
    assert depths[0] > depths[1] > depths[2] == 0


def test_the_simulation_gives_the_formulas_rate_for_a_fixed_length():
    expected = sum(0.7**i for i in range(5)) / (1 + 0.09 * 4)
    assert simulate(table(), 4, 1, [0.7], 20_000) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("padded", [False, True])
def test_on_mixed_prompts_it_keeps_up_with_the_best_fixed_length(batch, padded):
    costs, alphas = table(padded=padded), [0.9, 0.4] * 8
    fixed = max(simulate(costs, depth, batch, alphas, 200) for depth in range(2, 7))
    assert simulate(costs, DynamicDepth(costs, 0.65), batch, alphas, 200) > 0.97 * fixed


def test_a_useless_drafter_is_turned_off():
    costs, alphas = table(), [0.0] * 4
    plain = simulate(costs, 0, 1, alphas, 100)
    assert simulate(costs, 4, 1, alphas, 100) < 0.75 * plain
    assert simulate(costs, DynamicDepth(costs, 0.7), 1, alphas, 100) > 0.95 * plain


def test_speculation_comes_back_when_the_text_turns_easy():
    policy = DynamicDepth(table(), 0.7)

    def run(rounds, accepts):
        depths = []
        for _ in range(rounds):
            depths += policy.depths(["only"])
            policy.observe("only", depths[-1], accepts * depths[-1])
        return depths

    assert run(200, accepts=False)[-50:].count(0) > 40
    assert run(200, accepts=True)[-1] == 8
