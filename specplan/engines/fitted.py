"""Written by `python -m benchmarks.fit_engines`. See reports/accuracy.md for the sources."""

from specplan.cost.serving import Overheads

SERVER_OVERHEADS = Overheads(
    step_s=408e-6,  # assumed
    sequence_s=7.97e-6,  # assumed
    round_s=611e-6,  # assumed
    draft_pass_s=201e-6,
    draft_layer_s=92.5e-6,  # assumed
    state_token_s=2.24e-6,  # assumed
    token_s=5.98e-6,
    tree_pass_s=100e-6,  # assumed
)
ROUTING_NOVELTY = 0.697  # assumed
LAUNCH_SHARE = 0.915
SUSTAINED_SHARE = 0.9  # assumed

# Log errors on sources that were left out of the fit. speculation/server.py says what each is of.
SLOWER_ERROR = 0.61
FASTER_ERROR = 0.23
STEP_ERROR = 0.07
