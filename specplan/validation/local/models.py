"""A target and its drafter: first as their configs describe them, then loaded on a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.notes import Notes
from specplan.core.progress import listener
from specplan.core.settings import Scenario
from specplan.engines.build import build_drafter
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture, Attention
from specplan.models.reader import read_model, read_target
from specplan.runner.drafters.drafter import Proposer
from specplan.runner.faults import watching_device
from specplan.runner.kernels.choice import TORCH_DTYPES
from specplan.runner.models.checkpoints import load_tokenizer, read_config, reading
from specplan.runner.models.loading import stored_dtype
from specplan.runner.models.model import Model
from specplan.runner.pair import Pair, load_pair
from specplan.runner.sampling import Sampling
from specplan.setup.drafter import choose_method
from specplan.speculation.drafter import Drafter
from specplan.speculation.matching import why_unusable
from specplan.validation.prompts import Prompt
from specplan.validation.settings import DecodingSettings

_ASSUMED_POSITIONS = 2**20


@dataclass(frozen=True, slots=True)
class ModelConfigs:
    """What the configs say. None of it depends on the device, so it is known before there is a profile."""

    scenario: Scenario
    target: Architecture
    draft: Architecture | None
    drafter: Drafter
    dtype: Dtype
    """The weights' type. A CPU may hold 16-bit weights in either format."""


@dataclass(frozen=True, slots=True)
class LoadedPair:
    target: Model
    drafter: Proposer
    method: Method
    sampling: Sampling
    max_new_tokens: int

    @staticmethod
    def of(pair: Pair, method: Method, settings: DecodingSettings) -> "LoadedPair":
        assert pair.drafter is not None
        return LoadedPair(pair.target, pair.drafter, method, sampling_of(settings), settings.max_new_tokens)


def sampling_of(settings: DecodingSettings) -> Sampling:
    return Sampling(settings.temperature, settings.top_k, settings.top_p or 1.0, settings.seed)


def read_configs(scenario: Scenario) -> ModelConfigs:
    scenario = scenario.model_copy(update={"engine": EngineName.SPECPLAN})
    target = read_target(scenario.model)
    draft = read_model(scenario.draft) if scenario.draft else None
    method = choose_method(scenario, scenario.engine, target, draft, bool(scenario.acceptance_keys), Notes())
    if method is None:
        raise SpecplanError("There is nothing to draft with. Give --draft, or a --method such as ngram.")
    drafter = build_drafter(method, scenario, scenario.engine, target, draft)
    if obstacle := why_unusable(method, target, draft):
        raise SpecplanError(obstacle)
    if drafter.bundled and not method.traits.part_of_target:
        raise SpecplanError(
            f"The runner cannot load the {method} drafter inside {target.name}. Give a separate one with "
            "--draft, or validate against a serving engine."
        )
    for one in filter(None, (target, draft)):
        if one.precision.is_gguf:
            raise SpecplanError(
                f"{one.name} is in GGUF, and the runner takes safetensors. Give the model that it was "
                "converted from, or validate against llama.cpp's servers with --baseline-url."
            )
    dtype = requested_dtype(scenario.weight_dtype) or stored_dtype(read_config(scenario.model))
    return ModelConfigs(scenario, target, draft, drafter, dtype)


def requested_dtype(weight_dtype: str | None) -> Dtype | None:
    """The `weight_dtype` setting, if the runner can hold weights of that type."""
    if weight_dtype is not None and weight_dtype not in TORCH_DTYPES:
        raise SpecplanError(
            f"The runner has no kernels for {weight_dtype} weights. Give --weight-dtype one of "
            f"{', '.join(TORCH_DTYPES)}, or validate against a serving engine."
        )
    return None if weight_dtype is None else Dtype(weight_dtype)


def load_models(
    configs: ModelConfigs,
    settings: DecodingSettings,
    device: Any,
    profile: Profile | None,
    *,
    random_weights: bool = False,
) -> LoadedPair:
    """Load the models on the kernel that `profile` was measured with."""
    scenario, method = configs.scenario, configs.drafter.method
    listener().stage("Building the models" if random_weights else "Loading the models")
    with watching_device("while loading the models", "Free some memory, or use a smaller model."):
        pair = load_pair(
            scenario.model,
            method,
            scenario.draft,
            device=device,
            dtype=configs.dtype,
            kernel_name=profiled_kernel(profile, configs.dtype),
            tile_rows=scenario.tile,
            random_weights=random_weights,
            exit_layer=scenario.exit_layer,
            draft_experts=scenario.draft_experts,
            assumed=None if configs.draft else assumed_config(configs.drafter),
        )
    return LoadedPair.of(pair, method, settings)


def profiled_kernel(profile: Profile | None, dtype: Dtype) -> str | None:
    measured = profile.measurements.linear.get(dtype) if profile and profile.measurements else None
    return measured.kernel if measured else None


def assumed_config(drafter: Drafter) -> dict[str, Any] | None:
    """The config.json of the drafter that the planner assumes, so that the run builds the same network.

    None for a method that needs no config of its own.
    """
    traits = drafter.method.traits
    if not traits.needs_checkpoint:
        return None
    if not traits.has_layers:
        return {"medusa_num_heads": drafter.max_draft_length}
    network = drafter.held[0].network
    layer = network.layers[0]
    attention = next(block for block in layer if isinstance(block, Attention))
    config: dict[str, Any] = {
        "num_hidden_layers": len(network.layers),
        "num_attention_heads": attention.query_heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.key_dim,
        "intermediate_size": layer[-1].matrices[-1].inputs,
    }
    if traits.weights == "model":
        return config | {
            "model_type": "llama",
            "hidden_size": network.hidden_size,
            "vocab_size": network.vocab_size,
            "tie_word_embeddings": network.tied_embeddings,
            "max_position_embeddings": _ASSUMED_POSITIONS,
        }
    config["draft_vocab_size"] = network.vocab_size
    if drafter.max_draft_length:
        config["block_size"] = drafter.max_draft_length + (traits.block == "after_anchor")
    if drafter.method is Method.DSPARK:  # only DSpark has a Markov head
        config["markov_rank"] = drafter.held[-1].network.hidden_size
    return config


def tokenize(model: str, prompts: Sequence[Prompt]) -> list[list[int]]:
    """The prompts' tokens, after the model's chat template if it has one."""
    tokenizer = load_tokenizer(model)
    if tokenizer is None:
        raise SpecplanError(
            f"{model} comes with no tokenizer. Give a model folder or hub id that has one. "
            "To time a config alone, use `specplan validate --random-weights`."
        )
    with reading(f"the prompts through the tokenizer of {model}"):
        if not tokenizer.chat_template:
            return [tokenizer.encode(prompt.text) for prompt in prompts]
        texts = [
            tokenizer.apply_chat_template(
                prompt.template_messages,
                tools=prompt.tools or None,
                add_generation_prompt=True,
                tokenize=False,
            )
            for prompt in prompts
        ]
        return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def describe_sampling(sampling: Sampling) -> str:
    if sampling.greedy:
        return "greedy"
    parts = [f"temperature {sampling.temperature:g}"]
    if sampling.top_k:
        parts.append(f"top-k {sampling.top_k}")
    if sampling.top_p < 1:
        parts.append(f"top-p {sampling.top_p:g}")
    return ", ".join([*parts, f"seed {sampling.seed}"])
