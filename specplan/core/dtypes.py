"""Number formats: their spellings, the bits that a value takes, and the type that it is multiplied in."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from specplan.core.gguf_types import TENSOR_TYPES, GgufType, parse_gguf_type


class Dtype(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"
    # llama.cpp's quantised KV caches. Weights of the same names are a GgufType.
    Q8_0 = "q8_0"
    Q5_1 = "q5_1"
    Q5_0 = "q5_0"
    Q4_1 = "q4_1"
    Q4_0 = "q4_0"
    IQ4_NL = "iq4_nl"

    @property
    def torch_name(self) -> str:
        """The name in torch and in a config's `dtype`. A quantised model computes in bfloat16."""
        return _TORCH_NAMES.get(self, _TORCH_NAMES[Dtype.BF16])


GGUF_CACHE_DTYPES = tuple(dtype for dtype in Dtype if parse_gguf_type(dtype))
PLAIN_DTYPES = tuple(dtype for dtype in Dtype if dtype not in GGUF_CACHE_DTYPES)
UNQUANTIZED = (Dtype.FP32, Dtype.BF16, Dtype.FP16, "F16")

WeightType = Dtype | GgufType
"""What a user may ask of a model's weights. Test for `Dtype` to tell the two apart."""

_TORCH_NAMES = {Dtype.FP32: "float32", Dtype.BF16: "bfloat16", Dtype.FP16: "float16"}
_SPELLINGS = {
    **{dtype.replace("_", ""): dtype for dtype in Dtype},
    **{name: dtype for dtype, name in _TORCH_NAMES.items()},
    "half": Dtype.FP16,
    "f16": Dtype.FP16,
    "f32": Dtype.FP32,
    "int8wo": Dtype.INT8,  # "weight only", in TensorRT-LLM
    "int4wo": Dtype.INT4,
}


def parse_dtype(text: str, *, fp4: Dtype | None = None) -> Dtype | None:
    """The dtype that `text` names, in any case and with any separators, or None if it names none.

    A bare "fp4" is MXFP4 in some sources and NVFP4 in others, so the caller says which it means.
    """
    word = text.strip().lower().removeprefix("torch.")
    bare = re.sub(r"[-_. ]", "", word)
    if re.match(r"(fp?|float)[-_. ]?8(\b|_|e\dm\d)", word):  # fp8_block, float8_e4m3fn and the like
        return Dtype.FP8
    return fp4 if bare == "fp4" else _SPELLINGS.get(bare)


def parse_weight_type(text: str, *, fp4: Dtype | None = None) -> WeightType | None:
    """The GGUF mix or else the dtype that `text` names, or None if it names neither."""
    return parse_gguf_type(text) or parse_dtype(text, fp4=fp4)


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is stored and multiplied."""

    name: str
    bits: float
    """Stored bits per weight, scales and zero points included."""
    compute: Dtype
    """The type that matrix products run in, if the device supports it. It is bf16 for weight-only formats."""
    tensor_type: str | None = None
    """The GGUF type of most of its bytes, such as Q4_K, if it is one. llama.cpp's kernels depend on it."""

    @cached_property
    def bytes_per_weight(self) -> float:
        return self.bits / 8


WEIGHT_FORMATS = {
    Dtype.FP32: WeightFormat("fp32", 32, Dtype.FP32, "F32"),
    Dtype.BF16: WeightFormat("bf16", 16, Dtype.BF16, "BF16"),
    Dtype.FP16: WeightFormat("fp16", 16, Dtype.FP16),
    Dtype.FP8: WeightFormat("fp8", 8, Dtype.FP8),
    Dtype.INT8: WeightFormat("int8", 8, Dtype.BF16),
    Dtype.INT4: WeightFormat("int4", 4 + 20 / 128, Dtype.BF16),  # a 16-bit scale and 4-bit zero per 128
    Dtype.NVFP4: WeightFormat("nvfp4", 4 + 8 / 16, Dtype.NVFP4),  # an 8-bit scale per 16
    Dtype.MXFP4: WeightFormat("mxfp4", 4 + 8 / 32, Dtype.BF16),  # an 8-bit exponent per 32
    **{
        dtype: WeightFormat(dtype.value, TENSOR_TYPES[dtype.upper()].bits, Dtype.BF16, dtype.upper())
        for dtype in GGUF_CACHE_DTYPES
    },
}


def bytes_per_value(dtype: Dtype) -> float:
    """Stored size of one weight or cache element, with its share of the scales."""
    return WEIGHT_FORMATS[dtype].bytes_per_weight
