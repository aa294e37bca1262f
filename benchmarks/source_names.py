"""Write the names of the public sources that `--explain` credits: `python -m benchmarks.source_names`."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.acceptance_data import read_series
from benchmarks.fit_acceptance import short_series
from benchmarks.public_data import data_folder, read_rows
from specplan.planning.sources import NAMES

_STEP_TIMINGS = ("ai-dynamo/aiconfigurator", "casys-kaist/LLMServingSim")


def source_names(data: Path) -> dict[str, dict[str, list[str]]]:
    def rows(*tables: str) -> list[dict[str, str]]:
        return [row for table in tables for row in read_rows(data / f"{table}.csv")]

    desktop = [row for row in rows("desktop/cases", "rigs/desktop") if row["engine"] == "llama.cpp"] + rows(
        "desktop/passes"
    )
    servers = rows("published/speedups", "serving/cases", "serving/steps", "rigs/serving")
    logs = rows("serving/kv_capacity")
    return {
        "acceptance": _acceptance(data),
        "overheads": {"servers": [*_STEP_TIMINGS, *_projects(servers)], "llama.cpp": _projects(desktop)},
        "memory": {
            engine: _projects(row for row in logs if row["engine"] == engine)
            for engine in sorted({row["engine"] for row in logs})
        },
    }


def _acceptance(data: Path) -> dict[str, list[str]]:
    """For each method. A thread or a post is named too."""
    names = defaultdict(dict)
    for one in short_series(read_series(data)):
        name, post = _project(one.of.url), one.of.source.partition(" ")[2]
        names[one.of.method][one.of.source] = f"{name} ({post})" if post and post not in name else name
    rows = read_rows(data / "published" / "acceptance.csv")
    names["medusa"] = {"": next(_project(row["source_url"]) for row in rows if row["method"] == "medusa")}
    return {key: sorted(found.values(), key=str.lower) for key, found in sorted(names.items())}


def _projects(rows: Iterable[dict[str, str]]) -> list[str]:
    return sorted({_project(row["source_url"]) for row in rows}, key=str.lower)


def _project(url: str) -> str:
    host, owner, name = url.split("#")[0].split("/")[2:5]
    if owner == "blog":
        return host
    if "reddit" in host and owner == "posts":
        return f"Reddit post {name}"
    return f"arXiv {name}" if owner == "abs" else f"{owner}/{name}"


if __name__ == "__main__":
    NAMES.write_text(json.dumps(source_names(data_folder())) + "\n", encoding="utf-8")
