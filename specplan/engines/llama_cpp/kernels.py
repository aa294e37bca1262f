"""Which of llama.cpp's kernels multiplies a pass of so many tokens, by backend, device and build.

The limits were read from the source of release v0.5.0, and Metal's 8-token tiles from later source.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import inf

from specplan.core.names import ComputeBackend
from specplan.engines.versions import is_current, release_in, require_checkout
from specplan.hardware.profile import APPLE, Profile

FLOAT_TYPES = ("F32", "F16", "BF16")
_USUAL_LIMIT = 8
_NEWEST_OLD_BUILD = 11_184
"""The latest build number in public timings that still show Metal's earlier kernels."""


class Build(IntEnum):
    """The generations of llama.cpp whose costs differ."""

    BEFORE_9000 = -1
    """Fewer kernels are fused."""
    EARLY = 0
    """The mat-vec kernel takes 8 tokens of every type on every NVIDIA card."""
    V0_5 = 1
    """Its limit depends on the card and the type."""
    V0_7 = 2
    """Metal has matrix kernels for a few tokens."""


def build_number(version: str | None) -> int | None:
    number = re.match(r"(?i)\s*(?:version\W*)?(?:b|build\W*)?(\d{3,5})\b(?!\.)", version or "")
    return int(number[1]) if number else None


def build_of(version: str | None) -> Build:
    """From a release (v0.7.0), a build number (b9430), or what `llama-server --version` prints.

    A commit cannot be dated, and counts as early.
    """
    if version is None or is_current(version):
        return Build.V0_7
    if number := build_number(version):
        if number < 9000:
            return Build.BEFORE_9000
        return Build.EARLY if number <= _NEWEST_OLD_BUILD else Build.V0_7
    if release := release_in(version):
        return Build.V0_7 if release >= (0, 7) else Build.V0_5 if release >= (0, 5) else Build.EARLY
    require_checkout(version, "what `llama-server --version` prints, a build such as b9430, or v0.7.0")
    return Build.EARLY


@dataclass(frozen=True, slots=True)
class KernelLimits:
    """A number of tokens for each tensor type."""

    usual: float = _USUAL_LIMIT
    by_type: Mapping[str, int] = field(default_factory=dict)

    def of(self, tensor_type: str) -> float:
        return self.by_type.get(tensor_type, self.usual)


@dataclass(frozen=True, slots=True)
class Dispatch:
    """One backend's choice of kernels on one device."""

    dense: KernelLimits = KernelLimits()
    experts: KernelLimits = KernelLimits()
    """The most tokens in a pass that the mat-vec kernel takes, for a dense matrix and for experts."""
    tokens_a_read: KernelLimits = KernelLimits(inf)
    """The tokens for which the mat-vec kernel reads a weight once."""
    tiles: tuple[int, ...] = (32, 64, 128)
    """The numbers of tokens that a tile of the matrix kernel may hold, smallest first."""
    few_token_tile: int | None = None
    """The tokens in a tile of a further matrix kernel, which takes passes of one or two such tiles."""
    int8_macs_per_cycle: int | None = None
    """A core's peak, where quantised tiles are multiplied in int8. Elsewhere they run at the 16-bit rate."""
    lanes: float = 1.0
    """A core's integer and 32-bit float lanes together, over those of Ampere's and Ada's."""
    vector_attention_tokens: float = 0
    """Up to this many tokens, attention runs a vector kernel, in which every head does its own arithmetic."""
    quantised_cache_tokens: float = inf
    """Up to this many tokens, a quantised cache is read as it is. Wider passes first expand it to 16 bits."""
    cliffs: range | None = None
    """Where some drivers compile a mat-vec shader that runs out of registers, and is several times slower."""

    def edge(self, tensor_type: str) -> int | None:
        """The tokens in a pass beyond which its cost first changes course. None on a CPU."""
        limit = self.dense.of(tensor_type)
        if limit == inf:
            return None
        return int(limit) if limit > 2 else self.tiles[0]  # one or two tokens leave no draft to choose


def _k_quants(*limits: int) -> dict[str, int]:
    return dict(zip(("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"), limits, strict=True))


_NVIDIA_LIMITS = {
    (7, 0): _k_quants(4, 6, 5, 6, 7),
    (8, 7): _k_quants(1, 1, 1, 1, 1),
    (8, 9): _k_quants(4, 6, 8, 8, 8),
    (12, 0): _k_quants(5, 5, 5, 6, 7),
    (12, 1): _k_quants(6, 8, 8, 8, 8),
}
_CDNA_LIMITS = _k_quants(5, 3, 3, 3, 5)
_CUDA_TILES = tuple(range(8, 129, 8))
_METAL_SMALL_BATCH_TYPES = (*FLOAT_TYPES, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "IQ4_NL")
_RADEON_CLIFFS = range(5, 8)
_METAL_EXPERTS = KernelLimits(31)
_METAL_VECTOR_ATTENTION = 19


def usual_backend(profile: Profile) -> ComputeBackend:
    if profile.kind == "cpu":
        return ComputeBackend.CPU
    if profile.compute_capability:
        return ComputeBackend.CUDA
    if profile.architecture == APPLE:
        return ComputeBackend.METAL
    return ComputeBackend.VULKAN if profile.is_radeon or profile.is_arc else ComputeBackend.ROCM


def dispatch(backend: ComputeBackend, profile: Profile, build: Build) -> Dispatch:
    if backend is ComputeBackend.CUDA:
        return _cuda(profile.compute_capability or (8, 6), build)
    if backend is ComputeBackend.ROCM:
        return _rocm(profile)
    if backend is ComputeBackend.CPU:
        return Dispatch(KernelLimits(inf), KernelLimits(inf), vector_attention_tokens=inf)
    if backend in (ComputeBackend.VULKAN, ComputeBackend.SYCL):
        return Dispatch(cliffs=_RADEON_CLIFFS if profile.is_radeon else None)
    metal = Dispatch(experts=_METAL_EXPERTS, tiles=(32,), vector_attention_tokens=_METAL_VECTOR_ATTENTION)
    if build < Build.V0_7:
        # K-quants have a small-batch kernel from 4 tokens, but public timings show no gain from it.
        return replace(metal, tokens_a_read=KernelLimits(1, dict.fromkeys(_METAL_SMALL_BATCH_TYPES, 5)))
    dense = KernelLimits(1, dict.fromkeys(("Q2_K", "Q4_K", "MXFP4", "F16"), 2))
    return replace(metal, dense=dense, tiles=(8, 16, 32), few_token_tile=8)


def _cuda(capability: tuple[int, int], build: Build) -> Dispatch:
    limits = _NVIDIA_LIMITS.get(capability, {}) if build >= Build.V0_5 else {}
    if capability < (7, 5):
        pascal = capability < (7, 0)
        return Dispatch(
            KernelLimits(by_type=limits),
            tiles=_CUDA_TILES,
            int8_macs_per_cycle=128 if pascal else 256,  # neither has int8 tensor cores
            lanes=1 if pascal else 2 / 3,
            vector_attention_tokens=_USUAL_LIMIT if pascal else 0,
            quantised_cache_tokens=2,
        )
    before_ada = capability < (8, 9)
    return Dispatch(
        KernelLimits(by_type=limits | dict.fromkeys(FLOAT_TYPES, 1)),
        KernelLimits(by_type={"Q3_K": 5, "MXFP4": 7} if before_ada else {}),
        tiles=_CUDA_TILES,
        int8_macs_per_cycle=4096 if 9 <= capability[0] <= 11 else 2048 if capability == (8, 0) else 1024,
        lanes=4 / 3 if capability >= (10, 0) else 2 / 3 if capability <= (8, 0) else 1,
        quantised_cache_tokens=1 if before_ada else 2,
    )


def _rocm(profile: Profile) -> Dispatch:
    target = profile.architecture or ""
    return Dispatch(
        KernelLimits(by_type={} if profile.is_radeon else _CDNA_LIMITS),
        KernelLimits(by_type=_k_quants(8, 4, 4, 4, 4) if target.startswith("gfx11") else {}),
        tiles=_CUDA_TILES[1::2],
        quantised_cache_tokens=2,
    )
