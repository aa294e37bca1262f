"""The function that builds each method's passes. docs/dev/extending.md says how to add a method."""

from collections.abc import Callable

from specplan.core.methods import Method
from specplan.speculation.drafter import Drafter, DrafterInputs
from specplan.speculation.methods import autoregressive, parallel, weightless

METHODS: dict[Method, Callable[[DrafterInputs], Drafter]] = {
    Method.DRAFT_MODEL: autoregressive.draft_model,
    Method.EAGLE: autoregressive.eagle,
    Method.EAGLE3: autoregressive.eagle3,
    Method.MTP: autoregressive.mtp,
    Method.MEDUSA: parallel.medusa,
    Method.DFLASH: parallel.dflash,
    Method.DSPARK: parallel.dspark,
    Method.NGRAM: weightless.ngram,
    Method.LOOKAHEAD: weightless.lookahead,
    Method.LAYER_SKIP: weightless.layer_skip,
    Method.EXPERT_SKIP: weightless.expert_skip,
    Method.PARD: parallel.pard,
    Method.PEAGLE: parallel.peagle,
    Method.SUFFIX: weightless.suffix,
}
