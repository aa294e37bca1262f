"""The secrets in a deployment's files, which must not be shown even as the context of a patch."""

import re
from collections.abc import Iterable

from specplan.core.secrets import remember_secrets, without_echoes, without_secrets

_HINT = re.compile(r"(?i)key|token|secret|pass|auth|cred|sig|hft|bearer|://\S*@")
_REFERENCE = re.compile(
    r"\$\$?\{\w+:?[-=]([^${}]*)\}|\$\$?(?:\{[^{}]*\}|\([^()]*\)|\w+)|\{\{.*?\}\}|\ue000.*?\ue000"
)
_PROSE = re.compile(r"(?i)\s*#(?!.*(key|token|secret|pass\w*|auth\w*)\W*(=|:\s*\S*\d)|.*://\S*@)")
_VALUE = r"""("[^"\n]+"|'[^'\n]+'|[^\s"',\]\\}]+)"""
_FLAGGED = re.compile(rf"""(?<![\w-])(--?[a-z][\w-]*)["',]*\s+(?:-\s+|\\\s+)?(?!["']?--){_VALUE}""")
_LISTED = re.compile(
    rf"""name["']?:\s*["']?(\w+)["',]*(?:\s+#.*)?\s+["']?value["']?:\s*(?:[|>]-?\s+)?{_VALUE}"""
)
_LISTED_BACKWARDS = re.compile(rf"""- value:\s*{_VALUE}\s+name:\s*["']?(\w+)""")
_DEFAULTED = re.compile(r"\$\{(\w+):?[-=]([^${}]+)\}")
_BLOCK_LIST = re.compile(r"""([\w-]+)["']?:[ \t]*(?:#.*)?((?:\s+- +[^-\s]\S*(?: +#.*)?(?=\n|\Z))+)""")
_CONCERNS_A_SECRET = re.compile(
    r"(?i)(?<![a-z])(key|token|pass|auth)(?![a-z])|apikey|secret|passw|login|credential|authoriz"
    r"|\s(-u|--user)[\s=]*\S+:"
)
_LOOKS_RANDOM = re.compile(
    r"\b(?:hf_|sk-|gh[pos]_|nvapi-|AKIA)[\w-]{16}|(?=[A-Za-z\d+/]*\d)(?<![\w./-])[A-Za-z\d+]{32}"
)


def remember_in(content: str) -> None:
    """All of a file's, its other containers' too. A variable's name is no secret, but its default is."""
    text = _without_references(content)
    pairs = [
        *_FLAGGED.findall(text),
        *_LISTED.findall(text),
        *(one[::-1] for one in _LISTED_BACKWARDS.findall(text)),
        *_DEFAULTED.findall(content),
        *((name, one) for name, items in _BLOCK_LIST.findall(text) for one in re.findall(r"- +(\S+)", items)),
    ]
    words = [f"{name}={value.strip(chr(34) + chr(39))}" for name, value in pairs if _HINT.search(name)]
    lines = (
        line.strip().removeprefix("- ")
        for line in text.split("\n")
        if _HINT.search(line) and not _PROSE.match(line)
    )
    remember_secrets([part for word in (*words, *lines) for part in (word.replace("\0", "'"), "--")])


def remember_words(words: Iterable[str]) -> None:
    remember_secrets(word for word in words if "\ue000" not in word)


def is_private(line: str) -> bool:
    """It holds a secret, or what may be one under a name that does not say so."""
    hidden = without_echoes(line) if re.match(r"\s*(export +)?\w+=\S*\s*$", line) else without_secrets(line)
    return hidden != line or bool(_LOOKS_RANDOM.search(re.sub(r"sha256:\w+|revision\W+\w+", "", line)))


def is_harmless(line: str) -> bool:
    """It may stand beside a change. A line that only speaks of a secret may hold one that we cannot find."""
    return not (is_private(line) or _CONCERNS_A_SECRET.search(line))


def _without_references(text: str) -> str:
    return _REFERENCE.sub(lambda match: match[1] or "''", text)
