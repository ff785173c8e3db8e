"""`trajeval issues`: read issues, group failures into them, decide on them, and keep them from coming back."""

from typer import Typer

from otel_trajeval.cli.help import PlainCommand
from otel_trajeval.cli.issues.decide import ignore, merge, move, rename, reopen, resolve
from otel_trajeval.cli.issues.group import group
from otel_trajeval.cli.issues.prevent import cases, rule
from otel_trajeval.cli.issues.read import list_issues, show_issue

app = Typer(
    help="The causes behind failed runs, and what to do about each.", no_args_is_help=True, rich_markup_mode=None
)
app.command("list", cls=PlainCommand)(list_issues)
app.command("show", cls=PlainCommand)(show_issue)
for command in (group, resolve, ignore, reopen, rename, merge, move, rule, cases):
    app.command(cls=PlainCommand)(command)
