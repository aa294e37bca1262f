"""Parse JSON and YAML as people write them. Limits on size and depth keep a hostile file from stalling us."""

import ast
import json
import re
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import yaml

from specplan.core.errors import SpecplanError

MAX_DEPTH = 64
MAX_YAML_CHARACTERS = 2**20
MAX_YAML_VALUES = 200_000
"""Counted with aliases expanded."""
_MAX_RELAXED_CHARACTERS = 2**19
"""The JSON5 parser is pure Python and reads about 100 kB a second, which is too slow for larger text."""

_JSON_START = re.compile(r"(?:\s++|(?://|#)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z))*+[\[{]")
# A terminal's colour code, also as JSON, Python, `cat -v` and syslog spell its escape.
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\^\[|#033)\[[0-9;]*[A-Za-z]")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(unwrapped(text)))


def unwrapped(text: str) -> str:
    """`text` without a byte-order mark, or the fence of the Markdown block that it was pasted from."""
    text = text.lstrip("\ufeff")
    fence = re.match(r"(\s*+)```\w*", text)
    return fence[1] + text[fence.end() :].rstrip().removesuffix("```") if fence else text


def parse_value(text: str, source: str) -> Any:
    """The value in `text`. JSON may also be JSON5, have # comments, or be a printed Python dict."""
    text = unwrapped(text)
    try:
        if looks_like_json(text):
            return _parse_json(text, source)
        return _parse_yaml(text, source)
    except RecursionError:
        raise _too_deep(source) from None
    except (ValueError, LookupError, TypeError) as error:  # a number too long to convert, or a wrong YAML tag
        raise SpecplanError(
            f"{source} has a value that cannot be read ({str(error)[:60]}). Correct it."
        ) from None


def _parse_json(text: str, source: str) -> Any:
    unique = partial(_unique, source=source)
    try:
        value = json.loads(text, object_pairs_hook=unique, strict=False)
    except json.JSONDecodeError as error:
        cut_short = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        if cut_short or len(text) > _MAX_RELAXED_CHARACTERS:
            raise _invalid_json(text, source, error.lineno, error.colno) from None
        value = _parse_relaxed_json(text, source)
    _check_depth(value, source)
    return value


def _parse_relaxed_json(text: str, source: str) -> Any:
    if re.search(r"^[\s\[]*\{\s*'|\b(True|False|None)\b", text):  # Python's parser is 100 times as fast
        with (
            suppress(ValueError, SyntaxError, TypeError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            tree = ast.parse(text.strip(), mode="eval")
            for node in ast.walk(tree):
                if isinstance(node, ast.Dict):
                    _require_unique(node, source)
            return json.loads(json.dumps(ast.literal_eval(tree)))
    import json5

    try:
        value = json5.loads(text, object_pairs_hook=partial(_unique, source=source), strict=False)
        return json.loads(json.dumps(value))  # joins escaped surrogate pairs
    except ValueError as error:
        place = re.search(r":(\d+) Unexpected .* at column (\d+)", str(error), re.DOTALL)
        if place is None:
            raise
    line, column = int(place[1]), int(place[2])
    # YAML reads {gpu: h100}, and JSON with # comments. It gets no other JSON, as it lets slips pass.
    is_yaml = "#" in text.split("\n")[line - 1][:column][-2:] or re.match(r"[\s\[{]+\w+ *:", text)
    if is_yaml and not re.search(r"(?m)^[^#\n]*\s/[/*]\s", text):  # it would take such a comment for a value
        return _parse_yaml(text.expandtabs(), source)
    raise _invalid_json(text, source, line, column)


def _require_unique(node: ast.Dict, source: str) -> None:
    keys = [getattr(key, "value", None) for key in node.keys]
    if len(set(keys)) < len(keys):
        _unique(list(zip(map(str, keys), map(ast.dump, node.values), strict=True)), source)


def _invalid_json(text: str, source: str, line: int, column: int) -> SpecplanError:
    if not text.rstrip().endswith(("}", "]")):
        remedy = "The file ends early: save or download it again."
    elif re.search("[\u201c\u201d]", text.split("\n")[line - 1]):
        remedy = 'Replace the curly quotes with plain ones (").'
    elif len(text) > _MAX_RELAXED_CHARACTERS:
        remedy = "Correct it there. A file this large must be strict JSON, with no comment or trailing comma."
    else:
        remedy = "Correct it there."
    return SpecplanError(f"{source} is not valid JSON at line {line}, column {column}. {remedy}")


def _check_depth(value: Any, source: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise _too_deep(source)


def _too_deep(source: str) -> SpecplanError:
    return SpecplanError(f"{source} is nested over {MAX_DEPTH} deep. Check that it is the right file.")


def _unique(pairs: list[tuple[str, Any]], source: str) -> dict[str, Any]:
    """Refuse a key that is given twice with different values. Parsers would silently keep the last."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if value != mapping[key]:
                raise SpecplanError(f"{source} gives {key} twice, with different values. Keep one.")
    return mapping


_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_LOADER):  # type: ignore[misc]
    """Reads YAML without its surprises: keys and dates stay text, 1e12 is a number, and 0128 is not octal."""

    source = ""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        own = sum(key.tag != "tag:yaml.org,2002:merge" for key, _ in node.value)
        self.flatten_mapping(node)  # puts merged keys first
        pairs = [(str(key.value), self.construct_object(value, deep=True)) for key, value in node.value]
        merged = len(pairs) - own
        return dict(pairs[:merged]) | _unique(pairs[merged:], self.source)

    def construct_integer(self, node: yaml.ScalarNode) -> Any:
        text = node.value.replace("_", "")
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else node.value


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def _parse_yaml(text: str, source: str) -> Any:
    if len(text) > MAX_YAML_CHARACTERS:
        raise SpecplanError(
            f"{source} is not JSON, and is over the limit of {MAX_YAML_CHARACTERS // 2**20} MiB for YAML. "
            "Check that it is the right file."
        )
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(), text.replace("\xa0", " "))
    try:
        _check_yaml_size(text, source)
        loader = _Loader(text)
        loader.source = source
        documents = []
        while loader.check_data():
            documents.append(loader.get_data())
    except yaml.YAMLError as error:
        raise _invalid_yaml(error, source) from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise SpecplanError(f"{source} holds {len(documents)} YAML documents. Keep one in each file.")
    return documents[0] if documents else None


def compose_yaml(text: str, source: str) -> list[yaml.Node]:
    """Each document's nodes, which know their places in `text`."""
    try:
        _check_yaml_size(text, source)
        return list(yaml.compose_all(text, _LOADER))
    except yaml.YAMLError as error:
        raise _invalid_yaml(error, source) from None


def _invalid_yaml(error: yaml.YAMLError, source: str) -> SpecplanError:
    mark = getattr(error, "problem_mark", None)
    place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    reason = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
    return SpecplanError(f"{source} is not valid YAML{place} ({reason}). Correct it there.")


def _check_yaml_size(text: str, source: str) -> None:
    """Measure the document from the parser's events, before anything is built from it."""
    values = 0
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            sizes[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor never ends
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = values - start
        if len(open_nodes) > MAX_DEPTH:
            raise _too_deep(source)
        if values > MAX_YAML_VALUES:
            raise SpecplanError(
                f"{source} has over {MAX_YAML_VALUES:,} values once its aliases are expanded. Simplify it."
            )
