"""One row of a gateway's log or of a dataset, as the replies in it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from specplan.validation.prompt_layouts import Message, Row, decoded, unwrapped_row
from specplan.validation.prompts import Prompt
from specplan.validation.replies.streams import is_stream, joined

_LOG_KEYS = ("response", "response_body", "responsebody", "gen_ai.output.messages", "output", "modeloutput")
_DATASET_KEYS = ("outputs", "completion", "reply", "generation", "generated_text", "answer", "chosen")
"""Beside a whole conversation, these hold its expected answer and not a reply."""
_ENVELOPES = ("body", "outputBodyJson", "output", "response", "message")
_MARKS = {
    "choices",
    "candidates",
    "role",
    "outputBodyJson",
    "object",
    "usage",
    "status_code",
    "done",
    "error",
}
"""Keys of a response. Other JSON is what the model wrote."""
_STREAM = re.compile(r"\s*(?:(?:event|id|retry|):.*\n\s*+)*+data: ?\{")
_RESPONSE = re.compile(r'[\s\[]*\{.{0,300}"(?:choices|candidates|object|role|done)" ?:', re.DOTALL)
"""The start of a response's JSON."""
_PART_TYPES = ("text", "thinking", "tool_use", "reasoning", "function_call")
_FACTS = {
    "model": ("model", "modelversion", "modelid", "model_name", "gen_ai.request.model"),
    "category": ("category",),
    "status": ("status", "status_code", "statuscode"),
    "tokens": ("completion_tokens", "output_tokens", "eval_count", "candidatestokencount", "outputtokens"),
    "thought": ("reasoning_tokens", "thoughtstokencount", "output_reasoning_tokens"),
    "finish": ("finish_reason", "stop_reason", "finishreason", "stopreason", "done_reason"),
}
_FACT_OF = {key: fact for fact, keys in _FACTS.items() for key in keys}


@dataclass(frozen=True, slots=True)
class Reply:
    prompt: Prompt
    message: Message
    template_options: dict[str, Any]
    raw: bool = False
    """It is from the completions API, which applies no chat template."""
    cut_short: bool = False
    """It reached the request's limit, and so has no stop token."""
    logged_tokens: int = 0
    reasoning_tokens: int = 0
    """Both as the server counted them, or 0."""


@dataclass(frozen=True, slots=True)
class Conversation:
    replies: list[Reply]
    model: str | None
    category: str | None
    has_media: bool


def conversation_in(item: Any) -> Conversation | None:
    """A row with a response has one reply, as the rest is history. In any other, each assistant's turn is."""
    if not isinstance(item, list | dict):
        return None
    fields = unwrapped_row(item)
    flat = {key: fields.pop(key) for key in ("choices", "candidates") if _objects(fields.get(key))}
    key = next((key for key in (*_LOG_KEYS, *_DATASET_KEYS) if fields.get(key)), None)
    response = flat or (_opened(fields[key]) if key else None)
    row = Row(fields)
    facts = dict(reversed([*_facts(row.fields), *_facts(response)]))
    turns, raw = _turns(None if row.answer and not flat and key in _DATASET_KEYS else response)
    if not turns and key == "output" and isinstance(response, dict) and not _MARKS & response.keys():
        turns, raw = _turns(json.dumps(response, ensure_ascii=False))  # a tracer parses a reply in JSON
    answer = [one for one in row.read_turns(turns) if one["role"] == "assistant"][-1:]
    failed = not answer and not row.answer and any(key in fields for key in _LOG_KEYS)
    # A response that follows an assistant's turn continues it, or repeats it.
    messages = [*row.messages, *(answer or row.answer)]
    places = [place for place, one in enumerate(messages) if place and one["role"] == "assistant"]
    if failed or 400 <= _count(facts.get("status")) < 600 or not row.messages or not places:
        return None
    options = {"reasoning_effort": fields["reasoning_effort"]} if fields.get("reasoning_effort") else {}
    for holder in (fields.get("extra_body"), fields):
        if isinstance(holder, dict) and isinstance(more := holder.get("chat_template_kwargs"), dict):
            options |= more
    *earlier, last = places[-1:] if answer else places
    replies = [Reply(Prompt(messages[:at], None, row.tools), messages[at], options) for at in earlier]
    replies.append(
        Reply(
            Prompt(messages[:last], None, row.tools),
            messages[last],
            options,
            raw,
            cut_short=str(facts.get("finish")).lower() in ("length", "max_tokens"),
            logged_tokens=0 if earlier or _count(fields.get("n")) > 1 else _count(facts.get("tokens")),
            reasoning_tokens=_count(facts.get("thought")),
        )
    )
    model, category = (None if facts.get(key) is None else str(facts[key]) for key in ("model", "category"))
    has_media = any(what.startswith("content of type") and "thinking" not in what for what in row.left_out)
    return Conversation(replies, model, category, has_media)


def _count(value: Any) -> int:
    whole = str(value).removesuffix(".0")
    return int(whole) if whole.isdecimal() else 0


def _objects(value: Any) -> list[dict[str, Any]]:
    return value if isinstance(value, list) and all(isinstance(one, dict) for one in value) else []


def _facts(value: Any) -> Iterator[tuple[str, Any]]:
    """What a row says about its request, wherever it says it. The outermost comes first."""
    level = [value]
    while level := [one for node in level for one in _objects(node if isinstance(node, list) else [node])]:
        for key, child in (pair for node in level for pair in node.items()):
            if (
                (fact := _FACT_OF.get(str(key).lower()))
                and isinstance(child, str | int | float)
                and child != ""
            ):
                yield fact, child
        said = ("content", "parts", "tool_calls", "arguments", "input", "args", "response_format")
        level = [child for node in level for key, child in node.items() if key not in said]


def _opened(value: Any) -> Any:
    """A response that was logged as text, whole or as the events of a stream. None if it was cut off."""
    if not isinstance(value, str):
        return value
    if _is_response(inner := decoded(value)):
        return inner
    if not _STREAM.match(value) and not (inner is value and _RESPONSE.match(value)):
        return value
    lines = (decoded(line.removeprefix("data:")) for line in value.split("\n"))
    return [event for event in lines if isinstance(event, dict)] or None


def _is_response(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(
        _MARKS & first.keys() or first.get("type") in _PART_TYPES or is_stream([first])
    )


def _turns(response: Any) -> tuple[list[dict[str, Any]], bool]:
    """The assistant's turns in a response of any API, and whether they are a raw completion."""
    if isinstance(response, list) and response:
        first = response[0]
        if not _objects(response):
            return _turns(first)
        if is_stream(response):
            return _turns(joined(response))
        if first.get("type") in ("text", "thinking", "tool_use"):
            return [{"role": "assistant", "content": response}], False
        return [{"role": "assistant"} | turn for turn in response], False
    if not isinstance(response, dict):
        return [{"role": "assistant", "content": response}] if isinstance(response, str) else [], False
    if choices := _objects(response.get("choices")):
        return _turns(choices[0].get("message") or choices[0].get("text"))[0], "message" not in choices[0]
    if candidates := _objects(response.get("candidates")):
        return _turns(candidates[0].get("content"))
    if response.get("error") or response.get("object") == "error":
        return [], False
    if response.keys() & {"role", "content", "parts", "tool_calls", "text"} and not response.get("output"):
        return [response | {"role": "assistant"}], False
    return _turns(next((_opened(response[key]) for key in _ENVELOPES if response.get(key)), None))
