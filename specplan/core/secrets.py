"""The keys and passwords that this process was given, and their removal from text that leaves it."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote

MASK = "[secret]"

_NOT_A_CREDENTIAL = "".join(f"(?<!{word}[-_])" for word in ("eos", "bos", "pad", "mask", "image", "per"))
_NAME = (
    r"(?i:(?:api|access|secret|private|admin|auth|master|account|license)[-_]?keys?"
    r"|secret(?:_(?!name|path|file|dir)\w+)?"
    rf"|{_NOT_A_CREDENTIAL}token|passw(?:or)?d|passphrase|(?<![a-z])(?:pass|auth|hft|bearer|sig)|credentials?"
    r"|authorization|signature|(?<=_)pwd)"
)
"""How the name of a secret ends, in a flag, a variable, a header, a URL's query or JSON."""
_NAME_IN_PART = rf"(?:{_NAME}|(?i:key|(?<![a-z])pat))(?![a-z])(?!.*(?i:name|path|file|dir|sock|url)$)"
"""Enough, anywhere in a name, if the value looks random: CACHE_KEY, HF_TOKEN_READ or GITHUB_PAT."""
_HINT = "key|secret|token|pass|auth|hft|bearer|sig|credential|_pwd|pat(?!h)"
"""Every such name has one of these. It spares a cold start the time to compile the patterns above."""
_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'[^']*')"""
_ASSIGNED = (
    r"""([\w.-]+)\\?["']?\s*(?:=|:(?!//))\s*"""
    rf"""(?=(\[[^\]]*\]|{_QUOTED}|(?:(?i:bearer|basic) )?[^\s"',&#}}]+))"""
)
_URL_PASSWORD = r"://([^/:@\s]*):?([^/\s]*)@"
QUOTES_A_REPLY = "Failed to parse input at pos "
_QUOTES_A_CONVERSATION = rf"""(?s)(['"]input['"]: |input_value=|{QUOTES_A_REPLY}\d+: ).+"""
"""pydantic's errors quote the request that they refuse, and llama.cpp's the reply that it cannot parse."""
_DISTINCTIVE = 8
"""A shorter value, such as EMPTY, may be a word or a figure, so our own text loses it only after a name."""

_known: dict[str, str] = {}
"""Each value, and the environment variable that stands for it in a command."""


def remember_secrets(arguments: Iterable[str] = ()) -> None:
    """Find the secrets in the environment and in `arguments`, which are the words of a command."""
    for name, text in os.environ.items():
        value = text.strip()
        if _is_secret(name, value) and (name.startswith("SPECPLAN_") or not _is_ordinary(value)):
            _known.setdefault(value, name)
        for inner, secret in _in_text(value):
            if inner == "PASSWORD" or not _is_ordinary(secret):
                _remember(inner, secret)
    for name, value in _in_words(list(arguments)):
        _remember(name, value)


def forget_secrets() -> None:
    _known.clear()


def without_secrets(text: str) -> str:
    return _replaced(text, lambda _: MASK)


def without_echoes(text: str) -> str:
    """For a server's own words, which may quote a prompt, or a short secret with no name. Figures stay."""
    _, _, short, _ = _patterns(tuple(_known.items()))
    text = re.sub(_QUOTES_A_CONVERSATION, r"\1...", text)
    return short.sub(lambda match: match[0] if match[0].isdigit() else MASK, without_secrets(text))


def shell_text(words: Sequence[str]) -> str:
    """`words` quoted for a POSIX shell, with a variable for each secret. It stops if one is unset."""
    marked = _replaced("\0".join(words), lambda variable: f"\1{variable}\1")

    def quoted(word: str) -> str:
        parts = enumerate(word.split("\1"))
        return (
            "".join(f'"${{{one}:?}}"' if odd % 2 else shlex.quote(one) for odd, one in parts if one) or "''"
        )

    return " ".join(map(quoted, marked.split("\0"))) if words else ""


def _is_secret(name: str, value: str) -> bool:
    if not (value and re.search(_HINT, name.lower())):
        return False
    is_random = re.search(r"[^\W_]{16}", value)
    return bool(re.search(rf"{_NAME}[-_]?\d*$", name) or (is_random and re.search(_NAME_IN_PART, name)))


def _is_ordinary(value: str) -> bool:
    """A path is no secret, and in POSTGRES_PASSWORD=postgres the value names much else besides.

    One AWS key in 64 starts with a slash, so a path must start with a folder that exists.
    """
    root = re.match(r"/[^/]*", value)
    return bool(re.fullmatch(r"~.*|[a-z]{0,10}|\d{0,10}", value) or (root and os.path.isdir(root[0])))  # noqa: PTH112


def _remember(name: str, value: str) -> None:
    if not value or value in _known:
        return
    variable = stem = re.sub(r"\W+", "_", name).strip("_").upper()
    number = 1
    while variable in os.environ or variable in _known.values():
        number += 1
        variable = f"{stem}_{number}"
    _known[value] = variable


def _in_words(words: list[str]) -> Iterator[tuple[str, str]]:
    flag, taken = "", 0
    for word in words:
        if re.match(r"--[^=]*\s", word):  # several flags in one word
            flag = ""
        elif word.startswith("-") and not (not taken and _is_secret(flag, word) and word[1:2] != "-"):
            flag, _, word = word.partition("=")
            taken = 0
        # vLLM's --api-key takes several values, and llama.cpp's a list with commas.
        if _is_secret(flag, word) and (not taken or "key" in flag.lower()):
            yield from ((flag, value) for value in (word, *word.split(",")))
        taken += bool(word)
        name, _, value = word.partition("=")
        if name.isidentifier() and _is_secret(name, value):
            yield name, value
        if re.search(r"\s", word):  # a command within a command, as --server-args or `sh -c` takes
            with suppress(ValueError):
                inner = shlex.split(word)
                yield from _in_words(inner) if inner != [word] else ()
        yield from _in_text(word)


def _in_text(text: str) -> Iterator[tuple[str, str]]:
    """Those in URLs, headers and JSON. In a URL, a user's name with no password is itself a token."""
    for user, password in re.findall(_URL_PASSWORD, text):
        yield "PASSWORD", password or (user if len(user) >= _DISTINCTIVE else "")
    yield from (("KEY", key) for key in re.findall(r"""[?&]key=([^\s"'&#]+)""", text))
    for name, given in re.findall(_ASSIGNED, text) if re.search(_HINT, text.lower()) else ():
        for value in [one[1:-1] for one in re.findall(_QUOTED, given)] or [given.rpartition(" ")[2]]:
            if _is_secret(name, value):
                yield name, re.sub(r"(?i)^(bearer|basic) ", "", value)


def _replaced(text: str, stand_in: Callable[[str], str]) -> str:
    if not _known:
        return text
    variables, anywhere, short, named = _patterns(tuple(_known.items()))

    def replace(match: re.Match[str]) -> str:
        return stand_in(variables[match[0]])

    return named.sub(lambda match: match[1] + short.sub(replace, match[2]), anywhere.sub(replace, text))


@lru_cache(maxsize=1)
def _patterns(
    known: tuple[tuple[str, str], ...],
) -> tuple[dict[str, str], re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    """Each spelling's variable, and patterns for the long ones, the short ones, and those after a name."""
    variables = {spelling: variable for value, variable in known for spelling in _spellings(value)}

    def any_of(values: Iterable[str]) -> str:
        """Digits within a longer figure, such as 0.6999999999, are no secret."""
        ordered = sorted(values, key=len, reverse=True)
        each = (rf"(?<!\d)(?<!\d\.){one}(?!\d)" if one.isdigit() else re.escape(one) for one in ordered)
        return "|".join(each) or "(?!)"

    long = {one for one in variables if len(one) >= _DISTINCTIVE}
    short = rf"(?<!\w)(?:{any_of(variables.keys() - long)})(?!\w)"
    between = rf"(?:{re.escape(MASK)}|\x01\w+\x01|\W){{1,8}}?"
    named = (
        rf"((?!(?<![-\w])[Pp]ass ){_NAME}[-_]?\d*|[?&]key|://[^/:@\s]*(?=:[^/\s]*@))((?:{between}{short})+)"
    )
    return variables, re.compile(any_of(long)), re.compile(short), re.compile(named)


def _spellings(value: str) -> set[str]:
    """As it is, and as a URL, JSON, Python, a shell or HTML would escape or unescape it."""
    from html import escape

    in_python = (repr(value)[1:-1], repr(f'"{value}')[2:-1])  # repr escapes ' only in text that has " too
    escaped = (json.dumps(value)[1:-1], *in_python, value.replace("'", "'\"'\"'"), escape(value))
    unescaped = (unquote(value), re.sub(r"\\(.)", r"\1", value))
    return {value, quote(value, safe="", errors="replace"), *escaped, *unescaped}
