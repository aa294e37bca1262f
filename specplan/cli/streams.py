"""Standard output and error that may be closed or full, without that passing for a verdict or a bug.

No secret is written to either.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from specplan.core.secrets import without_secrets


class OutputError(Exception):
    """Writing to standard output failed. It is no OSError, which typer and rich turn into exit code 1."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror)
        self.reader_left = isinstance(cause, BrokenPipeError)


class _Guarded:
    """A stream that discards everything after its first failure, and raises that failure if `essential`."""

    def __init__(self, stream: TextIO | None, *, essential: bool) -> None:
        # Python gives None for a closed descriptor. One that is open only for reading fails as that would.
        self._stream = stream or open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115, PTH123
        self._essential = essential

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._catching():
            self._stream.write(without_secrets(text))
        return len(text)

    def flush(self) -> None:
        with self._catching():
            self._stream.flush()

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Otherwise the flush at exit would fail again, and change the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._essential:
                raise OutputError(error) from None


def guarded_stderr() -> redirect_stderr[TextIO]:
    """Losing progress and warnings does not stop a command."""
    return redirect_stderr(cast(TextIO, _Guarded(sys.stderr, essential=False)))


@contextmanager
def guarded_stdout() -> Iterator[None]:
    """Raise OutputError unless everything that was printed has been written."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="specplan.ascii")
    with redirect_stdout(cast(TextIO, _Guarded(sys.stdout, essential=True))) as stream:
        try:
            yield
        finally:
            stream.flush()
