"""Check the catalogue against the hub: `python -m scripts.refresh_catalogue [--write] [ID ...]`.

It fetches the config.json of each listed model, or of those named. Without --write it only reports, and exits
with 1 if a row is out of date. If the hub stops answering it exits with 2, and writes nothing.
"""

import argparse
import csv
import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from specplan.core.errors import SpecplanError
from specplan.core.files import write_text
from specplan.core.methods import Method
from specplan.models.architecture import Architecture, Attention, Mlp, generation_of
from specplan.models.catalogue import table
from specplan.models.hub import FAILURES, require_hub
from specplan.models.reader import read_model

Row = dict[str, str]
GONE = "not on the hub"


def _stack_sizes(model: Architecture) -> dict[str, object]:
    main = model.main_attention
    widths = [block.matrices[-1].inputs for block in model.blocks if isinstance(block, Mlp)]
    return {
        "layers": len(model.layers),
        "width": model.hidden_size,
        "heads": main and main.query_heads,
        "kv_heads": main and (main.query_heads if main.value_in_key else main.kv_heads),
        "ffn": None if model.main_experts else max(widths, default=None),
    }


def target_columns(model: Architecture, row: Row) -> dict[str, object]:
    types = dict.fromkeys([*row["types"].split(), generation_of(model.model_type)])
    experts = model.main_experts and model.main_experts.experts
    return _stack_sizes(model) | {"types": " ".join(types), "vocab": model.vocab_size, "experts": experts}


def drafter_columns(model: Architecture, row: Row) -> dict[str, object]:
    spec, listed, main = model.drafter, table.listed_drafter(row), model.main_attention
    found = spec.method if spec else Method.DRAFT_MODEL
    if found is not listed.method and spec and not spec.method_is_guessed:
        raise SpecplanError(f"its config is of {found}, and the row says {listed.method}")
    if not model.layers:
        return {}
    windows = [b.window for layer in model.layers for b in layer if isinstance(b, Attention) and b.window]
    whole = listed.method.traits.weights == "model"
    return _stack_sizes(model) | {
        "backbone": model.model_type if whole else None,
        "format": "speculators" if spec and spec.speculators_layout else None,
        "head_dim": main and not main.value_in_key and main.key_dim,
        "vocab": model.vocab_size if whole else spec and spec.draft_vocab_size,
        "longest": (spec and spec.max_draft_length) or row["longest"],
        "window": max(windows, default=None),
        "windowed": len(windows),
        "positions": model.max_positions,
    }


def refreshed(row: Row, columns: Callable[[Architecture, Row], dict[str, object]], cache: str) -> Row:
    """The row as the hub has it now. A repository that may not be read, or has no config, keeps its sizes."""
    name, present = row["id"], row | ({"niche": ""} if row.get("niche") == GONE else {})
    require_hub(name, None)
    try:
        path = hf_hub_download(name, "config.json", cache_dir=cache)
    except errors.GatedRepoError:
        print(f"{name}: exists, but is gated")
        return present
    except errors.RepositoryNotFoundError:
        print(f"{name}: {GONE}")
        return row | ({"niche": GONE} if "niche" in row else {})
    except errors.RemoteEntryNotFoundError:
        return present
    if row.get("format") == "gguf":  # such a config is the original's
        return present
    try:
        found = columns(read_model(path), row)
    except SpecplanError as error:
        print(f"{name}: left as it is, since {error}")
        return present
    return present | {key: str(value or "") for key, value in found.items()}


def _write(path: Path, rows: list[Row]) -> None:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", help="Check only these.")
    parser.add_argument("--write", action="store_true", help="Bring the tables up to date.")
    given = parser.parse_args(arguments)
    columns = {table.DRAFTERS: drafter_columns, table.TARGETS: target_columns}
    tables = {path: table.read_table(path) for path in columns}
    if unknown := set(given.ids) - {row["id"] for rows in tables.values() for row in rows}:
        parser.error(f"The catalogue does not list {', '.join(sorted(unknown))}. Add its row first.")
    stale = 0
    with tempfile.TemporaryDirectory() as cache:  # the user's own cache would answer for a silent hub
        for path, row in ((path, row) for path, rows in tables.items() for row in rows):
            if given.ids and row["id"] not in given.ids:
                continue
            try:
                new = refreshed(row, columns[path], cache)
            except (SpecplanError, *FAILURES) as error:
                print(f"Stopped at {row['id']}, with nothing written: {error}", file=sys.stderr)
                return 2
            if changes := [
                f"{key} {row[key] or '-'} to {new[key] or '-'}" for key in row if new[key] != row[key]
            ]:
                print(f"{row['id']}: {', '.join(changes)}")
                stale += 1
            row.update(new)
    for path, rows in tables.items() if given.write else ():
        _write(path, rows)
    print(f"Rows {'changed' if given.write else 'out of date'}: {stale}")
    return int(bool(stale) and not given.write)


if __name__ == "__main__":
    sys.exit(main())
