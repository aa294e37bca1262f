"""The servers that a command or a script starts. Nothing is run: what a branch may change becomes unknown."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePosixPath

from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.deployments.blocks import (
    BLOCKS,
    Branch,
    branches,
    decided,
    function_name,
    index_of,
    loop,
    statement_end,
)
from specplan.engines.deployments.options import Invocation, is_flag, no_value
from specplan.engines.deployments.shell import ShellSlot, Token, Variables, expanded, joined, tokens
from specplan.engines.deployments.sites import Found, Site, assignments
from specplan.engines.deployments.text import Edit, Text, UnpatchableError, Word, words_of
from specplan.engines.flag_table import FlagTable
from specplan.engines.table import all_engines

_WRAPPERS = (
    r"exec|nohup|sudo|env|time|timeout|nice|ionice|numactl|taskset|chrt|stdbuf|setsid|command|tini|dumb-init|gosu"
    r"|uvx?|poetry|pixi|conda|mamba|micromamba|srun|mpirun|trtllm-llmapi-launch|python[\d.]*|apptainer|singularity"
    r"|screen|nsys|caffeinate|distrobox|toolbox|nvidia_entrypoint\.sh|docker|podman|nerdctl"
)
_SHELLS = r"(ba|z|da|a)?sh"
_DOCKER_SWITCHES = (
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|replace|quiet|sig-proxy"
    r"|no-healthcheck|oom-kill-disable|disable-content-trust)"
)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=")
_DEEPEST = 8
_MOST_COMMANDS = 3000


@cache
def tables() -> dict[EngineName, FlagTable]:
    return {name: engine.flags for name, engine in all_engines().items() if engine.flags}


def servers_in(words: Sequence[Word], site: Site, depth: int = 0) -> Iterator[Found]:
    """Past any wrappers, a command starts an engine, a container or a shell."""
    for at, word in enumerate(words):
        name, rest = PurePosixPath(word.value).name, words[at:]
        if found := _engine_at(rest, site):
            if not {"--help", "-h", "--version", "--list-devices"} & {
                one.value.partition("=")[0] for one in rest
            }:
                yield found
            return
        if name in ("docker", "podman", "nerdctl") and "run" in (after := [one.value for one in rest[1:3]]):
            yield from _docker_run(rest[after.index("run") + 1 :], site, depth)
            return
        if re.fullmatch(_SHELLS, name) or (name.endswith(".sh") and not re.fullmatch(_WRAPPERS, name)):
            yield from _shell(rest, site, depth)
            return
        if assignment := _ASSIGNMENT.match(word.value):
            site = replace(
                site, environment={**site.environment, assignment[1]: Word(word.text[assignment.end() :])}
            )
        elif (not at or at == len(words) - 1) and (variable := word.text.unresolved):
            site.files.dead_ends.append(f"{word.text.place}: the command {no_value(variable)}")
        elif not at and not re.fullmatch(_WRAPPERS, name):
            return


def _engine_at(words: Sequence[Word], site: Site) -> Found | None:
    start = " ".join(word.value.replace(" ", "_") for word in words[:3])
    # A variable that holds a program's path is named after it.
    start = re.sub(r"(?i)^\ue000\w*llama\w*(server|bin)\w*\ue000(?= -)", "llama-server", start)
    start = re.sub(r"(?i)^\ue000\w*vllm\w*\ue000(?= serve)", "vllm", start)
    for engine, table in tables().items():
        if match := re.match(rf"(?:{table.program})(?= |$)", start):
            length = match[0].count(" ") + 1
            return found_at(engine, words[:length], words[length:], site)
    return None


def found_at(engine: EngineName, program: Sequence[Word], arguments: Sequence[Word], site: Site) -> Found:
    server = Invocation(
        engine=engine,
        program=program,
        arguments=arguments,
        environment=site.environment,
        read_file=site.read_file,
        add_arguments=site.add_arguments,
        add_variable=site.add_variable,
    )
    return Found(server, site)


def in_container(
    entrypoint: Sequence[Word], arguments: Sequence[Word], site: Site, depth: int = 0
) -> list[Found]:
    """With no entrypoint, an engine's own image starts its server."""
    found = list(servers_in([*entrypoint, *arguments], site, depth))
    if found or entrypoint or site.image is None:
        return found
    image, first = site.image.value.lower(), arguments[0].value if arguments else "-"
    names_model = any(re.match(r"(-m|-hf|--model(-path)?)(=|$)", word.value) for word in arguments)
    for engine, table in tables().items():
        named = site.files.engine is engine or (engine.partition(".")[0] in image and "ollama" not in image)
        serves = re.search(table.image, image) and not re.fullmatch(
            rf"(\S*/)?({_SHELLS}|python.*|sleep)", first
        )
        if serves or (
            named and names_model and is_flag(first) and not re.search("router|bench|python", image)
        ):
            return [found_at(engine, words_of(*table.usual_program), arguments, site)]
    if variable := site.image.unresolved:
        site.files.dead_ends.append(f"{site.image.place}: the image {no_value(variable)}")
    return []


def _docker_run(words: Sequence[Word], host: Site, depth: int) -> list[Found]:
    """`words` start at `run`."""
    run, at, entrypoint = words[0], 1, list[Word]()
    environment: dict[str, Word] = {}
    mounts: dict[str, str] = {}
    site = Site(files=host.files, inline=host.inline, environment=environment, mounts=mounts)
    while at < len(words) and (words[at].value.startswith("-") or _hides_options(words[at:])):
        flag, equals, _ = words[at].value.partition("=")
        value, at = words[at].text[len(flag) + 1 :], at + 1
        if not equals and is_flag(flag) and not re.fullmatch(_DOCKER_SWITCHES, flag) and at < len(words):
            value, at = words[at].text, at + 1
        if flag in ("-e", "--env"):
            name, equals, _ = value.value.partition("=")
            own = Word(value[len(name) + 1 :]) if equals else host.environment.get(name)
            environment |= {name: own} if own else {}
        elif flag == "--env-file":
            text = host.read_file(value.value)
            environment |= assignments(text, host.files) if text else {}
            site = site if text else replace(site, unread_variables=value.shown)
        elif flag in ("-v", "--volume", "--mount"):
            mounts |= _mount(value.value)
        elif flag in ("-w", "--workdir"):
            site = replace(site, working_folder=value.value)
        elif flag == "--entrypoint":
            entrypoint = [Word(value)] if value.value else []
        elif flag == "--gpus":
            site = replace(site, gpus=gpu_count(value))
        elif flag == "--name":
            site = replace(site, name=value.shown)
    if at >= len(words):
        return []
    inline = {
        str(PurePosixPath(target, PurePosixPath(path).relative_to(source))): text
        for path, text in host.inline.items()
        for target, source in mounts.items()
        if PurePosixPath(path).is_relative_to(source)
    }
    site = replace(
        site,
        image=words[at].text,
        inline=inline,
        add_arguments=lambda lines: _after(words[-1], lines),
        add_variable=lambda name, value: _after(run, [["-e", f"{name}={value}"]]),
    )
    return in_container(entrypoint, words[at + 1 :], site, depth)


def _mount(text: str) -> dict[str, str]:
    """From `/host:/inner:ro` or `type=bind,source=/host,target=/inner`."""
    keys = dict(re.findall(r"(?:^|,)(\w+)=([^,]*)", text))
    if target := keys.get("target") or keys.get("dst") or keys.get("destination"):
        return {target: keys.get("source") or keys.get("src", "")}
    return {parts[1]: parts[0]} if len(parts := text.split(":")) > 1 else {}


def _hides_options(words: Sequence[Word]) -> bool:
    """A variable with no value that comes before an image with a tag."""
    is_image = (re.match(r"[\w.-]+(/[\w.@-]+)+:[\w.\ue000-]+$", word.value) for word in words[1:])
    return bool(words[0].text.unresolved) and ":" not in words[0].value and any(is_image)


def gpu_count(text: Text) -> Text | None:
    """From `--gpus 2` or `--gpus device=0,1`."""
    listed = re.fullmatch(r'"?device=([\w,-]+)"?', text.value)
    return Text.of(str(listed[1].count(",") + 1)) if listed else text if text.value.isdigit() else None


def _after(word: Word, lines: Sequence[Sequence[str]]) -> Edit:
    if word.slot is None:
        raise UnpatchableError
    return word.slot.insertion(lines, word.slot)


def _shell(words: Sequence[Word], site: Site, depth: int) -> Iterator[Found]:
    """`sh -c SCRIPT`, or a script that is here."""
    at = 0 if words[0].value.endswith(".sh") else 1
    inline = False
    while at < len(words) and words[at].value.startswith("-"):
        inline |= bool(re.fullmatch(r"-\w*c\w*", words[at].value))
        at += 2 if re.fullmatch(r"-\w*o", words[at].value) else 1
    if at >= len(words) or depth > _DEEPEST:
        return
    if text := words[at].text if inline else site.read_file(words[at].value):
        yield from in_script(text, site, words[at + 1 + inline :], depth + 1)
    else:
        site.files.dead_ends.append(
            f"{words[at].text.place} runs {words[at].text.shown}, which is not here. Give that file."
        )


def in_script(text: Text, site: Site, arguments: Sequence[Word] | None = None, depth: int = 0) -> list[Found]:
    script = _Script(replace(site, add_arguments=None), site.files.variables(site.environment), depth)
    script.exported.update(site.environment)
    if arguments is not None:
        script.take_arguments(arguments)
    script.follow(tokens(text))
    return list(
        {
            tuple(
                one.text.place + one.value for one in (*found.server.program, *found.server.arguments)
            ): found
            for found in script.found
        }.values()
    )


@dataclass
class _Script:
    site: Site
    variables: Variables
    depth: int
    exported: set[str] = field(default_factory=set)
    exports_all: bool = False
    functions: dict[str, Sequence[Token]] = field(default_factory=dict)
    found: list[Found] = field(default_factory=list)
    branch_depth: int = 0
    has_ended: bool = False
    """An `exec` has replaced the shell with a server."""

    def take_arguments(self, arguments: Sequence[Word]) -> None:
        others = {name: value for name, value in self.variables.values.items() if not name.isdigit()}
        numbered = {str(number): [word] for number, word in enumerate(arguments, 1)}
        self.variables.values = others | numbered | {"@": list(arguments)}

    def follow(self, script: Sequence[Token]) -> None:
        at, joiner, after_server = 0, "", False
        outcome: bool | None = True
        while at < len(script) and not self.has_ended:
            word, servers = script[at].text.value, len(self.found)
            if word in ("!", "$") or (script[at].is_operator and not re.search("[<>]", word)):
                joiner = word if word in ("&&", "||") else joiner
                at += 1
                continue
            if after_server and is_flag(word):
                raise SpecplanError(
                    f"{script[at].text.place}: {word.partition('=')[0]} is not part of the server's command, "
                    "since the line before it does not end in a backslash. Correct it there."
                )
            statement = script[at : (at := statement_end(script, at))]
            runs = True if not joiner else None if outcome is None else outcome == (joiner == "&&")
            self._one_of([(runs, statement)], self._statement)
            if runs is not False:
                outcome = decided(statement, self.variables) if runs else None
            joiner, after_server = "", len(self.found) > servers

    def _statement(self, statement: Sequence[Token]) -> None:
        first = statement[0].text
        if name := function_name(statement):
            self.functions[name] = statement[index_of(statement, 0, "{") + 1 : -1]
        elif first.value == "{":
            self.follow(statement[1:-1])
        elif first.value in ("if", "case"):
            self.branch_depth += 1
            self._one_of(list(branches(statement, self.variables)), self.follow)
            self.branch_depth -= 1
        elif first.value in BLOCKS:  # a loop
            self._forget({one.text.value for one in statement[1:2]} if first.value == "for" else set(), first)
            self._one_of([loop(statement, self.variables)], self.follow)
        elif first.value != "[[":
            self._command(statement)

    def _one_of(self, choices: Sequence[Branch], run: Callable[[Sequence[Token]], None]) -> None:
        """Each branch that may run starts from the same variables. What any changes is unknown after."""
        possible = [(runs, body) for runs, body in choices if runs is not False]
        if possible and possible[0][0]:
            run(possible[0][1])
            return
        before, changed = dict(self.variables.values), set[str]()
        for runs, body in possible:
            run(body)
            changed |= self._undone(before)
            self.has_ended = False
            if runs:
                break
        if changed:
            self._forget(changed, next(body for _, body in possible if body)[0].text)

    def _undone(self, before: dict[str, list[Word]]) -> set[str]:
        after, self.variables.values = self.variables.values, dict(before)
        return {name for name in {*before, *after} if before.get(name) is not after.get(name)}

    def _forget(self, names: set[str], where: Text) -> None:
        self.variables.values |= {name: [Word(where.unknown(name))] for name in names}

    def _command(self, command: Sequence[Token]) -> None:
        self.site.files.commands += 1
        if self.site.files.commands > _MOST_COMMANDS:
            raise SpecplanError(
                f"{command[0].text.place}: the script is too long to follow. Give its server's command."
            )
        declares = command[0].text.value in _DECLARATIONS
        before, at, assigned = dict(self.variables.values), int(declares), []
        while at < len(command):
            if name := _ASSIGNMENT.match(command[at].text.value):
                at = self._assign(command, at, name)
                assigned.append(name[1])
            elif declares:
                assigned.append(command[at].text.value)
                at += 1
            else:
                break
        if command[0].text.value == "export" or "-x" in assigned or self.exports_all:
            self.exported.update(assigned)
        if at == len(command):
            return
        known = self.variables.values
        environment = {name: known[name][0] for name in (*self.exported, *assigned) if known.get(name)}
        self.variables.values = before
        words = self._words(command[at:])
        if words:
            first = command[0].text[:1]
            site = replace(self.site, environment=environment)
            if not self.site.add_variable or self.depth:
                site = replace(
                    site, add_variable=lambda name, value: first.replaced(f"{name}={value} {first.value}")
                )
            self._run(words, site)

    def _assign(self, command: Sequence[Token], at: int, name: re.Match[str]) -> int:
        variables, value = self.variables, command[at].text[name.end() :]
        earlier = (variables.get(name[1]) or []) if name[2] else []
        if not value.value and command[at + 1 : at + 2] and command[at + 1].text.value == "(":
            end = index_of(command, at, ")")
            written = (token.text for token in command[at + 2 : end] if not token.is_operator)
            added = [word for one in written for word in expanded(one, variables)]
            if self.branch_depth:
                added = [
                    one._replace(slot=replace(one.slot, is_conditional=True))
                    if isinstance(one.slot, ShellSlot)
                    else one
                    for one in added
                ]
            words = [*earlier, *added]
            variables.values[name[1]] = (
                words if len(words) < _MOST_COMMANDS else [Word(command[at].text.unknown(name[1]))]
            )
            return end + 1
        variables.assign(
            name[1], Text.joined([*(word.text for word in earlier[:1]), joined(value, variables)])
        )
        return at + 1

    def _words(self, command: Sequence[Token]) -> list[Word]:
        """Without its redirections. A here-document that goes to a file is kept as that file."""
        words: list[Word] = []
        target, body = None, None
        for before, token in zip([None, *command], command, strict=False):
            if token.body:
                body = (
                    token.body
                    if re.search(r"""["'\\]""", token.text.value)
                    else self.variables.interpolated(token.body)
                )
            elif before and before.is_operator:
                target = (
                    (before.text.value, joined(token.text, self.variables).value)
                    if ">" in before.text.value
                    else target
                )
            elif not token.is_operator:
                words += expanded(token.text, self.variables)
        if target and words and words[0].value in ("cat", "echo", "printf") and not target[0].endswith("&"):
            self._write(target, body)
        elif body and len(words) > 1 and words[-2].value == "tee":
            self._write((">", words[-1].value), body)
        return words

    def _write(self, target: tuple[str, str], body: Text | None) -> None:
        """A file that is written twice, or by another means, is not known."""
        is_known = body and target[0] == ">" and target[1] not in self.site.inline
        text = body if body and is_known else Text.of("\ue000a command\ue000")
        self.site = replace(self.site, inline={**self.site.inline, target[1]: text})

    def _run(self, words: list[Word], site: Site) -> None:
        name, rest = words[0].value, [word.value for word in words[1:]]
        if name in self.functions or name in ("eval", "source", "."):
            self._enter(name, words[1:])
        elif name == "cd" and rest and not words[1].text.unresolved:
            self.site = replace(
                self.site, working_folder=str(PurePosixPath(self.site.working_folder, rest[0]))
            )
        elif name == "set" and rest[:1] == ["--"]:
            self.take_arguments(words[2:])
        elif name == "set":
            self.exports_all = any(re.fullmatch(r"-\w*a\w*|allexport", one) for one in rest) or (
                self.exports_all and "+a" not in rest
            )
        elif name == "shift" and self.variables.values.get("@"):
            self.take_arguments(
                self.variables.values["@"][int(rest[0]) if rest[:1] and rest[0].isdigit() else 1 :]
            )
        elif name == "unset":
            self.variables.values = {
                key: value for key, value in self.variables.values.items() if key not in rest
            }
        elif name in ("read", "mapfile", "readarray", "getopts", "let") or (
            name == "printf" and "-v" in rest
        ):
            self._forget({one.partition("=")[0] for one in rest}, words[0].text)
        else:
            self.found += (
                found := list(servers_in(words, replace(site, inline=self.site.inline), self.depth))
            )
            self.has_ended = name == "exec" and bool(found)

    def _enter(self, name: str, arguments: list[Word]) -> None:
        """A function, a sourced file or an `eval` shares the variables."""
        if self.depth > _DEEPEST or not (arguments or name in self.functions):
            return
        self.depth += 1
        if name in self.functions:
            own = {key: value for key, value in self.variables.values.items() if key == "@" or key.isdigit()}
            self.take_arguments(arguments)
            self.follow(self.functions[name])
            self.take_arguments([])
            self.variables.values |= own
        elif name == "eval":
            self.follow(tokens(Text.joined(part for word in arguments for part in (word.text, Text.of(" ")))))
        elif "activate" not in arguments[0].value and (text := self.site.read_file(arguments[0].value)):
            self.follow(tokens(text))
        elif not re.search(r"activate|conda|rc$|profile|vars\.sh$", arguments[0].value):
            self.site = replace(self.site, unread_variables=arguments[0].text.shown)
        self.depth -= 1
