"""The `qcflow` program: command registration, error reporting and signal handling."""

import gc
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from qcflow.cli import clusters, projects, reports
from qcflow.cli.ml import commands, screening, selection
from qcflow.errors import InputError, QcflowError
from qcflow.utils.text import escape_unprintable

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_EXIT_INTERRUPTED = 130


class _ErrorReportingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # as in `qcflow check | head`; Typer exits silently
        except (QcflowError, OSError) as error:
            message = "\n".join(map(escape_unprintable, _format_error(error).split("\n")))
            typer.echo(f"Error: {message}", err=True)
            raise typer.Exit(
                _EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_FAILURE
            ) from None
        except KeyboardInterrupt:
            typer.echo("Interrupted.", err=True)
            raise typer.Exit(_EXIT_INTERRUPTED) from None


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)


app = typer.Typer(
    cls=_ErrorReportingGroup,
    help="DFT reorganisation energies for organic semiconductors, from a list of SMILES.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Rich would double the run time of --help, and parse the brackets in SMILES as markup.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
projects.register_commands(app)
clusters.register_commands(app)
commands.register_commands(app)
selection.register_commands(app)
screening.register_commands(app)
reports.register_commands(app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"qcflow {version('qcflow')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGINT, _raise_keyboard_interrupt)
    signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
        signal.signal(signal.SIGHUP, _raise_keyboard_interrupt)
    # With the default threshold, garbage collection during imports takes much of the start-up time.
    gc.set_threshold(100_000)
    try:
        app(prog_name="qcflow")
    finally:
        gc.freeze()  # avoids a collection at exit


def _raise_keyboard_interrupt(signal_number: int, frame: object) -> None:
    # A second Ctrl-C must not interrupt the cleanup after the first.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt
