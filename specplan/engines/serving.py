"""The two ways of serving that engines start from."""

from specplan.core.names import Origin
from specplan.cost.graphs import GraphMode, Graphs
from specplan.cost.serving import FrontEnd, Overheads, Serving
from specplan.engines.fitted import LAUNCH_SHARE, ROUTING_NOVELTY, SERVER_OVERHEADS

FRONT_END = FrontEnd(request_s=5.5e-3, token_s=2e-6)
"""See reports/arrivals.md: the first is fitted to vLLM's runs, and the second is assumed."""


def fitted_serving(prefill: GraphMode = GraphMode.FULL) -> Serving:
    """For the data-centre engines, which share one fit to published runs."""
    return Serving(
        SERVER_OVERHEADS,
        Origin.FITTED,
        ROUTING_NOVELTY,
        LAUNCH_SHARE,
        graph_step=8,
        graphs=Graphs(prefill=prefill),
        always_verifies=True,
        front_end=FRONT_END,
        schedules_ahead=True,
    )


def local_serving(overheads: Overheads) -> Serving:
    """For an engine that serves a few users on one device. Its overheads are assumed."""
    return Serving(
        overheads, Origin.ASSUMED, tensor_parallel=False, redrafts_verified=False, pads_drafts=True
    )
