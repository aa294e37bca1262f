"""Ollama, which starts a llama-server with the flags that a Modelfile and its own environment imply.

The settings are from its Modelfile reference, llm/llama_server.go and server/sched.go at v0.33.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.names import ComputeBackend, EngineName
from specplan.core.notes import Notes
from specplan.core.setting_types import ALL_LAYERS
from specplan.cost.budget import GIB
from specplan.engines.apps.app import app_engine, common_lacks
from specplan.engines.engine import App
from specplan.engines.llama_cpp.export import context_note, context_of, is_file, is_hub_gguf, mtp_notes
from specplan.engines.llama_cpp.kernels import build_number
from specplan.engines.llama_cpp.limits import KV_DTYPES
from specplan.engines.memory import reported_bytes
from specplan.engines.plan import (
    DRAFTER_PLACEHOLDER,
    PLACEHOLDERS,
    TARGET_PLACEHOLDER,
    EnginePlan,
    SettingsFile,
    Written,
)
from specplan.engines.spec import ServerSpec
from specplan.engines.versions import is_current, release_in
from specplan.hardware.profile import APPLE
from specplan.models.architecture import generation_of

_FILE = "specplan.Modelfile"
_BUILDS: dict[tuple[int, ...], str] = {
    (0, 30): "b9452",
    (0, 31): "b9840",
    (0, 32): "b10353",
    (0, 33): "b10488",
}
"""The build of llama.cpp in each release. Any later one is taken to have a current build."""
_FIRST_RELEASE, _NEWEST_RELEASE = min(_BUILDS), max(_BUILDS)
_CONTEXTS = ((47, 262_144), (23, 32_768), (0, 4096))
"""Its default context, from so many GiB on all cards together."""
_ROCM_TARGETS = ("gfx1030", "gfx11", "gfx12")
_CACHE_TYPES = ("f16", "q8_0", "q4_0")
_ONE_AT_A_TIME = ("mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotronh")
"""The families for which it ignores OLLAMA_NUM_PARALLEL."""


def _release(version: str | None) -> tuple[int, ...] | None:
    """None for the latest, and where a build of llama.cpp is given in its place."""
    if version is None:
        return _NEWEST_RELEASE
    if is_current(version) or build_number(version):
        return None
    release = release_in(version)
    if release is None:
        raise SpecplanError(
            f"engine_version {version!r} names no release of Ollama. Give what `ollama --version` prints, "
            "or leave it out."
        )
    if release < _FIRST_RELEASE:
        raise SpecplanError(
            f"Ollama {version} cannot speculate with a GGUF file: that came in 0.30.0. "
            "Upgrade it, or use --engine llama.cpp."
        )
    return release


def _build(version: str | None) -> str | None:
    release = _release(version)
    return _BUILDS.get(release[:2]) if release else version if build_number(version) else None


def _first_release(method: Method, *, separate_head: bool) -> tuple[int, ...]:
    return (0, 32, 8) if method is Method.DFLASH else (0, 30, 10) if separate_head else _FIRST_RELEASE


def _named(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _lacks(spec: ServerSpec, requests: int) -> Iterator[str]:
    scenario, drafter, release = spec.scenario, spec.drafter, _release(spec.scenario.engine_version)
    yield from common_lacks(spec)
    if drafter and spec.draft and spec.draft.drafter and spec.draft.drafter.variant:
        yield f"a {spec.draft.drafter.variant} drafter"
    if drafter and release:
        first = _first_release(drafter.method, separate_head=drafter.is_separate_head)
        if release < first[: len(release)]:
            yield f"this drafter before {_named(first)}"
    if scenario.cpu_moe_layers:
        yield "experts on the CPU"
    if scenario.kv_dtype and KV_DTYPES.get(scenario.kv_dtype, "f16") not in _CACHE_TYPES:
        yield f"a {scenario.kv_dtype} cache"
    if requests > 1 and generation_of(spec.target.model_type).startswith(_ONE_AT_A_TIME):
        yield "several requests at once on this model"
    paths = [one.installed.path for one in (spec.target, spec.draft) if one and one.installed]
    if not "".join([scenario.model, scenario.draft or "", *paths]).isprintable():  # a line has no escapes
        yield "a path with such characters"
    if drafter and spec.p_min:
        yield "a gate (p-min)"


def _usual_context(spec: ServerSpec) -> int:
    memory_gib = spec.scenario.layer_split * reported_bytes(spec.profile) / GIB * (spec.profile.kind == "gpu")
    tokens = next(tokens for least_gib, tokens in _CONTEXTS if memory_gib >= least_gib)
    return min(tokens, spec.target.max_positions or tokens)


def _as_run(spec: ServerSpec, notes: Notes) -> dict[str, Any]:
    """It prefers ROCm to Vulkan on the Radeons that ROCm supports."""
    scenario = spec.scenario
    if scenario.engine_version is None and spec.profile.architecture == APPLE:
        notes.assume(
            "metal-build",
            f"Ollama is taken to be {_named(_NEWEST_RELEASE)}, the newest that was checked. One that has "
            "llama.cpp v0.7.0 drafts far more cheaply on a Mac: give yours as --engine-version.",
        )
    has_rocm = (spec.profile.architecture or "").startswith(_ROCM_TARGETS)
    backend = scenario.backend or spec.profile.timed_backend or (ComputeBackend.ROCM if has_rocm else None)
    return {"backend": backend}


def _source(plan: EnginePlan, notes: list[str]) -> tuple[str, str]:
    """What the Modelfile is made from, and a name for the new model."""
    if plan.installed and plan.installed.app is EngineName.OLLAMA:
        name = plan.installed.name
        return name, f"{name.rpartition('/')[2]}-specplan"
    name = re.sub(r"[^a-z0-9.]+", "-", PurePath(plan.target).name.lower().removesuffix(".gguf"))
    name = f"{name[:60].strip('-.') or 'model'}-specplan"
    if is_hub_gguf(plan, plan.target):
        return f"hf.co/{plan.target}", name
    if not is_file(plan, plan.target) and not plan.target.startswith(TARGET_PLACEHOLDER):
        notes.append(f"Ollama's name for the model, or a GGUF file, goes in place of {plan.target}.")
    return plan.target, name


def _drafter(plan: EnginePlan, notes: list[str]) -> str | None:
    """The file for DRAFT, unless the model already has it."""
    own = plan.installed.draft if plan.installed else None
    if plan.drafter is None or plan.drafter == own:
        return None
    if plan.drafter.startswith(PLACEHOLDERS) or (
        is_file(plan, plan.drafter) and plan.drafter not in plan.hub_ids
    ):
        return plan.drafter
    notes.append(
        f"Download {plan.drafter} as a GGUF file, and put its path in place of {DRAFTER_PLACEHOLDER}."
    )
    return DRAFTER_PLACEHOLDER


def _write(plan: EnginePlan) -> Written:
    notes = mtp_notes(plan)
    (source, name), drafter = _source(plan, notes), _drafter(plan, notes)
    tokens, shared = context_of(plan, plan.running_batch)
    tokens = tokens // plan.running_batch if shared else tokens
    own = plan.app_context or 0
    tokens = max(tokens, min(own, (plan.own_cache_tokens or 0) // plan.running_batch))
    notes.append(context_note("num_ctx", plan.running_batch, tokens, shared=False))
    layers = 0 if plan.on_cpu else plan.gpu_layers
    server = {
        "OLLAMA_NUM_PARALLEL": plan.running_batch if plan.running_batch > 1 else None,
        "OLLAMA_KV_CACHE_TYPE": plan.kv_dtype and KV_DTYPES[plan.kv_dtype],
        "OLLAMA_LLM_LIBRARY": "vulkan" if plan.compute_backend is ComputeBackend.VULKAN else None,
        "OLLAMA_SCHED_SPREAD": 1 if plan.layer_split > 1 else None,
    }
    variables = " ".join(f"{key}={value}" for key, value in server.items() if value)
    # Left to itself it would move layers to the CPU, and draft 4 tokens with a drafter that it finds.
    lines = [
        variables and f"# Start the server with {variables}",
        f"FROM {source}",
        drafter and f"DRAFT {drafter}",
        f"PARAMETER draft_num_predict {plan.draft_length}",
        tokens < own and f"# The context is lowered from {own:,}, which does not fit with this plan",
        f"PARAMETER num_ctx {tokens}",
        f"PARAMETER num_gpu {ALL_LAYERS if layers is None else layers}",
        plan.threads and f"PARAMETER num_thread {plan.threads}",
    ]
    content = "".join(f"{line}\n" for line in lines if line)
    command = f"ollama create {shlex.quote(name)} -f {_FILE}\nollama run {shlex.quote(name)}"
    first = _first_release(plan.method, separate_head=plan.separate_head)
    version = f"{_named(first)} and later" if plan.draft_length and first > _FIRST_RELEASE else None
    return Written(command, content.strip(), SettingsFile(name=_FILE, content=content), notes, version)


_APP = App((Method.MTP, Method.DFLASH), _lacks, _usual_context, _build)
ENGINE = app_engine("Ollama", "0.30 and later", _APP, _write, _as_run, gates=False)
