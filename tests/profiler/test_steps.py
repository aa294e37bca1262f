import csv
from collections import defaultdict

import numpy as np
import pytest

from specplan.hardware.measurements import TimeCurve
from specplan.profiler.steps import find_tile
from specplan.profiler.timing import summarize

PAIRS = [rows + extra for rows in (16, 32, 48, 64, 96, 128, 192, 256, 384) for extra in (0, 1)]
EVERY = list(range(1, 34))
SEEDS = range(40)


def measured(rows, time_of, noise, seed):
    truth = time_of(np.array(rows, dtype=float))
    return summarize(rows, truth * np.exp(np.random.default_rng(seed).normal(0, noise, (21, len(rows)))))


@pytest.mark.parametrize(("rows", "tile"), [(PAIRS, 32), (PAIRS, 64), (PAIRS, 128), (EVERY, 6), (EVERY, 14)])
def test_a_noisy_staircase_gives_its_tile(rows, tile):
    found = [find_tile(measured(rows, lambda r: 1 + np.ceil(r / tile), 0.04, seed)) for seed in SEEDS]
    assert set(found) == {tile}


@pytest.mark.parametrize("rows", [PAIRS, EVERY])
@pytest.mark.parametrize("noise", [0, 0.03, 0.3])
@pytest.mark.parametrize(
    "time_of",
    [np.ones_like, lambda r: r, lambda r: np.maximum(r, 8), lambda r: 1 + (r > 16)],
    ids=["flat", "ramp", "roofline", "one jump"],
)
def test_other_shapes_have_no_clear_step(rows, noise, time_of):
    assert {find_tile(measured(rows, time_of, noise, seed)) for seed in SEEDS} == {None}


def test_noise_as_large_as_the_step_hides_it():
    found = [find_tile(measured(PAIRS, lambda r: 10 + np.ceil(r / 128), 0.3, seed)) for seed in SEEDS]
    assert set(found) == {None}


def test_a_kernel_with_several_tiles_gives_the_one_that_recurs():
    def flashinfer(rows):
        return 50 + np.select([rows <= 16, rows <= 64], [16, 64], np.ceil(rows / 128) * 128)

    assert find_tile(measured(PAIRS, flashinfer, 0.01, 0)) == 128


def test_public_gemm_timings_give_only_real_tiles(data):
    """These curves have stray points of 10% and more, and cuBLAS tiles are multiples of 64 rows."""
    curves = defaultdict(dict)
    with (data / "measured/gemm.csv").open() as table:
        for row in csv.DictReader(table):
            if row["dtype"] == "bf16":
                curves[row["gpu"], row["backend"], row["n"], row["k"]][int(row["m"])] = float(
                    row["latency_us"]
                )
    tiles = []
    for points in curves.values():
        rows, times = zip(*sorted(points.items()), strict=True)
        tiles.append(
            find_tile(TimeCurve(rows=rows, time_s=times, spread_s=[0.02 * t for t in times], samples=6))
        )
    found = [tile for tile in tiles if tile]
    assert len(found) >= 50
    assert all(tile % 64 == 0 for tile in found)
