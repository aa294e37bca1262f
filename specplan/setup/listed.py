"""A drafter of the catalogue as an architecture, for when its own config is not at hand."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from specplan.core.errors import HubError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.models.architecture import Architecture, Attention, DrafterSpec, Mlp
from specplan.models.catalogue.names import find_drafter
from specplan.models.catalogue.table import ListedDrafter
from specplan.models.drafters import head_spec
from specplan.models.reader import read_config, read_model
from specplan.speculation.drafter import DrafterInputs
from specplan.speculation.methods.table import METHODS

_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "positions": "max_position_embeddings",
    "window": "sliding_window",
}
_SHORTEST_BLOCK = 7
"""The fewest tokens that any listed block drafter was trained to draft."""
_DOWNLOADED_TYPE = "Q4_K_M"
"""What llama.cpp takes from a repository of GGUF files."""


def read_draft(
    location: str, target: Architecture, notes: Notes, engine: EngineName | None = None
) -> Architecture:
    """The drafter's own config or, for a listed id that the hub does not send, the catalogue's shape."""
    try:
        return read_model(location, engine)
    except HubError:
        listed = find_drafter(name := location.removeprefix("hf://"))
        if not (listed and listed.id.lower() == name.lower()):
            raise
        notes.assume(
            "drafter-shape",
            "The drafter's shape is from specplan's catalogue, since the hub did not send its config. "
            f"Check that you can download {listed.id}.",
        )
        return listed_architecture(listed, target)


def shape_note(listed: ListedDrafter) -> str:
    known = "shape" if "ffn" in listed.sizes else "shape, where it gives one, and else the method's usual one"
    return (
        f"{listed.id} is costed by the catalogue's {known}. Its id was not checked against the hub: "
        "--draft with that id reads its own config."
    )


@lru_cache(maxsize=32)
def listed_architecture(listed: ListedDrafter, target: Architecture) -> Architecture:
    """A size that the catalogue lacks is that of the method's usual drafter for this target."""
    method, sizes = listed.method, listed.sizes
    usual = METHODS[method](DrafterInputs(target)).held[0].network
    if method.traits.part_of_target or not method.traits.has_layers:
        # With no layers, the method builds them as the target implies.
        return Architecture(listed.id, None, 0, 0, (), drafter=DrafterSpec(method))
    config = _usual_config(usual) | {key: sizes[name] for name, key in _KEYS.items() if name in sizes}
    if "window" in sizes:
        windowed = sizes.get("windowed", config["num_hidden_layers"])
        full = config["num_hidden_layers"] - windowed
        config["layer_types"] = ["sliding_attention"] * windowed + ["full_attention"] * full
    if listed.format == "gguf":
        config["weight_dtype"] = _DOWNLOADED_TYPE
    if method.traits.weights == "model":
        config |= {"model_type": listed.backbone or target.model_type, "tie_word_embeddings": True}
    whole = sizes.get("vocab") if method.traits.weights == "model" else None
    model = read_config(config | {"vocab_size": whole or target.vocab_size}, listed.id)
    spec = replace(
        head_spec({}, method, listed.id),
        variant=listed.variant,
        speculators_layout=listed.format == "speculators",
        max_draft_length=sizes.get("longest", _SHORTEST_BLOCK if method.traits.block else None),
        draft_vocab_size=sizes.get("vocab") or (None if "ffn" in sizes else usual.vocab_size),
    )
    return replace(
        model,
        drafter=None if method is Method.DRAFT_MODEL else spec,
        max_positions=sizes.get("positions"),
        defaults=(),
        warnings=(),
    )


def _usual_config(usual: Architecture) -> dict[str, Any]:
    attention = next(block for block in usual.blocks if isinstance(block, Attention))
    mlp = [block for block in usual.blocks if isinstance(block, Mlp)][-1]
    return {
        "num_hidden_layers": len(usual.layers),
        "hidden_size": usual.hidden_size,
        "num_attention_heads": attention.query_heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.key_dim,
        "intermediate_size": mlp.matrices[-1].inputs,
    }
