"""Parquet, and JSON arrays too large to hold, as JSON Lines. DuckDB loads only here, and stays offline."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.files import open_binary

_LARGE_BYTES = 16 * 2**20
_QUERIES = {
    "Parquet": "SELECT to_json(row) FROM read_parquet(?, hive_partitioning = false) AS row",
    "JSON": "SELECT json FROM read_json_objects(?, format = 'array', hive_partitioning = false)",
}


def stored_rows(path: Path) -> Iterator[str] | None:
    """A line of JSON for each row, or None if `path` is no such file on a disk."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file can raise)
        return None
    with open_binary(path) as stream:
        head = stream.read(100)
    if head.startswith(b"PAR1"):
        return _lines("Parquet", path)
    is_array = re.match(rb"\s*\[\s*\{", head) and path.stat().st_size > _LARGE_BYTES
    return _lines("JSON", path) if is_array else None


def connect(path: Path) -> Any:
    """A database in memory that can open `path` and nothing else: no other file, address or extension."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    database = duckdb.connect(config={**offline, "threads": 1, "temp_directory": ""})
    database.execute("SET allowed_paths = ?", [[str(path), glob.escape(str(path))]])
    database.execute(
        "SET enable_external_access = false; SET enable_progress_bar = false; SET TimeZone = 'UTC';"
        "SET lock_configuration = true"
    )
    return database


def _lines(kind: str, path: Path) -> Iterator[str]:
    import duckdb

    try:
        with connect(file := path.resolve()) as database:
            database.execute(_QUERIES[kind], [glob.escape(str(file))])
            while rows := database.fetchmany(256):
                yield from (row or "null" for (row,) in rows)
    except duckdb.Error:  # its message may quote a row
        raise SpecplanError(f"{path} is not a whole, valid {kind} file. Save or download it again.") from None
