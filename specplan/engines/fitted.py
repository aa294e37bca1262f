"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.core.names import EngineName
from specplan.engines.overheads import Overheads

OVERHEADS: dict[EngineName | None, Overheads] = {
    None: Overheads(
        step_s=540e-6,
        sequence_s=5.7e-6,
        round_s=1200e-6,
        draft_pass_s=120e-6,
        token_s=6.1e-6,
        tree_pass_s=99e-6,
    ),
    EngineName.VLLM: Overheads(
        step_s=470e-6,
        sequence_s=5.6e-6,
        round_s=1500e-6,
        draft_pass_s=130e-6,
        token_s=6.1e-6,
        tree_pass_s=99e-6,
    ),
    EngineName.SGLANG: Overheads(
        step_s=620e-6,
        sequence_s=5.7e-6,
        round_s=1300e-6,
        draft_pass_s=110e-6,
        token_s=6.1e-6,
        tree_pass_s=99e-6,
    ),
    EngineName.TRTLLM: Overheads(
        step_s=580e-6,
        sequence_s=5.6e-6,
        round_s=900e-6,
        draft_pass_s=110e-6,
        token_s=6.1e-6,
        tree_pass_s=99e-6,
    ),
}
ROUTING_NOVELTY = 0.62
COST_ERROR = 0.3
"""The 80th percentile of the log error in what a round adds to a step, on setups left out of the fit."""
