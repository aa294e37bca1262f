"""What another number of MTP layers costs, and how much more must be accepted for it to pay."""

from dataclasses import replace

import numpy as np

from specplan.cost.device import Array
from specplan.designs.result import MtpDepth, Score, Variant
from specplan.setup.setup import DraftingSetup
from specplan.speculation.lengths import drafts
from specplan.speculation.round import at

_BISECTIONS = 12
_MOST_SCALE = 4.0


def mtp_depth(
    variant: Variant, setup: DraftingSetup, original: Score, original_setup: DraftingSetup
) -> MtpDepth:
    """Both setups are those of the first load. The variant keeps its best draft length throughout."""
    length, curve = variant.draft_length, setup.require_expectation().curve
    layers, layers_now = setup.target.mtp_layers, original_setup.target.mtp_layers

    def outcome(survival: Array) -> tuple[float, float]:
        """The accept length, and the speed as a share of the original's."""
        changed = replace(curve, measured=tuple(np.minimum(survival, 1).tolist()))
        trial = replace(setup, expectation=replace(setup.require_expectation(), curve=changed))
        prediction = trial.predict([length])
        rate = at(prediction.tokens_per_s_per_gpu, 1)
        return at(prediction.accept_length, 1), rate / original.tokens_per_s_per_gpu

    break_even = without_fade = None
    if length and outcome(np.ones(length))[1] >= 1:
        low, high = 0.0, _MOST_SCALE
        for _ in range(_BISECTIONS):
            scale = (low + high) / 2
            accept_length, gain = outcome(scale * curve.survival(length))
            low, high, break_even = (low, scale, accept_length) if gain >= 1 else (scale, high, break_even)
    if length and layers > layers_now:
        # Each added layer does as well as the last trained one, and the fade starts only after them.
        chances = curve.conditional(max(length, layers_now))
        repeats = np.where(np.arange(len(chances)) == layers_now - 1, 1 + layers - layers_now, 1)
        without_fade = outcome(np.repeat(chances, repeats)[:length].cumprod())[1]
    return MtpDepth(
        layers=layers,
        variant=variant.name,
        added_bytes=round(setup.server.memory.drafter_bytes - original_setup.server.memory.drafter_bytes),
        draft_length=length,
        accept_length=float(drafts(setup.server, [length], curve)[1][0]),
        break_even_accept_length=break_even,
        gain=variant.tokens_per_s_per_gpu / original.tokens_per_s_per_gpu,
        gain_without_fade=without_fade,
    )
