"""What llama.cpp can run."""

from specplan.core.dtypes import GGUF_CACHE_DTYPES, Dtype
from specplan.core.methods import Method
from specplan.engines.engine import Limits

METHODS = {
    Method.DRAFT_MODEL: "draft-simple",
    Method.EAGLE3: "draft-eagle3",
    Method.MTP: "draft-mtp",
    Method.DFLASH: "draft-dflash",
    Method.DSPARK: "draft-dspark",
    Method.NGRAM: "ngram-simple",
}
"""The methods that llama.cpp has, with its name for each."""
KV_DTYPES = {
    Dtype.FP32: "f32",
    Dtype.BF16: "bf16",
    Dtype.FP16: "f16",
    Dtype.INT8: "q8_0",
    Dtype.INT4: "q4_0",
    **{dtype: dtype.value for dtype in GGUF_CACHE_DTYPES},
}
MOST_SLOTS = 256

LIMITS = Limits(methods=METHODS, kv_dtypes=KV_DTYPES, vocabulary_slack=128, max_requests=MOST_SLOTS)
