"""What vLLM can run."""

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.engines.engine import Cluster, DrafterLengths, Limits

METHODS = {
    Method.DRAFT_MODEL: "draft_model",
    Method.EAGLE: "eagle",
    Method.EAGLE3: "eagle3",
    Method.MTP: "mtp",
    Method.DFLASH: "dflash",
    Method.DSPARK: "dspark",
    Method.NGRAM: "ngram",
    Method.SUFFIX: "suffix",
}
"""The methods that vLLM has, with its name for each."""
KV_DTYPES = {Dtype.BF16: "bfloat16", Dtype.FP16: "float16", Dtype.FP8: "fp8", Dtype.NVFP4: "nvfp4"}


def _length_rule(method: Method, length: int, drafter: DrafterLengths) -> str | None:
    modules, block = drafter.mtp_modules, drafter.depth_limit
    if method is Method.MTP and length > modules and length % modules:
        return f"beyond the model's {modules} MTP modules it takes only multiples of {modules}"
    if method is Method.DSPARK and drafter.bundled and block and length < block:
        return f"a DSpark drafter in the target's checkpoint drafts its whole block of {block}"
    return None


LIMITS = Limits(
    methods=METHODS,
    schedule_methods=METHODS,
    kv_dtypes=KV_DTYPES,
    converts_weights=(Dtype.FP32, Dtype.BF16, Dtype.FP16, Dtype.FP8),
    length_rule=_length_rule,
    vocabulary_slack=0,
    own_code_flag="--trust-remote-code",
    cluster=Cluster(),
    spreads_all_experts=True,
)
