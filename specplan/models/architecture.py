"""A model as the cost model sees it: layers of blocks, each with its matrices and its cache."""

import re
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple

from specplan.core.dtypes import WEIGHT_FORMATS, Dtype, WeightFormat
from specplan.core.methods import Method
from specplan.core.names import EngineName


class Role(StrEnum):
    """The parts of a model that quantisation treats differently."""

    ATTENTION = "attention"
    RECURRENT = "recurrent"
    MLP = "mlp"
    EXPERT = "expert"
    SHARED_EXPERT = "shared expert"
    ROUTER = "router"
    HEAD = "head"
    EMBEDDING = "embedding"


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix that every token is multiplied by, fused as in engines (QKV; gate and up)."""

    role: Role
    inputs: int
    outputs: int
    split: Literal["outputs", "inputs", "none"]
    """The dimension that tensor parallelism splits."""
    kv_outputs: int = 0
    """How many outputs are keys and values. They are split no further once tp exceeds the KV heads."""

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True, slots=True)
class Indexer:
    """Sparse attention: small heads score every cached entry, and each query reads the `top_k` best."""

    top_k: int
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class Attention:
    """Softmax attention over a cache. MLA is in absorbed form: one KV head whose key includes the value."""

    matrices: tuple[Matrix, ...]
    query_heads: int
    kv_heads: int
    key_dim: int
    """Width of the query-key product. MLA: latent + rope."""
    value_dim: int
    """Width of the weighted sum. MLA: the latent."""
    value_in_key: bool = False
    """The cache holds one vector that serves as both key and value."""
    window: int | None = None
    chunked: bool = False
    """`window` is a chunk that restarts, so that half of it is read on average."""
    indexer: Indexer | None = None
    compression: int | None = None
    """Beyond its window, the layer attends to one pooled entry per this many tokens."""
    borrows_cache: bool = False
    """The layer reads an earlier layer's cache and has none of its own."""
    source_tokens: int | None = None
    """Cross-attention: the encoder positions that it reads, in place of the context."""
    other_parameters: int = 0

    @property
    def group_size(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def entry_values(self) -> int:
        """Numbers cached for one token in one KV head."""
        return self.key_dim if self.value_in_key else self.key_dim + self.value_dim


@dataclass(frozen=True, slots=True)
class Recurrent:
    """A block with a fixed-size state in place of a cache: Mamba, linear attention, a short convolution."""

    name: str
    matrices: tuple[Matrix, ...]
    state_values: int
    """Numbers kept for each sequence."""
    other_parameters: int = 0


@dataclass(frozen=True, slots=True)
class Mlp:
    matrices: tuple[Matrix, ...]
    other_parameters: int = 0


@dataclass(frozen=True, slots=True)
class Moe:
    matrices: tuple[Matrix, ...]
    """What every token passes through: the router, shared experts, latent projections."""
    experts: int
    top_k: int
    expert_inputs: int
    expert_width: int
    gated: bool = True
    other_parameters: int = 0

    @property
    def expert_parameters(self) -> int:
        """Weights in one routed expert."""
        return (3 if self.gated else 2) * self.expert_inputs * self.expert_width


Block = Attention | Recurrent | Mlp | Moe
Layer = tuple[Block, ...]


def block_parameters(block: Block) -> int:
    routed = block.experts * block.expert_parameters if isinstance(block, Moe) else 0
    return sum(matrix.parameters for matrix in block.matrices) + routed + block.other_parameters


@dataclass(frozen=True, slots=True)
class Precision:
    """The number format of each part of a model."""

    dtype: Dtype = Dtype.BF16
    """Activations, and the weights that are not quantised."""
    quantized: tuple[tuple[Role, WeightFormat], ...] = ()
    kv_dtype: Dtype | None = None
    from_gguf_file: bool = False
    """The formats were counted from a GGUF file's tensors."""
    scale_block: int | None = None
    """For block-quantised fp8, the rows of a matrix that share a scale."""
    is_unknown: bool = False
    """The config names a quantisation whose size specplan cannot tell."""

    def format_of(self, role: Role) -> WeightFormat:
        for quantized_role, weight in reversed(self.quantized):
            if quantized_role is role:
                return weight
        return WEIGHT_FORMATS[self.dtype]

    @property
    def is_gguf(self) -> bool:
        return (
            any(weight.tensor_type for _, weight in self.quantized if weight.bits < 16) or self.from_gguf_file
        )


@dataclass(frozen=True, slots=True)
class DrafterSpec:
    """The drafting settings in a trained drafter's config. Its layers are read like any model's."""

    method: Method
    max_draft_length: int | None = None
    block_size: int | None = None
    """Positions that DFlash or DSpark fills in one pass."""
    draft_vocab_size: int | None = None
    target_hidden_size: int | None = None
    target_layers_read: int | None = None
    """How many of the target's hidden states it projects."""
    markov_rank: int | None = None
    """The width of DSpark's Markov head. It is 0 if there is no such head, and None if not stated."""
    medusa_layers: int | None = None
    """Residual blocks in each Medusa head. The number of heads is `max_draft_length`."""
    variant: str | None = None
    """A relative of the method that is costed as the method itself, such as dflash2."""
    method_is_guessed: bool = False
    """The config names no method, and only its shape suggests this one."""
    target_depth: int | None = None
    """The number of layers in the target that it was trained for."""
    last_layer_read: int | None = None
    """The highest number among the target's layers that it reads."""
    speculators_layout: bool = False
    """Its config is as the speculators library writes it."""


class Installed(NamedTuple):
    """A model that a desktop app holds, and its files."""

    app: EngineName
    name: str
    path: str
    projector: str | None = None
    draft: str | None = None
    mlx: bool = False
    """The app runs it with MLX, and `path` is its config."""
    also_mlx: bool = False
    """It has an MLX copy too, which it prefers on a Mac."""
    repacked: bool = False
    """The app has its own layout of tensors in this file, which llama-server does not read."""
    context: int | None = None
    """The tokens that its own settings give a request."""


@dataclass(frozen=True)
class Architecture:
    """The text decoder of a model. Equal layers should be one object, which keeps counting them cheap."""

    name: str
    model_type: str | None
    hidden_size: int
    vocab_size: int
    layers: tuple[Layer, ...]
    tied_embeddings: bool = False
    other_parameters: int = 0
    """Weights outside the layers, embeddings and output head: position tables and the final norm."""
    table_parameters: int = 0
    """Those of n-gram embedding tables, which engines keep in host memory. They are not in `parameters`."""
    uncounted_key: str | None = None
    """A key of the config that adds weights that we cannot count."""
    vision_size: tuple[int, int] | None = None
    """The layers and width of the checkpoint's image encoder, each 0 if it is not stated by that name."""
    projector_bytes: int | None = None
    """The vision projector that is loaded with this GGUF file. It is 0 if there is one of unknown size."""
    precision: Precision = field(default_factory=Precision)
    max_positions: int | None = None
    rope_type: str | None = None
    """How its rotary positions are scaled, if they are."""
    mtp_layers: int = 0
    encoder_layers: tuple[Layer, ...] = ()
    drafter: DrafterSpec | None = None
    bundled_drafter: "Architecture | None" = None
    """A DSpark drafter whose weights are in this model's own checkpoint."""
    variant_of: str | None = None
    """The model type of the design from which `design` derived it, whose typical acceptance it keeps."""
    made_from: str | None = field(default=None, compare=False)
    """The name that its config carries: its own, or that of the model from which it was made."""
    installed: Installed | None = None
    has_own_code: bool = False
    """The config names Python files in the checkpoint, which an engine runs only with the user's consent."""
    unread_drafting_keys: tuple[str, ...] = ()
    """Keys of the config that were not read, and whose names suggest that they change how it drafts."""
    defaults: tuple[str, ...] = ()
    """Values that the config left out, each as `key = value`."""
    warnings: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return self.parameters  # hashing every layer would take longer than most of what is cached by it

    @property
    def has_projector(self) -> bool:
        return self.projector_bytes is not None or self.vision_size is not None

    @property
    def kind(self) -> Literal["decoder", "encoder-decoder", "drafter"]:
        if self.drafter:
            return "drafter"
        return "encoder-decoder" if self.encoder_layers else "decoder"

    @cached_property
    def blocks(self) -> Counter[Block]:
        """Each distinct block, with the number of times that it occurs."""
        repeats = Counter(map(id, self.layers))
        counts: Counter[Block] = Counter()
        for key, layer in {id(layer): layer for layer in self.layers}.items():
            for block in layer:
                counts[block] += repeats[key]
        return counts

    @cached_property
    def main_attention(self) -> Attention | None:
        """The most common self-attention block, preferring full to windowed. It sets the model's G."""
        blocks = [b for b in self.blocks if isinstance(b, Attention) and b.source_tokens is None]
        return max(blocks, key=lambda block: (block.window is None, self.blocks[block]), default=None)

    @cached_property
    def main_experts(self) -> Moe | None:
        """The first mixture of experts. None for a dense model."""
        return next((block for block in self.blocks if isinstance(block, Moe)), None)

    @cached_property
    def has_compressed_attention(self) -> bool:
        return any(isinstance(block, Attention) and block.compression for block in self.blocks)

    @cached_property
    def parameters(self) -> int:
        vocabulary = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        layers = sum(count * block_parameters(block) for block, count in self.blocks.items())
        return vocabulary + layers + self.other_parameters

    @property
    def active_parameters(self) -> int:
        """`parameters` less the routed experts that one token does not use."""
        return self.parameters - sum(
            count * (block.experts - block.top_k) * block.expert_parameters
            for block, count in self.blocks.items()
            if isinstance(block, Moe)
        )


def generation_of(model_type: str | None) -> str:
    """One name for the dense and MoE models of a generation, as a config or a GGUF file spells their type."""
    return re.sub(r"text|moe|[^a-z0-9]", "", (model_type or "").lower())
