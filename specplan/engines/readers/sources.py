"""The lines of a file or of a server's metrics, and the JSON in them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.files import MAX_FILE_BYTES, read_lines
from specplan.core.secrets import remember_secrets
from specplan.core.syntax import parse_value

_TIMEOUT_S = 30
_STORED = "#stored"
"""A fragment is never sent, shown or saved."""


def as_stored(location: str) -> str:
    """`location` as named by a file, which anyone may have written. Such an address is sent no API key."""
    return location + _STORED if _is_url(location) else location


def _is_url(location: str) -> bool:
    return bool(re.match(r"(?i)https?://", location))


def open_source(location: str) -> tuple[Iterator[str], str]:
    """The lines of a file or URL, and its name for messages. A server's own address gives its metrics."""
    if not _is_url(location):
        return read_lines(Path(location)), location
    from specplan.engines import http

    remember_secrets([location])
    path = http.split_url(location).path.rstrip("/")
    if path not in ("", "/v1", "/metrics", "/prometheus/metrics"):
        return http.fetch_lines(location, _TIMEOUT_S, is_engine=False), http.shown(location)

    def read(is_engine: bool) -> Iterator[str]:
        if path.endswith("/metrics"):
            return iter(list(http.fetch_lines(location, _TIMEOUT_S, is_engine=is_engine)))
        return metrics_lines(location, _TIMEOUT_S, is_engine=is_engine)

    place = http.shown(location if path.endswith("/metrics") else http.endpoint(location, "/metrics"))
    try:
        return read(is_engine=False), place  # few engines ask for their key here
    except http.StatusError as error:
        if error.status not in (401, 403):
            raise
    if location.endswith(_STORED):
        raise SpecplanError(
            f"{place} asks for a key, but only the plan names that address. If it is your engine, give it "
            "with --acceptance-from or --traffic."
        )
    return read(is_engine=True), place


def is_server(location: str) -> bool:
    """Whether it is a server's own address, and not that of its metrics or of a file."""
    if not _is_url(location):
        return False
    from specplan.engines import http

    return http.split_url(location).path.rstrip("/") in ("", "/v1")


def ask_json(location: str, path: str) -> dict[str, Any]:
    """The object at `path` on a server, or an empty one. The key is sent only when it is asked for."""
    from specplan.engines import http

    url = http.endpoint(location, path)
    for is_engine in (False,) if location.endswith(_STORED) else (False, True):
        try:
            value = parse_value(
                whole_text(http.fetch_lines(url, _TIMEOUT_S, is_engine=is_engine), path), path
            )
        except SpecplanError as error:
            if isinstance(error, http.StatusError) and error.status in (401, 403):
                continue
            break
        return value if isinstance(value, dict) else {}
    return {}


def metrics_lines(url: str, timeout_s: float, *, is_engine: bool) -> Iterator[str]:
    """A server's Prometheus text. TensorRT-LLM has it at /prometheus/metrics, and JSON at /metrics."""
    from specplan.engines import http

    def fetch(path: str) -> list[str]:
        return list(http.fetch_lines(http.endpoint(url, path), timeout_s, is_engine=is_engine))

    lines, missing = [], None
    try:
        lines = fetch("/metrics")
    except http.StatusError as error:
        if error.status != 404:
            raise
        missing = error
    if missing or (lines and lines[0].lstrip().startswith(("[", "{"))):
        try:
            lines = fetch("/prometheus/metrics")
        except http.StatusError:
            if missing:
                raise missing from None
    return iter(lines)


def first_line(lines: Iterable[str]) -> tuple[str, Iterator[str]]:
    """The first line that is not blank or a comment, and the lines from there on."""
    rest = (line for line in lines if not line.startswith("```"))  # pasted from Markdown
    first = next((line for line in rest if not re.match(r"\s*(#|//|$)", line)), "")
    return first, chain([first], rest)


def starts_json_document(line: str) -> bool:
    """Whether a file's first line opens a JSON value that ends on a later line."""
    return bool(re.match(r"\s*(\{|\[\s*(\{|$)|/\*)", line) and not re.search(r"[^\[]\s*[}\]]\s*$", line))


def whole_text(lines: Iterable[str], place: str) -> str:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        size += len(line) + 1
        if size > MAX_FILE_BYTES:
            raise SpecplanError(
                f"{place} is over {MAX_FILE_BYTES // 2**20} MiB of JSON. Save it as JSON Lines."
            )
    return "\n".join(kept)


def json_values(text: str, place: str) -> list[Any]:
    """One JSON value, or several objects printed one after another."""
    return [parse_value(part, place) for part in re.split(r"(?m)(?<=^\})\s*^(?=\{)", text)]
