"""The attention backends that SGLang offers on each GPU generation, read from its source."""

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.cost.layout import Layout
from specplan.engines import kernels
from specplan.engines.engine import Backends, gpus
from specplan.engines.spec import ServerSpec

_AITER_LATENT_HEADS = (16, 128)


def _preferred(spec: ServerSpec, layout: Layout, kv_dtype: Dtype) -> str | None:
    family, profile, main = (
        spec.target.variant_of or spec.target.model_type or "",
        spec.profile,
        spec.target.main_attention,
    )
    major = (profile.compute_capability or (0,))[0]
    if main and main.value_in_key:
        if profile.is_amd and main.query_heads // layout.attention_tp in _AITER_LATENT_HEADS:
            return "aiter"
        if major == 10 and family == "deepseek_v2":
            return "flashinfer"
        return None if major in (9, 10) else "triton"
    if major >= 10 and kv_dtype is Dtype.NVFP4:
        return "trtllm_mha"
    return _for_grouped(spec, family, major)


def _for_grouped(spec: ServerSpec, family: str, major: int) -> str | None:
    if family.startswith("gemma4"):
        return "trtllm_mha" if major == 10 else "triton"
    if spec.profile.is_amd:
        return "aiter"
    if family.startswith(("gpt_oss", "llama4")):
        return {9: "fa3", 10: "trtllm_mha"}.get(major, "triton")
    method, tree = spec.drafter and spec.drafter.method, spec.scenario.tree_tokens is not None
    if family == "nemotron_h" and method and major >= 10:
        return "trtllm_mha" if major == 10 and not tree else "triton"
    # It takes trtllm_mha only where it knows beforehand that the drafts are a chain.
    unsure = tree or method in (Method.NGRAM, Method.DSPARK)
    if major == 10 and family.startswith(("qwen3_5", "qwen3_next")) and unsure:
        return "triton"
    return "flashinfer" if family == "whisper" or (major == 10 and unsure) else None


BACKENDS = Backends(
    preferred=_preferred,
    grouped={
        "ampere": {
            "flashinfer": kernels.FLASHINFER,
            "fa3": kernels.FA3,
            "triton": kernels.TRITON_EXTEND,
            "trtllm_mha": kernels.XQA,
        },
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
