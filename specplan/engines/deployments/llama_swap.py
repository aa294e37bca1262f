"""llama-swap's config. Each model's `cmd` is one command over several lines, which no shell reads."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from specplan.engines.deployments.nodes import Node
from specplan.engines.deployments.scripts import in_container
from specplan.engines.deployments.shell import split
from specplan.engines.deployments.sites import Files, Found, Site
from specplan.engines.deployments.text import Text, Word

_COMMENT_OR_MACRO = r"(?m)^[ \t]*#.*|\$\{([\w.-]+)\}"


def in_llama_swap(root: Node, files: Files) -> Iterator[Found]:
    for name, model in root["models"].entries.items():
        macros = {key: Text.of(value) for key, value in files.pinned.items()}
        for key, node in (root["macros"].entries | model["macros"].entries).items():
            macros[key] = _expanded(node.text, macros)
        pairs = ((one, one.value.partition("=")[0]) for one in model["env"].items)
        environment = {key: Word(one.text[len(key) + 1 :], one) for one, key in pairs}
        if words := split(_expanded(model["cmd"].text, macros)):
            yield from in_container(words, [], Site(files=files, name=name, environment=environment))


def _expanded(text: Text, macros: Mapping[str, Text]) -> Text:
    return text.substituted(_COMMENT_OR_MACRO, partial(_meaning, macros))


def _meaning(macros: Mapping[str, Text], match: re.Match[str], whole: Text) -> Text:
    if match[1] is None:
        return whole.read_as(" ")
    return macros[match[1]].through(whole) if match[1] in macros else whole.unknown(match[1])
