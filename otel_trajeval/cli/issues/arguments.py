"""The arguments that the `trajeval issues` commands share."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from otel_trajeval.cli import options

if TYPE_CHECKING:
    from otel_trajeval.issues import Issues

StorePath = Annotated[Path, Argument(metavar="STORE", help="The store, which also keeps what is decided.")]
IssueId = Annotated[str, Argument(metavar="ID", help="The issue, as `trajeval issues list` names it.")]


def load_issues(context: Context, path: Path) -> "Issues":
    """Return the issues of one store, with all its runs."""
    from otel_trajeval.issues import read_issues

    # Verdicts hold no cycles and live until the command ends, yet the collector would take longer than parsing.
    gc.disable()
    return read_issues(path, options.settings_from(context.params))
