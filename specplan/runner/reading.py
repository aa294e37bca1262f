"""A draft model's choices at every token of a text that another model wrote.

Nothing is rolled back, so this runs transformers' own modules, and takes recurrent models too.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.runner.faults import watching_device
from specplan.runner.kernels.choice import TORCH_DTYPES
from specplan.runner.models.checkpoints import read_config, reading
from specplan.runner.models.loading import load_source

RANKS = 10
"""llama.cpp's confidence is the first choice's share among so many."""
_CHUNK_TOKENS = 512
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"
"""transformers renamed it within version 5."""


class Choices(NamedTuple):
    ranks: NDArray[np.int64]
    """Where the text's token stands among the model's choices, from 0. RANKS if it is not among them."""
    confidences: NDArray[np.float32]


class Reader:
    def __init__(self, location: str, device: torch.device, dtype: Dtype | None) -> None:
        config = read_config(location)
        if getattr(config, "quantization_config", None):
            raise SpecplanError(f"{location} is quantized. Give the model that it was made from as --draft.")
        # Most CPUs multiply 16-bit matrices several times slower than float32.
        is_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        usual = Dtype.BF16 if is_ampere else Dtype.FP32
        with watching_device("while loading the draft model", "Free some memory, or give --device cpu."):
            self._model = load_source(location, config, TORCH_DTYPES[dtype or usual]).eval().to(device)
        self._name, self._device = location, device
        self._vocab_size = self._model.get_input_embeddings().weight.shape[0]
        self.max_positions: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._cache: Any = None
        self._cached = np.zeros(0, np.int64)

    @torch.inference_mode()
    def choices(self, ids: NDArray[np.int64], first: int) -> Choices:
        """For the tokens from `first` on. What the text shares with the one before is not read again."""
        tokens = torch.from_numpy(ids).to(self._device)
        known = tokens.clamp(max=self._vocab_size - 1)  # the target may have special tokens of its own
        ranks, confidences = [], []
        with (
            watching_device("while replaying the replies", "Free some memory, or give --device cpu."),
            reading(f"the replies into {self._name}"),
        ):
            for start in range(self._reuse(ids[: first - 1]), len(ids) - 1, _CHUNK_TOKENS):
                stop = min(start + _CHUNK_TOKENS, len(ids) - 1)
                wanted = stop - max(start, first - 1)
                output = self._model(
                    input_ids=known[None, start:stop],
                    use_cache=True,
                    logits_to_keep=max(wanted, 1),
                    **{_CACHE: self._cache},
                )
                self._cache = output[_CACHE]
                if wanted > 0:
                    logits, best = output.logits[0, -wanted:].topk(RANKS)
                    ranks.append((best != tokens[stop - wanted + 1 : stop + 1, None]).cumprod(1).sum(1))
                    confidences.append(logits.float().softmax(1)[:, 0])
        self._cached = ids[:-1]
        choices = Choices(torch.cat(ranks).cpu().numpy(), torch.cat(confidences).cpu().numpy())
        if not np.isfinite(choices.confidences).all():
            raise SpecplanError(f"{self._name} gives logits that are not finite. Give --weight-dtype fp32.")
        return choices

    def _reuse(self, ids: NDArray[np.int64]) -> int:
        """How many of `ids` the cache holds, once it is cut to them. Windows and states cannot be cut."""
        most = min(len(ids), len(self._cached))
        same = int((ids[:most] == self._cached[:most]).cumprod().sum())
        if same < len(self._cached):
            if same and all(type(layer) is DynamicLayer for layer in self._cache.layers):
                self._cache.crop(same - len(self._cached))
            else:
                self._cache, same = None, 0
        return same
