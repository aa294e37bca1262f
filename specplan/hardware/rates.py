"""A profile's rates for every type and link, including those that its datasheet leaves out."""

from specplan.core.dtypes import Dtype, WeightFormat
from specplan.core.names import Origin
from specplan.hardware.kernel_fit import Section, WeightKind
from specplan.hardware.profile import Profile, Quantity

_SM_FP32_FLOPS_PER_S = 0.4e12  # 128 lanes of fused multiply-add at about 1.6 GHz
_PCIE_BYTES_PER_S = 32e9  # sixteen lanes of PCIe 4, for a profile that names no link
_SIXTEEN_BIT = (Dtype.BF16, Dtype.FP16)


def weight_kind(profile: Profile, weight: WeightFormat) -> WeightKind:
    """The kernels that multiply `weight` here. A type that the GPU lacks is widened to 16 bits."""
    if weight.bits >= 16:
        return "bf16"
    if weight.compute in (*_SIXTEEN_BIT, Dtype.FP32) or _native_rate(profile, weight.compute) is None:
        return "weight_only"
    return "fp8" if weight.compute in (Dtype.FP8, Dtype.INT8) else "nvfp4"


def flop_rate(profile: Profile, dtype: Dtype) -> Quantity:
    """The rate at which products in `dtype` run: its own, or else the 16-bit rate."""
    if native := _native_rate(profile, dtype):
        return native
    rates = profile.flops_per_s
    half = next(rates[known] for known in (*_SIXTEEN_BIT, *rates) if known in rates)
    if dtype is Dtype.FP32 and profile.kind == "gpu":
        lanes = _SM_FP32_FLOPS_PER_S * profile.sm_count.value  # engines leave TF32 off
        return Quantity(value=min(lanes, half.value / 2), origin=Origin.ASSUMED)
    return half


def _native_rate(profile: Profile, dtype: Dtype) -> Quantity | None:
    rates = profile.flops_per_s
    if dtype in rates:
        return rates[dtype]
    if dtype is Dtype.MXFP4:
        return rates.get(Dtype.NVFP4)
    if dtype is Dtype.INT8 and profile.kind == "gpu":
        half = flop_rate(profile, Dtype.BF16)
        return rates.get(Dtype.FP8) or Quantity(value=2 * half.value, origin=half.origin)
    return None


def gpus_in_node(profile: Profile) -> int:
    """The most GPUs that are joined without a network. One that shares its CPU's memory is alone."""
    if profile.nvlink_bytes_per_s:
        return max(profile.node_gpus, profile.nvlink_gpus)
    return 1 if profile.unified_memory else profile.node_gpus


def has_nvlink(profile: Profile, gpus: int) -> bool:
    return profile.nvlink_bytes_per_s is not None and profile.peer_to_peer and gpus <= profile.nvlink_gpus


def link(profile: Profile, gpus: int) -> tuple[Section, float]:
    """The all-reduce parameters for `gpus` in one node, and the one-way rate of the link that joins them."""
    size = 2 if gpus <= 2 else 4 if gpus <= 4 else 8
    if profile.nvlink_bytes_per_s and has_nvlink(profile, gpus):
        return Section("all_reduce", f"nvlink_{size}"), profile.nvlink_bytes_per_s.value
    pcie = profile.pcie_bytes_per_s
    return Section("all_reduce", f"pcie_{size}"), pcie.value if pcie else _PCIE_BYTES_PER_S
