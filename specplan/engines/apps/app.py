"""What Ollama and LM Studio have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from specplan.engines.engine import App, Engine, ServerApi
from specplan.engines.llama_cpp.engine import ENGINE as LLAMA_CPP
from specplan.engines.plan import EnginePlan, Written


def app_engine(title: str, version: str, app: App, write: Callable[[EnginePlan], Written]) -> Engine:
    """llama.cpp's record, less its flags, logs and server, which an app keeps to itself."""
    return replace(
        LLAMA_CPP,
        title=title,
        version=version,
        app=app,
        write=write,
        flags=None,
        readers_module=None,
        launch_module=None,
        api=ServerApi(),
    )


def common_lacks(plan: EnginePlan) -> Iterator[str]:
    if plan.tp > 1:
        yield "a split by tensor"
    if plan.projector is False:
        yield "leaving out the vision projector"
