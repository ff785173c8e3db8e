"""The entry point. Command modules import their work on first use, so that --help answers at once."""

import importlib
import importlib.util
import os
import sys

import typer

from otel_trajeval.cli.terminal import BAD_INPUT, complain
from otel_trajeval.errors import TrajevalError

app = typer.Typer(
    help="Find the step where an AI agent's run went wrong.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name in ("diagnose", "inspect", "serve", "report", "compare", "label", "calibrate", "purge", "bench", "rules"):
    if importlib.util.find_spec(f"otel_trajeval.cli.{name}"):
        module = importlib.import_module(f"otel_trajeval.cli.{name}")
        if name == "rules":
            app.add_typer(module.app, name="rules")
        else:
            app.command()(getattr(module, name))


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    try:
        app()
    except TrajevalError as error:
        complain(str(error))
        sys.exit(BAD_INPUT)
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
