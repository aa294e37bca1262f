"""The attention backends that vLLM offers on each GPU generation, read from its source."""

from specplan.core.dtypes import Dtype
from specplan.cost.layout import Layout
from specplan.engines import kernels
from specplan.engines.engine import Backends, gpus
from specplan.engines.spec import ServerSpec


def _preferred(spec: ServerSpec, _layout: Layout, kv_dtype: Dtype) -> str | None:
    family, profile = spec.target.variant_of or spec.target.model_type or "", spec.profile
    major = (profile.compute_capability or (0,))[0]
    if kv_dtype is Dtype.NVFP4:
        return "FLASHINFER"
    # Only FlashAttention-4 takes Gemma 4's heads of 512, and FlashAttention-2 lacks gpt-oss's sinks.
    if family.startswith("gemma4") and major not in (9, 10, 11):
        return "TRITON_ATTN"
    if family.startswith("gemma3") and spec.target.vision_size and major in (8, 12):
        return "FLASHINFER"  # an image's tokens attend to each other both ways
    if family == "gpt_oss" and major not in (9, 10, 11):
        return "FLASHINFER" if major == 12 else "TRITON_ATTN"
    return "ROCM_ATTN" if profile.is_amd else None


BACKENDS = Backends(
    preferred=_preferred,
    grouped={
        "ampere": {
            "FLASH_ATTN": kernels.FA2_PAGED,
            "FLASHINFER": kernels.FLASHINFER,
            "TRITON_ATTN": kernels.TRITON,
        },
        "hopper": {
            "FLASH_ATTN": kernels.FA3_VLLM,
            "FLASHINFER": kernels.FLASHINFER_HOPPER,
            "TRITON_ATTN": kernels.TRITON,
        },
        "blackwell": {
            "FLASHINFER": kernels.TRTLLM_GEN,
            "FLASH_ATTN": kernels.FA4,
            "TRITON_ATTN": kernels.TRITON,
        },
        "other": {"TRITON_ATTN": kernels.TRITON, "ROCM_ATTN": kernels.ROCM_PAGED},
    },
    latent={
        "hopper": {
            "FLASH_ATTN_MLA": kernels.FA3_MLA,
            "FLASHMLA": kernels.FLASHMLA,
            "TRITON_MLA": kernels.TRITON_MLA,
        },
        "blackwell": {"FLASHINFER_MLA": kernels.TRTLLM_GEN_MLA, "TRITON_MLA": kernels.TRITON_MLA},
        "other": {"TRITON_MLA": kernels.TRITON_MLA},
    },
    cache_readers={
        Dtype.FP8: {
            "FLASH_ATTN": gpus(90, 110),
            "FLASHINFER": gpus(75),
            "TRITON_ATTN": gpus(89),
            "ROCM_ATTN": gpus(90),
            "FLASHMLA": gpus(90),
            "FLASHINFER_MLA": gpus(100),
            "TRITON_MLA": gpus(89),
        },
        Dtype.NVFP4: {"FLASHINFER": gpus(80)},
    },
)
