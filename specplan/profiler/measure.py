"""Run the microbenchmarks on one device, and make its profile."""

import datetime
import statistics
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from specplan.core.dtypes import Dtype, bytes_per_value
from specplan.core.names import Origin
from specplan.hardware.catalogue import match_nvml_name
from specplan.hardware.measurements import Measurements, NvmlGpu
from specplan.hardware.nvml import SPOILING_REASONS
from specplan.hardware.profile import Profile, Quantity
from specplan.profiler.bandwidth import BandwidthProbe, probe_bytes
from specplan.profiler.experts import expert_bytes, sweep_experts
from specplan.profiler.identity import Identity, identify, read_nvml, watch_for_other_work
from specplan.profiler.sizes import Sizes, cpu_sizes, gpu_sizes
from specplan.profiler.sweeps import AttentionSweep, FlashSweep, LinearSweep, Rates
from specplan.profiler.synthetic import SyntheticRounds
from specplan.profiler.timing import Series, rounded, sample, timer_for
from specplan.runner.faults import DeviceError, watching_device
from specplan.runner.kernels.choice import choose_kernel
from specplan.runner.memory import free_bytes, release_unused, require_memory

_DTYPES = (Dtype.BF16, Dtype.FP16, Dtype.FP32)
_NOISY_SPREAD = 0.35
_POOR_FIT = 0.15


class CutShortError(DeviceError):
    """The device failed once every benchmark had a sample. `profile` is made of those samples."""

    def __init__(self, message: str, profile: Profile) -> None:
        super().__init__(message)
        self.profile = profile


def sizes_for(device: torch.device) -> Sizes:
    identity = identify(device)
    if device.type == "cpu":
        return cpu_sizes(identity)
    free = free_bytes(device) - probe_bytes(device)
    return gpu_sizes(identity, free - expert_bytes(gpu_sizes(identity, free)))


def measure(device: torch.device, sizes: Sizes, reached: Callable[[float], None]) -> Profile:
    """Measure `device`, calling `reached` with the share of the timing that is done."""
    needed_bytes = sizes.needed_bytes(on_gpu=device.type == "cuda")
    needed_bytes += probe_bytes(device) + expert_bytes(sizes)
    require_memory(device, needed_bytes, "Profiling", "Stop other work on the device, and try again.")
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        profile = _measure(device, identify(device), sizes, reached)
    with suppress(RuntimeError):  # a fault at this point must not lose the profile
        release_unused(device)  # `validate` loads its models next
    return profile


def _measure(
    device: torch.device, identity: Identity, sizes: Sizes, reached: Callable[[float], None]
) -> Profile:
    timer = timer_for(device)
    kernels = {dtype: choose_kernel(device, dtype, None) for dtype in _DTYPES}
    main = kernels[Dtype.BF16]  # most checkpoints are in bf16, so it gets most of the time
    synthetic = SyntheticRounds(main, sizes, weight=5)
    with torch.inference_mode():
        linear = {
            kernel: LinearSweep(kernel, sizes, timer, weight=8 if kernel == main else 2)
            for kernel in dict.fromkeys(kernels.values())
        }
        rates = Rates(kernels, sizes, timer, weight=1)
        attention = AttentionSweep(main, sizes, timer, weight=1)
        flash = FlashSweep(main, sizes, timer, weight=1)
        experts = sweep_experts(main, sizes, timer, weight=1)
        series = [synthetic.series, rates.series, attention.series, flash.series]
        series += [sweep.series for sweep in (*linear.values(), experts) if sweep]
        probe, watch = BandwidthProbe(device), watch_for_other_work(device)

        def between_turns(share: float) -> None:
            reached(share)
            probe.sample_if_due()

        failure = _sample_until_failure(series, sizes.budget_s, between_turns)
    nvml = read_nvml(device)  # before the watch waits, while the clocks are still those under load
    busy = [*watch.warnings(), *([f"It was cut short. {failure}"] if failure else [])]

    measurements = Measurements(
        date=datetime.date.today().isoformat(),
        torch_version=str(torch.__version__),
        nvml=nvml,
        launch_s=rates.launch_s,
        copy_bytes_per_s=rates.copy_bytes_per_s,
        bandwidth_spread=rates.read_spread,
        probed_bytes_per_s=statistics.median(probe.samples_bytes_per_s),
        linear={dtype: linear[kernel].result() for dtype, kernel in kernels.items()},
        attention=attention.result(),
        tile=flash.result(),
        experts=experts.result() if experts else None,
        eager_models=synthetic.eager_models if device.type == "cuda" else [],
    )
    profile = assemble(
        identity, device.type == "cpu", measurements, rates.read_bytes_per_s, rates.flops_per_s
    )
    measurements = measurements.model_copy(update={"runner": synthetic.fit(profile)})
    doubts = [*busy, *doubts_about(measurements, profile.bandwidth_bytes_per_s.value), *main.fallbacks]
    profile = profile.model_copy(
        update={"measurements": measurements.model_copy(update={"warnings": doubts})}
    )
    if failure:
        raise CutShortError(failure, profile)
    return profile


def _sample_until_failure(
    series: list[Series], budget_s: float, reached: Callable[[float], None]
) -> str | None:
    """How the device failed, if it did so after every series had a sample."""
    try:
        with watching_device("while profiling"):
            sample(series, budget_s, reached)
    except DeviceError as error:
        if not all(one.sweeps for one in series):
            raise
        return str(error)
    return None


def assemble(
    identity: Identity,
    is_cpu: bool,
    measured: Measurements,
    read_bytes_per_s: float,
    flops_per_s: dict[Dtype, float],
) -> Profile:
    """Build the profile. What one device cannot measure, such as NVLink, comes from the shipped profile."""

    def as_measured(value: float) -> Quantity:
        return Quantity(value=rounded(value) if value % 1 else value, origin=Origin.MEASURED)

    whole_card = not is_cpu and not (measured.nvml and measured.nvml.mig)
    shipped = match_nvml_name(identity.name) if whole_card else None
    inherited: dict[str, Any] = (
        {key: getattr(shipped, key) for key in shipped.model_fields_set} if shipped else {}
    )
    if measured.tile and measured.tile.tile_rows:
        inherited["tile_rows"] = as_measured(measured.tile.tile_rows)
    # A linear layer can read memory faster than the sum that measures bandwidth does.
    streamed = (
        weights * bytes_per_value(dtype) / curve.time_s[0]
        for dtype, times in measured.linear.items()
        for weights, curve in times.by_weights.items()
    )
    rates = {dtype: as_measured(rate) for dtype, rate in flops_per_s.items()}
    own = {
        "name": shipped.name if shipped else identity.name,
        "kind": "cpu" if is_cpu else "gpu",
        "source": f"specplan profile-gpu, {measured.date}",
        "compute_capability": identity.compute_capability,
        "sm_count": as_measured(identity.workers),
        "memory_bytes": as_measured(identity.memory_bytes),
        "bandwidth_bytes_per_s": as_measured(max(read_bytes_per_s, *streamed)),
        "flops_per_s": (shipped.flops_per_s if shipped else {}) | rates,
        "l2_bytes": as_measured(identity.cache_bytes),
        "measurements": measured,
    }
    return Profile.model_validate(inherited | own)


def doubts_about(measured: Measurements, bytes_per_s: float) -> list[str]:
    """Warnings about what the measurements themselves show. `bytes_per_s` is the measured bandwidth."""
    doubts = []
    nvml = measured.nvml or NvmlGpu()
    if spoiling := SPOILING_REASONS.intersection(nvml.throttling or ()):
        doubts.append(
            f"The GPU was throttled ({', '.join(sorted(spoiling))}). Let it cool and profile again."
        )
    if (nvml.processes or 0) > 1:
        doubts.append("Another process was using the GPU. Stop it and profile again.")
    if nvml.peak_bandwidth_bytes_per_s and bytes_per_s > nvml.peak_bandwidth_bytes_per_s:
        doubts.append(
            f"The bandwidth exceeds the {nvml.peak_bandwidth_bytes_per_s / 1e9:,.0f} GB/s that the memory's "
            "clock and bus allow, so some reads came from a cache. Predictions may be too fast."
        )
    if measured.bandwidth_spread > _NOISY_SPREAD or measured.runner.fit_error > _POOR_FIT:
        doubts.append(
            f"Timings were unsteady: bandwidth varied by {measured.bandwidth_spread:.0%}, and the kernels' "
            f"times explain whole rounds only within {measured.runner.fit_error:.0%}. Stop other work and "
            "profile again."
        )
    return doubts
