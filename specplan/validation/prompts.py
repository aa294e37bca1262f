"""Prompts: the built-in set, and users' text, JSON and CSV files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.notes import Notes
from specplan.core.samples import read_sample
from specplan.core.syntax import parse_value, unwrapped
from specplan.core.tables import split_table
from specplan.validation.prompt_layouts import Message, Row

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_YAML_SUFFIXES = (".yaml", ".yml")
_TABLE_SUFFIXES = (".csv", ".tsv")
# After any comments: a bracket alone on its line, or a whole line of JSON with a quoted key or item.
_JSON_START = re.compile(
    r"""(?m)(?:\s++|(?:#|//).*+)*+(?:[\[{ ]++$|(?:\{|\[ *\{?) *["'].*[}\]],?\s*(?://.*)?$)"""
)
_LIST_KEYS = (
    *("prompts", "data", "rows", "examples", "instances", "requests", "questions", "train", "test"),
    *("logs", "results"),
)


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: list[Message]
    """As the chat API takes them: a `role` and a `content`, and any tool calls or the id of one."""
    category: str | None = None
    tools: list[Any] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a model with no chat template. Tools and their calls are written as JSON."""
        parts: list[Any] = [self.tools]
        for message in self.messages:
            parts += [message["content"], message.get("tool_calls") or message.get("function_call")]
        return "\n\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part)

    @property
    def template_messages(self) -> list[Message]:
        """For a chat template, which takes a call's arguments as an object where the API has JSON text."""
        messages = deepcopy(self.messages)
        for message in messages:
            for call in message.get("tool_calls", ()):
                with suppress(LookupError, TypeError, ValueError):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return messages

    @property
    def chat_fields(self) -> dict[str, Any]:
        """Its part of a request to the chat API."""
        return {"messages": self.messages} | ({"tools": self.tools} if self.tools else {})


def read_prompts(location: str | None, notes: Notes | None = None) -> list[Prompt]:
    """The prompts in a file, or the built-in ones for None. `notes` is told of whatever was left out."""
    path = _BUILT_IN if location is None else Path(location)
    notes = notes or Notes()
    text = read_sample(path, notes)
    items = read_items(text, path)
    if items is None:
        return [Prompt([{"role": "user", "content": line}]) for _, line in _lines(text)]
    if not items:
        raise SpecplanError(f"{path} holds no prompts. Put one on each line, as text or as JSON.")
    return _prompts_of(items, path, notes)


def read_items(text: str, path: Path, *, is_log: bool = False) -> list[tuple[str, Any]] | None:
    """The rows of a file, each with its place. None for plain text. A log's broken line is a row of None."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLE_SUFFIXES:
        items = _table_items(unwrapped(text), path)
    elif suffix in _YAML_SUFFIXES:
        items = _listed_items(parse_value(text, str(path)))
    elif suffix in _JSON_SUFFIXES or _JSON_START.match(unwrapped(text)):
        items = _json_items(unwrapped(text), path, is_log)
    else:
        return None
    return [(place, _whole_characters(item)) for place, item in items]


def _prompts_of(items: list[tuple[str, Any]], path: Path, notes: Notes) -> list[Prompt]:
    prompts, skipped = [], []
    left_out: Counter[str] = Counter()
    for place, item in items:
        row = Row(item) if isinstance(item, str | list | dict) else None
        if row and row.messages:
            prompts.append(
                Prompt(row.messages, None if row.category is None else str(row.category), row.tools)
            )
            left_out.update(sorted(row.left_out))
        else:
            skipped.append(place)
    if not prompts:
        first = items[0][1]
        fields = (
            f" (its fields are {', '.join(list(map(str, first))[:12])})" if isinstance(first, dict) else ""
        )
        raise SpecplanError(
            f"{path}, {skipped[0]} has no prompt{fields}, and nor has any other. Name the field or column "
            '"prompt", or give a list of "messages".'
        )
    if skipped:
        notes.warn(
            "skipped-prompts",
            f"Skipped {len(skipped):,} of the {len(items):,} rows in {path}, which have no prompt. "
            f"The first is {skipped[0]}.",
        )
    if left_out:
        parts = ", ".join(f"{what} ({count:,} of {len(prompts):,} rows)" for what, count in left_out.items())
        notes.warn(
            "prompt-parts",
            f'Left out of the prompts in {path}: {parts}. Put whatever the model should see in "messages".',
        )
    return prompts


def split_prompts(prompts: Sequence[Prompt], timed: int) -> tuple[list[Prompt], list[Prompt]]:
    """At most `timed` prompts to time and the rest, with the categories spread evenly over both."""
    by_category: defaultdict[str | None, list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        by_category[prompt.category].append(index)
    depth = {index: rank for indices in by_category.values() for rank, index in enumerate(indices)}
    order = [prompts[index] for index in sorted(depth, key=lambda index: (depth[index], index))]
    return order[:timed], order[timed:]


def _lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _table_items(text: str, path: Path) -> list[tuple[str, Any]]:
    """The rows of a table, whose header names a column of prompts. A title may come before it."""

    def known(cells: list[str]) -> bool:
        return bool(Row(dict.fromkeys(cells, "text")).messages)

    delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    table = split_table(text.split("\n"), known, delimiters)
    header, items = table.header, []
    for number, row in table.rows():
        # A lone column may lack quotes.
        cells = [f"{table.delimiter} ".join(row)] if len(header) == 1 else row
        if any(cells[len(header) :]):
            raise SpecplanError(
                f"{path}, row {number} has more cells than the header. Put its text in double quotes."
            )
        if any(cells):
            items.append((f"row {number}", dict(zip(header, cells, strict=False))))
    return items


def _json_items(text: str, path: Path, is_log: bool) -> list[tuple[str, Any]]:
    """The records of JSON Lines or of one JSON value, each with its place."""
    lines = [(number, line) for number, line in _lines(text) if not re.match(r"#|//|/\*.*\*/$", line)]
    starts_cut = is_log and lines and not lines[0][1].startswith(("{", "[", "/*"))
    if lines and (len(lines) == 1 or (_line_value(lines[0][1]) is None and not starts_cut)):
        return _listed_items(parse_value(text, str(path)))
    items = []
    for number, line in lines:
        if (value := _line_value(line)) is None and not is_log:
            raise SpecplanError(
                f'{path}, line {number} is not a JSON object. Write each line as {{"prompt": "..."}}.'
            )
        items.append((f"line {number}", value))
    return items


def _listed_items(value: Any) -> list[tuple[str, Any]]:
    """A list of rows, an object that holds one, or a single row, which may be a list of messages."""
    if isinstance(value, dict):
        value = next((value[key] for key in _LIST_KEYS if isinstance(value.get(key), list)), value)
    if not isinstance(value, list) or (
        value and all(isinstance(v, dict) and "role" in v and "content" in v for v in value)
    ):
        value = [value]
    return [(f"item {number}", item) for number, item in enumerate(value, 1)]


def _line_value(line: str) -> Any:
    """The object, list or string that a line holds whole, or None."""
    try:
        return parse_value(f"[{line}\n]", "")[0] if line.startswith(("{", "[", '"')) else None
    except SpecplanError:
        return None


def _whole_characters(value: Any) -> Any:
    """JSON can spell half of an emoji, as text that was cut short does, and no tokenizer takes that."""
    if isinstance(value, dict):
        return {key: _whole_characters(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_whole_characters(child) for child in value]
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else value
