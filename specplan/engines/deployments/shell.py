"""A shell's words, quotes and plain variables. `shlex` would lose their places, and knows no variable."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specplan.core.errors import SpecplanError
from specplan.engines.deployments.text import Edit, Slot, Text, UnpatchableError, Word

_BETWEEN = re.compile(r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?")
_OPERATOR = re.compile(r"\d*(?:<<<|<<-?|[<>]&|>>|[<>])|&>>?|;;&?|&&|\|[|&]?|[;&()\n]")
_PLAIN = re.compile(r"""[^\s;&|()<>\\'"`$}]+""")
_PARAMETER = re.compile(r"(?s)(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])(.*))?")
_LONGEST_VALUE = 100_000


class Token(NamedTuple):
    text: Text
    is_operator: bool = False
    body: Text | None = None
    """A here-document's, on the word that ends it."""


@dataclass(frozen=True)
class ShellSlot:
    written: Text
    is_conditional: bool = False
    """It is added to the command in a branch, so that what follows it might not be."""

    def removal(self, gone: Collection[Slot]) -> Edit:
        span = self.written.as_used().span
        return span._replace(start=span.start - len(self._gap))

    def insertion(self, lines: Sequence[Sequence[str]], like: Slot) -> Edit:
        gap = like._gap if isinstance(like, ShellSlot) and "\n" in like._gap else " "
        if self.is_conditional:
            raise UnpatchableError
        pieces = [self.written.as_used(in_part=True).followed_by(shlex.join(line)) for line in lines]
        document, end = pieces[0][:2]
        comment = re.compile(r"[ \t]+#.*").match(document.content, end)
        if comment and "\n" in gap and "\\" not in gap:  # in an array, it stays beside its own flag
            end = comment.end()
        return Edit(document, end, end, "".join(gap + piece.new for piece in pieces))

    @property
    def _gap(self) -> str:
        """What the file has between the word before and this one."""
        document, start, _, _ = self.written[:1].as_used().span
        gap = re.search(r"[ \t]*(?:\\?\n[ \t]*)?\Z", document.content[max(start - 200, 0) : start])
        return gap[0] if gap else ""


def tokens(text: Text) -> list[Token]:
    found: list[Token] = []
    awaited: list[int] = []
    source, at = text.value, 0
    while (at := _BETWEEN.match(source, at).end()) < len(source):  # type: ignore[union-attr]
        operator = _OPERATOR.match(source, at)
        end = operator.end() if operator else _word_end(text, at, " \t\n;&|()<>")
        if (
            not operator
            and found
            and found[-1].is_operator
            and re.search(r"(?<!<)<<-?$", found[-1].text.value)
        ):
            awaited.append(len(found))
        found.append(Token(text[at:end], bool(operator)))
        at = end
        while awaited and found[-1].text.value == "\n":
            token = found[index := awaited.pop(0)]
            name = re.escape(re.sub(r"""["'\\]""", "", token.text.value))
            if last := re.compile(rf"(?m)^\t*{name}$").search(source, at):  # or else it is a shift in a sum
                found[index], at = token._replace(body=text[at : last.start()]), last.end() + 1
    return found


def split(text: Text, variables: "Variables | None" = None) -> list[Word]:
    """The words of a command that no shell reads, as Compose and systemd split one."""
    words, at = [], 0
    while (at := re.compile(r"(?:\s|\\\s)*").match(text.value, at).end()) < len(text.value):  # type: ignore[union-attr]
        end = _word_end(text, at, " \t\n")
        words += expanded(text[at:end], variables)
        at = end
    return words


def _word_end(text: Text, at: int, stops: str) -> int:
    while at < len(text.value) and text.value[at] not in stops:
        at = _closed(text, at)
    return min(at, len(text.value))


def _closed(text: Text, at: int, *, in_quotes: bool = False) -> int:
    try:
        return _past(text.value, at, in_quotes=in_quotes)
    except (IndexError, ValueError, RecursionError):
        raise SpecplanError(
            f"{text[at:].place}: a quote or a bracket is never closed. Correct it there."
        ) from None


def _past(source: str, at: int, *, in_quotes: bool = False) -> int:
    """The end of the character, the quotes or the substitution that starts at `at`."""
    if plain := _PLAIN.match(source, at):
        return plain.end()
    first = source[at]
    if first == "\\":
        return at + 2
    if first == "`" or (first == "'" and not in_quotes):
        return source.index(first, at + 1) + 1
    closer = {'"': '"', "$(": ")", "${": "}"}.get(first if first == '"' else source[at : at + 2])
    if first == "(" and not in_quotes:
        closer = ")"
    if closer is None:
        return at + 1
    at += 2 if first == "$" else 1
    while source[at] != closer:
        if closer == ")" and source[at - 1 : at + 2] in (" # ", "\n# "):
            at = source.index("\n", at)
        at = _past(source, at, in_quotes=closer == '"' or (in_quotes and closer == "}"))
    return at + 1


@dataclass
class Variables:
    """A plain variable is one word, and an array is several."""

    values: dict[str, list[Word]] = field(default_factory=dict)
    pinned: Mapping[str, str] = field(default_factory=dict)
    """The user gave these beside the file, so that nothing in it changes them."""
    defaulted: dict[str, None] = field(default_factory=dict)
    """Those that nothing sets, so that a default was taken."""

    def get(self, name: str) -> list[Word] | None:
        return [Word(Text.of(self.pinned[name]))] if name in self.pinned else self.values.get(name)

    def assign(self, name: str, text: Text) -> None:
        computed = text.unresolved and not re.fullmatch(r"\w+", text.unresolved)
        self.values[name] = [
            Word(text.unknown(name) if computed or len(text.value) > _LONGEST_VALUE else text)
        ]

    def reference(self, text: Text, *, in_shell: bool = True) -> list[Word]:
        """What $NAME, ${...} or $(...) stands for."""
        written = text.value
        inner = text[2:-1] if written.startswith("${") else text[1:]
        match = _PARAMETER.fullmatch(inner.value)
        if written in ("$(pwd)", "`pwd`"):
            return [Word(text.read_as("."))]
        if re.fullmatch(r"`\s*#.*`", written):  # a comment within a continued command
            return []
        if written in ("$#", "${#}"):
            arguments = self.reference(text.read_as("$@"))
            is_known = all(one.quoted for one in arguments)
            return [Word(text.read_as(str(len(arguments))) if is_known else text.unknown("a command"))]
        if match is None or written[0] == "`":
            return [Word(text.unknown("a command" if written[:2] != "${" else "an expansion"))]
        name, operator = match[1].replace("*", "@"), match[3] or ""
        value = self.get(name)
        is_set = value is not None and (operator[:1] != ":" or any(one.value for one in value))
        if value is None and (operator[-1:] in ("-", "=", "+") or name == "@"):
            self.defaulted[name] = None
        if value and operator[-1:] == "+" and value[0].text.unresolved:
            return value[:1]
        if operator[-1:] in (("+",) if is_set else ("-", "=")):
            other = inner[match.start(4) :]
            if operator[-1] == "+" and in_shell:
                return [word._replace(slot=word.slot if match[2] else None) for word in split(other, self)]
            default = joined(other, self) if in_shell else self.interpolated(other)
            if operator[-1] == "=":
                self.assign(name, default)
            return [Word(default)]
        if value is None:
            return [] if operator[-1:] == "+" or name == "@" else [Word(text.unknown(name))]
        return [] if operator[-1:] == "+" else value if match[2] or name == "@" else value[:1]

    def interpolated(self, text: Text) -> Text:
        """As Compose does it before any shell sees the text, and as a shell fills in a here-document."""
        parts, at = [], 0
        while found := re.compile(r"\$\$|\\\$(?!\$)|\$[A-Za-z_]\w*|\$\{|\$\(").search(text.value, at):
            end = found.end()
            if found[0] == "${":
                end = _closed(text, found.start(), in_quotes=True)
            whole = text[found.start() : end]
            parts.append(text[at : found.start()])
            if found[0] in ("$$", "\\$"):
                parts.append(whole.read_as("$"))
            else:
                parts.append(_spaced(self.reference(whole, in_shell=False)).through(whole))
            at = end
        return Text.joined([*parts, text[at:]])


def _spaced(words: Sequence[Word]) -> Text:
    return Text.joined(part for word in words for part in (Text.of(" "), word.text))[1:]


def joined(written: Text, variables: Variables) -> Text:
    """The value of an assignment, which is not split."""
    return Text.joined(
        _spaced(piece) if isinstance(piece, list) else piece
        for piece, _ in _pieces(written, variables, False)
    )


def expanded(written: Text, variables: Variables | None) -> list[Word]:
    """The words that one written word becomes. With no `variables`, a $ is only a character."""
    pieces = list(_pieces(written, variables, False))
    filled = [piece for piece, _ in pieces if isinstance(piece, list) or piece.value]
    if len(filled) == 1 and isinstance(filled[0], list) and re.search(r"@|\[\*\]", written.value):
        if all(not word.text.unresolved or word.slot for word in filled[0]):
            return filled[0] if '"' in written.value else [one for word in filled[0] for one in _fields(word)]
        return [Word(word.text, ShellSlot(written), quoted=False) for word in filled[0]]
    fields: list[list[Text]] = [[]]
    for piece, is_quoted in pieces:
        text = _spaced(piece) if isinstance(piece, list) else piece
        if is_quoted or not isinstance(piece, list):
            fields[-1].append(text)
            continue
        for part in re.finditer(r"\s+|(?:\ue000.*?\ue000|\S)+", text.value):
            fields.append([]) if part[0].isspace() else fields[-1].append(text[part.start() : part.end()])
    texts = [Text.joined(parts) for parts in fields if parts]
    is_quoted = all(is_quoted for piece, is_quoted in pieces if isinstance(piece, list))
    if len(texts) == 1 and (is_quoted or not texts[0].value.startswith("-") or written.value[0] == "-"):
        return [Word(texts[0], ShellSlot(written), is_quoted)]
    return [Word(text, ShellSlot(text), is_quoted) for text in texts]  # each stands where its variable is set


def _fields(word: Word) -> list[Word]:
    """An array without quotes is split again."""
    parts = [word.text[one.start() : one.end()] for one in re.finditer(r"\S+", word.value)]
    return [word] if len(parts) == 1 else [Word(part, ShellSlot(part)) for part in parts]


def _pieces(
    text: Text, variables: Variables | None, in_quotes: bool
) -> Iterator[tuple[Text | list[Word], bool]]:
    """Literal text or a variable's words, and whether quotes hold it."""
    source, at = text.value, 0
    escape = _in_double_quotes if in_quotes else _unquoted
    while at < len(source):
        name = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?!$])").match(source, at)
        end = name.end() if name else at + 1 if source[at] == "(" else _closed(text, at, in_quotes=in_quotes)
        part, at = text[at:end], end
        first = part.value[0]
        if first == "\\" and (not in_quotes or part.value[1:] in ('"', "\\", "$", "`", "\n")):
            yield part.inside(escape).read_as(part.value[1:].strip("\n")), in_quotes
        elif first == "'" and not in_quotes:
            yield part[1:-1].inside(lambda new: new.replace("'", "'\\''")), True
        elif first == '"':
            yield Text.of(""), True
            yield from _pieces(part[1:-1], variables, True)
        elif first in "$`" and len(part.value) > 1 and variables:
            use = part.inside(escape) if in_quotes else part
            words = variables.reference(part.inside(escape))
            yield [one if one.slot else one._replace(text=one.text.through(use)) for one in words], in_quotes
        elif part.value != "$" or in_quotes or source[at : at + 1] != "'":
            yield part.inside(escape), in_quotes


def _in_double_quotes(new: str) -> str:
    return re.sub(r'(["\\$`])', r"\\\1", new)


def _unquoted(new: str) -> str:
    return re.sub(r"([^\w@%+=:,./-])", r"\\\1", new)
