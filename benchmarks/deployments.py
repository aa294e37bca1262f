"""Read public manifests and scripts, and write reports/deployments.md.

    python -m benchmarks.deployments FOLDER

FOLDER holds a checkout of each repository in deployments.csv, as OWNER+NAME. That table has the right reading
of each file, model-labelled, or nothing where the file cannot be read whole.
"""

import csv
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

from specplan.core.errors import SpecplanError
from specplan.engines.deployments.sources import read_sources

ROOT = Path(__file__).parents[1]
OUTCOMES = ("right", "refused", "misread")
_COLD = """
import time, specplan.planning.recommend as planning
start = time.process_time()
planning.with_deployment({"deployment": "examples/llm.yaml"})
print(time.process_time() - start)
"""


def reading_of(path: Path) -> str | None:
    """None if it is refused."""
    try:
        (reading,) = read_sources([str(path)], None, None, stored=True)
    except SpecplanError:
        return None
    said = {key: one.value for key, one in reading.settings.items() if "by default" not in one.where}
    if (now := reading.speculation) and now.method:
        said |= {"method": now.method, "draft": now.draft, "draft_length": now.draft_length}
    return None if reading.unsettled else " ".join(f"{key}={said[key]}" for key in sorted(said))


def main(folder: Path) -> None:
    with (ROOT / "benchmarks/deployments.csv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    outcomes, times = [], []
    for row in rows:
        path, start = folder / row["repository"].replace("/", "+") / row["path"], time.process_time()
        if not path.is_file():
            sys.exit(f"{path} is missing.")
        reading = reading_of(path)
        times.append(time.process_time() - start)
        outcomes.append("refused" if reading is None else "right" if reading == row["reading"] else "misread")
    runs = (subprocess.check_output([sys.executable, "-c", _COLD], cwd=ROOT) for _ in range(5))
    cold_s = median(map(float, runs))

    def line(title: str, counted: list[str]) -> str:
        return f"| {title} | {len(counted)} | {' | '.join(str(Counter(counted)[one]) for one in OUTCOMES)} |"

    first = {draw: [row["first_reading"] for row in rows if row["draw"] == draw] for draw in "12"}
    sources = len({row["repository"] for row in rows})
    text = f"""# Reading public deployments

Written by `python -m benchmarks.deployments`. The files are two seeded draws from {sources} public
repositories, of those with under 3,500 characters outside comments. Files that start no server are left
out. [The table](../benchmarks/deployments.csv) names each, with its right reading, which is model-labelled.

| | Files | Read right | Refused | Misread |
|---|--:|--:|--:|--:|
{line("The first draw, when first read", first["1"])}
{line("The second draw, when first read, after the fixes from the first", first["2"])}
{line("Both, today", outcomes)}

Only the first two rows say how an unseen file fares. Some of their repositories had already served to find
crashes and needless refusals. The misreadings were another tool's recipes taken for vLLM's config file,
GPUs on several machines taken for one machine's, and Gemma's assistant taken for a draft model. The
refusals are mostly for a variable with no value, several servers in one file, or a flag that has no cost
here. A file that is read right may still need `--model`, if its checkpoint is on another machine.

| Processor time to read | Seconds |
|---|--:|
| `examples/llm.yaml` in a new process, with the imports that it needs | {cold_s:.3f} |
| These files after that, the median | {median(times):.3f} |
| The slowest | {max(times[1:]):.3f} |
"""
    (ROOT / "reports/deployments.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
