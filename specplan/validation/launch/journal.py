"""What the launches have measured so far. It is saved after every batch size, so that a run can resume."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.files import at_home, read_mapping, write_text
from specplan.core.records import Record
from specplan.core.version import __version__
from specplan.validation.report import Launch
from specplan.validation.server.timing import Timing
from specplan.validation.settings import ValidationSettings

_FREE_TO_CHANGE = {
    "dry_run",
    "launch_dir",
    "max_launches",
    "plan",
    "save_profile",
    "startup_timeout_s",
    "timeout_s",
    "tolerance",
}
"""Settings that have no effect on a measurement."""
_FRESH_S = 24 * 3600
"""After this long, the engine or the machine may have changed, so everything is measured again."""


class Entry(Record):
    launch: Launch
    timings: list[Timing] = []

    @property
    def length(self) -> int:
        return self.launch.draft_length

    def at(self, batch: int) -> Timing | None:
        return next((timing for timing in self.timings if timing.batch == batch), None)

    def noting(self, **facts: object) -> "Entry":
        return Entry(launch=self.launch.model_copy(update=facts), timings=self.timings)


class _Saved(Record):
    key: str
    entries: list[Entry]


def run_key(settings: ValidationSettings, requests: str) -> str:
    """Equal for two runs that would start the same servers and send them the same requests."""
    changed = [_changed_s(location) for location in (settings.model, settings.draft) if location]
    facts = [__version__, settings.model_dump(exclude=_FREE_TO_CHANGE), requests, changed]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:12]


def _changed_s(location: str) -> float | None:
    with suppress(OSError, ValueError):
        return at_home(location).stat().st_mtime
    return None


class Journal:
    def __init__(self, folder: Path, key: str) -> None:
        """Holds what an unfinished run with the same `key` left in `folder`, if it is recent and whole."""
        self._path, self._key = folder / "unfinished.json", key
        self.entries: list[Entry] = []
        with suppress(OSError, SpecplanError):
            saved = _Saved.parse(read_mapping(self._path))
            if saved.key == key and time.time() - self._path.stat().st_mtime < _FRESH_S:
                self.entries = [entry for entry in saved.entries if entry.timings]

    def put(self, index: int, entry: Entry) -> None:
        self.entries[index : index + 1] = [entry]
        write_text(self._path, _Saved(key=self._key, entries=self.entries).model_dump_json() + "\n")

    def finish(self) -> None:
        """The next run measures everything again."""
        self._path.unlink(missing_ok=True)
