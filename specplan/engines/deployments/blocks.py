"""A script's statements and branches, and the tests that plain variables decide."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from specplan.engines.deployments.shell import Token, Variables, joined
from specplan.engines.deployments.text import Text

BLOCKS = {"if": "fi", "case": "esac", "{": "}"} | dict.fromkeys(("for", "while", "until", "select"), "done")
_BEFORE_A_COMMAND = (
    "then",
    "else",
    "elif",
    "do",
    "!",
    "{",
    "if",
    "while",
    "until",
    "fi",
    "done",
    "esac",
    "}",
)
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

Branch = tuple[bool | None, Sequence[Token]]
"""Whether its test holds, which is None if we cannot tell, and its body."""


def index_of(script: Sequence[Token], start: int, *words: str) -> int:
    return next((at for at in range(start, len(script)) if script[at].text.value in words), len(script))


def function_name(statement: Sequence[Token]) -> str | None:
    words = [token.text.value for token in statement[:3]]
    if words[0] == "function" and words[1:]:
        return words[1]
    return words[0] if words[1:] == ["(", ")"] and not words[0].endswith("=") else None


def statement_end(script: Sequence[Token], at: int) -> int:
    """Of a simple command, a block or a function."""
    if function_name(script[at : at + 3]):
        at = index_of(script, at, "{")
    if at < len(script) and script[at].text.value in BLOCKS:
        return next((end + 1 for end, depth in _keywords(script, at) if not depth), len(script))
    if at < len(script) and script[at].text.value == "[[":
        return min(index_of(script, at, "]]") + 1, len(script))
    while at < len(script):
        token = script[at]
        if token.text.value == "(" and script[at - 1].text.value.endswith("="):
            at = index_of(script, at, ")")
        elif token.is_operator and not re.search("[<>]", token.text.value):
            break
        at += 1
    return min(at, len(script))


def _keywords(script: Sequence[Token], start: int) -> Iterator[tuple[int, int]]:
    """Each word that may be a keyword, and the depth of blocks after it."""
    closers: list[str] = []
    for at in range(start, len(script)):
        word, before = script[at].text.value, script[at - 1]
        starts = at == start or before.is_operator or before.text.value in _BEFORE_A_COMMAND
        if not (starts or word == ";;" or (word == "{" and script[at - 2].text.value == "function")):
            continue
        if word in BLOCKS and not (script[at + 1 : at + 2] and script[at + 1].text.value in (")", "|")):
            closers.append(BLOCKS[word])
        elif [word] == closers[-1:]:
            closers.pop()
        yield at, len(closers)


def branches(block: Sequence[Token], variables: Variables) -> Iterator[Branch]:
    """Of an `if` or a `case`."""
    is_case = block[0].text.value == "case"
    marks = (";;",) if is_case else ("elif", "else")
    cuts = [at for at, depth in _keywords(block, 0) if depth == 1 and block[at].text.value in marks]
    first = index_of(block, 0, "in") if is_case else 0
    for start, end in zip([first, *cuts], [*cuts, len(block) - 1], strict=True):
        part = block[start + 1 : end]
        middle = index_of(part, 0, ")" if is_case else "then")
        if is_case and middle < len(part):
            patterns = [token for token in part[:middle] if not token.is_operator]
            yield _matches(block[1], patterns, variables), part[middle + 1 :]
        elif not is_case and block[start].text.value == "else":
            yield True, part
        elif not is_case:
            test = [token for token in part[:middle] if token.text.value not in (";", "\n")]
            yield (
                (decided(test, variables) if test and test[0].text.value in ("[", "[[", "test") else None),
                part[middle + 1 :],
            )


def loop(block: Sequence[Token], variables: Variables) -> Branch:
    """One that only goes through the script's arguments, of which there are none, does not run."""
    start = index_of(block, 0, "do")
    test = [token for token in block[1:start] if token.text.value not in (";", "\n")]
    written = "".join(token.text.value for token in test).replace('"', "")
    if re.fullmatch(r"getopts.*|\(\(\$#(>0)?\)\)|\w+in\$@", written) and not variables.reference(
        Text.of("$@")
    ):
        return False, []
    never = block[0].text.value == "while" and test and decided(test, variables) is False
    return False if never else None, block[start + 1 : -1]


def decided(command: Sequence[Token], variables: Variables) -> bool | None:
    """Whether a command succeeds. One that only prepares for the next is taken to."""
    first = command[0].text.value
    if first not in ("[", "[[", "test"):
        return True if re.fullmatch(r"cd|export|source|\.|mkdir|set|echo|pip3?|\w+=[^`(]*", first) else None
    operands = command[1:] if first == "test" else command[1:-1]
    if any(token.is_operator for token in operands):
        return None
    texts = [joined(token.text, variables) for token in operands]
    match [text.value for text in texts if not any(one.unresolved for one in texts)]:
        case ["-n", value] | [value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [left, "=" | "==" | "!=" as sign, right]:
            same = _matches(operands[0], operands[2:], variables) if first == "[[" else left == right
            return same != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(
            r"\d{1,9} \d{1,9}", f"{left} {right}"
        ):
            return _COMPARISONS[sign](int(left), int(right))
    return None


def _matches(subject: Token, patterns: Sequence[Token], variables: Variables) -> bool | None:
    value, *others = (joined(token.text, variables) for token in (subject, *patterns))
    if any(token.text.value == "*" for token in patterns):
        return True
    if any(one.unresolved for one in (value, *others)):
        return None
    return any(fnmatchcase(value.value, one.value) for one in others)
