"""Which blocks each layer has. Configs state this as lists, patterns, periods or flags."""

import operator
import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from specplan.core.errors import SpecplanError
from specplan.models.fields import MAX_LAYERS, Fields, as_number, brief
from specplan.models.layer_sizes import LayerSizes, layer_sizes


class Mixer(StrEnum):
    """How a layer mixes tokens."""

    FULL = "full"
    SLIDING = "sliding"
    CHUNKED = "chunked"
    INDEXED = "indexed"
    COMPRESSED = "compressed"
    COMPRESSED_SPARSE = "compressed sparse"
    CROSS = "cross"
    RECURRENT = "recurrent"
    CONVOLUTION = "convolution"
    NONE = "none"


class LayerPlan(NamedTuple):
    """Everything that can make one layer differ from another. Equal plans are built once."""

    mixer: Mixer
    dense: bool = False
    experts: bool = False
    beside_recurrent: bool = False
    """A recurrent mixer runs beside the attention."""
    borrows_cache: bool = False
    borrows_index: bool = False
    sizes: LayerSizes = ()


_WORDS = {
    Mixer.FULL: "full_attention attention full global hybrid * G",
    Mixer.SLIDING: "sliding_attention sliding_window_attention sliding local hybrid_sliding L",
    Mixer.CHUNKED: "chunked_attention chunked",
    Mixer.INDEXED: "indexed_attention sparse_attention deepseek_sparse_attention",
    Mixer.COMPRESSED: "heavily_compressed_attention",
    Mixer.COMPRESSED_SPARSE: "compressed_sparse_attention",
    Mixer.CROSS: "cross_attention",
    Mixer.RECURRENT: "linear_attention linear mamba mamba2 recurrent lightning-attn M",
    Mixer.CONVOLUTION: "conv",
    Mixer.NONE: "mlp moe - E",
}
_MIXERS = {word: mixer for mixer, words in _WORDS.items() for word in words.split()}
_EXPERT_WORDS = ("moe", "E")

# Lists with a number for each layer: the layer type at 0, and at any other value.
_SWITCH_LISTS = {
    "attn_type_list": ("linear", "full"),
    "hybrid_layer_pattern": ("full", "sliding"),
    "sparse_attention_freq": ("full", "indexed_attention"),
    "no_rope_layers": ("full", "chunked"),
}
# Lists of layer numbers: the first number, the type of the listed layers, and that of the rest.
_INDEX_LISTS = {
    "attn_layer_indices": (0, "full", "linear"),
    "full_attn_layers": (1, "full", "linear"),
    "local_layer_ids": (0, "sliding", "full"),
}
# Keys that give a period n: every nth layer has full attention, and the rest have the type given here.
_PERIODS = {
    "full_attention_interval": "linear",
    "attn_layer_period": "linear",
    "sliding_window_pattern": "sliding",
    "no_rope_layer_interval": "chunked",
}


def layer_plans(fields: Fields) -> list[LayerPlan]:
    count = _layer_count(fields)
    words = _layer_types(fields, count)
    for index in _indices(fields, "cross_attention_layers", count):
        words[index] = "cross_attention"
    if fields.has("index_topk") and {*words} == {"linear_attention", "full_attention"}:
        # Qwen4's checkpoints call their sparse layers full, and transformers reads them so.
        words = [word.replace("full", "indexed") for word in words]
    mixers = {word: _mixer(fields, word) for word in dict.fromkeys(words)}
    if Mixer.NONE in mixers.values():  # each layer is one block
        feeds = [(word in ("mlp", "-"), word in _EXPERT_WORDS) for word in words]
    else:
        feeds = _feed_forwards(fields, count)
    parallel = "hybrid" if fields.peek("mamba_d_state") else None
    own_sizes = map(operator.add, layer_sizes(fields, count), _ratios(fields, count))
    borrowed = _cache_borrowers(fields, count), _index_borrowers(fields, count)
    rows = list(zip(words, feeds, *borrowed, own_sizes, strict=True))

    def plan(word: str, feed: tuple[bool, bool], cache: bool, index: bool, sizes: LayerSizes) -> LayerPlan:
        return LayerPlan(mixers[word], *feed, word == parallel, cache, index, sizes)

    plans = {row: plan(*row) for row in set(rows)}
    return [plans[row] for row in rows]


def _ratios(fields: Fields, count: int) -> list[LayerSizes]:
    """For each layer, the tokens that one of its compressed entries stands for, if the config lists them."""
    ratios = fields.numbers("compress_ratios") or [0]
    sizes = [
        (("compress_rate_csa", ratio), ("compress_rate_hca", ratio)) if ratio else () for ratio in ratios
    ]
    return _per_layer(fields, "compress_ratios", sizes, count)


def _layer_count(fields: Fields) -> int:
    if not fields.has("num_hidden_layers") and (listed := len(fields.items("layer_types"))):
        return fields.whole("num_hidden_layers", listed)
    count = fields.size("num_hidden_layers")
    # LongCat's num_layers counts pairs of layers, each pair with one set of experts.
    paired = fields.peek("zero_expert_num") and fields.path("num_hidden_layers").endswith("num_layers")
    return min(2 * count, MAX_LAYERS) if paired else count


def _mixer(fields: Fields, word: str) -> Mixer:
    if word not in _MIXERS:
        fields.warn(
            f"The layer type {brief(word)} is not one that specplan models: it is costed as full attention."
        )
    mixer = _MIXERS.get(word, Mixer.FULL)
    # LFM2's convolution is the only recurrent mixer whose config has a kernel and no other size.
    if mixer is Mixer.RECURRENT and fields.path("conv_kernel").endswith("conv_L_cache"):
        return Mixer.CONVOLUTION
    if mixer is Mixer.SLIDING and fields.has("use_sliding_window") and not fields.flag("use_sliding_window"):
        return Mixer.FULL
    return mixer


def _per_layer(fields: Fields, name: str, values: Sequence[Any], count: int) -> list[Any]:
    """One value per layer. A short list repeats. A long one is cut, since it may include MTP layers."""
    if count % len(values) and len(values) < count and fields.path(name).endswith("layer_types"):
        fields.warn(f"{fields.path(name)} lists {len(values)} layers of {count}, so it is read as repeating.")
    return list(islice(cycle(values), count))


def _indices(fields: Fields, name: str, count: int) -> Collection[int]:
    return {index for index in fields.numbers(name) if index < count}


def _applies(fields: Fields, name: str) -> bool:
    """Whether a per-layer list affects cost. Layers without RoPE matter only with a chunk size."""
    return fields.has(name) and (not name.startswith("no_rope") or bool(fields.peek("attention_chunk_size")))


def _layer_types(fields: Fields, count: int) -> list[str]:
    if listed := _listed_types(fields, count):
        return listed
    for name, (first, inside, outside) in _INDEX_LISTS.items():
        if fields.has(name):
            indices = set(fields.numbers(name))
            return [inside if index + first in indices else outside for index in range(count)]
    for name, rest in _PERIODS.items():
        if _applies(fields, name) and (period := fields.optional(name)):
            offset = fields.optional("attn_layer_offset") if name == "attn_layer_period" else None
            place = period - 1 if offset is None else offset
            return ["full" if index % period == place else rest for index in range(count)]
    return _implied_types(fields, count)


def _listed_types(fields: Fields, count: int) -> list[str]:
    lettered = re.fullmatch("[LG]+", str(fields.given("sliding_window_pattern")))
    name = "sliding_window_pattern" if lettered and not fields.has("layer_types") else "layer_types"
    if words := fields.items(name):
        return _per_layer(fields, name, [str(word).strip() for word in words], count)
    if ratios := fields.numbers("compress_ratios"):
        sparse_rate = fields.size("compress_rate_csa", 4)
        # Layers that keep this many entries, or more, pick among them with an indexer.
        sparse, dense = "compressed_sparse_attention", "heavily_compressed_attention"
        kinds = ["sliding" if not ratio else sparse if ratio <= sparse_rate else dense for ratio in ratios]
        return _per_layer(fields, "compress_ratios", kinds, count)
    for name, (off, on) in _SWITCH_LISTS.items():
        if _applies(fields, name) and (switches := fields.numbers(name)):
            return _per_layer(fields, name, [on if switch else off for switch in switches], count)
    return []


def _implied_types(fields: Fields, count: int) -> list[str]:
    """The layers of a config that gives no layout."""
    family = fields.family
    if fields.flag("use_sliding_window") and fields.peek("max_window_layers") is not None:
        first = fields.optional("max_window_layers") or 0
        return ["sliding" if index >= first else "full" for index in range(count)]
    pattern = (*family.first_layers, *family.repeated_layers)
    if len(set(pattern)) > 1:
        fields.assume("layer_types", f"the pattern of {family.model_type}")
    if pattern and not (set(pattern) == {"full_attention"} and _stated_type(fields)):
        return list(islice(chain(family.first_layers, cycle(family.repeated_layers)), count))
    if fields.has("mamba_d_state") or fields.has("linear_num_value_heads") or fields.has("linear_num_heads"):
        if fields.has("num_attention_heads"):
            raise SpecplanError(
                f"{fields.source} has keys for both attention and recurrent layers, and none that specplan "
                "knows for which is which. Add layer_types: a list of full_attention and linear_attention."
            )
        return ["linear"] * count
    windowed = fields.peek("sliding_window") and fields.flag("use_sliding_window", fallback=True)
    return [_stated_type(fields) or ("sliding" if windowed else "full")] * count


def _stated_type(fields: Fields) -> str | None:
    if fields.has("index_topk") or fields.has("index_topk_blocks"):
        return "indexed_attention"
    return "chunked" if fields.has("attention_chunk_size") else None


def _feed_forwards(fields: Fields, count: int) -> list[tuple[bool, bool]]:
    """For each layer, whether it has a dense MLP and whether it has experts."""
    if not fields.family.has_mlp:
        return [(False, False)] * count
    if fields.peek("zero_expert_num"):
        return [(True, index % 2 == 0) for index in range(count)]
    switched_on = fields.flag("is_moe", fallback=True) and fields.flag("enable_moe_block", fallback=True)
    several = isinstance(fields.peek("num_experts"), list) or (fields.optional("num_experts") or 0) > 1
    if not (switched_on and several):
        return [(True, False)] * count
    sparse = _expert_layers(fields, count)
    return [(index not in sparse, index in sparse) for index in range(count)]


def _expert_layers(fields: Fields, count: int) -> Collection[int]:
    if words := fields.items("mlp_layer_types"):
        kinds = _per_layer(fields, "mlp_layer_types", words, count)
        return {index for index, word in enumerate(kinds) if word != "dense"}
    if fields.items("moe_layers"):
        return _indices(fields, "moe_layers", count)
    if isinstance(fields.peek("moe_layer_freq"), list) and (switches := fields.numbers("moe_layer_freq")):
        return {index for index, switch in enumerate(switches) if switch}
    first = fields.optional("first_k_dense_replace") or 0
    last = (
        count
        if as_number(fields.peek("moe_layer_end_index")) == -1
        else fields.optional("moe_layer_end_index")
    )
    if step := fields.optional("expert_layer_period"):
        place = fields.optional("expert_layer_offset") or 0
    elif (step := fields.optional("decoder_sparse_step") or 1) > 1:
        place = step - 1
    else:
        step, place = fields.optional("moe_layer_freq") or 1, 0
    layers = {index for index in range(place, count, step) if first <= index <= (last or count)}
    return layers - set(fields.numbers("mlp_only_layers"))


def _cache_borrowers(fields: Fields, count: int) -> list[bool]:
    if owners := fields.numbers("kv_source_layer_ids"):
        return _after_owners(owners, count)
    if sources := fields.numbers("kv_source_layers"):
        return [index < len(sources) and sources[index] != index for index in range(count)]
    if fields.flag("use_cla"):
        span = fields.size("cla_share_factor")
        return [index % span > 0 for index in range(count)]
    shared = min(count, fields.optional("num_kv_shared_layers") or 0)
    return [False] * (count - shared) + [True] * shared


def _after_owners(owners: Collection[int], count: int) -> list[bool]:
    """Whether each layer takes something over from the nearest of `owners` before it."""
    first, listed = min(owners), set(owners)
    return [index > first and index not in listed for index in range(count)]


def _index_borrowers(fields: Fields, count: int) -> list[bool]:
    if owners := fields.numbers("index_source_layer_ids"):
        return _after_owners(owners, count)
    if kinds := fields.items("indexer_types"):
        return _per_layer(fields, "indexer_types", [kind in ("shared", "S") for kind in kinds], count)
    period = fields.optional("index_topk_freq") or 1
    if period == 1:
        return [False] * count
    first = fields.size("index_skip_topk_offset", 2) - 1
    return [max(index - first, 0) % period > 0 for index in range(count)]
