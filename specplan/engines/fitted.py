"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.cost.serving import Overheads

SERVER_OVERHEADS = Overheads(
    step_s=403e-6,  # assumed
    sequence_s=7.59e-6,  # assumed
    round_s=382e-6,  # assumed
    sync_s=471e-6,  # assumed
    draft_pass_s=187e-6,
    layer_launch_s=85.6e-6,  # assumed
    state_launch_s=310e-6,
    state_token_s=2.1e-6,  # assumed
    token_s=6.99e-6,
    tree_pass_s=100e-6,  # assumed
)
ROUTING_NOVELTY = 0.695  # assumed
LAUNCH_SHARE = 0.934
SUSTAINED_SHARE = 0.9  # assumed
PORTABLE_BYTES_PER_S = 25.7e9

# Log errors on sources that were left out of the fit. speculation/server.py says what each is of.
SLOWER_ERROR = 0.41
FASTER_ERROR = 0.16
STEP_ERROR = 0.07
