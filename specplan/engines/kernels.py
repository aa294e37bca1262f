"""Attention kernels, described by what they do with a verify step's rows, and the engines' choice of them.

Read from the source of vLLM 0.35.0, SGLang 1.0.1, FlashAttention 2.8.4 and 4.0, FlashInfer 0.7.8, FlashMLA
and llama.cpp. Tiles are those for a head size of 128.
"""

import re
from dataclasses import dataclass, replace

from specplan.core.errors import SpecplanError, did_you_mean
from specplan.core.names import EngineName

Capability = tuple[int, int] | None


@dataclass(frozen=True, slots=True)
class AttentionKernel:
    name: str
    tiles: tuple[int, ...]
    """The row tiles that it chooses from, smallest first."""
    packs: bool = True
    """A KV head's G query heads share a tile when several tokens are verified. All pack for one token."""
    split_kv_tokens: int | None = None
    """The longest query for which it still divides the context among idle SMs. None: any."""
    token_per_block: bool = False
    """Where it does not pack, a block takes one token's heads, and not one head's tokens."""

    def with_largest_tile(self, rows: int) -> "AttentionKernel":
        return replace(self, tiles=(*(tile for tile in self.tiles if tile < rows), rows))


FA2_PAGED = AttentionKernel("FlashAttention-2", (64,), packs=False, split_kv_tokens=1)
FA3 = AttentionKernel("FlashAttention-3", (128,))
FA3_VLLM = AttentionKernel("FlashAttention-3", (64, 128))
FA3_MLA = AttentionKernel("FlashAttention-3 MLA", (64,))
FA4 = AttentionKernel("FlashAttention-4", (128,))
FLASHINFER = AttentionKernel("FlashInfer", (16, 64, 128))
FLASHINFER_HOPPER = AttentionKernel("FlashInfer fa3", (128,), packs=False, split_kv_tokens=1)
FLASHINFER_MLA = AttentionKernel("FlashInfer MLA", (64,))
FLASHMLA = AttentionKernel("FlashMLA", (64,))
XQA = AttentionKernel("XQA", (32,))
XQA_HOPPER = AttentionKernel("XQA", (32, 64))
TRTLLM_GEN = AttentionKernel("trtllm-gen", (8, 16, 32, 64, 128))
TRTLLM_GEN_MLA = AttentionKernel("trtllm-gen MLA", (8, 16, 32, 64), packs=False, token_per_block=True)
TRTLLM_MLA = AttentionKernel("TensorRT-LLM MLA", (64,), split_kv_tokens=0)  # as its public timings show
TRITON = AttentionKernel("Triton", (16,), split_kv_tokens=8)
LLAMA_CPP = AttentionKernel("llama.cpp MMA", (8, 16, 32, 64))
SDPA = AttentionKernel("PyTorch SDPA", (64, 128), packs=False)
FOLDED_SDPA = AttentionKernel("PyTorch SDPA, group folded", (64, 128))
WELL_TUNED = AttentionKernel("a well-tuned kernel", (16, 32, 64, 128))

# Engine -> GPU generation -> the name that the engine's flag takes -> kernel. The first is the default.
# "ampere" stands for every generation that multiplies as Ampere does: Ada and the sm120 cards too.
_Backends = dict[EngineName, dict[str, dict[str, AttentionKernel]]]
_GROUPED: _Backends = {
    EngineName.VLLM: {
        "ampere": {"FLASH_ATTN": FA2_PAGED, "FLASHINFER": FLASHINFER, "TRITON_ATTN": TRITON},
        "hopper": {"FLASH_ATTN": FA3_VLLM, "FLASHINFER": FLASHINFER_HOPPER, "TRITON_ATTN": TRITON},
        "blackwell": {"FLASHINFER": TRTLLM_GEN, "FLASH_ATTN": FA4, "TRITON_ATTN": TRITON},
        "other": {"TRITON_ATTN": TRITON},
    },
    EngineName.SGLANG: {
        "ampere": {"flashinfer": FLASHINFER, "fa3": FA3, "triton": TRITON},
        "hopper": {"fa3": FA3, "flashinfer": FLASHINFER, "triton": TRITON},
        "blackwell": {"trtllm_mha": TRTLLM_GEN, "flashinfer": FLASHINFER, "fa4": FA4, "triton": TRITON},
        "other": {"triton": TRITON},
    },
    EngineName.TRTLLM: {
        "hopper": {"TRTLLM": XQA_HOPPER, "FLASHINFER": FLASHINFER},
        "blackwell": {"TRTLLM": TRTLLM_GEN, "FLASHINFER": FLASHINFER},
        "other": {"TRTLLM": XQA, "FLASHINFER": FLASHINFER},
    },
    EngineName.LLAMA_CPP: {"other": {"flash-attn": LLAMA_CPP}},
    EngineName.TRANSFORMERS: {"other": {"sdpa": SDPA}},
}
_LATENT: _Backends = {
    EngineName.VLLM: {
        "hopper": {"FLASH_ATTN_MLA": FA3_MLA, "FLASHMLA": FLASHMLA, "TRITON_MLA": TRITON},
        "blackwell": {"FLASHINFER_MLA": TRTLLM_GEN_MLA, "TRITON_MLA": TRITON},
        "other": {"TRITON_MLA": TRITON},
    },
    EngineName.SGLANG: {
        "ampere": {"flashinfer": FLASHINFER_MLA, "triton": TRITON},
        "hopper": {"fa3": FA3_MLA, "flashmla": FLASHMLA, "flashinfer": FLASHINFER_MLA, "triton": TRITON},
        "blackwell": {"trtllm_mla": TRTLLM_GEN_MLA, "flashinfer": FLASHINFER_MLA, "triton": TRITON},
        "other": {"triton": TRITON},
    },
    EngineName.TRTLLM: {
        "hopper": {"TRTLLM": FLASHMLA},
        "blackwell": {"TRTLLM": TRTLLM_GEN_MLA},
        "other": {"TRTLLM": TRTLLM_MLA},
    },
}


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
    """The kernel behind `backend`, or else the engine's own choice on this GPU generation.

    None is a well-tuned engine. Only it and our own runner use `tile_rows`, the profile's tile.
    """
    if engine is None or engine is EngineName.SPECPLAN:
        if backend is not None:
            raise SpecplanError(
                f"attention_backend {backend!r} needs an engine that has backends: "
                "add --engine vllm, sglang or trtllm, or leave it out."
            )
        return (FOLDED_SDPA if engine else WELL_TUNED).with_largest_tile(tile_rows)
    choices = _choices(engine, compute_capability, latent)
    if backend is not None:
        return choices[backend_name(engine, backend, compute_capability, latent=latent)]
    default = next(iter(choices.values()))
    # SGLang verifies trees with FlashInfer. So does vLLM an 8-bit cache, which FlashAttention-2 cannot read.
    if (engine is EngineName.SGLANG and tree) or (default is FA2_PAGED and fp8_cache):
        return next((kernel for name, kernel in choices.items() if name.lower() == "flashinfer"), default)
    return default


def packing_backend(
    engine: EngineName | None, compute_capability: Capability, *, latent: bool = False
) -> tuple[str, AttentionKernel] | None:
    """The engine's first backend that packs a verify step on this GPU, as its own flag spells it."""
    if engine is None or engine is EngineName.SPECPLAN:
        return None
    choices = _choices(engine, compute_capability, latent)
    packing = ((name, k) for name, k in choices.items() if k.packs and k.split_kv_tokens is None)
    return next(packing, None)


def backend_name(
    engine: EngineName, backend: str, compute_capability: Capability, *, latent: bool = False
) -> str:
    """`backend` as the engine's own flag spells it."""
    choices = _choices(engine, compute_capability, latent)

    def bare(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower())

    # `triton` serves for TRITON_ATTN, and `flashinfer` for FLASHINFER_MLA.
    for suffix in ("", "attn", "mla", "mha"):
        for name in choices:
            if bare(name) == bare(backend) + suffix:
                return name
    hint = did_you_mean(backend.lower(), (name.lower() for name in choices))
    raise SpecplanError(
        f"specplan knows no {engine} attention backend {backend!r} for this model on this GPU.{hint} "
        f"Choose from {', '.join(choices)}."
    )


def _choices(engine: EngineName, capability: Capability, latent: bool) -> dict[str, AttentionKernel]:
    generations = (_LATENT if latent and engine in _LATENT else _GROUPED)[engine]
    major = capability[0] if capability else 0
    generation = {8: "ampere", 9: "hopper", 10: "blackwell", 11: "blackwell", 12: "ampere"}.get(
        major, "other"
    )
    return generations.get(generation, generations["other"])
