"""YAML and JSON as they are written, so that a value can be changed, added or removed in its place."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from specplan.core.syntax import compose_yaml
from specplan.engines.deployments.text import Edit, Escape, Slot, Spot, Text, UnpatchableError, Word

_UNITS = {
    '"': r"(?s)\\(?:x..|u....|U........|\n[ \t]*|.)|.",
    "'": r"(?s)''|.",
}
_ESCAPES: dict[str, Escape] = {
    '"': lambda new: json.dumps(new, ensure_ascii=False)[1:-1],
    "'": lambda new: new.replace("'", "''"),
}


def documents(text: Text, source: str) -> list["Node"]:
    return [Node(text, node) for node in compose_yaml(text.value, source)]


@dataclass(frozen=True, eq=False)
class Node:
    """A key that is missing gives an empty node, so that a path can be followed without checks."""

    source: Text
    node: yaml.Node | None
    key: yaml.Node | None = None
    parent: "Node | None" = None

    def __bool__(self) -> bool:
        return self.node is not None and not self.node.tag.endswith(":null")

    def __getitem__(self, path: str | tuple[str, ...]) -> "Node":
        found = self
        for name in (path,) if isinstance(path, str) else path:
            found = found.entries.get(name, Node(self.source, None))
        return found

    @property
    def entries(self) -> dict[str, "Node"]:
        """A mapping's, with those that `<<` merges into it."""
        pairs = self.node.value if isinstance(self.node, yaml.MappingNode) else []
        own = {str(key.value): Node(self.source, value, key, self) for key, value in pairs}
        if merged := own.pop("<<", None):
            for other in merged.items or [merged]:
                own = other.entries | own
        return own

    @property
    def items(self) -> list["Node"]:
        values = self.node.value if isinstance(self.node, yaml.SequenceNode) else []
        return [Node(self.source, value, None, self) for value in values]

    @property
    def value(self) -> str:
        """A scalar's, and otherwise empty."""
        return str(self.node.value) if self and isinstance(self.node, yaml.ScalarNode) else ""

    @property
    def data(self) -> Any:
        """Lists and dicts of text."""
        if isinstance(self.node, yaml.MappingNode):
            return {name: one.data for name, one in self.entries.items()}
        return [one.data for one in self.items] if isinstance(self.node, yaml.SequenceNode) else self.value

    @property
    def place(self) -> str:
        return self.source[self._start : self._start + 1].place

    @property
    def text(self) -> Text:
        """A scalar's value, lined up with what is written."""
        if not (self.node and self.value):
            return Text.of("")
        style, written = self._style, self.source[self.node.start_mark.index : self._end]
        opening = re.match(
            r"(?:[&!]\S*\s+)*" + {"": "", "|": ".*\n", ">": ".*\n"}.get(style, "."), written.value
        )
        written = written[opening.end() if opening else 0 : -1 if style in _UNITS else None]
        found = written if written.value == self.value else _lined_up(self.value, written, style)
        indent = re.search(r"(?m)^ +(?=\S)", written.value)
        return found.inside(
            _ESCAPES.get(style) or (lambda new: new.replace("\n", "\n" + (indent[0] if indent else "")))
        )

    @property
    def words(self) -> list[Word]:
        return [Word(one.text, one) for one in self.items]

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in (*self.entries.values(), *self.items):
            yield from child.walk()

    def removal(self, gone: Collection[Slot]) -> Edit:
        """Of a list's item, or of a key with its value."""
        assert self.parent
        if not self.parent._is_flow:
            return self.source[max(self._line_start - 1, 0) : self._line_end + (not self._line_start)].span
        before = re.search(r",\s*\Z", self.source.value[max(self._start - 200, 0) : self._start])
        going = [one.node for one in gone if isinstance(one, Node)]
        siblings = [*self.parent.entries.values(), *self.parent.items]
        if all(one.node in going for one in siblings if one._start < self._start):
            before = None  # the first to go takes the comma after it, and so must the next
        after = re.match(r"\s*,\s*|", self.source.value[self._end :])
        assert after
        start, end = (
            (self._start - len(before[0]), self._end) if before else (self._start, self._end + after.end())
        )
        return self.source[start:end].span

    def insertion(self, lines: Sequence[Sequence[str]], like: Slot) -> Edit:
        """More items after this one."""
        assert self.parent
        model = (
            like if isinstance(like, Node) and like.parent and like.parent.node is self.parent.node else self
        )
        words = [
            [_scalar(word, model._style, self._is_json, self.parent._is_flow) for word in line]
            for line in lines
        ]
        if self.parent._is_flow:
            return self._followed_in_flow([", ".join(line) for line in words], model)
        dash = re.match(r" *- +", self.source.value[model._line_start :])
        if dash is None:
            raise UnpatchableError
        return self._followed_in_block("".join(f"\n{dash[0]}{word}" for line in words for word in line))

    def addition(self, entries: Mapping[str, Any]) -> Edit:
        """More keys at the end of this mapping."""
        own = [one for one in self.entries.values() if one.parent is self]
        if self._is_flow:
            tight = bool(re.search(r'":\S', self.source.value[self._start : self._end]))
            written = json.dumps(entries, separators=(",", ":") if tight else None)[1:-1]
            if own:
                return own[-1]._followed_in_flow([written], own[-1], "," if tight else ", ")
            return self.source[: self._end - 1].followed_by(written)
        if not own:
            raise UnpatchableError
        indent = " " * (own[-1]._start - own[-1]._line_start)
        return own[-1]._followed_in_block(_block(dict(entries), indent))

    def followed_by(self, item: Mapping[str, Any]) -> Edit:
        """One more mapping after this item of a list."""
        assert self.parent
        if self.parent._is_flow:
            return self._followed_in_flow([json.dumps(item)], self)
        indent = " " * (self._start - self._line_start - 2)
        return self._followed_in_block(_block([dict(item)], indent))

    def refilled(self, words: Sequence[str]) -> Edit:
        """A list in place of an empty value."""
        assert self.key
        return self.source[self.key.end_mark.index : max(self._end, self.key.end_mark.index + 1)].replaced(
            f": {json.dumps(words)}"
        )

    def _followed_in_flow(self, parts: Sequence[str], like: "Node", comma: str = ", ") -> Edit:
        indent = self.source.value[like._line_start : like._start]
        gap = comma if indent.strip() else f",\n{indent}"
        new, closer = "".join(gap + part for part in parts), self.source[self._end : self._end + 1]
        if closer.value == "}":  # the value before it may be a variable's
            return closer.replaced(f"{new}}}")
        return self.source[self._end - 1 : self._end].followed_by(new)

    def _followed_in_block(self, new: str) -> Edit:
        return self.source[self._line_end - 1 : self._line_end].followed_by(new)

    @property
    def _style(self) -> str:
        return getattr(self.node, "style", None) or ""

    @property
    def _is_flow(self) -> bool:
        return bool(getattr(self.node, "flow_style", False))

    @property
    def _is_json(self) -> bool:
        return self.parent._is_json if self.parent else self._is_flow

    @property
    def _start(self) -> int:
        node = self.key or self.node
        return int(node.start_mark.index) if node else 0

    @property
    def _end(self) -> int:
        """The parser ends a block at the next token, which may lie past blank lines and comments."""
        assert self.node
        children = [*self.entries.values(), *self.items]
        if children and not self._is_flow:
            end = max(one._end for one in children)
        else:
            end = len(self.source.value[: self.node.end_mark.index].rstrip())
        return max(end, self.key.end_mark.index if self.key else 0)

    @property
    def _line_start(self) -> int:
        return self.source.value.rfind("\n", 0, self._start) + 1

    @property
    def _line_end(self) -> int:
        end = self.source.value.find("\n", self._end)
        return len(self.source.value) if end < 0 else end


def _block(data: Any, indent: str) -> str:
    lines = yaml.safe_dump(data, sort_keys=False, width=1 << 16).splitlines()
    return "".join(f"\n{indent}{line}" for line in lines)


def _lined_up(value: str, written: Text, style: str) -> Text:
    """Folding and indentation only drop or change white space, so all else comes in order."""
    units = [one for one in re.finditer(_UNITS.get(style, "(?s)."), written.value) if one[0][:2] != "\\\n"]
    spots: list[Spot | None] = []
    at = 0
    for character in value:
        blanks = at
        while blanks < len(units) and units[blanks][0].isspace() and units[blanks][0] != character:
            blanks += 1
        if (
            character.isspace()
            and blanks > at
            and not (blanks < len(units) and units[blanks][0] == character)
        ):
            blanks = at
        unit = units[blanks] if blanks < len(units) else None
        if unit is None or (character.isspace() and not unit[0].isspace() and len(unit[0]) == 1):
            spots.append(None)
            continue
        start, end = unit.span()
        spots.append(written.spots[start] if end == start + 1 else written[start:end].read_as(" ").spots[0])
        at = blanks + 1
    return Text(value, spots)


def _scalar(word: str, style: str, is_json: bool, in_flow: bool) -> str:
    """`word` as a string, in the quotes of the items beside it."""
    if is_json or (style == '"' and '"' not in word):
        return json.dumps(word)
    plain = re.fullmatch(r"[\w./=@-]+" if in_flow else r"[\w./=@-][\w./=@:,-]*(?<!:)", word)
    if plain and style != "'":
        return word if yaml.safe_load(f"- {word}") == [word] else f'"{word}"'
    return f"'{word.replace(chr(39), chr(39) * 2)}'"
