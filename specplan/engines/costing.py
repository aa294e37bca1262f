"""Choose what a pass is costed with: the device's op times, the engine's overheads, the attention kernel."""

import math
from dataclasses import replace
from functools import lru_cache

from specplan.core.deployment import ServerLimits
from specplan.core.dtypes import Dtype
from specplan.core.names import EngineName, Origin
from specplan.core.notes import Notes
from specplan.cost.graphs import GraphMode, Graphs
from specplan.cost.layout import Layout
from specplan.cost.measured import MeasuredDevice, runner_overheads
from specplan.cost.placement import Placement
from specplan.cost.served import ServedDevice
from specplan.cost.serving import Serving
from specplan.engines import fitted
from specplan.engines.backends import attention_kernel, backend_for, faster_backend
from specplan.engines.spec import Costing, Running, ServerSpec
from specplan.engines.table import get_engine
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.profile import Profile
from specplan.hardware.rates import gpus_in_node, has_nvlink, link
from specplan.models.architecture import Moe, Recurrent
from specplan.speculation.server import Errors

_DATASHEET_ERROR = 0.2
"""Of a GEMM's time, on a GPU that the fit did not see."""
_ASSUMED_OVERHEADS_ERROR = 0.5
"""Not measured: a guess at overheads is taken to be good to a factor of 1.6."""
_HOST_ERROR = 0.9
"""The 90th percentile of the first guesses at the overheads, which the runs hardly narrow."""
_MEASURED_ERRORS = (0.6, 0.23)
"""Assumed, slower and faster: what was timed at one load says only so much of another."""
_VERIFY_ATTENTION_ERROR = 0.2
"""Of verify attention against plain attention, on kernels that the fit did not see."""
_TIME_ERRORS = {False: 0.22, True: 0.34}
"""Of a time per token, on NVIDIA and on AMD: four in five runs of reports/accuracy.md are within it."""
_MEASURED_TIME_ERROR = 0.1
"""Assumed, for a server that was timed at another load."""


def usual_costing(spec: ServerSpec, _layout: Layout, notes: Notes) -> Costing:
    """For an engine whose kernels reach what the profile's do."""
    engine, profile = spec.engine, spec.profile
    if engine is None and profile.kind == "cpu":
        notes.assume(
            "engine", "Engine: specplan's own runner, with whose kernels the CPU was profiled (--engine)."
        )
        engine = EngineName.SPECPLAN
    elif engine is None:
        notes.assume(
            "engine", "Engine: a well-tuned one, with a kernel that packs a group of heads (--engine)."
        )
    serving = get_engine(engine).serving
    if profile.kind == "cpu":
        serving = replace(serving, graph_step=1, graphs=Graphs(), pads_drafts=False, always_verifies=False)
    if profile.measurements is not None and get_engine(engine).runs_profiled_kernels:
        measured = replace(serving, overheads=runner_overheads(profile), origin=Origin.MEASURED)
        return Costing(MeasuredDevice(profile, resolve_fits(profile)), measured)
    if profile.measurements is not None and profile.kind == "cpu":
        return Costing(MeasuredDevice(profile, resolve_fits(profile)), serving)
    # Measured curves time the runner's kernels. Another engine on a GPU takes only the rates.
    return Costing(_served_device(profile, serving.launch_share), serving)


@lru_cache(maxsize=32)
def _served_device(profile: Profile, launch_share: float) -> ServedDevice:
    return ServedDevice(
        profile, resolve_fits(profile), launch_share, fitted.SUSTAINED_SHARE, fitted.PORTABLE_BYTES_PER_S
    )


def errors_of(spec: ServerSpec, placement: Placement) -> Errors:
    """Those of published runs, each predicted without its source, and more for what no fit has seen."""
    profile, origin, added = spec.profile, placement.serving.origin, fitted.WIDTHS.added
    timed = profile.measurements or (profile.kernels and profile.kernels.linear)
    unfitted = math.hypot(
        0 if timed else _DATASHEET_ERROR, _ASSUMED_OVERHEADS_ERROR if origin is Origin.ASSUMED else 0
    )
    if origin is Origin.MEASURED:
        return Errors(*_MEASURED_ERRORS, 0.0, unfitted, _VERIFY_ATTENTION_ERROR, time=_MEASURED_TIME_ERROR)
    step = float(fitted.WIDTHS.whole(*classes_of(spec, placement.layout)))
    # AMD's error is already that of cards with no timed kernels.
    time = math.hypot(_TIME_ERRORS[profile.is_amd], 0 if timed or profile.is_amd else _DATASHEET_ERROR)
    return Errors(added, added, step, unfitted, _VERIFY_ATTENTION_ERROR, _HOST_ERROR, time)


def classes_of(spec: ServerSpec, layout: Layout) -> tuple[bool, bool, bool]:
    """Whether a server is in each class that `Widths.whole` asks about."""
    sparse = not {Moe, Recurrent}.isdisjoint(map(type, spec.target.blocks))
    return sparse, layout.gpus > 1, spec.profile.is_amd


def choose_running(
    spec: ServerSpec, layout: Layout, kv_dtype: Dtype, serving: Serving, release: tuple[int, ...] | None
) -> Running:
    profile, main, tile = spec.profile, spec.target.main_attention, spec.scenario.tile
    backend, as_run = backend_for(spec, layout, kv_dtype), get_engine(spec.engine).as_run
    backend = faster_backend(spec, backend, release) or backend
    kernel = attention_kernel(
        spec.engine,
        backend,
        profile.compute_capability,
        latent=main is not None and main.value_in_key,
        tile_rows=_profile_tile(profile, spec.engine),
    )
    running = Running(backend, kernel, serving, release)
    running = as_run(spec, running) if as_run else running
    if spec.scenario.deployment and profile.kind == "gpu":
        graphs = _own_graphs(running.serving.graphs, spec.limits)
        running = running._replace(serving=replace(running.serving, graphs=graphs))
    return running._replace(kernel=running.kernel.with_largest_tile(tile)) if tile else running


def _own_graphs(graphs: Graphs, limits: ServerLimits) -> Graphs:
    """A limit that the user's server sets is kept, where our own command would raise it."""
    if limits.eager:
        return Graphs(GraphMode.NONE, GraphMode.NONE, GraphMode.NONE, GraphMode.NONE)
    if limits.graph_tokens:
        graphs = graphs._replace(most_tokens=limits.graph_tokens, raised=False)
    return graphs._replace(most_requests=limits.graph_requests or math.inf)


def _profile_tile(profile: Profile, engine: EngineName | None) -> int:
    """The tile of the runner's own attention where the runner is the engine, or else the profile's."""
    measured = profile.measurements if get_engine(engine).runs_profiled_kernels else None
    return (measured and measured.attention.tile_rows) or round(profile.tile_rows.value)


def note_link(profile: Profile, gpus: int, notes: Notes) -> None:
    """Say what joins several GPUs, unless it is the NVLink that such a GPU is always sold with."""
    in_node = min(gpus, gpus_in_node(profile))
    if gpus > in_node:
        ports = "each GPU" if in_node == 1 or has_nvlink(profile, in_node) else "each machine"
        notes.assume(
            "link",
            f"A machine holds {in_node} × {profile.name}, so a network joins these {gpus}. It is assumed to "
            f"give {ports} 400 Gb/s.",
        )
    elif not profile.peer_to_peer:
        bridge = " or an NVLink bridge" if profile.nvlink_bytes_per_s else ""
        notes.assume(
            "link",
            f"The cards are assumed to be on PCIe without peer-to-peer{bridge}, so that they talk through "
            "the host's memory. If yours reach each other, set peer_to_peer in a copy of the profile.",
        )
    elif not has_nvlink(profile, gpus):
        rate = f"{link(profile, gpus)[1] / 1e9:g} GB/s"
        origin = "" if profile.pcie_bytes_per_s else ", since the profile names no link"
        notes.assume("link", f"The cards are assumed to be joined by PCIe at {rate}, peer to peer{origin}.")
    elif profile.nvlink_gpus == 2:
        notes.assume(
            "link",
            "The two cards are assumed to have an NVLink bridge. If they have none, delete "
            "nvlink_bytes_per_s in a copy of the profile.",
        )


def note_origins(profile: Profile, serving: Serving, engine: EngineName | None, notes: Notes) -> None:
    if notes.has("kernel-origin"):
        return  # an engine's own kernels, or the user's timings, have been described
    if profile.measurements is not None:
        notes.assume("kernel-origin", f"Kernel times rest on rates measured on this {profile.name}.")
        if profile.measurements.is_outdated and (
            get_engine(engine).runs_profiled_kernels or (profile.kind == "cpu" and not engine)
        ):
            notes.warn(
                "outdated-profile",
                "This profile is older than the runner's kernels. Run `specplan profile-gpu` again.",
            )
    elif profile.kernels and profile.kernels.linear:
        notes.assume("kernel-origin", f"Kernel times are fitted to timings of the {profile.name}'s chip.")
    else:
        notes.assume(
            "kernel-origin", f"Kernel times come from the {profile.name}'s datasheet and fits to other GPUs."
        )
    if (
        profile.kind == "cpu"
        and engine is not None
        and not get_engine(engine).runs_profiled_kernels
        and serving.origin is not Origin.MEASURED
    ):
        notes.warn(
            "cpu-kernels",
            f"This CPU was profiled with specplan's kernels, and {engine}'s may be several times slower on "
            "a draft's extra rows. Confirm with validate --baseline-url, then calibrate --from-validation.",
        )
    cards = "Radeons" if profile.is_radeon else "Intel's GPUs" if profile.is_arc else None
    if cards and get_engine(engine).has_portable_kernel and serving.origin is not Origin.MEASURED:
        notes.warn(
            "radeon-kernels",
            f"{get_engine(engine).title} is barely checked on {cards}, and its steps may be several times "
            "slower. Confirm with validate --baseline-url, then calibrate --from-validation.",
        )
    if profile.compute_capability is None and not profile.architecture and get_engine(engine).nvidia_only:
        notes.warn(
            "compute-capability",
            f"{get_engine(engine).title} runs only on NVIDIA GPUs. If {profile.name} is one, give its "
            "profile a compute_capability, which chooses the attention kernel.",
        )
    elif profile.compute_capability is None and get_engine(engine).has_portable_kernel:
        notes.assume(
            "compute-capability",
            f"{profile.name} has no compute_capability, so {engine} is given its portable kernel.",
        )
    if serving.origin is Origin.ASSUMED:
        notes.assume(
            "engine-overheads",
            f"{engine or 'The engine'}'s overheads are assumed: no published timings were fitted.",
        )
