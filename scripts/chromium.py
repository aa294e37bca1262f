"""Headless Chromium on a local file, for the page tests and the README's picture."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)
MISSING = "needs Chromium on PATH, or its path in SPECPLAN_CHROMIUM"


def find_chromium() -> str | None:
    given = os.environ.get("SPECPLAN_CHROMIUM")
    return next(filter(None, map(shutil.which, [given] if given else _NAMES)), None)


def run_chromium(page: Path, *flags: str) -> str:
    """What it prints. Only root, for whom Chromium does not start otherwise, goes without the sandbox."""
    program = find_chromium()
    if program is None:
        raise SystemExit(f"This {MISSING}.")
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        start = [program, "--headless", "--disable-gpu", f"--user-data-dir={profile}", *_OFFLINE, *sandbox]
        command = [*start, *flags, page.resolve().as_uri()]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=300).stdout
