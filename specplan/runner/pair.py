"""A target and its drafter, from what the user named."""

from dataclasses import dataclass

import torch

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.names import Method
from specplan.runner.checkpoints import check_tokenizers, read_config
from specplan.runner.drafter import Drafter
from specplan.runner.drafters import DraftModel, Ngram, expert_skip, layer_skip
from specplan.runner.kernels import choose_kernel
from specplan.runner.loading import check_runnable, load_model, stored_dtype
from specplan.runner.model import Model


@dataclass(frozen=True, slots=True)
class Pair:
    target: Model
    drafter: Drafter | None


def load_pair(
    model: str,
    method: Method | None,
    draft: str | None = None,
    *,
    device: torch.device,
    dtype: Dtype | None = None,
    kernel_name: str | None = None,
    random_weights: bool = False,
    exit_layer: int | None = None,
    draft_experts: int | None = None,
) -> Pair:
    """Both run on one kernel, for `dtype` or else the target's own. What can be refused early, is."""
    configs = [read_config(model)]
    kernel = choose_kernel(device, dtype or stored_dtype(configs[0]), kernel_name)
    if method == Method.DRAFT_MODEL:
        if draft is None:
            raise SpecplanError("draft-model needs a model to draft with. Give --draft.")
        check_runnable([*configs, read_config(draft)], kernel)
        check_tokenizers(model, draft)
        drafter = DraftModel(load_model(draft, kernel, random_weights=random_weights))
        return Pair(load_model(model, kernel, random_weights=random_weights), drafter)
    target = load_model(model, kernel, random_weights=random_weights)
    match method:
        case None:
            return Pair(target, None)
        case Method.NGRAM:
            return Pair(target, Ngram())
        case Method.LAYER_SKIP:
            return Pair(target, layer_skip(target, exit_layer))
        case Method.EXPERT_SKIP:
            return Pair(target, expert_skip(target, draft_experts))
    raise SpecplanError(f"The runner cannot draft by {method}. Choose another --method.")
