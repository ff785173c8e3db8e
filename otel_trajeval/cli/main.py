"""The entry point. Command modules import their work on first use, so that --help answers at once."""

import io
import os
import sys
from typing import Annotated

import typer

from otel_trajeval.cli import issues, rules
from otel_trajeval.cli.bench import bench
from otel_trajeval.cli.calibrate import calibrate
from otel_trajeval.cli.compare import compare
from otel_trajeval.cli.diagnose import diagnose
from otel_trajeval.cli.help import PlainCommand
from otel_trajeval.cli.inspect import inspect
from otel_trajeval.cli.label import label
from otel_trajeval.cli.output import BAD_INPUT, complain, write
from otel_trajeval.cli.purge import purge
from otel_trajeval.cli.report import report
from otel_trajeval.cli.serve import serve
from otel_trajeval.cli.ui import ui
from otel_trajeval.errors import TrajevalError

app = typer.Typer(
    help="Find the step where an AI agent's run went wrong.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (diagnose, inspect, serve, ui, report, compare, label, calibrate, purge, bench):
    app.command(cls=PlainCommand)(command)
app.add_typer(issues.app, name="issues")
app.add_typer(rules.app, name="rules")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        write(f"trajeval {version('otel-trajeval')}\n")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a narrow encoding, and trace content can be in any script.
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except TrajevalError as error:
        complain(str(error))
        sys.exit(BAD_INPUT)
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
