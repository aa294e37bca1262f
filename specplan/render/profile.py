"""The page of `specplan profile-gpu`."""

from specplan.core import units
from specplan.core.names import EngineName, Origin
from specplan.engines.backends import attention_kernel
from specplan.engines.table import all_engines
from specplan.hardware.measurements import AttentionTimes, LinearTimes, Measurements, NvmlGpu
from specplan.hardware.profile import Profile
from specplan.render.terminal import Page

_BAR_WIDTH = 36
_SHOWN_ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


def print_profile(profile: Profile) -> None:
    measured, page = profile.measurements, Page()
    assert measured is not None
    page.text(headline(profile), "bold")
    show_rates(page, profile, measured)
    show_tiles(page, profile, measured)
    _linear_chart(page, next(iter(measured.linear.values())))
    page.notes(measured.warnings)
    page.verbatim()
    page.text("Plan with it, or check a plan with a real run:")
    page.verbatim(f"  specplan recommend --model MODEL{' --gpu cpu' if profile.kind == 'cpu' else ''}")
    page.verbatim("  specplan validate")


def headline(profile: Profile) -> str:
    workers = f"{profile.sm_count.value:.0f} {'threads' if profile.kind == 'cpu' else 'SMs'}"
    return f"{profile.name}: {workers}, {units.size(profile.memory_bytes.value)}"


def show_rates(page: Page, profile: Profile, measured: Measurements) -> None:
    page.fields([*_rates(profile, measured), *(_health(measured.nvml) if measured.nvml else [])])


def show_tiles(page: Page, profile: Profile, measured: Measurements) -> None:
    """A tile belongs to a kernel and not to a card, so each kernel has a row."""
    page.heading("Attention tiles: the query rows that share one read of the KV cache")
    rows = [("specplan", _runner_tile(measured.attention))]
    if profile.kind == "gpu":
        rows += [("PyTorch", _pytorch_tile(profile, measured))]
        rows += [
            (engine.title, _engine_tile(name, profile))
            for name, engine in all_engines().items()
            if not engine.uses_profile_tile
        ]
    page.fields(rows)


def _runner_tile(attention: AttentionTimes) -> str:
    tile = attention.tile_rows
    if tile is None:
        return f"No fixed tile in {attention.kernel}. Predictions use its measured curve."
    steps = [
        f"{units.times(step)} with {load.heads:,}"
        for load in attention.loads
        if (step := load.step_after(tile)) is not None
    ]
    built = f"{tile} rows in {attention.kernel}."
    if not steps:
        return built
    return f"{built} One row more multiplied its time by {', '.join(steps)} KV heads in the batch."


def _pytorch_tile(profile: Profile, measured: Measurements) -> str:
    flash = measured.tile
    if flash and flash.tile_rows:
        found = f"{flash.tile_rows} rows, measured on {flash.kernel}"
    else:
        why = f"no clear step in {flash.kernel}" if flash else "it has no fused attention to time here"
        found = f"{profile.tile_rows.value:.0f} rows, assumed: {why}"
    return f"{found}. A plan that names no engine uses this tile."


def _engine_tile(engine: EngineName, profile: Profile) -> str:
    kernel = attention_kernel(
        engine, None, profile.compute_capability, tile_rows=round(profile.tile_rows.value)
    )
    packing = "" if kernel.packs else " It gives each query head a tile of its own when it verifies a draft."
    return f"{kernel.tiles[-1]} rows in {kernel.name}, read from its source.{packing}"


def _rates(profile: Profile, measured: Measurements) -> list[tuple[str, str]]:
    flops = ", ".join(
        f"{dtype} {rate.value / 1e12:,.3g}" if rate.value < 1e15 else f"{dtype} {rate.value / 1e12:,.0f}"
        for dtype, rate in profile.flops_per_s.items()
        if rate.origin is Origin.MEASURED
    )
    bandwidth = (
        f"{profile.bandwidth_bytes_per_s.value / 1e9:,.1f} GB/s reading "
        f"(±{measured.bandwidth_spread / 2:.0%}), {measured.copy_bytes_per_s / 1e9:,.1f} copying"
    )
    runner = measured.runner
    return [
        ("Bandwidth", bandwidth),
        ("TFLOP/s", flops),
        ("Kernel launch", units.seconds(measured.launch_s)),
        ("Linear kernels", ", ".join(dict.fromkeys(times.kernel for times in measured.linear.values()))),
        *([("Experts", measured.experts.kernel)] if measured.experts else []),
        (
            "Runner",
            f"{units.seconds(runner.layer_s)} of overhead a layer. The measured costs explain whole rounds "
            f"of synthetic models within {runner.fit_error:.0%}.",
        ),
        *(
            [("CUDA graphs", f"not used for {', '.join(measured.eager_models)}")]
            if measured.eager_models
            else []
        ),
    ]


def _health(gpu: NvmlGpu) -> list[tuple[str, str]]:
    def known(value: float | None, scale: float, unit: str) -> str:
        return "unknown" if value is None else f"{value / scale:,.0f} {unit}"

    return [
        ("Driver", gpu.driver or "unknown"),
        ("Peak bandwidth", known(gpu.peak_bandwidth_bytes_per_s, 1e9, "GB/s")),
        (
            "SM clock",
            f"{known(gpu.sm_clock_hz, 1e6, 'MHz')}, at most {known(gpu.max_sm_clock_hz, 1e6, 'MHz')}",
        ),
        ("Power limit", known(gpu.power_limit_w, 1, "W")),
        ("Throttling", "unknown" if gpu.throttling is None else ", ".join(gpu.throttling) or "none"),
    ]


def _linear_chart(page: Page, times: LinearTimes) -> None:
    curve = times.by_weights[max(times.by_weights)]
    wanted = {*_SHOWN_ROWS, *([times.tile_rows, times.tile_rows + 1] if times.tile_rows else [])}
    points = zip(curve.rows, curve.time_s, strict=True)
    shown = {rows: time_s / curve.time_s[0] for rows, time_s in points if rows in wanted}
    step = f": a step after {times.tile_rows} rows" if times.tile_rows else ""
    page.heading(f"A large linear layer's time, relative to one row ({times.kernel}){step}")
    scale = _BAR_WIDTH / max(shown.values())
    rows = [(str(rows), units.times(ratio), "█" * round(ratio * scale)) for rows, ratio in shown.items()]
    page.table(("Rows", "Time", ""), rows, ">><")
