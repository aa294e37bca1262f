"""Nested records as the flat rows of a table."""

import json
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]


def flat_rows(records: list[Row]) -> list[Row]:
    """Rows with the same keys, whose values are numbers, text, booleans or None."""
    rows = [dict(_cells("", record)) for record in records]
    keys = dict.fromkeys(key for row in rows for key in row)
    # A record that is null in some rows has its own columns from the others.
    columns = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    return [{key: row.get(key) for key in columns} for row in rows]


def _cells(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A record becomes dotted columns, a range its two ends, and any other list JSON text."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _cells(f"{key}.{name}" if key else name, item)
    elif key.endswith(("_range", "_interval")):
        yield from zip((f"{key}.low", f"{key}.high"), value or (None, None), strict=True)
    else:
        yield key, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
