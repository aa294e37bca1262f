"""Prompts: the built-in set, and users' text and JSONL files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.files import read_text
from specplan.core.syntax import parse_value, unwrapped

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".csv", ".tsv", ".yaml", ".yml")
# After any comments: a bracket alone on its line, or a whole line of JSON with a quoted key or item.
_JSON_START = re.compile(
    r"""(?m)(?:\s++|(?:#|//).*+)*+(?:[\[{ ]++$|(?:\{|\[ *\{?) *["'].*[}\]],?\s*(?://.*)?$)"""
)
_TEXT_KEYS = ("prompt", "turns", "text", "question", "instruction", "input", "content")
_CHAT_KEYS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: list[dict[str, str]]
    """Each has a `role` and a `content`."""
    category: str | None = None

    @property
    def text(self) -> str:
        """For a model with no chat template."""
        return "\n\n".join(message["content"] for message in self.messages)


def read_prompts(location: str | None) -> list[Prompt]:
    """The prompts in a file, or the built-in ones for None."""
    path = _BUILT_IN if location is None else Path(location)
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise SpecplanError(
            f"{path} is {suffix[1:].upper()}, whose lines are not prompts. Save them as JSONL, or as a .txt "
            "file with one on each line."
        )
    if suffix in _JSON_SUFFIXES or _JSON_START.match(unwrapped(text)):
        prompts = [_from_json(item, place) for place, item in _json_items(unwrapped(text), path)]
    else:
        prompts = [Prompt([{"role": "user", "content": line}]) for _, line in _lines(text)]
    if not prompts:
        raise SpecplanError(f"{path} holds no prompts. Put one on each line, as text or as JSON.")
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


def _json_items(text: str, path: Path) -> list[tuple[str, Any]]:
    """The records of JSON Lines or of one JSON value, each with its place."""
    lines = [(number, line) for number, line in _lines(text) if not re.match(r"#|//|/\*.*\*/$", line)]
    if not lines or (len(lines) > 1 and _line_value(lines[0][1]) is not None):
        return [(f"{path}, line {number}", _line_value(line)) for number, line in lines]
    whole = parse_value(text, str(path))
    if isinstance(whole, list):
        return [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    return [(str(path), whole)]


def _line_value(line: str) -> Any:
    """The object or string that a line holds whole, or None."""
    try:
        return parse_value(f"[{line}\n]", "")[0] if line.startswith(("{", '"')) else None
    except SpecplanError:
        return None


def _from_json(item: Any, place: str) -> Prompt:
    if isinstance(item, str):
        item = {"prompt": item}
    if not isinstance(item, dict):
        raise SpecplanError(f'{place} is not a JSON object. Write each line as {{"prompt": "..."}}.')
    messages = _chat(item) or _single_turn(item)
    if not messages:
        raise SpecplanError(f'{place} has no prompt. Give it "prompt": "..." or a list of "messages".')
    category = item.get("category")
    whole = [{key: _whole_characters(text) for key, text in message.items()} for message in messages]
    return Prompt(whole, None if category is None else _whole_characters(str(category)))


def _whole_characters(text: str) -> str:
    """JSON can spell half of an emoji, as text that was cut short does, and no tokenizer takes that."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def _single_turn(item: dict[str, Any]) -> list[dict[str, str]]:
    for key in _TEXT_KEYS:
        value = item.get(key)
        text = value[0] if isinstance(value, list) and value else value  # Spec-Bench lists a user's turns
        if isinstance(text, str) and text.strip():
            if key == "instruction" and isinstance(item.get("input"), str):
                text = f"{text}\n\n{item['input']}".strip()
            return [{"role": "user", "content": text}]
    return []


def _chat(item: dict[str, Any]) -> list[dict[str, str]]:
    """OpenAI's or ShareGPT's turns, up to the last one that asks for a reply."""
    turns: list[Any] = next(
        (item[key] for key in (*_CHAT_KEYS, "prompt") if isinstance(item.get(key), list)), []
    )
    messages = []
    for turn in turns:
        if not isinstance(turn, dict):
            return []
        role = str(turn.get("role", turn.get("from", "user"))).strip().lower()
        content = turn.get("content", turn.get("value"))
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
        if isinstance(content, str) and content.strip():
            messages.append({"role": _ROLES.get(role, role), "content": content})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages
