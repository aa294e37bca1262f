"""What a user of llama.cpp can do next: make a model fit, and time this machine."""

from specplan.core.dtypes import Dtype
from specplan.core.gguf_types import GgufType
from specplan.core.methods import Method
from specplan.core.settings import Scenario
from specplan.cost.layout import Layout, gpu_layers_of
from specplan.engines.flags import Command, Flags, above
from specplan.engines.llama_cpp.limits import KV_DTYPES
from specplan.engines.spec import Remedy, ServerSpec
from specplan.models.architecture import Architecture
from specplan.speculation.server import Server

_USUAL_MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "IQ2_M")
_MOST_CARDS = 8
_CONTEXT_STEP = 256
_TIMED_DRAFT = 16
_MOST_TIMED_TOKENS = 64


def remedies(spec: ServerSpec, layout: Layout) -> list[Remedy]:
    target, layers = spec.target, len(spec.target.layers)
    longest = spec.context // _CONTEXT_STEP * _CONTEXT_STEP
    contexts = range(longest, spec.scenario.prompt_tokens or 0, -_CONTEXT_STEP)
    as_file = target.precision.from_gguf_file
    found = [
        Remedy("context", contexts, "--context {}"),
        Remedy("projector_gib", [0], "--projector-gib 0, for text only"),
        Remedy("kv_dtype", [] if spec.scenario.kv_dtype else [Dtype.Q8_0], "--kv-dtype {}"),
        Remedy(
            "weight_dtype", [*map(GgufType, _USUAL_MIXES)], "the {} file" if as_file else "--weight-dtype {}"
        ),
    ]
    if spec.profile.unified_memory or spec.profile.kind == "cpu":
        return found  # there is no other memory to move weights to
    cards = range(layout.layer_split + 1, min(_MOST_CARDS, layers) + 1) if layout.tp == 1 else range(0)
    return [
        *found,
        Remedy(
            "cpu_moe_layers",
            range(layers + 1 if target.main_experts else 0),
            "--cpu-moe-layers {} (--n-cpu-moe), which is slower",
        ),
        Remedy(
            "gpu_layers",
            range(layers + target.mtp_layers, 0, -1),
            "--gpu-layers {} (-ngl), which is much slower",
        ),
        Remedy("layer_split", cards, "--layer-split {0}, on {0} such cards"),
    ]


def bench_command(scenario: Scenario, server: Server, batch: int, context: int) -> str:
    """The `llama-bench` command that times this plan's passes."""
    placement = server.placement
    models = [_model_flag(scenario.model, server.target, "TARGET.gguf")]
    if server.drafter and server.drafter.method is Method.DRAFT_MODEL:  # a head cannot be run by itself
        models.append(_model_flag(scenario.draft or "", server.drafter.held[0].network, "DRAFT.gguf"))
    cache = KV_DTYPES.get(placement.kv_dtype)
    widest = min(batch * (1 + _TIMED_DRAFT), max(_MOST_TIMED_TOKENS, 2 * batch))
    quantised = cache if cache and "f" not in cache else None
    flags: Flags = {
        "-p": f"1-{widest}" if batch == 1 else f"{batch}-{widest}+{batch}",
        "-n": 0,
        "-d": context,
        "-fa": 1,
        "-ctk": quantised,
        "-ctv": quantised,
        "-ngl": gpu_layers_of(server.target, placement.layout),
        "-ncmoe": above(placement.layout.cpu_moe_layers, 0),
        "-sm": "tensor" if placement.layout.tp > 1 else None,
        "-t": (scenario.batch_threads or scenario.threads) if placement.layout.uses_host else None,
        "-r": 9,
        "-o": "json",
    }
    return f"{Command(['llama-bench'], flags, [word for pair in models for word in pair])} > bench.json"


def _model_flag(location: str, model: Architecture, placeholder: str) -> tuple[str, str]:
    if (installed := model.installed) and not (installed.mlx or installed.repacked):
        return "-m", installed.path
    if location.lower().endswith(".gguf"):
        return "-m", location
    return ("-hf", location) if "gguf:" in location.lower() else ("-m", placeholder)
