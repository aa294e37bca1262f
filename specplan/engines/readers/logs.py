"""Helpers for reading numbers from the lines of a server's log."""

import re

NUMBER = r"\d{1,18}(?:\.\d+)?"
NUMBER_LIST = rf"{NUMBER}(?:,\s*{NUMBER})*"
USUAL_INTERVAL_S = 10.0
LONGEST_INTERVAL_S = 60
"""Both between a log's lines of throughput."""
_FIGURE = re.compile(rf" *({NUMBER})")


def numbers_after(label: str, line: str, pattern: str = NUMBER) -> list[float]:
    """The numbers that follow `label`, a regular expression. Empty if the line lacks it."""
    match = re.search(rf"{label}\s*({pattern})", line)
    return [float(number) for number in match[1].split(",")] if match else []


def number_after(label: str, line: str) -> float:
    """The number that follows `label`, or 0 if the line lacks it."""
    return next(iter(numbers_after(label, line)), 0)


def setting_in(line: str, name: str) -> str:
    """A setting's value in a printed command, dict or dataclass. Empty if it is absent or None."""
    match = re.search(rf"""(?<![\w-])(?:{name})\\?['"]?\s*[=: ]\s*\\?['"]?([^\s'",\\)}}]+)""", line)
    return match[1] if match and match[1] not in ("None", "null") else ""


def logged_rounds(drafted: float, accepted: float, accept_length: float, positions: int) -> float:
    """The rounds that a line covers: exact if all drafts were full, else estimated from the rounded mean."""
    if positions and abs(1 + accepted * positions / drafted - accept_length) <= 0.0051:
        return drafted / positions
    return accepted / (accept_length - 1) if accept_length > 1 else 0


def figures(line: str) -> dict[str, float]:
    """Each `label: number` in text that separates them with commas."""
    pairs = (part.partition(":") for part in line.split(","))
    return {label.strip(): float(match[1]) for label, _, rest in pairs if (match := _FIGURE.match(rest))}


def clock_s(line: str) -> int | None:
    """The time of day in a line's first time stamp."""
    match = re.search(r"(\d\d):(\d\d):(\d\d)", line)
    return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3]) if match else None
