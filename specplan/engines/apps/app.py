"""What Ollama and LM Studio have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from specplan.core.notes import Notes
from specplan.cost.layout import Layout
from specplan.engines.engine import App, Engine, ServerApi
from specplan.engines.llama_cpp.costing import costing
from specplan.engines.llama_cpp.engine import ENGINE as LLAMA_CPP
from specplan.engines.plan import EnginePlan, Written
from specplan.engines.spec import Costing, ServerSpec


def app_engine(
    title: str,
    version: str,
    app: App,
    write: Callable[[EnginePlan], Written],
    as_run: Callable[[ServerSpec, Notes], dict[str, Any]] = lambda _spec, _notes: {},
    *,
    gates: bool = True,
) -> Engine:
    """llama.cpp's record, less its flags and logs. `as_run` gives what the app sets in llama.cpp."""

    def app_costing(spec: ServerSpec, layout: Layout, notes: Notes) -> Costing:
        scenario = spec.scenario
        if spec.drafter is None and not (scenario.method or scenario.draft):
            own = " and ".join(app.methods)
            notes.warn("app-lacks", f"{title} can be set up for {own}. Other methods need llama-server.")
        is_own = app.first_lack(spec, scenario.batch) is None
        changes = as_run(spec, notes) if is_own else {"engine_version": None}
        found = costing(replace(spec, scenario=scenario.model_copy(update=changes)), layout, notes)
        return found if gates or not is_own else found._replace(gate=None)

    return replace(
        LLAMA_CPP,
        title=title,
        version=version,
        app=app,
        costing=app_costing,
        write=write,
        flags=None,
        readers_module=None,
        api=ServerApi(),
    )


def common_lacks(spec: ServerSpec) -> Iterator[str]:
    scenario = spec.scenario
    if (scenario.tp or 1) > 1:
        yield "a split by tensor"
    if spec.drafter and scenario.lookup_share:
        yield "a lookup stacked on a drafter"
    if scenario.threads or scenario.batch_threads:
        yield "these counts of threads"
    if scenario.projector_gib == 0 and spec.target.has_projector:
        yield "leaving out the vision projector"
