"""Settings as Python prints them in a log."""

import re
from typing import Any

_LONGEST = 200_000  # characters
_DEEPEST = 12
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"|<\w++\.(?P<member>\w++):[^<>]*+>|(?P<opens>[\w.]*+[(\[{])|(?P<closes>[)\]}])|(?P<names>[=:])"
    r"""|(?P<word>[^\s,=:'"()\[\]{}<>]++(?::[^\s,='"()\[\]{}]++)?)"""
)
_WORDS = {"None": None, "null": None, "True": True, "true": True, "False": False, "false": False}


class _Group:
    """What stands between two brackets: values with names, or without."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self.listed: list[Any] = []
        self.name: str | None = None

    def add(self, value: Any) -> None:
        if self.name is None:
            self.listed.append(value)
        else:
            self.named[self.name], self.name = value, None


def printed_settings(text: str) -> dict[str, Any]:
    """From `{'a': 1}`, `Args(a=1)` or `a=1, b=2`. They hold enums and objects, and a paste may be cut off."""
    groups = [_Group()]
    for match in _TOKEN.finditer(text, 0, _LONGEST):
        kind, group = match.lastgroup or "", groups[-1]
        if kind == "names" and group.listed and group.name is None:
            group.name = str(group.listed.pop())
        elif kind == "opens":
            groups.append(_Group())
        elif kind == "closes" and len(groups) > 1:
            groups.pop()
            groups[-1].add(group.named or group.listed)
        elif kind in ("text", "member", "word"):
            group.add(_atom(match[kind]) if kind != "text" else match[kind][1:-1].replace("\\\\", "\\"))
        if len(groups) > _DEEPEST:
            break
    outer = groups[0]
    whole = (one for one in outer.listed if isinstance(one, dict))
    return outer.named or next(whole, groups[1].named if len(groups) > 1 else {})


def _atom(word: str) -> Any:
    if re.fullmatch(r"-?\d{1,18}(\.\d+)?", word):
        return float(word) if "." in word else int(word)
    return _WORDS.get(word, word)
