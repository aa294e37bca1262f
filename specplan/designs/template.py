"""Edit a model's config: find which of its sizes can change, and write it with other sizes.

An edited config always reads back as the variant. Transformers builds it too, unless it changes one of the
`foreign` axes, for which the model's family has no key.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.designs import layer_mix
from specplan.designs.result import Shape
from specplan.designs.settings import KEYS, Axis
from specplan.models.architecture import Architecture, Attention, Mlp, Moe, Recurrent, Role
from specplan.models.fields import Fields, as_number
from specplan.models.keys import MEANINGS
from specplan.models.reader import read_config, read_sizes, with_values

Sizes = Mapping[Axis, int]
"""New sizes. For `MIX_AXES` each is a period: every nth layer keeps full attention."""

MIX_AXES = (Axis.SLIDING_LAYERS, Axis.LINEAR_LAYERS)
UNCOUNTED_AXES = (Axis.SLIDING_LAYERS, Axis.MTP_LAYERS)  # they leave the parameter count as it is
HEAD_DIMS = (64, 128, 256)  # those that attention kernels are built for
_SHARED_WIDTH = "shared_expert_intermediate_size"

# Types that take head_dim and num_key_value_heads even where their configs leave them out.
_FREE_HEADS = (
    None,
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3_moe",
    "phi3",
    "granite",
    "olmo2",
)
# Types that can mix windowed and full layers. Ministral is Llama and Mistral with such a mix.
_BECOME_MINISTRAL = ("llama", "mistral")
_TAKE_WINDOWS = (None, "ministral", "qwen2", "qwen3", *_BECOME_MINISTRAL)
_TAKE_LINEAR = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_LAYERS_BY_NUMBER = (
    "attn_layer_indices",
    "full_attn_layers",
    "local_layer_ids",
    "cross_attention_layers",
    "moe_layers",
    "mlp_only_layers",
    "kv_source_layers",
    "num_kv_shared_layers",
    "block_configs",
    "per_layer_config",
    "compress_ratios",
)


def shape_of(model: Architecture) -> Shape:
    main, moe = model.main_attention, model.main_experts
    shared = _shared_width(moe)
    experts = [block.expert_width for block in model.blocks if isinstance(block, Moe)]
    dense = [m.inputs for b in model.blocks if isinstance(b, Mlp) for m in b.matrices if m.split == "inputs"]
    return Shape(
        kv_heads=main.kv_heads if main else 0,
        query_heads=main.query_heads if main else 0,
        head_dim=main.key_dim if main else 0,
        hidden_size=model.hidden_size,
        intermediate_size=min(experts or dense, default=0),
        layers=len(model.layers),
        sliding_layers=sum(n for b, n in model.blocks.items() if isinstance(b, Attention) and b.window),
        mtp_layers=model.mtp_layers,
        experts=moe.experts if moe else 0,
        top_k=moe.top_k if moe else 0,
        shared_experts=max(round(shared / moe.expert_width), 1) if moe and shared else 0,
        linear_layers=sum(n for block, n in model.blocks.items() if isinstance(block, Recurrent)),
        latent_rank=main.value_dim if main and main.value_in_key and not main.compression else 0,
    )


def _shared_width(moe: Moe | None) -> int:
    matrices = moe.matrices if moe else ()
    return sum(m.inputs for m in matrices if m.role is Role.SHARED_EXPERT and m.split == "inputs")


def power_of_two(limit: int) -> int:
    """The largest power of two that is at most `limit`, and at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)


def nearest_first(now: Shape, options: Iterable[Sizes]) -> list[Sizes]:
    """Sort by how many sizes change, then by how much they change."""

    def distance(sizes: Sizes) -> tuple[int, float]:
        scaled = (axis for axis in sizes if axis not in (*MIX_AXES, Axis.MTP_LAYERS, Axis.SHARED_EXPERTS))
        return len(sizes), sum(abs(math.log(sizes[axis] / getattr(now, axis))) for axis in scaled)

    return sorted(options, key=distance)


class Template:
    def __init__(self, config: Mapping[str, Any], model: Architecture) -> None:
        self.config, self.model, self.shape = config, model, shape_of(model)
        self._fields = Fields(config, model.name)
        self._attention = [block for block in model.blocks if isinstance(block, Attention)]
        self.latent = any(block.value_in_key for block in self._attention)
        self.has_experts = model.main_experts is not None
        self.shared_width = _shared_width(model.main_experts)
        self._layer_types = layer_mix.layer_types(model)
        self.keys = dict(KEYS)
        if self.has_experts and self._fields.peek("moe_intermediate_size"):
            self.keys[Axis.INTERMEDIATE_SIZE] = "moe_intermediate_size"

    @cached_property
    def window(self) -> int:
        return next((block.window for block in self._attention if block.window), layer_mix.USUAL_WINDOW)

    @cached_property
    def routing_groups(self) -> tuple[int, int]:
        """The groups that the router divides the experts into, and how many of them one token may use."""
        groups, picked = (
            int(as_number(self._fields.flat.get(key)) or 0) for key in ("n_group", "topk_group")
        )
        return max(groups, 1), max(picked or groups, 1)

    @cached_property
    def foreign(self) -> set[Axis]:
        """The axes whose keys specplan reads, but transformers would ignore for this family."""
        fields, now, family = self._fields, self.shape, self.model.model_type
        lists_layers = fields.has("layer_types") and fields.path("layer_types").endswith("layer_types")
        takes_windows = family in _TAKE_WINDOWS and not self.has_experts and not fields.section_path
        heeded = {
            Axis.SLIDING_LAYERS: takes_windows or 0 < now.sliding_layers < now.layers,
            Axis.LINEAR_LAYERS: now.linear_layers > 0 and (lists_layers or family in _TAKE_LINEAR),
            Axis.SHARED_EXPERTS: fields.has(KEYS[Axis.SHARED_EXPERTS]) or fields.has(_SHARED_WIDTH),
        }
        return {axis for axis, heeds in heeded.items() if not heeds}

    @cached_property
    def _rope_fixes_head_dim(self) -> bool:
        """LongRoPE has a factor for each frequency, and multimodal RoPE divides them into sections."""
        rope = self._fields.flat.get("rope_scaling") or self._fields.flat.get("rope_parameters")
        return isinstance(rope, Mapping) and any(isinstance(value, list) for value in rope.values())

    @cached_property
    def rigid(self) -> dict[Axis, str]:
        """The sizes that cannot be set, each with the reason."""
        reasons = {
            Axis.KV_HEADS: self._rigid_heads() or self._rigid_cache() or self._lacks_key(Axis.KV_HEADS),
            Axis.QUERY_HEADS: self._rigid_heads(),
            Axis.HEAD_DIM: self._rigid_heads() or self._rigid_cache() or self._rigid_head_dim(),
            Axis.HIDDEN_SIZE: self._rigid_hidden(),
            Axis.INTERMEDIATE_SIZE: self._rigid_width(),
            Axis.LAYERS: self._rigid_depth(),
            Axis.SLIDING_LAYERS: self._rigid_mix(),
            Axis.LINEAR_LAYERS: self._rigid_mix(),
            Axis.EXPERTS: self._rigid_experts(),
            Axis.TOP_K: self._rigid_experts(),
            Axis.SHARED_EXPERTS: self._rigid_experts() or self._rigid_shared(),
            Axis.LATENT_RANK: None if self._has_latent_rank else "the model has no latent attention (MLA)",
        }
        return {axis: reason for axis, reason in reasons.items() if reason}

    def values(self, sizes: Sizes) -> dict[str, Any]:
        """The config keys to write. Sizes that were left implied are stated, so that they do not move."""
        now = self.shape
        values: dict[str, Any] = {
            self.keys[axis]: size for axis, size in sizes.items() if axis not in MIX_AXES
        }
        for axis in (Axis.KV_HEADS, Axis.HEAD_DIM, Axis.INTERMEDIATE_SIZE):
            if sizes and axis not in self.rigid and not self._fields.has(self.keys[axis]):
                values.setdefault(self.keys[axis], getattr(now, axis))
        if Axis.INTERMEDIATE_SIZE in sizes and not self.has_experts and self._fields.has(_SHARED_WIDTH):
            # In a model with no routed experts, the shared expert is the MLP.
            values[_SHARED_WIDTH] = sizes[Axis.INTERMEDIATE_SIZE]
        if self.has_experts and self._fields.peek(_SHARED_WIDTH) is not None:
            values |= self._shared_expert_keys(sizes)
        if self.latent and Axis.QUERY_HEADS in sizes and self._fields.peek(KEYS[Axis.KV_HEADS]) != 1:
            values[KEYS[Axis.KV_HEADS]] = sizes[Axis.QUERY_HEADS]  # MLA's configs repeat the query heads
        layers = sizes.get(Axis.LAYERS, now.layers)
        if layers != now.layers:
            values |= {key: _resized(items, layers) for key, items in self._per_layer_lists.items()}
        if self._layer_types and any(axis in sizes for axis in MIX_AXES):
            values |= self._mix_keys(_resized(self._layer_types, layers), sizes)
        return {key: value for key, value in values.items() if value is not None}

    def changed_axes(self, sizes: Sizes, new: Shape) -> list[Axis]:
        """The axes that differ from the original, less those that only restate another change.

        Windowed and linear layers follow the depth, and the head size of latent attention follows its rank.
        """
        restated = (*MIX_AXES, Axis.SHARED_EXPERTS, *([Axis.HEAD_DIM] if self.latent else []))
        return [
            axis
            for axis in Axis
            if getattr(new, axis) != getattr(self.shape, axis) and (axis in sizes or axis not in restated)
        ]

    def allows(self, sizes: Sizes) -> bool:
        """Whether the KV heads divide the query heads, and the query heads the hidden size if required."""
        now = self.shape
        heads, hidden = (
            sizes.get(Axis.QUERY_HEADS, now.query_heads),
            sizes.get(Axis.HIDDEN_SIZE, now.hidden_size),
        )
        if not heads:
            return True
        if Axis.KV_HEADS not in self.rigid and heads % sizes.get(Axis.KV_HEADS, now.kv_heads):
            return False
        # Llama's and Gemma's configs, among others, insist on this even where head_dim is given.
        return hidden % heads == 0 or now.hidden_size % now.query_heads > 0 or self.model.model_type is None

    def edited(self, sizes: Sizes) -> dict[str, Any]:
        return with_values(self.config, self.values(sizes))

    def build(self, sizes: Sizes) -> Architecture | None:
        """The model with these sizes. None if it is invalid, or if kernels or RoPE rule out its head size."""
        if not self.allows(sizes):
            return None
        try:
            model = read_sizes(Fields(self.edited(sizes), self.model.name))
        except SpecplanError:
            return None
        head_dim = model.main_attention.key_dim if model.main_attention else 0
        kept = head_dim == self.shape.head_dim or Axis.LATENT_RANK in sizes
        usable = kept or (head_dim in HEAD_DIMS and not self._rope_fixes_head_dim)
        return model if usable else None

    @cached_property
    def _per_layer_lists(self) -> dict[str, list[Any]]:
        return {
            key: value
            for key, value in self._fields.flat.items()
            if isinstance(value, list)
            and len(value) == self.shape.layers
            and ("layer" in key or key in MEANINGS)
        }

    def _mix_keys(self, kinds: list[str], sizes: Sizes) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if period := sizes.get(Axis.LINEAR_LAYERS):
            kinds = layer_mix.with_linear_layers(kinds, period)
            if not self.shape.linear_layers and self.model.main_attention:
                values |= layer_mix.gated_delta_keys(self.model.main_attention, self.shape.hidden_size)
        if period := sizes.get(Axis.SLIDING_LAYERS):
            kinds = layer_mix.with_windows(kinds, period)
            if "sliding_attention" in kinds:
                values["sliding_window"] = self.window
            if self._fields.peek("use_sliding_window") is not None:
                values["use_sliding_window"] = True
            if self.model.model_type in _BECOME_MINISTRAL and Axis.SLIDING_LAYERS not in self.foreign:
                values |= {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
        return {"layer_types": kinds} | values

    def _shared_expert_keys(self, sizes: Sizes) -> dict[str, Any]:
        """For a config that states the shared experts' width, which keeps its ratio to a routed expert's."""
        if not sizes.keys() & {Axis.SHARED_EXPERTS, Axis.INTERMEDIATE_SIZE}:
            return {}
        now, count_key = self.shape.intermediate_size, KEYS[Axis.SHARED_EXPERTS]
        width = sizes.get(Axis.INTERMEDIATE_SIZE, now)
        if Axis.SHARED_EXPERTS not in sizes:
            return {_SHARED_WIDTH: (self._fields.optional(_SHARED_WIDTH) or 0) * width // now}
        if self._fields.has(count_key):
            return {_SHARED_WIDTH: width}
        return {_SHARED_WIDTH: width * sizes[Axis.SHARED_EXPERTS], count_key: None}

    def _lacks_key(self, axis: Axis) -> str | None:
        key, fields = self.keys[axis], self._fields
        named = fields.peek(key) is not None or fields.path(key).rpartition(".")[2] in fields.flat
        if not named and self.model.model_type not in _FREE_HEADS:
            return f"{self.model.model_type} derives it from the other sizes"
        size = getattr(self.shape, axis)
        other = size + 2
        if axis is Axis.KV_HEADS:
            other = 1 if size > 1 else self.shape.query_heads
        probe = read_config(with_values(self.config, {key: other}), self.model.name)
        return None if getattr(shape_of(probe), axis) == other else f"{fields.path(key)} does not set it"

    def _rigid_heads(self) -> str | None:
        kinds = {(block.query_heads, block.kv_heads, block.key_dim) for block in self._attention}
        if len(kinds) != 1:
            return "the layers differ in their heads" if kinds else "the model has no attention"
        return (
            "each layer lists its own heads"
            if self._lists("num_attention_heads", "num_key_value_heads")
            else None
        )

    def _rigid_cache(self) -> str | None:
        return "latent attention caches one vector for all heads" if self.latent else None

    def _rigid_head_dim(self) -> str | None:
        if self._rope_fixes_head_dim:
            return "the RoPE settings are written for this head size"
        key = self._fields.path("head_dim").rpartition(".")[2]
        if key != "head_dim" and "head_dim" in self._fields.family.defaults:
            return f"transformers does not take it from {key}"
        return self._lacks_key(Axis.HEAD_DIM)

    def _rigid_hidden(self) -> str | None:
        if self._fields.has("mamba_d_state") or any(isinstance(b, Recurrent) for b in self.model.blocks):
            return "the recurrent layers' sizes are tied to it"
        for name, part in self.config.items():
            tower = isinstance(part, Mapping) and name not in self._fields.section_path
            if tower and any(
                "hidden" in key and size == self.shape.hidden_size for key, size in part.items()
            ):
                return f"{name} is tied to it"
        return None

    def _rigid_width(self) -> str | None:
        if not self.shape.intermediate_size:
            return "the model has no MLP"
        if self._lists(self.keys[Axis.INTERMEDIATE_SIZE]):
            return "each layer lists its own width"
        return self._lacks_key(Axis.INTERMEDIATE_SIZE)

    def _rigid_depth(self) -> str | None:
        fields = self._fields
        named = [name for name in _LAYERS_BY_NUMBER if fields.given(name)]
        named += [name for name in ("layer_types", "indexer_types") if isinstance(fields.given(name), str)]
        return f"{fields.path(named[0])} is written for this depth" if named else None

    def _rigid_mix(self) -> str | None:
        if not self._attention:
            return "the model has no attention"
        if self._layer_types is None:
            return "its layers share or compress their caches, or do not each have one mixer"
        if (
            self._lists("sliding_window")
            or self._fields.has("per_layer_config")
            or self._fields.has("indexer_types")
        ):
            return "each layer lists its own attention"
        return None

    def _rigid_experts(self) -> str | None:
        if not self.has_experts:
            return "the model has no experts"
        if self._lists("num_experts", "num_experts_per_tok", "moe_intermediate_size"):
            return "each layer lists its own experts"
        return "its router may choose no expert at all" if self._fields.peek("zero_expert_num") else None

    def _rigid_shared(self) -> str | None:
        return "the dense MLP is its shared expert" if self._fields.flag("enable_moe_block") else None

    @property
    def _has_latent_rank(self) -> bool:
        return self.shape.latent_rank > 0 and self._fields.peek(KEYS[Axis.LATENT_RANK]) is not None

    def _lists(self, *names: str) -> bool:
        fields = self._fields
        return fields.has("block_configs") or any(isinstance(fields.given(name), list) for name in names)


def _resized(items: list[Any], count: int) -> list[Any]:
    """Shorten a per-layer list to `count`, or extend it by repeating the pattern of its second half."""
    if len(items) == count:
        return items
    return (items + items[-period_of(items[len(items) // 2 :]) :] * count)[:count]


def period_of(items: list[Any]) -> int:
    """The length of the shortest pattern that the list repeats."""
    return next(step for step in range(1, len(items) + 1) if items[step:] == items[: len(items) - step])
