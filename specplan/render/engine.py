"""Printing an engine's settings, at the end of a page or on their own."""

import re
import shlex
import sys
from collections.abc import Iterable

from specplan.core.errors import SpecplanError
from specplan.core.methods import Method
from specplan.core.settings import Scenario
from specplan.engines.flags import Command, Flags
from specplan.engines.plan import DRAFTER_PLACEHOLDER, GGUF_PLACEHOLDER, TARGET_PLACEHOLDER, EngineSettings
from specplan.engines.table import get_engine
from specplan.render.detail import FULL, Detail
from specplan.render.terminal import Page, printable

ADD_ENGINE = "For a command to paste, add --engine, such as --engine vllm."
_PLACEHOLDER = re.compile(rf"(?:{TARGET_PLACEHOLDER}|{DRAFTER_PLACEHOLDER})[\w-]*|{GGUF_PLACEHOLDER}\S*\w")
_MODEL_FILE = re.compile(rf"{TARGET_PLACEHOLDER}(_IN_[\w-]+|\b)|(?<= )TARGET(?=\.gguf)")


def show_engine_settings(
    page: Page, settings: EngineSettings, detail: Detail = FULL, patch_from: str = "--format diff"
) -> None:
    """One block to paste. It is not indented, since that would break a here-document or Python code."""
    if not detail.body:
        page.heading("Read the warnings first. --explain has the command.")
        return
    title, notes = f"For {settings.version}", settings.notes
    if settings.patches and settings.diff is not None:
        name = settings.patches
        title = f"In {name} ({patch_from})" if settings.diff else f"{name} needs no change"
    if not detail.full and (blanks := _PLACEHOLDER.findall(" ".join(notes))):
        title += f": fill in {' and '.join(dict.fromkeys(blanks))}"
        notes = [note for note in notes if not _PLACEHOLDER.search(note)]
    if notes and not detail.command_notes:
        title, notes = f"{title} (first read its notes, in --explain)", []
    page.heading(title)
    for note in notes:
        page.text(note, prefix="  - ")
    if settings.patches:
        if changed := re.findall(r"(?m)^(?!--- [a/]|\+\+\+ b/)[-+].*?(?=\r?$)", settings.diff or ""):
            page.verbatim()
            page.verbatim("\n".join(changed))
        return
    page.verbatim()
    if settings.file:
        page.verbatim(f"cat > {settings.file.name} <<'EOF'\n{settings.file.content}EOF")
    page.verbatim(settings.command)


def show_launch_step(page: Page, scenario: Scenario, method: Method | None, commands: str = "") -> None:
    """The command that starts this engine and times the plan, if specplan can start it.

    What the plan's other `commands` leave to be filled in is left here too.
    """
    engine = get_engine(scenario.engine)
    if engine.launch_module is None:
        return
    where = "with llama-server" if engine.app else "on your own machine"
    changes: dict[str, object] = {"method": method}
    if engine.reads_gguf and (file := _MODEL_FILE.search(commands)):
        changes |= {"model": f"{file[0]}.gguf", "weight_dtype": None}
        where += f" ({file[0]}.gguf is this model's GGUF from the hub)" if file[0] == "TARGET" else ""
    page.verbatim()
    page.text(f"Next, confirm and tune this {where}:")
    for blank in _PLACEHOLDER.findall(commands):
        if not blank.startswith(TARGET_PLACEHOLDER):
            changes |= {"draft": blank, "draft_dtype": None}
    page.verbatim(specplan_command(["validate", "--launch"], scenario.model_copy(update=changes)))


def specplan_command(words: list[str], scenario: Scenario) -> str:
    given = scenario.model_dump(mode="json", include=set(Scenario.model_fields), exclude_defaults=True)
    sources = [word for one in given.pop("deployment", []) for word in ("--deployment", one)]
    if sources and (deployed := scenario.deployed):  # what it says need not be said again
        said = {
            key
            for key, one in deployed.settings.items()
            if key == "model" or getattr(scenario, key, None) == one.value
        }
        given = {key: value for key, value in given.items() if key not in said - deployed.given}
    flags: Flags = {
        f"--{key.replace('_', '-')}": ",".join(map(str, value)) if isinstance(value, list) else value
        for key, value in given.items()
        if value != []
    }
    return str(Command(["specplan", *words], flags, sources))


def show_bench_step(page: Page, command: str, gpu: str) -> None:
    page.heading("To plan with this machine's own timings")
    page.verbatim(command)
    page.verbatim(f"specplan calibrate --gpu {shlex.quote(gpu)} --timings bench.json --output mine.yaml")
    page.text("Then plan again with --gpu mine.yaml.")


def print_engine_settings(settings: EngineSettings) -> None:
    """`--format engine`: stdout has only what the engine reads, and the notes go to stderr."""
    if settings.text:
        print(printable(settings.text))
    if settings.text and settings.file and settings.file.content.strip() != settings.text:
        print(printable(f"\n# {settings.file.name}\n{settings.file.content}"), end="")
    for note in (f"These settings are for {settings.version}.", *settings.notes):
        print(printable(note), file=sys.stderr)


def print_patch(settings: EngineSettings) -> None:
    """`--format diff`: stdout has only the patch, and the reasons go to stderr."""
    if settings.diff is None:
        raise SpecplanError(settings.notes[0])
    print(settings.diff, end="")
    for note in settings.notes if settings.diff else ["The deployment needs no change."]:
        print(printable(note), file=sys.stderr)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
