"""Text that knows where each of its characters is written, through YAML, quotes and variables."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, repeat
from pathlib import Path
from typing import NamedTuple, Protocol

from specplan.core.errors import SpecplanError

LARGEST_FILE_BYTES = 2**20
PASTED = "the command"
"""The name of a document that is no file."""
UNKNOWN = "\ue000"
"""It stands on each side of the name of a variable whose value we do not have."""

Escape = Callable[[str], str]


class UnpatchableError(Exception):
    """A change has no place in the user's file."""


@dataclass(frozen=True, eq=False)
class Document:
    name: str
    content: str
    """With newlines as \\n."""
    path: Path | None = None
    """None for a pasted command or a pipe."""

    @property
    def text(self) -> "Text":
        size = len(self.content)
        return Text(
            self.content, list(zip(range(size), range(1, size + 1), repeat(self), repeat(str), repeat(None)))
        )


Spot = tuple[int, int, Document, Escape, "tuple[Spot, bool] | None"]
"""A character's span in its document, and how to write other text there. If it came through a variable, last
is where that was used, and whether it was one word."""


class Edit(NamedTuple):
    document: Document
    start: int
    end: int
    new: str


@dataclass(frozen=True, eq=False, slots=True)
class Text:
    value: str
    spots: Sequence[Spot | None]

    @classmethod
    def of(cls, value: str) -> "Text":
        """Text that no file holds, such as an image's own command."""
        return cls(value, [None] * len(value))

    @classmethod
    def joined(cls, parts: Iterable["Text"]) -> "Text":
        parts, size = list(parts), 0
        for one in parts:  # variables that repeat each other grow without end
            if (size := size + len(one.value) + 1) > 2 * LARGEST_FILE_BYTES:
                raise SpecplanError(f"{one.place}: a variable grows too long. Give the server's own command.")
        return cls("".join(one.value for one in parts), [spot for one in parts for spot in one.spots])

    def __getitem__(self, part: slice) -> "Text":
        return Text(self.value[part], self.spots[part])

    def read_as(self, value: str) -> "Text":
        """What this text means as a whole, as an escape sequence does."""
        first, last = self.spots[0], self.spots[-1]
        return Text(value, [first and last and (first[0], last[1], *first[2:])] * len(value))

    def unknown(self, name: str) -> "Text":
        return self.read_as(f"{UNKNOWN}{name}{UNKNOWN}")

    def inside(self, escape: Escape) -> "Text":
        """The same, within one more layer of quoting."""
        outers = {spot[3] for spot in self.spots if spot}
        both = {outer: _after(escape, outer) for outer in outers}
        return Text(
            self.value, [spot and (spot[0], spot[1], spot[2], both[spot[3]], spot[4]) for spot in self.spots]
        )

    def through(self, reference: "Text") -> "Text":
        """A variable's value, where `reference` uses it."""
        whole = reference.as_used(in_part=True).read_as(" ").spots[0]
        use = whole and (whole, len(self.value.split()) < 2)
        return Text(self.value, [spot and (*spot[:4], use) for spot in self.spots])

    def as_used(self, *, in_part: bool = False) -> "Text":
        """Its place where its variables are used. Only `in_part` takes one that holds other words too."""
        uses = ((spot, spot and spot[4]) for spot in self.spots)
        return Text(self.value, [use[0] if use and (use[1] or in_part) else spot for spot, use in uses])

    def substituted(self, pattern: str, meaning: Callable[[re.Match[str], "Text"], "Text"]) -> "Text":
        parts, done = [], 0
        for match in re.finditer(pattern, self.value):
            parts += [self[done : match.start()], meaning(match, self[match.start() : match.end()])]
            done = match.end()
        return Text.joined([*parts, self[done:]]) if parts else self

    @property
    def unresolved(self) -> str | None:
        """The first variable in it that has no value."""
        return self.value.split(UNKNOWN)[1] if UNKNOWN in self.value else None

    @property
    def shown(self) -> str:
        return re.sub(f"{UNKNOWN}(.*?){UNKNOWN}", r"${\1}", self.value)

    @property
    def place(self) -> str:
        """ "llm.yaml:17", or nothing for text that no file holds."""
        spot = next(filter(None, self.spots), None)
        if spot is None:
            return ""
        start, _, document, _, _ = spot
        if document.path is None and "\n" not in document.content.strip():
            return document.name
        return f"{document.name}:{document.content.count(chr(10), 0, start) + 1}"

    @property
    def span(self) -> Edit:
        """The edit that deletes it. Text that is put together from several places has none."""
        spots = [spot for spot in self.spots if spot]
        if not spots or len(spots) < len(self.spots):
            raise UnpatchableError
        document = spots[0][2]
        for left, right in pairwise(spots):
            between = document.content[left[1] : right[0]]
            if right[2] is not document or right[0] < left[0] or between.strip("\"'\\ \t\n"):
                raise UnpatchableError
        return Edit(document, spots[0][0], spots[-1][1], "")

    def replaced(self, new: str) -> Edit:
        """Where its value is written, or else where it is put together."""
        with suppress(UnpatchableError):
            return self.span._replace(new=self._escaped(new, 0))
        return self.as_used().span._replace(new=self.as_used()._escaped(new, 0))

    def followed_by(self, new: str) -> Edit:
        last = self[-1:].span
        return last._replace(start=last.end, new=self._escaped(new, -1))

    def _escaped(self, new: str, index: int) -> str:
        spot = self.spots[index]
        return spot[3](new) if spot else new


def _after(inner: Escape, outer: Escape) -> Escape:
    return lambda new: outer(inner(new))


class Slot(Protocol):
    """Where a word stands among the others: in a shell's command, or in a YAML list."""

    def removal(self, gone: Collection["Slot"]) -> Edit:
        """`gone` are all that are removed with it."""
        ...

    def insertion(self, lines: Sequence[Sequence[str]], like: "Slot") -> Edit:
        """More words after it, each flag with its value, laid out as the flag at `like` is."""
        ...


class Word(NamedTuple):
    text: Text
    slot: Slot | None = None
    quoted: bool = True
    """Whatever its variables hold, it stays one word."""

    @property
    def value(self) -> str:
        return self.text.value


def words_of(*values: str) -> list[Word]:
    return [Word(Text.of(value)) for value in values]


def applied(document: Document, edits: Iterable[Edit]) -> str:
    """The document's content after those of `edits` that are for it."""
    parts, done = [], 0
    for _, start, end, new in sorted(
        (one for one in edits if one.document is document), key=lambda one: one[1:3]
    ):
        parts += [document.content[done:start], new]
        done = max(done, end)
    return "".join([*parts, document.content[done:]])
