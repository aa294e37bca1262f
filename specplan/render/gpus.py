"""GPU profiles, for the terminal."""

import re
from collections import defaultdict
from collections.abc import Iterator

from specplan.core.dtypes import Dtype
from specplan.core.units import size
from specplan.hardware.catalogue import Catalogue, find_datasheet
from specplan.hardware.kernel_fit import FIT_TYPES
from specplan.hardware.profile import APPLE, Profile, Quantity
from specplan.hardware.rates import flop_rate, gpus_in_node
from specplan.render.terminal import Page

_GEFORCE = re.compile(r"[gr]tx-\d\d[5-9]0")


def print_catalogue(catalogue: Catalogue) -> None:
    """Data-centre GPUs in a table, and the many desktop devices by name alone."""
    page, families = Page(), defaultdict(list)
    for profile in catalogue.gpus:
        families[_desktop_family(profile)].append(profile)
    header = ("name", "GiB", "GB/s", "16-bit", "fp8", "fp4", "link", "kernels")
    page.table(header, map(_row, families.pop(None)), align="<>>>>><<")
    page.verbatim()
    page.text(
        "Rates are dense TFLOP/s. Kernel costs are fitted to public timings of that GPU's kernels, or "
        "carried over from the fitted GPUs, which is less accurate, or carried over and scaled by its steps."
    )
    for family in sorted(filter(None, families)):
        page.heading(family)
        page.text(", ".join(profile.name for profile in families[family]), prefix="  ")
    page.verbatim()
    page.text(
        "A name may add a memory size (m4-max-128gb, rtx-5060-ti-8gb). Instance types of AWS, Google Cloud "
        "and Azure work too (g6e.xlarge, a3-highgpu-8g). `specplan gpus NAME` shows a device's figures, and "
        "the origin of each."
    )


def _desktop_family(profile: Profile) -> str | None:
    if profile.architecture == APPLE:
        return "Apple silicon"
    if profile.is_radeon:
        return "Radeon"
    if profile.is_arc:
        return "Intel Arc"
    if _GEFORCE.match(profile.name):
        return "GeForce laptop" if profile.name.endswith("laptop") else "GeForce"
    return "NVIDIA workstation and older" if find_datasheet(profile.name) else None


def _row(profile: Profile) -> list[str]:
    rates = (flop_rate(profile, Dtype.BF16), *map(profile.flops_per_s.get, (Dtype.FP8, Dtype.NVFP4)))
    return [
        profile.name,
        f"{profile.memory_bytes.value / 2**30:g}",
        f"{profile.bandwidth_bytes_per_s.value / 1e9:,.0f}",
        *(f"{rate.value / 1e12:,.0f}" if rate else "-" for rate in rates),
        _link(profile),
        _kernel_origin(profile),
    ]


def _kernel_origin(profile: Profile) -> str:
    if profile.kernels is None:
        return "carried over"
    return "fitted" if profile.kernels.linear else "by steps"


def _link(profile: Profile) -> str:
    if gpus_in_node(profile) == 1:
        return "network"
    if not profile.peer_to_peer:
        return "host"
    if not profile.nvlink_bytes_per_s:
        return "PCIe" if profile.pcie_bytes_per_s else "-"
    if profile.compute_capability is None:
        return "fabric"
    return "bridge" if profile.nvlink_gpus == 2 else "NVLink"


def print_profile(profile: Profile) -> None:
    page = Page()
    capability = profile.compute_capability
    page.text(
        profile.name + (f", compute capability {capability[0]}.{capability[1]}" if capability else ""), "bold"
    )
    if profile.source:
        page.text(profile.source)
    page.verbatim()
    values = ((label, text, quantity.origin) for label, quantity, text in _values(profile))
    page.table(("", "value", "origin"), values, align="<><")

    page.heading("Kernels")
    kinds = {op: list(getattr(profile.kernels, op, ())) for op in FIT_TYPES}
    page.fields([(op, f"fitted: {', '.join(own)}" if own else "carried over") for op, own in kinds.items()])
    if profile.kernels and profile.kernels.source:
        page.text(profile.kernels.source, prefix="  ")
    for curve in profile.pass_curves or ():
        page.text(
            f"Passes of {curve.model or 'the target'} follow the timings in {curve.source}.", prefix="  "
        )


def _values(profile: Profile) -> Iterator[tuple[str, Quantity, str]]:
    cores = "threads" if profile.kind == "cpu" else "GPU cores" if profile.architecture else "SMs"
    yield cores, profile.sm_count, f"{profile.sm_count.value:g}"
    if profile.clock_hz:
        yield "clock", profile.clock_hz, f"{profile.clock_hz.value / 1e9:.3g} GHz"
    memory = "memory, shared with the CPU" if profile.unified_memory else "memory"
    for label, amount in ((memory, profile.memory_bytes), ("L2 cache", profile.l2_bytes)):
        if amount:
            yield label, amount, size(amount.value)
    for label, rate in (
        ("bandwidth", profile.bandwidth_bytes_per_s),
        (f"NVLink, one way, {profile.nvlink_gpus} GPUs", profile.nvlink_bytes_per_s),
        ("PCIe, one way", profile.pcie_bytes_per_s),
    ):
        if rate:
            yield label, rate, f"{rate.value / 1e9:,.4g} GB/s"
    for dtype, rate in profile.flops_per_s.items():
        yield f"{dtype} rate", rate, f"{rate.value / 1e12:,.5g} TFLOP/s"
    yield "attention tile", profile.tile_rows, f"{profile.tile_rows.value:g} rows"
