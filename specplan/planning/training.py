"""Is a drafter worth training? Its cost in GPU time, against the GPU time that it saves."""

from specplan.core.dtypes import Dtype
from specplan.core.records import Record
from specplan.setup.setup import DraftingSetup

DRAFT_MODEL_TOKENS = 3 * 10**12
"""From scratch: published small models saw 1 to 10 trillion."""
HEAD_TOKENS = 5 * 10**9
"""A few passes over about a million conversations."""
UTILIZATION = 0.4
"""Of the 16-bit rate: what well-run training reaches."""


class Training(Record):
    parameters: int
    training_tokens: int
    gpu_hours: float
    payback_tokens: float | None
    """Tokens served at this load before the GPU time saved equals that spent. None if it never is."""


def training(setup: DraftingSetup, tokens: int | None, saved_s: float) -> Training | None:
    """`saved_s` is the GPU time that the drafter saves on each token served.

    None for a method that has nothing to train, and for MTP layers that the model already has.
    """
    drafter, target = setup.drafter, setup.target
    if not drafter.held or drafter.bundled:
        return None
    from_scratch = drafter.method.traits.weights == "model"
    tokens = tokens or (DRAFT_MODEL_TOKENS if from_scratch else HEAD_TOKENS)

    # A weight costs 2 FLOPs a token forwards and 4 backwards. A head learns from the target's forward pass.
    idle = sum(held.network.parameters - held.network.active_parameters for held in drafter.held)
    flops = 6 * (drafter.parameters - idle) + (0 if from_scratch else 2 * target.active_parameters)
    rates = setup.profile.flops_per_s
    rate = rates.get(Dtype.BF16) or rates.get(Dtype.FP16) or min(rates.values(), key=lambda one: one.value)
    gpu_s = tokens * flops / (UTILIZATION * rate.value)

    return Training(
        parameters=drafter.parameters,
        training_tokens=tokens,
        gpu_hours=gpu_s / 3600,
        payback_tokens=gpu_s / saved_s if saved_s > 0 else None,
    )
