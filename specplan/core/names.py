"""The closed sets of names that settings take."""

import re
from enum import StrEnum


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TRTLLM = "trtllm"
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "ollama"
    LM_STUDIO = "lmstudio"
    MLX = "mlx"
    TRANSFORMERS = "transformers"
    SPECPLAN = "specplan"

    @classmethod
    def _missing_(cls, value: object) -> "EngineName | None":
        if re.fullmatch(r"(?i)mlx[-_. ]?(lm|vlm|engine)", str(value)):
            return cls.MLX
        return cls.TRTLLM if re.fullmatch(r"(?i)tensorrt[-_. ]?llm", str(value)) else None


class Workload(StrEnum):
    CHAT = "chat"
    LONG_CONTEXT = "long-context"
    AGENT = "agent"
    IMAGE = "image"


class Task(StrEnum):
    """The kind of text that is generated, on which acceptance depends."""

    CHAT = "chat"
    CODE = "code"
    MATH = "math"


class ComputeBackend(StrEnum):
    """The library on which llama.cpp runs its kernels."""

    CUDA = "cuda"
    ROCM = "rocm"
    VULKAN = "vulkan"
    SYCL = "sycl"
    METAL = "metal"
    CPU = "cpu"


class Origin(StrEnum):
    """Where a number came from."""

    MEASURED = "measured"
    FITTED = "fitted"
    DATASHEET = "datasheet"
    ASSUMED = "assumed"
