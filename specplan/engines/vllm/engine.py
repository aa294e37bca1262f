"""vLLM's record."""

from specplan.engines.engine import Engine, ServerApi
from specplan.engines.serving import fitted_serving
from specplan.engines.vllm.backends import BACKENDS
from specplan.engines.vllm.export import write
from specplan.engines.vllm.flags import TABLE
from specplan.engines.vllm.limits import LIMITS
from specplan.engines.vllm.memory import VllmBudget
from specplan.engines.vllm.running import as_run, lookup

ENGINE = Engine(
    title="vLLM",
    version="0.36.0",
    attention=BACKENDS,
    serving=fitted_serving(),
    as_run=as_run,
    lookup=lookup,
    limits=LIMITS,
    budget=VllmBudget,
    write=write,
    readers_module="specplan.engines.vllm.readers",
    flags=TABLE,
    launch_module="specplan.engines.vllm.launch",
    api=ServerApi(
        owner="vllm",
        metrics_prefix="vllm",
        neutral_sampling={"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1},
        stream_keys={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ),
    has_portable_kernel=True,
    drafts_at_zero_length=True,
)
