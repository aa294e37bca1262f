"""SGLang's record."""

from dataclasses import replace

from specplan.cost.graphs import GraphMode
from specplan.engines.engine import Engine, Lookup, ServerApi
from specplan.engines.serving import fitted_serving
from specplan.engines.sglang.backends import BACKENDS
from specplan.engines.sglang.export import write
from specplan.engines.sglang.flags import TABLE
from specplan.engines.sglang.limits import LIMITS
from specplan.engines.sglang.memory import SglangBudget
from specplan.engines.sglang.running import as_run

ENGINE = Engine(
    title="SGLang",
    version="1.0.1",
    attention=BACKENDS,
    serving=replace(fitted_serving(GraphMode.PIECEWISE), mixes_prefill=False, commits_state=True),
    as_run=as_run,
    lookup=lambda *_: Lookup(match=range(1, 18), latest=True, shared="trie", prompt_tokens=1024),
    limits=LIMITS,
    budget=SglangBudget,
    write=write,
    readers_module="specplan.engines.sglang.readers",
    flags=TABLE,
    launch_module="specplan.engines.sglang.launch",
    api=ServerApi(
        owner="sglang",
        metrics_prefix="sglang",
        neutral_sampling={"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1},
        stream_keys={
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "return_spec_tokens_details": True,
        },
    ),
    has_portable_kernel=True,
)
