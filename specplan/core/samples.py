"""The text of a file of rows, or an even sample of them if it is too long to hold."""

import heapq
import os
import random
from itertools import chain
from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.files import MAX_FILE_BYTES, at_home, read_lines, read_text
from specplan.core.notes import Notes
from specplan.core.stored_rows import stored_rows


def read_sample(path: Path, notes: Notes, seed: int = 0) -> str:
    """Each line that is left out becomes a blank one, so that the others keep their numbers."""
    file = at_home(path)
    lines = stored_rows(file)
    is_long = os.path.isfile(file) and file.stat().st_size > MAX_FILE_BYTES  # noqa: PTH113 (is_file can raise)
    if lines is None and not is_long and file.suffix.lower() != ".gz":
        return read_text(path)
    lines = lines or read_lines(path)
    first = next(lines, "")
    kept: list[tuple[float, int, str]] = []
    draw, size, count, floor = random.Random(seed), 0, 0, 0.0
    for count, line in enumerate(chain([first], lines), 1):
        if (priority := draw.random()) > floor:
            heapq.heappush(kept, (priority, count, line))
            size += len(line)
        if size > MAX_FILE_BYTES and not (first.startswith("{") and first.rstrip().endswith("}")):
            raise SpecplanError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB. Save it as JSON Lines.")
        while size > MAX_FILE_BYTES:
            floor, _, dropped = heapq.heappop(kept)
            size -= len(dropped)
    if floor:
        notes.warn("sampled-rows", f"Read {len(kept):,} of the {count:,} rows in {path}, chosen at random.")
    by_number = {number: line for _, number, line in kept}
    return "\n".join(by_number.get(number, "") for number in range(1, count + 1))
