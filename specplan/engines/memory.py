"""An engine's memory budget on a device, and the type of its cache."""

import re

from specplan.core import units
from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName, Origin, Workload
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.budget import GIB, Budget
from specplan.cost.layout import Layout
from specplan.engines.engine import Engine
from specplan.engines.plan import has_deepep
from specplan.engines.spec import ServerSpec
from specplan.engines.table import get_engine
from specplan.engines.versions import is_current, require_checkout
from specplan.hardware.profile import APPLE, Profile
from specplan.models.architecture import Architecture

# NVIDIA's driver keeps this much of a card. An H100 of 80 GiB reports 79.2, and an H200 of 141 reports 139.8.
_DRIVER_BYTES = 0.3 * GIB
_DRIVER_SHARE = 0.0065
# The GPU's share of memory that it has in common with the CPU. A GB10 of 128 GiB reports under 120.
_METAL_SHARE = 0.75  # Metal's working-set limit
_UNIFIED_SHARE = 0.93
_USUAL_ENCODER = (27, 1152)
"""The layers and width of SigLIP-400M, from which Qwen's and Gemma's image encoders derive."""
_IMAGE_PATCHES = 92 * 92  # llama.cpp sizes a projector's buffer on an image of 1,472 pixels a side


def reported_bytes(profile: Profile) -> float:
    """The device's memory as its driver reports it, which is less than the datasheet's figure."""
    memory = profile.memory_bytes
    if profile.architecture == APPLE:
        return memory.value * _METAL_SHARE
    if profile.unified_memory and memory.origin is not Origin.MEASURED:
        return memory.value * _UNIFIED_SHARE
    if profile.compute_capability is None or memory.origin is Origin.MEASURED:
        return memory.value
    return max(memory.value * (1 - _DRIVER_SHARE) - _DRIVER_BYTES, memory.value / 2)


def unified_bytes(profile: Profile) -> float:
    """All that a program can have of a memory that the GPU and the CPU share."""
    return max(profile.memory_bytes.value * _UNIFIED_SHARE, reported_bytes(profile))


def cache_dtype(spec: ServerSpec) -> Dtype:
    """The given KV type, or else the config's if the engine has it, or else the engine's choice."""
    precision, limits = spec.target.precision, get_engine(spec.engine).limits
    configured = precision.kv_dtype
    if spec.engine and configured not in limits.kv_dtypes:
        configured = None
    return spec.scenario.kv_dtype or configured or limits.own_cache(spec) or precision.dtype


def budget_for(spec: ServerSpec, layout: Layout, notes: Notes) -> Budget:
    scenario, profile = spec.scenario, spec.profile
    on_cpu = profile.kind == "cpu"
    engine = get_engine(spec.engine or (EngineName.SPECPLAN if on_cpu else None))
    limits = spec.limits
    budget = engine.budget(
        total_bytes=reported_bytes(profile),
        compute_capability=profile.compute_capability,
        has_nvlink=profile.nvlink_bytes_per_s is not None and profile.nvlink_gpus > 2,
        on_cpu=on_cpu,
        unified=profile.unified_memory,
        release=release_of(scenario.engine_version, spec.engine, notes),
        model_type=spec.target.model_type,
        vision_size=spec.target.vision_size,
        attention_dp=layout.attention_dp,
        decode_only=layout.disaggregated,
        uses_deepep=limits.deepep is not False
        and has_deepep(layout.tp, layout.ep, layout.attention_dp, profile.compute_capability),
        given_fraction=scenario.memory_fraction,
        given_step_tokens=limits.step_tokens,
        given_requests=limits.max_requests and -(-limits.max_requests // layout.attention_dp),
        correction_bytes=spec.cache_correction_bytes,
        projector_bytes=projector_bytes(spec.scenario, spec.target, engine, notes) / layout.gpus,
    )
    if scenario.memory_fraction is None and not spec.cache_correction_bytes:
        notes.assume("memory-fraction", f"{budget.fraction_meaning} (--memory-fraction).")
    return budget


def projector_bytes(scenario: Scenario, target: Architecture, engine: Engine, notes: Notes) -> float:
    """The weights of a GGUF model's image encoder in 16 bits, and its compute buffer, if it is loaded."""
    if not engine.reads_gguf:
        return 0
    given, has_one = scenario.projector_gib, target.vision_size is not None
    unasked = target.projector_bytes is not None or (has_one and engine.app is not None)
    if given == 0 or not (given or unasked or scenario.workload is Workload.IMAGE):
        if has_one and given is None:
            notes.assume("projector", "The vision projector is not loaded (--projector-gib).")
        return 0
    stated = target.vision_size or _USUAL_ENCODER
    layers, width = (size or usual for size, usual in zip(stated, _USUAL_ENCODER, strict=True))
    merger = 4 * width * (4 * width + target.hidden_size)
    weights = (given or 0) * GIB or target.projector_bytes or 2 * (12 * layers * width**2 + merger)
    total = weights + _IMAGE_PATCHES * 7 * width * 4  # a patch's MLP, 4 widths, and three states, in 32 bits
    notes.assume(
        "projector", f"The vision projector and its buffer take {units.size(total)} (--projector-gib)."
    )
    return total


def release_of(version: str | None, name: EngineName | None, notes: Notes) -> tuple[int, ...] | None:
    engine = get_engine(name)
    if version is None or engine.costing or is_current(version):
        return None
    if name is None:
        raise SpecplanError(
            "engine_version is the release of an engine: add --engine, such as --engine vllm."
        )
    # A build from a checkout with no tags calls itself 0.1.dev, whatever its age.
    numbers = None if "0.1.dev" in version else re.search(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", version)
    if numbers is None:
        require_checkout(version, f"{engine.title}'s release, such as 0.19.0")
        notes.warn(
            "engine-version",
            f"engine_version {version!r} names no release such as 0.19.0, so memory is counted as in "
            f"{engine.title} {engine.version}. Give the nearest release, or the logged --kv-tokens.",
        )
        return None
    release = tuple(int(number) for number in numbers.groups() if number)
    if release[0] == 0 and release[1] < 3 and len(release) == 2 and version.strip() == numbers[0]:
        raise SpecplanError(
            f"engine_version {version} may be {version}0 read as a number. Write it in full, as {version}0.0."
        )
    exported = tuple(map(int, re.findall(r"\d+", engine.version)[:2]))
    return None if exported and release >= exported else release
