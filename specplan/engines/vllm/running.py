"""How vLLM runs a step, by release. Read from the source of 0.13, 0.14, 0.28, 0.32, 0.35 and 0.36."""

from dataclasses import replace

from specplan.core.dtypes import Dtype
from specplan.cost.graphs import GraphMode
from specplan.engines import kernels
from specplan.engines.spec import Running, ServerSpec

# The first release in which we have read each.
_OVERLAPS = (0, 14)
_XQA_ON_SM120 = (0, 28)
_XQA_ON_HOPPER = (0, 32)
_NEW_RUNNER = (0, 35)
"""Triton splits a verify step's context. Drafters and FlashInfer have full graphs. Lookups always draft."""

_GRAPH_TOKENS = 512
_BLACKWELL_GRAPH_TOKENS = 8192


def as_run(spec: ServerSpec, usual: Running) -> Running:
    major = (spec.profile.compute_capability or (0,))[0]
    kernel, verify, new = usual.kernel, GraphMode.FULL, usual.since(_NEW_RUNNER)
    if kernel is kernels.TRITON and not new:
        kernel = replace(kernel, split_kv_tokens=1)
    elif kernel is kernels.TRITON and major == 12:
        kernel = replace(kernel, most_splits=64)
    elif usual.backend == "FLASHINFER" and major != 10:
        has_xqa = major in (9, 12) and usual.since(_XQA_ON_HOPPER if major == 9 else _XQA_ON_SM120)
        if has_xqa and not (major == 9 and spec.scenario.kv_dtype is Dtype.NVFP4):
            kernel = kernels.XQA_HOPPER if major == 9 else kernels.XQA
        elif has_xqa or not new:  # it verifies with its prefill kernel, which is planned anew for every step
            verify = GraphMode.PIECEWISE

    serving, on_gpu = usual.serving, spec.profile.kind == "gpu"
    most_tokens = _BLACKWELL_GRAPH_TOKENS if major == 10 and new else _GRAPH_TOKENS
    graphs = serving.graphs._replace(
        verify=verify,
        prefill=GraphMode.PIECEWISE,
        draft=GraphMode.FULL if new else GraphMode.PIECEWISE,
        most_tokens=most_tokens,
    )
    serving = replace(
        serving,
        graphs=graphs if on_gpu else serving.graphs,
        overlaps=usual.since(_OVERLAPS),
        always_verifies=new and on_gpu,
    )
    return usual._replace(kernel=kernel, serving=serving)
