"""`validate --launch`: predict, start the engine plain and speculative, fit, and launch again if it helps."""

import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

from specplan.core.errors import SpecplanError
from specplan.core.files import make_folder
from specplan.core.progress import listener
from specplan.engines.readers.table import ENGINE_FORMATS
from specplan.validation.launch.checkpoints import stage
from specplan.validation.launch.conditions import conditions
from specplan.validation.launch.fit import FittedAnalysis
from specplan.validation.launch.journal import JOURNAL, Entry, Journal
from specplan.validation.launch.plan import LaunchPlan, plan_launches
from specplan.validation.launch.process import ServerProcess, running
from specplan.validation.launch.report import (
    KEPT_FILES,
    dry_run_report,
    launch_name,
    launch_report,
    prediction_text,
)
from specplan.validation.launch.tuning import next_length
from specplan.validation.report import Launch, Validation
from specplan.validation.server.client import Server, connect
from specplan.validation.server.load import Load
from specplan.validation.settings import ValidationSettings

_MOST_FAILURES = 2
"""If this many speculative servers fail before one works, the fault is not in the draft length."""


def validate_launches(settings: ValidationSettings) -> Validation:
    """A fault or Ctrl-C after the first timing goes in the report's `interrupted`, and a rerun goes on."""
    plan = plan_launches(settings)
    if settings.dry_run:
        return dry_run_report(plan)
    _prepare(plan)
    journal = Journal(plan.files, plan.key)
    _announce(plan)
    interrupted = None
    try:
        _launch(plan, journal, 0, 0)
        if journal.earlier and not journal.entries[0].launch.failure:
            version = journal.entries[0].launch.engine_version
            if change := journal.resume(_conditions(plan, version, drafting=True)):
                listener().note(f"An unfinished run is not resumed: {change}.")
            else:
                listener().note("Going on from an unfinished run.")
        for index, entry in enumerate(journal.entries):
            if index and len(entry.timings) < len(plan.batches):
                _launch(plan, journal, index, entry.length)
        while (length := _next(plan, journal.entries)) is not None:
            _launch(plan, journal, len(journal.entries), length)
    except (SpecplanError, KeyboardInterrupt) as error:
        if not any(entry.timings for entry in journal.entries):
            raise
        interrupted = str(error) or "Stopped from the keyboard."
        if journal.can_resume:
            interrupted += " Run the same command again to go on from what was measured."
    report = launch_report(plan, journal.entries, interrupted)
    if not interrupted:
        journal.finish()
    return report


def _prepare(plan: LaunchPlan) -> None:
    if os.name != "posix":
        raise SpecplanError(
            "--launch needs Linux, macOS or WSL. Here, start the servers yourself and give --baseline-url."
        )
    program = plan.commands.to_launch(0).arguments[0]
    if shutil.which(program) is None:
        raise SpecplanError(
            f"There is no program named {program} to start. Install the engine, or name its program with "
            "--server-command."
        )
    settings_files = (plan.commands.to_launch(length).file for length in (0, *plan.lengths))
    names = [Path(file.name).name for file in settings_files if file]
    plan.files.check([JOURNAL, *KEPT_FILES, *(f"{role}/config.json" for role in plan.configs), *names])
    make_folder(plan.folder)
    if not plan.settings.launch_dir:
        plan.folder.parent.chmod(0o700)  # it may hold replies that an earlier release left open to all
    stage(plan.configs, plan.files)


def _announce(plan: LaunchPlan) -> None:
    note = listener().note
    note(prediction_text(plan))
    for warning in plan.notes().warnings:
        note(f"Warning: {warning}")
    note(f"Starting up to {plan.max_launches} servers, one at a time. Their logs go in {plan.folder}.")
    for length in (0, *plan.first_lengths):
        note(f"  {plan.commands.to_launch(length)}")


def _next(plan: LaunchPlan, entries: list[Entry]) -> int | None:
    """The draft length to launch next, 0 for the plain server, or None when the run is over."""
    if failure := entries[0].launch.failure:  # with any timings, there is a report to say why
        raise SpecplanError(f"The plain server failed. {_see(entries[0]) if entries[0].timings else failure}")
    tried = [entry.length for entry in entries[1:]]
    left = plan.max_launches - len(entries)
    untried = [length for length in plan.lengths if length not in tried]
    if left > 0 and (first := next((one for one in plan.first_lengths if one not in tried), None)):
        return first
    if not any(entry.timings for entry in entries[1:]):
        shorter = [length for length in untried if length <= min(tried) // 2]
        if left > 0 and shorter and len(tried) < _MOST_FAILURES and not plan.settings.draft_lengths:
            return shorter[-1]
        raise SpecplanError(f"No speculative server worked. {_see(entries[1])}")
    if left <= 0 or 0 in tried:
        return None
    if plan.settings.draft_lengths:
        return 0
    listener().stage("Fitting this deployment")
    curves = list(FittedAnalysis(plan, entries).curves.values())
    return next_length(curves, untried, is_last=left == 1) or 0  # a spare launch measures the drift


def _see(entry: Entry) -> str:
    return f"See {entry.launch.log}."


def _launch(plan: LaunchPlan, journal: Journal, index: int, length: int) -> None:
    """Start one server, and time each batch size that entry `index` of the journal still lacks."""
    command, name = plan.commands.to_launch(length), launch_name(length)
    taken = {path.name.partition("-")[0] for path in plan.folder.glob("*.log")}  # no log is ever replaced
    number = next(one for one in count(1) if str(one) not in taken)
    log = plan.folder / f"{number}-{name.replace(' ', '-')}.log"
    timings = journal.entries[index].timings if journal.entries[index:] else []
    launch = Launch(command=str(command), draft_length=length, log=str(log), resumed=bool(timings))
    entry = Entry(
        launch=launch, timings=timings, conditions=journal.entries[index].conditions if timings else None
    )
    title = f"Launch {index + 1}, {name}"
    journal.put(index, entry)
    if command.file:
        plan.files.write(Path(command.file.name).name, command.file.content)
    with running(command, log) as process:
        try:
            stages, timeout_s = plan.commands.launcher.stages, plan.settings.startup_timeout_s
            startup_s = process.wait_until_ready(title, stages, timeout_s)
            server = _connect(plan, process, length)
            version, kv_tokens = server.version(), _kv_tokens(plan, process, server)
            entry = entry.noting(startup_s=startup_s, kv_tokens=kv_tokens, engine_version=version)
            entry = entry.model_copy(update={"conditions": _conditions(plan, version, drafting=bool(length))})
            for batch in (batch for batch in plan.batches if not entry.at(batch)):
                listener().stage(f"{title}: timing batch {batch}")
                plain = journal.entries[0].at(batch) if length and plan.compares_texts else None
                timing = plan.requests.measure(server, batch, plain)
                entry = entry.model_copy(update={"timings": [*entry.timings, timing]})
                journal.put(index, entry)
        except SpecplanError as error:
            journal.put(index, entry.noting(failure=process.explain(error)))
            listener().note(f"{title} failed.")
        listener().stage(f"{title}: stopping")


def _conditions(plan: LaunchPlan, version: str | None, *, drafting: bool) -> str | None:
    program = plan.commands.to_launch(0).arguments[0]
    installed = plan.setup.target.installed
    app = installed.app if installed else plan.setup.engine
    return version and conditions(plan.settings, program, version, app, drafting=drafting)


def _connect(plan: LaunchPlan, process: ServerProcess, length: int) -> Server:
    known = {"engine": plan.commands.engine, "draft_length": length or None}
    server = connect(process.url, plan.settings.model_copy(update=known))
    return replace(server, ignores_eos=plan.settings.random_weights or isinstance(plan.requests, Load))


def _kv_tokens(plan: LaunchPlan, process: ServerProcess, server: Server) -> int | None:
    pattern = ENGINE_FORMATS[plan.commands.engine].kv_capacity or plan.commands.launcher.cache_size
    return process.log.number(pattern) or server.scrape().kv_tokens
