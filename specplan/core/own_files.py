"""A folder in which specplan names the files. It replaces only those that it wrote and nobody has changed."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.files import at_home, check_writable, write_text
from specplan.core.secrets import without_secrets

LEDGER = ".specplan-written"
"""A line for each write: the content's hash, and the file's path within the folder."""


class OwnFiles:
    def __init__(self, folder: Path, flag: str) -> None:
        """`flag` is the one that chooses the folder."""
        self.folder, self._flag = folder, flag
        self._ledger = at_home(folder) / LEDGER

    def check(self, names: Iterable[str]) -> None:
        """Refuse if writing any of these would fail, or would replace a file of the user's."""
        written = self._lines()
        for name in names:
            check_writable(self.folder / name)
            path = at_home(self.folder) / name
            if path.exists() and self._line_for(name) not in written:
                raise SpecplanError(
                    f"{self.folder / name} would be replaced, but specplan did not write it, or it has "
                    f"changed since. Move it, or give {self._flag} another folder."
                )

    def write(self, name: str, text: str) -> Path:
        """The ledger goes first, so that it knows the file whenever the process is stopped."""
        self.check([name])
        kept = [
            line for line in self._lines() if not line.endswith(f" {name}") or line == self._line_for(name)
        ]
        new = _line(name, without_secrets(text).encode(errors="replace"))
        write_text(self._ledger, "".join(f"{line}\n" for line in dict.fromkeys([*kept, new])))
        write_text(self.folder / name, text)
        return self.folder / name

    def remove(self, name: str) -> None:
        if self._line_for(name) in self._lines():
            (at_home(self.folder) / name).unlink()

    def _lines(self) -> list[str]:
        with suppress(OSError):
            return self._ledger.read_text(encoding="utf-8", errors="replace").splitlines()
        return []

    def _line_for(self, name: str) -> str | None:
        with suppress(OSError):
            return _line(name, (at_home(self.folder) / name).read_bytes())
        return None


def _line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()} {name}"
