"""What Ollama and LM Studio have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.cost.layout import Layout
from specplan.engines.engine import App, Engine, ServerApi
from specplan.engines.llama_cpp.costing import costing
from specplan.engines.llama_cpp.engine import ENGINE as LLAMA_CPP
from specplan.engines.llama_cpp.kernels import Build, build_number, build_of
from specplan.engines.plan import EnginePlan, Written
from specplan.engines.spec import Costing, ServerSpec
from specplan.hardware.profile import APPLE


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
        version = scenario.engine_version
        if is_own:
            changes = as_run(spec, notes) | {"engine_version": app.build(version)}
        else:  # a release of the app says nothing of llama-server's
            changes = {"engine_version": version if build_number(version) else None}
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


def drafts_like(app: App, spec: ServerSpec, timed_version: str | None) -> bool:
    """Whether a length tuned on that llama-server holds for the app. On a Mac, v0.7.0 made drafts cheap."""
    if spec.profile.architecture != APPLE:
        return True
    own = build_of(app.build(spec.scenario.engine_version))
    try:
        return (own >= Build.V0_7) == (build_of(timed_version) >= Build.V0_7)
    except SpecplanError:
        return False


def common_lacks(spec: ServerSpec) -> Iterator[str]:
    scenario = spec.scenario
    if (scenario.tp or 1) > 1:
        yield "a split by tensor"
    if spec.drafter and scenario.lookup_share:
        yield "a lookup stacked on a drafter"
    if scenario.batch_threads not in (None, scenario.threads):
        yield "other threads for a batch"
    if scenario.projector_gib == 0 and spec.target.has_projector:
        yield "leaving out the vision projector"
