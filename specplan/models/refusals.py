"""Files that are not the config of a model that generates text: what each is, and what to pass instead."""

import re
from collections.abc import Mapping
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.models.families import class_names
from specplan.models.fields import Fields, brief

_BESIDE = "Pass the config.json from the same folder"
_GENERATIVE = "Pass the config of a model that generates text"
_OTHER_FILES = (
    (
        "a tokenizer's config",
        "tokenizer_class added_tokens_decoder chat_template bos_token eos_token",
        _BESIDE,
    ),
    ("a tokenizer", "pre_tokenizer added_tokens", _BESIDE),
    ("an index of weight files", "weight_map", _BESIDE),
    ("a preprocessor's config", "processor_class image_processor_type feature_extractor_type", _BESIDE),
    ("a quantisation config", "quant_method quant_algo bits producer", "Pass the model's folder"),
    ("the config of a diffusion model", "_diffusers_version", _GENERATIVE),
    ("a GPU profile", "memory_bytes bytes_per_s nvml_name", "Pass it as --gpu"),
    ("a specplan design file or report", "schema_version scenarios", "Pass the model's config.json"),
    ("a deployment", "services apiVersion servingEngineSpec", "Pass it as --deployment"),
    ("a generation config", "do_sample _from_model_config temperature max_new_tokens eos_token_id", _BESIDE),
)
_OTHER_HEADS = re.compile(
    r"For(MaskedLM|\w{0,20}Classification|QuestionAnswering|MultipleChoice|CTC|\w{0,20}Reward\w{0,20}|Retrieval)$"
    r"|(Reward|Encoder|Embedding)Model$"
)


def refuse_other_files(config: Mapping[str, Any], fields: Fields) -> None:
    source = fields.source
    if "peft_type" in config:
        base = config.get("base_model_name_or_path")
        raise SpecplanError(
            f"{source} is an adapter's config (LoRA), which has no sizes. "
            f"Pass its base model{f', {str(base)[:100]}' if base else ''}."
        )
    if not (fields.has("hidden_size") or fields.has("num_hidden_layers") or fields.family.known):
        for description, keys, remedy in _OTHER_FILES:
            if not fields.family.model_type and any(key in config for key in keys.split()):
                raise SpecplanError(f"{source} is {description}, not a model's config. {remedy}.")
        raise SpecplanError(
            f"{source} is not a model's config: it has no hidden_size or num_hidden_layers. "
            "Pass a config.json, a params.json, a GGUF file or a model in YAML."
        )
    _refuse_other_models(config, fields)


def _refuse_other_models(config: Mapping[str, Any], fields: Fields) -> None:
    family, names = fields.family, class_names(config)
    if family.encoder and not fields.flag("is_decoder"):
        what = f"an encoder ({family.model_type})"
    elif not family.generates:
        what = f"a model with no text decoder ({family.model_type})"
    elif names and all(_OTHER_HEADS.search(name[:200]) for name in names):
        what = f"a model that scores or embeds text ({brief(names[0])})"
    else:
        if (
            family.known
            and len(names) == 1
            and re.fullmatch(r"(?!.*(LMHead|For|Chat)).*Model", names[0][:200])
        ):
            fields.warn(
                f"{brief(names[0])} has no output head, as in an embedding model: one is counted anyway."
            )
        return
    raise SpecplanError(
        f"{fields.source} describes {what}, which generates no tokens, so there is nothing to draft. "
        f"{_GENERATIVE}."
    )
