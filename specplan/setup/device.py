"""Choose what a pass is costed with: the device's op times, the engine's overheads, the attention kernel."""

from dataclasses import replace

from specplan.core.dtypes import Dtype
from specplan.core.names import EngineName, Origin
from specplan.core.notes import Notes
from specplan.core.settings import Scenario
from specplan.cost.device import Device
from specplan.cost.measured import MeasuredDevice, runner_overheads
from specplan.cost.served import ServedDevice
from specplan.engines.backends import attention_kernel
from specplan.engines.fitted import SUSTAINED_SHARE
from specplan.engines.kernels import AttentionKernel
from specplan.engines.serving import Serving
from specplan.engines.table import get_engine
from specplan.hardware.carry_over import resolve_fits
from specplan.hardware.profile import Profile
from specplan.models.architecture import Architecture


def device_and_serving(engine: EngineName | None, profile: Profile, notes: Notes) -> tuple[Device, Serving]:
    if engine is None and profile.kind == "cpu":
        notes.assume(
            "engine", "Engine: specplan's own runner, with whose kernels the CPU was profiled (--engine)."
        )
        engine = EngineName.SPECPLAN
    elif engine is None:
        notes.assume(
            "engine", "Engine: a well-tuned one, with a kernel that packs a group of heads (--engine)."
        )
    serving, fits = get_engine(engine).serving, resolve_fits(profile)
    if profile.kind == "cpu":
        serving = replace(serving, graph_step=1, pads_drafts=False)
    if profile.measurements is not None and get_engine(engine).runs_profiled_kernels:
        return MeasuredDevice(profile, fits), replace(
            serving, overheads=runner_overheads(profile), origin=Origin.MEASURED
        )
    if profile.measurements is not None and profile.kind == "cpu":
        return MeasuredDevice(profile, fits), serving
    # Measured curves time the runner's kernels. Another engine on a GPU takes only the rates.
    return ServedDevice(profile, fits, serving.launch_share, SUSTAINED_SHARE), serving


def choose_kernel(
    scenario: Scenario, target: Architecture, profile: Profile, kv_dtype: Dtype
) -> AttentionKernel:
    main = target.main_attention
    kernel = attention_kernel(
        scenario.engine,
        scenario.attention_backend,
        profile.compute_capability,
        latent=main is not None and main.value_in_key,
        tree=scenario.tree_tokens is not None,
        fp8_cache=kv_dtype is Dtype.FP8,
        tile_rows=_profile_tile(profile, scenario.engine),
    )
    return kernel.with_largest_tile(scenario.tile) if scenario.tile else kernel


def _profile_tile(profile: Profile, engine: EngineName | None) -> int:
    """The tile of the runner's own attention where the runner is the engine, or else the profile's."""
    measured = profile.measurements if get_engine(engine).runs_profiled_kernels else None
    return (measured and measured.attention.tile_rows) or round(profile.tile_rows.value)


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
        notes.assume("kernel-origin", f"Kernel times are fitted to timings of the {profile.name}.")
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
    if profile.compute_capability is None and get_engine(engine).nvidia_only:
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
