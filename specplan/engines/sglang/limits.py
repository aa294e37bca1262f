"""What SGLang can run."""

from collections.abc import Iterator

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.cost.placement import Placement
from specplan.engines.engine import Cluster, Limits
from specplan.engines.spec import ServerSpec

METHODS = {
    Method.DRAFT_MODEL: "STANDALONE",
    Method.EAGLE: "EAGLE",
    Method.EAGLE3: "EAGLE3",
    Method.MTP: "NEXTN",
    Method.DFLASH: "DFLASH",
    Method.DSPARK: "DSPARK",
    Method.NGRAM: "NGRAM",
}
"""The methods that SGLang has, with its name for each."""
KV_DTYPES = {Dtype.BF16: "bf16", Dtype.FP8: "fp8_e4m3", Dtype.NVFP4: "nvfp4"}
_EAGLE_FAMILY = (Method.EAGLE, Method.EAGLE3, Method.MTP)


def _own_cache(spec: ServerSpec) -> Dtype | None:
    """Compressed attention always has an fp8 cache, and sparse latent attention has one from Blackwell."""
    main, blackwell = spec.target.main_attention, (spec.profile.compute_capability or (0,))[0] >= 10
    sparse = main and main.indexer and main.value_in_key
    return Dtype.FP8 if spec.target.has_compressed_attention or (sparse and blackwell) else None


def _obstacles(spec: ServerSpec, placement: Placement) -> Iterator[str]:
    target, main = spec.target, spec.target.main_attention
    if placement.kv_dtype is Dtype.NVFP4 and main and main.value_in_key:
        yield f"SGLang has no nvfp4 KV cache for {target.name}'s latent attention. Use --kv-dtype fp8."
    if placement.kv_dtype is not Dtype.FP8 and target.has_compressed_attention:
        yield f"SGLang gives {target.name}'s compressed attention only an fp8 cache. Leave out --kv-dtype."
    if target.model_type == "llama4_text" and placement.backend == "flashinfer":
        yield "SGLang does not run Llama 4 on flashinfer. Leave out --attention-backend."
    major = (spec.profile.compute_capability or (0,))[0]
    if placement.backend == "trtllm_mha" and major < 9:
        yield "SGLang's trtllm_mha needs Hopper or later. Leave out --attention-backend."
    if spec.drafter is None:
        return
    method, draft = spec.drafter.method, spec.draft
    if placement.kv_dtype is Dtype.NVFP4 and major == 10 and method not in (*_EAGLE_FAMILY, Method.NGRAM):
        yield f"SGLang cannot run {method} with an nvfp4 KV cache. Use --kv-dtype fp8, EAGLE, MTP or ngram."
    if method is Method.EAGLE3 and draft and draft.drafter and draft.drafter.speculators_layout:
        yield (
            f"SGLang cannot read {draft.name}, an EAGLE-3 head in the speculators library's layout. Choose "
            "another drafter, or --engine vllm."
        )


LIMITS = Limits(
    methods=METHODS,
    schedule_methods=_EAGLE_FAMILY,
    tree_methods=(Method.DRAFT_MODEL, *_EAGLE_FAMILY),
    kv_dtypes=KV_DTYPES,
    converts_weights=(Dtype.FP32, Dtype.BF16, Dtype.FP16, Dtype.FP8),
    cache_follows_model=True,
    lacks_weights=lambda weights: weights.name in ("gptq 2-bit", "gptq 3-bit"),
    widens_own_block=True,
    obstacles=_obstacles,
    own_cache=_own_cache,
    no_trees_with=["sparse"],
    compressed_attention_methods=(Method.MTP, Method.EAGLE, Method.DSPARK),
    vocabulary_slack=0,
    whole_scale_blocks=True,
    own_code_flag="--trust-remote-code",
    cluster=Cluster(not_with_attention_dp=(Method.DRAFT_MODEL, Method.NGRAM)),
)
