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
from specplan.core.settings import Scenario
from specplan.engines.apps.app import app_engine, common_lacks
from specplan.engines.engine import App
from specplan.engines.llama_cpp.export import context_note, context_of, is_file, is_hub_gguf, mtp_notes
from specplan.engines.llama_cpp.limits import KV_DTYPES
from specplan.engines.plan import (
    DRAFTER_PLACEHOLDER,
    PLACEHOLDERS,
    TARGET_PLACEHOLDER,
    EnginePlan,
    SettingsFile,
    Written,
)
from specplan.engines.spec import ServerSpec
from specplan.models.architecture import generation_of

_FILE = "specplan.Modelfile"
_ALL_LAYERS = 999
_BUILDS = {30: "b9452", 31: "b9840", 32: "b10353", 33: "b10488"}
_FIRST_RELEASE = min(_BUILDS)
_ROCM_TARGETS = ("gfx1030", "gfx11", "gfx12")
_CACHE_TYPES = ("f16", "q8_0", "q4_0")
_ONE_AT_A_TIME = ("mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotronh")
"""The families for which it ignores OLLAMA_NUM_PARALLEL."""


def _lacks(plan: EnginePlan) -> Iterator[str]:
    yield from common_lacks(plan)
    if plan.draft_length and plan.variant:
        yield f"a {plan.variant} drafter"
    if plan.draft_length and plan.p_min:
        yield "a gate (p-min)"
    if plan.cpu_moe_layers:
        yield "experts on the CPU"
    if plan.kv_dtype and KV_DTYPES.get(plan.kv_dtype, "f16") not in _CACHE_TYPES:
        yield f"a {plan.kv_dtype} cache"
    if plan.running_batch > 1 and generation_of(plan.model_type).startswith(_ONE_AT_A_TIME):
        yield "several requests at once on this model"
    if not f"{plan.target}{plan.drafter}".isprintable():  # a line of a Modelfile has no escapes
        yield "a path with such characters"


def _as_run(spec: ServerSpec) -> dict[str, Any]:
    """It prefers ROCm to Vulkan on the Radeons that ROCm supports."""
    has_rocm = (spec.profile.architecture or "").startswith(_ROCM_TARGETS)
    backend = spec.scenario.backend or (ComputeBackend.ROCM if has_rocm else None)
    return {"backend": backend} | _build(spec.scenario)


def _build(scenario: Scenario) -> dict[str, Any]:
    """The build of llama.cpp in a release. Any after 0.33 is taken to have a current one."""
    numbers = re.search(r"(?<![\d.])0\.(\d+)", scenario.engine_version or "")
    if numbers is None:
        return {}
    if int(numbers[1]) < _FIRST_RELEASE:
        raise SpecplanError(
            f"Ollama {scenario.engine_version} cannot speculate with a GGUF file: that came in 0.30.0. "
            "Upgrade it, or use --engine llama.cpp."
        )
    return {"engine_version": _BUILDS.get(int(numbers[1]))}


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
    tokens = max(tokens, (plan.own_cache_tokens or 0) // plan.running_batch)
    if plan.installed and tokens < (own := plan.installed.context or 0):
        notes.append(f"Your num_ctx of {own:,} is lowered, as it does not fit beside the drafter.")
    notes.append(context_note("num_ctx", plan.running_batch, tokens, shared=False))
    layers = 0 if plan.on_cpu else plan.gpu_layers
    server = {
        "OLLAMA_NUM_PARALLEL": plan.running_batch if plan.running_batch > 1 else None,
        "OLLAMA_KV_CACHE_TYPE": plan.kv_dtype and KV_DTYPES[plan.kv_dtype],
        "OLLAMA_SCHED_SPREAD": 1 if plan.layer_split > 1 else None,
    }
    variables = " ".join(f"{key}={value}" for key, value in server.items() if value)
    # Left to itself it would move layers to the CPU, and draft 4 tokens with a drafter that it finds.
    lines = [
        variables and f"# Start the server with {variables}",
        f"FROM {source}",
        drafter and f"DRAFT {drafter}",
        f"PARAMETER draft_num_predict {plan.draft_length}",
        f"PARAMETER num_ctx {tokens}",
        f"PARAMETER num_gpu {_ALL_LAYERS if layers is None else layers}",
    ]
    if plan.draft_length and plan.method is Method.DFLASH:
        notes.append("DFlash needs Ollama 0.32.8 or later.")
    content = "".join(f"{line}\n" for line in lines if line)
    command = f"ollama create {shlex.quote(name)} -f {_FILE}\nollama run {shlex.quote(name)}"
    return Written(command, content.strip(), SettingsFile(name=_FILE, content=content), notes)


ENGINE = app_engine(
    "Ollama", "0.30 and later", App((Method.MTP, Method.DFLASH), _lacks), _write, _as_run, gates=False
)
