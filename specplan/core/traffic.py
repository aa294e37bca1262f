"""A server's traffic, as a request log, a benchmark result or its metrics show it."""

from typing import Any

from pydantic import Field

from specplan.core.records import Record


class Lengths(Record):
    """Tokens in a request's prompt, or in its reply. A source that gives only totals has only the mean."""

    mean: float
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    variation: float | None = None
    """The coefficient of variation: the standard deviation divided by the mean."""


class Traffic(Record):
    """What was read. A figure that the source does not give is None."""

    source: str
    """In words: "request log trace.csv"."""
    requests: int | None = None
    prompt_tokens: Lengths
    """The whole prompt, with the part that was cached."""
    output_tokens: Lengths
    """All that was generated, with any reasoning."""
    cached_share: float | None = None
    """The share of all prompt tokens that hit the prefix cache."""
    uncached_tokens: Lengths | None = None
    """The part of each prompt that was prefilled, where each request gives its hits."""
    columns: dict[str, str] = {}
    """A table's columns that were read, by meaning: {"prompt": "input_tokens + cache_read_input_tokens"}."""
    duration_s: float | None = None
    requests_per_s: float | None = None
    """The mean rate at which requests arrived."""
    peak_requests_per_s: float | None = None
    """The rate in the busiest `peak_window_s` seconds."""
    peak_window_s: float | None = None
    rate_problem: str | None = None
    """Why its times cannot size a fleet, and how to mend them."""
    concurrency: float | None = None
    """Requests in flight, where the source is a benchmark or a scrape of metrics."""
    kv_tokens: int | None = None
    """The KV capacity in the engine's metrics."""
    sample: list[tuple[int, int]] = Field(default=[], exclude=True, repr=False)
    """Up to 256 (prompt, output) lengths, drawn with a fixed seed. Empty if the source gives only means."""
    activity: Any = Field(default=None, exclude=True, repr=False)
    """All that a server's own log or metrics showed, as an `Activity`."""
    warnings: list[str] = []
