"""How far each assumption could move an answer, read from the parts of the prediction that gave it.

Each figure is a log ratio, for a plausible miss in that assumption. It only ranks them, and is not reported.
"""

from math import log, log1p

from specplan.cost.passes import Part
from specplan.setup.setup import Setup
from specplan.speculation.prediction import Prediction
from specplan.speculation.round import at

_DOUBLED = log(2)
_LONGER_CONTEXT = 8
_LONGER_PROMPT = 4
_SPARE_GPUS = log(1.25)
_NEARLY_FULL = 0.8
_MEMORY = (
    "gpu",
    "tp",
    "context",
    "workload",
    "weight-dtype",
    "memory-fraction",
    "kv-tokens",
    "drafter-shape",
)


def influence(setup: Setup, prediction: Prediction, length: int, *, on_speed: bool) -> dict[str, float]:
    """By the key of the note. A speedup is a ratio, in which much cancels. With `on_speed` nothing does."""
    if not prediction.fits_with_drafter[prediction.lengths.index(length)]:
        return dict.fromkeys(_MEMORY, _DOUBLED)
    # What could overturn a plan of plain decoding is what would make the shortest draft pay.
    index = prediction.lengths.index(length) or min(1, len(prediction.lengths) - 1)
    one, served, doubt = prediction.round, prediction.served, prediction.doubt
    step_s, round_s = float(prediction.round_s[0]), float(prediction.round_s[index])
    decoding, attention_s = at(served.decoding_share, index), one.verify.part_s(Part.ATTENTION)

    def grown(in_round_s: float, in_step_s: float = 0) -> float:
        """If a round and a plain step each took this much longer."""
        cancelled = 0 if on_speed else log1p(in_step_s / step_s)
        return decoding * abs(log1p(in_round_s / round_s) - cancelled)

    in_round, in_step = at(attention_s, index), at(attention_s, 0)
    overhead = grown(at(one.overhead_s, index), at(one.overhead_s, 0))
    hardware = _DOUBLED if on_speed else grown(max(round_s - step_s, 0))
    acceptance = decoding * float(max(doubt.fewer[index], doubt.more[index]))
    # More prefill adds the same time to a request with speculation and without.
    prefill = (_LONGER_PROMPT - 1) * (1 - decoding)
    prompts = log1p(prefill) - (0 if on_speed else log1p(prefill / float(prediction.speedup[index])))
    # Once the cache is full requests queue, and only those that it holds add to the throughput.
    filled = at(served.cached, index) / max(at(prediction.room, index), 1)
    context = grown((_LONGER_CONTEXT - 1) * in_round, (_LONGER_CONTEXT - 1) * in_step)
    context += log(min(max(_LONGER_CONTEXT * filled, 1), 2))
    errors, exchange_s = setup.server.errors, one.verify.part_s(Part.COMMUNICATION)
    return {
        **dict.fromkeys(
            ("typical-acceptance", "compared-acceptance", "acceptance-depth"),
            acceptance,
        ),
        "acceptance-context": 0.95 * acceptance,
        **dict.fromkeys(("gate", "gated-acceptance", "lookup"), errors.uneven),
        "tree-acceptance": acceptance / 2,
        "drafter-choice": 0.9 * acceptance if setup.drafter else 2 * _DOUBLED,
        "method": acceptance / 2,
        "link": grown(at(exchange_s, index), at(exchange_s, 0)),
        "gpu": hardware,
        "host": hardware,
        "metal-build": 1.05 * hardware,
        "as-checkpoint": _DOUBLED,
        "kernel-origin": decoding * float(doubt.slower[index]) / 2
        + on_speed * (errors.step + errors.unfitted),
        "drafter-shape": grown(at(one.draft_s, index)),
        "engine": 0 if setup.engine else overhead + grown(in_round),
        "engine-overheads": overhead,
        "tp": overhead,
        "tile": grown(in_round) if setup.drafter else _DOUBLED,
        "attention-backend": grown(max(in_round - in_step, 0)),
        "context": 0 if setup.scenario.prompt_tokens else context,
        "workload": abs(prompts) + on_speed * _DOUBLED,
        "memory-fraction": log(max(filled, _NEARLY_FULL) / _NEARLY_FULL),
        "request-rate": _SPARE_GPUS,
        "headroom": _SPARE_GPUS,
        "no-hits": -log(decoding + (1 - decoding) / _LONGER_PROMPT),
    }
