"""Run a server, and end it with all of its workers when our standard input closes.

specplan starts this file as a script, and holds the other end of that pipe. The kernel closes the pipe
however specplan ends, even by SIGKILL, so a server never outlives it and keeps a GPU's memory.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_SHUTDOWN_S = 15
"""How long a server may take to stop by itself before it is killed."""
_RELEASE_S = 10
"""How long to wait for killed workers to go, since the next server needs their memory."""
_POLL_S = 0.02
_PR_SET_CHILD_SUBREAPER = 36


def supervise(arguments: list[str]) -> int:
    """Returns the server's exit status as a shell would report it."""
    stopping = threading.Event()

    def watch_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    if sys.platform == "linux":  # adopt orphaned workers, even those that left the server's process group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"error: cannot run {arguments[0]}: {error.strerror}")
        return 126
    threading.Thread(target=watch_input, daemon=True).start()
    while server.poll() is None and not stopping.is_set():
        time.sleep(_POLL_S)
    with suppress(ProcessLookupError, PermissionError):  # either means that the group is empty
        os.killpg(server.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_SHUTDOWN_S)
    server.kill()
    status = server.wait()
    deadline = time.monotonic() + _RELEASE_S
    while _kill_workers(server.pid) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return status if status >= 0 else 128 - status


def _kill_workers(group: int) -> bool:
    """Kill what is left of the server's process group, and the orphans that we adopted. False if none is."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    found = False
    for target in (-group, *(child.pid for child in psutil.Process().children())):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)
            found = True
    return found


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
