"""Number formats: how many bits a value takes, and the rate at which it is multiplied."""

from dataclasses import dataclass
from enum import StrEnum


class Dtype(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """How a matrix is stored and multiplied."""

    name: str
    bits: float
    """Stored bits per weight, scales and zero points included."""
    compute: Dtype
    """The rate that its products run at where the device has it. Weight-only formats say bf16."""

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8


WEIGHT_FORMATS = {
    Dtype.FP32: WeightFormat("fp32", 32, Dtype.FP32),
    Dtype.BF16: WeightFormat("bf16", 16, Dtype.BF16),
    Dtype.FP16: WeightFormat("fp16", 16, Dtype.FP16),
    Dtype.FP8: WeightFormat("fp8", 8, Dtype.FP8),
    Dtype.INT8: WeightFormat("int8", 8, Dtype.BF16),
    Dtype.INT4: WeightFormat("int4", 4 + 20 / 128, Dtype.BF16),  # a 16-bit scale and 4-bit zero per 128
    Dtype.NVFP4: WeightFormat("nvfp4", 4 + 8 / 16, Dtype.NVFP4),  # an 8-bit scale per 16
    Dtype.MXFP4: WeightFormat("mxfp4", 4 + 8 / 32, Dtype.BF16),  # an 8-bit exponent per 32
}


def bytes_per_value(dtype: Dtype) -> float:
    """Stored size of one weight or cache element, with its share of the scales."""
    return WEIGHT_FORMATS[dtype].bytes_per_weight
