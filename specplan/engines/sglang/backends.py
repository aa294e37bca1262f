"""The attention backends that SGLang offers on each GPU generation, read from its source."""

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.cost.layout import Layout
from specplan.engines import kernels
from specplan.engines.engine import Backends, gpus
from specplan.engines.spec import ServerSpec

_AITER_LATENT_HEADS = (16, 128)


def _preferred(spec: ServerSpec, layout: Layout, _kv_dtype: Dtype) -> str | None:
    family, profile, main = (
        spec.target.variant_of or spec.target.model_type or "",
        spec.profile,
        spec.target.main_attention,
    )
    major = (profile.compute_capability or (0,))[0]
    if main and main.value_in_key:
        if profile.is_amd and main.query_heads // layout.attention_tp in _AITER_LATENT_HEADS:
            return "aiter"
        return None if major in (9, 10) else "triton"
    if family.startswith("gemma4"):
        return "trtllm_mha" if major == 10 else "triton"
    if profile.is_amd:
        return "aiter"
    if family.startswith(("gpt_oss", "llama4")):
        return {9: "fa3", 10: "trtllm_mha"}.get(major, "triton")
    if major == 10 and spec.drafter and spec.drafter.method is Method.NGRAM:
        return "flashinfer"
    return None


BACKENDS = Backends(
    preferred=_preferred,
    grouped={
        "ampere": {"flashinfer": kernels.FLASHINFER, "fa3": kernels.FA3, "triton": kernels.TRITON_EXTEND},
        "hopper": {"fa3": kernels.FA3, "flashinfer": kernels.FLASHINFER, "triton": kernels.TRITON_EXTEND},
        "blackwell": {
            "trtllm_mha": kernels.TRTLLM_GEN,
            "flashinfer": kernels.FLASHINFER,
            "fa4": kernels.FA4,
            "triton": kernels.TRITON_EXTEND,
        },
        "other": {"triton": kernels.TRITON_EXTEND, "aiter": kernels.AITER},
    },
    latent={
        "ampere": {"flashinfer": kernels.FLASHINFER_MLA, "triton": kernels.TRITON_EXTEND},
        "hopper": {
            "fa3": kernels.FA3_MLA,
            "flashmla": kernels.FLASHMLA,
            "flashinfer": kernels.FLASHINFER_MLA,
            "triton": kernels.TRITON_EXTEND,
        },
        "blackwell": {
            "trtllm_mla": kernels.TRTLLM_GEN_MLA,
            "flashinfer": kernels.FLASHINFER_MLA,
            "triton": kernels.TRITON_EXTEND,
        },
        "other": {"triton": kernels.TRITON_EXTEND, "aiter": kernels.AITER},
    },
    for_trees="flashinfer",
    chains_only=("trtllm_mha", "trtllm_mla", "flashmla", "fa4", kernels.FLASHINFER_MLA),
    cache_readers={
        Dtype.FP8: {
            **dict.fromkeys(("flashinfer", "trtllm_mha", "trtllm_mla", "flashmla", "fa4", "aiter"), gpus(75)),
            "fa3": gpus(90),
            "triton": gpus(89),
        },
        Dtype.NVFP4: dict.fromkeys(("trtllm_mha", "trtllm_mla"), gpus(100)),
    },
)
