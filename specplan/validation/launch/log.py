"""A server's log: the stage that its start has reached, its KV capacity, and why it failed."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from specplan.core.secrets import QUOTES_A_REPLY, without_echoes
from specplan.core.syntax import without_colour

# vLLM's "(EngineCore pid=7) ERROR 12-25 10:00:00 [core.py:1] ", and llama.cpp's time stamp.
_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) ?)?([A-Z]+ [\d-]+ [\d:]+ \[[^\]]*\] ?)?(\d+(\.\d+){3} )?")
_ROUTINE = re.compile(r"(\(\w+ pid=\d+\) )?(DEBUG|INFO|WARNING)\b|\d+(\.\d+){3} [DIW] ")
_STARTS_A_RECORD = re.compile(r"\d+(\.\d+){3} [DIWE] |(srv|slot|que|res) +\S+: ")
_FAULT = re.compile(
    r"^[\w.]*(Error|Exception)\b|^E |^Value error|\berror( while [\w ]+)?( \"[^\"]*\")?:"
    r"|(?i:out of memory|failed to|GGML_ASSERT|segmentation fault|no module named)"
)
_FIRST_FAULTS, _LAST_FAULTS, _LAST_LINES = 4, 2, 6
_LONGEST_LINE = 400
_REMEDIES = {
    r"out of memory|OutOfMemory|less than desired GPU memory|No available memory for the cache": (
        "The GPU ran out of memory. Stop other programs that use it, raise --tp, or lower --batch or "
        "--memory-fraction."
    ),
    r"unrecognized arguments|invalid argument|No such option|Unexpected keyword argument": (
        "This build does not know one of the settings. Check --server-args, or upgrade the engine."
    ),
    r"No module named": "Name the environment that has the engine with --server-command.",
    r"gated repo|GatedRepoError": "The model is gated. Accept its licence, and set $HF_TOKEN.",
    r"trust_remote_code": (
        "The model needs its repository's code. If you trust it, add --server-args=--trust-remote-code."
    ),
    r"failed to open GGUF|invalid magic": "Give --model and --draft as GGUF files.",
    r"synthetic.*(not supported|CPU)|CPU.*synthetic": "This build cannot force acceptance.",
}


def copy_output(output: IO[bytes], log: IO[bytes]) -> None:
    """Copy a server's output to its log, line by line and without secrets: servers print their arguments."""
    with io.TextIOWrapper(output, "utf-8", "replace", newline="") as lines, log:
        is_quoting = False
        for line in lines:
            if is_quoting and not _STARTS_A_RECORD.match(without_colour(line)):
                continue  # a further line of a reply
            is_quoting = QUOTES_A_REPLY in line
            with suppress(OSError):  # a full disk must not block the server
                log.write((without_echoes(text := line.rstrip("\r\n")) + line[len(text) :]).encode())


class ServerLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def lines(self) -> list[str]:
        """Progress bars redraw after a carriage return, and each drawing counts as a line."""
        text = without_colour(self.path.read_text(encoding="utf-8", errors="replace"))
        return [line for line in text.splitlines() if line.strip()]

    def progress(self, stages: Mapping[str, str]) -> tuple[str | None, float | None]:
        """The latest of `stages` that has begun, and the share of it that a progress bar last showed."""
        lines = self.lines()
        text = "\n".join(lines)
        stage = next((title for title in reversed(list(stages)) if re.search(stages[title], text)), None)
        bar = re.search(r"(\d{1,3})%( Completed )?\|", lines[-1]) if lines else None
        return stage, int(bar[1]) / 100 if bar else None

    def number(self, pattern: str | None) -> int | None:
        """The last whole number that `pattern` captures."""
        found = re.findall(pattern, "\n".join(self.lines())) if pattern else []
        return int(found[-1].replace(",", "")) if found else None

    def explanation(self) -> str:
        """The lines that say what went wrong, a remedy if one is known, and the place of the whole log.

        An engine's first exception is the cause, and its last only reports that a worker died.
        """
        lines = self.lines()
        serious = (_PREFIX.sub("", line).strip() for line in lines if not _ROUTINE.match(line))
        faults = list(dict.fromkeys(filter(_FAULT.search, serious)))
        quoted = list(dict.fromkeys(faults[:_FIRST_FAULTS] + faults[-_LAST_FAULTS:])) or lines[-_LAST_LINES:]
        if not quoted:
            return f"Its log, {self.path}, is empty."
        text = "\n".join(f"    {line[:_LONGEST_LINE]}" for line in quoted)
        remedies = (f"{remedy} " for cause, remedy in _REMEDIES.items() if re.search(cause, text, re.I))
        return f"Its log {'says' if faults else 'ends with'}:\n{text}\n{next(remedies, '')}See {self.path}."
