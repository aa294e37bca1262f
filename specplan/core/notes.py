"""The assumptions and warnings that go with a result."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple


class Severity(StrEnum):
    ASSUMPTION = "assumption"
    """A default that shaped the answer."""
    WARNING = "warning"
    """A reason to doubt the answer, or not to act on it."""


class Note(NamedTuple):
    key: str
    """What the note is about. Code selects notes by key, so that the text is free to change."""
    severity: Severity
    text: str


class Notes:
    """Notes in the order in which they were made, each once."""

    def __init__(self, notes: Iterable[Note] = ()) -> None:
        self._notes = dict.fromkeys(notes)

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes)

    def assume(self, key: str, *texts: str) -> None:
        for text in texts:
            self._notes[Note(key, Severity.ASSUMPTION, text)] = None

    def warn(self, key: str, *texts: str) -> None:
        for text in texts:
            self._notes[Note(key, Severity.WARNING, text)] = None

    def extend(self, notes: Iterable[Note]) -> None:
        self._notes.update(dict.fromkeys(notes))

    def has(self, key: str) -> bool:
        return any(note.key == key for note in self)

    def without(self, *keys: str) -> "Notes":
        return Notes(note for note in self if note.key not in keys)

    def copy(self) -> "Notes":
        return Notes(self)

    @property
    def assumptions(self) -> list[str]:
        return [note.text for note in self if note.severity is Severity.ASSUMPTION]

    @property
    def warnings(self) -> list[str]:
        return [note.text for note in self if note.severity is Severity.WARNING]
