"""Recognise and read a trained drafter's config. Its `model_type` often names only the backbone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.models.architecture import Architecture, DrafterSpec
from specplan.models.config_warnings import bears_structure, is_set
from specplan.models.families import class_names
from specplan.models.fields import MAX_LAYERS, MAX_SIZE, Fields, as_flag, as_number, brief
from specplan.models.keys import MEANINGS
from specplan.models.layout import Mixer, layer_plans
from specplan.models.stack import build_layer

# For each method: a pattern for the config's class or type, and keys that only that method has.
# The first match wins, because a DSpark config may also look like DFlash, and EAGLE-3 like EAGLE.
_SIGNS = (
    (Method.DSPARK, "dspark", ("markov_rank",)),
    (Method.DFLASH, "dflash|domino|lilicorr|dspine|xpress|dfly", ("dflash_config",)),
    (Method.PEAGLE, r"(?<![a-z])p[-_]?eagle|parallel_?eagle", ("ptd_token_id",)),
    (Method.PARD, r"\bpard\b", ("pard_token",)),
    (Method.EAGLE3, "eagle3", ("eagle_aux_hidden_state_layer_ids", "draft_vocab_size")),
    (Method.EAGLE, "eagle", ()),
    (Method.MEDUSA, "medusa|mlp_?speculator", ("medusa_num_heads",)),
    (Method.MTP, r"mtp(model)?\b|nextn|assistant", ()),
)
_RELATIVES = "dflash2|domino|lilicorr|dspine|xpress|dfly|mlp_?speculator"
_ALSO_MODEL_NAMES = "eagle(?!3)|assistant"
_DEEPEST_HEAD = 16
_TARGET_LAYER_KEYS = ("target_layer_ids", "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids")
_BACKBONE_GROUPS = ("model", "transformer_layer_config")
_METHOD_GROUPS = ("eagle_config", "dflash_config", "spec_config")
_LABEL_KEYS = ("model_type", "projector_type", "algorithm", "spd_type")
_READ = {
    *_TARGET_LAYER_KEYS, *_BACKBONE_GROUPS, *_METHOD_GROUPS, *_LABEL_KEYS,
    *(key for _, _, keys in _SIGNS for key in keys),
    "block_size", "sample_from_anchor", "num_depths", "n_predict", "medusa_num_layers", "parallel_drafting",
    "truncated_vocab_size", "target_hidden_size", "backbone_hidden_size", "num_target_layers",
}  # fmt: skip
_DRAFTING = re.compile(
    r"draft|spec(?!ial)|parallel_(?!attn|residual|block)|tree|depths|predict|lookahead|selector|refine|"
    r"mask_tokens|num_steps|early_exit"
)
# Labels, settings for training, and parts that are too small to cost.
_NO_COST = re.compile(
    r"^speculators_|^task_specific|confidence_head|markov_head_type|^attention_mode$|use_aux_hidden_state|"
    r"non_causal|pure_draft_prefix_len|loss"
)


def drafter_spec(config: Mapping[str, Any], fields: Fields) -> DrafterSpec | None:
    """What the config says of the drafter that it describes, or None for an ordinary model."""
    values = _lifted(config, _METHOD_GROUPS)  # a backbone's type would hide the drafter's
    names = _names(values, fields)
    if method := _method(values, names, fields):
        relative = re.search(_RELATIVES, names)
        if relative:
            fields.warn(f"This {relative[0]} drafter is costed as {method}, without its own extra steps.")
        return replace(head_spec(config, method, fields.source), variant=relative[0] if relative else None)
    one_wide_layer = as_number(fields.given("num_hidden_layers")) == 1 and (
        (as_number(fields.given("hidden_size")) or 0) >= 2048
    )
    if one_wide_layer and class_names(values):
        fields.warn(
            "The config has one wide layer, as EAGLE's own configs do, so it is read as an EAGLE drafter."
        )
        return replace(head_spec(config, Method.EAGLE, fields.source), method_is_guessed=True)
    return None


def with_bundled_dspark(model: Architecture, fields: Fields) -> Architecture:
    """`model` with the DSpark drafter that its checkpoint holds, if it holds one.

    Such a checkpoint keeps DSpark's stages where others keep MTP layers, and counts them under the same key.
    Some configs still give 1 there for three stages, so one stage for each target layer read is the least.
    """
    block = fields.optional("dspark_block_size")
    if not block:
        return model
    layers_read = len(fields.numbers("dspark_target_layer_ids"))
    sizes = {name: fields.optional(f"dspark_{name}") for name in ("num_experts", "num_experts_per_tok")}
    stage = build_layer(
        fields.overridden({name: size for name, size in sizes.items() if size}),
        layer_plans(fields)[-1]._replace(mixer=Mixer.SLIDING, borrows_cache=False),
    )
    spec = DrafterSpec(
        Method.DSPARK,
        max_draft_length=block,
        block_size=block,
        target_layers_read=layers_read or None,
        markov_rank=fields.optional("dspark_markov_rank"),
    )
    stages = (stage,) * max(model.mtp_layers, layers_read, 1)
    drafter = replace(model, layers=stages, mtp_layers=0, drafter=spec, defaults=(), warnings=())
    return replace(model, mtp_layers=0, bundled_drafter=drafter)


def unread_drafting_keys(config: Mapping[str, Any], is_drafter: bool) -> tuple[str, ...]:
    """The keys that are set, that nothing reads, and whose names suggest that they change the drafting."""

    def suspect(key: str) -> bool:
        if key in MEANINGS or key in _READ or _NO_COST.search(key):
            return False
        return bool(_DRAFTING.search(key)) or (is_drafter and bears_structure(key))

    values = head_values(config)
    if values.get("parallel_draft_step") == 1:  # how ModelOpt writes an ordinary head
        values = {key: value for key, value in values.items() if not str(key).startswith("parallel_draft_")}
    return tuple(key[:80] for key, value in values.items() if suspect(str(key)[:80]) and is_set(value))


def head_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """A drafter's config as one flat mapping without nulls, whichever of the usual layouts it has."""
    return _lifted(config, _BACKBONE_GROUPS + _METHOD_GROUPS)


def _lifted(config: Mapping[str, Any], groups: tuple[str, ...]) -> dict[str, Any]:
    """`config` with the keys of `groups` moved to the top level. A later group wins."""
    parts = [config, *(config[group] for group in groups if isinstance(config.get(group), Mapping))]
    return {key: value for part in parts for key, value in part.items() if value is not None}


def feature_layers(config: Mapping[str, Any], source: str) -> tuple[int, ...]:
    """The target's hidden states that a drafter reads, or () if the config leaves that to the method.

    They are numbered as transformers' `hidden_states` are: n is the input of layer n.
    """
    values = head_values(config)
    key = next((key for key in reversed(_TARGET_LAYER_KEYS) if values.get(key)), None)
    if key is None:
        return ()
    numbers = [as_number(item) for item in values[key]] if isinstance(values[key], list) else [None]
    layers = [int(number) for number in numbers if number is not None and number >= 0 and number % 1 == 0]
    if len(layers) < len(numbers):
        raise SpecplanError(
            f"{source}: {key} is {brief(values[key])}: it should list layer numbers from 0. Correct it."
        )
    shift = 1 if key == "target_layer_ids" else 0  # this key counts the outputs of layers
    return tuple(layer + shift for layer in layers)


def head_spec(config: Mapping[str, Any], method: Method, source: str) -> DrafterSpec:
    """What the config says of a drafter whose method is known. `source` names it in messages."""
    values = head_values(config)

    def count(*keys: str, most: int = MAX_SIZE) -> int | None:
        return _count(values, keys, most, source)

    layers_read = next(
        (len(values[key]) for key in _TARGET_LAYER_KEYS if isinstance(values.get(key), list)), 0
    )
    depth = medusa_layers = block = None
    if method in (Method.DFLASH, Method.DSPARK) and (block := count("block_size", most=MAX_LAYERS)):
        from_anchor = as_flag(values.get("sample_from_anchor"))
        depth = (
            block if (method is Method.DSPARK if from_anchor is None else from_anchor) else max(1, block - 1)
        )
    if method is Method.PEAGLE:
        depth = count("num_depths", most=MAX_LAYERS)
    if method is Method.MEDUSA:
        depth = count("medusa_num_heads", "n_predict", "num_heads", most=MAX_LAYERS)
        own_depth = () if "medusa_num_heads" in values else ("num_hidden_layers",)
        medusa_layers = count("medusa_num_layers", *own_depth, most=MAX_LAYERS) or 1
    return DrafterSpec(
        method,
        max_draft_length=depth,
        block_size=block,
        speculators_layout="speculators_model_type" in config,
        draft_vocab_size=count("draft_vocab_size", "truncated_vocab_size"),
        target_hidden_size=count("target_hidden_size", "backbone_hidden_size"),
        target_layers_read=layers_read or (3 if method in (Method.EAGLE3, Method.PEAGLE) else None),
        markov_rank=count("markov_rank"),
        medusa_layers=medusa_layers,
        target_depth=count("num_target_layers", most=MAX_LAYERS),
        last_layer_read=_last_layer_read(values),
    )


def _last_layer_read(values: Mapping[str, Any]) -> int | None:
    lists = (values[key] for key in _TARGET_LAYER_KEYS if isinstance(values.get(key), list))
    numbers = [as_number(item) or 0 for items in lists for item in items]
    return max((int(number) for number in numbers if 0 < number <= MAX_LAYERS), default=None)


def _names(values: Mapping[str, Any], fields: Fields) -> str:
    """What the config calls its class and its algorithm, as one lower-case text to search."""
    if declared := values.get("speculators_model_type"):
        return str(declared)[:80].lower()
    labels = [*class_names(values), *(values.get(key) for key in _LABEL_KEYS)]
    names = " ".join(str(label)[:80] for label in labels).lower()
    depth = as_number(fields.given("num_hidden_layers")) or 0
    return re.sub(_ALSO_MODEL_NAMES, "", names) if depth > _DEEPEST_HEAD else names


def _method(values: Mapping[str, Any], names: str, fields: Fields) -> Method | None:
    if values.get("vision_config"):  # some vision models are also called Eagle
        return None
    declared = values.get("speculators_model_type")
    if "assistant" in names and values.get("block_size") and values.get("target_layer_ids"):
        names += " dflash"  # Muse Glimmer's. Gemma 4's assistant, an MTP head, reads only the last layer
    for method, pattern, keys in _SIGNS:
        if re.search(pattern, names) or (not declared and any(values.get(key) for key in keys)):
            parallel = as_flag(values.get("parallel_drafting")) or values.get("pard_token")
            return Method.PEAGLE if parallel and "eagle" in names else method
    if declared:
        raise SpecplanError(
            f"{fields.source}: speculators_model_type is {brief(declared)}, which specplan cannot cost. "
            "Plan with the nearest --method and no --draft."
        )
    return Method.PARD if as_flag(values.get("parallel_drafting")) else None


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
    return int(number)
