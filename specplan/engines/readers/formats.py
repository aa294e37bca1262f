"""What an engine declares so that its logs, JSON and metrics can be read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from specplan.core.acceptance import MeasuredAcceptance
from specplan.engines.readers.documents import ObjectReader
from specplan.engines.readers.meter import Meter, Watcher
from specplan.engines.readers.prometheus import Scrape
from specplan.engines.readers.tally import Tally

Ask = Callable[[str], dict[str, Any]]
"""From a path on the user's server to the JSON object there, which is empty if there is none."""


class LogReader(Protocol):
    """Reads one kind of log, a line at a time. A line may have any prefix, such as a time stamp."""

    keywords: Sequence[str]
    """It is given only the lines that contain one of these."""

    def read(self, line: str) -> None: ...

    def acceptance(self, place: str, draft_length: int | None) -> MeasuredAcceptance | None:
        """None if no line was of this reader's kind."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Formats:
    keywords: Sequence[str] = ()
    """A line of JSON or metrics, or one with a setting below, is read only if it contains one of these."""
    logs: Sequence[Callable[[], LogReader]] = ()
    """In order of preference, for a file that holds more than one kind."""
    read_object: ObjectReader
    read_metrics: Callable[[Scrape, str, int | None], MeasuredAcceptance | None] | None = None
    """Takes a scrape, its description for messages, and the draft length if the user gave it."""
    read_stream: Callable[[list[dict[str, Any]]], list[Tally]] | None = None
    """Takes a streamed reply's chunks of text, and returns a tally for each step that they show."""
    watcher: Callable[[], Watcher] | None = None
    """Follows the log's settings and load."""
    read_labels: Callable[[Scrape, Meter], None] = lambda _scrape, _meter: None
    """Notes the settings that its metrics hold."""
    ask_server: Callable[[Ask, dict[str, Any], Meter], None] = lambda _ask, _model, _meter: None
    """Notes the settings that its address tells. It is given the first entry of /v1/models."""
    metrics_switch: str = ""
    """What makes the server serve metrics."""
    kv_capacity: str | None = None
    """A regular expression for the log's line that gives the KV capacity, with the tokens as its group."""
    forced: str | None = None
    """A regular expression for the setting that makes the engine simulate an acceptance."""
    no_metrics_hint: str = ""
    """More advice for a user whose scrape of this engine says nothing about speculation."""
