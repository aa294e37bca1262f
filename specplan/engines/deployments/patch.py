"""Hand the user's file or command back with the plan in it. The files themselves are never written."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from specplan.core.deployment import Deployment
from specplan.core.errors import SpecplanError
from specplan.core.secrets import shell_text, without_secrets
from specplan.engines.deployments.changes import Change, changes
from specplan.engines.deployments.options import Option, is_flag
from specplan.engines.deployments.shell import tokens
from specplan.engines.deployments.start import Start
from specplan.engines.deployments.text import Document, Edit, Slot, UnpatchableError, Word, applied
from specplan.engines.deployments.unified import Diff, patch_folder, unified
from specplan.engines.plan import EnginePlan, EngineSettings, Written
from specplan.engines.table import get_engine

_MOST_TRIES = 12
_NOT_FOR_A_PATCH = (
    r"--[a-z]|\B-c\b|in place of YOUR_MODEL|put yours in place|so the server is limited to that"
)


def with_patch(
    settings: EngineSettings, plan: EnginePlan, written: Written, deployment: Deployment
) -> EngineSettings:
    start = deployment.start
    assert isinstance(start, Start)
    needed = changes(start, plan, written, deployment)
    first = start.server.table.first_release
    if plan.release and plan.release < first and any(one.key == "method" and one.new for one in needed):
        needs = ".".join(map(str, first))
        old = f"Release {plan.engine_version} lacks these settings. Upgrade to {needs} or later."
        return settings.model_copy(update={"notes": [old, *settings.notes]})
    notes = [f"{_described(one, start)}, {one.reason}." for one in needed if one.reason]
    notes[:0] = _of_remote_code(start, needed, plan, deployment)
    if plan.disaggregated and "disaggregated" not in deployment.settings:
        notes.append(
            "The patch does not split prefill from decoding. For the flags of those two servers, plan with "
            "--model and --engine in place of --deployment."
        )
    if any(one.new and (not one.old or one.key in ("method", "draft")) for one in needed):
        others = rf"{_NOT_FOR_A_PATCH}|^{re.escape(Path(plan.target).name)} is only a config"
        if deployment.keeps_drafter and not plan.is_schedule:  # its release has the drafter's flags
            others += "|^Check that your release"
        notes += [note for note in settings.notes if not re.search(others, note)]
    best: tuple[dict[Document, str], Start, list[Diff]] | None = None
    for anchor in _anchors(start):
        with suppress(UnpatchableError, SpecplanError):
            contents = _contents(start, needed, written, plan, anchor)
            after = _checked(start, contents, needed)
            diffs = _diffs(start, contents)
            if best is None or _faults(diffs) < _faults(best[2]):
                best = contents, after, diffs
        if best and not any(_faults(best[2])):
            break
    by_hand = f"Make these changes yourself: {'; '.join(_described(one, start) for one in needed)}."
    if best is None:
        notes.insert(0, f"{start.name} is put together in a way that specplan cannot patch. {by_hand}")
        return settings.model_copy(update={"notes": notes})
    contents, after, diffs = best
    diff: str | None = "".join(one.text for one in diffs)
    if line := next((one.hidden_line for one in diffs if one.hidden_line), None):
        diff = None
        fault = f"A patch would show line {line} of {start.name}, which holds a secret or is not UTF-8."
        notes.insert(0, f"{fault} {by_hand}")
    else:
        notes += _how_to_apply(start, after, contents, diffs, plan)
    return settings.model_copy(
        update={
            "command": _command(after),
            "diff": diff,
            "patches": None if start.files.is_pasted else start.name,
            "file": settings.file if start.files.is_pasted and len(contents) > 1 else None,
            "notes": notes,
        }
    )


def _of_remote_code(
    start: Start, needed: Sequence[Change], plan: EnginePlan, deployment: Deployment
) -> Iterator[str]:
    """The user trusted their own model's code, and has not seen that of a drafter from the catalogue."""
    flag, table = get_engine(start.server.engine).limits.own_code_flag, start.server.table
    is_ours = plan.drafter in plan.hub_ids and "draft" not in deployment.given
    if not (flag and is_ours and any(one.new and one.key == "draft" for one in needed)):
        return
    values = [one.value for one in start.options.found if one.path == table.path(flag)]
    if values and not (values[-1] and values[-1].value.lower() == "false"):
        yield f"Your {flag} would let {plan.drafter} run code of its own too. Read that repository first."


def _faults(diffs: list[Diff]) -> tuple[bool, bool]:
    return any(one.hidden_line for one in diffs), any(one.lacks_context for one in diffs)


def _described(change: Change, start: Start) -> str:
    old, new = (one and (one.value.shown if one.value else "") for one in (change.old, change.new))
    table = start.server.table
    name = (table.name(change.key) if change.key in table.flags else change.key).removeprefix("$")
    if change.old and change.new:
        return f"{name} goes from {old} to {new}"
    return f"{name} {new} is added".replace("  ", " ") if change.new else f"{name} is removed"


def _anchors(start: Start) -> Sequence[Word | None]:
    """The words after which new flags may go, the last first. An earlier one may keep clear of a secret."""
    ends = {id(one.words[-1]) for one in start.options.found if one.words}
    words = [word for word in start.server.arguments if word.slot and id(word) in ends]
    if not words and start.server.add_arguments is None:
        words = [word for word in start.server.program[-1:] if word.slot]
    return [*reversed(words)][:_MOST_TRIES] or [None]


def _contents(
    start: Start, needed: Sequence[Change], written: Written, plan: EnginePlan, anchor: Word | None
) -> dict[Document, str]:
    """The new content of each file that changes."""
    gone = [one.old for one in needed if one.old and not _in_place(one)]
    gone = [one for one in gone if not any(one.parent is other for other in gone)]
    slots = [slot for option in gone for slot in _slots(option)]
    edits = [slot.removal(slots) for slot in slots]
    edits += [
        one.old.value.replaced(one.new.value.value)
        for one in needed
        if one.old and one.old.value and one.new and one.new.value and _in_place(one)
    ]
    files: dict[str, str] = {}
    if written.file and any(
        one.new and one.key in start.server.table.flags and start.server.table.flags[one.key].in_file
        for one in needed
    ):
        files[written.file.name] = written.file.content
    added = {one.key: one.new for one in needed if one.new and not _in_place(one)}
    edits += _additions(start, added, anchor, files)
    gpus = start.site.gpus
    if gpus and any(one.key == "tp" for one in needed) and gpus.value != str(plan.tp) and all(gpus.spots):
        edits.append(gpus.replaced(str(plan.tp)))
    edits = list(dict.fromkeys(edits))
    contents = {
        document: applied(document, edits) for document in dict.fromkeys(one.document for one in edits)
    }
    for name, content in files.items():
        path = start.files.folder / name
        there = start.files.read(path)
        contents[there.span.document if there else Document(str(path), "", path)] = content
    return contents


def _in_place(change: Change) -> bool:
    old, new = change.old, change.new
    return bool(old and new and old.value and new.value and old.value.value and all(old.value.spots))


def _slots(option: Option) -> list[Slot]:
    slots = [option.node] if option.node is not None else [word.slot for word in option.words]
    if not slots or any(slot is None for slot in slots):
        raise UnpatchableError
    return [slot for slot in slots if slot is not None]


def _additions(
    start: Start, added: dict[str, Option], anchor: Word | None, files: dict[str, str]
) -> Iterator[Edit]:
    """Each goes into the JSON or the mapping that it belongs to, and otherwise on the command line."""
    server, table = start.server, start.server.table
    top: dict[str, Any] = {}
    variables = []
    for key, option in added.items():
        names = [option.path] if option.path.startswith("$") else table.flags[key].names.split()
        name = (
            names[-1]
            if server.config is not None and table.keys_in_file and "." not in names[0]
            else names[0]
        )
        value = _typed(option, is_text=table.flags[key].read is str)
        head, dot, inner = name.partition(".")
        if name.startswith("$"):
            if server.add_variable is None:
                raise UnpatchableError
            variables.append(server.add_variable(name[1:], "1" if value is True else str(value)))
        else:
            top[head] = {**top.get(head, {}), inner: value} if dot else value
    lines: list[list[str]] = []
    in_config: dict[str, Any] = {}
    for name, value in top.items():
        holders = [
            one.children
            for one in start.options.found
            if one.path == table.path(name) and one.children is not None
        ]
        if isinstance(value, dict) and holders:
            yield holders[-1].addition(value)
        elif server.config is not None or (
            table.keys_in_file and (isinstance(value, dict) or name == "--attn_backend")
        ):
            in_config[name.lstrip("-")] = value
        else:
            lines += _lines(start, name, value)
    if in_config and start.options.config is not None:
        yield start.options.config.addition(in_config)
    elif in_config:
        files[table.config_name] = yaml.safe_dump(in_config, sort_keys=False)
        lines += _lines(start, table.name("config"), table.config_name)
    if lines:
        yield _inserted(start, lines, anchor)
    yield from variables  # last, as a new key goes after the arguments that end its mapping


def _typed(option: Option, *, is_text: bool) -> Any:
    if option.value is None:
        return True
    text = option.value.value
    if is_text and not text.isdigit():
        return text
    # The numbers within a list or a mapping were read as text.
    return (
        yaml.safe_load(re.sub(r'"(\d+)"', r"\1", text))
        if re.fullmatch(r"[\d.]+|true|[\[{].*", text)
        else text
    )


def _lines(start: Start, name: str, value: Any) -> list[list[str]]:
    """A flag as the user writes theirs: with = or without, and JSON whole or key by key."""
    flags = [
        one for one in start.options.found if one.words and one.value and one.words[0].value.startswith("--")
    ]
    if isinstance(value, dict) and any(one.path.startswith(f"{name}.") for one in flags):
        return [line for key, one in value.items() for line in _lines(start, f"{name}.{key}", one)]
    if value is True and "." not in name:
        return [[name]]
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    joins = name.startswith("--") and 2 * sum(len(one.words) == 1 for one in flags) > len(flags)
    return [[f"{name}={text}"] if joins else [name, text]]


def _inserted(start: Start, lines: list[list[str]], anchor: Word | None) -> Edit:
    if anchor and anchor.slot:
        words = list(start.server.arguments)
        before = words[: next((at + 1 for at, word in enumerate(words) if word is anchor), 0)]
        like = next(
            (word.slot for word in reversed(before) if is_flag(word.value) and word.slot), anchor.slot
        )
        return anchor.slot.insertion(lines, like)
    if start.server.add_arguments is None:
        raise UnpatchableError
    return start.server.add_arguments(lines)


def _checked(start: Start, contents: dict[Document, str], needed: Sequence[Change]) -> Start:
    """The patched files are read again. They must differ in what was meant, and in nothing else."""
    after, table = start.patched(contents), start.server.table
    keys = {one.key for one in needed}

    def others(one: Start) -> list[tuple[str, str | None]]:
        kept = (
            option
            for option in one.options.found
            if option.children is None and table.key(option.path) != "config"
        )
        return [
            (option.path, option.value.value if option.value else None)
            for option in kept
            if not {table.key(option.path), option.path} & keys
        ]

    def neighbours(one: Start) -> list[list[str]]:
        return [
            [word.value for word in server.arguments]
            for at, (server, _) in enumerate(one.servers)
            if at != one.index
        ]

    now = after.by_key
    meant = {one.key: one.new for one in needed if one.key in table.flags}
    if (
        others(after) != others(start)
        or neighbours(after) != neighbours(start)
        or len(after.options.unread) > len(start.options.unread)
        or any(_bare(now.get(key)) != _bare(new) for key, new in meant.items())
    ):
        raise UnpatchableError
    return after


def _bare(option: Option | None) -> str | None:
    return option and re.sub(r'[\s"]|^true$', "", option.value.value if option.value else "")


def _diffs(start: Start, contents: dict[Document, str]) -> list[Diff]:
    folder = patch_folder([one.path for one in contents if one.path])
    diffs = []
    for document, content in contents.items():
        if document.path:
            diffs.append(unified(document, content, Path(os.path.relpath(document.path, folder)).as_posix()))
        elif start.files.is_pasted:
            before = replace(document, content=_with_variables(document.content) + "\n")
            diffs.append(unified(before, _with_variables(content) + "\n", "command"))
        else:
            diffs.append(unified(document, content, "deployment"))
    return diffs


def _how_to_apply(
    start: Start, after: Start, contents: dict[Document, str], diffs: list[Diff], plan: EnginePlan
) -> Iterator[str]:
    folder = patch_folder([one.path for one in contents if one.path])
    if folder != Path.cwd():
        yield f"Apply the patch in {folder}."
    if any(one.lacks_context for one in diffs) and not start.files.is_pasted:
        yield "The line after a change holds a secret, so use `patch -p1` or `git apply --unidiff-zero`."
    for document in contents:
        if not document.content:
            where = (
                "Mount it in the container's working folder"
                if start.site.image
                else "Start the server in its folder"
            )
            yield f"The patch adds {document.name}. {where}."
    gpus = after.values.gpus
    if gpus and after.values.get("tp", 1) != start.values.get("tp", 1) and gpus != plan.tp:
        yield f"Give the server {plan.tp} GPUs in place of {gpus}."


def _command(after: Start) -> str:
    """A pasted command stays the user's own. A file gives the engine's part of its command."""
    if after.files.is_pasted:
        return _with_variables(after.files.main.content)
    server = after.server
    program = (
        server.table.usual_program
        if server.program[0].value == "-m"
        else [word.value for word in server.program]
    )
    words = [
        part
        for one in server.keys
        if one.value
        for part in (
            [one.path]
            if one.value.value == "true"
            else []
            if one.value.value == "false"
            else [one.path, one.value.shown]
        )
    ]
    words += [word.text.shown for word in server.arguments]
    if server.config is not None:
        words += [server.table.name("config"), after.name]
    text = shell_text([*program, *words])
    return re.sub(r"'(\$\{\w+\})'", r'"\1"', text).replace(" --", " \\\n  --")


def _with_variables(command: str) -> str:
    """The command with a variable in place of each secret. A short one is known only after its flag."""
    document = Document("", command.strip())
    words = [token.text for token in tokens(document.text) if not token.is_operator]
    edits = []
    for before, word in pairwise(words[:1] + words):
        if not without_secrets(f"{before.value} {word.value}").endswith(word.value):
            written = shell_text([before.value, shlex.split(word.value)[0]])
            edits.append(word.replaced(written[len(shell_text([before.value])) :].strip()))
    return without_secrets(applied(document, edits))
