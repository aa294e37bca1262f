"""What a log's column means, by its name."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache


class Kind(StrEnum):
    # A name that fits several kinds is of the first.
    CACHED = "cached"
    CACHE_WRITE = "cache write"
    REASONING = "reasoning"
    PROMPT = "prompt"
    OUTPUT = "output"
    TOTAL = "total"
    REQUESTS = "requests"
    TIME = "time"
    END = "end"
    MODEL = "model"
    GATEWAY_HIT = "gateway hit"
    OUTCOME = "outcome"
    ID = "id"


FIGURES = set(Kind) - {Kind.MODEL, Kind.GATEWAY_HIT, Kind.OUTCOME, Kind.ID}
TEXTS = ("prompt", "input", "output", "completion", "reasoning", "thinking")
"""A column with such a name usually holds the text, and not its length."""


def _lengths(sides: str, short: str, others: str, fair: str, weak: str) -> tuple[str, ...]:
    """A name that says tokens is better than one that says length, which may be in characters."""
    count = r"(llm|usage|genai(usage)?)?(number|num|n|count)?(of)?"
    return (
        rf"{count}({sides})(tok(en)?s?(count|num|used|len(gth)?|total)?|(len(gth)?|size)(in)?tokens)"
        rf"|{count}tok(en)?s?(count)?({sides}|{short})|{short}tok(en)?s?|{others}",
        rf"(usage(details)?|tokens?(usage|counts?)?)({sides})|({sides})usage",
        rf"(total|sum)(of)?({sides})tokens|({sides})tokenssum|nativetokens({sides})",
        rf"{count}(?!request|response|reply)({sides})(seq(uence)?)?len(gth)?s?|{fair}",
        rf"{count}({sides})(seq(uence)?)?len(gth)?|{weak}",
    )


_IN = "prompt|input|request|prefill"
_CACHE_UNIT = rf"(n|num)?({_IN})?(tokens?(details?)?)?"
TIME_UNIT = r"[mun]?s|m?secs?|(?:milli|micro|nano)?seconds?|millis|micros|nanos?|min(?:ute)?s?|hours?"
_STAMP = rf"(time(stamp)?|at|on|ts|date(time)?)?(utc|iso|local|gmt)?(unix|epoch)?(in)?({TIME_UNIT})?(utc)?"
# Patterns for a name in lower case, without separators. Within a kind, an earlier one is a better name.
_NAMES: dict[Kind, tuple[str, ...]] = {
    Kind.CACHED: (
        rf"(total|usage|native)?{_CACHE_UNIT}(prefix|kv)?(cached(read|content)?|cache(read|hit)s?)({_IN})?tokens?(count)?"
        rf"|(usage|native)?{_CACHE_UNIT}(cached|cacheread)({_IN})?(len(gth)?)?|cachen|cachetokens",
    ),
    Kind.CACHE_WRITE: (
        rf"(total|usage)?{_CACHE_UNIT}cache(creation|write)({_IN})?(tokens?(count)?)?",
        r"cachecreationephemeral\w+tokens",
    ),
    Kind.REASONING: (
        r"(total|native|num)?(output|completion)?(tokens?)?(reasoning|thinking|thoughts?)(output)?(tokens?(count)?)?",
    ),
    Kind.PROMPT: (
        *_lengths(
            _IN,
            "in",
            r"promptevalcount|promptn|tokensevaluated|uncachedinputtokens",
            r"isl|(num)?contexttokens",
            r"promptsize|prompt|input",
        ),
        r"(num)?contextlen(gth)?",
    ),
    Kind.OUTPUT: _lengths(
        "output|completion|generated|generation|gen|response|reply|decode|candidates",
        "out",
        r"evalcount|predictedn|tokenspredicted",
        r"osl",
        r"tokensize|completion|output",
    ),
    Kind.TOTAL: (r"totaltokens?(count)?|tokens?(count)?total|usage(details)?total|totalusage",),
    Kind.REQUESTS: (
        r"successfulrequests",
        r"(number|num|n|total)?(of)?(model|api)?(requests|calls|invocations)(count|total)?|(request|req|call)count|count",
    ),
    Kind.TIME: (
        rf"(request|req)?(arriv(al|ed)|start(ed|ing)?|sent|send|received|submit(ted)?){_STAMP}",
        rf"(request(ed)?|req|event|log)?(timestamp|ts|datetime){_STAMP}"
        rf"|(requested|event|log)(time|at){_STAMP}|(unix|epoch){_STAMP}",
        rf"(created?|creation|logged){_STAMP}",
        rf"(rel(ative)?|request|req|elapsed)?(time|t|offset){_STAMP}|elapsed{_STAMP}|(milli)?seconds"
        r"|(uhr)?zeit(stempel|punkt)?|heure|hora",
        r"(bucket|window|period|interval)(start)?(time)?|minute|hour|day|date(utc)?|datum|fecha",
    ),
    Kind.END: (rf"(request)?(end(ed|ing)?|finish(ed)?|completed){_STAMP}",),
    Kind.MODEL: (r"(served|provided|request)?model(name|id|version)?", r"modelgroup"),
    Kind.GATEWAY_HIT: (r"(is|response)?cachehit",),
    Kind.OUTCOME: (r"(http)?status(code)?|(run)?type|object|level|success|ok",),
    Kind.ID: (r"(response|completion|message|generation)id", r"x?(request|req|call)id", r"id"),
}
_NO_COUNT = re.compile(
    r"cost|billed|price|pricing|limit|quota|budget|max|estimat|cumulative|remaining|totaltokenusage"
)
"""Under such a field, `input_tokens` is not what a request used."""


_VAGUE = {*TEXTS[:4], "count", "calls", "t", "offset", "seconds", "total", "id"}
"""Within another field, these mean only what both names say together."""


def bare(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u").replace("μ", "u"))


@lru_cache(maxsize=4096)
def meaning(name: str) -> tuple[Kind, int] | None:
    """A column's kind, and the rank of its name from 0.

    Of a dotted name the last two parts count, or else the last. aiperf keeps a number under `value`.
    """
    *parents, last = map(bare, re.sub(r"\.value$| \(\d+\)$", "", name[-200:]).split("."))
    if any(map(_NO_COUNT.search, parents)):
        return None
    texts = {"".join(parents[-1:]) + last, *([] if last in _VAGUE else [last])}
    for kind, patterns in _NAMES.items():
        for rank, pattern in enumerate(patterns):
            if any(re.fullmatch(pattern, text) for text in texts):
                return kind, rank
    return None


def count_kinds(cells: list[str]) -> int:
    """How many kinds of column a line names, if it is the header."""
    names = (cell.strip() for cell in cells[:400] if len(cell) < 200 and not cell[:1].isdigit())
    return len({found[0] for name in names if (found := meaning(name))})


def named(kind: Kind, names: Iterable[str]) -> dict[str, int]:
    """The columns of that kind with their ranks: the best-named first, then the least nested."""
    ranks = {name: found[1] for name in names if (found := meaning(name)) and found[0] == kind}
    return dict(sorted(ranks.items(), key=lambda item: (item[1], item[0].count("."))))
