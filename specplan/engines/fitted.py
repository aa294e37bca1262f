"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.cost.serving import Overheads
from specplan.speculation.widths import Widths

SERVER_OVERHEADS = Overheads(
    step_s=438e-6,  # assumed
    sequence_s=8.02e-6,  # assumed
    round_s=395e-6,  # assumed
    sync_s=476e-6,  # assumed
    draft_pass_s=191e-6,
    layer_launch_s=101e-6,  # assumed
    state_launch_s=405e-6,
    state_token_s=1.91e-6,  # assumed
    token_s=7.05e-6,
    tree_pass_s=100e-6,  # assumed
)
ROUTING_NOVELTY = 0.672  # assumed
LAUNCH_SHARE = 0.925
SUSTAINED_SHARE = 0.9  # assumed
PORTABLE_BYTES_PER_S = 16.2e9

# Log errors on sources that were left out of the fit.
WIDTHS = Widths(added=0.14, any_server=0.04, sparse=0.11, several_gpus=0.06, amd=0.19)
