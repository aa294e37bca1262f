"""Profiles of made-up devices, whose kernels follow a formula."""

import numpy as np

from specplan.core.dtypes import Dtype
from specplan.hardware.measurements import AttentionTimes, LinearTimes, Measurements, TileTimes, TimeCurve
from specplan.profiler.identity import Identity
from specplan.profiler.measure import assemble

ROWS = [*range(1, 34), 64, 128]
CPU = Identity("Test CPU", "cpu", workers=2, memory_bytes=64 * 2**30, cache_bytes=2**25)
H100 = Identity("NVIDIA H100 80GB HBM3", "NVIDIA H100 80GB HBM3", 132, 80 * 2**30, 50 * 2**20, (9, 0))


def linear_s(rows, weights, bytes_per_s=20e9):
    """Reads 16-bit weights once for every six rows, after a call of 10 µs."""
    return 10e-6 + np.ceil(np.asarray(rows) / 6) * 2 * weights / bytes_per_s


def attention_s(rows, heads, context):
    return 20e-6 + heads * context * (4 + np.asarray(rows)) * 1e-9


def curve(times_s, rows=ROWS):
    return TimeCurve(rows=rows, time_s=times_s.tolist(), spread_s=[0] * len(rows), samples=9)


def profile(identity=CPU, bytes_per_s=20e9, flops_per_s=1e11, tile_rows=None, **changes):
    by_weights = {weights: curve(linear_s(ROWS, weights, bytes_per_s)) for weights in (2**19, 2**22, 2**24)}
    by_context = {context: curve(attention_s(ROWS, 32, context)) for context in (64, 512)}
    attention = AttentionTimes(heads=32, head_dim=128, call_s=20e-6, most_tokens=16, by_context=by_context)
    measurements = Measurements(
        date="2026-12-25",
        torch_version="2.13.0",
        launch_s=1e-6,
        copy_bytes_per_s=bytes_per_s,
        bandwidth_spread=0.01,
        linear={Dtype.BF16: LinearTimes(kernel="torch-bf16", tile_rows=6, by_weights=by_weights)},
        tile=TileTimes(kernel="flash attention", tile_rows=tile_rows, curve=by_context[512]),
        **{"attention": attention} | changes,
    )
    return assemble(identity, identity is CPU, measurements, bytes_per_s, {Dtype.BF16: flops_per_s})
