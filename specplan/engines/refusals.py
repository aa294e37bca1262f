"""Check a server against its engine's limits, before anything is planned."""

from collections.abc import Iterator
from itertools import chain

from specplan.core.dtypes import UNQUANTIZED, WEIGHT_FORMATS, Dtype
from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.cost.layout import divides
from specplan.cost.placement import Placement
from specplan.engines.backends import backend_refusal
from specplan.engines.engine import Engine
from specplan.engines.spec import ServerSpec
from specplan.engines.table import get_engine
from specplan.models.architecture import Attention, Moe, Role
from specplan.speculation.matching import why_unusable


def first_obstacle(spec: ServerSpec, placement: Placement, notes: Notes) -> str | None:
    """Raise for a setting that the engine would refuse. Warn of what it would not start with."""
    obstacles: list[str] = []
    if spec.engine:
        engine = get_engine(spec.engine)
        for fault in chain(
            _layout_faults(spec, placement, engine), _attention_faults(spec, placement, engine)
        ):
            raise SpecplanError(fault)
        obstacles += chain(
            _target_obstacles(spec, placement, engine),
            _drafter_obstacles(spec, placement, engine),
            _lowered_context(spec, engine, notes),
            engine.limits.obstacles(spec, placement),
        )
        notes.warn("engine-refuses", *obstacles)
    if key := spec.target.uncounted_key:
        obstacles.append(
            f"{key} gives {spec.target.name} weights that specplan cannot count, so it cannot say that the "
            "model fits, or how fast it runs."
        )
        notes.warn("uncounted-weights", obstacles[-1])
    if spec.target.precision.is_unknown and not spec.scenario.weight_dtype:
        obstacles.append(
            f"The size of {spec.target.name}'s quantised weights is unknown: give --weight-dtype."
        )
    mismatch = why_unusable(spec.drafter.method, spec.target, spec.draft) if spec.drafter else None
    return mismatch or next(iter(obstacles), None)


def _target_obstacles(spec: ServerSpec, placement: Placement, engine: Engine) -> Iterator[str]:
    if engine.nvidia_only and spec.profile.compute_capability is None:
        name = spec.profile.name
        yield f"{engine.title} runs only on NVIDIA GPUs, and cannot start on {name}: choose another --engine."
    if spec.scenario.kv_dtype is None and (fault := _cache_fault(spec, placement, engine)):
        yield f"The model has a quantised KV cache by default. {fault}"
    if spec.profile.compute_capability and placement.budget.release is None:
        for model in filter(None, (spec.target, spec.draft if spec.drafter else None)):
            for name in {
                one.name for _, one in model.precision.quantized if engine.limits.lacks_weights(one)
            }:
                yield f"{engine.title} cannot load {model.name}'s {name} weights. Choose another checkpoint."
    ep, tp = placement.layout.ep, placement.layout.tp
    if engine.limits.spreads_all_experts and 1 < ep < tp:
        yield f"{engine.title} spreads the experts over all {tp} GPUs or none: set --ep to {tp} or 1."
    if engine.limits.whole_scale_blocks and spec.profile.compute_capability:
        yield from _split_scale_blocks(spec, placement, engine)


def _lowered_context(spec: ServerSpec, engine: Engine, notes: Notes) -> Iterator[str]:
    if not (limit := engine.limits.context_limit(spec)):
        return
    lowers = f"{engine.title} lowers the whole server's context to the drafter's {limit:,} positions"
    needed = max(spec.context + 1, (spec.scenario.prompt_tokens or 0) + (spec.scenario.output_tokens or 0))
    if needed > limit:
        yield f"{lowers}, and this plan needs {needed:,}. Choose another drafter."
    else:
        notes.warn("drafter-position-limit", f"{lowers}. For longer requests, choose another drafter.")


def _split_scale_blocks(spec: ServerSpec, placement: Placement, engine: Engine) -> Iterator[str]:
    precision, tp, ep = spec.target.precision, placement.layout.tp, placement.layout.ep
    block = precision.scale_block
    if not block or precision.format_of(Role.EXPERT) != WEIGHT_FORMATS[Dtype.FP8]:
        return
    for width in {one.expert_width for one in spec.target.blocks if isinstance(one, Moe)}:
        sizes = [size for size in range(1, tp + 1) if tp % size == 0 and width * size % (tp * block) == 0]
        if sizes and ep not in sizes:
            yield (
                f"{engine.title} cannot split experts of width {width:,} over {tp // ep} GPUs, because their "
                f"fp8 weights have a scale for each block of {block}. Set --ep to {sizes[0]}."
            )


def _layout_faults(spec: ServerSpec, placement: Placement, engine: Engine) -> Iterator[str]:
    scenario, limits, title = spec.scenario, engine.limits, engine.title
    others = "Leave it out, or choose vllm, sglang or trtllm."
    if limits.one_device and placement.layout.tp > 1:
        yield f"{title}'s runner uses one device: leave out --tp and --ep, or choose another --engine."
    if limits.cluster is None:
        if scenario.attention_dp > 1:
            yield f"{title} has no data-parallel attention (--attention-dp). {others}"
        if scenario.disaggregated:
            yield f"{title} cannot prefill on other GPUs (--disaggregated). {others}"
        return
    groups, tp = placement.layout.attention_dp, placement.layout.tp
    if groups > 1 and limits.cluster.one_gpu_groups and groups != tp:
        yield (
            f"{title} runs attention data-parallel on all {tp} GPUs or none: set --attention-dp to {tp} or 1."
        )
    if groups > 1 and spec.drafter and spec.drafter.method in limits.cluster.not_with_attention_dp:
        methods = [one for one in limits.methods if one not in limits.cluster.not_with_attention_dp]
        yield (
            f"{title} cannot run {spec.drafter.method} with data-parallel attention. Leave out "
            f"--attention-dp, or choose one of {', '.join(methods)}."
        )


def _attention_faults(spec: ServerSpec, placement: Placement, engine: Engine) -> Iterator[str]:
    scenario, title = spec.scenario, engine.title
    blocks = [block for block in spec.target.blocks if isinstance(block, Attention)]
    kinds = {
        "sparse": any(block.indexer or block.compression for block in blocks),
        "latent": any(block.value_in_key for block in blocks),
        "sliding-window": any(block.window for block in blocks),
    }
    if scenario.attention_backend and kinds["sparse"] and engine.limits.cluster:
        yield (
            f"{spec.target.name} has sparse attention, which specplan costs only with the kernel that "
            f"{title} chooses for it. Leave out --attention-backend."
        )
    for kind in engine.limits.no_trees_with:
        if scenario.tree_tokens and kinds[kind]:
            yield (
                f"{title} cannot verify a tree of drafts with {kind} attention, which {spec.target.name} "
                "has. Leave out --tree-tokens."
            )
    if (scenario.kv_dtype or scenario.tree_tokens) and (fault := _cache_fault(spec, placement, engine)):
        yield fault


def _cache_fault(spec: ServerSpec, placement: Placement, engine: Engine) -> str | None:
    """Why the engine's attention cannot read this KV cache, or verify this tree, on this GPU."""
    scenario, dtype, limits = spec.scenario, placement.kv_dtype, engine.limits
    if dtype not in UNQUANTIZED and dtype not in limits.kv_dtypes:
        taken = ", ".join(one for one in limits.kv_dtypes if one not in UNQUANTIZED)
        choices = f"bf16, {taken}" if taken else "bf16"
        return f"{engine.title} has no {dtype} KV cache. For --kv-dtype it takes {choices}."
    main = spec.target.main_attention
    return backend_refusal(
        spec.engine,
        placement.backend,
        spec.profile.compute_capability,
        latent=main is not None and main.value_in_key,
        tree=scenario.tree_tokens is not None,
        kv_dtype=dtype,
    )


def _drafter_obstacles(spec: ServerSpec, placement: Placement, engine: Engine) -> Iterator[str]:
    drafter, target, limits, title = spec.drafter, spec.target, engine.limits, engine.title
    if drafter is None:
        return
    method, draft = drafter.method, spec.draft
    if method.traits.part_of_target and drafter.hypothetical and target.bundled_drafter:
        yield f"{target.name} has a DSpark drafter in place of MTP layers: use --method dspark."
    taken = limits.compressed_attention_methods
    if target.has_compressed_attention and taken is not None and method not in taken:
        yield f"With {target.name}'s compressed attention, {title} has only {', '.join(taken)}: choose one."
    if draft is None or drafter.bundled or not method.traits.weights or why_unusable(method, target, draft):
        return
    gap, slack = abs(draft.vocab_size - target.vocab_size), limits.vocabulary_slack
    if method.traits.weights == "model" and slack is not None and gap > slack:
        allowed = f"differs from the target's by more than {slack}" if slack else "is not the target's"
        yield (
            f"{title} refuses a draft model whose vocabulary size {allowed}, even by padding: {draft.name} "
            f"has {draft.vocab_size:,} and {target.name} {target.vocab_size:,}. Choose another drafter, or "
            "pad its embeddings to the target's size."
        )
    gpus = placement.layout.attention_tp
    if limits.cluster and not divides(draft, gpus):
        sizes = [str(size) for size in range(1, 65) if divides(draft, size) and divides(target, size)]
        yield (
            f"{title} splits the drafter over the target's {gpus} GPUs, which cannot share {draft.name}'s "
            f"heads equally. Choose another drafter, or set --tp to one of {', '.join(sizes)}."
        )
