"""HTTP requests to a server that the user named. They go through no proxy and follow no redirect."""

import json
import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache
from typing import Any
from urllib.parse import SplitResult, urlsplit

import httpx

from specplan.core.errors import SpecplanError
from specplan.core.secrets import remember_secrets, without_echoes

API_KEY_VARIABLE = "SPECPLAN_API_KEY"
_MAX_LINE_BYTES = 16 * 2**20
_MAX_ERROR_BYTES = 2**16
_QUOTED_CHARACTERS = 300
_INVALID_ADDRESS = "A server's address is not valid. Write it as http://HOST:PORT."


class StatusError(SpecplanError):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


def split_url(url: str) -> SplitResult:
    """The parts of a server's address. An error never quotes the address, which may hold a password."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host = re.fullmatch(r"[\w.:%-]+", parts.hostname or "")
        valid = parts.scheme in ("http", "https") and host is not None and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SpecplanError(_INVALID_ADDRESS)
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


def error_text(body: Any) -> str:
    """A short, safe quotation of a server's error, given as text or as parsed JSON."""
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(without_echoes(str(body)).split())[:_QUOTED_CHARACTERS].rstrip(".")


def fetch_lines(
    url: str, timeout_s: float, body: Mapping[str, Any] | None = None, *, is_engine: bool
) -> Iterator[str]:
    """Each line of the reply as it arrives. With a `body` this is a POST of JSON, else a GET.

    It fails if the server sends no content for `timeout_s`. Blank lines and an event stream's comments,
    which servers and proxies send to keep a connection open, do not count as content.
    The API key is sent only if the user named this server as their engine.
    """
    headers = {"User-Agent": "specplan", "Accept-Encoding": "identity", "Content-Type": "application/json"}
    if is_engine and (key := _api_key()):
        headers["Authorization"] = f"Bearer {key}"
    limits = {"timeout": httpx.Timeout(timeout_s).as_dict()}
    method, content = ("POST", json.dumps(body)) if body else ("GET", None)
    try:
        request = httpx.Request(
            method, split_url(url).geturl(), headers=headers, content=content, extensions=limits
        )
        # Unlike a Client, a bare transport has no proxies, redirects or cookies, and does not log the URL.
        with (
            httpx.HTTPTransport(verify=_tls_context()) as transport,
            closing(transport.handle_request(request)) as response,
        ):
            if response.status_code != httpx.codes.OK:
                raise _status_error(url, response, is_engine)
            content_s = time.monotonic()
            for line in _lines(response):
                if line.strip() and not line.startswith(":"):
                    content_s = time.monotonic()
                elif time.monotonic() - content_s > timeout_s:
                    raise httpx.ReadTimeout("only keep-alives arrived")
                yield line
    except (httpx.InvalidURL, UnicodeError):
        raise SpecplanError(_INVALID_ADDRESS) from None
    except httpx.RequestError as error:
        raise SpecplanError(_transport_fault(url, error, timeout_s)) from None


@cache
def _tls_context() -> ssl.SSLContext:
    """The system's certificates, loaded once: loading them for each request would stagger a batch."""
    return ssl.create_default_context()


def _lines(response: httpx.Response) -> Iterator[str]:
    """httpx's `iter_lines` also splits at characters such as U+2028, which a JSON string may hold."""
    pending = b""
    for chunk in response.iter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        if len(pending) > _MAX_LINE_BYTES:
            lines, pending = [*lines, pending], b""
        yield from (line.decode(errors="replace").rstrip("\r") for line in lines)
    if pending:
        yield pending.decode(errors="replace")


def _api_key() -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SpecplanError(f"${API_KEY_VARIABLE} has characters that a key cannot hold. Set it again.")
    return key


def _transport_fault(url: str, error: httpx.RequestError, timeout_s: float) -> str:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        reason = re.sub(r"^\[Errno -?\d+\] ", "", str(error))
        return f"Cannot reach {shown(url)}: {reason}. Check the address, and that the server has started."
    if isinstance(error, httpx.TimeoutException):
        return f"{shown(url)} timed out: no content came for {timeout_s:g} s. Check whether it is overloaded."
    return f"{shown(url)} dropped the connection before its reply was complete. Check the server's log."


def _status_error(url: str, response: httpx.Response, is_engine: bool) -> StatusError:
    remember_secrets([url])  # some servers quote a key when they refuse it
    text = next(response.iter_bytes(_MAX_ERROR_BYTES), b"").decode(errors="replace")
    try:
        said = error_text(json.loads(text))
    except (ValueError, RecursionError):
        said = "" if text.lstrip().startswith("<") else error_text(text)
    status = response.status_code
    if status in (401, 403) and not is_engine:
        remedy = "No key is sent to a file's address: download the file, and give its path."
    elif status in (401, 403):
        remedy = f"{'Check' if _api_key() else 'Put'} its API key in ${API_KEY_VARIABLE}."
    elif status == 429:
        remedy = "It limits the rate of requests: raise its limit, or send fewer at once."
    elif status == 503:
        remedy = "It may still be loading the model: wait, and try again."
    elif 300 <= status < 400:
        remedy = "Redirects are not followed: give the final address."
    else:
        remedy = "Check the address and the server's log."
    wait = response.headers.get("Retry-After", "")
    return StatusError(
        f"{shown(url)} answered HTTP {status}{f' ({said})' if said else ''}. {remedy}",
        status,
        float(wait) if re.fullmatch(r"\d{1,6}(\.\d+)?", wait) else None,
    )
