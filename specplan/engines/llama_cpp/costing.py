"""What llama.cpp's passes cost on a device, for its backend and its build."""

from dataclasses import replace

import numpy as np

from specplan.core.errors import SpecplanError
from specplan.core.names import ComputeBackend, Origin
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.layout import Layout
from specplan.cost.serving import Overheads
from specplan.engines.llama_cpp.costs import CPU_COSTS, Costs, KernelCosts
from specplan.engines.llama_cpp.device import LlamaCppDevice, tensor_type
from specplan.engines.llama_cpp.drafting import stacked_lookup
from specplan.engines.llama_cpp.fitted import COSTS
from specplan.engines.llama_cpp.kernels import Build, build_of, dispatch, usual_backend
from specplan.engines.llama_cpp.offload import Offload
from specplan.engines.serving import local_serving
from specplan.engines.spec import Costing, ServerSpec
from specplan.hardware.profile import APPLE, Profile, usual_cpu
from specplan.hardware.rates import link
from specplan.models.architecture import Architecture, Role
from specplan.speculation.server import Errors

SERVING = replace(local_serving(Overheads()), pads_drafts=False, found_chance=0.6)
"""Its overheads depend on the vocabulary, so `costing` sets them. The chance is assumed."""
_CPU_COST_ERROR = 0.7
"""Assumed: CPUs differ widely, so what a round adds on one is taken to be good to a factor of two."""
_STEP_ERROR = 0.06
"""Assumed: most published speedups and their accept lengths are means over different prompts or weights."""
_UNEVEN_ERROR = 0.1
"""Assumed: about the error of the tokens that a gate leaves."""
_HOST_THREADS = 8
_BUILD_WORDS = {
    Build.BEFORE_9000: "builds before b9000",
    Build.EARLY: "builds from b9000 until v0.5.0",
    Build.V0_5: "v0.5.0 and v0.6.0",
    Build.V0_7: "current builds, from v0.7.0",
}


def costing(spec: ServerSpec, layout: Layout, notes: Notes, costs: Costs = COSTS) -> Costing:
    scenario, target, profile = spec.scenario, spec.target, spec.profile
    backend, build = _backend(scenario, profile), build_of(scenario.engine_version)
    if backend is ComputeBackend.CPU and profile.kind == "gpu":
        backend = usual_backend(profile)  # the card is left with nothing to do
    if not profile.pass_curves:
        _note_costs(spec, layout, backend, build, notes)

    kernels, sample_s = dispatch(backend, profile, build), costs.logit_s * target.vocab_size
    overheads = costs.overheads.model_copy(update={"sequence_s": sample_s, "token_s": sample_s})
    on_card, gate = layout.cpu_layers <= len(target.layers), None
    if spec.drafter and spec.drafter.method.traits.weights:
        gate = costs.gate.of(spec.drafter.method, spec.p_min)._replace(
            keeps_unsure=build is Build.BEFORE_9000
        )
    serving = replace(
        SERVING,
        overheads=overheads,
        origin=Origin.FITTED,
        routing_novelty=costs.routing_novelty,
        reshape_layer_s=costs.reshape_layer_s,
    )
    return Costing(
        LlamaCppDevice(profile, kernels, _kernel_costs(costs, backend, build)),
        serving,
        _errors(costs, backend, layout),
        _offload(spec, costs) if layout.layer_split > 1 or layout.uses_host else None,
        kernels.edge(_main_type(target)) if on_card else None,
        kernels.cliffs if on_card else None,
        gate,
        stacked_lookup(scenario.lookup_share, target) if gate and scenario.lookup_share else None,
    )


def _errors(costs: Costs, backend: ComputeBackend, layout: Layout) -> Errors:
    added = costs.errors.get(backend, _CPU_COST_ERROR)
    added = np.maximum(added, _CPU_COST_ERROR) if layout.uses_host else added
    return Errors(added, added, _STEP_ERROR, uneven=_UNEVEN_ERROR)


def _kernel_costs(costs: Costs, backend: ComputeBackend, build: Build) -> KernelCosts:
    kernels = costs.kernels.get(backend, CPU_COSTS)
    if build is Build.BEFORE_9000:
        return replace(kernels, launch_cycles=kernels.launch_cycles * costs.old_launch_factor)
    return kernels


def _backend(scenario: Scenario, profile: Profile) -> ComputeBackend:
    usual, timed = usual_backend(profile), profile.timed_backend
    possible = {usual, ComputeBackend.CPU}
    if profile.kind == "gpu" and profile.architecture != APPLE:
        vendors = ComputeBackend.SYCL if profile.is_arc else ComputeBackend.ROCM
        possible |= {ComputeBackend.VULKAN, ComputeBackend.CUDA if profile.compute_capability else vendors}
    if scenario.backend is None:
        return timed if timed in possible else usual
    if scenario.backend not in possible:
        raise SpecplanError(
            f"llama.cpp's {scenario.backend} backend does not run on the {profile.name}. "
            f"Set --backend to {' or '.join(sorted(possible))}, or choose another --gpu."
        )
    return scenario.backend


def _main_type(target: Architecture) -> str:
    """The tensor type of the feed-forward matrices, which hold most of the weights."""
    return tensor_type(target.precision.format_of(Role.EXPERT if target.main_experts else Role.MLP))


def _offload(spec: ServerSpec, costs: Costs) -> Offload:
    """A pass of one token runs on `threads`, and any wider one on `batch_threads`."""

    def host(threads: int) -> LlamaCppDevice:
        cpu = usual_cpu(threads)
        share = costs.host_bytes_per_s / cpu.bandwidth_bytes_per_s.value
        kernels = replace(CPU_COSTS, bandwidth_share=share, mat_vec_macs=costs.host_macs)
        return LlamaCppDevice(cpu, dispatch(ComputeBackend.CPU, cpu, Build.V0_7), kernels)

    profile, (threads, batch_threads) = spec.profile, _threads(spec.scenario)
    hosts = tuple(map(host, dict.fromkeys((threads, batch_threads))))
    pcie_bytes_per_s = link(profile.model_copy(update={"nvlink_bytes_per_s": None}), 2)[1]
    over_link = np.maximum(costs.host_bytes_per_s / pcie_bytes_per_s, 1)
    return Offload(hosts, over_link, profile.architecture == APPLE, costs.handover_s)


def _threads(scenario: Scenario) -> tuple[int, int]:
    threads = scenario.threads or _HOST_THREADS
    return threads, scenario.batch_threads or threads


def _note_costs(
    spec: ServerSpec, layout: Layout, backend: ComputeBackend, build: Build, notes: Notes
) -> None:
    profile, (threads, batch_threads) = spec.profile, _threads(spec.scenario)
    if backend is ComputeBackend.CPU:
        notes.assume("kernel-origin", "Kernel times are llama.cpp's on a CPU with AVX2 or NEON.")
        notes.warn(
            "cpu-kernels",
            "llama.cpp's speed on a CPU is assumed from its threads and bandwidth, and may be far off. "
            "Time it with llama-bench, and give the output to `specplan calibrate --timings`.",
        )
        return
    notes.assume(
        "kernel-origin",
        f"Kernel times are llama.cpp's on {backend} (--backend) in {_BUILD_WORDS[build]} (--engine-version), "
        f"with flash attention, from the {profile.name}'s datasheet and public runs.",
    )
    if backend is ComputeBackend.METAL and spec.scenario.engine_version is None:
        notes.assume(
            "metal-build",
            "The build is taken to be current. Before llama.cpp v0.7.0, drafts cost far "
            "more on a Mac and may lose: give --engine-version.",
        )
    if layout.uses_host:
        notes.assume(
            "host",
            f"Offloaded weights run on {threads} CPU cores (--threads), or {batch_threads} with a draft, "
            f"that read {COSTS.host_bytes_per_s / 1e9:.0f} GB/s. Your own llama-bench timings replace that.",
        )
