"""Read a config of any layout into an Architecture."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.gguf_types import parse_gguf_type
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.models.architecture import Architecture, DrafterSpec, Installed
from specplan.models.attention import shares_one_kv_head
from specplan.models.config_warnings import uncounted_key, warn_about_config
from specplan.models.drafters import drafter_spec, unread_drafting_keys, with_bundled_dspark
from specplan.models.fields import MAX_POSITIONS, Fields, as_number
from specplan.models.keys import MEANINGS
from specplan.models.quantization import read_precision
from specplan.models.refusals import refuse_other_files
from specplan.models.sources import find_in_apps, load_config, model_name
from specplan.models.stack import decoder_layers, encoder_layers


def read_model(location: str, engine: EngineName | None = None) -> Architecture:
    """The model or drafter in a config file, a GGUF file, a model folder, a hub repository or an app."""
    if installed := find_in_apps(location, engine):
        return _read_installed(installed)
    config = load_config(location)
    model = _named_model(_Read(repr(config), str(location), model_name(config, location), config))
    warnings = tuple(_gguf_warnings(config, model, location))
    return replace(model, warnings=model.warnings + warnings) if warnings else model


def _read_installed(installed: Installed) -> Architecture:
    config = load_config(installed.path)
    if installed.projector:
        config["gguf_projector_bytes"] = Path(installed.projector).stat().st_size
    model = _named_model(_Read(repr(config), installed.name, installed.name, config))
    return replace(
        model,
        installed=installed._replace(repacked=bool(config.get("gguf_repacked"))),
        warnings=model.warnings + tuple(_gguf_warnings(config, model, installed.path)),
    )


@dataclass(frozen=True)
class _Read:
    """A config as a cache's key. A sweep reads its file again for each plan, and parses it once."""

    text: str
    location: str
    name: str
    config: Mapping[str, Any] = field(compare=False)


@lru_cache(maxsize=16)
def _named_model(read: _Read) -> Architecture:
    return replace(read_config(read.config, read.location), name=read.name)


def _gguf_warnings(config: Mapping[str, Any], model: Architecture, location: str) -> Iterator[str]:
    if found := config.get("gguf_parts_found"):
        yield (
            f"Only {found} parts of this split model were found, so the size of its weights is approximate. "
            "Put the other parts beside the first."
        )
    if (
        location.lower().endswith("-gguf")
        and "/" in location
        and not model.precision.is_gguf
        and not os.path.lexists(location)
    ):
        yield f"This is the unquantised model's config. To read a GGUF file, pass {location}:Q4_K_M."
    counted = as_number(config.get("gguf_parameters"))
    only_decoder = model.kind == "decoder" and not model.mtp_layers and not model.bundled_drafter
    if counted and only_decoder and abs(model.parameters / counted - 1) > 0.02:
        yield (
            f"The file's tensors hold {counted:,.0f} parameters, and its sizes give {model.parameters:,}. "
            "Part of the model is not understood."
        )


def read_target(location: str, engine: EngineName | None = None) -> Architecture:
    model = read_model(location, engine)
    if model.drafter:
        raise SpecplanError(
            f"{location} is a drafter ({model.drafter.method}), not a model to serve. "
            "Pass it as --draft, and the model that it drafts for as --model."
        )
    return model


def read_config(config: Mapping[str, Any], name: str) -> Architecture:
    """The architecture that a config describes. `name` also stands for the file in messages."""
    fields = Fields(config, name)
    drafter = drafter_spec(config, fields)
    if drafter and drafter.method is Method.MEDUSA:
        return _medusa_heads(fields, drafter)
    if not drafter:
        refuse_other_files(config, fields)
    model = read_sizes(fields, drafter)
    projector = config.get("gguf_projector_bytes")
    warn_about_config(fields, is_drafter=drafter is not None)
    return replace(
        model,
        made_from=str(config.get("_name_or_path") or "") or None,
        projector_bytes=projector if isinstance(projector, int) else None,
        has_own_code=bool(config.get("auto_map")),
        unread_drafting_keys=unread_drafting_keys(config, drafter is not None),
        defaults=tuple(fields.defaults.values()),
        warnings=tuple(fields.warnings),
    )


def read_sizes(fields: Fields, drafter: DrafterSpec | None = None) -> Architecture:
    """All that a cost depends on. An edit of a config that `read_config` has vetted needs no more."""
    hidden = fields.size("hidden_size")
    # A block drafter uses the target's embedding and head, so its config may give no vocabulary.
    vocab = fields.size("vocab_size", 0 if drafter and drafter.method.traits.block else None)
    layers = decoder_layers(fields)
    tied = fields.flag("tie_word_embeddings")
    if not fields.has("tie_word_embeddings"):
        fields.assume("tie_word_embeddings", tied)
    max_positions = _max_positions(fields)
    mtp_layers = fields.optional("num_nextn_predict_layers") if fields.has("num_nextn_predict_layers") else 0
    model = Architecture(
        name=fields.source,
        model_type=fields.family.model_type,
        hidden_size=hidden,
        vocab_size=vocab,
        layers=layers,
        tied_embeddings=tied,
        encoder_layers=encoder_layers(fields, layers),
        other_parameters=_outside_layers(fields, len(layers), vocab, tied, max_positions),
        table_parameters=_table_parameters(fields),
        uncounted_key=uncounted_key(fields),
        vision_size=_vision_size(fields.config.get("vision_config")),
        precision=read_precision(fields, layers, tied),
        max_positions=max_positions,
        rope_type=_rope(fields)[0],
        mtp_layers=mtp_layers or 0,
        drafter=drafter,
        variant_of=str(fields.config.get("variant_of") or "") or None,
    )
    if mix := parse_gguf_type(str(fields.given("weight_dtype"))):
        from specplan.models.gguf_mixes import mix_precision

        model = replace(model, precision=mix_precision(model, mix))
    return model if drafter else with_bundled_dspark(model, fields)


def key_path(config: Mapping[str, Any], name: str) -> str:
    """The dotted key that sets a value in this config, or that would. `name` is any spelling in keys.py."""
    fields, name = Fields(config, "config"), MEANINGS.get(name, [name])[0]
    if name == "num_key_value_heads" and fields.has("multi_query") and shares_one_kv_head(fields):
        return fields.path("multi_query")
    return fields.path(name)


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with each value set wherever this config keeps it."""
    fields, changed = Fields(config, "config"), dict(config)
    for spelling, value in values.items():
        name = MEANINGS.get(spelling, [spelling])[0]
        overruled = name == "num_key_value_heads" and shares_one_kv_head(fields)
        *parents, key = (fields.dotted(name) if overruled else fields.path(name)).split(".")
        section = changed
        for parent in parents:
            section[parent] = dict(section[parent])
            section = section[parent]
        section[key] = value
    return changed


def _medusa_heads(fields: Fields, drafter: DrafterSpec) -> Architecture:
    """Medusa heads have no layers. The original configs give no sizes either, so 0 means the target's."""
    return Architecture(
        name=fields.source,
        model_type=fields.family.model_type,
        hidden_size=fields.size("hidden_size", 0),
        vocab_size=fields.size("vocab_size", 0),
        layers=(),
        drafter=drafter,
        warnings=tuple(fields.warnings),
    )


def _max_positions(fields: Fields) -> int | None:
    name = "max_position_embeddings"
    stated = as_number(fields.peek(name))
    if stated is not None and (stated == -1 or stated > MAX_POSITIONS):  # two ways to write "no limit"
        return None
    limit = fields.optional(name, least=1)
    kind, rope = _rope(fields)
    if limit and kind == "yarn":
        trained = as_number(rope.get("original_max_position_embeddings")) or limit
        stretched = trained * (as_number(rope.get("factor")) or 1)
        if math.isfinite(stretched):
            return int(min(max(limit, stretched), MAX_POSITIONS))
    return limit


def _rope(fields: Fields) -> tuple[str | None, Mapping[str, Any]]:
    """The kind of RoPE scaling, and its settings."""
    rope = fields.flat.get("rope_scaling") or fields.flat.get("rope_parameters")
    rope = rope if isinstance(rope, Mapping) else {}
    kind = rope.get("rope_type") or rope.get("type")
    return (str(kind) if kind and kind != "default" else None), rope


def _vision_size(encoder: object) -> tuple[int, int] | None:
    if not isinstance(encoder, Mapping):
        return None
    layers, width = (
        encoder.get(key, encoder.get(f"vt_{key}")) for key in ("num_hidden_layers", "hidden_size")
    )
    return layers if isinstance(layers, int) else 0, width if isinstance(width, int) else 0


def _table_parameters(fields: Fields) -> int:
    """Qwen's per-layer n-gram embeddings, whose heads divide the width between them, or DeepSeek's Engram."""
    total = 0
    if layers := set(fields.numbers("ple_layer_ids")):
        width = fields.size("ple_embed_dim", fields.size("hidden_size"))
        total += len(layers) * _table_rows(fields, "ngram_vocab_size_base") * width
    if fields.numbers("engram_layer_ids"):
        total += _table_rows(fields, "engram_num_embeddings") * fields.size("engram_head_dim")
    if total:
        fields.warn(
            f"Its n-gram tables hold {total / 1e9:,.1f}B more parameters. They are counted in the host's "
            "memory, where vLLM and SGLang keep them, and looking them up is not costed."
        )
    return total


def _table_rows(fields: Fields, name: str) -> int:
    """A table has more rows than any other size may have."""
    given = fields.peek(name)
    rows = [as_number(one) for one in (given if isinstance(given, list) else [given])]
    if not rows or not all(one and 0 < one < 2**40 for one in rows):
        raise fields.fault(name, "it should give the rows of the n-gram tables. Correct it")
    return int(sum(filter(None, rows)))


def _outside_layers(fields: Fields, layers: int, vocab: int, tied: bool, max_positions: int | None) -> int:
    """Parameters in the final norm and lookup tables, less the saving from embeddings that are narrower."""
    total = hidden = fields.size("hidden_size")
    if fields.flag("learned_positions"):
        total += (max_positions or 0) * hidden
    if width := fields.optional("hidden_size_per_layer_input"):
        total += layers * width * fields.size("vocab_size_per_layer_input", vocab)
    narrow = fields.size("embedding_size", hidden)
    if narrow < hidden:
        total += 2 * narrow * hidden - (1 if tied else 2) * vocab * (hidden - narrow)
    return total
