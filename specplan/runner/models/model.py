"""The interface of a causal language model, as the decoding loop and the drafters use it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from specplan.runner.kernels.attention import Cache, CacheShape
from specplan.runner.kernels.choice import Kernel, Linear
from specplan.runner.layout import PassLayout
from specplan.runner.models.modules import are_experts

_NO_LIMIT = 2**31


@dataclass(frozen=True, slots=True)
class Output:
    logits: Tensor  # [rows, width or 1, vocabulary]
    features: Tensor | None  # [rows, width, feature layers * hidden]


class Model(ABC):
    """A model is made from a transformers model, whose weights it takes over."""

    cache_shapes: list[CacheShape]
    embed: nn.Module
    """Looks up the input embeddings of token ids."""
    head: Linear
    """The output projection alone, without the final norm."""

    def __init__(self, source: Any, kernel: Kernel) -> None:
        self.kernel, self.device, self.dtype = kernel, kernel.device, kernel.activation_dtype
        self.config = config = source.config.get_text_config()
        self.name: str = source.config.name_or_path or config.model_type
        self.hidden_size: int = config.hidden_size
        self.layer_count: int = config.num_hidden_layers
        self.vocab_size: int = source.get_output_embeddings().weight.shape[0]
        self.max_positions = _position_limit(config)
        self.windows = _windows(config)
        stops = getattr(source.generation_config, "eos_token_id", None)
        self.stop_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())
        self.has_kernel_experts = any(map(are_experts, source.modules()))
        self._routers = [part for part in source.modules() if isinstance(getattr(part, "top_k", None), int)]

    @property
    def experts_per_token(self) -> int:
        """The number of experts that each token is routed to, or 0 for a dense model."""
        return max((router.top_k for router in self._routers), default=0)

    @contextmanager
    def routing_to(self, experts: int) -> Iterator[None]:
        """Within this context, each token is routed to only this many experts."""
        usual = [router.top_k for router in self._routers]
        try:
            for router in self._routers:
                router.top_k = experts
            yield
        finally:
            for router, top_k in zip(self._routers, usual, strict=True):
                router.top_k = top_k

    def forward(
        self,
        tokens: Tensor,
        layout: PassLayout,
        cache: Cache,
        *,
        only: Tensor | None = None,
        feature_layers: tuple[int, ...] = (),
        exit_layer: int | None = None,
    ) -> Output:
        """Run `tokens` [rows, width], and write their keys and values to the cache.

        `only` [rows] picks the one token of each row that needs logits. `feature_layers` count as in
        transformers' `hidden_states`: 0 is the embedding, and the layer count is the final norm's output.
        """
        positions = self._positions(layout)
        # The other model of a pair may have a larger, padded vocabulary, and so give an id that we lack.
        ids = layout.pack(tokens).clamp(max=self.vocab_size - 1)
        wanted = (
            None if only is None else only + layout.width * torch.arange(layout.count, device=self.device)
        )
        logits, features = self._run(ids, positions, layout, cache, wanted, feature_layers, exit_layer)
        return Output(
            layout.unpack(logits) if only is None else logits[:, None],
            None if features is None else layout.unpack(features),
        )

    def transform(self, states: Tensor, layout: PassLayout, cache: Cache) -> Tensor:
        """Run only the layers and the final norm, on `states` [tokens, hidden] in place of embeddings."""
        return self._transform(states, self._positions(layout), layout, cache)

    def _positions(self, layout: PassLayout) -> Tensor:
        """Drafts may run past the last position, though no token there is ever kept."""
        return layout.pack(layout.positions).clamp(max=self.max_positions - 1)

    def _transform(self, states: Tensor, positions: Tensor, layout: PassLayout, cache: Cache) -> Tensor:
        raise NotImplementedError

    @abstractmethod
    def _run(
        self,
        ids: Tensor,
        positions: Tensor,
        layout: PassLayout,
        cache: Cache,
        wanted: Tensor | None,
        feature_layers: tuple[int, ...],
        exit_layer: int | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits of the `wanted` tokens (of all, if None), and the features of every token."""


def _position_limit(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # it rescales every cached key beyond this length
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None) or _NO_LIMIT


def _windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None.

    A config keeps every key that its file has, but the model uses only those that its class declares.
    """
    declared = inspect.signature(type(config).__init__).parameters
    window = (config.sliding_window or None) if "sliding_window" in declared else None
    kinds = "layer_types" in declared and config.layer_types
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
