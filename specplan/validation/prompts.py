"""Prompts: the built-in set, and users' text and JSONL files."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specplan.core.errors import SpecplanError
from specplan.core.files import read_text

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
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
    path = _BUILT_IN if location is None else Path(location).expanduser()
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise SpecplanError(f"{path} holds no prompts. Put one on each line, as text or as JSON.")
    if isinstance(whole := _json_or_none(text), list) and whole:
        return [_from_json(item, f"{path}, item {number}") for number, item in enumerate(whole, 1)]
    if isinstance(whole, dict):
        return [_from_json(whole, str(path))]
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or isinstance(_json_or_none(lines[0][1]), dict):
        return [_from_json(_json_or_none(line), f"{path}, line {number}") for number, line in lines]
    return [Prompt([{"role": "user", "content": line}]) for _, line in lines]


def split_prompts(prompts: Sequence[Prompt], timed: int) -> tuple[list[Prompt], list[Prompt]]:
    """At most `timed` prompts to time and the rest, with the categories spread evenly over both."""
    by_category: defaultdict[str | None, list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        by_category[prompt.category].append(index)
    depth = {index: rank for indices in by_category.values() for rank, index in enumerate(indices)}
    order = [prompts[index] for index in sorted(depth, key=lambda index: (depth[index], index))]
    return order[:timed], order[timed:]


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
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
    return Prompt(messages, None if category is None else str(category))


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
        role = str(turn.get("role", turn.get("from", "user")))
        content = turn.get("content", turn.get("value"))
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
        if isinstance(content, str) and content.strip():
            messages.append({"role": _ROLES.get(role, role), "content": content})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages
