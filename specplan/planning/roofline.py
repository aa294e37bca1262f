"""Where a plain step and a verify pass lie against the device's roofline."""

from collections.abc import Iterator

import numpy as np

from specplan.core.dtypes import Dtype
from specplan.cost.device import Array, Numbers
from specplan.cost.forward import forward
from specplan.cost.passes import PassSize
from specplan.cost.work import Work, count_work
from specplan.hardware.rates import flop_rate
from specplan.planning.recommendation import (
    RooflineChart,
    RooflinePoint,
    RooflineStep,
)
from specplan.setup.setup import Setup
from specplan.speculation.round import at


def roofline(setup: Setup, verified_tokens: int) -> RooflineChart:
    profile, precision = setup.profile, setup.target.precision
    # Attention is costed in 16 bits whatever the weights. Types that run at one rate share a roof.
    dtypes = (precision.dtype, Dtype.BF16, *(weight.compute for _, weight in precision.quantized))
    roofs = {flop_rate(profile, dtype).value: dtype for dtype in reversed(dtypes)}
    plain, verify = _steps(setup, np.array([1.0, verified_tokens]))
    return RooflineChart(
        bandwidth_bytes_per_s=profile.bandwidth_bytes_per_s.value,
        flops_per_s={dtype: rate for rate, dtype in sorted(roofs.items())},
        origin=profile.bandwidth_bytes_per_s.origin,
        plain=plain,
        verify=verify,
    )


def _steps(setup: Setup, tokens: Array) -> Iterator[RooflineStep]:
    size = PassSize(setup.sequences, tokens, setup.context, logits=tokens)
    time = forward(setup.server.placement, setup.target, size)
    parts = count_work(setup.server.placement, setup.target, size)
    whole = Work(sum(one.flops for one in parts.values()), sum(one.moved_bytes for one in parts.values()))
    for index, count in enumerate(tokens):
        yield RooflineStep(
            tokens=count,
            whole=_point(whole, time.total_s, index),
            parts={part: _point(work, time.part_s(part), index) for part, work in parts.items()},
        )


def _point(work: Work, time_s: Numbers, index: int) -> RooflinePoint:
    return RooflinePoint(
        flops_per_byte=at(work.flops / work.moved_bytes, index), flops_per_s=at(work.flops / time_s, index)
    )
