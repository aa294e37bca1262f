"""How vLLM runs a step, by release. Read from the source of 0.13, 0.14, 0.28, 0.32, 0.35 and 0.36."""

from dataclasses import replace
from typing import Literal

from specplan.core.dtypes import Dtype
from specplan.core.errors import SpecplanError
from specplan.core.methods import NGRAM_MATCH, Method
from specplan.cost.graphs import GraphMode
from specplan.engines import kernels
from specplan.engines.engine import Lookup
from specplan.engines.spec import Running, ServerSpec
from specplan.engines.versions import since
from specplan.models.architecture import Recurrent

# The first release in which we have read each.
_OVERLAPS = (0, 14)
_XQA_ON_SM120 = (0, 28)
_XQA_ON_HOPPER = (0, 32)
_NEW_RUNNER = (0, 35)
"""Triton splits a verify step's context. Drafters and FlashInfer have full graphs. Lookups always draft."""
_HASHES_AHEAD = (0, 35)
"""A block's hash covers the token after it, which a head reads. In 0.32, a hit loses its last block."""
_SPARSE_STATES, _STATES_AT_DROPPED_BLOCK = (0, 28), (0, 32)
"""Between these, a hit needs a recurrent state one block before the only one that is kept."""

_GRAPH_TOKENS = 512
_BLACKWELL_GRAPH_TOKENS = 8192


def lookup(method: Method, _length: int, release: tuple[int, ...] | None) -> Lookup:
    new = since(release, _NEW_RUNNER)
    if method is Method.NGRAM:
        return Lookup(match=NGRAM_MATCH, latest=new, past_the_end="last token" if new else "nothing")
    if not new:
        raise SpecplanError(
            "Before 0.35, vLLM's suffix decoding is Arctic Inference's, whose rule specplan cannot replay. "
            "Leave out --engine-version for the current rule, or give --method ngram."
        )
    return Lookup(match=range(1, 25), latest=True, past_the_end="last token", shared="replies")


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
        schedules_ahead=usual.since(_OVERLAPS),
        lost_hits=_lost_hits(spec, usual),
        always_verifies=new and on_gpu,
    )
    return usual._replace(kernel=kernel, serving=serving)


def _lost_hits(spec: ServerSpec, usual: Running) -> Literal["last block", "all"] | None:
    if usual.since(_HASHES_AHEAD):
        return None
    recurrent = any(isinstance(block, Recurrent) for block in spec.target.blocks)
    misses = recurrent and usual.since(_SPARSE_STATES) and not usual.since(_STATES_AT_DROPPED_BLOCK)
    return "all" if misses else "last block"
