"""What the launches have measured so far. It is saved after every batch size, so that a run can resume."""

import time
from contextlib import suppress

from specplan.core.errors import SpecplanError
from specplan.core.files import read_mapping
from specplan.core.own_files import OwnFiles
from specplan.core.records import Record
from specplan.core.version import __version__
from specplan.validation.launch.conditions import digest
from specplan.validation.report import Launch
from specplan.validation.server.analysis import ASSUMED_DRIFT
from specplan.validation.server.timing import Timing
from specplan.validation.settings import ValidationSettings

JOURNAL = "unfinished.json"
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
"""After this long, everything is measured again."""


class Entry(Record):
    launch: Launch
    timings: list[Timing] = []
    conditions: str | None = None
    """Their hash. None where the engine does not say its version."""

    @property
    def length(self) -> int:
        return self.launch.draft_length

    def at(self, batch: int) -> Timing | None:
        return next((timing for timing in self.timings if timing.batch == batch), None)

    def noting(self, **facts: object) -> "Entry":
        return self.model_copy(update={"launch": self.launch.model_copy(update=facts)})


class _Saved(Record):
    key: str
    entries: list[Entry]


def run_key(settings: ValidationSettings, requests: str) -> str:
    """Equal for two runs that would start the same servers and send them the same requests."""
    return digest(__version__, settings.model_dump(exclude=_FREE_TO_CHANGE), requests)


class Journal:
    def __init__(self, files: OwnFiles, key: str) -> None:
        self._files, self._key = files, key
        self.entries: list[Entry] = []
        self.earlier: list[Entry] = []
        """What a recent, unfinished run with the same `key` left, its plain server first."""
        with suppress(OSError, SpecplanError):
            path = files.folder / JOURNAL
            saved = _Saved.parse(read_mapping(path))
            if saved.key == key and time.time() - path.stat().st_mtime < _FRESH_S:
                self.earlier = [entry for entry in saved.entries if entry.timings]

    @property
    def can_resume(self) -> bool:
        """Plain decoding is always timed again, so only a speculative server's timings are worth keeping."""
        return any(entry.length and entry.timings and entry.conditions for entry in self.entries)

    def resume(self, drafting_conditions: str | None) -> str | None:
        """After the plain launch, take over the earlier speculative ones, or else say why not."""
        (plain,), (before, *others) = self.entries, self.earlier
        kept = [entry for entry in others if entry.length and entry.conditions == drafting_conditions]
        if not (kept and plain.conditions and plain.conditions == before.conditions):
            return "the models, the engine, its environment or the GPU have changed"
        ratios = [now.token_s / then.token_s for now, then in zip(plain.timings, before.timings, strict=True)]
        if (drift := max(*ratios, 1 / min(ratios)) - 1) > ASSUMED_DRIFT:
            return f"plain decoding's speed has changed by {drift:.0%}"
        self.entries += [entry.noting(resumed=True) for entry in kept]
        return None

    def put(self, index: int, entry: Entry) -> None:
        self.entries[index : index + 1] = [entry]
        if self.can_resume:
            self._files.write(JOURNAL, _Saved(key=self._key, entries=self.entries).model_dump_json() + "\n")

    def finish(self) -> None:
        """The next run measures everything again."""
        self._files.remove(JOURNAL)
