"""How each engine serves a model, as data. docs/cost-model.md says where the figures come from."""

from dataclasses import dataclass, replace

from specplan.core.names import EngineName, Origin
from specplan.engines.fitted import LAUNCH_SHARE, OVERHEADS, ROUTING_NOVELTY
from specplan.engines.overheads import Overheads

_GIB = 2**30
LARGE_GPU_BYTES = 70 * _GIB


@dataclass(frozen=True, slots=True)
class Serving:
    overheads: Overheads
    origin: Origin
    """Of the overheads."""
    routing_novelty: float = 1.0
    """How much of an independent token each drafted token is, when it chooses experts."""
    launch_share: float = 1.0
    """How much of a lone kernel's launch time one pays inside the engine's graph."""
    graph_step: int = 1
    """Token counts above this are padded to a multiple of it, to fit a captured graph."""
    tensor_parallel: bool = True
    redrafts_verified: bool = True
    """A draft model's first pass takes all the tokens just verified, not only the two that it may lack."""
    pads_drafts: bool = False
    """A sequence with a short draft, or none, is verified at the batch's longest."""
    memory_fraction: float = 0.9
    runtime_bytes: float = _GIB
    """The CUDA context, libraries and captured graphs."""
    prefill_tokens: int = 8192
    sampler_rows: int = 1024
    """These two size its workspace. They are vLLM 0.35's defaults on a large GPU."""

    def on_small_gpu(self) -> "Serving":
        """With the smaller workspace that vLLM takes below `LARGE_GPU_BYTES`."""
        return replace(
            self, prefill_tokens=min(self.prefill_tokens, 2048), sampler_rows=min(self.sampler_rows, 256)
        )


def _local(overheads: Overheads) -> Serving:
    """An engine for one device and a few users, which reserves little and has not been fitted."""
    return Serving(
        overheads,
        Origin.ASSUMED,
        tensor_parallel=False,
        redrafts_verified=False,
        pads_drafts=True,
        memory_fraction=1.0,
        runtime_bytes=_GIB / 2,
        prefill_tokens=512,
        sampler_rows=16,
    )


SERVING: dict[EngineName | None, Serving] = {
    **{
        engine: Serving(overheads, Origin.FITTED, ROUTING_NOVELTY, LAUNCH_SHARE, graph_step=8)
        for engine, overheads in OVERHEADS.items()
    },
    EngineName.LLAMA_CPP: _local(Overheads(step_s=5e-4, round_s=5e-4, draft_pass_s=5e-4, token_s=3e-4)),
    # Eager Python launches some fifty kernels in a layer, at about 10 µs each.
    EngineName.TRANSFORMERS: _local(Overheads(step_s=1e-3, round_s=1e-3, draft_pass_s=1e-3, layer_s=5e-4)),
    EngineName.SPECPLAN: _local(Overheads(step_s=1e-4, round_s=2e-4, draft_pass_s=2e-5, layer_s=4e-5)),
}
