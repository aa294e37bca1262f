"""The commands that start the engine: the exported settings, with the user's program and flags."""

import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from specplan.core.files import at_home
from specplan.core.names import EngineName
from specplan.core.secrets import shell_text
from specplan.engines.apps.app import drafts_like
from specplan.engines.deployments.arguments import given_flags
from specplan.engines.export import export, write_settings
from specplan.engines.flags import Command
from specplan.engines.launcher import Launcher
from specplan.engines.plan import DraftRange, EnginePlan, EngineSettings, SettingsFile, Written
from specplan.engines.table import get_engine
from specplan.planning.engine_settings import app_lack, engine_plan
from specplan.setup.setup import DraftingSetup
from specplan.speculation.lengths import drafts, verified_tokens
from specplan.validation.settings import ValidationSettings

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class ServerCommand:
    arguments: Sequence[str]
    """The program, then its arguments. No shell reads them."""
    environment: Mapping[str, str]
    """Variables to add to the caller's environment."""
    port: int
    file: SettingsFile | None
    """A settings file that one of the arguments names. Its name is its whole path."""

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shell_text(self.arguments)])


@dataclass(frozen=True, slots=True)
class Commands:
    engine: EngineName
    """The one that is started. For a desktop app, that is the engine inside it."""
    launcher: Launcher
    settings: ValidationSettings
    setup: DraftingSetup
    """At the largest batch size, so that every server is sized alike."""
    longest_tokens: int
    folder: Path
    checkpoints: Mapping[str, str]
    """Folders to load in place of the plan's `target` and `drafter`, for a model that is only a config."""

    def fits(self, length: int) -> bool:
        room = longest_held(self.setup, self.launcher, length)
        return self._plan_at(length) is not None and self.longest_tokens <= room

    def to_launch(self, length: int) -> ServerCommand:
        """The exported command for `length`, with metrics on, and on a free loopback port."""
        plan = self._plan_at(length)
        assert plan is not None
        written = write_settings(self.engine, replace(plan, **self.checkpoints))  # type: ignore[arg-type]
        command, random_weights = self._without_repeats(written), self.launcher.random_weights
        flags = command.flags | self.launcher.metrics_flags
        file = None
        if parts := [part for part in (written.file, self.launcher.metrics_file) if part]:
            path = str(self.folder / f"length-{length}-{parts[0].name}")
            file = SettingsFile(name=path, content="".join(part.content for part in parts))
            names = [part.name for part in parts]
            flags = {flag: path if value in names else value for flag, value in flags.items()}
        command = replace(command, flags=flags)
        if self.settings.random_weights and random_weights:
            command = replace(command, flags=flags | random_weights.flags)
            if length:
                command = random_weights.force_acceptance(command, self.forced_accept_length(length))
        port = free_port()
        address = ["--host", LOOPBACK, "--port", str(port)]
        arguments = [*self._program(command), *command.arguments, *self.settings.server_args, *address]
        return ServerCommand(arguments, command.environment, port, file)

    def to_paste(self, ranges: Sequence[DraftRange], version: str | None) -> EngineSettings | None:
        """The exported settings, with the program and the flags that the measured servers had."""
        plan = self._plan(ranges)
        if plan is None:
            return None
        app = self.setup.engine
        if app and app is not self.engine and not (plan.app_lack or self.is_unlike_app(version)):
            return export(app, plan)
        command = self._without_repeats(write_settings(self.engine, plan))
        text = str(replace(command, program=self._program(command)))
        if self.settings.server_args:
            text += f" \\\n  {shell_text(self.settings.server_args)}"
        settings = export(self.engine, plan)
        variables = ", ".join(dict.fromkeys(re.findall(r'"\$\{(\w+):\?\}"', text)))
        notes = [f"It takes your secrets from the environment: set {variables}."] if variables else []
        title = f"{get_engine(self.engine).title} {version or 'as launched'}"
        return settings.model_copy(
            update={"version": title, "command": text, "notes": [*settings.notes, *notes]}
        )

    def is_unlike_app(self, version: str | None) -> bool:
        """Whether the plan is for a desktop app, of which a server of this `version` says little."""
        app = get_engine(self.setup.engine).app
        return bool(
            app and not (app_lack(self.setup, self.setup.batch) or drafts_like(app, self.setup.spec, version))
        )

    def forced_accept_length(self, length: int) -> float:
        return round(
            float(drafts(self.setup.server, [length], self.setup.require_expectation().curve)[1][0]), 3
        )

    def _without_repeats(self, written: Written) -> Command:
        """The command, less the flags that the user gives too, under any of their names."""
        command, table = written.command, get_engine(self.engine).flags
        assert isinstance(command, Command)
        assert table
        given = {one.key for one in given_flags(self.engine, self.settings.server_args)} - {None}
        kept = {
            flag: value for flag, value in command.flags.items() if table.key(table.path(flag)) not in given
        }
        return replace(command, flags=kept)

    def _plan_at(self, length: int) -> EnginePlan | None:
        batch = self.setup.batch
        return self._plan([DraftRange(batch, batch, length)])

    def _plan(self, ranges: Sequence[DraftRange]) -> EnginePlan | None:
        """A plan whose servers take the longest request. None if the cache would not hold the batch."""
        inputs = self.setup.inputs.changed(draft_length=max(one.draft_length for one in ranges))
        setup = replace(self.setup, inputs=inputs)
        plan = engine_plan(setup, ranges, is_schedule=len(ranges) > 1)
        return plan and replace(plan, sequence_tokens=max(plan.sequence_tokens, self.longest_tokens))

    def _program(self, command: Command) -> list[str]:
        """The user's program, followed by the usual subcommand or module unless it stands for those too."""
        given, (_, *rest) = self.settings.server_command, command.program
        if not given:
            return list(command.program)
        program = [str(at_home(given[0])) if given[0].startswith("~") else given[0], *given[1:]]
        needs_python = rest[:1] == ["-m"]
        if needs_python and Path(given[-1]).name == rest[1].partition(".")[0]:
            return [*program, "serve"]  # the package's own program, as in `sglang serve`
        if given[-1:] == rest[-1:] or (needs_python and not Path(given[-1]).name.startswith("python")):
            return program
        return [*program, *rest]


def longest_held(setup: DraftingSetup, launcher: Launcher, length: int) -> int:
    """The longest request that a server has room for. Where a flag sizes the cache, each has a slot."""
    drafted = verified_tokens(setup.server, length, setup.expectation) - 1
    sequences = float(setup.server.memory.sequences(setup.context, drafted, setup.batch))
    slots = setup.batch if launcher.cache_size and not setup.inputs.traffic else setup.layout.attention_dp
    return int(setup.context * sequences / slots)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
