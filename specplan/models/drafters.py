"""Recognise a trained drafter's config. Its `model_type` names only the backbone, so other keys decide."""

import re
from collections.abc import Mapping
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.names import Method
from specplan.models.architecture import DrafterSpec
from specplan.models.families import class_names
from specplan.models.fields import MAX_LAYERS, MAX_SIZE, Fields, as_flag, as_number, brief

# In order: a DSpark config may also look like DFlash, and EAGLE-3 like EAGLE.
# Each has a pattern for the class or type that the config names, and keys that only it has.
_SIGNS = (
    (Method.DSPARK, "dspark", ("markov_rank",)),
    (Method.DFLASH, "dflash|domino|lilicorr|dspine|xpress|dfly|peagle", ("dflash_config",)),
    (Method.EAGLE3, "eagle3", ("eagle_aux_hidden_state_layer_ids", "draft_vocab_size")),
    (Method.EAGLE, "eagle", ()),
    (Method.MEDUSA, "medusa|mlp_?speculator", ("medusa_num_heads",)),
    (Method.MTP, r"mtp(model)?\b|nextn|assistant", ()),
)
_RELATIVES = "dflash2|domino|lilicorr|dspine|xpress|dfly|peagle|mlp_?speculator"
_ALSO_MODEL_NAMES = "eagle(?!3)|assistant"
_DEEPEST_HEAD = 16
_TARGET_LAYER_KEYS = ("target_layer_ids", "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids")


def drafter_spec(config: Mapping[str, Any], fields: Fields) -> DrafterSpec | None:
    """None for an ordinary model."""
    values = dict(config)
    for group in ("eagle_config", "dflash_config"):
        if isinstance(config.get(group), Mapping):
            values |= {key: value for key, value in config[group].items() if value is not None}
    method = _method(values, fields)
    if method is None:
        return None

    def count(*keys: str, most: int = MAX_SIZE) -> int | None:
        return _count(values, keys, most, fields.source)

    layers_read = next(
        (len(values[key]) for key in _TARGET_LAYER_KEYS if isinstance(values.get(key), list)), 0
    )
    depth = medusa_layers = None
    if method in (Method.DFLASH, Method.DSPARK) and (block := count("block_size", most=MAX_LAYERS)):
        from_anchor = as_flag(values.get("sample_from_anchor"))
        depth = (
            block if (method is Method.DSPARK if from_anchor is None else from_anchor) else max(1, block - 1)
        )
    if method is Method.MEDUSA:
        depth = count("medusa_num_heads", "n_predict", "num_heads", most=MAX_LAYERS)
        own_depth = () if "medusa_num_heads" in values else ("num_hidden_layers",)
        medusa_layers = count("medusa_num_layers", *own_depth, most=MAX_LAYERS) or 1
    return DrafterSpec(
        method,
        max_draft_length=depth,
        draft_vocab_size=count("draft_vocab_size", "truncated_vocab_size"),
        target_hidden_size=count("target_hidden_size", "backbone_hidden_size"),
        target_layers_read=layers_read or (3 if method is Method.EAGLE3 else None),
        markov_rank=count("markov_rank"),
        medusa_layers=medusa_layers,
    )


def _method(values: Mapping[str, Any], fields: Fields) -> Method | None:
    if values.get("vision_config"):  # some vision models are also called Eagle
        return None
    declared = values.get("speculators_model_type")
    labels = (
        [declared]
        if declared
        else [*class_names(values), values.get("model_type"), values.get("projector_type")]
    )
    names = " ".join(str(label)[:80] for label in labels).lower()
    depth = as_number(fields.given("num_hidden_layers")) or 0
    if not declared and depth > _DEEPEST_HEAD:
        names = re.sub(_ALSO_MODEL_NAMES, "", names)
    for method, pattern, keys in _SIGNS:
        if re.search(pattern, names) or (not declared and any(values.get(key) for key in keys)):
            if relative := re.search(_RELATIVES, names):
                fields.warn(f"This {relative[0]} drafter is costed as {method}, without its own extra steps.")
            return method
    if declared:
        raise SpecplanError(
            f"{fields.source}: speculators_model_type is {brief(declared)}, which specplan cannot cost. "
            "Plan with the nearest --method and no --draft."
        )
    one_wide_layer = as_number(fields.given("num_hidden_layers")) == 1 and (
        (as_number(fields.given("hidden_size")) or 0) >= 2048
    )
    if one_wide_layer and class_names(values):
        fields.warn(
            "One wide layer and no other sign: read as an EAGLE drafter, as EAGLE's own configs look so."
        )
        return Method.EAGLE
    return None


def _count(values: Mapping[str, Any], keys: tuple[str, ...], most: int, source: str) -> int | None:
    key = next((key for key in keys if values.get(key) is not None), None)
    if key is None:
        return None
    number = as_number(values[key])
    least = 0 if key == "markov_rank" else 1
    if number is None or not least <= number <= most or number % 1:
        raise SpecplanError(
            f"{source}: {key} is {brief(values[key])}: it should be a whole number from {least} to {most:,}. "
            "Correct it."
        )
    return int(number) or None
