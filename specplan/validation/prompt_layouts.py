"""One row of a dataset or batch file as chat messages, with a list of whatever had to be left out."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_WRAPPERS = (
    *("body", "request", "params", "modelinput", "row", "request_body", "requestbody"),
    *("proxy_server_request", "input", "inputs", "inputbodyjson", "kwargs", "attributes", "payload"),
)
_MESSAGE_LISTS = (
    *("messages", "conversations", "conversation", "conversation_a", "dialog", "contents"),
    "gen_ai.input.messages",
)
_CHAT_KEYS = (*_MESSAGE_LISTS, "prompt", "turns", "input", "question", "chosen")
_QUESTION_KEYS = (
    *("prompt", "turns", "question", "instruction", "query", "problem", "problem_statement"),
    *("question_content", "text_input", "user", "input", "inputs", "text", "content"),
    *("texts", "ctx", "data"),
)
_CONTEXT_KEYS = ("context", "contexts", "document", "documents", "passage", "passages", "article", "story")
_SYSTEM_KEYS = ("system", "system_prompt", "instructions", "systeminstruction", "system_instruction")
_CHOICE_KEYS = ("choices", "options", "endings")
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL_CALLS = ("tool_use", "function_call", "tool_call")
_TOOL_RESULTS = ("tool_result", "function_call_output", "tool_call_response")
_TOOL_PARTS = {
    "functioncall": "tool_use",
    "tooluse": "tool_use",
    "functionresponse": "tool_result",
    "toolresult": "tool_result",
}
"""Gemini and Bedrock name a part by its only key."""
_ROLES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"),
    "tool": ("observation", "function_response"),
}
_NOT_PROMPT = re.compile(
    r"answer|output|response|solution|target|label|complet|chosen|rejected|reference|summar|highlights|test"
    r"|explanation|rationale|patch|category|subject|domain|dataset|topic|language|(?:\b|_)(?:time|date)"
)
"""Fields that hold the expected reply, or describe the row."""
_SHAPES_THE_REPLY = ("tool_choice", "response_format", "suffix", "chat_template_kwargs")
_LATER_TURNS = "a user's later turns"
_MEDIA = re.compile(r"(image|audio|video)s?(_url|_path)?")
_GEMINI_PART = re.compile(r"(?i)(file|inline)_?data")


class Row:
    """Reads a row. Each field that is used is taken out, so that what remains is what was left out."""

    def __init__(self, item: str | list[Any] | dict[str, Any]) -> None:
        self.left_out: set[str] = set()
        self.answer: list[Message] = []
        """The assistant's last turn, where a conversation ends with one. `messages` stops before it."""
        self.fields = unwrapped_row(item)
        system = self._text(self._take(_SYSTEM_KEYS))
        tools = self._list(self._take(("tools", "functions", "function")))
        self.tools = [_tool(one) for tool in tools for one in _declarations(tool)]
        context = [self._text(self._take([key])) for key in _CONTEXT_KEYS]
        is_reply = _role(self.fields.get("role")) == "assistant"  # as in OpenAssistant's rows
        messages = [] if is_reply else self._chat() or self._question()
        self.messages = _with_context(messages, [text for text in context if text])
        if system and self.messages:
            self.messages.insert(0, {"role": "system", "content": system})
        self.category = self.fields.get("category")
        for key, value in self.fields.items():
            if isinstance(value, str) and any(value.strip() in one["content"] for one in self.messages):
                continue
            unsent = key in (*_SHAPES_THE_REPLY, *_QUESTION_KEYS) or _MEDIA.fullmatch(key)
            if value and (unsent or (_is_prose(value) and not _NOT_PROMPT.search(key))):
                self.left_out.add(f"the field {key}")

    def _take(self, keys: tuple[str, ...] | list[str]) -> Any:
        return next((self.fields.pop(key) for key in keys if self.fields.get(key)), None)

    def _list(self, value: Any) -> list[Any]:
        value = decoded(value)
        if value and not isinstance(value, list):
            self.left_out.add("tools that are not a JSON list")
        return value if isinstance(value, list) else []

    def _text(self, value: Any) -> str:
        """The text of a field or of a message's content, which may be a list of parts."""
        if isinstance(value, list):
            separator = "" if all(isinstance(part, dict) and "type" in part for part in value) else "\n\n"
            return separator.join(filter(None, map(self._text, value)))
        if not isinstance(value, dict):
            return "" if value is None else str(value)
        kind = value.get("type") or next((key for key in value if _GEMINI_PART.fullmatch(key)), None)
        if kind == "text" and "text" not in value:  # as OpenTelemetry has it
            return self._text(value.get("content"))
        if kind and "text" not in value:
            self.left_out.add(f"content of type {kind}")
            return ""
        return self._text(value["text"] if kind else list(value.values()))

    def _chat(self) -> list[Message]:
        """The turns up to the last one that asks for a reply."""
        for key in _CHAT_KEYS:
            turns = decoded(self.fields.get(key))
            if isinstance(turns, list) and turns and isinstance(turns[0], list):  # BFCL has a list per turn
                if turns[1:]:
                    self.left_out.add(_LATER_TURNS)
                turns = turns[0]
            if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
                del self.fields[key]
                messages = self.read_turns(turns)
                if messages and messages[-1]["role"] == "assistant":
                    self.answer = [messages.pop()]
                return messages if any(message["role"] != "system" for message in messages) else []
        return []

    def read_turns(self, turns: list[dict[str, Any]]) -> list[Message]:
        """Some APIs list a reply's reasoning, its text and each call apart. They become one message."""
        messages: list[Message] = []
        for message in (message for turn in turns for message in self._messages(turn)):
            if messages and message["role"] == messages[-1]["role"] == "assistant":
                for key, value in message.items():
                    if (before := messages[-1].get(key)) and key in ("content", "reasoning_content"):
                        value = "\n\n".join(filter(None, (before, value)))
                    elif key == "tool_calls" and before:
                        value = before + value
                    messages[-1][key] = value
            else:
                messages.append(message)
        return messages

    def _messages(self, turn: dict[str, Any]) -> list[Message]:
        speaker = turn.get("role", turn.get("from"))
        if speaker is None and (pair := [key for key in turn if _role(key) in ("user", "assistant")]):
            return [{"role": _role(key), "content": self._text(turn[key])} for key in pair]
        if apart := self._apart(turn):
            return [apart]
        said = next((turn[k] for k in ("content", "value", "text", "parts") if turn.get(k)), "")
        if isinstance(said, list) and (uses := list(filter(None, map(self._apart, said)))):
            others = [one for one in said if not self._apart(one)]
            rest = self._messages(turn | {"content": others, "parts": None})
            return [*rest, *uses] if uses[0]["role"] == "assistant" else [*uses, *rest]
        content = self._text(said)
        extras = {key: turn[key] for key in _MESSAGE_KEYS if turn.get(key)}
        if not isinstance(extras.get("tool_calls", []), list):
            extras["tool_calls"] = [extras["tool_calls"]]
        if thought := next((turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str)), ""):
            extras["reasoning_content"] = thought
        if speaker is None and not content:
            self.left_out.add(f"turns of type {turn.get('type', 'unknown')}")
            return []
        if not content.strip() and not extras.keys() - {"name"}:
            return []
        return [{"role": _role(speaker or "user"), "content": content, **extras}]

    def _apart(self, part: Any) -> Message | None:
        """Reasoning, a call or its result, from an API that has them as parts, in the chat API's form."""
        if not isinstance(part, dict):
            return None
        for key, value in part.items():
            if (kind := _TOOL_PARTS.get(str(key).lower().replace("_", ""))) and isinstance(value, dict):
                part = part if "role" in part else value | {"type": kind}
        if part.get("type") in (*_TOOL_CALLS, *_TOOL_RESULTS):
            return self._tool_message(part)
        if part.get("type") in _REASONING_KEYS or part.get("thought") is True or "reasoningContent" in part:
            keys = ("thinking", "text", "content", "reasoningContent")  # not `summary`, which is a paraphrase
            thought = next((part[key] for key in keys if part.get(key)), "")
            for key in ("reasoningText", "text"):  # Bedrock nests it
                thought = thought.get(key) if isinstance(thought, dict) else thought
            return {"role": "assistant", "content": "", "reasoning_content": self._text(thought)}
        return None

    def _tool_message(self, use: dict[str, Any]) -> Message:
        call_id = next((use[k] for k in ("call_id", "tool_use_id", "toolUseId", "id") if use.get(k)), None)
        if use["type"] in _TOOL_RESULTS:
            result = next((use[k] for k in ("content", "output", "response", "result") if use.get(k)), "")
            result = json.dumps(result, ensure_ascii=False) if isinstance(result, dict) else result
            return {"role": "tool", "content": self._text(result), "tool_call_id": call_id}
        arguments: Any = next((use[key] for key in ("arguments", "input", "args") if use.get(key)), {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": use.get("name"), "arguments": arguments},
        }
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def _question(self) -> list[Message]:
        fields = self.fields
        question = ""
        for key in _QUESTION_KEYS:
            value = fields.get(key)
            first, *later = value if isinstance(value, list) and value else [value]
            if isinstance(first, str) and first.strip():
                del fields[key]
                question = first
                if later:  # as in MT-Bench, whose later turns follow replies that the file lacks
                    self.left_out.add(_LATER_TURNS)
                break
        parts = [question]
        for key in ("question", "input", "text"):  # beside an instruction, they hold what it is about
            if isinstance(value := fields.get(key), str) and not (question and question in fields.pop(key)):
                parts += [value] if value not in question else []
        choices = self._take(_CHOICE_KEYS) or [
            fields.pop(key) for key in list(fields) if re.fullmatch(r"(choice_|option_)?[a-h]", key)
        ]
        if isinstance(choices, dict):  # ARC lists the labels and the texts apart
            choices = choices.get("text", choices)
        parts.append(
            "\n".join(map(self._text, choices)) if isinstance(choices, list) else self._text(choices)
        )
        text = "\n\n".join(filter(str.strip, parts)) if question else ""
        history = decoded(self._take(["history"]) if question else None)
        earlier = [
            {"role": role, "content": self._text(said)}
            for pair in (history if isinstance(history, list) else [])
            if isinstance(pair, list)
            for role, said in zip(("user", "assistant"), pair, strict=False)
        ]
        if history and not earlier:
            self.left_out.add("the field history")
        return [*earlier, {"role": "user", "content": text}] if text else []


def unwrapped_row(item: str | list[Any] | dict[str, Any]) -> dict[str, Any]:
    """The fields by their names in lower case. A log has the request under a key of its own."""
    if not isinstance(item, dict):
        return {"turns": item}
    fields = {str(key).strip().lower(): value for key, value in item.items()}
    for wrapper in _WRAPPERS:
        if isinstance(inner := decoded(fields.get(wrapper)), dict):
            inner = unwrapped_row(inner)
            is_text = wrapper.startswith("input") and isinstance(fields[wrapper], str)  # may be a question
            if any(map(inner.get, _MESSAGE_LISTS if is_text else (*_CHAT_KEYS, *_QUESTION_KEYS))):
                del fields[wrapper]
                return inner | {key: value for key, value in fields.items() if value or key not in inner}
    return fields


def _with_context(messages: list[Message], context: list[str]) -> list[Message]:
    """The context goes before the first question, unless that quotes it. By itself, it is the prompt."""
    messages = messages or ([{"role": "user", "content": ""}] if context else [])
    for message in messages:
        if message["role"] == "user":
            missing = [text for text in context if not any(text in one["content"] for one in messages)]
            message["content"] = "\n\n".join(filter(None, [*missing, message["content"]]))
            break
    return messages


def _role(speaker: Any) -> str:
    name = str(speaker).strip().lower()
    return next((role for role, names in _ROLES.items() if name in names), name)


def _declarations(tool: Any) -> list[Any]:
    """Gemini lists several functions in one tool."""
    listed = isinstance(tool, dict) and (
        tool.get("functionDeclarations") or tool.get("function_declarations")
    )
    return listed if isinstance(listed, list) else [tool]


def _tool(tool: Any) -> Any:
    """Some datasets list bare functions, which the chat API takes only inside a tool."""
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    names = {"input_schema": "parameters"}
    return {"type": "function", "function": {names.get(k, k): v for k, v in tool.items() if k != "type"}}


def decoded(value: Any) -> Any:
    """Cells and some logs' fields hold lists and objects as JSON. pandas writes them as Python does."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def _is_prose(value: Any) -> bool:
    """Whether a value has a phrase of three words or more, and so is more than a label."""
    if isinstance(value, dict | list):
        return any(map(_is_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (len(value.split(maxsplit=2)) > 2 or len(value) > 80)
