"""Where a plain step and a verify pass lie against the device's roofline."""

from specplan.core.dtypes import Dtype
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


def roofline(setup: Setup, verified_tokens: int) -> RooflineChart:
    profile, precision = setup.profile, setup.target.precision
    # Attention is costed in 16 bits whatever the weights. Types that run at one rate share a roof.
    dtypes = (precision.dtype, Dtype.BF16, *(weight.compute for _, weight in precision.quantized))
    roofs = {flop_rate(profile, dtype).value: dtype for dtype in reversed(dtypes)}
    return RooflineChart(
        bandwidth_bytes_per_s=profile.bandwidth_bytes_per_s.value,
        flops_per_s={dtype: rate for rate, dtype in sorted(roofs.items())},
        origin=profile.bandwidth_bytes_per_s.origin,
        plain=_step(setup, 1),
        verify=_step(setup, verified_tokens),
    )


def _step(setup: Setup, tokens: int) -> RooflineStep:
    load = PassSize(setup.sequences, tokens, setup.context, logits=tokens)
    time = forward(setup.server.placement, setup.target, load)
    parts = count_work(setup.server.placement, setup.target, load)
    whole = Work(sum(one.flops for one in parts.values()), sum(one.moved_bytes for one in parts.values()))
    return RooflineStep(
        tokens=tokens,
        whole=_point(whole, float(time.total_s)),
        parts={part: _point(work, float(time.part_s(part))) for part, work in parts.items()},
    )


def _point(work: Work, time_s: float) -> RooflinePoint:
    return RooflinePoint(flops_per_byte=work.flops / work.moved_bytes, flops_per_s=work.flops / time_s)
