"""What SGLang can run."""

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.engines.engine import Cluster, Limits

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
KV_DTYPES = {Dtype.BF16: "bfloat16", Dtype.FP8: "fp8_e4m3", Dtype.NVFP4: "nvfp4"}
_EAGLE_FAMILY = (Method.EAGLE, Method.EAGLE3, Method.MTP)


def _cache_rule(kv_dtype: Dtype, method: Method) -> str | None:
    if kv_dtype is Dtype.NVFP4 and method not in (*_EAGLE_FAMILY, Method.NGRAM):
        return (
            f"SGLang cannot run {method} with an nvfp4 KV cache. Use --kv-dtype fp8, or EAGLE, MTP or ngram."
        )
    return None


LIMITS = Limits(
    methods=METHODS,
    schedule_methods=_EAGLE_FAMILY,
    tree_methods=(Method.DRAFT_MODEL, *_EAGLE_FAMILY),
    kv_dtypes=KV_DTYPES,
    converts_weights=(Dtype.FP32, Dtype.BF16, Dtype.FP16, Dtype.FP8),
    cache_rule=_cache_rule,
    no_trees_with=["sparse"],
    compressed_attention_methods=(Method.MTP, Method.EAGLE, Method.DSPARK),
    vocabulary_slack=0,
    whole_scale_blocks=True,
    own_code_flag="--trust-remote-code",
    cluster=Cluster(not_with_attention_dp=(Method.DRAFT_MODEL, Method.NGRAM)),
)
