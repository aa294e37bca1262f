"""Our own runner as an engine. `specplan validate` starts it, and refuses the methods that it cannot run."""

from specplan.core.dtypes import Dtype
from specplan.core.methods import NGRAM_MATCH, Method
from specplan.core.version import __version__
from specplan.cost.serving import Overheads
from specplan.engines import kernels
from specplan.engines.engine import Engine, Limits, Lookup
from specplan.engines.flags import Command, Flags, above, quoted
from specplan.engines.plan import EnginePlan, Written
from specplan.engines.serving import local_serving

_METHODS = tuple(method for method in Method if method not in (Method.PARD, Method.PEAGLE, Method.SUFFIX))


def _at_revision(name: str | None, revision: str | None) -> str | None:
    return f"{name}@{revision}" if name and revision else name


def _write(plan: EnginePlan) -> Written:
    speculation: Flags = {
        "--draft": _at_revision(plan.drafter, plan.drafter_revision),
        "--method": plan.method,
        "--exit-layer": plan.exit_layer,
        "--draft-experts": plan.draft_experts,
        "--tree-tokens": plan.tree_tokens,
        "--draft-length": plan.draft_length,
    }
    flags: Flags = {
        "--model": _at_revision(plan.target, plan.target_revision),
        "--device": "cpu" if plan.on_cpu else None,
        "--weight-dtype": plan.weight_dtype,
        "--batch": above(plan.running_batch, 1),
        "--context": plan.context,
        **speculation,
    }
    note = (
        f"With real weights the prompts set the context, so add --prompts of about {plan.context:,} tokens. "
        "With only configs, add --random-weights."
    )
    text = quoted(speculation) if plan.draft_length else ""
    return Written(Command(["specplan", "validate"], flags), text, notes=[note])


ENGINE = Engine(
    title="specplan",
    version=__version__,
    attention=kernels.RUNNER,
    serving=local_serving(Overheads(step_s=1e-4, round_s=2e-4, draft_pass_s=2e-5, layer_s=4e-5)),
    limits=Limits(methods=_METHODS, tree_methods=_METHODS, one_device=True, converts_weights=tuple(Dtype)),
    lookup=lambda *_: Lookup(match=NGRAM_MATCH, latest=True, past_the_end="repeat"),
    write=_write,
    runs_profiled_kernels=True,
)
