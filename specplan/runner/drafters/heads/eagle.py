"""EAGLE (Li et al. 2024) and EAGLE-3 (Li et al. 2025)."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from specplan.runner.drafters.heads.backbone import Backbone
from specplan.runner.drafters.heads.parts import Parts
from specplan.runner.drafters.heads.serial import SerialHead
from specplan.runner.kernels.choice import Linear
from specplan.runner.kernels.layer_ops import Norm
from specplan.runner.layout import PassLayout
from specplan.runner.models.fused import Layer, fastest_form


class _EagleFamily(SerialHead):
    """Llama layers, of which the first differs in what its attention is given."""

    def __init__(self, parts: Parts, backbone: Backbone, first: Any, output: Linear) -> None:
        config, kernel = parts.config, parts.kernel
        self._rotary = backbone.rotary
        modules = [first, *map(backbone.layer, range(1, config.num_hidden_layers))]
        layers = [Layer(module, kernel, config.window(index)) for index, module in enumerate(modules)]
        self._first, *self._further = map(fastest_form, layers)
        self.cache_shapes = [layer.attention.shape for layer in layers]
        self._embed, self._output, self._widen = parts.embedding(), output, parts.widening()

    @abstractmethod
    def _join(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The first attention's input, and what its output is added to."""

    def step(self, tokens: Tensor, states: Tensor, layout: PassLayout) -> Tensor:
        rotate = self._rotary(layout.pack(layout.positions))
        inputs, x = self._join(self._embed(tokens), states)
        x = self._first(x, rotate, layout, self.cache[0], inputs)
        for layer, cache in zip(self._further, self.cache[1:], strict=True):
            x = layer(x, rotate, layout, cache)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return self._widen(self._output(states))


class Eagle(_EagleFamily):
    """Predicts the target's next state as it is after the final norm, so it has none of its own."""

    def __init__(self, parts: Parts) -> None:
        backbone = Backbone(parts)
        first = backbone.blank_layer(0)
        del first.input_layernorm
        self._fc = parts.linear("fc", parts.hidden_size + parts.target.hidden_size, parts.hidden_size)
        parts.fill("layers.0", first).input_layernorm = first.post_attention_layernorm  # never applied
        super().__init__(parts, backbone, first, parts.output())
        self.feature_layers = (parts.target.layer_count,)

    def _join(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        joined = self._fc(torch.cat([embeddings, states], -1))
        return joined, joined


class Eagle3(_EagleFamily):
    """Reads a low, a middle and a high layer, and attends to the embedding and the state side by side."""

    def __init__(self, parts: Parts) -> None:
        self._config, hidden, target = parts.config, parts.hidden_size, parts.target
        depth = target.layer_count
        self.feature_layers = self._config.feature_layers or (min(2, depth), depth // 2, max(depth - 3, 0))
        count = len(self.feature_layers)
        self._fc = parts.linear("fc", count * target.hidden_size, hidden)
        self._feature_norms = []
        if self._config.norm_before_fc:
            self._feature_norms = [parts.norm("input_norm", count * target.hidden_size)]
        elif self._config.fc_norm:
            self._feature_norms = [parts.norm(f"fc_norm.{part}", target.hidden_size) for part in range(count)]
        self._state_norm, self._norm = parts.norm("layers.0.hidden_norm", hidden), parts.norm("norm", hidden)
        backbone = Backbone(parts)
        first = backbone.blank_layer(0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False, device="meta"))
        super().__init__(parts, backbone, parts.fill("layers.0", first), parts.output(own=parts.is_random))
        self._embedding_norm = Norm.of(first.input_layernorm, parts.kernel)

    def states_from(self, features: Tensor) -> Tensor:
        if norms := self._feature_norms:
            pieces = zip(norms, features.chunk(len(norms), -1), strict=True)
            features = torch.cat([norm(piece) for norm, piece in pieces], -1)
        return self._fc(features)

    def _join(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        inputs = torch.cat([self._embedding_norm(embeddings), normed], -1)
        return inputs, normed if self._config.norm_before_residual else states

    def step(self, tokens: Tensor, states: Tensor, layout: PassLayout) -> Tensor:
        states = super().step(tokens, states, layout)
        return self._norm(states) if self._config.norm_output else states

    def logits(self, states: Tensor) -> Tensor:
        return super().logits(states if self._config.norm_output else self._norm(states))
