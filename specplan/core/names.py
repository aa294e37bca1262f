"""The closed sets of names that settings take."""

from enum import StrEnum


class Method(StrEnum):
    DRAFT_MODEL = "draft-model"
    EAGLE = "eagle"
    EAGLE3 = "eagle3"
    MTP = "mtp"
    MEDUSA = "medusa"
    DFLASH = "dflash"
    DSPARK = "dspark"
    NGRAM = "ngram"
    LOOKAHEAD = "lookahead"
    LAYER_SKIP = "layer-skip"
    EXPERT_SKIP = "expert-skip"


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TRTLLM = "trtllm"
    LLAMA_CPP = "llama.cpp"
    TRANSFORMERS = "transformers"
    SPECPLAN = "specplan"


class Workload(StrEnum):
    CHAT = "chat"
    LONG_CONTEXT = "long-context"
    AGENT = "agent"
    IMAGE = "image"


class Origin(StrEnum):
    """Where a number came from."""

    MEASURED = "measured"
    FITTED = "fitted"
    DATASHEET = "datasheet"
    ASSUMED = "assumed"
