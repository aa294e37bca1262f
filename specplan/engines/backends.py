"""Which attention kernel an engine runs, given the GPU, the model and the user's choice of backend."""

import re
from collections.abc import Mapping

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.names import EngineName
from specplan.cost.attention_kernel import AttentionKernel
from specplan.cost.layout import Layout
from specplan.engines.engine import Backends
from specplan.engines.spec import ServerSpec
from specplan.engines.table import get_engine

Capability = tuple[int, int] | None

GENERATIONS = {8: "ampere", 9: "hopper", 10: "blackwell", 11: "blackwell", 12: "ampere"}
"""By major compute capability. Ada and the sm120 cards count as Ampere, whose kernels they run."""


def attention_kernel(
    engine: EngineName | None,
    backend: str | None,
    compute_capability: Capability,
    *,
    latent: bool = False,
    tree: bool = False,
    fp8_cache: bool = False,
    tile_rows: int,
) -> AttentionKernel:
    """The kernel of `backend` if one is given, or else the one that the engine chooses on this GPU.

    `tile_rows` is the GPU profile's tile. It applies only to an engine that has no backends.
    """
    attention = get_engine(engine).attention
    if backend is None and isinstance(attention, AttentionKernel):
        return attention.with_largest_tile(tile_rows)
    name = _backend_in_use(
        engine, backend, compute_capability, latent, tree, Dtype.FP8 if fp8_cache else None
    )
    return _choices(engine, compute_capability, latent)[name]


def backend_for(spec: ServerSpec, layout: Layout, kv_dtype: Dtype) -> str | None:
    """The backend that the user named, or else the engine's choice for this model, GPU and cache."""
    scenario, capability, main = spec.scenario, spec.profile.compute_capability, spec.target.main_attention
    backends, given = get_engine(spec.engine).attention, scenario.attention_backend
    if given is None and not isinstance(backends, Backends):
        return None
    latent = main is not None and main.value_in_key
    if given is None and isinstance(backends, Backends) and backends.preferred:
        preferred = backends.preferred(spec, layout, kv_dtype)
        tree = scenario.tree_tokens is not None
        if preferred and preferred in _able(spec.engine, capability, latent, tree, None):
            return preferred
    fp8 = kv_dtype if kv_dtype is Dtype.FP8 else None
    return _backend_in_use(spec.engine, given, capability, latent, scenario.tree_tokens is not None, fp8)


def faster_backend(spec: ServerSpec, usual: str | None, release: tuple[int, ...] | None) -> str | None:
    """The backend that our command names in place of the engine's `usual` one, if any.

    An older release keeps its own, since the others may lose their CUDA graphs there. So does a server that
    the user has run, which is costed as it ran.
    """
    backends, scenario = get_engine(spec.engine).attention, spec.scenario
    if scenario.attention_backend or scenario.has_run or release:
        return None
    return (
        backends.faster(spec, usual) if usual and isinstance(backends, Backends) and backends.faster else None
    )


def backend_refusal(
    engine: EngineName | None,
    backend: str | None,
    compute_capability: Capability,
    *,
    latent: bool,
    tree: bool,
    kv_dtype: Dtype,
) -> str | None:
    """Why the backend in use cannot read this cache or verify a tree, with the remedy. None if it can."""
    backends, title = get_engine(engine).attention, get_engine(engine).title
    if not isinstance(backends, Backends):
        return None
    fp8 = kv_dtype if kv_dtype is Dtype.FP8 else None
    name = _backend_in_use(engine, backend, compute_capability, latent, tree, fp8)
    able = _able(engine, compute_capability, latent, tree, kv_dtype)
    if name in able:
        return None
    if name in _able(engine, compute_capability, latent, tree, None):
        fault, remedy = f"cannot read a KV cache in {kv_dtype}", "--kv-dtype bf16"
    else:
        fault, remedy = "cannot verify a tree of drafts", "a chain (no --tree-tokens)"
    others = f"--attention-backend {' or '.join(able)}, or " if able else ""
    return f"For this model on this GPU, {title}'s {name} attention backend {fault}. Use {others}{remedy}."


def _backend_in_use(
    engine: EngineName | None,
    backend: str | None,
    capability: Capability,
    latent: bool,
    tree: bool,
    kv_dtype: Dtype | None,
) -> str:
    if backend is not None:
        return backend_name(engine, backend, capability, latent=latent)
    backends, choices = get_engine(engine).attention, _choices(engine, capability, latent)
    if tree and not latent and isinstance(backends, Backends) and backends.for_trees in choices:
        return str(backends.for_trees)
    return next(iter(_able(engine, capability, latent, False, kv_dtype) or choices))


def _able(
    engine: EngineName | None, capability: Capability, latent: bool, tree: bool, kv_dtype: Dtype | None
) -> list[str]:
    """The backends on this GPU that read such a cache and, with `tree`, verify a tree."""
    backends = get_engine(engine).attention
    if not isinstance(backends, Backends):
        return []
    readers = backends.cache_readers.get(kv_dtype) if kv_dtype else None
    # AMD's data-centre GPUs have Hopper's number formats.
    sm = 10 * capability[0] + capability[1] if capability else 90
    return [
        name
        for name, kernel in _choices(engine, capability, latent).items()
        if (readers is None or sm in readers.get(name, ()))
        and not (tree and (name in backends.chains_only or kernel in backends.chains_only))
    ]


def packing_backend(engine: EngineName | None, capability: Capability, *, latent: bool = False) -> str | None:
    """The engine's first backend on this GPU that packs heads in a verify step."""
    choices = _choices(engine, capability, latent)
    return next((name for name, k in choices.items() if k.packs and k.split_kv_tokens not in (0, 1)), None)


def backend_name(
    engine: EngineName | None, backend: str, compute_capability: Capability, *, latent: bool = False
) -> str:
    """`backend` as the engine's own flag spells it."""
    choices = _choices(engine, compute_capability, latent)
    if not choices:
        raise SpecplanError(
            f"attention_backend {backend!r} needs an engine that has backends: "
            "add --engine vllm, sglang or trtllm, or leave it out."
        )

    def bare(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower())

    # The suffix may be left out: `triton` means TRITON_ATTN, and `flashinfer` means FLASHINFER_MLA.
    for suffix in ("", "attn", "mla", "mha"):
        for name in choices:
            if bare(name) == bare(backend) + suffix:
                return name
    hint = did_you_mean(backend.lower(), (name.lower() for name in choices))
    raise SpecplanError(
        f"specplan knows no {engine} attention backend {backend!r} for this model on this GPU.{hint} "
        f"Choose from {', '.join(choices)}."
    )


def _choices(
    engine: EngineName | None, capability: Capability, latent: bool
) -> Mapping[str, AttentionKernel]:
    backends = get_engine(engine).attention
    if not isinstance(backends, Backends):
        return {}
    table = backends.latent if latent and backends.latent else backends.grouped
    generation = GENERATIONS.get(capability[0] if capability else 0, "other")
    return table.get(generation, table["other"])
