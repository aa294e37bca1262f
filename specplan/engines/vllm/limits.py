"""What vLLM can run."""

import re
from collections.abc import Iterator

from specplan.core.dtypes import Dtype
from specplan.core.methods import Method
from specplan.cost.placement import Placement
from specplan.engines.engine import Cluster, DrafterLengths, Limits
from specplan.engines.spec import ServerSpec
from specplan.engines.versions import since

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
_DRAFTS_PART_OF_A_BLOCK = (0, 35)  # 0.26 does not, and we have read no release between the two
_UNSCALED_ROPE = (None, "linear", "llama3", "ntk", "proportional")
"""With these, a position limit only sizes a table, which vLLM enlarges for a head."""
_LACKING = {
    Method.MTP: ((0,), (0, 11)),  # before that, each family's has a name of its own
    Method.SUFFIX: ((0,), (0, 11, 1)),
    Method.DRAFT_MODEL: ((0, 10), (0, 15)),
    Method.DFLASH: ((0,), (0, 20)),
    Method.DSPARK: ((0,), (0, 25)),
}
"""The first release that lacks a method as we write it, and the first later one that may have it."""
_NO_FP16 = ("gemma2", "gemma3_text", "glm4")


def _length_rule(method: Method, length: int, drafter: DrafterLengths) -> str | None:
    modules, block = drafter.mtp_modules, drafter.depth_limit
    if method is Method.MTP and length > modules and length % modules:
        return f"beyond the model's {modules} MTP modules it takes only multiples of {modules}"
    whole_blocks = drafter.bundled and not since(drafter.release, _DRAFTS_PART_OF_A_BLOCK)
    if method is Method.DSPARK and whole_blocks and block and length < block:
        return (
            f"in this release, a DSpark drafter in the target's checkpoint drafts its whole block of {block}"
        )
    return None


def _context_limit(spec: ServerSpec) -> int | None:
    draft, drafter, full = spec.draft, spec.drafter, spec.target.max_positions
    if not (draft and drafter and draft.max_positions and full) or drafter.bundled:
        return None
    own_positions = drafter.method.traits.weights == "model" or (
        draft.drafter is not None and draft.drafter.variant == "dfly"
    )
    binds = drafter.method.traits.weights and (own_positions or draft.rope_type not in _UNSCALED_ROPE)
    return draft.max_positions if binds and draft.max_positions < full else None


def _own_cache(spec: ServerSpec) -> Dtype | None:
    glm = spec.target.model_type == "glm_moe_dsa" and (spec.profile.compute_capability or (0,))[0] == 10
    return Dtype.FP8 if spec.target.has_compressed_attention or glm else None


def _obstacles(spec: ServerSpec, placement: Placement) -> Iterator[str]:
    target, scenario, release = spec.target, spec.scenario, placement.budget.release
    if spec.drafter and release and (gap := _LACKING.get(method := spec.drafter.method)):
        # A nightly build or a fork bears an older release's number, and what the user has run does run.
        is_release = re.fullmatch(r"v?[\d.]+", scenario.engine_version or "")
        runs = scenario.deployed.keeps_drafter if scenario.deployed else scenario.has_run
        if is_release and not runs and gap[0] <= release < gap[1]:
            yield (
                f"vLLM {scenario.engine_version} cannot be set up for {method}. Upgrade it to "
                f"{'.'.join(map(str, gap[1]))} or later, or choose another --method."
            )
    if target.model_type == "dbrx" and placement.layout.ep > 1:
        yield "vLLM does not find the experts in DBRX's config, and cannot spread them. Set --ep to 1."
    if spec.scenario.weight_dtype is Dtype.FP16 and target.model_type in _NO_FP16:
        yield f"vLLM does not run {target.name} in fp16, where it is unstable. Use --weight-dtype bf16."


LIMITS = Limits(
    methods=METHODS,
    schedule_methods=METHODS,
    first_schedule=(0, 24),
    kv_dtypes=KV_DTYPES,
    converts_weights=(Dtype.FP32, Dtype.BF16, Dtype.FP16, Dtype.FP8),
    cache_follows_model=True,
    lacks_weights=lambda weights: weights.name.startswith(("bitsandbytes", "gptq 2-bit", "gptq 3-bit")),
    widens_own_block=True,
    length_rule=_length_rule,
    obstacles=_obstacles,
    context_limit=_context_limit,
    own_cache=_own_cache,
    vocabulary_slack=0,
    own_code_flag="--trust-remote-code",
    cluster=Cluster(),
    spreads_all_experts=True,
)
