"""GGUF's tensor types, and the names of the mixes of them in which models are published."""

import re
from typing import NamedTuple, NewType

GgufType = NewType("GgufType", str)
"""A mix in its usual spelling, such as Q4_K_M or UD-Q4_K_XL."""


class TensorType(NamedTuple):
    number: int
    """Its value in ggml's `ggml_type`, which a file's header gives."""
    block_weights: int
    block_bytes: int

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_weights


TENSOR_TYPES = {
    name: TensorType(*sizes)
    for name, sizes in {
        "F32": (0, 1, 4), "F16": (1, 1, 2), "Q4_0": (2, 32, 18), "Q4_1": (3, 32, 20), "Q5_0": (6, 32, 22),
        "Q5_1": (7, 32, 24), "Q8_0": (8, 32, 34), "Q2_K": (10, 256, 84), "Q3_K": (11, 256, 110),
        "Q4_K": (12, 256, 144), "Q5_K": (13, 256, 176), "Q6_K": (14, 256, 210), "Q8_K": (15, 256, 292),
        "IQ2_XXS": (16, 256, 66), "IQ2_XS": (17, 256, 74), "IQ3_XXS": (18, 256, 98), "IQ1_S": (19, 256, 50),
        "IQ4_NL": (20, 32, 18), "IQ3_S": (21, 256, 110), "IQ2_S": (22, 256, 82), "IQ4_XS": (23, 256, 136),
        "I8": (24, 1, 1), "I16": (25, 1, 2), "I32": (26, 1, 4), "I64": (27, 1, 8), "F64": (28, 1, 8),
        "IQ1_M": (29, 256, 56), "BF16": (30, 1, 2), "TQ1_0": (34, 256, 54), "TQ2_0": (35, 256, 66),
        "MXFP4": (39, 32, 17), "NVFP4": (40, 64, 36), "Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18),
        "F8_E4M3": (43, 1, 1),
    }.items()
}  # fmt: skip

FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0",
    37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}  # fmt: skip
"""The mix that each value of a header's `general.file_type` stands for."""
MIXES = tuple(name for name in FILE_TYPES.values() if name not in ("F32", "F16", "BF16", "NVFP4", "F8_E4M3"))
"""The quantised mixes that `llama-quantize` writes."""

_K_QUANTS = {
    "Q2_K": "Q2_K", "Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "Q6_K": "Q6_K", "Q8_K": "Q8_0",
}  # fmt: skip
# Q4_K is llama-quantize's short name for Q4_K_M. The other sizes (Q4_K_L, Q8_K_XL) are publishers' own.
_NEAREST = {
    **{f"{name}{size}": mix for name, mix in _K_QUANTS.items() for size in ("", "_S", "_M", "_L", "_XL")},
    **{mix: mix for mix in MIXES},
}
_SPELLINGS = {name.replace("_", ""): name for name in _NEAREST}


def parse_gguf_type(text: str) -> GgufType | None:
    """The mix that `text` names, in any case and with any separators, or None if it names none.

    The prefix i1- only says that an importance matrix guided the rounding, so it is dropped.
    """
    bare = re.sub(r"[-_. ]", "", text.upper()).removeprefix("I1")
    name = _SPELLINGS.get(bare.removeprefix("UD"))
    return GgufType(f"UD-{name}" if bare.startswith("UD") else name) if name else None


def type_in_file_name(name: str) -> str | None:
    """The type that a GGUF file's name gives, such as UD-Q4_K_XL or BF16."""
    found = re.findall(
        r"(?<![A-Z0-9])((?:UD-)?(?:[IT]?Q\d_\w+|B?F(?:16|32)|F8_E4M3|(?:MX|NV)FP4\w*))[.-]", name.upper()
    )
    return found[-1] if found else None


def nearest_mix(name: GgufType) -> str:
    """The member of MIXES that `name` is, or that a publisher started from."""
    return _NEAREST[name.removeprefix("UD-")]


def is_publishers_mix(name: GgufType) -> bool:
    """Whether a publisher chose its tensor types for each model, so that the name gives only a rough size."""
    return name not in (*MIXES, *_K_QUANTS)
