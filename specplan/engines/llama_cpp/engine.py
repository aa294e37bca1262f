"""llama.cpp's record."""

from specplan.engines import kernels
from specplan.engines.engine import Backends, Engine, ServerApi
from specplan.engines.llama_cpp.advice import bench_command, remedies
from specplan.engines.llama_cpp.costing import SERVING, costing
from specplan.engines.llama_cpp.drafting import own_drafting
from specplan.engines.llama_cpp.export import lookup, write
from specplan.engines.llama_cpp.flags import TABLE
from specplan.engines.llama_cpp.layout import layout
from specplan.engines.llama_cpp.limits import LIMITS, OLDEST_BUILD
from specplan.engines.llama_cpp.memory import LlamaCppBudget

ENGINE = Engine(
    title="llama.cpp",
    version=f"build {OLDEST_BUILD} and later",
    attention=Backends(grouped={"other": {"flash-attn": kernels.LLAMA_CPP}}),
    serving=SERVING,
    limits=LIMITS,
    budget=LlamaCppBudget,
    layout=layout,
    costing=costing,
    own_drafting=own_drafting,
    lookup=lookup,
    remedies=remedies,
    bench_command=bench_command,
    write=write,
    readers_module="specplan.engines.llama_cpp.readers",
    flags=TABLE,
    launch_module="specplan.engines.llama_cpp.launch",
    api=ServerApi(
        owner="llamacpp",
        metrics_prefix="llamacpp",
        stream_keys={"timings_per_token": True},
        neutral_sampling={"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1},
    ),
    reads_gguf=True,
)
