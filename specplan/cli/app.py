"""The `specplan` command. A subcommand's module is imported only when it is needed."""

import os
import sys
from copy import copy
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperOption

from specplan.cli.streams import OutputError, guarded_stderr, guarded_stdout
from specplan.core.errors import SpecplanError
from specplan.core.progress import Listener, listening
from specplan.core.secrets import remember_secrets
from specplan.core.version import __version__

# Each names a module of this package, with _ for -, that has a function `command`.
COMMANDS = (
    "recommend",
    "schedule",
    "capacity",
    "compare",
    "inspect",
    "gpus",
    "profile-gpu",
    "validate",
    "acceptance",
    "calibrate",
    "design",
    "check",
    "init",
    "chunk",
)


_CLOSED_PIPE = 141
"""What a shell reports for any program whose reader has gone: 128 + SIGPIPE."""


class _Command(TyperCommand):
    """Refuses different values for a flag that takes one. The parser would keep the last without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [
            copy(one)
            for one in self.params
            if isinstance(one, TyperOption) and not (one.multiple or one.is_flag)
        ]
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given = parser.parse_args(list(args))[0]
        for option in single:
            values = list(dict.fromkeys(given.get(option.name or "", [])))
            if len(values) > 1 and not ctx.resilient_parsing:
                raise SpecplanError(
                    f"{option.opts[0]} was given as {' and as '.join(values)}, but `specplan {self.name}` "
                    "takes it only once. Keep one, or run the command once for each."
                )
        return super().parse_args(ctx, args)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specplan {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Plan speculative decoding for real hardware: profile, predict, confirm.

    \b
    Examples:
      specplan recommend --model examples/llama-3.1-70b.json
      specplan profile-gpu
      specplan validate
    """


def build_app(arguments: list[str]) -> typer.Typer:
    """The application, holding only the command that `arguments` names if they name one."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    named = [name for name in arguments[:1] if name in COMMANDS]
    for name in named if named or arguments == ["--version"] else COMMANDS:
        app.command(name, cls=_Command)(import_module(f"specplan.cli.{name.replace('-', '_')}").command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 (done), 1 (a check or a run said no), 2 (we could not judge) or 141 (the pipe closed)."""
    from specplan.render.terminal import printable

    def fail(message: str) -> NoReturn:
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(2)

    class Notices(Listener):
        def note(self, text: str) -> None:
            print(printable(text), file=sys.stderr)

    arguments = sys.argv[1:] if arguments is None else arguments
    remember_secrets(arguments)
    with guarded_stderr(), listening(Notices()):
        try:
            with guarded_stdout():
                build_app(arguments)(arguments, prog_name="specplan")
        except SpecplanError as error:
            fail(str(error))
        except OutputError as lost:
            if lost.reader_left:
                sys.exit(_CLOSED_PIPE)
            fail(f"Cannot write to standard output: {lost}. Check where it is redirected.")
        except Exception as error:
            # Python would exit with 1, which a CI job reads as a failed check.
            if os.environ.get("SPECPLAN_DEBUG"):
                import traceback

                traceback.print_exc()  # here, where it loses its secrets
            fail(
                f"specplan failed unexpectedly ({type(error).__name__}: {error}). "
                "Set SPECPLAN_DEBUG=1 for the traceback, and please report it."
            )
