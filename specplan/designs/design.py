"""Search the architectures near a config for those that speculate well."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.keywords import takes
from specplan.core.methods import Method
from specplan.core.names import Workload
from specplan.core.notes import Notes
from specplan.core.settings import ARRIVAL_KEYS
from specplan.designs.buildable import unusual_sizes
from specplan.designs.emit import check_folder, write_configs
from specplan.designs.experts import CHOICES, FOLLOWERS
from specplan.designs.gain import gain_with_range
from specplan.designs.mtp_depth import mtp_depth
from specplan.designs.pareto import pareto_set
from specplan.designs.reasons import changed_sizes, given_up, moves, reasons, variant_name
from specplan.designs.result import Advice, Design, RetainedShares, Shape, Variant, has_gain
from specplan.designs.scoring import Scored, Scorer, experts_read, read_loads, tile_fill, tile_fills
from specplan.designs.search import ALTERNATIVES, Search, Sizing, choose_axes, query_width_share
from specplan.designs.settings import LISTED, Axis, DesignSettings, each_load
from specplan.designs.template import MIX_AXES, Template
from specplan.models.architecture import Architecture
from specplan.models.reader import read_config, with_values
from specplan.models.sources import load_config, model_name
from specplan.planning.ceiling import attention_share, group_size
from specplan.setup.input_files import input_files
from specplan.setup.inputs import Inputs
from specplan.speculation.lengths import verified_tokens

QUALITY = (
    "specplan does not predict model quality. A smaller KV cache, fewer layers or coarser experts make a "
    "model faster, and may make it worse: only training can tell."
)
_MINOR_ATTENTION = 0.1
_MOST_ADVICE = 3
_LEAST_ADVISED_GAIN = 1.01


@takes(DesignSettings, without=(*ARRIVAL_KEYS, "deployment"), listed=LISTED)
def design(**settings: Any) -> Design:
    """Score the variants of `model` that have about the same number of parameters.

    Example:
        search = specplan.design(model="examples/llama-3.1-8b.json", gpu="h200", max_variants=50)
        print(search.variants[1].name, search.variants[1].gain)
    """
    loads = [DesignSettings.parse(load) for load in each_load(settings)]
    shared = loads[0]
    notes = Notes()
    notes.assume("quality", QUALITY)
    notes.assume(
        "equal-acceptance", "Acceptance is held equal across the variants: they differ only in cost."
    )
    template = _with_drafting_layer(_read(shared.model), shared, notes)
    if shared.emit:
        check_folder(Path(shared.emit))
    inputs = read_loads(loads, template.model)
    scorer = Scorer(inputs)
    notes.extend(scorer.notes)
    baseline = scorer.score(template.model)
    setup, first = baseline.setup, baseline.scores[0]
    axes = choose_axes(template, shared, setup.drafter.method, scorer.longest_context)
    search = Search(template, shared, [axis for axis in axes if not axes[axis]], scorer.tp)

    scored = _score_all(search, scorer, baseline, notes)
    allowed = [variant for one, variant in scored if search.has_enough_kv_heads(one.shape)]
    front, advice = pareto_set(allowed), _advice(template, allowed)
    if not scorer.with_prefill and any(load.batch > 1 for load in scorer.loads):
        models = {variant.name: one.model for one, variant in scored}
        advice = [
            one.model_copy(update={"chat_gain": _chat_gain(inputs, models[one.variant])}) for one in advice
        ]
    depths = [
        mtp_depth(variant, scorer.score(one.model).setup, first, setup)
        for one, variant in scored
        if one.chosen == (Axis.MTP_LAYERS,) and template.shape.mtp_layers and variant.gain_range
    ]
    paths = {}
    if shared.emit:
        wanted = {"original", *front, *(one.variant for one in advice), *(one.variant for one in depths)}
        proposals = {variant.name: one for one, variant in scored if variant.name in wanted}
        paths = write_configs(Path(shared.emit), template, proposals, input_files(dict(shared)), notes)
    variants = [
        one.model_copy(update={"pareto": one.name in front, "config": paths.get(one.name)})
        for _, one in scored
    ]
    _note_search(search, variants, notes)
    _note_light_loads(scorer, notes)
    return Design(
        variants=[variants[0], *sorted(variants[1:], key=lambda variant: -variant.gain)],
        loads=scorer.loads,
        axes=[axis.value for axis in search.axes],
        skipped_axes={axis.value: reason for axis, reason in axes.items() if reason},
        tile_fills=tile_fills(setup, first.draft_length),
        parameter_tolerance=shared.parameter_tolerance,
        model=template.model.name,
        method=setup.drafter.method,
        tp=first.tp,
        advice=advice,
        mtp_depths=depths,
        with_prefill=scorer.with_prefill,
        assumptions=notes.assumptions,
        warnings=notes.warnings,
    )


def _read(location: str) -> Template:
    config = load_config(location)
    model = read_config(config, location)
    if model.kind != "decoder":
        remedy = "Pass it as --draft" if model.drafter else "`specplan recommend` plans it as it is"
        raise SpecplanError(
            f"design searches decoder-only models, not {model.kind}s such as {location}. {remedy}."
        )
    return Template(config, replace(model, name=model_name(config, location)))


def _with_drafting_layer(template: Template, settings: DesignSettings, notes: Notes) -> Template:
    """A design that is to draft with MTP gets the layer that it is scored with."""
    if settings.method is not Method.MTP or settings.draft or template.shape.mtp_layers:
        return template
    notes.assume("mtp-added", "The config has no MTP layer, so the original and every variant are given one.")
    config = with_values(template.config, {template.keys[Axis.MTP_LAYERS]: 1})
    return Template(config, replace(template.model, mtp_layers=1))


def _score_all(
    search: Search, scorer: Scorer, baseline: Scored, notes: Notes
) -> list[tuple[Sizing, Variant]]:
    template = search.template
    scored: list[tuple[Sizing, Variant]] = []
    for one in chain([Sizing({}, template.model, template.shape)], search.proposals()):
        if len(scored) == search.settings.max_variants:
            notes.assume("variant-limit", "More distant variants were not scored (--max-variants).")
            break
        try:
            scored.append((one, _variant(template, one, scorer, baseline)))
        except SpecplanError as error:  # such as an exit layer that a shallower variant lacks
            if not notes.has("unscored-variants"):
                notes.warn("unscored-variants", f"Some variants could not be scored: {error}")
    return scored


def _variant(template: Template, one: Sizing, scorer: Scorer, baseline: Scored) -> Variant:
    setup, scores, gpu_s = scorer.score(one.model)
    gain, low, high = gain_with_range(baseline.gpu_s, gpu_s, setup.server.errors)
    now, new, first = template.shape, one.shape, scores[0]
    group, tokens = group_size(setup), verified_tokens(setup.server, first.draft_length, setup.expectation)
    fill = tile_fill(setup.server.placement.kernel, group, tokens) if group else None
    axes = changed_sizes(now, new)
    running = min(setup.batch, first.kv_tokens // (setup.context * setup.load.streams)) or setup.batch
    return Variant(
        **dict(first),
        name=variant_name(template.changed_axes(one.sizes, new), new),
        changes={template.keys[axis]: getattr(new, axis) for axis in axes},
        axes=[axis.value for axis in one.chosen],
        reasons=reasons(template, one, axes, fill, first, experts_read(baseline.setup, running, tokens)),
        shape=new,
        parameters=one.model.parameters,
        active_parameters=one.model.active_parameters,
        group_size=group,
        gain=gain,
        gain_range=(low, high) if has_gain(scores, baseline.scores, scorer.loads) else None,
        unusual=unusual_sizes(template, one.sizes),
        capacity=RetainedShares(
            cache=scorer.cache_share(one.model),
            full_attention=_full_share(new) / _full_share(now) if _full_share(now) > 0 else 1,
            depth=new.layers / now.layers,
            query_width=query_width_share(now, new),
            parameters=one.model.parameters / template.model.parameters,
            routed_experts=min(new.experts / now.experts, new.top_k / now.top_k) if now.experts else 1,
        ),
        pareto=False,
        scores=scores,
    )


def _chat_gain(inputs: list[Inputs], model: Architecture) -> float | None:
    """What the same search would give with `--workload chat`."""
    try:
        scorer = Scorer([replace(one, usual_workload=Workload.CHAT) for one in inputs])
        before, after = scorer.score(inputs[0].target), scorer.score(model)
    except SpecplanError:  # the engine refuses the layout that this load needs
        return None
    if not has_gain(after.scores, before.scores, scorer.loads):
        return None
    return gain_with_range(before.gpu_s, after.gpu_s, after.setup.server.errors)[0]


def _full_share(shape: Shape) -> float:
    return 1 - (shape.sliding_layers + shape.linear_layers) / shape.layers


def _advice(template: Template, variants: list[Variant]) -> list[Advice]:
    """The best single change of each kind. Windows and linear layers are one kind, as are count and top-k."""
    best: dict[object, Advice] = {}
    for one in sorted(variants, key=lambda one: -one.gain):
        if len(one.axes) != 1 or one.unusual or not one.gain_range or one.gain < _LEAST_ADVISED_GAIN:
            continue
        now, axis = template.shape, Axis(one.axes[0])
        grows = axis not in (*CHOICES, *MIX_AXES) and getattr(one.shape, axis) > getattr(now, axis)
        if grows and one.shape.top_k < now.top_k:
            axis = Axis.TOP_K  # the lower top-k is what gains, and the larger size only uses what it frees
        kind = next((frozenset(pair) for pair in ALTERNATIVES if axis in pair), axis)
        if kind not in best:
            best[kind] = Advice(
                variant=one.name,
                change=moves(now, one.shape, [axis]),
                gain=one.gain,
                gain_range=one.gain_range,
                gives_up=given_up(one, now),
            )
    return list(best.values())[:_MOST_ADVICE]


def _note_search(search: Search, variants: list[Variant], notes: Notes) -> None:
    settings, original = search.settings, variants[0]
    if any(one.shape.mtp_layers for one in variants) and not original.shape.mtp_layers:
        notes.assume(
            "mtp-variants",
            "A variant with MTP layers drafts with them at the same acceptance, and its parameter count "
            "leaves them out. Published MTP heads are accepted more often: see `specplan compare`.",
        )
    changed = {axis for one in variants for axis in Axis if search.template.keys[axis] in one.changes}
    if Axis.LINEAR_LAYERS in changed and not original.shape.linear_layers:
        notes.assume(
            "linear-layers",
            "Linear layers are Gated DeltaNet, with about the weights of the attention they replace.",
        )
    if Axis.LATENT_RANK in changed:
        notes.assume(
            "latent-rank",
            "Another latent rank is costed with today's MLA kernel. Check that your engine "
            "has one for that rank.",
        )
    if unasked := [axis for axis in FOLLOWERS if axis in changed and axis not in search.axes]:
        notes.assume(
            "following-sizes",
            f"To keep the parameter counts, these axes also move where they must: "
            f"{', '.join(unasked)} (--fix).",
        )
    if search.too_far:
        tell = notes.assume if len(variants) > min(search.too_far, 10) else notes.warn
        followers = FOLLOWERS if search.template.has_experts else (Axis.INTERMEDIATE_SIZE,)
        held = [axis for axis in followers if axis not in (*search.axes, *search.template.rigid)]
        counts = "total or active parameters are" if search.template.has_experts else "parameter count is"
        remedy = f", or let {' and '.join(held)} vary" if held else ""
        tell(
            "parameter-tolerance",
            f"The search left out variants whose {counts} more than {settings.parameter_tolerance * 100:g}% "
            f"from the original's. Raise --parameter-tolerance{remedy}.",
        )
    if not search.has_enough_kv_heads(original.shape):
        notes.warn(
            "min-kv-heads",
            f"The original has fewer than {settings.min_kv_heads} KV heads, and is shown for comparison.",
        )
    elif settings.min_kv_heads > max(original.shape.kv_heads, 1):
        notes.warn("min-kv-heads", f"min_kv_heads does not apply: {search.template.rigid[Axis.KV_HEADS]}.")


def _note_light_loads(scorer: Scorer, notes: Notes) -> None:
    share = max(attention_share(setup.predict([0])) for setup in scorer.setups)
    if 0 < share < _MINOR_ATTENTION:
        notes.warn(
            "attention-share",
            f"Attention is only {share:.0%} of a step at this load, so the heads hardly change the speed. "
            "Add the heaviest load that you will serve, such as --batch 32 --context 16k.",
        )
