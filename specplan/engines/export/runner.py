"""Our own runner is started by `specplan validate`, which refuses the methods that it cannot run."""

from specplan.core.names import Method
from specplan.core.version import __version__
from specplan.engines.export.exporter import Exporter, Flags, Written, above, quoted, shell_command
from specplan.engines.export.plan import EnginePlan


def _write(plan: EnginePlan) -> Written:
    speculation: Flags = {
        "--draft": plan.drafter,
        "--method": plan.method,
        "--exit-layer": plan.exit_layer,
        "--tree-tokens": plan.tree_tokens,
        "--draft-length": plan.draft_length,
    }
    flags: Flags = {"--model": plan.target, "--batch": above(plan.max_batch, 1), **speculation}
    text = " ".join(quoted(speculation)) if plan.draft_length else ""
    return Written(shell_command(["specplan", "validate"], flags), text)


EXPORTER = Exporter(
    title="specplan",
    version=__version__,
    methods=tuple(Method),
    write=_write,
    tree_methods=tuple(Method),
)
