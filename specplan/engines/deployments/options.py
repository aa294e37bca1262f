"""A server's options as its engine would take them: from variables, a config file and the command line."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.deployments.nodes import Node, documents
from specplan.engines.deployments.text import UNKNOWN, Edit, Text, Word
from specplan.engines.flag_table import FlagTable, switch
from specplan.engines.table import get_engine

_SWITCH = r"--(enable|disable|no|trust|enforce|use|skip|allow|is)-.*(?<!-endpoints)"
_HARMLESS = (
    r"-(t|tb|a|b|n|s|mg)|--([\w-]+-)?(host|port|key|token|name|names|alias|dir|path|file|parser|template|seed|level"
    r"|threads|timeout|format|addr|address|rank|temp|kwargs|endpoint|policy|origins|batch-size|block-size|penalty)"
    r"|--(top|min)-[kp]|--override-generation-config|--tokenizer|--swap-space|--n-predict|--threads-\w+"
)
"""Flags that take one value, which does not bear on the cost."""


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """One engine's server, as some file starts it."""

    engine: EngineName
    program: Sequence[Word]
    arguments: Sequence[Word]
    environment: Mapping[str, Word] = field(default_factory=dict)
    """A word's slot, if it has one, holds the whole assignment."""
    keys: Sequence["Option"] = ()
    """Options that a chart or an operator makes from its own keys."""
    config: Node | None = None
    """A config file that was given by itself."""
    read_file: Callable[[str], Text | None] = lambda _: None
    add_arguments: Callable[[Sequence[Sequence[str]]], Edit] | None = None
    """For a server with no argument that others could follow."""
    add_variable: Callable[[str, str], Edit] | None = None

    @property
    def table(self) -> FlagTable:
        table = get_engine(self.engine).flags
        assert table
        return table


class Option(NamedTuple):
    path: str
    """As the table spells it, with a dot before each key."""
    value: Text | None
    """None for a switch."""
    where: str
    words: Sequence[Word] = ()
    """On the command line: the flag and its values."""
    node: Node | None = None
    """In YAML or JSON: its value."""
    parent: "Option | None" = None
    """The option whose JSON holds it."""
    children: Node | None = None
    """For one that holds JSON, or is a mapping."""


class Options(NamedTuple):
    found: list[Option]
    """In rising order of precedence."""
    config: Node | None
    unread: list[Word]
    """Those that are no flag and no flag's value."""


def read_options(server: Invocation) -> Options:
    table = server.table
    variables = [
        Option(f"${name}", word.text, f"{word.text.place} {name}".strip(), [word])
        for name, word in server.environment.items()
        if table.key(f"${name}") and word.value
    ]
    flags, unread = _split(server.arguments, table)
    config = server.config
    for option in flags:
        if table.key(option.path) == "config" and option.value:
            config = next(iter(documents(named_file(server, option), option.value.shown)), None)
    in_file = list(_in_mapping(config, "--", table, None)) if config is not None else []
    found = [one for option in (*server.keys, *flags) for one in _with_keys(option, table)]
    return Options([*variables, *in_file, *found], config, unread)


def named_file(server: Invocation, option: Option) -> Text:
    assert option.value
    text = None if option.value.unresolved else server.read_file(option.value.value)
    if text is None:
        raise SpecplanError(
            f"{option.where} names {option.value.shown}, which holds more of the server's settings and is "
            "not here. Put a copy of it beside the file that names it."
        )
    return text


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[a-zA-Z][\w.+-]*(=|$)", word))


def _split(words: Sequence[Word], table: FlagTable) -> tuple[list[Option], list[Word]]:
    options: list[Option] = []
    unread, at = [], 0
    while at < len(words):
        word, at = words[at], at + 1
        if not is_flag(word.value):
            named = any(table.key(one.path) == "model" for one in options)
            if table.takes_operand and not named and not re.match(r"\s*-", word.value):
                options.append(Option("--model", word.text, word.text.place or "the model", [word]))
            elif word.value:
                unread.append(word)
            continue
        name, equals, _ = re.sub(r"^-O(?=\d$)", "-O=", word.value).partition("=")
        path, where = table.path(name), f"{word.text.place} {name}".strip()
        taken = [] if equals else list(_values(path, words[at:], table))
        at += len(taken)
        value = Text.joined(part for one in taken for part in (Text.of(" "), one.text))[1:] if taken else None
        if equals:
            value = word.text[word.value.find("=") + 1 or 2 :]
        elif not table.key(path) and table.key(
            positive := re.sub("^--no-|^-no-", lambda no: no[0][:-3], path)
        ):
            path, value = positive, Text.of("false")
        options.append(Option(path, value, where, [word, *taken]))
    return options, unread


def _values(path: str, following: Sequence[Word], table: FlagTable) -> Iterator[Word]:
    """The words that a flag takes. A variable with no value may hold more flags, so few flags take one."""
    key = table.key(path)
    known = key is not None or path in table.groups or "." in path
    if (key and table.flags[key].read is switch) or (not known and re.fullmatch(_SWITCH, path)):
        return
    for index, word in enumerate(following):
        if is_flag(word.value) or re.match(r"\s*--[a-z]", word.value):
            return
        whole = re.fullmatch(f"{UNKNOWN}[^{UNKNOWN}]*{UNKNOWN}", word.value)
        if whole and (index or not (known or re.fullmatch(_HARMLESS, path) or word.quoted)):
            return
        if (
            index
            and (known or re.fullmatch(_HARMLESS, path))
            and not re.search("sizes|name|key|lora|origins", path)
        ):
            return
        yield word


def _with_keys(option: Option, table: FlagTable) -> Iterator[Option]:
    """An option, and the keys of its JSON."""
    if option.path not in table.groups or not option.value or option.value.value.isdigit():
        yield option
        return
    try:
        is_object = isinstance(json.loads(re.sub(f"{UNKNOWN}.*?{UNKNOWN}", "0", option.value.value)), dict)
    except (ValueError, RecursionError):
        is_object = False
    if not is_object:
        name = option.value.unresolved
        raise SpecplanError(
            f"{option.where} {no_value(name)}"
            if name
            else f"{option.where} is not valid JSON. Check its quotes."
        )
    node = documents(option.value, option.where)[0]
    yield (option := option._replace(children=node))
    yield from _in_mapping(node, f"{option.path}.", table, option)


def _in_mapping(mapping: Node, prefix: str, table: FlagTable, parent: Option | None) -> Iterator[Option]:
    for name, node in mapping.entries.items():
        path, data = table.path(prefix + name), node.data
        option = Option(path, node.text, f"{node.place} {name}".strip(), node=node, parent=parent)
        if isinstance(data, dict) and path in table.groups:
            yield (option := option._replace(value=None, children=node))
            yield from _in_mapping(node, f"{path}.", table, option)
        elif not isinstance(data, str):
            yield option._replace(value=Text.of(json.dumps(data, ensure_ascii=False)))
        elif node:
            yield from _with_keys(option, table)
        elif path in table.groups:
            yield option


def no_value(variable: str) -> str:
    if not re.fullmatch(r"\w+", variable):
        return f"is the output of {variable}, and specplan runs nothing."
    return f"depends on ${variable}, which the file does not settle. Add --deployment {variable}=VALUE."
