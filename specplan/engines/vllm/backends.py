"""The attention backends that vLLM offers on each GPU generation, read from its source."""

from specplan.core.dtypes import Dtype
from specplan.cost.layout import Layout
from specplan.engines import kernels
from specplan.engines.engine import Backends, gpus
from specplan.engines.spec import ServerSpec
from specplan.models.architecture import Attention

_FLASHINFER_HEADS = (64, 128, 256, 512)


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


def _faster(spec: ServerSpec, usual: str) -> str | None:
    """FlashAttention-2 verifies one query head at a time. FlashInfer packs them, and decodes no slower.

    On AMD, the backend that packs makes plain decoding slower, so that choice is the user's.
    """
    if usual != "FLASH_ATTN" or (spec.profile.compute_capability or (0,))[0] not in (8, 12):
        return None
    blocks = [block for block in spec.target.blocks if isinstance(block, Attention)]
    return "FLASHINFER" if blocks and all(map(_suits_flashinfer, blocks)) else None


def _suits_flashinfer(block: Attention) -> bool:
    """With no groups there is nothing to pack. That also rules out the models with ALiBi, which it lacks."""
    plain = not (block.indexer or block.source_tokens) and block.key_dim == block.value_dim
    return plain and block.group_size > 1 and block.key_dim in _FLASHINFER_HEADS


BACKENDS = Backends(
    preferred=_preferred,
    faster=_faster,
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
