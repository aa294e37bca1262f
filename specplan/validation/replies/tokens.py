"""A logged reply as the tokens that the target read and wrote. It needs neither torch nor transformers."""

import json
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import Tokenizer

from specplan.core.errors import SpecplanError, summary
from specplan.core.files import at_home, read_mapping, read_text
from specplan.core.inline_config import InlineConfig
from specplan.models.sources import hub_gguf, hub_reference
from specplan.validation.prompt_layouts import Message
from specplan.validation.prompts import Prompt
from specplan.validation.replies.layouts import Reply

Ints = NDArray[np.int64]

_MARK = "Zq9markZq9"
"""Put in a message to find its place in a template's output."""
_PIECE = re.compile(r"<[^<>\s]{1,40}>|\w+|.", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"<(\w*:?think\w*)>\s*$")
_EMPTY_THOUGHT = re.compile(r"\s*(<\w*:?think\w*>)?\s*</\w*:?think\w*>\s*")


class Tokens(NamedTuple):
    ids: Ints
    """The prompt's, then the reply's."""
    start: int
    """Where the reply begins."""


def tokenizer_folder(location: str) -> Path | None:
    """The folder of a model that has a tokenizer.json. Only a hub id's small files are downloaded."""
    if isinstance(location, InlineConfig) or hub_gguf(location):
        return None
    path = at_home(location)
    if reference := hub_reference(location):
        from specplan.models.hub import download_folder

        path = download_folder(*reference)
    folder = path.parent if path.name in ("config.json", "tokenizer.json") else path
    return folder if (folder / "tokenizer.json").is_file() else None


class ChatFormat:
    """A model's tokenizer and chat template. The template runs in Jinja's sandbox, and sees only JSON."""

    def __init__(self, folder: Path) -> None:
        self.faults: Counter[str] = Counter()
        """Replies that could not be written as the target wrote them, by kind."""
        self.refusal = ""
        """What the template last said. It may quote a conversation, so it stays out of the report."""
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
            config |= read_mapping(folder / name) if (folder / name).is_file() else {}
        source = config.get("chat_template") or ""
        if (folder / "chat_template.jinja").is_file():
            source = read_text(folder / "chat_template.jinja")
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            named = source if isinstance(source, list) else [{"name": "default", "template": source}]
            sources = {one["name"]: one["template"] for one in named if one["template"]}
            self._templates = {name: _compiled(text) for name, text in sources.items()}
        except Exception as error:  # tokenizers raises a bare Exception
            raise SpecplanError(
                f"Cannot load the tokenizer and chat template in {folder}: {summary(error)} Check that its "
                "files are whole."
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.source = "".join(sources.values())
        self._special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        added = self._tokenizer.get_added_tokens_decoder().values()
        used = self.source + "".join(map(str, self._special.values()))
        marks = [one.content for one in added if one.special and not one.lstrip and one.content in used]
        self._marks = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")
        self._piece = cache(self._encode)  # system prompts, tools and earlier turns come again and again
        self._ending = ""
        with suppress(Exception):
            turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
            self._ending = self._render(Prompt(turns), {}).partition(_MARK)[2]

    def tokens(self, reply: Reply) -> Tokens | None:
        """None if the template refuses the conversation."""
        if reply.raw or not self._templates:
            message = reply.message
            prompt = reply.prompt.text + ("" if reply.raw else "\n\n")
            text = Prompt([message]).text if message.get("tool_calls") else message["content"]
            text = _thought(message.get("reasoning_content"), prompt) + text
            before = np.array(self._tokenizer.encode(prompt).ids, np.int64)
            return Tokens(np.concatenate([before, self._encode(text)]), len(before))
        try:
            prompt, text = self._texts(reply)
        except Exception as error:  # a template can raise anything
            self.faults["refused"] += 1
            self.refusal = summary(error)
            return None
        before, whole = self._ids(prompt), self._ids(prompt + text)
        if not np.array_equal(whole[: len(before)], before):  # a token spans the two
            whole = np.concatenate([before, self._ids(text)])
        return Tokens(whole, len(before))

    def _encode(self, text: str) -> Ints:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

    def _ids(self, text: str) -> Ints:
        """No token spans the start of a special one, so the text is cut there."""
        cuts = [0, *(found.start() for found in self._marks.finditer(text)), len(text)]
        return np.concatenate([self._piece(text[start:stop]) for start, stop in pairwise(cuts)])

    def _render(self, prompt: Prompt, options: dict[str, Any], *, asks: bool = False) -> str:
        template = self._templates.get("tool_use" if prompt.tools else "") or self._templates["default"]
        names = options | self._special | {"tools": prompt.tools or None, "add_generation_prompt": asks}
        try:
            return str(template.render(names | {"messages": self._named(prompt.template_messages)}))
        except TypeError:  # some templates take a call's arguments as text
            return str(template.render(names | {"messages": self._named(prompt.messages)}))

    def _named(self, messages: list[Message]) -> list[Message]:
        """With the names that this template may have for things."""
        named = [dict(message) for message in messages]
        for message in named:
            if message["role"] == "developer" and "developer" not in self.source:
                message["role"] = "system"
            if thought := message.get("reasoning_content"):
                message |= {"thinking": thought, "reasoning": thought}
        return named

    def _texts(self, reply: Reply) -> tuple[str, str]:
        """The prompt, and the reply with its reasoning, its calls and its stop token."""
        message, options = dict(reply.message), reply.template_options
        if not message.get("reasoning_content") and "</think>" in message["content"]:
            inline, _, content = message["content"].partition("</think>")
            message |= {"reasoning_content": inline.replace("<think>", "", 1), "content": content.lstrip()}
        thought = message.get("reasoning_content", "").strip()
        if not thought and "thinking" in self.source:  # an empty thought then belongs to the prompt
            options = {"enable_thinking": False, "thinking": False} | options
        elif thought:
            options = {"enable_thinking": True, "thinking": True} | options
        messages = reply.prompt.messages
        prompt, text = self._split(messages, message, reply.prompt.tools, options)
        opened = self._render(reply.prompt, options, asks=True) if thought and thought not in text else None
        if opened is not None:  # the template has no place for reasoning, or drops it
            empty = _EMPTY_THOUGHT.match(text)
            prompt, text = opened, _thought(thought, opened) + text[empty.end() if empty else 0 :]
        ending = self._ending if text.endswith(self._ending) else ""
        text = text.removesuffix(ending) if ending else text.rstrip()
        calls = [one.get("function", one) for one in message.get("tool_calls", ()) if isinstance(one, dict)]
        if any(isinstance(call, dict) and str(call.get("name")) not in text for call in calls):
            self.faults["calls"] += 1
            text += "\n".join(json.dumps(call, ensure_ascii=False) for call in calls)
        stop = self._marks.search(ending)
        return prompt, text + (ending[: stop.end()] if stop and not reply.cut_short else "")

    def _split(
        self, messages: list[Message], message: Message, tools: list[Any], options: dict[str, Any]
    ) -> tuple[str, str]:
        """The reply starts where the template's output with it parts from that without it."""

        def both(history: list[Message]) -> tuple[str, str]:
            asked = self._render(Prompt(history, None, tools), options, asks=True)
            return asked, self._render(Prompt([*history, message], None, tools), options)

        prompt, whole = both(messages)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The history may be written otherwise once it has a reply, so only what follows it is compared.
        marked = messages[-1] | {"content": messages[-1]["content"].rstrip() + _MARK}
        asked, answered = (text.rpartition(_MARK)[2] for text in both([*messages[:-1], marked]))
        pairs = zip(*((found[0] for found in _PIECE.finditer(text)) for text in (asked, answered)))  # noqa: B905
        same = sum(len(piece) for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return prompt.removesuffix(asked[same:]), answered[same:]


def _thought(thought: str | None, prompt: str) -> str:
    if not thought:
        return ""
    opened = _OPEN_THOUGHT.search(prompt[-40:])
    return f"{thought}\n</{opened[1]}>\n\n" if opened else f"<think>\n{thought}\n</think>\n\n"


def _compiled(source: str) -> Any:
    """With the names and the settings that transformers gives a chat template."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: f"{datetime.now():{form}}"}
    # A generation block only marks tokens for training.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))
