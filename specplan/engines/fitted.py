"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.core.names import EngineName
from specplan.engines.overheads import Overheads

OVERHEADS: dict[EngineName | None, Overheads] = {
    None: Overheads(
        step_s=940e-6,
        sequence_s=4.4e-6,
        round_s=1200e-6,
        draft_pass_s=100e-6,
        token_s=4.1e-6,
        tree_pass_s=97e-6,
    ),
    EngineName.VLLM: Overheads(
        step_s=940e-6,
        sequence_s=4.4e-6,
        round_s=1500e-6,
        draft_pass_s=110e-6,
        token_s=4.1e-6,
        tree_pass_s=97e-6,
    ),
    EngineName.SGLANG: Overheads(
        step_s=940e-6,
        sequence_s=4.4e-6,
        round_s=1400e-6,
        draft_pass_s=96e-6,
        token_s=4.1e-6,
        tree_pass_s=97e-6,
    ),
    EngineName.TRTLLM: Overheads(
        step_s=940e-6,
        sequence_s=4.4e-6,
        round_s=820e-6,
        draft_pass_s=91e-6,
        token_s=4.1e-6,
        tree_pass_s=97e-6,
    ),
}
ROUTING_NOVELTY = 0.64
LAUNCH_SHARE = 0.66
SUSTAINED_SHARE = 0.78
COST_ERROR = 0.31
"""The 80th percentile of the log error in what a round adds to a step, on setups left out of the fit."""
