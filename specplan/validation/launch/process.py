"""One server's process: start it on a loopback port, wait until it is ready, and always stop it."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.progress import listener
from specplan.engines.http import StatusError, fetch_lines
from specplan.validation.launch.commands import LOOPBACK, ServerCommand
from specplan.validation.launch.log import ServerLog, copy_output

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.02, 1.0
_HEALTH_TIMEOUT_S = 10
_DYING_S = 1.0
"""A server whose worker has crashed drops its requests a moment before it exits."""


@dataclass(frozen=True, slots=True)
class ServerProcess:
    supervisor: subprocess.Popen[bytes]
    url: str
    log: ServerLog
    logging: threading.Thread

    def wait_until_ready(self, title: str, stages: Mapping[str, str], timeout_s: float) -> float:
        """Show each stage of the start under `title`. Returns the seconds that it took."""
        began, shown = time.monotonic(), None
        listener().stage(f"{title}: starting")
        while not self._is_ready():
            waited_s = time.monotonic() - began
            if self.supervisor.poll() is not None:
                raise SpecplanError("The server never became ready.")
            stage, share = self.log.progress(stages)
            if waited_s > timeout_s:
                raise SpecplanError(
                    f"The server was still {stage or 'starting'} after {timeout_s:g} s. If it needs longer, "
                    "raise --startup-timeout-s."
                )
            if stage != shown:
                listener().stage(f"{title}: {stage}")
                shown = stage
            if share:
                listener().reached(share)
            time.sleep(min(max(waited_s / 20, _SHORTEST_POLL_S), _LONGEST_POLL_S))
        return time.monotonic() - began

    def explain(self, error: SpecplanError) -> str:
        """`error`, with how the server ended if it did, and what its log says."""
        with suppress(subprocess.TimeoutExpired):
            self.supervisor.wait(_DYING_S)
            self.logging.join(_DYING_S)
        status = self.supervisor.returncode
        if status is None:
            ending = ""
        elif status == 128 + signal.SIGKILL:
            ending = " It was killed, as happens when the machine runs out of memory."
        else:
            ending = f" It exited with status {status}."
        return f"{error}{ending} {self.log.explanation()}"

    def _is_ready(self) -> bool:
        for path in ("/health", "/v1/models"):  # a wrapper may pass on only the OpenAI API
            try:
                list(fetch_lines(self.url + path, _HEALTH_TIMEOUT_S, is_engine=True))
            except StatusError as error:
                if error.status == 404:
                    continue
                return error.status in (401, 403)  # it is up, and the first request will explain the key
            except SpecplanError:
                return False
            return True
        return False


@contextmanager
def running(command: ServerCommand, log: Path) -> Iterator[ServerProcess]:
    """Start the server. On leaving, wait until all its processes have ended."""
    try:
        output = open(log, "xb", buffering=0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
        supervisor = subprocess.Popen(
            [sys.executable, "-P", _SUPERVISOR, *command.arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **command.environment},
            start_new_session=True,  # so that the terminal's Ctrl-C comes to us alone
        )
    except OSError as error:
        raise SpecplanError(f"Cannot start a server that logs to {log}: {error.strerror}.") from None
    logging = threading.Thread(target=copy_output, args=(supervisor.stdout, output), daemon=True)
    logging.start()
    try:
        yield ServerProcess(supervisor, f"http://{LOOPBACK}:{command.port}", ServerLog(log), logging)
    finally:
        assert supervisor.stdin
        supervisor.stdin.close()  # this tells it to stop the server
        supervisor.wait()
        logging.join(_DYING_S)
