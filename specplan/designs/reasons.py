"""Put a variant into words: what changes, what that does, and what it gives up."""

import re
from collections.abc import Sequence

from specplan.designs.experts import CHOICES
from specplan.designs.result import Score, Shape, TileFill, Variant
from specplan.designs.search import Sizing
from specplan.designs.settings import Axis
from specplan.designs.template import MIX_AXES, Template

# A variant's name is made of the short words, and a sentence starts with the label.
_WORDS = {
    Axis.KV_HEADS: ("kv", "KV heads"),
    Axis.QUERY_HEADS: ("q", "Query heads"),
    Axis.HEAD_DIM: ("head", "Head size"),
    Axis.HIDDEN_SIZE: ("hidden", "Hidden size"),
    Axis.INTERMEDIATE_SIZE: ("mlp", "MLP width"),
    Axis.LAYERS: ("layers", "Layers"),
    Axis.SLIDING_LAYERS: ("sliding", "Windowed layers"),
    Axis.MTP_LAYERS: ("mtp", "MTP layers"),
    Axis.EXPERTS: ("experts", "Experts"),
    Axis.TOP_K: ("top", "Top-k"),
    Axis.SHARED_EXPERTS: ("shared", "Shared experts"),
    Axis.LINEAR_LAYERS: ("linear", "Linear-attention layers"),
    Axis.LATENT_RANK: ("latent", "Latent rank"),
}
_NOTICEABLE = 0.995


def variant_name(axes: Sequence[Axis], shape: Shape) -> str:
    return "-".join(f"{_WORDS[axis][0]}{getattr(shape, axis)}" for axis in axes) or "original"


def is_variant_name(name: str) -> bool:
    change = rf"({'|'.join(words[0] for words in _WORDS.values())})\d+"
    return bool(re.fullmatch(rf"original|{change}(-{change})*", name))


def move(axis: Axis, before: Shape, after: Shape) -> str:
    """KV heads 8 → 4."""
    label = "Expert width" if axis is Axis.INTERMEDIATE_SIZE and after.experts else _WORDS[axis][1]
    share = f" of {after.layers}" if axis in MIX_AXES else ""
    return f"{label} {getattr(before, axis):,} → {getattr(after, axis):,}{share}"


def moves(before: Shape, after: Shape, first: Sequence[Axis]) -> str:
    """Every size that differs, with the `first` ones before those that follow from them."""
    changed = changed_sizes(before, after)
    leading = "; ".join(move(axis, before, after) for axis in first)
    following = "; ".join(move(axis, before, after) for axis in changed if axis not in first)
    return f"{leading} ({following})" if following else leading


def changed_sizes(before: Shape, after: Shape) -> list[Axis]:
    """The head size of latent attention only restates its rank."""
    restated = Axis.HEAD_DIM if before.latent_rank else None
    return [axis for axis in Axis if getattr(before, axis) != getattr(after, axis) and axis is not restated]


def given_up(variant: Variant, original: Shape) -> list[str]:
    """The parts that model quality depends on and that the variant has less of."""
    kept, new = variant.capacity, variant.shape
    shares = {
        "KV cache per layer": kept.cache,
        "full-attention layers": kept.full_attention,
        "depth": kept.depth,
        "attention width": kept.query_width,
    }
    if original.experts:
        shares["routed experts"] = new.experts / original.experts
        shares["experts per token"] = (new.top_k + new.shared_experts) / (
            original.top_k + original.shared_experts
        )
    return [f"{1 - share:.0%} of the {part}" for part, share in shares.items() if share < _NOTICEABLE]


def reasons(
    template: Template,
    one: Sizing,
    axes: Sequence[Axis],
    fill: TileFill | None,
    score: Score,
    read_now: float | None,
) -> list[str]:
    """One sentence for each changed axis. `read_now` is the original's `experts_read` at this length.

    The first change of heads also says how well the tile is filled, and the first among the experts what a
    verify pass reads.
    """
    now, new, length = template.shape, one.shape, score.draft_length
    sentences = {axis: f"{move(axis, now, new)}: {_effect(axis, template, one)}." for axis in axes}
    if fill and axes and axes[0] in (Axis.KV_HEADS, Axis.QUERY_HEADS):
        sentences[axes[0]] += (
            f" G = {fill.group_size} fills {fill.rows} of {fill.padded_rows} rows at D = {length}."
        )
    among_experts = [axis for axis in (*CHOICES, Axis.INTERMEDIATE_SIZE) if axis in axes]
    if among_experts and score.experts_read and read_now:
        weights, weights_now = (
            (read + shape.shared_experts) * shape.intermediate_size * shape.hidden_size * shape.layers
            for read, shape in ((score.experts_read, new), (read_now, now))
        )
        sentences[min(among_experts, key=lambda axis: axis not in one.chosen)] += (
            f" A verify pass at D = {length} reads {score.experts_read:.0f} of a layer's {new.experts} "
            f"experts (now {read_now:.0f} of {now.experts}): {_compared(weights, weights_now)} "
            "expert data in all."
        )
    return list(sentences.values())


def _compared(after: float, before: float) -> str:
    change = after / (before or 1) - 1
    return f"{abs(change):.0%} {'more' if change > 0 else 'less'}" if abs(change) > 0.005 else "as much"


def _effect(axis: Axis, template: Template, one: Sizing) -> str:
    before, after = getattr(template.shape, axis), getattr(one.shape, axis)
    more, rises = _compared(after, before), after > before
    if axis in MIX_AXES and axis not in one.chosen:
        return "the same pattern over the new layers"
    effects = {
        Axis.KV_HEADS: f"{more} KV cache to store and read",
        Axis.QUERY_HEADS: f"{more} attention arithmetic",
        Axis.HEAD_DIM: f"{more} KV cache and arithmetic for each head",
        Axis.HIDDEN_SIZE: f"{more} data to read in the output head",
        Axis.INTERMEDIATE_SIZE: f"{more} data to read in each {'expert' if template.has_experts else 'MLP'}",
        Axis.LAYERS: f"{more} KV cache and kernel launch time",
        Axis.SLIDING_LAYERS: f"each caches at most {template.window:,} tokens",
        Axis.LINEAR_LAYERS: "each keeps a state of fixed size in place of a KV cache",
        Axis.LATENT_RANK: f"{more} of the cached latent to store, read and multiply by",
        Axis.EXPERTS: f"{'finer' if rises else 'coarser'} routing",
        Axis.TOP_K: f"each token goes to {after} routed expert{'s' * (after > 1)} in place of {before}",
        Axis.SHARED_EXPERTS: "a shared expert is read once for all the tokens of a pass",
        Axis.MTP_LAYERS: "each has its own weights and KV cache, and reads the prompt"
        if before
        else "the model ships with its drafter",
    }
    follows = axis not in one.chosen and axis in (Axis.INTERMEDIATE_SIZE, *CHOICES)
    return effects[axis] + follows * f", to keep the parameter count{'s' * template.has_experts}"
