"""The events of a streamed response, as the response that would have come whole."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Event = dict[str, Any]
_Piece = tuple[str, str, Any]
"""Which tool call it is part of, or "" for the message itself; the field; and some of the field's text."""


def is_stream(events: list[Event]) -> bool:
    first = events[0]
    named = str(first.get("type")).startswith(("message_start", "response."))
    return named or bool(first.keys() & {"choices", "candidates", "done"})


def joined(events: list[Event]) -> Any:
    """Only the first choice is kept."""
    if str(events[-1].get("type")).startswith("response."):  # OpenAI's Responses end with the whole
        return events[-1].get("response")
    fields: defaultdict[str, defaultdict[str, str]] = defaultdict(lambda: defaultdict(str))
    for place, event in enumerate(events):
        with suppress(AttributeError, LookupError, TypeError):  # a damaged event
            for call, key, text in _pieces(event, place):
                fields[call][key] += (
                    json.dumps(text, ensure_ascii=False) if isinstance(text, dict) else text or ""
                )
    message = {key: text for key, text in fields.pop("", {}).items() if text}
    calls = [{"id": "call00000", "type": "function", "function": dict(one)} for one in fields.values()]
    return {"choices": [message if "text" in message else {"message": message | {"tool_calls": calls}}]}


def _pieces(event: Event, place: int) -> Iterator[_Piece]:
    for choice in event.get("choices") or ():
        if not choice.get("index"):
            yield from _of_delta(choice.get("delta") or choice.get("message") or choice, "")
    if "done" in event:  # Ollama, which sends each call whole
        generated = {"content": event.get("response"), "thinking": event.get("thinking")}
        yield from _of_delta(event.get("message") or generated, str(place))
    for candidate in event.get("candidates", ())[:1]:  # Gemini
        for index, part in enumerate(candidate["content"]["parts"]):
            yield "", "thinking" if part.get("thought") else "content", part.get("text")
            if call := part.get("functionCall"):
                yield f"{place} {index}", "name", call["name"]
                yield f"{place} {index}", "arguments", call.get("args", {})
    if event.get("type") in ("content_block_start", "content_block_delta"):  # Anthropic
        block = event.get("delta") or event["content_block"]
        yield "", "content", block.get("text")
        yield "", "thinking", block.get("thinking")
        if block["type"] in ("tool_use", "input_json_delta"):
            yield str(event["index"]), "name", block.get("name")
            yield str(event["index"]), "arguments", block.get("partial_json")


def _of_delta(delta: Event, whole_in: str) -> Iterator[_Piece]:
    for key in ("content", "reasoning_content", "reasoning", "thinking", "text"):
        yield "", key, delta.get(key)
    for place, call in enumerate(delta.get("tool_calls") or ()):
        for key in ("name", "arguments"):
            yield f"{whole_in} {call.get('index', place)}", key, call.get("function", {}).get(key)
