"""Write the names of the public sources that `--explain` credits: `python -m benchmarks.source_names`."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.fit_acceptance import METHODS, read_series, source_of
from benchmarks.public_data import data_folder, read_rows
from specplan.core.methods import Method
from specplan.planning.sources import NAMES
from specplan.speculation.typical import TYPICAL

_STEP_TIMINGS = ("ai-dynamo/aiconfigurator", "casys-kaist/LLMServingSim")


def source_names(data: Path) -> dict[str, dict[str, list[str]]]:
    def rows(*tables: str) -> list[dict[str, str]]:
        return [row for table in tables for row in read_rows(data / f"{table}.csv")]

    desktop = [row for row in rows("desktop/cases") if row["engine"] == "llama.cpp"] + rows("desktop/passes")
    servers = rows("published/speedups", "serving/cases", "serving/steps", "rigs/serving")
    logs = rows("serving/kv_capacity")
    return {
        "acceptance": _acceptance(data, rows("published/acceptance", "serving/cases", "desktop/cases")),
        "overheads": {"servers": [*_STEP_TIMINGS, *_projects(servers)], "llama.cpp": _projects(desktop)},
        "memory": {
            engine: _projects(row for row in logs if row["engine"] == engine)
            for engine in sorted({row["engine"] for row in logs})
        },
    }


def _acceptance(data: Path, rows: list[dict[str, str]]) -> dict[str, list[str]]:
    """For each method, and each family that has a curve of its own. A thread or a post is named too."""
    urls = {(source_of(row["source_url"]), METHODS.get(row["method"])): row["source_url"] for row in rows}
    names = defaultdict(
        set, {"medusa": {_project(url) for key, url in urls.items() if key[1] is Method.MEDUSA}}
    )
    for series in read_series(data):
        name = _project(urls[series.source, series.method])
        if " " in series.source and name != series.source:
            name += f" ({series.source.split(' ', 1)[1]})"
        names[series.method].add(name)
        if (series.method, series.family) in TYPICAL.by_family:
            names[f"{series.method} {series.family}"].add(name)
    return {key: sorted(found, key=str.lower) for key, found in sorted(names.items())}


def _projects(rows: Iterable[dict[str, str]]) -> list[str]:
    return sorted({_project(row["source_url"]) for row in rows}, key=str.lower)


def _project(url: str) -> str:
    owner, name = url.split("#")[0].split("/")[3:5]
    return f"arXiv {name}" if owner == "abs" else f"{owner}/{name}"


if __name__ == "__main__":
    NAMES.write_text(json.dumps(source_names(data_folder())) + "\n", encoding="utf-8")
