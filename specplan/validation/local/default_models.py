"""The models that `validate` runs when none is named. All are ungated, and stored as safetensors."""

from dataclasses import dataclass
from typing import Any

from specplan.core.dtypes import Dtype, bytes_per_value
from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.core.progress import listener
from specplan.core.settings import Scenario
from specplan.core.units import times
from specplan.hardware.profile import Profile
from specplan.models.reader import read_config
from specplan.setup.resolve import resolve
from specplan.validation.local.memory import RunSize, working_bytes
from specplan.validation.local.models import ModelConfigs, requested_dtype
from specplan.validation.settings import ValidationSettings

CLEAR_GAIN = 1.25
"""A predicted speedup that is still a gain if the prediction misses by the default tolerance."""
_PROMPT_TOKENS = 256
_USABLE_SHARE = 0.9  # of the free memory; loading and CUDA itself need the rest


def _decoder(
    family: str, layers: int, hidden: int, heads: tuple[int, int, int], mlp: int, vocab: int, *, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "dtype": "bfloat16",
    }


@dataclass(frozen=True, slots=True)
class DefaultPair:
    model: str
    draft: str
    method: Method
    download_gb: float
    """The 16-bit checkpoints, rounded up. A head's may hold its own copy of the embedding."""
    target_sizes: dict[str, Any] | None = None
    """Enough of the config to predict from, so that choosing a pair downloads nothing."""
    draft_sizes: dict[str, Any] | None = None
    """None for a head, which is predicted at its method's usual shape."""


SMALL_PAIR = DefaultPair(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    Method.DRAFT_MODEL,
    3.7,
    _decoder("llama", 24, 2048, (32, 32, 64), 8192, 49_152, tied=True),
    _decoder("llama", 30, 576, (9, 3, 64), 1536, 49_152, tied=True),
)
SPEECH_PAIR = DefaultPair("openai/whisper-small", "openai/whisper-tiny", Method.DRAFT_MODEL, 1.2)
# In order of preference. EAGLE-3 comes before the smaller download because it can reach the tile's length.
GPU_PAIRS = (
    SMALL_PAIR,
    DefaultPair(
        "Qwen/Qwen3-8B",
        "RedHatAI/Qwen3-8B-speculator.eagle3",
        Method.EAGLE3,
        18.5,
        _decoder("qwen3", 36, 4096, (32, 8, 128), 12_288, 151_936, tied=False),
    ),
    DefaultPair(
        "Qwen/Qwen3-4B",
        "z-lab/Qwen3-4B-DFlash-b16",
        Method.DFLASH,
        9.2,
        _decoder("qwen3", 36, 2560, (32, 8, 128), 9728, 151_936, tied=True),
    ),
)


def with_default_models(
    settings: ValidationSettings, gpu: Profile | None, free_bytes: float
) -> ValidationSettings:
    """`settings` with the models filled in. It says what they are. `gpu` is None on a CPU."""
    pair, why = SPEECH_PAIR if settings.audio else SMALL_PAIR, ""
    if gpu and not settings.audio and (chosen := choose_pair(settings, gpu, free_bytes)):
        pair, speedup = chosen
        why = f", for which we predict {times(speedup)} on the {gpu.name} at a typical acceptance"
    names = {"model": pair.model}
    if settings.method in (None, pair.method):
        names["draft"] = pair.draft
    fetched = "their configs" if settings.random_weights else f"at most {pair.download_gb:g} GB"
    listener().note(
        f"No --model was given, so this runs {' drafted by '.join(names.values())}{why}. "
        f"The first time, it downloads {fetched} from the Hugging Face hub."
    )
    return settings.model_copy(update=names)


def choose_pair(
    settings: ValidationSettings, gpu: Profile, free_bytes: float
) -> tuple[DefaultPair, float] | None:
    """The first pair that fits and clearly gains, or else the best that fits, with its predicted speedup."""
    size = RunSize.of(settings, settings.context or _PROMPT_TOKENS)
    dtype, fitting = requested_dtype(settings.weight_dtype) or Dtype.BF16, []
    for pair in GPU_PAIRS:
        if settings.method not in (None, pair.method):
            continue
        target = read_config(pair.target_sizes or {}, pair.model)
        draft = read_config(pair.draft_sizes, pair.draft) if pair.draft_sizes else None
        load = {"batch": settings.batches[0], "context": size.prompt_tokens, "task": settings.task}
        scenario = Scenario.parse(
            load | {"model": pair.model, "method": pair.method, "engine": EngineName.SPECPLAN}
        )
        setup = resolve(scenario, target=target, draft=draft, profile=gpu, needs_method=True)
        configs = ModelConfigs(scenario, target, draft, setup.drafter, dtype)
        weights = pair.download_gb * 1e9 * bytes_per_value(dtype) / bytes_per_value(Dtype.BF16)
        if weights + working_bytes(configs, size, on_cpu=False) <= _USABLE_SHARE * free_bytes:
            fitting.append((pair, float(setup.choose()[1].speedup.max())))
    return max(fitting, key=lambda one: min(one[1], CLEAR_GAIN), default=None)
