"""The table of engines. An engine's modules are imported only when it is asked for."""

from functools import cache
from importlib import import_module

from specplan.core.methods import Method
from specplan.core.names import EngineName
from specplan.cost.budget import ProfiledBudget
from specplan.engines.engine import Engine, Limits
from specplan.engines.kernels import WELL_TUNED
from specplan.engines.serving import fitted_serving

_MODULES = {
    EngineName.VLLM: "vllm.engine",
    EngineName.SGLANG: "sglang.engine",
    EngineName.TRTLLM: "trtllm.engine",
    EngineName.LLAMA_CPP: "llama_cpp.engine",
    EngineName.TRANSFORMERS: "hf_transformers",
    EngineName.SPECPLAN: "runner",
}
_ON_LLAMA_CPP = {
    EngineName.OLLAMA: "apps.ollama",
    EngineName.LM_STUDIO: "apps.lm_studio",
    EngineName.MLX: "llama_cpp.engine",  # not modelled: `choose_engine` says so, and plans llama.cpp
}
_UNNAMED = Engine(
    title="a well-tuned engine",
    version="",
    attention=WELL_TUNED,
    serving=fitted_serving(),
    limits=Limits(methods=tuple(Method), schedule_methods=tuple(Method), tree_methods=tuple(Method)),
    budget=ProfiledBudget,
)


@cache
def get_engine(name: EngineName | None) -> Engine:
    """With no name, this is an ideal, well-tuned engine that has every method and writes no settings."""
    if name is None:
        return _UNNAMED
    engine: Engine = import_module(f"specplan.engines.{(_MODULES | _ON_LLAMA_CPP)[name]}").ENGINE
    return engine


def inner_engine(name: EngineName | None) -> EngineName | None:
    """The engine that does the work, whose timings and drafters therefore apply."""
    return EngineName.LLAMA_CPP if name in _ON_LLAMA_CPP else name


def all_engines() -> dict[EngineName, Engine]:
    """Those that do their own work."""
    return {name: get_engine(name) for name in _MODULES}
