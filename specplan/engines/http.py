"""Requests to a server that the user named: made directly, never redirected, and with faults explained."""

import http.client
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from specplan.core.errors import SpecplanError

API_KEY_VARIABLE = "SPECPLAN_API_KEY"
_MAX_LINE_BYTES = 16 * 2**20
_MAX_ERROR_BYTES = 2**16
_QUOTED_CHARACTERS = 300
_URL_PUNCTUATION = "%/:=&?~+!$,;'@()*[]"


class StatusError(SpecplanError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


def split_url(url: str) -> SplitResult:
    """The parts of a server's address. A bad one is not repeated, since it may hold a password."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host = re.fullmatch(r"[\w.:%-]+", parts.hostname or "")
        valid = parts.scheme in ("http", "https") and host is not None and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SpecplanError("A server's address is not valid. Write it as http://HOST:PORT.")
    if "@" in parts.netloc:
        raise SpecplanError(
            f"A server's address holds a password. Put the key in ${API_KEY_VARIABLE} instead."
        )
    return parts


def shown(url: str) -> str:
    """The address for messages and reports, without its query, which may hold a token."""
    return split_url(url)._replace(query="", fragment="").geturl()


def endpoint(url: str, path: str) -> str:
    """`path` on the server at `url`, which may end in /v1 or in one of the API's own paths."""
    parts = split_url(url)
    root = re.sub(r"/v1(/(chat/)?completions|/models)?$", "", parts.path.rstrip("/"))
    return parts._replace(path=root + path).geturl()


def without_key(text: str) -> str:
    """Some servers repeat a key that they refuse."""
    key = _api_key()
    return text.replace(key, "[key]") if key else text


def error_text(body: Any) -> str:
    """A short, safe quotation of a server's error, given as text or as parsed JSON."""
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(without_key(str(body)).split())[:_QUOTED_CHARACTERS].rstrip(".")


def fetch_lines(url: str, timeout_s: float, body: Mapping[str, Any] | None = None) -> Iterator[str]:
    """Each line of the reply as it arrives. With a `body` this is a POST of JSON, else a GET."""
    parts = split_url(url)
    headers = {"Content-Type": "application/json", "User-Agent": "specplan"}
    if key := _api_key():
        headers["Authorization"] = f"Bearer {key}"
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    path = quote(parts._replace(scheme="", netloc="", fragment="").geturl() or "/", _URL_PUNCTUATION)
    connected = False
    try:
        with closing(kind(parts.netloc, timeout=timeout_s)) as connection:
            connection.connect()
            connected = True
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            with connection.getresponse() as response:
                if response.status != http.HTTPStatus.OK:
                    raise _status_error(url, response)
                while line := response.readline(_MAX_LINE_BYTES):
                    yield line.decode(errors="replace").rstrip("\r\n")
                if response.length:
                    raise http.client.IncompleteRead(b"")
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise SpecplanError(_transport_fault(url, error, connected, timeout_s)) from None


def _api_key() -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SpecplanError(f"${API_KEY_VARIABLE} has characters that a key cannot hold. Set it again.")
    return key


def _transport_fault(url: str, error: Exception, connected: bool, timeout_s: float) -> str:
    if not connected:
        reason = getattr(error, "strerror", None) or error
        return f"Cannot reach {shown(url)}: {reason}. Check the address, and that the server has started."
    if isinstance(error, TimeoutError):
        return (
            f"{shown(url)} timed out: it sent nothing for {timeout_s:g} s. Check that it is not overloaded."
        )
    return f"{shown(url)} dropped the connection before its reply was complete. Check the server's log."


def _status_error(url: str, response: http.client.HTTPResponse) -> StatusError:
    text = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
    try:
        said = error_text(json.loads(text))
    except (ValueError, RecursionError):
        said = "" if text.lstrip().startswith("<") else error_text(text)
    status = response.status
    if status in (401, 403):
        remedy = f"{'Check' if _api_key() else 'Put'} its API key in ${API_KEY_VARIABLE}."
    elif status == 429:
        remedy = "It limits the rate of requests: raise its limit, or send fewer at once."
    elif status == 503:
        remedy = "It may still be loading the model: wait, and try again."
    elif 300 <= status < 400:
        remedy = "Redirects are not followed: give the final address."
    else:
        remedy = "Check the address and the server's log."
    wait = response.getheader("Retry-After", "")
    return StatusError(
        f"{shown(url)} answered HTTP {status}{f' ({said})' if said else ''}. {remedy}",
        status,
        float(wait) if re.fullmatch(r"\d{1,6}(\.\d+)?", wait) else None,
    )
