"""What llama.cpp can run."""

from collections.abc import Iterator

from specplan.core.dtypes import GGUF_CACHE_DTYPES, Dtype
from specplan.core.methods import Method
from specplan.cost.placement import Placement
from specplan.engines.engine import Limits
from specplan.engines.llama_cpp.kernels import build_number
from specplan.engines.spec import ServerSpec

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
OLDEST_BUILD = 9222
"""The oldest on which our commands have run. It takes `draft-eagle3` as a name, but cannot load a head."""
_FIRST_BUILDS = {Method.MTP: 9549, Method.EAGLE3: 9606, Method.DFLASH: 9831, Method.DSPARK: 10178}
"""For a drafter in a file of its own, from release notes. DSpark came on the day before its build here."""


def first_build(method: Method, *, separate_head: bool) -> int:
    return (
        _FIRST_BUILDS.get(method, OLDEST_BUILD) if separate_head or method is not Method.MTP else OLDEST_BUILD
    )


def _obstacles(spec: ServerSpec, _placement: Placement) -> Iterator[str]:
    drafter, build = spec.drafter, build_number(spec.scenario.engine_version)
    if drafter is None or build is None:
        return
    first = first_build(drafter.method, separate_head=drafter.is_separate_head)
    if first > max(build, OLDEST_BUILD):
        yield (
            f"llama.cpp's build {build} cannot load this {drafter.method} drafter. "
            f"Upgrade to build {first} or later, or choose another --method."
        )


LIMITS = Limits(
    methods=METHODS, kv_dtypes=KV_DTYPES, obstacles=_obstacles, vocabulary_slack=128, max_requests=MOST_SLOTS
)
