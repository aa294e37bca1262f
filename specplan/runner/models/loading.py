"""Load a model from a location, or build it from a config, and check its logits against transformers'."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, LlamaConfig
from transformers.initialization import no_init_weights

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError, summary
from specplan.runner.batch import Batch
from specplan.runner.kernels.choice import TORCH_DTYPES, Kernel
from specplan.runner.layout import PassLayout
from specplan.runner.memory import release_unused, require_memory
from specplan.runner.models.checkpoints import locate, read_config, reading
from specplan.runner.models.fused import FusedModel
from specplan.runner.models.general import GeneralModel
from specplan.runner.models.model import Model

_ROLLBACK_LAYERS = {"full_attention", "sliding_attention", "attention"}
_RECURRENT = ("mamba", "linear", "conv", "hybrid", "recurrent", "rwkv", "xlstm")
_NOISE_VALUES = 1_000_003  # a prime, so that no two rows of a matrix come out alike
_MOE_EMBEDDING_SCALE = 500
_PROBE_TOKENS = 6
# Relative error allowed in the logits. Rounding stays well below it, while a real fault gives about 1.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
_OTHERWISE = "Validate it against a serving engine instead."


def stored_dtype(config: Any) -> Dtype:
    """The type that a config's weights are saved in. transformers takes float32 where it does not say."""
    saved = config.dtype or config.get_text_config().dtype or torch.float32
    return next((name for name, dtype in TORCH_DTYPES.items() if dtype == saved), Dtype.BF16)


def check_runnable(configs: Sequence[Any], kernel: Kernel) -> None:
    """Before any download, refuse models whose state cannot be rolled back, or that exceed the memory."""
    skeletons = [_skeleton(config) for config in configs]
    # On a CPU, a head that is tied to the embedding gets a copy in the kernel's own layout.
    shared_once = kernel.device.type != "cpu"
    parameters = sum(
        weight.numel()
        for skeleton in skeletons
        for _, weight in skeleton.named_parameters(remove_duplicate=shared_once)
    )
    require_memory(
        kernel.device,
        parameters * TORCH_DTYPES[kernel.weight_dtype].itemsize,
        f"The {kernel.weight_dtype} weights of {' and '.join(config.name_or_path for config in configs)}",
        "Free some memory, or validate a smaller model. `specplan recommend` needs no weights.",
    )


def _skeleton(config: Any) -> Any:
    name = f"{config.name_or_path} ({config.model_type})"
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise SpecplanError(
            f"{name} is not a causal language model on its own. Give a decoder of text alone."
        )
    with reading(name), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    others = set(getattr(config.get_text_config(), "layer_types", None) or ()) - _ROLLBACK_LAYERS
    stateful = getattr(skeleton, "_is_stateful", False)  # how earlier releases of transformers say it
    if stateful or any(word in kind for kind in (*others, config.model_type) for word in _RECURRENT):
        raise SpecplanError(
            f"{name} keeps a recurrent state, which cannot be rolled back after a rejection. {_OTHERWISE}"
        )
    if others:
        raise SpecplanError(f"The runner has no {min(others)} layers, which {name} needs. {_OTHERWISE}")
    return skeleton


def load_model(location: str, kernel: Kernel, *, random_weights: bool = False) -> Model:
    config = read_config(location)
    if random_weights:
        return random_model(config, kernel)
    if getattr(config, "quantization_config", None):
        raise SpecplanError(
            f"{location} is quantized, and the runner takes 16- and 32-bit weights. {_OTHERWISE}"
        )
    check_runnable([config], kernel)
    # The checkpoint's own format is kept, so that weights are rounded once at most: by the kernel.
    repacked = kernel.device.type == "cpu" and kernel.weight_dtype != Dtype.FP32
    dtype = stored_dtype(config) if repacked else kernel.weight_dtype
    return from_transformers(load_source(location, config, TORCH_DTYPES[dtype], "eager"), kernel)


def load_source(location: str, config: Any, dtype: torch.dtype, attention: str | None = None) -> Any:
    """transformers' own model, on the CPU. `attention` names its implementation, if not the default."""
    folder = locate(location, weights=True)
    with reading(location):
        source, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation=attention,
            ignore_mismatched_sizes=True,  # reported below, by name
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        raise SpecplanError(
            f"{location} has weights of another shape than its config says, such as "
            f"{min(report['mismatched_keys'])[0]}. Use the config that they were saved with."
        )
    if report["missing_keys"]:
        raise SpecplanError(
            f"{location} lacks {len(report['missing_keys'])} weights that its config calls for, such as "
            f"{min(report['missing_keys'])}. Give a whole checkpoint; for a drafting head, name its --method."
        )
    source.config.name_or_path = location
    return source


def random_model(config: Any, kernel: Kernel) -> Model:
    check_runnable([config], kernel)
    with reading(config.name_or_path), no_init_weights(), kernel.device:
        source = AutoModelForCausalLM.from_config(
            config,
            dtype=TORCH_DTYPES[kernel.weight_dtype],
            trust_remote_code=False,
            attn_implementation="eager",
        )
    if not any(hasattr(module, "experts") for module in source.modules()):
        source.tie_weights()
        return from_transformers(randomize(source), kernel)
    # Random layers blur all tokens into one state, which would route them to the same few experts and make
    # verifying look cheap. Large embeddings keep tokens apart, and an untied head stops the text repeating.
    randomize(source)
    source.get_input_embeddings().weight.data *= _MOE_EMBEDDING_SCALE
    return from_transformers(source, kernel)


def synthetic_model(
    kernel: Kernel, *, layers: int, hidden: int, heads: int, kv_heads: int, mlp: int, vocab: int
) -> Model:
    """A Llama of any size with random weights, for measuring overheads."""
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        vocab_size=vocab,
        max_position_embeddings=2**20,
    )
    return random_model(config, kernel)


@torch.no_grad()
def randomize(module: nn.Module) -> nn.Module:
    """Fill matrices by repeating one block of noise, which is many times faster than drawing each weight."""
    noise = torch.randn(_NOISE_VALUES, generator=torch.Generator().manual_seed(0)) * 0.02
    for number, (name, parameter) in enumerate(module.named_parameters()):
        if parameter.dim() < 2:
            parameter.fill_(1 if name.endswith("weight") else 0)
            continue
        block = noise.roll(number * 7919).to(parameter)
        for part in parameter.view(-1).split(_NOISE_VALUES):
            part.copy_(block[: len(part)])
    return module


@torch.no_grad()
def from_transformers(source: Any, kernel: Kernel) -> Model:
    """Take over the weights of a transformers model, which cannot be used afterwards."""
    source.eval().requires_grad_(False).to(kernel.device)
    build = FusedModel if FusedModel.suits(source.config) else GeneralModel
    if kernel.device.type == "meta":  # there are no values to compare
        return build(source, kernel)
    name = f"{source.config.name_or_path} ({source.config.model_type})"
    vocab_size = source.config.get_text_config().vocab_size
    tokens = (torch.arange(1, _PROBE_TOKENS + 1, device=kernel.device) * 101 % vocab_size)[None]
    tolerance = max(_TOLERANCE[source.dtype], _TOLERANCE[TORCH_DTYPES[kernel.weight_dtype]])
    with reading(name):
        source.set_experts_implementation("eager")  # the others refuse some widths, or copy the weights
        expected = source(input_ids=tokens, use_cache=False).logits[0].float()
    if not expected.isfinite().all():
        raise SpecplanError(
            f"{name} gives logits that are not finite. Check its weights, or use a wider --weight-dtype."
        )
    try:
        model = build(source, kernel)
        if not model.cache_shapes:
            raise TypeError("its attention cannot be replaced, so its cache cannot be rolled back")
        release_unused(kernel.device)  # joining the matrices leaves their parts in torch's cache
        logits = _probe(model, tokens)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise SpecplanError(f"The runner cannot drive {name}: {summary(error)} {_OTHERWISE}") from error
    # Rounding may route a token to another expert, so we take the median and allow an MoE twice the error.
    deviation = ((logits - expected).std(-1) / (expected.std(-1) + 1e-9)).median()
    if not deviation <= tolerance * (2 if model.experts_per_token else 1):
        raise SpecplanError(
            f"The runner's logits for {name} differ from transformers' by {deviation:.1%}, so the model "
            f"has a feature that the runner lacks. {_OTHERWISE}"
        )
    return model


def _probe(model: Model, tokens: Tensor) -> Tensor:
    """The logits of `tokens`, one in each pass. A model with state outside our cache gets them wrong."""
    cache, logits = Batch(model, 1, _PROBE_TOKENS).cache, []
    for place in range(_PROBE_TOKENS):
        layout = PassLayout.causal(slice(0, 1), tokens.new_full((1,), place), place, 1)
        logits.append(model.forward(tokens[:, place : place + 1], layout, cache).logits[0, 0])
    return torch.stack(logits).float()
