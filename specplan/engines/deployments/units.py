"""A systemd unit."""

import re
from dataclasses import replace

from specplan.engines.deployments.scripts import servers_in
from specplan.engines.deployments.shell import split
from specplan.engines.deployments.sites import Found, Site, assignments
from specplan.engines.deployments.text import Text, Word

_DIRECTIVE = re.compile(
    r"(?m)^[ \t]*(Environment|EnvironmentFile|WorkingDirectory|ExecStart)[ \t]*=[-@+!]*"
    r"((?:.*\\\n(?:[ \t]*[#;].*\n)*)*.*)"
)


def in_unit(text: Text, site: Site) -> list[Found]:
    """A file's variables win over the unit's own, and an empty ExecStart drops those before it."""
    own: dict[str, Word] = {}
    from_files: dict[str, Word] = {}
    starts: list[tuple[Text, Text]] = []
    for line in _DIRECTIVE.finditer(text.value):
        value = text[line.start(2) : line.end(2)].substituted(r"(?<=\n)[ \t]*[#;].*\n|%.", _specifier)
        if line[1] == "Environment":
            pairs = ((word, word.value.partition("=")[0]) for word in split(value))
            own |= {name: Word(word.text[len(name) + 1 :]) for word, name in pairs}
        elif line[1] == "WorkingDirectory":
            site = replace(site, working_folder=value.value.strip())
        elif line[1] == "ExecStart":
            starts = [*starts, (text[line.start() : line.start() + 1], value)] if value.value.strip() else []
        elif file := site.read_file(value.value.strip()):
            from_files |= assignments(file, site.files)
        else:
            site = replace(site, unread_variables=value.shown.strip())
    environment = own | from_files
    found: list[Found] = []
    for first, command in starts:
        words = split(command.substituted(r"\$\{\w+\}|\$\$", _whole_word), site.files.variables(environment))
        here = replace(
            site,
            environment=environment,
            add_variable=lambda name, value, first=first: first.replaced(
                f"Environment={name}={value}\n{first.value}"
            ),  # type: ignore[misc]
        )
        found += servers_in(words, here)
    return found


def _specifier(match: re.Match[str], text: Text) -> Text:
    if not match[0].startswith("%"):
        return Text.of("")
    return (
        text.read_as({"%%": "%", "%h": "~"}[match[0]])
        if match[0] in ("%%", "%h")
        else text.unknown(f"unit_{match[0][1]}")
    )


def _whole_word(match: re.Match[str], text: Text) -> Text:
    return text.read_as("$") if match[0] == "$$" else text
