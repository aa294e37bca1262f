"""What TensorRT-LLM can run."""

from collections.abc import Iterator

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.cost.placement import Placement
from specplan.engines.engine import Cluster, DrafterLengths, Limits
from specplan.engines.spec import ServerSpec

METHODS = {
    Method.DRAFT_MODEL: "Draft_Target",
    Method.EAGLE3: "Eagle3",
    Method.MTP: "MTP",
    Method.DFLASH: "DFlash",
    Method.DSPARK: "DSpark",
    Method.NGRAM: "SA",  # NGram is deprecated, and reads a schedule's keys as lower bounds
    Method.SUFFIX: "SA",
    Method.PARD: "PARD",
}
"""The methods that TensorRT-LLM has, with its name for each."""
KV_DTYPES = {Dtype.FP8: "fp8", Dtype.NVFP4: "nvfp4"}


def _length_rule(method: Method, length: int, drafter: DrafterLengths) -> str | None:
    if method is Method.MTP and 1 < drafter.mtp_modules < length:
        return f"it runs each of the model's {drafter.mtp_modules} MTP modules at most once"
    return None


def _obstacles(spec: ServerSpec, _placement: Placement) -> Iterator[str]:
    is_mtp = spec.drafter is not None and spec.drafter.method is Method.MTP
    if is_mtp and spec.scenario.tree_tokens and spec.target.mtp_layers > 1:
        yield "TensorRT-LLM drafts a tree only with a single MTP module. Leave out --tree-tokens."


LIMITS = Limits(
    methods=METHODS,
    schedule_methods=[method for method in METHODS if method is not Method.DSPARK],
    tree_methods=(Method.EAGLE3, Method.MTP),
    kv_dtypes=KV_DTYPES,
    length_rule=_length_rule,
    obstacles=_obstacles,
    no_trees_with=("sparse", "latent", "sliding-window"),
    own_code_flag="--trust_remote_code",
    cluster=Cluster(one_gpu_groups=True),
)
