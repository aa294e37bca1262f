"""TensorRT-LLM's record."""

from specplan.cost.graphs import GraphMode
from specplan.engines.engine import Engine, Lookup, ServerApi
from specplan.engines.serving import fitted_serving
from specplan.engines.trtllm.backends import BACKENDS
from specplan.engines.trtllm.drafting import own_drafting
from specplan.engines.trtllm.export import write
from specplan.engines.trtllm.flags import TABLE
from specplan.engines.trtllm.limits import LIMITS
from specplan.engines.trtllm.memory import TrtllmBudget

ENGINE = Engine(
    title="TensorRT-LLM",
    version="1.4 (main at 028d35a)",
    attention=BACKENDS,
    serving=fitted_serving(GraphMode.NONE),
    own_drafting=own_drafting,
    # Its suffix automaton has no longest match. One of over 64 tokens seldom has a rival.
    lookup=lambda *_: Lookup(match=range(1, 65), latest=False),
    limits=LIMITS,
    budget=TrtllmBudget,
    write=write,
    readers_module="specplan.engines.trtllm.readers",
    flags=TABLE,
    launch_module="specplan.engines.trtllm.launch",
    api=ServerApi(owner="tensorrt_llm", metrics_prefix="trtllm"),
    nvidia_only=True,
)
