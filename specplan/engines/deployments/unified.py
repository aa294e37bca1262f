"""A patch that `git apply` and `patch` take, and that shows none of the file's secrets."""

import os
import re
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from specplan.core.files import open_binary
from specplan.engines.deployments.private import is_harmless, is_private
from specplan.engines.deployments.text import Document

_CONTEXT = 3


class Diff(NamedTuple):
    text: str
    hidden_line: int | None = None
    """A line that must change and cannot be shown. There is then no text."""
    lacks_context: bool = False
    """A change has no line after it that can be shown, which git accepts only with --unidiff-zero."""


def unified(document: Document, content: str, name: str) -> Diff:
    old, new = _lines(document.content), _lines(content)
    saved = _as_saved(document, old)
    shown = [line is not None and not re.search(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffd]", line) for line in saved]

    def can_show(at: int) -> bool:
        return 0 <= at < len(old) and shown[at] and is_harmless(old[at])

    def reach(start: int, step: int) -> int:
        return next((count for count in range(_CONTEXT) if not can_show(start + step * count)), _CONTEXT)

    returns = sum(bool(line and line.endswith("\r\n")) for line in saved)
    ending = "\r\n" if 2 * returns > document.content.count("\n") else "\n"
    mark = "\ufeff" if saved[:1] and str(saved[0]).startswith("\ufeff") else ""
    hunks: list[list[tuple[int, int, int, int]]] = []
    for tag, *change in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        if hidden := [at + 1 for at in range(change[0], change[1]) if not shown[at] or is_private(old[at])]:
            return Diff("", hidden[0])
        gap = range(hunks[-1][-1][1], change[0]) if hunks else None
        if gap is None or len(gap) > 2 * _CONTEXT or not all(map(can_show, gap)):
            hunks.append([])
        hunks[-1].append((change[0], change[1], change[2], change[3]))

    path = f"{name}\t" if " " in name else name
    lines, lacks_context = [f"--- a/{path}\n" if old else "--- /dev/null\n", f"+++ b/{path}\n"], False
    for hunk in hunks:
        first, last = hunk[0], hunk[-1]
        before, after = reach(first[0] - 1, -1), reach(last[1], 1)
        at_start, at_end = before == first[0], last[1] + after == len(old)
        # `patch` takes uneven context to mean the file's start or end, and git needs some after a change.
        even = min(_CONTEXT if at_start else before, _CONTEXT if at_end else after)
        before, after = min(before, even), min(after, max(even, 1))
        lacks_context |= not after and not at_end
        at, body = first[0] - before, []
        for start, end, new_start, new_end in hunk:
            body += [f" {line}" for line in saved[at:start]] + [f"-{line}" for line in saved[start:end]]
            body += [
                f"+{'' if one else mark}{new[one].replace(chr(10), ending)}"
                for one in range(new_start, new_end)
            ]
            at = end
        body += [f" {line}" for line in saved[at : at + after]]
        ranges = _range(first[0] - before, last[1] + after), _range(first[2] - before, last[3] + after)
        lines.append("@@ -{} +{} @@\n".format(*ranges))
        lines += [line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in body]
    return Diff("".join(lines) if hunks else "", None, lacks_context)


def patch_folder(paths: list[Path]) -> Path:
    """Where to apply a patch for these files: here if they are all under here, or else where they are."""
    here, whole = Path.cwd(), [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links stay)
    return (
        here
        if all(path.is_relative_to(here) for path in whole)
        else Path(os.path.commonpath([path.parent for path in whole]))
    )


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _as_saved(document: Document, lines: list[str]) -> list[str | None]:
    """Each line with its own ending, or None where the file's bytes are not that line in UTF-8."""
    if document.path is None or not lines:
        return list(lines)
    with open_binary(document.path) as stream:
        saved = _lines(stream.read().decode(errors="replace"))
    same = [
        one.lstrip("\ufeff").replace("\r\n", "\n") == line for one, line in zip(saved, lines, strict=False)
    ]
    return [saved[at] if same[at : at + 1] == [True] else None for at in range(len(lines))]


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"
