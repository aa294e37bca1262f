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
    r"|authorization|signature)"
)
"""How the name of a secret ends, in a flag, a variable, a header, a URL's query or JSON."""
_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'[^']*')"""
_ASSIGNED = (
    r"""([\w.-]+)\\?["']?\s*(?:=|:(?!//))\s*"""
    rf"""(?=(\[[^\]]*\]|{_QUOTED}|(?:(?i:bearer|basic) )?[^\s"',&#}}]+))"""
)
_URL_PASSWORD = r"://([^/:@\s]*):?([^/\s]*)@"
_DISTINCTIVE = 8
"""A shorter value, such as EMPTY, may be a word or a figure, so our own text loses it only after a name."""

_known: dict[str, str] = {}
"""Each value, and the environment variable that stands for it in a command."""


def remember_secrets(arguments: Iterable[str] = ()) -> None:
    """Find the secrets in the environment and in `arguments`, which are the words of a command."""
    for name, text in os.environ.items():
        value = text.strip()
        # A path is no secret, and in POSTGRES_PASSWORD=postgres the value names much else besides.
        ordinary = re.fullmatch(r"[/~].*|[a-z]{0,10}|\d{0,10}", value) and not name.startswith("SPECPLAN_")
        if not ordinary and _is_secret(name, value):
            _known.setdefault(value, name)
        for _, password in _in_urls(value):
            _remember("PASSWORD", password)
    for name, value in _in_words(list(arguments)):
        _remember(name, value)


def forget_secrets() -> None:
    _known.clear()


def without_secrets(text: str) -> str:
    return _replaced(text, lambda _: MASK)


def without_echoes(text: str) -> str:
    """For a server's own words, which may quote even a short secret with no name. Its figures are kept."""
    _, _, short, _ = _patterns(tuple(_known.items()))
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
    """Any other key, such as CACHE_KEY, is one only if its value looks random."""
    ending = rf"(?:{_NAME}|(?i:key))" if re.search(r"[^\W_]{16}", value) else _NAME
    return bool(value and re.search(rf"{ending}$", name))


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
        if word.startswith("-") and not (not taken and _is_secret(flag, word) and word[1:2] != "-"):
            flag, _, word = word.partition("=")
            taken = 0
        # vLLM's --api-key takes several values, and llama.cpp's a list with commas.
        if _is_secret(flag, word) and (not taken or "key" in flag.lower()):
            yield from ((flag, value) for value in (word, *word.split(",")))
        taken += bool(word)
        name, _, value = word.partition("=")
        if name.isidentifier() and _is_secret(name, value):
            yield name, value
        yield from _in_urls(word)
        if re.search(r"\s", word):  # a command within a command, as --server-args or `sh -c` takes
            with suppress(ValueError):
                inner = shlex.split(word)
                yield from _in_words(inner) if inner != [word] else ()
        for name, given in re.findall(_ASSIGNED, word):
            for value in [one[1:-1] for one in re.findall(_QUOTED, given)] or [given.rpartition(" ")[2]]:
                if _is_secret(name, value):
                    yield name, re.sub(r"(?i)^(bearer|basic) ", "", value)


def _in_urls(text: str) -> Iterator[tuple[str, str]]:
    """A user's name with no password is itself a token."""
    for user, password in re.findall(_URL_PASSWORD, text):
        yield "PASSWORD", password or (user if len(user) >= _DISTINCTIVE else "")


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
    named = rf"({_NAME}|://[^/:@\s]*(?=:[^/\s]*@))((?:{between}{short})+)"
    return variables, re.compile(any_of(long)), re.compile(short), re.compile(named)


def _spellings(value: str) -> set[str]:
    """As it is, and as a URL, JSON, Python, a shell or HTML would escape or unescape it."""
    from html import escape

    in_python = (repr(value)[1:-1], repr(f'"{value}')[2:-1])  # repr escapes ' only in text that has " too
    escaped = (json.dumps(value)[1:-1], *in_python, value.replace("'", "'\"'\"'"), escape(value))
    unescaped = (unquote(value), re.sub(r"\\(.)", r"\1", value))
    return {value, quote(value, safe="", errors="replace"), *escaped, *unescaped}
