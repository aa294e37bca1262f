"""llama.cpp's record."""

from specplan.engines.engine import Engine, ServerApi
from specplan.engines.llama_cpp.backends import BACKENDS
from specplan.engines.llama_cpp.export import write
from specplan.engines.llama_cpp.limits import LIMITS
from specplan.engines.llama_cpp.memory import LlamaCppBudget
from specplan.engines.llama_cpp.serving import SERVING

ENGINE = Engine(
    title="llama.cpp",
    version="build 9222 and later",
    attention=BACKENDS,
    serving=SERVING,
    limits=LIMITS,
    budget=LlamaCppBudget,
    write=write,
    readers_module="specplan.engines.llama_cpp.readers",
    launch_module="specplan.engines.llama_cpp.launch",
    api=ServerApi(
        owner="llamacpp",
        metrics_prefix="llamacpp",
        stream_keys={"timings_per_token": True},
        neutral_sampling={"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1},
    ),
    reads_gguf=True,
)
