"""Hugging Face Transformers, whose settings are Python code and not a command."""

from specplan.core.methods import NGRAM_MATCH, Method
from specplan.cost.serving import Overheads
from specplan.engines import kernels
from specplan.engines.engine import Backends, DrafterLengths, Engine, Limits, Lookup
from specplan.engines.plan import EnginePlan, Written
from specplan.engines.serving import local_serving

_METHODS = (Method.DRAFT_MODEL, Method.MTP, Method.DFLASH, Method.NGRAM, Method.LAYER_SKIP)
# AutoModelForCausalLM would load only the decoder of an encoder-decoder model, or refuse it.
_LOADERS = {
    None: "AutoModelForCausalLM",
    "text": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}


def _length_rule(method: Method, length: int, drafter: DrafterLengths) -> str | None:
    mtp_modules, depth_limit = drafter.mtp_modules, drafter.depth_limit
    if method is Method.MTP and length != mtp_modules:
        return f"it drafts one token for each MTP module, so always {mtp_modules}"
    if method is Method.DFLASH and depth_limit and length != depth_limit:
        return f"it drafts the whole block, so always {depth_limit}"
    return None


def _fixed_length(owner: str, length: int) -> list[str]:
    """Transformers reads these settings from the drafter's config, never from `generate`'s arguments."""
    return [
        f"{owner}.generation_config.num_assistant_tokens = {length}",
        f'{owner}.generation_config.num_assistant_tokens_schedule = "constant"',
        f"{owner}.generation_config.assistant_confidence_threshold = 0",
    ]


def _load(loader: str, name: str | None, revision: str | None) -> str:
    pinned = f", revision={revision!r}" if revision else ""
    return f"transformers.{loader}.from_pretrained({name!r}{pinned})"


def _speculation(plan: EnginePlan) -> tuple[list[str], str]:
    """The statements before `generate`, and its arguments."""
    if plan.method is Method.NGRAM:
        return [], f"prompt_lookup_num_tokens={plan.draft_length}, max_matching_ngram_size={NGRAM_MATCH[-1]}"
    if plan.method is Method.MTP:
        return [], "use_mtp=True"
    if plan.method is Method.LAYER_SKIP:
        return _fixed_length("model", plan.draft_length), f"assistant_early_exit={plan.exit_layer}"
    loader = "AutoModel" if plan.method is Method.DFLASH else _LOADERS[plan.source]
    load = [f"drafter = {_load(loader, plan.drafter, plan.drafter_revision)}", "drafter.to(model.device)"]
    if plan.method is Method.DFLASH:
        return load, 'assistant_model=drafter, speculation_type="dflash"'
    return [*load, *_fixed_length("drafter", plan.draft_length)], "assistant_model=drafter"


def _write(plan: EnginePlan) -> Written:
    start = [
        "import transformers",
        f"model = {_load(_LOADERS[plan.source], plan.target, plan.target_revision)}",
    ]
    place = f"the plan's {plan.tp} GPUs (tp_plan)" if plan.tp > 1 else "the plan's device"
    notes = [f"from_pretrained loads onto the CPU: put the model and the inputs on {place}."]
    if not plan.draft_length:
        return Written("\n".join([*start, "output = model.generate(**inputs)"]), "", notes=notes)
    statements, arguments = _speculation(plan)
    text = "\n".join([*statements, f"output = model.generate(**inputs, {arguments})"])
    if plan.max_batch > 1:
        notes.append("Transformers speculates at batch 1 only.")
    return Written("\n".join([*start, text]), text, notes=notes)


ENGINE = Engine(
    title="Transformers",
    version="5.27.1",
    attention=Backends(grouped={"other": {"sdpa": kernels.SDPA}}),
    # Eager Python launches some fifty kernels in a layer, at about 10 µs each.
    serving=local_serving(Overheads(step_s=1e-3, round_s=1e-3, draft_pass_s=1e-3, layer_s=5e-4)),
    limits=Limits(methods=_METHODS, length_rule=_length_rule, max_speculative_batch=1, vocabulary_slack=0),
    lookup=lambda *_: Lookup(match=range(1, NGRAM_MATCH.stop), latest=False),
    write=_write,
)
