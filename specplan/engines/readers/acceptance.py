"""The acceptance in a file or at a URL, where nothing else will do."""

from specplan.core.acceptance import MeasuredAcceptance
from specplan.core.errors import SpecplanError
from specplan.engines.readers.activity import read_activity
from specplan.engines.readers.table import ENGINE_FORMATS
from specplan.engines.table import get_engine


def read_acceptance(location: str, draft_length: int | None = None) -> MeasuredAcceptance:
    """`draft_length` is used only where the source does not say it."""
    found = read_activity(location, draft_length)
    if found.acceptance:
        return found.acceptance.model_copy(update={"kv_tokens": found.kv_tokens, "activity": found})
    if found.acceptance_fault:
        raise SpecplanError(found.acceptance_fault)
    if found.engine and found.has_metrics:
        raise SpecplanError(
            f"{found.source} has {get_engine(found.engine).title} metrics, but none about speculation. Check "
            f"that the server was started with a drafter.{ENGINE_FORMATS[found.engine].no_metrics_hint}"
        )
    raise SpecplanError(
        f"{found.source} holds no acceptance figures. Give the /metrics or the log of a server with "
        "speculation on, a benchmark's result, saved responses, or a specplan report. For a figure that you "
        "know, give --accept-length, --accept-rates or --accepted-share."
    )
