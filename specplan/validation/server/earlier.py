"""`--baseline-from`: plain decoding as an earlier report measured it."""

from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.files import read_mapping
from specplan.validation.report import Validation

REQUESTS = "Requests"
BASELINE = "Baseline"
"""Labels among a report's conditions."""


def read_baseline_report(location: str, requests: str, batches: list[int]) -> Validation:
    """Refused unless it timed the same `requests` at every one of `batches`."""
    data = read_mapping(Path(location))
    report = Validation.parse(data, location) if "baselines" in data else None
    if report is None or not {REQUESTS, BASELINE} <= report.conditions.keys():
        raise SpecplanError(
            f"{location} is not a report of a server. Make one with "
            "`specplan validate --baseline-url URL --output FILE`."
        )
    if report.conditions[REQUESTS] != requests:
        raise SpecplanError(
            f"{location} timed other requests ({report.conditions[REQUESTS]}) than this run would "
            f"({requests}). Give both the same --prompts, --max-new-tokens, --repeats and sampling."
        )
    usable = [b.batch for b in report.baselines if min([b.step_s, b.tokens_per_s, *b.step_samples_s]) > 0]
    if missing := [batch for batch in batches if batch not in usable]:
        raise SpecplanError(
            f"{location} has no baseline at batch {missing[0]}, only at {', '.join(map(str, usable))}. "
            "Choose among those with --batch, or measure it again."
        )
    return report
