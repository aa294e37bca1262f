"""Our own layers for the Llama family, which take far fewer operations than transformers' do.

A small drafter's pass would otherwise be mostly the overhead of dispatching and launching them.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from specplan.runner.kernels.attention import Cache, CacheShape, LayerCache, Scoring
from specplan.runner.kernels.choice import Kernel, Linear, Native
from specplan.runner.kernels.layer_ops import Norm, Rotation
from specplan.runner.kernels.native.layer import NativeLayer
from specplan.runner.kernels.native.ops import PackedLinear
from specplan.runner.layout import PassLayout
from specplan.runner.models.model import Model
from specplan.runner.models.modules import Embedding, adopt

_FAMILY = {"glm4_moe", "llama", "ministral", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
_FIXED_ROPES = {"default", "linear", "llama3", "yarn"}


class Rotary:
    """Computes each pass's rotation, with the frequencies of one of transformers' rotary embeddings."""

    def __init__(self, module: Any, kernel: Kernel) -> None:
        frequencies = module.inv_freq.to(kernel.device, torch.float32)
        self._frequencies = torch.cat([-frequencies, frequencies])  # cos is even, and sin gets its sign
        self._scale, self._dtype = module.attention_scaling, kernel.activation_dtype

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        return Rotation(
            (angles.cos() * self._scale).to(self._dtype), (angles.sin() * self._scale).to(self._dtype)
        )


def joined(kernel: Kernel, *linears: Any) -> Linear:
    """Join linear layers that share their input into one, whose outputs lie side by side."""
    if len(linears) == 1:
        return kernel.linear(linears[0].weight, linears[0].bias)
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return kernel.linear(torch.cat([linear.weight for linear in linears]), bias)


class SelfAttention:
    """Takes over a Llama-like attention module of transformers. Maps [tokens, inputs] to [tokens, hidden]."""

    def __init__(self, module: Any, kernel: Kernel, window: int | None = None) -> None:
        dim = module.head_dim
        self.kernel, self.heads = kernel, module.q_proj.out_features // dim
        self.shape = CacheShape(module.k_proj.out_features // dim, dim, dim)
        self.scoring = Scoring(module.scaling, window)
        self.qkv = joined(kernel, module.q_proj, module.k_proj, module.v_proj)
        self.out = joined(kernel, module.o_proj)
        self.head_norms = [
            Norm.of(getattr(module, name), kernel) for name in ("q_norm", "k_norm") if hasattr(module, name)
        ]

    def __call__(self, x: Tensor, rotate: Rotation, layout: PassLayout, cache: LayerCache) -> Tensor:
        query = self.kernel.rotate_and_store(self.qkv(x), self.head_norms, rotate, layout, cache)
        return self.out(layout.pack(self.kernel.attend(query, cache, layout, self.scoring)).flatten(1))


class GatedMlp:
    def __init__(self, module: Any, kernel: Kernel) -> None:
        self.kernel = kernel
        self.gate_up = joined(kernel, module.gate_proj, module.up_proj)
        self.down = joined(kernel, module.down_proj)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activations(x))

    def activations(self, x: Tensor) -> Tensor:
        return self.kernel.gate(self.gate_up(x))


class Layer:
    """Takes over a Llama-like decoder layer of transformers, and maps [tokens, hidden] to the same.

    On the Triton kernel a dense layer is ten launches: four products, two norms, RoPE with the cache write,
    attention, the merge of its splits (if there are any), and the activation.
    """

    def __init__(self, module: Any, kernel: Kernel, window: int | None = None) -> None:
        self.attention_norm = Norm.of(module.input_layernorm, kernel)
        self.attention = SelfAttention(module.self_attn, kernel, window)
        self.mlp_norm = Norm.of(module.post_attention_layernorm, kernel)
        self.mlp: Callable[[Tensor], Tensor]
        if hasattr(module.mlp, "experts"):
            mixture = adopt(module.mlp, kernel)
            self.mlp = lambda x: mixture(x[None])[0]
        else:
            self.mlp = GatedMlp(module.mlp, kernel)

    def __call__(
        self, x: Tensor, rotate: Rotation, layout: PassLayout, cache: LayerCache, inputs: Tensor | None = None
    ) -> Tensor:
        """Attention takes `inputs`, if they are given, in place of the norm of `x`."""
        kernel = self.attention.kernel
        normed = kernel.add_and_norm(x, None, self.attention_norm)[1] if inputs is None else inputs
        x, normed = kernel.add_and_norm(x, self.attention(normed, rotate, layout, cache), self.mlp_norm)
        if isinstance(self.mlp, GatedMlp):  # `x` is now a new tensor, which the product may overwrite
            return kernel.add_product(x, self.mlp.down, self.mlp.activations(normed))
        return x + self.mlp(normed)


def fastest_form(layer: Layer) -> Layer | NativeLayer:
    """The same layer as one call into C, if its kernel is the native one."""
    attention, mlp = layer.attention, layer.mlp
    if not isinstance(attention.kernel, Native):
        return layer
    dense = [mlp.gate_up, mlp.down] if isinstance(mlp, GatedMlp) else []
    return NativeLayer(
        attention_norm=layer.attention_norm,
        head_norms=attention.head_norms,
        mlp_norm=layer.mlp_norm,
        heads=attention.heads,
        shape=attention.shape,
        scoring=attention.scoring,
        matrices=cast(list[PackedLinear], [attention.qkv, attention.out, *dense]),
        experts=None if dense else mlp,
    )


class FusedModel(Model):
    @staticmethod
    def suits(config: Any) -> bool:
        return (
            config.model_type in _FAMILY
            and config.hidden_act == "silu"
            and config.rope_parameters["rope_type"] in _FIXED_ROPES
            and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        )

    def __init__(self, source: Any, kernel: Kernel) -> None:
        super().__init__(source, kernel)
        body = source.model
        self.embed = Embedding(kernel, body.embed_tokens.weight)
        self.rotary = Rotary(body.rotary_emb, kernel)
        # Each layer is freed as soon as it has been converted, so the weights are never held twice.
        layers = [Layer(body.layers.pop(0), kernel, window) for window in self.windows]
        self.layers = [fastest_form(layer) for layer in layers]
        self.norm = Norm.of(body.norm, kernel)
        self.head = joined(kernel, source.lm_head)
        self.cache_shapes = [layer.attention.shape for layer in layers]

    def _transform(self, states: Tensor, positions: Tensor, layout: PassLayout, cache: Cache) -> Tensor:
        rotate = self.rotary(positions)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            states = layer(states, rotate, layout, layer_cache)
        return self.norm(states)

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
        x, rotate = self.embed(ids), self.rotary(positions)
        states = {}
        for index, layer in enumerate(self.layers[:exit_layer]):
            if index in feature_layers:
                states[index] = x
            x = layer(x, rotate, layout, cache[index])
        x = states[self.layer_count] = self.norm(x)
        features = [states[layer] for layer in feature_layers]
        return self.head(x if wanted is None else x[wanted]), torch.cat(features, -1) if features else None
